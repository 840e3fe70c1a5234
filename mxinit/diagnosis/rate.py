"""The check of the learning rate: short trials on one batch."""

from __future__ import annotations

import math
from typing import Any

import mxnet as mx

from ..errors import MxinitError
from ..measure.trials import Trial, notches, set_rate
from ..model import Replica
from ..model.batch import Batch
from ..model.objective import Loss
from ..model.training import Training
from . import thresholds as limit
from .findings import ERROR, WARNING, Finding


def as_optimizer(given: Any) -> mx.optimizer.Optimizer | None:
    """The optimizer of a Trainer, or the one given."""
    optimizer = given.optimizer if isinstance(given, mx.gluon.Trainer) else given
    if optimizer is not None and not isinstance(optimizer, mx.optimizer.Optimizer):
        raise MxinitError(
            f"optimizer must be a Trainer or an mx.optimizer.Optimizer, not {given!r}"
        )
    return optimizer


class RateTrials:
    """Trials from the replica's present weights. `constant` is the loss of a constant output."""

    def __init__(
        self,
        replica: Replica,
        batch: Batch,
        loss: Loss | None,
        optimizer: mx.optimizer.Optimizer,
        constant: float,
    ) -> None:
        self._replica, self._batch, self._loss = replica, batch, loss
        self._optimizer, self._constant, self._start = optimizer, constant, replica.weights
        self._left = limit.TRIAL_STEPS * limit.TRIALS
        schedule = optimizer.lr_scheduler
        self.is_warming_up = bool(getattr(schedule, "warmup_steps", 0))
        self.given = self.at(getattr(schedule, "base_lr_orig", optimizer.lr))

    def at(self, rate: float) -> Trial:
        """A trial at `rate`."""
        self._replica.weights = {}
        self._replica.load(self._start)
        trial = Trial("", rate, training=Training(self._replica, self._loss, self._optimizer))
        assert trial.training
        set_rate(trial.training.optimizer, rate)
        mx.random.seed(0)
        trial.run(lambda _: self._batch, limit.TRIAL_STEPS, lambda: None)
        self._left -= len(trial.losses)
        self._replica.weights, trial.training = self._start, None
        return trial

    def has_room(self) -> bool:
        """Whether the budget allows another trial."""
        return self._left >= limit.TRIAL_STEPS

    def learns(self, trial: Trial) -> bool:
        """Whether the loss has ended below both its start and that of a constant output."""
        bar = min(trial.losses[0], self._constant)
        # After a spike, a small gain may be the work of the few units that survived it.
        has_spiked = max(trial.losses) > trial.losses[0] + abs(trial.losses[0])
        return trial.score() < bar - abs(bar) * (0.5 if has_spiked else limit.LEAST_PROGRESS)


def learning_rate(trials: RateTrials, layer: str) -> Finding | None:
    """A rate at which the loss diverges or stalls, when another one makes it fall."""
    given = trials.given
    if trials.learns(given):
        return None
    first, worst = given.losses[0], max(given.losses)
    drop = (first - given.score()) / (abs(first) or 1)
    is_wild = given.diverges or worst > first + abs(first) / 4 or drop > 0.25
    way = -1 if is_wild else 1
    # A small step lowers the loss in proportion to the rate, which says how far to go.
    jump = 2 if is_wild else min(max(round(2 * math.log10(0.3 / max(drop, 1e-7))), 2), 10)
    rate = given.rate or 1e-9
    tried: list[Trial] = []
    while trials.has_room() and not any(map(trials.learns, tried)):
        rate = notches(rate, way * jump)
        tried.append(trials.at(rate))
        way, jump = (-1, 1 + is_wild) if tried[-1].diverges else (way, 2)
    working = next(filter(trials.learns, tried), None)
    if not working:
        return None
    if working.rate < given.rate and trials.has_room():  # the first that works is on the edge
        working = min(working, trials.at(notches(working.rate, -2)), key=Trial.score)
    remedy = f"At {working.rate:g} it falls to {working.score():.3g}: use about that rate."
    if working.rate < given.rate:
        message = (
            f"At a rate of {given.rate:g}, the loss goes from {first:.3g} to "
            f"{given.losses[-1]:.3g} in {len(given.losses)} steps. {remedy}"
        )
        return Finding("rate_too_high", ERROR, layer, working.rate, message)
    factor = working.rate / (given.rate or 1e-30)
    if factor < limit.RATE_TOO_LOW or trials.is_warming_up:
        return None
    message = (
        f"At a rate of {given.rate:g}, the loss stays at {given.losses[-1]:.3g} for "
        f"{len(given.losses)} steps. {remedy}"
    )
    severity = ERROR if factor >= limit.RATE_FAR_TOO_LOW else WARNING
    return Finding("rate_too_low", severity, layer, working.rate, message)

"""Short trials on one batch, which check the learning rate and have the last word on a start."""

from __future__ import annotations

import inspect
import math
from typing import Any

import mxnet as mx

from ..errors import MxinitError
from ..measure.trials import Trial, notches, set_rate, use_of_the_input
from ..model import Replica
from ..model.batch import Batch
from ..model.objective import Loss
from ..model.training import Training
from . import thresholds as limit


def as_optimizer(given: Any) -> mx.optimizer.Optimizer | None:
    """The optimizer of a Trainer, or the one given."""
    optimizer = given.optimizer if isinstance(given, mx.gluon.Trainer) else given
    if optimizer is not None and not isinstance(optimizer, mx.optimizer.Optimizer):
        raise MxinitError(
            f"optimizer must be a Trainer or an mx.optimizer.Optimizer, not {given!r}"
        )
    return optimizer


class BatchTrials:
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
        self._latest: dict[str, Any] | None = None
        self._left = limit.TRIAL_STEPS * limit.TRIALS
        schedule = optimizer.lr_scheduler
        self.is_warming_up = bool(getattr(schedule, "warmup_steps", 0))
        rate = getattr(schedule, "base_lr_orig", optimizer.lr)
        self.given = self.at(schedule.base_lr if rate is None else rate)

    def at(self, rate: float, steps: int = limit.TRIAL_STEPS, scheduled: bool = True) -> Trial:
        """A trial at `rate`. Only the latest keeps its weights."""
        self._latest = None
        self._replica.weights = {}
        self._replica.load(self._start)
        training = Training(self._replica, self._loss, self._optimizer)
        if not scheduled:
            training.optimizer.lr_scheduler = None
        set_rate(training.optimizer, rate)
        mx.random.seed(0)
        trial = Trial("", rate, training=training)
        trial.run(lambda _: self._batch, steps, lambda: None)
        self._left -= len(trial.losses)
        self._replica.weights, self._latest, trial.training = self._start, training.weights, None
        return trial

    def has_room(self, steps: int = limit.TRIAL_STEPS) -> bool:
        """Whether the budget allows another trial."""
        return self._left >= steps

    def learns_from_the_input(self, latest: Trial) -> bool:
        """Whether it has learned more than each output's average, as even a dead net can."""
        has_no_labels = self._batch.label is None and self._loss is not None
        if not self.learns(latest) or has_no_labels or self._constant == math.inf:
            return self.learns(latest)  # without different labels, the outputs' order cannot matter
        self._replica.weights = self._latest or {}
        use = use_of_the_input(self._replica, [self._batch], self._loss)
        self._replica.weights = self._start
        return use > limit.LEAST_USE_OF_THE_INPUT

    def at_a_fitting_rate(self) -> Trial | None:
        """A longer trial that learns from the input. A weak start needs a high rate for that."""
        default = inspect.signature(type(self._optimizer)).parameters.get("learning_rate")
        usual = default.default if default and isinstance(default.default, float) else 0.01
        rate, ceiling = notches(usual, 2), math.inf
        if is_wild(self.given):
            rate, ceiling = min(rate, notches(self.given.rate, -2)), self.given.rate
        while self.has_room(2 * limit.TRIAL_STEPS):
            trial = self.at(rate, 2 * limit.TRIAL_STEPS, scheduled=False)
            if self.learns_from_the_input(trial):
                return trial
            ceiling = rate if trial.diverges else ceiling
            rate = notches(rate, 1 if notches(rate, 2) < ceiling else -2)
        return None

    def learns(self, trial: Trial) -> bool:
        """Whether the loss has ended below both its start and that of a constant output."""
        bar = min(trial.losses[0], self._constant)
        # After a spike, a small gain may be the work of the few units that survived it.
        return trial.score() < bar - abs(bar) * (0.5 if has_spiked(trial) else limit.LEAST_PROGRESS)


def has_spiked(trial: Trial, share: float = 1) -> bool:
    """Whether the loss has ever risen by `share` of where it began."""
    return max(trial.losses) > trial.losses[0] + share * abs(trial.losses[0])


def is_wild(trial: Trial) -> bool:
    """Whether the trial gives a sign of too high a rate."""
    return trial.diverges or has_spiked(trial, 0.25)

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
        self._left = limit.MOST_TRIAL_STEPS
        schedule = optimizer.lr_scheduler
        self.is_warming_up = bool(getattr(schedule, "warmup_steps", 0))
        rate = getattr(schedule, "base_lr_orig", optimizer.lr)
        self.given = self._begin(schedule.base_lr if rate is None else rate)

    def at(self, rate: float) -> Trial:
        """A short trial at `rate`, which does not keep its weights."""
        trial = self._begin(rate)
        trial.training = None
        return trial

    def _begin(self, rate: float, scheduled: bool = True) -> Trial:
        self._replica.weights = {}
        self._replica.load(self._start)
        training = Training(self._replica, self._loss, self._optimizer)
        if not scheduled:
            training.optimizer.lr_scheduler = None
        set_rate(training.optimizer, rate)
        trial = Trial("", rate, training=training)
        self._go_on(trial)
        return trial

    def _go_on(self, trial: Trial) -> None:
        done = len(trial.losses)
        mx.random.seed(done)
        trial.run(lambda _: self._batch, done + limit.TRIAL_STEPS, lambda: None)
        self._left -= len(trial.losses) - done
        self._replica.weights = self._start

    def has_room(self) -> bool:
        """Whether the budget allows another short trial."""
        return self._left >= limit.TRIAL_STEPS

    def learns_from_the_input(self, trial: Trial) -> bool:
        """Whether it has learned more than each output's average, as even a dead net can."""
        return self.learns(trial) and self._uses_the_input(trial)

    def _uses_the_input(self, trial: Trial) -> bool:
        has_no_labels = self._batch.label is None and self._loss is not None
        if has_no_labels or self._constant == math.inf:
            return True  # without different labels, the outputs' order cannot matter
        assert trial.training
        self._replica.weights = trial.training.weights
        use = use_of_the_input(self._replica, [self._batch], self._loss)
        self._replica.weights = self._start
        return use > limit.LEAST_USE_OF_THE_INPUT

    def learns_in_time(self, trial: Trial) -> bool:
        """Go on with `trial` until it learns from the input, diverges, or the budget ends."""
        while True:
            # Given the time, even a hopeless start learns a little of one batch by heart.
            share = limit.LEAST_PROGRESS * len(trial.losses) / limit.TRIAL_STEPS
            if self._has_fallen(trial, share) and self._uses_the_input(trial):
                return True
            if trial.diverges or not self.has_room():
                return False
            self._go_on(trial)

    def at_a_fitting_rate(self) -> Trial | None:
        """A longer trial that learns from the input. A weak start needs a high rate for that."""
        default = inspect.signature(type(self._optimizer)).parameters.get("learning_rate")
        usual = default.default if default and isinstance(default.default, float) else 0.01
        rate, given = notches(usual, 2), self.given
        if is_wild(given):
            rate = min(rate, notches(given.rate, -2))
        elif rate <= given.rate <= notches(rate, 1) and not self.is_warming_up:
            return given if self.learns_in_time(given) else None
        while self.has_room():
            trial = self._begin(rate, scheduled=False)
            if self.learns_in_time(trial):
                return trial
            rate = notches(rate, -2)
        return None

    def learns(self, trial: Trial) -> bool:
        """Whether the loss has ended below both its start and that of a constant output."""
        # After a spike, a small gain may be the work of the few units that survived it.
        return self._has_fallen(trial, 0.5 if is_wild(trial) else limit.LEAST_PROGRESS)

    def _has_fallen(self, trial: Trial, share: float) -> bool:
        bar = min(trial.losses[0], self._constant)
        return trial.score() < bar - abs(bar) * share


def is_wild(trial: Trial, rise: float = 1) -> bool:
    """Whether the loss diverges, or has ever risen by that share of where it began."""
    return trial.diverges or max(trial.losses) > trial.losses[0] + rise * abs(trial.losses[0])

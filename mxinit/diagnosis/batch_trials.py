"""Short trials on one batch, which check the learning rate and have the last word on a start."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mxnet as mx
import numpy as np

from ..arrays import arrays_in, as_numpy
from ..errors import MxinitError
from ..recording.record import Recording
from ..recording.trace import Trace
from ..replica import Replica
from ..replica.batch import Batch
from ..training.objective import Loss
from ..training.steps import Training
from ..training.trials import Trial, mean_loss, set_rate, use_of_the_input
from . import thresholds as limit

_PLAIN_DESCENT = (mx.optimizer.SGD, mx.optimizer.NAG)


def as_optimizer(given: Any) -> mx.optimizer.Optimizer | None:
    """The optimizer of a Trainer, or the one given."""
    optimizer = given.optimizer if isinstance(given, mx.gluon.Trainer) else given
    if optimizer is not None and not isinstance(optimizer, mx.optimizer.Optimizer):
        raise MxinitError(
            f"optimizer must be a Trainer or an mx.optimizer.Optimizer, not {given!r}"
        )
    return optimizer


class BatchTrials:
    """Trials from the replica's present weights. `constant` is the loss of a constant output.

    With a finite `ceiling`, a quarter of the batch is held out, and its loss has to get below that.
    """

    def __init__(
        self,
        replica: Replica,
        batch: Batch,
        loss: Loss | None,
        optimizer: mx.optimizer.Optimizer,
        constant: float,
        ceiling: float,
    ) -> None:
        self._replica, self._loss, self._optimizer = replica, loss, optimizer
        self._constant, self._ceiling, self._start = constant, ceiling, replica.weights
        self._left = limit.MOST_TRIAL_STEPS
        parts = _split(replica, batch, loss) if ceiling < math.inf else [batch]
        self._batch, self._held_out = parts[0], parts[1:]
        self.holds_out = bool(self._held_out)
        has_labels = batch.label is not None or loss is None
        #: Whether there are different samples with different labels, so that their order matters.
        self.has_pairs = has_labels and constant < math.inf and batch.is_varied
        self.size = batch.size
        filled = sum(np.count_nonzero(as_numpy(label)) for label in arrays_in(batch.label))
        #: Whether the way off a plateau is the same on one batch as on a stream of them. Adam and
        #: its kind divide by the gradient's noise, which one batch with few labels lacks.
        self.is_like_a_run = filled >= limit.MANY_LABELS or isinstance(optimizer, _PLAIN_DESCENT)
        #: Whether a trial that learns may have done so by heart, for all that can be measured.
        self.may_mislead = not self.has_pairs or (ceiling < math.inf and not self.holds_out)
        self._samples: dict[Trial, Batch] = {}  # that each trains on
        self._measured: dict[Any, float] = {}
        self._before_the_end: dict[Trial, float] = {}  # the use, as the last steps began
        self.off_the_plateau: list[Trial] = []  # by a higher rate than their own
        schedule = optimizer.lr_scheduler
        self.warm_up: int = getattr(schedule, "warmup_steps", 0)  # in steps
        rate = getattr(schedule, "base_lr_orig", optimizer.lr)
        self.given = self.begin(schedule.base_lr if rate is None else rate)
        self.usual_rate = _usual_rate(optimizer)
        #: Whether the rate may be too low for a trial to say anything about the start.
        self.is_slow = bool(self.warm_up) or self.given.rate < self.usual_rate

    def at(self, rate: float) -> Trial:
        """A short trial at `rate`, which does not keep its weights."""
        trial = self.begin(rate)
        trial.training = None
        return trial

    def on_other_samples(self) -> Trial | None:
        """The given trial once more, without the first quarter of its samples."""
        parts = _split(self._replica, self._batch, self._loss, backward=True)
        return self.begin(self.given.rate, samples=parts[0]) if parts[1:] else None

    def begin(self, rate: float, scheduled: bool = True, samples: Batch | None = None) -> Trial:
        """A short trial at `rate`, which can go on."""
        self._replica.weights = {}
        self._replica.load(self._start)
        training = Training(self._replica, self._loss, self._optimizer)
        if not scheduled:
            training.optimizer.lr_scheduler = None
        set_rate(training.optimizer, rate)
        trial = Trial("", rate, training=training)
        self._samples[trial] = samples or self._batch
        mx.random.seed(0)
        self.go_on(trial)
        return trial

    def go_on(self, trial: Trial) -> None:
        """Take as many steps again as a short trial has."""
        done = len(trial.losses)
        if done and self._left < 2 * limit.TRIAL_STEPS:
            self._before_the_end[trial] = self.use(trial)
        with self._at_the_end_of(trial):
            trial.run(lambda _: self._samples[trial], done + limit.TRIAL_STEPS, lambda: None)
        self._left -= len(trial.losses) - done

    @contextmanager
    def _at_the_end_of(self, trial: Trial) -> Iterator[None]:
        assert trial.training
        self._replica.weights = trial.training.weights
        try:
            yield
        finally:
            self._replica.weights = self._start

    def trace_after(self, trial: Trial) -> Trace:
        """The statistics of the layers, with the weights that `trial` has come to."""
        with self._at_the_end_of(trial):
            return Recording(self._replica, self._batch, self._loss).trace

    def has_room(self) -> bool:
        """Whether the budget allows another short trial."""
        return self._left >= limit.TRIAL_STEPS

    def falls(self, trial: Trial) -> bool:
        """Whether the loss has ended well below both its start and that of a constant output."""
        # After a spike, a small gain may be the work of the few units that survived it.
        least = limit.LEAST_PROGRESS_AFTER_A_SPIKE if is_wild(trial) else limit.LEAST_PROGRESS
        return self._progress(trial, trial.score()) > least

    def _progress(self, trial: Trial, loss: float) -> float:
        bar = min(trial.losses[0], self._constant)
        return (bar - loss) / (abs(bar) or 1)

    def use(self, trial: Trial) -> float:
        """What it has learned beyond each output's average, which even a dead net can learn."""
        if not self.has_pairs:
            return self._progress(trial, trial.score())
        return self._measure(use_of_the_input, trial, self._batch)

    def is_dead(self, trial: Trial) -> bool:
        """Whether the output ignores the input, and no gradient is left to change that."""
        if not (self.has_pairs and trial.training) or self.use(trial) != 0:
            return False
        return not all(as_numpy(slope).any() for slope in trial.training.gradients.values())

    def is_taking_off(self, least_use: float) -> bool:
        """Whether the budget ended, or the loss exploded, just as a trial got off its plateau."""
        for trial, before in self._before_the_end.items():
            is_far = self._progress(trial, trial.losses[-1]) > limit.CLEAR_PROGRESS
            least = max(before if is_far else limit.TAKE_OFF * before, least_use)
            if self._has_fallen(trial) and self.use(trial) > least:
                return True
        return any(trial.has_exploded for trial in self.off_the_plateau)

    def learns(self, trial: Trial, least_use: float) -> bool:
        """Whether the loss has fallen, by the use of the input, and not by heart."""
        if not self._has_fallen(trial):
            return False
        has_gained = self._progress(trial, trial.losses[-1]) > limit.LEAST_PROGRESS
        if has_gained and self.holds_out and self._held_out_loss(trial) < self._constant:
            least_use = min(least_use, limit.LEAST_USE)  # as that gain is not by heart
        return self.use(trial) > least_use

    def _has_fallen(self, trial: Trial) -> bool:
        if self.holds_out:
            return not trial.diverges and self._held_out_loss(trial) < self._ceiling
        return self._progress(trial, min(trial.score(), trial.losses[-1])) > 0

    def _held_out_loss(self, trial: Trial) -> float:
        return self._measure(mean_loss, trial, self._held_out[0])

    def _measure(self, measure: Callable[..., float], trial: Trial, batch: Batch) -> float:
        key = measure, trial, len(trial.losses)
        if key not in self._measured:
            with self._at_the_end_of(trial):
                self._measured[key] = measure(self._replica, [batch], self._loss)
        return self._measured[key]


def is_wild(trial: Trial, rise: float = 1) -> bool:
    """Whether the loss diverges, or has ever risen by that share of where it began."""
    return trial.diverges or max(trial.losses) > trial.losses[0] + rise * abs(trial.losses[0])


def _usual_rate(optimizer: mx.optimizer.Optimizer) -> float:
    default = inspect.signature(type(optimizer)).parameters.get("learning_rate")
    return default.default if default and isinstance(default.default, float) else 0.01


def _split(
    replica: Replica, batch: Batch, loss: Loss | None, backward: bool = False
) -> list[Batch]:
    """Three quarters of the samples and the rest, each repeated to fill the shape; or the whole."""
    rows = np.arange(batch.size)
    if len(rows) < limit.LEAST_BATCH_TO_SPLIT:
        return [batch]
    # The samples are where they seem to be only if their order makes no difference to the loss.
    whole, turned = (mean_loss(replica, [x], loss) for x in (batch, batch.take(np.roll(rows, 1))))
    if not math.isclose(whole, turned, rel_tol=1e-4):
        return [batch]
    cut = 3 * len(rows) // 4
    parts = rows % cut, cut + rows % (len(rows) - cut)
    return [batch.take(len(rows) - 1 - part if backward else part) for part in parts]

"""Will this model train? If not: where, why, and what to do."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..initializers.distributions import Normal
from ..initializers.variance import Kaiming
from ..measure.record import Recording
from ..model import Model, Replica, in_worker, open_ready, replicate
from ..model.arrays import arrays_in, as_numpy
from ..model.batch import Batch
from ..model.objective import Loss
from ..schemes.initialize import draw
from ..schemes.resolver import Resolver
from ..schemes.rule import Rule
from ..schemes.scheme import Scheme
from .findings import ERROR, OF_THE_START, WARNING, Diagnosis, Finding, ranked
from .rate import RateTrials, as_optimizer, learning_rate
from .signal import along_main_paths
from .task import Task, bad_label, high_loss, limited_output
from .values import non_finite, unscaled_input
from .wiring import mixed_samples, no_gradient, recurs_across_samples

NEEDS_A_LOSS = "the labels, the starting loss and the last activation: pass label= and loss=."
NEEDS_AN_OPTIMIZER = "the learning rate: pass optimizer=, and a loss."


def diagnose(
    model: Any, *data: Any, label: Any = None, loss: Loss | None = None, optimizer: Any = None
) -> Diagnosis:
    """Examine a replica of `model` on one batch, and name what would keep it from learning.

    With `label` and `loss`, those are checked too. With `optimizer`, a Trainer or an
    `mx.optimizer.Optimizer`, a copy of it takes up to 100 steps to check the rate.
    """
    optimizer = as_optimizer(optimizer)
    return examine_model(open_ready(model, data), data, label, loss, optimizer).diagnosis()


@in_worker
def examine_model(model: Model, data: Sequence[Any], label: Any, *task: Any) -> Examination:
    """All the checks, on a replica of `model`."""
    with replicate(model) as replica:
        return Examination(replica, replica.batch(data, label), *task)


@in_worker
def label_fault(model: Model, data: Sequence[Any], label: Any, loss: Loss) -> Finding | None:
    """The check of the labels alone, for a model that need not be initialized."""
    with replicate(model, improvise=True) as replica:
        batch = replica.batch(data, label)
        seen = Recording(replica, batch, loss)
        return bad_label(Task(replica, batch, loss, seen)) if seen.has_heads else None


class Examination:
    """The checks of a replica with its present weights. `constant` is a constant output's loss."""

    def __init__(self, replica: Replica, batch: Batch, loss: Loss | None, optimizer: Any) -> None:
        seen = Recording(replica, batch, loss)
        self.trace, self.constant = seen.trace, math.inf
        found, self.skipped = along_main_paths(self.trace, is_varied(batch))
        self.found: list[Finding] = found
        broken = non_finite(self.trace)
        has_loss = self.trace.loss is not None
        task = Task(replica, batch, loss, seen) if has_loss and seen.has_heads else None
        self._add(unscaled_input(self.trace, batch), bad_label(task) if task else None)
        if broken:
            self.found = [f for f in self.found if f.kind in _BEFORE_NAN]
            self._add(None if self._has("bad_label") else broken)
            self.skipped = ["everything else, as some values are not finite."]
            return
        if task and task.tail.has_one_label:
            self.skipped.append("the starting loss and the last activation: all labels are equal.")
        elif task:
            self._add(limited_output(task), high_loss(task))
            self.constant = task.constant[1]
        elif not has_loss:
            self.skipped.append(NEEDS_A_LOSS)
        wiring = replica, batch, loss is None, seen
        self._add(mixed_samples(*wiring) or recurs_across_samples(*wiring))
        self._add(no_gradient(replica, batch, loss, seen))
        if not optimizer or not has_loss:
            self.skipped.append(NEEDS_AN_OPTIMIZER)
        elif self._has("bad_label", "limited_output", "no_gradient"):
            self.skipped.append("the learning rate, as no rate mends the finding above.")
        else:
            self._try_the_rate(replica, batch, loss, optimizer)

    def _add(self, *findings: Finding | None) -> None:
        self.found += filter(None, findings)

    def _has(self, *kinds: str) -> bool:
        return any(f.kind in kinds and f.severity == ERROR for f in self.diagnosis().findings)

    def _try_the_rate(self, replica: Replica, batch: Batch, loss: Any, optimizer: Any) -> None:
        is_spent = self.trace.has_trained and self._has(*OF_THE_START)
        if is_spent:  # by this rate, perhaps, which only a fresh start can show
            replica.load(_fresh_start(replica, batch))
        trials = RateTrials(replica, batch, loss, optimizer, self.constant)
        if trials.learns(trials.given) and not is_spent:  # training is the better judge
            self.found = [
                replace(f, severity=WARNING) if f.kind in (*OF_THE_START, "high_loss") else f
                for f in self.found
            ]
        elif self._has(*OF_THE_START) and not is_spent:
            self.skipped.append("the learning rate, as the start has to be mended first.")
        else:
            finding = learning_rate(trials, self.trace.layers[-1].name)
            self._add(finding)
            if not finding and not trials.learns(trials.given):
                self.skipped.append("the learning rate, as a short trial is too short to tell.")

    def diagnosis(self) -> Diagnosis:
        """The findings, causes first."""
        return Diagnosis(ranked(self.found, self.trace), tuple(self.skipped), self.trace)


_BEFORE_NAN = ("exploding_signal", "unscaled_input", "bad_label")


def is_varied(batch: Batch) -> bool:
    """Whether the batch has different samples."""
    dense = (np.atleast_1d(as_numpy(x)) for x in arrays_in(batch.inputs) if x.stype == "default")
    sparse = any(x.stype != "default" and x.shape[0] > 1 for x in arrays_in(batch.inputs))
    return sparse or any((values != values[0]).any() for values in dense)


def _fresh_start(replica: Replica, batch: Batch) -> dict[str, Any]:
    params = {name: p for name, p in replica.describe(batch)[0].items() if name in replica.weights}
    layers = [Rule(Kaiming(), layer=kind) for kind in ("dense", "conv", "deconv")]
    return draw(Resolver(Scheme(layers, Normal(0.05)), params, 0), replica.weights, 0, force=True)

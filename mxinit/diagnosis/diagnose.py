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
from ..measure.trials import Trial
from ..model import Model, Replica, in_worker, open_ready, replicate
from ..model.arrays import arrays_in, as_numpy
from ..model.batch import Batch
from ..model.objective import Loss
from ..schemes.initialize import draw
from ..schemes.resolver import Resolver
from ..schemes.rule import Rule
from ..schemes.scheme import Scheme
from .findings import ERROR, OF_THE_START, WARNING, Diagnosis, Finding, ranked
from .rate import learning_rate, rate_beside
from .signal import along_main_paths
from .task import Task, bad_label, high_loss, limited_output
from .trials import BatchTrials, as_optimizer
from .units import one_feature
from .values import non_finite, unscaled_input
from .wiring import mixed_samples, no_gradient, recurs_across_samples

NEEDS_A_LOSS = "the labels, the starting loss and the last activation: pass label= and loss=."
NEEDS_AN_OPTIMIZER = "the learning rate: pass optimizer=, and a loss."
NEEDS_A_TRIAL = "whether your optimizer gets past this start, as Adam may: pass optimizer=."
_NEVER_LEARNED = " In short trials with this optimizer, the net learned nothing from its input."


def diagnose(
    model: Any, *data: Any, label: Any = None, loss: Loss | None = None, optimizer: Any = None
) -> Diagnosis:
    """Examine a replica of `model` on one batch, and name what would keep it from learning.

    With `label` and `loss`, those are checked too. With `optimizer`, a Trainer or an
    `mx.optimizer.Optimizer`, a copy of it takes up to 100 steps. They check the rate, and decide
    whether a doubtful start is an error.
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
        looked_at = replica, batch, loss is None, seen
        self._add(one_feature(*looked_at))
        self._add(mixed_samples(*looked_at) or recurs_across_samples(*looked_at))
        self._add(no_gradient(replica, batch, loss, seen))
        if not optimizer or not has_loss:
            self.skipped.append(NEEDS_AN_OPTIMIZER)
            self.skipped += [NEEDS_A_TRIAL] * self._doubts(*OF_THE_START)
        elif self._has("bad_label", "limited_output", "no_gradient"):
            self.skipped.append("the learning rate, as no rate mends the finding above.")
        else:
            self._train(replica, batch, loss, optimizer)

    def _add(self, *findings: Finding | None) -> None:
        self.found += filter(None, findings)

    def _has(self, *kinds: str) -> bool:
        return any(f.kind in kinds and f.severity == ERROR for f in self.diagnosis().findings)

    def _doubts(self, *kinds: str) -> bool:
        return any(finding.kind in kinds for finding in self.diagnosis().findings)

    def _train(self, replica: Replica, batch: Batch, loss: Any, optimizer: Any) -> None:
        """Check the rate. Training is also a better judge of the start than any threshold."""
        is_spent = self.trace.has_trained and self._has(*OF_THE_START)
        if is_spent:  # by this rate, perhaps, which only a fresh start can show
            replica.load(_fresh_start(replica, batch))
        trials = BatchTrials(replica, batch, loss, optimizer, self.constant)
        is_in_doubt = self._doubts(*OF_THE_START, "high_loss")
        if is_in_doubt and not is_spent and trials.learns_from_the_input(trials.given):
            self._clear((*OF_THE_START, "high_loss"), trials.given)
        elif is_spent or not self._doubts(*OF_THE_START):
            finding = learning_rate(trials, self.trace.layers[-1].name)
            self._add(finding)
            if not finding and not trials.learns(trials.given):
                self.skipped.append("the learning rate, as a short trial is too short to tell.")
        else:
            self._give_the_start_a_chance(trials)

    def _give_the_start_a_chance(self, trials: BatchTrials) -> None:
        is_past_help = _learns_only_by_heart(self.diagnosis().findings)
        given, working = trials.given, None if is_past_help else trials.at_a_fitting_rate()
        if working:
            self._clear(OF_THE_START, working)
            if working is not given and not trials.learns(given):
                self._add(rate_beside(working, trials, self.trace.layers[-1].name))
            return
        # The trials say little if they go into bringing down a high loss, or have little to gain.
        if not (self._has(*OF_THE_START) or self._doubts("high_loss") or self.trace.has_trained):
            self._grade(OF_THE_START, ERROR, _NEVER_LEARNED)
        self.skipped.append("the learning rate, as the start has to be mended first.")

    def _clear(self, kinds: Sequence[str], trial: Trial) -> None:
        remark = f" Still, it learned in a short trial at a rate of {trial.rate:g}."
        self._grade(kinds, WARNING, remark)

    def _grade(self, kinds: Sequence[str], severity: str, remark: str) -> None:
        self.found = [
            replace(f, severity=severity, message=f.message + remark) if f.kind in kinds else f
            for f in self.found
        ]

    def diagnosis(self) -> Diagnosis:
        """The findings, causes first."""
        return Diagnosis(ranked(self.found, self.trace), tuple(self.skipped), self.trace)


_BEFORE_NAN = ("exploding_signal", "unscaled_input", "bad_label")


def _learns_only_by_heart(findings: Sequence[Finding]) -> bool:
    """Whether the start is one that may fit a single batch in a trial, and still never train."""
    errors = {finding.kind for finding in findings if finding.severity == ERROR}
    is_erratic = "saturated" in errors and "collapsed" not in errors
    return is_erratic or not errors.isdisjoint(("exploding_signal", "duplicate_units"))


def is_varied(batch: Batch) -> bool:
    """Whether the batch has different samples."""
    dense = (np.atleast_1d(as_numpy(x)) for x in arrays_in(batch.inputs) if x.stype == "default")
    sparse = any(x.stype != "default" and x.shape[0] > 1 for x in arrays_in(batch.inputs))
    return sparse or any((values != values[0]).any() for values in dense)


def _fresh_start(replica: Replica, batch: Batch) -> dict[str, Any]:
    params = {name: p for name, p in replica.describe(batch)[0].items() if name in replica.weights}
    layers = [Rule(Kaiming(), layer=kind) for kind in ("dense", "conv", "deconv")]
    return draw(Resolver(Scheme(layers, Normal(0.05)), params, 0), replica.weights, 0, force=True)

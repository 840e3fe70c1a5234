"""Will this model train? If not: where, why, and what to do."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from ..model import Model
from ..recording.record import Recording
from ..replica import Replica, open_ready, replicate
from ..replica.batch import Batch
from ..training.objective import Loss, hybridized
from ..training.trials import mean_loss
from ..worker import in_worker
from .batch_trials import as_optimizer
from .by_training import by_training
from .findings import ERROR, OF_THE_START, Diagnosis, Finding, ranked
from .labels import Task, bad_label, high_loss, limited_output
from .signal import along_main_paths
from .trainer import left_out, stale_trainer
from .units import one_feature
from .values import blank_data, non_finite, unscaled_input
from .wiring import mixed_samples, no_gradient, recurs_across_samples

NEEDS_A_LOSS = "the labels, the starting loss and the last activation: pass label= and loss=."
NEEDS_AN_OPTIMIZER = "the learning rate: pass optimizer=, and a loss."
NEEDS_A_TRIAL = "whether your optimizer gets past this start, as Adam may: pass optimizer=."
_BEFORE_NAN = ("exploding_signal", "unscaled_input", "bad_label")


def diagnose(
    model: Any, *data: Any, label: Any = None, loss: Loss | None = None, optimizer: Any = None
) -> Diagnosis:
    """Examine a replica of `model` on one batch, and name what would keep it from learning.

    With `label` and `loss`, those are checked too. With `optimizer`, a Trainer or an
    `mx.optimizer.Optimizer`, a copy of it takes up to 100 steps. They check the rate, and decide
    whether a doubtful start is an error.
    """
    stepper, fixed = as_optimizer(optimizer), left_out(model, optimizer)
    result = examine_model(open_ready(model, data), data, label, loss, stepper, fixed=fixed)
    result.found += filter(None, [stale_trainer(model, optimizer, fixed, result.trace)])
    return result.diagnosis()


@in_worker
def examine_model(
    model: Model, data: Sequence[Any], label: Any, *task: Any, fixed: Collection[str] = ()
) -> Examination:
    """All the checks, on a replica of `model` in which the `fixed` parameters do not learn."""
    with replicate(model) as replica:
        for name in fixed:
            replica.declared[name] = replace(replica.declared[name], trainable=False)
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
        self._examine(replica, batch, loss, optimizer)
        replica.reseeds = True  # other weights may let noise through

    def _examine(self, replica: Replica, batch: Batch, loss: Loss | None, optimizer: Any) -> None:
        seen = Recording(replica, batch, loss)
        self.trace, self.constant = seen.trace, math.inf
        found, self.skipped = along_main_paths(self.trace, batch.is_varied)
        self.found: list[Finding] = found
        blank, broken = blank_data(self.trace, batch), non_finite(self.trace)
        if blank:
            self.found, self.skipped = [blank], ["everything else, as that takes real data."]
            return
        has_loss = self.trace.loss is not None
        if has_loss:  # a second pass, with other noise if there is any
            replica.reseeds = False
            replica.reseeds = mean_loss(replica, [batch], loss) != self.trace.loss
        fast_loss = hybridized(loss)
        task = Task(replica, batch, fast_loss, seen) if has_loss and seen.has_heads else None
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
            if any(finding.kind in OF_THE_START for finding in self.diagnosis().findings):
                self.skipped.append(NEEDS_A_TRIAL)
        elif self._has("bad_label", "limited_output", "no_gradient"):
            self.skipped.append("the learning rate, as no rate mends the finding above.")
        elif task and self._has_only("high_loss") and task.lacks_a_bias:
            self.skipped.append("the learning rate, as no short trial gets as far as the labels.")
        else:
            task = task if self.constant < math.inf else None
            job = replica, batch, fast_loss, optimizer
            self.found, skipped = by_training(self.found, self.trace, task, *job)
            self.skipped += skipped

    def _add(self, *findings: Finding | None) -> None:
        self.found += filter(None, findings)

    def _has(self, *kinds: str) -> bool:
        return any(f.kind in kinds and f.severity == ERROR for f in self.diagnosis().findings)

    def _has_only(self, kind: str) -> bool:
        return [finding.kind for finding in self.found] == [kind]

    def diagnosis(self) -> Diagnosis:
        """The findings, causes first."""
        return Diagnosis(ranked(self.found, self.trace), tuple(self.skipped), self.trace)

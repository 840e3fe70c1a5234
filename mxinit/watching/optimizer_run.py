"""The part of a watched loop that trains one set of parameters."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from mxnet import gluon
from mxnet.ndarray import NDArray

from ..arrays import arrays_in, count_values
from ..diagnosis.checks import TRACE_CHECKS
from ..diagnosis.history import UpdateMeter
from ..diagnosis.run import Run
from ..diagnosis.sample import Sample
from ..diagnosis.verdict import Outcome
from ..model import GluonModel
from .loop_checks import LoopChecks, non_finite
from .passes import Pass, mean_of
from .rerun import Rerun

MAX_TRACES = 200
_MAX_WAITING_VALUES = 1 << 26  # in the snapshots of the samples that wait to be traced


class OptimizerRun:
    """The steps on one set of parameters, and on any that follow after the same backward pass."""

    def __init__(self, writer: Any) -> None:
        self.run = Run(MAX_TRACES, writer)
        self.rerun = Rerun()
        self.checks = LoopChecks()
        self.steps = 0
        self.passes = 0
        self.turns = 0  # how often it has taken over from another
        self.non_finite_steps = 0  # in a row
        self.updated: set[Any] = set()  # the Gluon parameters
        self.model: Any = None
        self.predictions = 0  # since the last step
        self._steps_after_acting = 0
        self._draws_from_its_output = False
        self._waiting: list[Sample] = []  # to be traced
        self._updates: dict[int, dict[str, float]] = {}  # after their steps

    def add_step(self, passes: list[Pass], loss_scale: float) -> float | None:
        """Take in the passes of one update. Returns their mean loss, if that is known."""
        run = self.run
        run.step = self.steps
        self.steps += 1
        self.passes += len(passes)
        self.model = passes[0].model
        self._draws_from_its_output |= passes[0].draws_from_its_output
        values = [training_pass.measure() / loss_scale for training_pass in passes]
        for training_pass, value in zip(passes, values):
            if "non_finite" not in run.noticed and (source := _source_of_nan(training_pass, value)):
                run.noticed["non_finite"] = non_finite(run.step, source, value)
        loss = sum(values) / len(values)
        run.is_finite = math.isfinite(loss)
        self.non_finite_steps = 0 if run.is_finite else self.non_finite_steps + 1
        self._steps_after_acting += self.predictions > 1
        self.predictions = 0
        if not passes[0].is_loss:
            return None
        run.losses.add(run.step, loss)
        return loss

    @property
    def makes_its_own_data(self) -> bool:
        """Whether the net acts, and then trains on what came of that."""
        acts_between_steps = self._steps_after_acting > max(self.steps / 2, 2)
        return self._draws_from_its_output or acts_between_steps

    def trace_later(self, sample: Sample) -> None:
        """Record the layers on a sample with a snapshot, once that cannot disturb the training.

        A copy of the user's own `forward` would still reach their generators and other globals.
        """
        assert sample.snapshot
        self._waiting.append(sample)
        if not sample.runs_user_code:
            self.trace_waiting()
            return
        size = sum(map(count_values, sample.snapshot.held().values())) or 1
        if len(self._waiting) > min(max(_MAX_WAITING_VALUES // size, 2), MAX_TRACES):
            del self._waiting[-2::-2]

    def trace_waiting(self) -> None:
        """Record the layers on all the samples that wait for it."""
        waiting = self._waiting
        self._waiting = []
        first = self.run.first
        if waiting and first and not self.run.buffer.traces and first.step < waiting[0].step:
            self.run.buffer.add(first.examined(TRACE_CHECKS)[0])
        for sample in waiting:
            self.run.add_trace(sample)
            if sample.step in self._updates:
                self.run.buffer.add_updates(sample.step, self._updates[sample.step])
        self._updates.clear()

    def trace_the_present(self) -> None:
        """Have the last trace show the weights as they are now."""
        steps = [trace.step for trace in self.run.buffer.traces] + [s.step for s in self._waiting]
        if self.run.samples and self.run.step not in steps:
            self._waiting.append(replace(self.run.samples[-1], step=self.run.step).with_weights())

    def add_updates(self, step: int, meter: UpdateMeter) -> None:
        """Take in the size of each parameter's update at `step`."""
        updates = meter.updates()
        self.run.add_updates(step, updates, meter.weights)
        self._updates[step] = updates
        steps = {sample.step for sample in self._waiting}
        self._updates = {at: sizes for at, sizes in self._updates.items() if at in steps}

    def outcome(self, is_opposed: bool) -> Outcome:
        """What there is to judge, with what only the real loop has shown."""
        run = self.run
        layer = run.buffer.traces[0][0].name if run.buffer.traces else "data"
        is_fed_by_a_net = is_opposed or getattr(self.model, "inputs_need_grad", False)
        found = self.checks.findings(layer, run.step, not is_fed_by_a_net)
        outcome = run.outcome(not is_opposed, self.rerun.samples)
        outcome.findings += found
        if not self.checks.has_batches:
            outcome.findings = [f for f in outcome.findings if f.kind != "mixed_samples"]
        return outcome

    def opposes(self, other: OptimizerRun) -> bool:
        """Whether the two take turns, and this one's gradient passes through the other's net."""
        if other is self or min(self.turns, other.turns) < 2 or not self.run.first:
            return False
        model = self.run.first.model
        if not isinstance(model, gluon.Block):
            return model.inputs_need_grad and self.passes > self.steps
        not_updated = set(GluonModel(model).parameters.values()) - self.updated
        return not other.updated.isdisjoint(not_updated)


def _source_of_nan(training_pass: Pass, loss: float) -> str | None:
    """A ReLU can turn NaN into 0, so the data is read even if the loss is finite."""

    def has_nan(arrays: list[NDArray]) -> bool:
        return not all(math.isfinite(mean_of(array)) for array in arrays)

    if math.isfinite(loss):
        return (
            "data"
            if has_nan(arrays_in([training_pass.data[:1], training_pass.labels[:1]]))
            else None
        )
    if has_nan(arrays_in([training_pass.data[:1], training_pass.labels])):
        return "data"
    return "layer" if has_nan(arrays_in(training_pass.outputs)) else "loss"

"""The record of a real training run, which a watch and a recorder both keep."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import replace
from statistics import mean, median
from typing import Any

from ..recording.trace import Trace
from ..training.baseline import Baseline, ConstantOutput
from ..training.trials import has_blown_up
from ..worker import in_worker
from . import thresholds as limit
from .checks import ALL, TRACE_CHECKS, course
from .findings import ERROR, SIGNAL_LOST, SUSPECTED_KINDS, Finding
from .history import History, TraceBuffer
from .sample import Sample
from .verdict import Outcome

_LATEST_SAMPLES = 12
_LEAST_ROWS = 128  # in the latest samples, for their losses alone to tell the run's gain


class Run:
    """What it keeps does not grow with the run. `noticed` has findings that were made elsewhere."""

    def __init__(self, most_traces: int, writer: Any) -> None:
        self.losses = History()
        self.buffer = TraceBuffer(most_traces, writer)
        self.noticed: dict[str, Finding] = {}
        self.step = 0  # the latest
        self.is_finite = True  # its loss
        self.first: Sample | None = None
        self.samples: deque[Sample] = deque(maxlen=_LATEST_SAMPLES)
        self._at_first: tuple[Trace, list[Finding]] | None = None
        self._states: dict[str, Finding] = {}  # of the layers, each since it began
        self._updates: deque[tuple[int, float]] = deque(maxlen=500)

    def add_sample(self, sample: Sample) -> None:
        """Keep a batch. The first one keeps the weights too, so that it can be examined later."""
        self.first = self.first or sample.with_weights()
        self.samples.append(replace(sample, snapshot=None))

    def add_trace(self, sample: Sample) -> Trace:
        """Record the layers, and note what is wrong with them."""
        trace, found = sample.examined(TRACE_CHECKS)
        self._states = {f.kind: self._states.get(f.kind, f) for f in found}
        if "non_finite" in self._states:
            self.noticed.setdefault("non_finite", self._states["non_finite"])
        self.buffer.add(trace)
        return trace

    def add_updates(self, step: int, updates: dict[str, float], weights: set[str]) -> None:
        """Take in the size of each parameter's update, over that of the parameter."""
        sizes = [size for name, size in updates.items() if name in weights and 0 < size < math.inf]
        self._updates.append((step, median(sizes) if sizes else 0))
        self.buffer.add_updates(step, updates)

    def outcome(self, has_a_goal: bool = True, more: list[Sample] | None = None) -> Outcome:
        """What there is to judge. Without a goal, as in a GAN, the loss need not fall.

        `more` samples of the run stand in for the latest, if those are small.
        """
        if self.first and not self._at_first:
            self._at_first = self.first.examined(ALL)
        first, at_first = self._at_first or (Trace(()), [])
        last = (self.buffer.traces or [first])[-1]
        is_finite = self.is_finite and "non_finite" not in self._states
        outcome = Outcome(last, [*self.noticed.values()], self.step + 1, first_step=first.step)
        outcome.has_blown_up = not is_finite or (has_a_goal and has_blown_up(self.losses.losses))
        outcome.findings += [f for f in at_first if f.kind not in self.noticed]
        standing = self._standing(more or []) if has_a_goal and first.loss is not None else None
        outcome.gain = Baseline.gain(*standing) if standing else None
        outcome.summary = self.losses.summary(standing[0].loss if standing and is_finite else None)
        if outcome.gain is None:
            why = "the loss is unknown" if has_a_goal else "nets that oppose each other need not"
            outcome.skipped.append(f"whether the loss falls below a constant output's, as {why}.")
        if is_finite:
            outcome.findings += filter(None, self._faults_of_the_course(outcome, first))
        outcome.symptoms = list(filter(None, self._symptoms(outcome, first, at_first)))
        return outcome

    def _faults_of_the_course(self, outcome: Outcome, first: Trace) -> list[Finding | None]:
        found = [course.idle_weights(first, outcome.trace, self._updates)]
        if self.first:
            found.append(course.unregistered_layers(self.first.foreign, first.step))
        if outcome.has_failed:
            found.append(course.decayed(first, outcome.trace))
        return found

    def _symptoms(
        self, outcome: Outcome, first: Trace, at_first: list[Finding]
    ) -> list[Finding | None]:
        """What has been measured. A doubt about the first weights counts only if one lasts."""
        last = outcome.trace
        if any(f.kind == "non_finite" and f.source == "data" for f in outcome.findings):
            return []
        if outcome.gain is None and not outcome.has_blown_up:
            lost = [
                f for f in self._states.values() if f.kind in SIGNAL_LOST and f.severity == ERROR
            ]
            return [course.runaway(first, last, self._updates), *lost]
        doubts = [f for f in at_first if f.kind in SUSPECTED_KINDS]
        later = [f for f in self._states.values() if f.kind in SUSPECTED_KINDS]
        has_gone_wrong = outcome.has_blown_up or (bool(later) and not doubts)
        has_stalled = outcome.steps >= limit.LEAST_STEPS_TO_STALL
        found: list[Finding | None] = [*((doubts or later) if later or has_gone_wrong else [])]
        layer = last.layers[-1].name if last.layers else "loss"
        if has_gone_wrong or has_stalled:
            found.append(course.large_updates(self._updates, layer, has_gone_wrong))
        return [*found, course.small_updates(self._updates, layer, has_stalled)]

    def gain(self, more: list[Sample]) -> float | None:
        """How far the loss has got below a constant output's, if that can be told."""
        standing = self._standing(more) if self.losses.losses else None
        return Baseline.gain(*standing) if standing else None

    @in_worker
    def _standing(self, more: list[Sample]) -> tuple[Baseline, float] | None:
        """The baseline and the loss, on the latest batches as they were before their steps."""
        if not self.is_finite or "non_finite" in self._states:
            return Baseline(0, 1), math.inf
        latest = self.samples[-1]
        recent = [s for s in self.samples if s.step >= 0.55 * self.step and s.is_like(latest)]
        recent = recent or [latest]
        with latest.replica() as (replica, batch):
            if not replica.run(batch, own_loss=latest.loss is None).graph.exits:
                return None
            is_paired = len(recent) * batch.size >= _LEAST_ROWS or not more
            if not is_paired:
                recent += [sample for sample in more if sample.is_like(latest)][:_LEAST_ROWS]
            batches = [replica.batch(sample.data, sample.label) for sample in recent]
            constant = ConstantOutput(replica, batches, latest.loss)
            baseline = constant.baseline(replica, batches, latest.loss)
        values = [sample.value for sample in recent if sample.value is not None]
        if is_paired and values:
            return baseline, mean(values)
        return (baseline, self.losses.latest()) if self.losses.losses else None

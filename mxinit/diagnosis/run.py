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
_MIN_ROWS = 128  # in the latest samples, for their losses alone to tell the run's gain


class Run:
    """The losses, traces and latest batches of a run, in memory that does not grow with it.

    `noticed` holds, by kind, the findings that were made while the run went on.
    """

    def __init__(self, most_traces: int, writer: Any) -> None:
        self.losses = History()
        self.buffer = TraceBuffer(most_traces, writer)
        self.noticed: dict[str, Finding] = {}
        self.step = 0  # the latest
        self.is_finite = True  # whether the latest loss is
        self.first: Sample | None = None
        self.samples: deque[Sample] = deque(maxlen=_LATEST_SAMPLES)
        self._at_first: tuple[Trace, list[Finding]] | None = None
        self._layer_findings: dict[
            str, Finding
        ] = {}  # what is wrong with the layers now, as first seen
        self._updates: deque[tuple[int, float]] = deque(maxlen=500)

    def add_sample(self, sample: Sample) -> None:
        """Keep a batch. The first one keeps the weights too, so that it can be examined later."""
        self.first = self.first or sample.with_weights()
        self.samples.append(replace(sample, snapshot=None))

    def add_trace(self, sample: Sample) -> Trace:
        """Record the layers, and note what is wrong with them."""
        trace, found = sample.examined(TRACE_CHECKS)
        self._layer_findings = {f.kind: self._layer_findings.get(f.kind, f) for f in found}
        if "non_finite" in self._layer_findings:
            self.noticed.setdefault("non_finite", self._layer_findings["non_finite"])
        self.buffer.add(trace)
        return trace

    def add_updates(self, step: int, updates: dict[str, float], weights: set[str]) -> None:
        """Record the size of each parameter's update, relative to the size of the parameter."""
        sizes = [size for name, size in updates.items() if name in weights and 0 < size < math.inf]
        self._updates.append((step, median(sizes) if sizes else 0))
        self.buffer.add_updates(step, updates)

    def outcome(self, has_a_goal: bool = True, more: list[Sample] | None = None) -> Outcome:
        """Sum up the run for `judge`. Without a goal, as in a GAN, the loss need not fall.

        If the latest batches are small, the samples in `more` help to measure the baseline.
        """
        if self.first and not self._at_first:
            self._at_first = self.first.examined(ALL)
        first, at_first = self._at_first or (Trace(()), [])
        last = self.buffer.traces[-1] if self.buffer.traces else first
        is_finite = self._is_all_finite()
        outcome = Outcome(last, [*self.noticed.values()], self.step + 1, first_step=first.step)
        outcome.has_blown_up = not is_finite or (has_a_goal and has_blown_up(self.losses.losses))
        outcome.findings += [f for f in at_first if f.kind not in self.noticed]
        self._add_gain(outcome, first, has_a_goal, more or [])
        if is_finite:
            outcome.findings += filter(None, self._faults_of_the_course(outcome, first))
        outcome.symptoms = list(filter(None, self._symptoms(outcome, first, at_first)))
        return outcome

    def _is_all_finite(self) -> bool:
        return self.is_finite and "non_finite" not in self._layer_findings

    def _add_gain(
        self, outcome: Outcome, first: Trace, has_a_goal: bool, more: list[Sample]
    ) -> None:
        """Set the outcome's gain and summary, or note why the gain is unknown."""
        baseline_loss = None
        standing = self._standing(more) if has_a_goal and first.loss is not None else None
        if standing:
            baseline, loss = standing
            outcome.gain = baseline.gain(loss)
            if self._is_all_finite():
                baseline_loss = baseline.loss
        outcome.summary = self.losses.summary(baseline_loss)
        if outcome.gain is None:
            why = "the loss is unknown" if has_a_goal else "nets that oppose each other need not"
            outcome.skipped.append(f"whether the loss falls below a constant output's, as {why}.")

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
        """The findings in the layers and the updates that may explain why the run fails."""
        if any(f.kind == "non_finite" and f.source == "data" for f in outcome.findings):
            return []
        if outcome.gain is None and not outcome.has_blown_up:
            return [course.runaway(first, outcome.trace, self._updates), *self._lost_signal()]
        return self._symptoms_given_the_loss(outcome, at_first)

    def _lost_signal(self) -> list[Finding]:
        findings = self._layer_findings.values()
        return [f for f in findings if f.kind in SIGNAL_LOST and f.severity == ERROR]

    def _symptoms_given_the_loss(
        self, outcome: Outcome, at_first: list[Finding]
    ) -> list[Finding | None]:
        initial = [f for f in at_first if f.kind in SUSPECTED_KINDS]
        current = [f for f in self._layer_findings.values() if f.kind in SUSPECTED_KINDS]
        has_gone_wrong = outcome.has_blown_up or (bool(current) and not initial)
        has_stalled = outcome.steps >= limit.MIN_STEPS_TO_STALL
        found: list[Finding | None] = []
        if current or has_gone_wrong:  # otherwise the net has recovered from its initialization
            found += initial or current
        layer = outcome.last_layer
        if has_gone_wrong or has_stalled:
            found.append(course.large_updates(self._updates, layer, has_gone_wrong))
        found.append(course.small_updates(self._updates, layer, has_stalled))
        return found

    def gain(self, more: list[Sample]) -> float | None:
        """How far the loss has got below a constant output's, if that can be told."""
        standing = self._standing(more) if self.losses.losses else None
        return Baseline.gain(*standing) if standing else None

    def _recent_samples(self) -> list[Sample]:
        """The kept samples from late in the run that fit the same graph as the latest."""
        latest = self.samples[-1]
        recent = [s for s in self.samples if s.step >= 0.55 * self.step and s.is_like(latest)]
        return recent or [latest]

    @in_worker
    def _standing(self, more: list[Sample]) -> tuple[Baseline, float] | None:
        """The baseline and the loss, on the latest batches as they were before their steps."""
        if not self._is_all_finite():
            return Baseline(0, 1), math.inf
        latest = self.samples[-1]
        recent = self._recent_samples()
        with latest.replica() as (replica, batch):
            if not replica.run(batch, own_loss=latest.loss is None).graph.output_layers:
                return None
            is_paired = len(recent) * batch.size >= _MIN_ROWS or not more
            if not is_paired:
                recent += [sample for sample in more if sample.is_like(latest)][:_MIN_ROWS]
            batches = [replica.batch(sample.data, sample.label) for sample in recent]
            constant = ConstantOutput(replica, batches, latest.loss)
            baseline = constant.baseline(replica, batches, latest.loss)
        values = [sample.value for sample in recent if sample.value is not None]
        if is_paired and values:
            return baseline, mean(values)
        return (baseline, self.losses.latest()) if self.losses.losses else None

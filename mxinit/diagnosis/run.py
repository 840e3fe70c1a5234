"""Judge a training run from its traces, as they come."""

from __future__ import annotations

from collections import deque
from dataclasses import replace
from statistics import median

import numpy as np

from ..recording.trace import Trace
from . import thresholds as limit
from .course import WINDOW, Course
from .diagnose import NEEDS_A_LOSS, NEEDS_AN_OPTIMIZER, Examination
from .findings import ERROR, OF_THE_START, SIGNAL_LOST, WARNING, Diagnosis, Finding, ranked
from .signal import along_main_paths
from .values import decayed, non_finite


class Run:
    """What it keeps does not grow with the run. `start` examined the first recorded batch."""

    def __init__(self, start: Examination, step: int) -> None:
        self._start, self._first, self._last = start, replace(start.trace, step=step), start.trace
        self.course, self._count = Course(start.trace.loss or 0, start.constant), 0
        self._updates: deque[float] = deque(maxlen=WINDOW)
        self._broken: Finding | None = None
        self._states: dict[str, Finding] = {}  # of the units, each since it began
        self._largest_update = 0.0  # since the run was last on course

    def add(self, trace: Trace, use: float | None) -> None:
        """Take in a recording, and the net's use of its input on that batch."""
        self._last, self._count = trace, self._count + 1
        broken = non_finite(trace)
        if broken:
            self._broken = self._broken or replace(broken, step=trace.step)
            return
        found = {f.kind: f for f in ranked(along_main_paths(trace, True)[0], trace)}
        self._states = {
            k: self._states.get(k, replace(f, step=trace.step)) for k, f in found.items()
        }
        if trace.loss is not None:
            self.course.add(trace, trace.loss, use)
            if self.course.is_on_course and not self._has_stalled():
                self._largest_update = 0.0

    def add_updates(self, trace: Trace) -> None:
        """Take in the updates that followed a recording."""
        self._last = trace
        sizes = [p.update for p in trace.params if p.update and p.std and p.name.endswith("weight")]
        if sizes:
            self._updates.append(float(median(sizes)))
            self._largest_update = np.fmax(self._largest_update, self._updates[-1])

    def _is_under_way(self) -> bool:
        """Whether there is a loss, and it has had the time to fall."""
        steps = (self._last.step or 0) - (self._first.step or 0)
        return self._last.loss is not None and steps >= limit.LEAST_STEPS_TO_STALL

    def _has_stalled(self) -> bool:
        """Whether the net has had its time, and knows no more than the labels' average."""
        return self._is_under_way() and self.course.use < limit.LEAST_USE_IN_A_RUN

    def diagnosis(self) -> Diagnosis:
        """The verdict so far. A run that learns is not blamed for how it looks."""
        at_first = [replace(f, step=self._first.step) for f in self._start.diagnosis().findings]
        is_learning = self.course.has_fallen and not (self._broken or self._has_stalled())
        if is_learning:
            found = [f for f in at_first if f.kind not in (*OF_THE_START, "high_loss")]
        else:
            found = at_first + self._since_then({finding.kind for finding in at_first})
        found += filter(None, [self._idle(is_learning)])
        if not any(finding.severity == ERROR for finding in found) and not is_learning:
            found += filter(None, [self._too_low() or self._standstill()])
        skipped = [s for s in self._start.skipped if s == NEEDS_A_LOSS]
        if not self._updates and NEEDS_AN_OPTIMIZER in self._start.skipped:
            skipped.append("the learning rate, as no update has been seen yet.")
        if self.course.has_yet_to_learn and not (is_learning or found):
            skipped.append("whether the net learns, as the run does not show that yet.")
        return Diagnosis(ranked(found, self._last), tuple(skipped), self._last)

    def _since_then(self, known: set[str]) -> list[Finding]:
        """What has gone wrong since the start, which had the `known` kinds of finding."""
        later = [f for f in (*self._states.values(), self._broken) if f and f.kind not in known]
        shrunk = None if self._broken else decayed(self._first, self._last)
        is_lost = self._last.loss is not None and any(f.kind in SIGNAL_LOST for f in later)
        if shrunk and (is_lost or self._has_stalled()):
            return [replace(shrunk, step=later[0].step if later else self._first.step)]
        return [*later, *filter(None, [self._too_high(later)])]

    def _too_high(self, later: list[Finding]) -> Finding | None:
        upset = self.course.upset
        signs = [f for f in (upset, *later) if f and f.severity == ERROR]
        is_lasting = self.course.times_off >= WINDOW  # or it may be a few hard batches
        most = limit.HEALTHY_UPDATE if is_lasting else limit.MOST_UPDATE
        if not signs or self._largest_update <= most:
            return None
        if self._broken and "The data" in self._broken.message:
            return None
        first = min(signs, key=lambda finding: finding.step or 0)
        what = first.message if first is upset else f"Step {first.step} shows {first.kind}."
        message = (
            f"{what} One step has changed the weights by up to {self._largest_update:.2g} of their "
            f"size, where about {limit.HEALTHY_UPDATE:g} is healthy. Go back to before that step, "
            "and use a tenth of the rate or less."
        )
        return Finding(
            "rate_too_high", ERROR, first.layer, self._largest_update, message, first.step
        )

    def _too_low(self) -> Finding | None:
        least = limit.SLOW_UPDATE if self._is_under_way() else limit.LEAST_UPDATE
        if len(self._updates) < 2 or max(self._updates) > least:
            return None
        size = float(median(self._updates))
        message = (
            f"A step changes the weights by {size:.2g} of their size, where about "
            f"{limit.HEALTHY_UPDATE:g} is healthy. Use about {limit.HEALTHY_UPDATE / size:.0e} "
            "times the rate, or check its schedule and the batch size given to trainer.step."
        )
        severity = WARNING if max(self._updates) > limit.LEAST_UPDATE else ERROR
        layer = self._last.layers[-1].name
        return Finding("rate_too_low", severity, layer, size, message, self._first.step)

    def _standstill(self) -> Finding | None:
        """A warning, since the net may be on a plateau that it will leave."""
        if not self._has_stalled():
            return None
        is_wild = self._largest_update > limit.WILD_UPDATE
        advice = (
            f"One step has changed the weights by {self._largest_update:.2g} of their size: start "
            "again at a tenth of the rate."
            if is_wild
            else "Check that the labels belong to their samples, and let mxinit.compare try other "
            "starts and rates."
        )
        message = (
            f"By step {self._last.step}, the loss is still hardly higher if the samples swap their "
            f"outputs. So the net has learned little beyond the labels' average. {advice}"
        )
        kind, layer = "rate_too_high" if is_wild else "no_learning", self._last.layers[-1].name
        return Finding(kind, WARNING, layer, self.course.use, message, self._first.step)

    def _idle(self, is_learning: bool) -> Finding | None:
        """Weights that have a gradient, and still are what they were."""
        before = {param.name: (param.mean, param.std) for param in self._first.params}
        weights = [p for p in self._last.params if p.grad_norm and p.name.endswith("weight")]
        idle = [p for p in weights if before.get(p.name) == (p.mean, p.std)]
        has_moved = bool(self._updates) and max(self._updates) > limit.LEAST_UPDATE
        if self._count < WINDOW or not idle or not (has_moved or idle == weights):
            return None
        heads = [param for param in idle if param.layer and self._last[param.layer].is_head]
        first = (heads or idle)[0]
        message = (
            f"{first.path} has a gradient, but has not changed since step {self._first.step}. "
            "Check that the Trainer has it, that trainer.step runs, and that the rate is not 0."
        )
        # Fine-tuning often gives the Trainer the last layer alone.
        severity = ERROR if idle == weights or (heads and not is_learning) else WARNING
        if severity == WARNING:
            message += " If it is meant to stay, grad_req='null' saves the time for its gradient."
        layer = first.layer or first.path
        return Finding("no_gradient", severity, layer, len(idle), message, self._first.step)

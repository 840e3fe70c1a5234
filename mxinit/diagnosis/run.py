"""Judge a training run from its traces, as they come."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import replace
from statistics import median

import numpy as np

from ..measure.trace import Trace
from . import thresholds as limit
from .diagnose import NEEDS_A_LOSS, NEEDS_AN_OPTIMIZER, Examination
from .findings import ERROR, OF_THE_START, Diagnosis, Finding, ranked
from .signal import along_main_paths
from .values import non_finite

_WINDOW = 3  # recordings, since one batch's loss is noisy


class Run:
    """What it keeps does not grow with the run. `start` examined the first recorded batch."""

    def __init__(self, start: Examination, step: int) -> None:
        self._start, self._first, self._last = start, replace(start.trace, step=step), start.trace
        self._losses: deque[float] = deque(maxlen=_WINDOW)
        self._updates: deque[float] = deque(maxlen=_WINDOW)
        self._lowest, self._count = math.inf, 0
        self._broken: Finding | None = None
        self._states: dict[str, Finding] = {}  # of the units, each since it began
        self._upset: Finding | None = None  # the loss has left its course, and not come back
        self._largest_update = 0.0  # since the run was last on course

    def add(self, trace: Trace) -> None:
        """Take in a recording."""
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
            self._follow(trace, trace.loss)

    def add_updates(self, trace: Trace) -> None:
        """Take in the updates that followed a recording."""
        self._last = trace
        sizes = [p.update for p in trace.params if p.update and p.std and p.name.endswith("weight")]
        if sizes:
            self._updates.append(float(median(sizes)))
            self._largest_update = np.fmax(self._largest_update, self._updates[-1])

    def _follow(self, trace: Trace, loss: float) -> None:
        self._losses.append(loss)
        self._lowest = min(self._lowest, float(median(self._losses)))
        first, bar = self._first.loss or 0, self._bar()
        # It has lost most of what it had gained, or it has shot above where it began.
        had_learned = self._lowest < bar - 0.25 * abs(bar)
        is_off = (
            loss > bar - 0.2 * (bar - self._lowest) if had_learned else loss > first + abs(first)
        )
        if is_off and not self._upset:
            message = (
                f"The loss was down to {self._lowest:.3g}, and is {loss:.3g} at step {trace.step}."
            )
            self._upset = Finding(
                "rate_too_high", ERROR, trace.layers[-1].name, loss, message, trace.step
            )
        elif not is_off and self._is_learning():
            self._upset, self._largest_update = None, 0.0

    def _bar(self) -> float:
        """The loss to beat. A run that resumes far below a constant's need not fall further."""
        first, constant = self._first.loss or 0, self._start.constant
        return constant if first < constant - 0.3 * abs(constant) else min(first, constant)

    def _is_learning(self) -> bool:
        bar = self._bar()
        return bool(self._losses) and median(self._losses) < bar - limit.LEAST_PROGRESS * abs(bar)

    def diagnosis(self) -> Diagnosis:
        """The verdict so far. A run that learns is not blamed for how it looks."""
        at_first = [replace(f, step=self._first.step) for f in self._start.diagnosis().findings]
        is_learning = self._is_learning() and not self._broken
        found = [
            f for f in at_first if not (is_learning and f.kind in (*OF_THE_START, "high_loss"))
        ]
        known = {finding.kind for finding in at_first}
        later = [f for kind, f in self._states.items() if kind not in known and not is_learning]
        if self._broken and "non_finite" not in known:
            later.append(self._broken)
        found += [*later, *filter(None, [self._too_high(later, is_learning), self._idle()])]
        if not any(finding.severity == ERROR for finding in found) and not is_learning:
            found += filter(None, [self._too_low()])
        skipped = [s for s in self._start.skipped if s == NEEDS_A_LOSS]
        if not self._updates and NEEDS_AN_OPTIMIZER in self._start.skipped:
            skipped.append("the learning rate, as no update has been seen yet.")
        return Diagnosis(ranked(found, self._last), tuple(skipped), self._last)

    def _too_high(self, later: list[Finding], is_learning: bool) -> Finding | None:
        signs = [f for f in (self._upset, *later) if f and f.severity == ERROR]
        is_wild = self._largest_update > limit.MOST_UPDATE
        if is_learning or not signs or not (is_wild or (self._upset and self._is_lasting())):
            return None
        if self._broken and "The data" in self._broken.message:
            return None
        first = min(signs, key=lambda finding: finding.step or 0)
        what = first.message if first is self._upset else f"Step {first.step} shows {first.kind}."
        message = (
            f"{what} One step has changed the weights by up to {self._largest_update:.2g} of their "
            f"size, where about {limit.HEALTHY_UPDATE:g} is healthy. Go back to before that step, "
            "and use a tenth of the rate or less."
        )
        return Finding(
            "rate_too_high", ERROR, first.layer, self._largest_update, message, first.step
        )

    def _is_lasting(self) -> bool:
        has_stayed = self._upset and self._upset.step != self._last.step
        return bool(has_stayed and self._largest_update > limit.HEALTHY_UPDATE)

    def _too_low(self) -> Finding | None:
        if len(self._updates) < 2 or max(self._updates) > limit.LEAST_UPDATE:
            return None
        size = float(median(self._updates))
        message = (
            f"A step changes the weights by {size:.2g} of their size, where about "
            f"{limit.HEALTHY_UPDATE:g} is healthy. Use about {limit.HEALTHY_UPDATE / size:.0e} "
            "times the rate."
        )
        return Finding(
            "rate_too_low", ERROR, self._last.layers[-1].name, size, message, self._first.step
        )

    def _idle(self) -> Finding | None:
        """Weights that have a gradient, and still are what they were."""
        before = {param.name: (param.mean, param.std) for param in self._first.params}
        weights = [p for p in self._last.params if p.trainable and p.name.endswith("weight")]
        idle = [p for p in weights if p.grad_norm and before.get(p.name) == (p.mean, p.std)]
        has_moved = bool(self._updates) and max(self._updates) > limit.LEAST_UPDATE
        if self._count < _WINDOW or not idle or not (has_moved or len(idle) == len(weights)):
            return None
        message = (
            f"{idle[0].path} has a gradient, but has not changed since step {self._first.step}. "
            "Check that the Trainer has it, that trainer.step runs, and that the rate is not 0."
        )
        layer = idle[0].layer or idle[0].path
        return Finding("no_gradient", ERROR, layer, len(idle), message, self._first.step)

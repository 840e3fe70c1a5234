"""Judge a real training run, from its loss, its updates, and some of its batches."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import replace
from statistics import mean, median

from ..recording.trace import Trace
from ..training.baseline import Baseline, ConstantOutput
from ..training.objective import objective
from ..worker import in_worker
from . import thresholds as limit
from .checks import ALL, OF_THE_TRACE
from .findings import DOUBTS, ERROR, OF_THE_LOOP, SIGNAL_LOST, WARNING, Diagnosis, Finding, ranked
from .history import History
from .sample import Sample
from .verdict import decayed

_JUDGED_SAMPLES = 6


class Run:
    """What it keeps does not grow with the run. `noticed` has findings that were made elsewhere."""

    def __init__(self) -> None:
        self.losses, self.noticed = History(), dict[str, Finding]()
        self.step, self.is_broken = 0, False  # the latest, and whether its loss was not finite
        self.first: Sample | None = None
        self.samples: deque[Sample] = deque(maxlen=_JUDGED_SAMPLES)
        self._start: tuple[Trace, list[Finding]] | None = None
        self._last: Trace | None = None
        self._states: dict[str, Finding] = {}  # of the layers, each since it began
        self._updates: deque[tuple[int, float]] = deque(maxlen=500)  # the median of a step's

    def add_sample(self, sample: Sample) -> None:
        """Keep a batch. The first one keeps the weights too, so that it can be examined later."""
        if not self.first:
            self.first = sample.with_weights()
        self.samples.append(replace(sample, snapshot=None))

    def start(self) -> tuple[Trace, list[Finding]]:
        """The first batch under all the checks."""
        assert self.first
        self._start = self._start or self.first.examined(ALL)
        return self._start

    def look(self, sample: Sample) -> Trace:
        """The state of the layers now."""
        self._last, found = sample.examined(OF_THE_TRACE)
        self._states = {f.kind: self._states.get(f.kind, f) for f in found}
        if "non_finite" in self._states:
            self.noticed.setdefault("non_finite", self._states["non_finite"])
        return self._last

    def add_updates(self, step: int, updates: dict[str, float]) -> None:
        """Take in the size of each parameter's update, over that of the parameter."""
        sizes = [x for name, x in updates.items() if name.endswith("weight") and 0 < x < math.inf]
        self._updates.append((step, median(sizes) if sizes else 0))

    def diagnosis(self, has_a_goal: bool = True) -> Diagnosis:
        """The verdict so far. Without a goal, as in a GAN, the loss need not fall."""
        first, at_first = self.start() if self.first else (Trace(()), [])
        last, found, skipped = self._last or first, list(self.noticed.values()), []
        is_broken = self.is_broken or "non_finite" in self._states
        standing = self._standing() if has_a_goal and not is_broken else None
        summary = self.losses.summary(standing[0].loss if standing else None)
        if not is_broken:  # the loop may have skipped that step
            found = [replace(finding, severity=WARNING) for finding in found]
        if is_broken:
            if self.noticed["non_finite"].source != "data":
                found += [
                    *(f for f in at_first if f.kind != "non_finite"),
                    *filter(None, [self._too_high(last, [])]),
                ]
                found = _grave(found)
        elif (
            standing and Baseline.learns(*standing) and not self.losses.has_soared
        ):  # it is not blamed for how it looks
            found += [*(f for f in at_first if f.kind not in DOUBTS), *self._idle(first, last)]
            found = [replace(finding, severity=WARNING) for finding in found]
        elif standing:
            found += self._causes(first, at_first, last)
            if self.step >= limit.LEAST_STEPS_TO_STALL or any(f.severity == ERROR for f in found):
                found = _grave(found)
            skipped += (
                [] if found else ["whether the net learns, as the run does not show that yet."]
            )
        else:
            found += self._whatever_the_loss(first, at_first, last)
            why = "the loss is unknown" if has_a_goal else "nets that oppose each other need not"
            skipped.append(f"whether the loss falls below a constant output's, as {why}.")
        return Diagnosis(ranked(found, last), tuple(skipped), last, summary)

    @in_worker
    def _standing(self) -> tuple[Baseline, float] | None:
        """The bar and the loss on the latest batches, each of which was new at its step."""
        recent = [s for s in self.samples if s.step >= 0.55 * self.step] or list(self.samples)[-1:]
        bars, losses, constant = [], [], None
        for sample in recent if recent and self.start()[0].loss is not None else ():
            with sample.replica() as (replica, batch):
                run = replica.run(batch, own_loss=sample.loss is None)
                if not run.graph.exits:
                    return None
                now = objective(replica, run.result, run.batch, sample.loss)
                losses.append(now.value() if sample.value is None else sample.value)
                constant = constant or ConstantOutput(replica, batch, sample.loss)
                bars.append(constant.bar(replica, [batch], sample.loss))
        if not bars:
            return None
        return Baseline(mean(bar.loss for bar in bars), bars[0].room), mean(losses)

    def _causes(self, first: Trace, at_first: list[Finding], last: Trace) -> list[Finding]:
        """Why a run does not learn. A fault of the start has to last, and needs time to tell."""
        is_under_way = self.step - (first.step or 0) >= limit.LEAST_STEPS_TO_STALL
        is_stuck = self.step - (first.step or 0) >= limit.LEAST_STEPS_TO_STALL / 5
        lasting = [f for f in at_first if f.kind not in DOUBTS or self._states.keys() & DOUBTS]
        later = [f for f in self._states.values() if all(f.kind != g.kind for g in at_first)]
        found = [*lasting, *(later if is_stuck and not lasting else ()), *self._idle(first, last)]
        found = (
            found
            if is_stuck
            else [replace(f, severity=WARNING) if f.kind in DOUBTS else f for f in found]
        )
        if (is_under_way or later) and (shrunk := decayed(first, last)):
            return [replace(shrunk, step=first.step)]
        found += filter(None, [self._too_high(last, later, is_under_way)])
        if any(f.severity == ERROR for f in found) or self.noticed.keys() & OF_THE_LOOP:
            return found
        found += filter(None, [self._too_low(last, is_under_way)])
        if is_under_way and not found:
            message = (
                f"By step {self.step}, the loss is no lower than a constant output's. Check that "
                "the labels belong to their samples, and let mxinit compare try other "
                "starts and rates."
            )
            found.append(
                Finding("no_learning", WARNING, last.layers[-1].name, 0, message, first.step)
            )
        return found

    def _whatever_the_loss(
        self, first: Trace, at_first: list[Finding], last: Trace
    ) -> list[Finding]:
        """Where the loss does not tell: a signal that is lost for good, or one that runs away."""
        lost = [f for f in self._states.values() if f.kind in SIGNAL_LOST and f.severity == ERROR]
        is_under_way = self.step - (first.step or 0) >= limit.LEAST_STEPS_TO_STALL
        found = [f if is_under_way else replace(f, severity=WARNING) for f in lost]
        found += [replace(f, severity=WARNING) for f in at_first if f.kind not in DOUBTS]
        is_restless = bool(self._updates) and self._updates[-1][1] > limit.MOST_UPDATE
        for before, now in zip(first.layers, last.layers) if is_restless else ():
            if now.std > max(limit.HOPELESS_GROWTH, 1000 * before.std):
                message = (
                    f"{now.name} has grown from {before.std:.2g} to {now.std:.2g}, "
                    "and goes on growing. Check the sign of a custom gradient, or lower the rate."
                )
                return [Finding("exploding_signal", ERROR, now.name, now.std, message, last.step)]
        return found + self._idle(first, last)

    def _too_high(
        self, last: Trace, later: list[Finding], is_stalled: bool = False
    ) -> Finding | None:
        """Large steps, and then a loss that leaves its course, or layers that go wrong."""
        upset, ruin = self.losses.upset(), [f for f in later if f.severity == ERROR]
        signs = [
            *filter(None, [upset]),
            *((f.step or 0, f"Step {f.step} shows {f.kind}.") for f in ruin),
        ]
        step, story = min(signs, default=(0, "The net does not learn."))
        size = max((x for at, x in self._updates if at >= 0.7 * step or ruin), default=0)
        if size <= (limit.MOST_UPDATE if signs else limit.WILD_UPDATE if is_stalled else math.inf):
            return None
        message = (
            f"{story} One step has changed the weights by up to {size:.2g} of their size, where "
            f"about {limit.HEALTHY_UPDATE:g} is healthy. Start again, at a tenth of the rate."
        )
        is_grave = signs and (
            is_stalled or ruin or "non_finite" in self.noticed or self.losses.has_soared
        )
        layer = last.layers[-1].name if last.layers else "loss"
        return Finding("rate_too_high", ERROR if is_grave else WARNING, layer, size, message, step)

    def _too_low(self, last: Trace, is_under_way: bool) -> Finding | None:
        size = max((x for _, x in self._updates), default=math.inf)
        if len(self._updates) < 2 or size > (
            limit.SLOW_UPDATE if is_under_way else limit.LEAST_UPDATE
        ):
            return None
        factor = limit.HEALTHY_UPDATE / (size or 1e-8)
        message = (
            f"A step changes the weights by at most {size:.2g} of their size, where about "
            f"{limit.HEALTHY_UPDATE:g} is healthy. Use about {factor:.0e} times the rate, "
            "or check its schedule and the batch size given to trainer.step."
        )
        severity = WARNING if size > limit.LEAST_UPDATE else ERROR
        return Finding(
            "rate_too_low", severity, last.layers[-1].name, size, message, self._updates[0][0]
        )

    def _idle(self, first: Trace, last: Trace) -> list[Finding]:
        """Weights that have a gradient, and still are what they were."""
        before = {param.name: (param.mean, param.std) for param in first.params}
        weights = [p for p in last.params if p.grad_norm and p.name.endswith("weight")]
        idle = [p for p in weights if before.get(p.name) == (p.mean, p.std)]
        has_moved = any(size > limit.LEAST_UPDATE for _, size in self._updates)
        if len(self._updates) < 2 or not idle or not (has_moved or idle == weights):
            return []
        heads = [param for param in idle if param.layer and last[param.layer].is_head]
        named = (heads or idle)[0]
        message = (
            f"{named.path} has a gradient, but has not changed since step {first.step}. Check "
            "that the Trainer has it, that trainer.step runs, and that the rate is not 0. If it is "
            "meant to stay, grad_req='null' saves the time for its gradient."
        )
        severity = ERROR if idle == weights or heads else WARNING
        return [
            Finding(
                "no_gradient", severity, named.layer or named.path, len(idle), message, first.step
            )
        ]


def _grave(found: list[Finding]) -> list[Finding]:
    """In a run that fails, a fault of the loop is the likeliest cause."""
    return [replace(f, severity=ERROR) if f.kind in OF_THE_LOOP else f for f in found]

"""The losses of a short training run, and the one search for a learning rate."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import numpy as np

FEW_STEPS = 6  # in fewer, one hard batch looks like divergence
_MAX_SHIFT = 20  # half decades that a search may go from its first learning rate
_MAX_SHIFT_ON_A_PLATEAU = 6  # half decades that it goes down while no trial learns


def has_blown_up(losses: Sequence[float]) -> bool:
    """Whether a loss ends as NaN or infinity, or at over twice what it was at first."""
    if not losses:
        return False
    if not math.isfinite(losses[-1]):
        return True
    first = losses[0]
    latest = median(losses[-FEW_STEPS:])
    return len(losses) >= FEW_STEPS and not latest <= first + abs(first)


@dataclass(eq=False)
class Trial:
    """One initialization at one learning rate. `losses[i]` is that of batch i, before its step."""

    name: str
    rate: float
    losses: list[float] = field(default_factory=list)
    #: After some numbers of steps, the loss on each batch that was held out.
    held_out: dict[int, list[float]] = field(default_factory=dict)
    state: Any = None  # what its runner needs in order to continue it
    error: str | None = None  # why it crashed

    @property
    def has_ended(self) -> bool:
        """Whether more steps would be wasted."""
        return bool(self.error) or bool(self.losses and not math.isfinite(self.losses[-1]))

    @property
    def has_blown_up(self) -> bool:
        """See `has_blown_up`."""
        return has_blown_up(self.losses)

    def latest(self, steps: int | None = None) -> list[float]:
        """The training losses over the last 30% of `steps`."""
        return self.losses[window(steps or len(self.losses))]

    def unseen(self, steps: int | None = None) -> list[float]:
        """After `steps`, the loss on each of some batches that it had not trained on."""
        return self.held_out.get(steps or len(self.losses)) or self.latest(steps)

    def score(self, steps: int | None = None) -> float:
        """The mean of `unseen`; infinite if the trial has blown up by then, or ended before."""
        steps = steps or len(self.losses)
        if not 0 < steps <= len(self.losses) or has_blown_up(self.losses[:steps]):
            return math.inf
        return float(np.nan_to_num(np.mean(self.unseen(steps)), nan=math.inf, posinf=math.inf))


def window(steps: int) -> slice:
    """The last 30% of a run."""
    return slice(int(0.7 * steps), steps)


def shifted_rate(rate: float, count: int) -> float:
    """The learning rate `count` half decades away, on the scale 1, 3, 10 and so on."""
    half_decades = round(2 * math.log10(rate or 1e-8)) + count
    mantissa = 3 if half_decades % 2 else 1
    return float(f"{mantissa}e{half_decades // 2}")


def search_rate(trial_at: Callable[[float], Trial | None], rate: float, steps: int) -> float | None:
    """Try learning rates a factor of ten apart, from `rate` on. Returns the best one, if any.

    `trial_at` gives a trial that has had `steps`, or None if there is no budget for one.
    """
    scores: dict[int, float] = {}  # by the shift from `rate`, in half decades
    shift = 0
    best = 0
    while abs(shift) <= _MAX_SHIFT:
        trial = trial_at(shifted_rate(rate, shift))
        if not trial:
            break
        # Learning rates that are too low to make any difference tie, and the higher one wins.
        scores[shift] = float(f"{trial.score(steps):.5g}")
        if shift == 0:
            first_loss = trial.losses[0] if trial.losses else math.inf
        best = min(scores, key=lambda at: (scores[at], -at))
        lowest = min(scores)
        highest = max(scores)
        # While no trial lowers the loss, the best of them is no guide.
        is_plateau = scores[best] > first_loss - 0.03 * abs(first_loss)
        if scores[lowest] == math.inf or best == lowest < highest:
            shift = lowest - 2
        elif best == highest:
            shift = highest + 2
        elif is_plateau and lowest > -_MAX_SHIFT_ON_A_PLATEAU:
            shift = lowest - 2
        else:
            break
    return shifted_rate(rate, best) if scores.get(best, math.inf) < math.inf else None

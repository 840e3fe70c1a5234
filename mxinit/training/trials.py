"""The losses of a short training run, and the one search for a rate."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

FEW_STEPS = 6  # in fewer, one hard batch looks like divergence


@dataclass(eq=False)
class Trial:
    """One start at one rate. `losses[i]` is the mean loss on batch i, before the step on it."""

    name: str
    rate: float
    losses: list[float] = field(default_factory=list)
    #: Where batches recur: after some numbers of steps, the loss on each that was held out.
    held_out: dict[int, list[float]] = field(default_factory=dict)
    state: Any = None  # with which it can go on

    @property
    def has_exploded(self) -> bool:
        """Whether the loss is beyond recovery, so that more steps would be wasted."""
        first, last = self.losses[0], self.losses[-1]
        return not math.isfinite(last) or last - first > 1e3 * (abs(first) + 1)

    @property
    def is_wild(self) -> bool:
        """Whether the loss has ever been twice what it was at first."""
        return self.has_exploded or max(self.losses) > self.losses[0] + abs(self.losses[0])

    @property
    def diverges(self) -> bool:
        """Whether the loss has ended well above where it began."""
        if self.has_exploded or len(self.losses) < FEW_STEPS:
            return self.has_exploded
        return bool(np.mean(self.latest()) > self.losses[0] + 0.5 * abs(self.losses[0]))

    def latest(self, steps: int | None = None) -> list[float]:
        """The training losses over the last 30% of `steps`."""
        return self.losses[window(steps or len(self.losses))]

    def unseen(self, steps: int | None = None) -> list[float]:
        """After `steps`, the loss on each of some batches that it had not trained on."""
        return self.held_out.get(steps or len(self.losses)) or self.latest(steps)

    def score(self, steps: int | None = None) -> float:
        """The mean of `unseen`; infinite if the trial has exploded, or has not come so far."""
        if self.has_exploded or len(self.losses) < (steps or 0):
            return math.inf
        return float(np.nan_to_num(np.mean(self.unseen(steps)), nan=math.inf, posinf=math.inf))


def window(steps: int) -> slice:
    """The last 30% of a run."""
    return slice(int(0.7 * steps), steps)


def notches(rate: float, count: int) -> float:
    """The rate `count` half decades away, where 1, 3, 10 and so on are half a decade apart."""
    place = round(2 * math.log10(rate or 1e-8)) + count
    return float(f"{3 if place % 2 else 1}e{place // 2}")


def climb(
    trial_at: Callable[[float], Trial | None], rate: float, stride: int, steps: int
) -> Trial | None:
    """Try rates around `rate`, and further out while the loss improves there. Returns the best.

    `trial_at` gives a trial that has had `steps`, or None if there is no room for one.
    """
    tried: dict[int, Trial] = {}
    place, best = 0, 0
    while abs(place) <= 20 and (trial := trial_at(notches(rate, place))):
        tried[place] = trial
        # Rates that are too low to make any difference tie, and the way on from them is up.
        best = min(tried, key=lambda at: (float(f"{tried[at].score(steps):.5g}"), -at))
        low, high = min(tried), max(tried)
        if tried[best].diverges or tried[low].is_wild or best == low < high:
            place = low - stride
        elif best == high:
            place = high + stride
        elif low > -6 and tried[best].score(steps) > 0.97 * trial.losses[0]:
            place = low - stride  # on a plateau, the best is no guide
        else:
            break
    return tried.get(best)

"""When a watch keeps a pass, and when it records the layers."""

from __future__ import annotations

import time

_GROWTH = 1.05  # of the number of passes, from one sample to the next
# What recording the layers costs.
_STEPS_PER_TRACE = 4
_MIN_SECONDS_PER_TRACE = 0.02


class Schedule:
    """Samples come `every` so many passes, or else densely at first and then ever more sparsely."""

    def __init__(self, every: int | None) -> None:
        self.every = every
        #: Of the time, for recording the layers.
        self.share_for_traces = 0.015
        self._passes = 0
        self._origin = 0  # the pass from which samples grow sparser
        self._next = 0
        self._began = time.perf_counter()
        self._spent = 0.0

    @property
    def is_due(self) -> bool:
        """Whether the next pass is to be a sample."""
        if self.every:
            return self._passes % self.every == 0
        return self._passes >= self._next

    def count_pass(self) -> None:
        """Move on by one pass."""
        was_due = self.is_due
        self._passes += 1
        if was_due:
            self._next = self._origin + max(int(_GROWTH * (self._passes - self._origin)), 1)

    def sample_next(self) -> None:
        """Something has happened, which the next pass may explain."""
        self._next = self._passes

    def restart(self) -> None:
        """Another net has begun to train."""
        self._origin = self._passes
        self.sample_next()

    def takes_trace(self) -> bool:
        """Whether there is time to record the layers. If so, that time counts as spent."""
        if not self.share_for_traces:
            return False
        elapsed = time.perf_counter() - self._began
        cost = max(_MIN_SECONDS_PER_TRACE, _STEPS_PER_TRACE * elapsed / self._passes)
        if not self.every and self._spent + cost > self.share_for_traces * elapsed:
            return False
        self._spent += cost
        return True

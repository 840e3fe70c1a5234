"""Follow the loss of a training run: whether it learns, stalls, or has left its course."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from statistics import mean, median
from typing import Any

from ..model import Model
from ..recording.record import Recording
from ..recording.trace import Trace
from ..replica import replicate
from ..training.objective import Loss
from ..training.trials import use_of_the_input
from ..worker import in_worker
from . import thresholds as limit
from .findings import ERROR, Finding

WINDOW = 3  # recordings, since one batch's loss is noisy


@in_worker
def look_at(
    model: Model, data: Sequence[Any], label: Any, loss: Loss | None, with_use: bool
) -> tuple[Trace, float | None]:
    """A recording and, if it is wanted and the batch can show it, the net's use of its input."""
    with replicate(model) as replica:
        batch = replica.batch(data, label)
        trace = Recording(replica, batch, loss).trace
        has_pairs = trace.loss is not None and (batch.label is not None or loss is None)
        if with_use and has_pairs and batch.is_varied:
            return trace, use_of_the_input(replica, [batch], loss, trace.loss)
        return trace, None


class Course:
    """From the `first` loss of the run, and that of a `constant` output on the same batch."""

    def __init__(self, first: float, constant: float) -> None:
        self._first, self._lowest = first, math.inf
        # A run that resumes far below a constant's loss need not fall further.
        self._bar = constant if first < constant - 0.3 * abs(constant) else min(first, constant)
        self._losses: deque[float] = deque(maxlen=WINDOW)
        self._uses: deque[float] = deque(maxlen=limit.MOST_RECORDED_USES)
        #: Whether the use of the input is still worth the pass that measures it.
        self.has_yet_to_learn = constant < math.inf
        #: Where the loss left its course, if it has not come back.
        self.upset: Finding | None = None
        self.times_off = 0  # in a row

    def add(self, trace: Trace, loss: float, use: float | None) -> None:
        """Take in the loss of a recording, and the net's use of its input on that batch."""
        self._losses.append(loss)
        self._lowest = min(self._lowest, float(median(self._losses)))
        self.times_off = self.times_off + 1 if self._is_off(loss) else 0
        if self.times_off and not self.upset:
            message = (
                f"The loss was down to {self._lowest:.3g}, and is {loss:.3g} at step {trace.step}."
            )
            layer = trace.layers[-1].name
            self.upset = Finding("rate_too_high", ERROR, layer, loss, message, trace.step)
        elif self.is_on_course:
            self.upset = None
        if use is not None and math.isfinite(use):
            self._uses.append(use)
            latest = list(self._uses)[-WINDOW:]
            self.has_yet_to_learn = len(latest) < WINDOW or min(latest) <= limit.LEAST_USE

    def _is_off(self, loss: float) -> bool:
        """It has lost most of what it had gained, or it has shot above where it began."""
        if self._lowest < self._bar - 0.25 * abs(self._bar):
            return loss > self._bar - 0.2 * (self._bar - self._lowest)
        return loss > self._first + abs(self._first)

    @property
    def has_fallen(self) -> bool:
        """Whether the latest losses are below both the first one and a constant output's."""
        enough = self._bar - limit.LEAST_PROGRESS * abs(self._bar)
        return bool(self._losses) and median(self._losses) < enough

    @property
    def is_on_course(self) -> bool:
        """Whether the loss has fallen, and the last recording is no exception."""
        return self.has_fallen and not self.times_off

    @property
    def use(self) -> float:
        """The mean use of the input. It is infinite once that is clear, and until it is known."""
        if not self.has_yet_to_learn or len(self._uses) < limit.LEAST_RECORDED_USES:
            return math.inf
        latest = list(self._uses)[-limit.LEAST_RECORDED_USES :]
        return max(mean(self._uses), mean(latest))  # it may be rising

"""Whether a net learns: the one judge for `diagnose`, `compare` and a run that is watched."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..graph.nodes import Node
from ..replica import Replica
from ..replica.batch import Batch
from .loss_probe import LossProbe, Values
from .objective import Loss

LEAST_GAIN = 0.03


@dataclass(frozen=True)
class Baseline:
    """The `loss` of a constant output on some samples, and the `room` below that."""

    loss: float
    room: float

    def gain(self, loss: float) -> float:
        """The share of that room by which a loss on the same samples is lower."""
        return (self.loss - loss) / self.room if math.isfinite(loss) else -math.inf

    def learns(self, loss: float) -> bool:
        """Whether a loss on samples that the net has not trained on is clearly below the bar."""
        return self.gain(loss) > LEAST_GAIN


class ConstantOutput:
    """What a net can do without its input, fitted once on one batch."""

    def __init__(self, replica: Replica, batch: Batch, loss: Loss | None) -> None:
        tail = LossProbe(replica, batch, loss, replica.graph.exits)
        self._best, value = tail.best_constant(per_unit=False) if tail.now else ({}, math.inf)
        room = value - tail.floor(tail.spread_out(self._best), value - max(abs(value), 1))
        # A likelihood can have any offset, and no floor. One that compares samples is flat here.
        self._room = min(room, max(abs(value), 1)) if room > 0 else abs(value) or 1

    def bar(self, replica: Replica, batches: Sequence[Batch], loss: Loss | None) -> Baseline:
        """On `batches`, the better of that constant and of the replica's own mean output.

        The mean has whatever the net has learned of the labels' frequencies, as a dead one can.
        """
        tail = LossProbe(replica, batches[0], loss, replica.graph.exits)
        options = [{node: _mean_of(values, tail, node) for node, values in tail.now.items()}]
        options = options if batches[0].size > 1 else []
        if all(node.weight in self._best for node in tail.now):
            options.append(tail.spread_out(self._best))
        return Baseline(
            min(_loss_on(tail, batches, values) for values in options or [tail.now]), self._room
        )


def of_one_shape(batches: Sequence[Batch]) -> list[int]:
    """The places of the batches that have the commonest shape."""
    forms = [batch.form for batch in batches]
    usual = Counter(forms).most_common(1)[0][0]
    return [place for place, form in enumerate(forms) if form == usual]


def _mean_of(values: np.ndarray, tail: LossProbe, node: Node) -> np.ndarray:
    return np.broadcast_to(values.mean(axis=tail.axes[node][0], keepdims=True), values.shape)


def _loss_on(tail: LossProbe, batches: Sequence[Batch], values: Values) -> float:
    mean = np.mean([tail.loss_on(batch, values) for batch in batches])
    return float(mean) if np.isfinite(mean) else math.inf

"""The loss of a constant output, which a net that learns has to get below."""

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

#: A net learns if its `Baseline.gain` is above this.
MIN_GAIN = 0.03
_MIN_SAMPLES = 32  # for a constant to be fitted to


def learns(gain: float) -> bool:
    """Whether a gain, on samples that the net has not trained on, is clearly above none."""
    return bool(gain > MIN_GAIN)


@dataclass(frozen=True)
class Baseline:
    """The `loss` of a constant output on some samples, and the `room` for a loss to be lower."""

    loss: float
    room: float

    def gain(self, loss: float) -> float:
        """The share of that room by which a loss on the same samples is lower."""
        return (self.loss - loss) / self.room if math.isfinite(loss) else -math.inf


class ConstantOutput:
    """The best output that ignores the input. It is fitted once, on the first of `batches`."""

    def __init__(self, replica: Replica, batches: Sequence[Batch], loss: Loss | None) -> None:
        first, *others = _enough_of(batches)
        probe = LossProbe(replica, first, loss, replica.graph.output_layers)
        self._best: dict[str, np.ndarray] = {}
        if not probe.now:
            self._room = 1.0
            return
        with probe.averaged_with(others):
            self._best, value = probe.best_constant(per_unit=False)
        most_room = max(abs(value), 1)  # a likelihood can have any offset, and no floor
        room = value - probe.floor(probe.broadcast(self._best), value - most_room)
        if room > 0:
            self._room = min(room, most_room)
        else:  # a loss that compares samples with each other is flat at a constant
            self._room = abs(value) or 1

    def baseline(self, replica: Replica, batches: Sequence[Batch], loss: Loss | None) -> Baseline:
        """On `batches`, the better of that constant and of the replica's own mean output.

        The mean has whatever the net has learned of the labels' frequencies, as a dead one can.
        """
        probes = [
            LossProbe(replica, x, loss, replica.graph.output_layers) for x in _enough_of(batches)
        ]
        probe = probes[0]
        options = []
        if len(probes) * batches[0].size > 1:
            options.append({node: _mean_output(probes, node) for node in probe.now})
        if all(node.weight in self._best for node in probe.now):
            options.append(probe.broadcast(self._best))
        least = min(_loss_on(probe, batches, values) for values in options or [probe.now])
        return Baseline(least, self._room)


def _enough_of(batches: Sequence[Batch]) -> list[Batch]:
    """The first batch, with more of the same shape if it is small."""
    first = batches[0]
    alike = [batch for batch in batches if batch.form == first.form]
    return alike[: max(_MIN_SAMPLES // first.size, 1)] if first.size < 8 else [first]


def of_one_shape(batches: Sequence[Batch]) -> list[int]:
    """The indices of the batches that have the commonest shape."""
    forms = [batch.form for batch in batches]
    usual = Counter(forms).most_common(1)[0][0]
    return [index for index, form in enumerate(forms) if form == usual]


def _mean_output(probes: Sequence[LossProbe], node: Node) -> np.ndarray:
    outputs = [probe.now[node] for probe in probes if node in probe.now]
    mean = np.mean(outputs, axis=0).mean(axis=probes[0].axes[node][0], keepdims=True)
    return np.broadcast_to(mean, outputs[0].shape)


def _loss_on(probe: LossProbe, batches: Sequence[Batch], values: Values) -> float:
    mean = np.mean([probe.loss_on(batch, values) for batch in batches])
    return float(mean) if np.isfinite(mean) else math.inf

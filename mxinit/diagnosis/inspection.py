"""All that a check may look at: one pass of a replica, and what can be worked out from it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import takewhile

import numpy as np

from ..graph.graph import Graph
from ..graph.nodes import WEIGHTED, Node, upstream
from ..recording.record import Recording
from ..recording.trace import LayerStats, Trace
from ..replica import Replica
from ..replica.batch import Batch
from ..training.loss_probe import LossProbe, Values
from ..training.objective import Loss, hybridized


class Inspection:
    """A replica with its present weights, on one batch. `skipped` says what cannot be checked.

    `trace` has the statistics. The values are in `replica.weights`, under each parameter's `name`.
    """

    def __init__(self, replica: Replica, batch: Batch, loss: Loss | None) -> None:
        self.replica = replica
        self.batch = batch
        self.loss = loss
        self.own_loss = loss is None
        self.recording = Recording(replica, batch, loss)
        self.trace = self.recording.trace
        self.skipped: list[str] = []
        self.paths = [SignalPath(names, self.trace, batch.is_varied) for names in self.trace.paths]

    @cached_property
    def loss_analysis(self) -> LossAnalysis | None:
        """The analysis of the last layers and the loss, or None without a loss."""
        if self.trace.loss is None or not self.recording.has_heads:
            return None
        return LossAnalysis(self.replica, self.batch, hybridized(self.loss), self.recording)


class SignalPath:
    """The layers on the way to one output, up to the first whose values are not finite.

    `output_layers` are the last weighted layer, which may be zero on purpose, and those after it.
    `hidden` are those before it. `body` is `hidden` without pooling and softmax, which shrink the
    signal by design, and without the layers whose scale a norm layer undoes.
    """

    def __init__(self, names: Sequence[str], trace: Trace, is_varied: bool) -> None:
        self.trace = trace
        self.is_varied = is_varied
        layers = (trace[name] for name in names)
        self.layers = list(takewhile(lambda layer: math.isfinite(layer.std), layers))
        weighted = [place for place, layer in enumerate(self.layers) if layer.kind in WEIGHTED]
        last_weighted = weighted[-1] if weighted else len(self.layers)
        self.hidden = self.layers[:last_weighted]
        self.output_layers = self.layers[last_weighted:]
        self.body = [
            x for x in self.hidden if x.kind not in ("pool", "softmax") and not x.feeds_norm
        ]

    def signal(self, layer: LayerStats) -> float:
        """The layer's std across samples, or its overall std if the batch cannot show that."""
        return layer.signal if self.is_varied and layer.signal is not None else layer.std


class LossAnalysis:
    """The last layers, what follows them, and the loss."""

    def __init__(
        self, replica: Replica, batch: Batch, loss: Loss | None, recording: Recording
    ) -> None:
        self.batch = batch
        self.trace = recording.trace
        self.names = recording.names
        graph = replica.graph
        self.heads = [node for node in graph.heads if node in recording.names]
        self.activations = _last_activations(graph, self.heads)
        self.bounds = {node: node.curve.bounds for node in self.activations if node.curve}
        self.bounds.update({n: (0, 1) for n in graph.outputs if n.op == "LogisticRegressionOutput"})
        self.probe = LossProbe(replica, batch, loss, self.heads)
        self._probe_from = partial(LossProbe, replica, batch, loss)
        self.layer = recording.names[self.heads[-1]]

    @cached_property
    def free(self) -> LossProbe:
        """The loss as a function of the last activations' outputs, as if they could be anything."""
        return self._probe_from(self.activations)

    @cached_property
    def constant(self) -> tuple[Values, float]:
        """The best constant output, and its loss."""
        constants, value = self.probe.best_constant(per_unit=False)
        return self.probe.broadcast(constants), value

    @cached_property
    def is_offset(self) -> bool:
        """Whether the outputs' mean, more than their spread, puts the loss above the baseline."""
        level = self.probe.loss({n: np.full(x.shape, x.mean()) for n, x in self.probe.now.items()})
        return level > ((self.trace.loss or 0) + self.constant[1]) / 2

    def above_a_constant(self, times: float) -> float:
        """The loss that exceeds the best constant output's by `times` the size of that loss."""
        constant = self.constant[1]
        # A likelihood can be near zero or below it, without being small.
        has_a_scale = self.batch.label is not None and constant > 0
        return constant + times * (constant if has_a_scale else max(abs(constant), 1))


def _last_activations(graph: Graph, heads: list[Node]) -> list[Node]:
    """The final activations between the last layers and the loss, if there are any."""
    before = set(upstream(heads))
    labels = [node for node in graph.flow if node.op == "null" and node not in before]
    after = graph.downstream(heads) - graph.downstream(labels)  # the rest is the loss
    activations = [node for node in after if node.kind in ("activation", "softmax")]
    inner = set(upstream(source for node in activations for source in node.inputs))
    return [node for node in graph.flow if node in activations and node not in inner]

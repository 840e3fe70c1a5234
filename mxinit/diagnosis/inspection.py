"""All that a check may look at: one pass of a replica, and what can be worked out from it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import takewhile

import numpy as np

from ..graph.nodes import WEIGHTED, upstream
from ..recording.record import Recording
from ..recording.trace import LayerStats, Trace
from ..replica import Replica
from ..replica.batch import Batch
from ..training.loss_probe import LossProbe, Values
from ..training.objective import Loss, hybridized


class Inspection:
    """A replica with its present weights, on one batch. `skipped` says what cannot be checked."""

    def __init__(self, replica: Replica, batch: Batch, loss: Loss | None) -> None:
        self.replica, self.batch, self.loss, self.own_loss = replica, batch, loss, loss is None
        self.seen = Recording(replica, batch, loss)
        self.trace = self.seen.trace
        self.skipped: list[str] = []
        self.paths = [SignalPath(names, self.trace, batch.is_varied) for names in self.trace.paths]

    @cached_property
    def loss_analysis(self) -> LossAnalysis | None:
        """The end of the net, if there is a loss."""
        if self.trace.loss is None or not self.seen.has_heads:
            return None
        return LossAnalysis(self.replica, self.batch, hybridized(self.loss), self.seen)


class SignalPath:
    """The layers on the way to one output. The last weighted one may be zero on purpose.

    `body` has those before it, less pooling, which averages signal away by design, and less those
    whose scale a norm layer undoes.
    """

    def __init__(self, names: Sequence[str], trace: Trace, is_varied: bool) -> None:
        self.trace, self.is_varied = trace, is_varied
        self.layers = list(takewhile(lambda x: math.isfinite(x.std), (trace[n] for n in names)))
        weighted = [place for place, layer in enumerate(self.layers) if layer.kind in WEIGHTED]
        end = weighted[-1] if weighted else len(self.layers)
        self.hidden, self.tail = self.layers[:end], self.layers[end:]
        self.body = [
            x for x in self.hidden if x.kind not in ("pool", "softmax") and not x.feeds_norm
        ]

    def signal(self, layer: LayerStats) -> float:
        """What the layer says about the input, as far as the batch can show that."""
        return layer.signal if self.is_varied and layer.signal is not None else layer.std


class LossAnalysis:
    """The last layers, what follows them, and the loss."""

    def __init__(self, replica: Replica, batch: Batch, loss: Loss | None, seen: Recording) -> None:
        self.batch, self.trace, self.names = batch, seen.trace, seen.names
        graph = replica.graph
        self.heads = [node for node in graph.heads if node in seen.names]
        read = set(upstream(self.heads))
        labels = [node for node in graph.flow if node.op == "null" and node not in read]
        after = graph.downstream(self.heads) - graph.downstream(labels)  # the rest is the loss
        activations = [node for node in after if node.kind in ("activation", "softmax")]
        #: The last activations, if any come after the last layers.
        inner = set(upstream(source for node in activations for source in node.inputs))
        self.activations = [
            node for node in graph.flow if node in activations and node not in inner
        ]
        self.bounds = {node: node.curve.bounds for node in self.activations if node.curve}
        self.bounds.update({n: (0, 1) for n in graph.outputs if n.op == "LogisticRegressionOutput"})
        self.probe = LossProbe(replica, batch, loss, self.heads)
        self._probe_from = partial(LossProbe, replica, batch, loss)
        self.layer = seen.names[self.heads[-1]]

    @cached_property
    def free(self) -> LossProbe:
        """The loss as a function of the last activations' outputs, as if they could be anything."""
        return self._probe_from(self.activations)

    @cached_property
    def constant(self) -> tuple[Values, float]:
        """The best constant output, and its loss."""
        constants, value = self.probe.best_constant(per_unit=False)
        return self.probe.spread_out(constants), value

    @cached_property
    def is_offset(self) -> bool:
        """Whether the loss is above a constant's more for the outputs' level than their spread."""
        level = self.probe.loss({n: np.full(x.shape, x.mean()) for n, x in self.probe.now.items()})
        return level > ((self.trace.loss or 0) + self.constant[1]) / 2

    def above_a_constant(self, times: float) -> float:
        """The loss that lies above a constant output's by so many times that."""
        constant = self.constant[1]
        # A likelihood can be near zero or below it, without being small.
        has_a_scale = self.batch.label is not None and constant > 0
        return constant + times * (constant if has_a_scale else max(abs(constant), 1))

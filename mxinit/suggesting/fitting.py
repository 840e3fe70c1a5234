"""Fit a builder to many batches, layer by layer through the graph."""

from __future__ import annotations

import math

import numpy as np

from ..arrays import root_mean_square
from ..graph.nodes import WEIGHTED, Node
from ..replica.batch import Batch
from ..sampling import subkey
from .builder import ZERO, SchemeBuilder
from .heads import fit_head
from .layer_inputs import LayerInputs
from .scales import last_layers, restart
from .whitening import whiten

#: `suggest` reads no more than this.
MOST_SAMPLES = 2048
# Deeper nets train only because their formulas keep them close to linear.
_MOST_DEPTH = 30
_MOST_VALUES = 20_000_000  # that are stored, so that the config stays within its limit


def fit_to_batches(builder: SchemeBuilder, batches: list[Batch], seed: int) -> None:
    """Replace the formula of each layer for which a fit holds. `batches` are of one shape."""
    graph = builder.graph
    depth = max(
        (sum(node.kind in WEIGHTED for node in path) for path in graph.main_paths), default=0
    )
    if depth > _MOST_DEPTH or len(graph.branches) > 2 * _MOST_DEPTH:
        builder.notes["depth"] = (
            "Nothing is fitted to the data, as a net this deep needs its formulas."
        )
        return
    builder.seed = seed
    restart(builder)
    usual_inputs = builder.context.input_sizes()
    for table in builder.tables:
        _waves(builder, table)
    walk, heads = LayerInputs(builder.context.replica, batches), last_layers(builder)
    for layer in filter(lambda node: _can_be_fitted(builder, node), graph.flow):
        if builder.stored + math.prod(builder.param(layer).sizes) > _MOST_VALUES:
            continue
        key = subkey(str(seed).encode(), builder.param(layer).path)
        if layer not in graph.heads:
            whiten(builder, walk, layer, key, usual_inputs.get(layer, 0))
        elif layer in heads and layer.kind != "deconv" and layer.number("num_group", 1) == 1:
            fit_head(builder, walk, layer, key)
    if not builder.stored:
        builder.seed, builder.notes["fit"] = None, "No fit to the data held on other samples."


def _waves(builder: SchemeBuilder, table: str) -> None:
    """Sinusoids at the formula's scale: near positions start alike (Vaswani et al. 2017)."""
    values = builder.values(table)
    if values.squeeze().ndim == 2:
        length, width = values.squeeze().shape
        speeds = float(length) ** (-(np.arange(width) // 2) / (width / 2))
        waves = np.sin(np.outer(np.arange(length), speeds) + np.arange(width) % 2 * np.pi / 2)
        waves *= root_mean_square(values) / root_mean_square(waves)
        builder.fit(table, waves.reshape(values.shape), "a table of positions starts as sinusoids")


def _can_be_fitted(builder: SchemeBuilder, node: Node) -> bool:
    """Whether it is a plain product of one weight with one array, whose start is ours to set."""
    name = node.weight or ""
    if node.kind == "rnn":
        return name not in builder.settled and not builder.param(node).parts
    if (
        name not in builder.choices
        or builder.choices[name].init == ZERO
        or len(builder.calls[name]) != 1
    ):
        return False
    is_plain = node.product.is_plain if node.product else node.kind in ("dense", "conv", "deconv")
    is_dense = (
        all(x.stype == "default" for x in builder.context.batch.variables.values())
        or node in builder.graph.behind_a_layer
    )
    return (
        is_plain
        and is_dense
        and not node.attrs.get("layout", "").endswith("C")
        and name not in builder.small
    )

"""Fit the weights of a suggestion to many batches, layer by layer through the graph."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from ..arrays import root_mean_square
from ..graph.nodes import WEIGHTED, Node
from ..replica.batch import Batch
from ..sampling import subkey
from .builder import ZERO, SchemeBuilder
from .heads import fit_head
from .layer_inputs import LayerInputs
from .scales import last_layers, reinitialize
from .whitening import whiten

#: `suggest` reads no more than this.
MAX_SAMPLES = 2048
# Deeper nets train only because their formulas keep them close to linear.
_MAX_DEPTH = 30
_MAX_VALUES = 20_000_000  # fitted values in all, so that the config stays within its limit


def fit_to_batches(builder: SchemeBuilder, batches: list[Batch], seed: int) -> None:
    """Replace each layer's formula by fitted values, where those generalize to held-out samples.

    All `batches` have the same shape.
    """
    graph = builder.graph
    depth = max(map(_count_layers, graph.main_paths), default=0)
    if depth > _MAX_DEPTH or len(graph.branches) > 2 * _MAX_DEPTH:
        builder.notes["depth"] = (
            "Nothing is fitted to the data, as a net this deep needs its formulas."
        )
        return
    builder.seed = seed
    reinitialize(builder)
    usual_inputs = builder.context.input_sizes()
    for table in builder.tables:
        _fill_with_sinusoids(builder, table)
    layer_inputs = LayerInputs(builder.context.replica, batches)
    heads = last_layers(builder)
    for layer in graph.flow:
        if not _can_be_fitted(builder, layer):
            continue
        if builder.stored + math.prod(builder.param(layer).sizes) > _MAX_VALUES:
            continue
        key = subkey(str(seed).encode(), builder.param(layer).path)
        if layer not in graph.heads:
            whiten(builder, layer_inputs, layer, key, usual_inputs.get(layer, 0))
        elif layer in heads and layer.kind != "deconv" and layer.number("num_group", 1) == 1:
            fit_head(builder, layer_inputs, layer, key)
    if not builder.stored:
        builder.seed = None
        builder.notes["fit"] = "No fit to the data held on other samples."


def _count_layers(path: Iterable[Node]) -> int:
    return sum(node.kind in WEIGHTED for node in path)


def _fill_with_sinusoids(builder: SchemeBuilder, table: str) -> None:
    """Fill a position table with sinusoids at the formula's scale (Vaswani et al. 2017)."""
    values = builder.values(table)
    if values.squeeze().ndim == 2:
        length, width = values.squeeze().shape
        frequencies = float(length) ** (-(np.arange(width) // 2) / (width / 2))
        waves = np.sin(np.outer(np.arange(length), frequencies) + np.arange(width) % 2 * np.pi / 2)
        waves *= root_mean_square(values) / root_mean_square(waves)
        builder.fit(table, waves.reshape(values.shape), "a table of positions starts as sinusoids")


def _can_be_fitted(builder: SchemeBuilder, node: Node) -> bool:
    """Whether the node is a plain product of a dense array and a weight that may be replaced."""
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
    is_batch_dense = all(x.stype == "default" for x in builder.context.batch.variables.values())
    reads_dense = is_batch_dense or node in builder.graph.behind_a_layer
    return (
        is_plain
        and reads_dense
        and not node.attrs.get("layout", "").endswith("C")
        and name not in builder.small
    )

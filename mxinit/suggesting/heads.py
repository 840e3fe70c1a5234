"""Fit a last layer to any loss, by a ridge regression on that loss's gradient."""

from __future__ import annotations

import math

import numpy as np

from ..arrays import root_mean_square as rms
from ..graph.nodes import Node
from ..replica.batch import Batch
from ..training.loss_probe import LossProbe
from .builder import SchemeBuilder
from .walking import Walk, table_of
from .whitening import principal

_MOST_VALUES = 1 << 25  # of all the inputs and outputs
_MOST_DIRECTIONS = 1024
_RIDGE = 0.01  # of the mean variance
# A head that is sure of itself at first would allow the layers before it only a low rate.
_SHARE = 0.45


def fit_head(builder: SchemeBuilder, walk: Walk, head: Node, key: bytes) -> None:
    """One Newton step from the constant output, as long as samples that are held out allow."""
    context, param = builder.context, builder.param(head)
    weight = builder.values(param.name)
    (block,) = param.blocks(weight)
    units, width = len(block), block[0].size
    batches, tables = [], []
    for batch, data in walk.inputs(head):
        batches.append(batch)
        tables.append(table_of(head, data, width))
        if len(tables) * len(tables[0]) * (width + units) > _MOST_VALUES:
            break
    if len(tables) < 2:
        return
    cut = len(tables) - max(len(tables) // 4, 1)
    tail = LossProbe(context.replica, batches[0], context.loss, [head])
    axis = 1 if head.kind == "conv" else -1
    moved = np.moveaxis(tail.now[head], axis, -1).shape

    def outputs(table: np.ndarray) -> dict[Node, np.ndarray]:
        return {head: np.moveaxis(table.reshape(moved), -1, axis)}

    def slopes(table: np.ndarray, some: list[Batch]) -> np.ndarray:
        found = (tail.slope(outputs(table), batch)[1][head] for batch in some)
        return np.concatenate([np.moveaxis(x, axis, -1).reshape(-1, units) for x in found])

    def held_out(matrix: np.ndarray, offset: np.ndarray) -> float:
        pairs = zip(tables[cut:], batches[cut:])
        return float(np.mean([tail.loss_on(b, outputs(x @ matrix + offset)) for x, b in pairs]))

    has_bias = bool(head.bias) and head.bias not in {*context.kept, *builder.own}
    offset = builder.values(head.bias) if head.bias else np.zeros(units)
    level, spread = np.tile(offset, (len(tables[0]), 1)), float(tail.now[head].std()) or 1
    slope = slopes(level, batches[:cut])
    # Each unit's own curvature, or a rare class would hardly move.
    nudge = np.random.RandomState(0).choice([-spread, spread], level.shape) / 4
    bend = ((slopes(level + nudge, batches[:1]) - slope[: len(level)]) / nudge).mean(axis=0)
    way = -slope / (np.maximum(bend, bend.mean() / 10) if bend.mean() > 0 else rms(slope) / spread)
    rows = np.concatenate(tables[:cut])
    mean = rows.mean(axis=0) * has_bias
    rows -= mean
    if not (np.isfinite(way).all() and 0 < rms(rows) < math.inf):
        return
    variances, directions = principal(rows, min(_MOST_DIRECTIONS, *rows.shape), key)
    ridge = len(rows) * (variances + _RIDGE * rms(rows) ** 2)
    step = directions @ (directions.T @ (rows.T @ way) / ridge[:, None])
    shift = way.mean(axis=0) * has_bias
    losses = {
        x: held_out(x * step, offset + x * (shift - mean @ step)) for x in 2.0 ** np.arange(-4, 3)
    }
    length = min(losses, key=losses.__getitem__)
    if losses[length] < held_out(0 * step, offset + length * shift):
        step *= _SHARE * length
        block[...] = step.T.reshape(block.shape)
        why = "fitted to the labels: the regression of the loss's gradient on its input"
        builder.fit(param.name, weight, why)
        if head.bias and has_bias:
            builder.fit(head.bias, offset + length * shift - mean @ step, why)

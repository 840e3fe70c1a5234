"""Fit a last layer to any loss, by a ridge regression on that loss's gradient."""

from __future__ import annotations

import math

import numpy as np

from ..arrays import root_mean_square as rms
from ..graph.nodes import Node
from ..replica.batch import Batch
from ..training.loss_probe import LossProbe
from .builder import SchemeBuilder
from .layer_inputs import LayerInputs, table_of
from .whitening import principal

_MOST_VALUES = 1 << 25  # of all the inputs and outputs
_MOST_DIRECTIONS = 1024
# For classes, and for a regression: the ridge, as a share of the mean variance, and the share of
# the best step that is taken. A head that is sure of itself would allow only a low learning rate.
_RIDGE = {False: 0.1, True: 0.01}
_SHARE = {False: 0.45, True: 0.1}
_MOST_GROWTH = 4  # of the weight over the formula's. It multiplies all the other layers' gradients


def fit_head(builder: SchemeBuilder, walk: LayerInputs, head: Node, key: bytes) -> None:
    """Take part of a Newton step from the constant output, as far as held-out samples allow.

    The drawn weight stays along the directions in which the input hardly varies. There it adds no
    noise to the output, and still passes a gradient to the layers before it.
    """
    param = builder.param(head)
    weight = builder.values(param.name)
    (block,) = param.blocks(weight)
    drawn = block.reshape(len(block), -1).T
    batches, tables = _inputs(walk, head, *drawn.shape)
    if len(tables) < 2:
        return
    cut = len(tables) - max(len(tables) // 4, 1)
    loss = _HeadLoss(builder, head, batches, tables, cut)
    has_bias = bool(head.bias) and head.bias not in {*builder.context.kept, *builder.own}
    bias = builder.values(head.bias) if head.bias else np.zeros(len(block))
    targets = loss.newton_targets(bias)
    rows = np.concatenate(tables[:cut])
    mean = rows.mean(axis=0) * has_bias
    rows -= mean
    if not (np.isfinite(targets).all() and 0 < rms(rows) < math.inf):
        return

    variances, directions = principal(rows, min(_MOST_DIRECTIONS, *rows.shape), key)
    damped = (variances + _RIDGE[builder.is_regression] * rms(rows) ** 2)[:, None]
    step = directions @ (directions.T @ (rows.T @ targets) / len(rows) / damped)
    shift = targets.mean(axis=0) * has_bias
    lengths = [0, *2.0 ** np.arange(-4, 3)]
    length = min(lengths, key=lambda x: loss.held_out(x * step, bias + x * (shift - mean @ step)))
    quiet = drawn - directions @ (directions.T @ drawn * variances[:, None] / damped)
    fitted = _SHARE[builder.is_regression] * length * step
    fitted *= min(_MOST_GROWTH * rms(drawn) / (rms(fitted) or 1), 1)
    level = bias + length * shift
    least = loss.held_out(0 * step, level)
    for share in (1, 1 / 2, 1 / 4, 0):  # of the drawn weight, as much as keeps below a constant
        matrix = fitted + share * quiet
        if loss.held_out(matrix, level - mean @ matrix) < least:
            break
    if not length:  # the input says nothing about the labels yet
        matrix = quiet
    block[...] = matrix.T.reshape(block.shape)
    why = "fitted to the labels: the regression of the loss's gradient on its input"
    builder.fit(param.name, weight, why)
    if head.bias and has_bias:
        builder.fit(head.bias, level - mean @ matrix, why)


def _inputs(
    walk: LayerInputs, head: Node, width: int, units: int
) -> tuple[list[Batch], list[np.ndarray]]:
    """As many batches as there is room for, and for each the rows that the head reads."""
    batches, tables = [], []
    for batch, data in walk.inputs(head):
        batches.append(batch)
        tables.append(table_of(head, data, width))
        if len(tables) * len(tables[0]) * (width + units) > _MOST_VALUES:
            break
    return batches, tables


class _HeadLoss:
    """The loss as a function of a head's output. The batches from `cut` on are held out."""

    def __init__(
        self,
        builder: SchemeBuilder,
        head: Node,
        batches: list[Batch],
        tables: list[np.ndarray],
        cut: int,
    ) -> None:
        self._head = head
        self._fitted_to = batches[:cut]
        self._held_out = list(zip(batches[cut:], tables[cut:]))
        self._probe = LossProbe(builder.context.replica, batches[0], builder.context.loss, [head])
        self._axis = 1 if head.kind == "conv" else -1
        self._shape = np.moveaxis(self._probe.now[head], self._axis, -1).shape

    def held_out(self, matrix: np.ndarray, bias: np.ndarray) -> float:
        """The mean loss with this weight and bias."""
        outputs = ((batch, self._as_output(rows @ matrix + bias)) for batch, rows in self._held_out)
        return float(np.mean([self._probe.loss_on(*pair) for pair in outputs]))

    def newton_targets(self, bias: np.ndarray) -> np.ndarray:
        """For each row, the change to the constant output `bias` that its loss asks for."""
        constant = np.tile(bias, (math.prod(self._shape[:-1]), 1))
        spread = float(self._probe.now[self._head].std()) or 1
        gradient = self._gradient(constant, self._fitted_to)
        # Each unit's own curvature, or a rare class would hardly move.
        nudge = np.random.RandomState(0).choice([-spread, spread], constant.shape) / 4
        change = self._gradient(constant + nudge, self._fitted_to[:1]) - gradient[: len(constant)]
        curvature = (change / nudge).mean(axis=0)
        if not curvature.mean() > 0:
            return -gradient * spread / rms(gradient)
        return -gradient / np.maximum(curvature, curvature.mean() / 10)

    def _gradient(self, rows: np.ndarray, batches: list[Batch]) -> np.ndarray:
        found = (self._probe.gradient(self._as_output(rows), x)[1][self._head] for x in batches)
        return np.concatenate([np.moveaxis(x, self._axis, -1).reshape(rows.shape) for x in found])

    def _as_output(self, rows: np.ndarray) -> dict[Node, np.ndarray]:
        return {self._head: np.moveaxis(rows.reshape(self._shape), -1, self._axis)}

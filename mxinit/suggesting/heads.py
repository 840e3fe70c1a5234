"""Fit a last layer to any loss, by a ridge regression on that loss's gradient."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ..arrays import root_mean_square as rms
from ..graph.nodes import Node
from ..replica.batch import Batch
from ..training.loss_probe import LossProbe
from .builder import SchemeBuilder
from .layer_inputs import LayerInputs, table_of
from .whitening import principal

_MAX_VALUES = 1 << 25  # of all the inputs and outputs
_MAX_DIRECTIONS = 1024
# A fitted weight's RMS over the formula's. It multiplies the gradients of all the other layers.
_MAX_GROWTH = 4


@dataclass(frozen=True)
class _Caution:
    """How far a fit holds back. A confident head would allow only a low learning rate."""

    ridge: float  # as a share of the input's mean variance
    step_share: float  # the share of the best step that is taken


_CLASSIFICATION = _Caution(ridge=0.1, step_share=0.45)
_REGRESSION = _Caution(ridge=0.01, step_share=0.1)


def fit_head(builder: SchemeBuilder, layer_inputs: LayerInputs, head: Node, key: bytes) -> None:
    """Take part of a Newton step from the constant output, as far as held-out samples allow.

    The drawn weight stays along the directions in which the input hardly varies. There it adds no
    noise to the output, and still passes a gradient to the layers before it.
    """
    param = builder.param(head)
    weight = builder.values(param.name)
    (block,) = param.blocks(weight)
    drawn = block.reshape(len(block), -1).T
    batches, tables = _inputs(layer_inputs, head, *drawn.shape)
    if len(tables) < 2:
        return
    cut = len(tables) - max(len(tables) // 4, 1)
    loss = _HeadLoss(builder, head, batches, tables, cut)
    has_bias = bool(head.bias) and head.bias not in {*builder.context.kept, *builder.own}
    bias = builder.values(head.bias) if head.bias else np.zeros(len(block))
    targets = loss.newton_targets(bias)
    rows = np.concatenate(tables[:cut])
    mean = rows.mean(axis=0)
    shift = targets.mean(axis=0)
    if not has_bias:  # only a bias can centre the input, or shift the output
        mean *= 0
        shift *= 0
    rows -= mean
    if not (np.isfinite(targets).all() and 0 < rms(rows) < math.inf):
        return

    caution = _REGRESSION if builder.is_regression else _CLASSIFICATION
    variances, directions = principal(rows, min(_MAX_DIRECTIONS, *rows.shape), key)
    damped = (variances + caution.ridge * rms(rows) ** 2)[:, None]
    step = directions @ (directions.T @ (rows.T @ targets) / len(rows) / damped)
    lengths = [0, *2.0 ** np.arange(-4, 3)]
    length = min(lengths, key=lambda x: loss.held_out(x * step, bias + x * (shift - mean @ step)))
    # What is left of the drawn weight without the input's leading directions.
    residual = drawn - directions @ (directions.T @ drawn * variances[:, None] / damped)
    fitted = caution.step_share * length * step
    fitted *= min(_MAX_GROWTH * rms(drawn) / (rms(fitted) or 1), 1)
    mean_output = bias + length * shift
    baseline = loss.held_out(0 * step, mean_output)
    # Keep as much of the drawn weight as still beats a constant output.
    for share in (1, 1 / 2, 1 / 4, 0):
        matrix = fitted + share * residual
        if loss.held_out(matrix, mean_output - mean @ matrix) < baseline:
            break
    if not length:  # the input says nothing about the labels yet
        matrix = residual
    block[...] = matrix.T.reshape(block.shape)
    why = "fitted to the labels: the regression of the loss's gradient on its input"
    builder.fit(param.name, weight, why)
    if head.bias and has_bias:
        builder.fit(head.bias, mean_output - mean @ matrix, why)


def _inputs(
    layer_inputs: LayerInputs, head: Node, width: int, units: int
) -> tuple[list[Batch], list[np.ndarray]]:
    """As many batches as there is room for, and for each the rows that the head reads."""
    batches = []
    tables = []
    for batch, data in layer_inputs.inputs(head):
        batches.append(batch)
        tables.append(table_of(head, data, width))
        if len(tables) * len(tables[0]) * (width + units) > _MAX_VALUES:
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
        """The mean loss on the held-out batches, with this weight and bias."""
        losses = []
        for batch, rows in self._held_out:
            output = self._as_output(rows @ matrix + bias)
            losses.append(self._probe.loss_on(batch, output))
        return float(np.mean(losses))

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
        """The gradient at the output `rows` under the labels of each batch, one below another."""
        tables = []
        for batch in batches:
            _, gradients = self._probe.gradient(self._as_output(rows), batch)
            tables.append(np.moveaxis(gradients[self._head], self._axis, -1).reshape(rows.shape))
        return np.concatenate(tables)

    def _as_output(self, rows: np.ndarray) -> dict[Node, np.ndarray]:
        return {self._head: np.moveaxis(rows.reshape(self._shape), -1, self._axis)}

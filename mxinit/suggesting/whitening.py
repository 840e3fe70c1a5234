"""Give each layer the leading directions of its input, decorrelated and centred.

Its units are then uncorrelated and of equal variance, so the layers after it learn along all
directions at about one speed (Krähenbühl et al. 2015). The formula still sets the scale.
"""

from __future__ import annotations

import numpy as np

from ..arrays import root_mean_square as rms
from ..graph.nodes import Node
from ..sampling import Distribution, orthogonal, subkey
from .builder import SchemeBuilder
from .layer_inputs import LayerInputs, table_of

_MAX_VALUES = 1 << 24  # in a layer's table
_SIZE = 0.7  # the output's RMS, relative to the formula's
_NORMALIZED_SIZE = 1.5  # before a norm layer: the weight's RMS, relative to the formula's
_MIN_SIZE = 0.35  # of the output, as a share of what the formulas alone give
_ROWS = 4096  # that a narrow layer is fitted to
_MAX_MISFIT = 2  # the factor by which the output's variance may differ on other samples


def whiten(
    builder: SchemeBuilder, layer_inputs: LayerInputs, layer: Node, key: bytes, usual_input: float
) -> None:
    """Fit a layer's weight and bias, if the fit generalizes to held-out samples.

    `usual_input` is the RMS of its input under the formulas alone.
    """
    if not _is_worth_whitening(builder, layer):
        return
    param = builder.param(layer)
    weight = builder.values(param.name)
    blocks, matrices = _as_matrices(layer, param.blocks(weight, per_gate=False))
    groups, units, width = matrices.shape
    tables = _tables(layer_inputs, layer, groups * width)
    if len(tables) < 2:
        return
    cut = len(tables) - max(len(tables) // 4, 1)
    training = np.concatenate(tables[:cut]).reshape(-1, groups, width)
    held_out = np.concatenate(tables[cut:]).reshape(-1, groups, width)
    is_paired = _can_pair(builder, layer, groups, units)
    is_normalized = builder.graph.feeds_norm(layer)
    bias = _free_bias(builder, layer)
    offsets = np.zeros((groups, units))
    # The layers before it have made the signal smaller already, and that must not add up.
    share = max(_SIZE, _MIN_SIZE * usual_input / (rms(training) or 1))
    for group, formula in enumerate(matrices):
        rows = training[:, group]
        mean = rows.mean(axis=0, dtype=float).astype(rows.dtype)
        if not bias and not is_normalized:  # nothing would subtract the mean
            mean *= 0
        if is_paired:
            half = _whitening(rows - mean, units // 2, subkey(key, group))
            matrix = np.vstack([half, -half])
        else:
            matrix = _whitening(rows - mean, units, subkey(key, group))
        size = rms((rows[:_ROWS] - mean) @ matrix.T)
        held_out_size = rms((held_out[:_ROWS, group] - mean) @ matrix.T)
        if not 1 / _MAX_MISFIT < (held_out_size / (size or 1)) ** 2 < _MAX_MISFIT:
            return
        if is_normalized:  # then the length of a weight sets only how fast it turns
            matrix *= _NORMALIZED_SIZE * rms(formula) / rms(matrix)
        else:
            matrix *= share * rms(rows[:_ROWS] @ formula.T) / size
        matrices[group] = matrix
        offsets[group] = -matrix @ mean
    blocks[...] = matrices.reshape(blocks.shape)
    why = "fitted to the data: its units read the leading directions of its input, whitened"
    builder.fit(param.name, weight, why)
    if bias:
        builder.fit(bias, offsets.reshape(-1), why)


def _is_worth_whitening(builder: SchemeBuilder, layer: Node) -> bool:
    """Whitening slows training down in a regression, and before an activation such as tanh."""
    if builder.is_regression:
        return False
    return not builder.activation_after(layer) or _is_rectified(builder, layer)


def _is_rectified(builder: SchemeBuilder, layer: Node) -> bool:
    activation = builder.activation_after(layer)
    return activation is not None and activation.curve.distortion() > 0.15


def _can_pair(builder: SchemeBuilder, layer: Node, groups: int, units: int) -> bool:
    """Whether the units can be pairs of h and -h, so that a ReLU loses nothing of h."""
    if groups != 1 or units % 2 or layer.kind == "deconv":
        return False
    return _is_rectified(builder, layer)


def _free_bias(builder: SchemeBuilder, layer: Node) -> str | None:
    """The layer's bias, if it can be used to centre the output."""
    if layer.bias in builder.settled or layer.kind == "deconv":
        return None
    return layer.bias


def _as_matrices(layer: Node, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A view of `blocks` with the inputs last, and a copy of it as (group, unit, input)."""
    if layer.kind == "deconv":  # each input position is spread over the kernel, by one matrix
        blocks = np.moveaxis(blocks, 2, -1)
        return blocks, blocks.reshape(len(blocks), -1, blocks.shape[-1]).copy()
    return blocks, blocks.reshape(*blocks.shape[:2], -1).copy()


def _tables(layer_inputs: LayerInputs, layer: Node, width: int) -> list[np.ndarray]:
    """For each of enough batches, some of the rows that the layer reads."""
    wanted = min(max(8 * width, _ROWS), _MAX_VALUES // width)
    tables = []
    for _, data in layer_inputs.inputs(layer):
        tables.append(table_of(layer, data, width, wanted // 4))
        if sum(map(len, tables)) >= wanted:
            break
    return tables


def _whitening(rows: np.ndarray, units: int, key: bytes) -> np.ndarray:
    """A random rotation of the leading directions, each over its std.

    The faintest are faded out, since they are mostly noise. A narrow input has few of those.
    """
    count = min(max(units, 4), *rows.shape)
    width = rows.shape[1]
    variances, directions = principal(rows, count, key)
    faint = min(width / 20_000, 0.01) * width * rms(rows) ** 2 or 1
    white = directions * (variances**0.5 / (variances + faint))
    return orthogonal(units, count, rows.dtype, key) @ white.T


def principal(rows: np.ndarray, count: int, key: bytes) -> tuple[np.ndarray, np.ndarray]:
    """The `count` largest eigenvalues of the second moments of `rows`, and their eigenvectors."""
    basis = None
    if rows.shape[1] > max(3 * count, 512):  # a random subspace, drawn towards the leading one
        basis = np.empty((rows.shape[1], count + count // 4 + 8), rows.dtype)
        Distribution(1).fill(basis, key)
        for _ in range(2):
            basis = np.linalg.qr(rows.T @ (rows @ basis))[0]
        rows = rows @ basis
    variances, directions = np.linalg.eigh((rows.T @ rows).astype(np.float64) / len(rows))
    directions = directions[:, -count:].astype(rows.dtype)
    variances = variances[-count:].clip(0).astype(rows.dtype)
    if basis is not None:
        directions = basis @ directions
    return variances, directions

"""Give each layer the leading directions of its input, decorrelated and centred.

Its units then say different things of equal weight, so the layers after it learn along all
directions at about one speed (Krähenbühl et al. 2015). The formula still sets the scale.
"""

from __future__ import annotations

import numpy as np

from ..arrays import root_mean_square as rms
from ..graph.nodes import Node
from ..sampling import Distribution, orthogonal, subkey
from .builder import SchemeBuilder
from .layer_inputs import LayerInputs, table_of

_MOST_VALUES = 1 << 24  # in a layer's table
# The output's size, as a share of the formula's; and before a norm layer, the weight's.
_SIZE, _NORMALIZED_SIZE = 0.7, 1.5
_LEAST_SIZE = 0.35  # of the output, as a share of what the formulas alone give
_ROWS = 4096  # that a narrow layer is fitted to
_MOST_MISFIT = 2  # the factor by which the output's variance may differ on other samples


def whiten(
    builder: SchemeBuilder, walk: LayerInputs, layer: Node, key: bytes, usual_input: float
) -> None:
    """Fit a layer's weight and bias, if that holds on samples that it was not fitted to.

    Under the formulas alone, its input had an RMS of `usual_input`.
    """
    after = builder.activation_after(layer)
    is_rectified = bool(after and after.curve.distortion() > 0.15)
    if builder.is_regression or (after and not is_rectified):  # there it costs steps
        return
    param, old = builder.param(layer), builder.values(layer.weight or "")
    blocks = param.blocks(old, per_gate=False)
    if layer.kind == "deconv":  # each input position is spread over the kernel, by one matrix
        blocks = np.moveaxis(blocks, 2, -1)
        matrices = blocks.reshape(len(blocks), -1, blocks.shape[-1]).copy()
    else:
        matrices = blocks.reshape(*blocks.shape[:2], -1).copy()
    groups, units, width = matrices.shape
    tables = _tables(walk, layer, groups * width)
    if len(tables) < 2:
        return
    cut = len(tables) - max(len(tables) // 4, 1)
    fitted, other = (
        np.concatenate(part).reshape(-1, groups, width) for part in (tables[:cut], tables[cut:])
    )
    # With h and -h before a ReLU, nothing of h is lost.
    is_paired = is_rectified and groups == 1 and units % 2 == 0 and layer.kind != "deconv"
    bias = layer.bias if layer.bias not in builder.settled and layer.kind != "deconv" else None
    is_normalized, offsets = builder.graph.feeds_norm(layer), np.zeros((groups, units))
    # The layers before it have made the signal smaller already, and that must not add up.
    share = max(_SIZE, _LEAST_SIZE * usual_input / (rms(fitted) or 1))
    for group, formula in enumerate(matrices):
        rows = fitted[:, group]
        mean = rows.mean(axis=0, dtype=float).astype(rows.dtype) * bool(bias or is_normalized)
        new = _whitening(rows - mean, units // (1 + is_paired), subkey(key, group))
        new = np.vstack([new, -new]) if is_paired else new
        size, on_other = (rms((x[:_ROWS] - mean) @ new.T) for x in (rows, other[:, group]))
        if not 1 / _MOST_MISFIT < (on_other / (size or 1)) ** 2 < _MOST_MISFIT:
            return
        if is_normalized:  # then the length of a weight sets only how fast it turns
            new *= _NORMALIZED_SIZE * rms(formula) / rms(new)
        else:
            new *= share * rms(rows[:_ROWS] @ formula.T) / size
        matrices[group], offsets[group] = new, -new @ mean
    blocks[...] = matrices.reshape(blocks.shape)
    why = "fitted to the data: its units read the leading directions of its input, whitened"
    builder.fit(param.name, old, why)
    if bias:
        builder.fit(bias, offsets.reshape(-1), why)


def _tables(walk: LayerInputs, layer: Node, width: int) -> list[np.ndarray]:
    """For each of enough batches, some of the rows that the layer reads."""
    wanted, tables = min(max(8 * width, _ROWS), _MOST_VALUES // width), []
    for _, data in walk.inputs(layer):
        tables.append(table_of(layer, data, width, wanted // 4))
        if sum(map(len, tables)) >= wanted:
            break
    return tables


def _whitening(rows: np.ndarray, units: int, key: bytes) -> np.ndarray:
    """A random rotation of the leading directions, each over its std.

    The faintest are faded out, since they are mostly noise. A narrow input has few of those.
    """
    count, width = min(max(units, 4), *rows.shape), rows.shape[1]
    variances, directions = principal(rows, count, key)
    faint = min(width / 20_000, 0.01) * width * rms(rows) ** 2 or 1
    white = directions * (variances**0.5 / (variances + faint))
    return orthogonal(units, count, rows.dtype, key) @ white.T


def principal(rows: np.ndarray, count: int, key: bytes) -> tuple[np.ndarray, np.ndarray]:
    """The largest mean squares of `rows` along any directions, and those directions as columns."""
    basis = None
    if rows.shape[1] > max(3 * count, 512):  # a random subspace, drawn towards the leading one
        basis = np.empty((rows.shape[1], count + count // 4 + 8), rows.dtype)
        Distribution(1).fill(basis, key)
        for _ in range(2):
            basis = np.linalg.qr(rows.T @ (rows @ basis))[0]
        rows = rows @ basis
    variances, directions = np.linalg.eigh((rows.T @ rows).astype(np.float64) / len(rows))
    directions = directions[:, -count:].astype(rows.dtype)
    return variances[-count:].clip(0).astype(
        rows.dtype
    ), directions if basis is None else basis @ directions

"""Initializers that keep the length of the signal."""

from __future__ import annotations

import math

import mxnet as mx
import numpy as np

from ..errors import MxinitError, flag
from ..param import Param
from ..sampling import orthogonal, subkey
from .base import Initializer, require_float, require_rank
from .gains import checked_gain, gain_value


class Blockwise(Initializer, register=False):
    """Fills a weight one group or gate at a time, each seen as (outputs, inputs, *kernel)."""

    gain: float | str
    per_gate = True

    def matrix(self, rows: int, columns: int, dtype: np.dtype, key: bytes) -> np.ndarray:
        """The (outputs, inputs) matrix at the kernel's centre, before the gain."""
        return orthogonal(rows, columns, dtype, key)

    def squared_norm(self, rows: int, columns: int) -> float:
        """The sum of the squares of `matrix`."""
        return min(rows, columns)

    def check(self, param: Param) -> None:
        """Raise unless `param` is a float matrix or kernel."""
        require_rank(self, param, 2, "a matrix or a kernel")
        require_float(self, param, gain_value(self.gain))

    def fill(self, out: np.ndarray, param: Param, key: bytes) -> None:
        """Write each block's matrix at the centre of the kernel, and zeros around it."""
        out[...] = 0
        for number, block in enumerate(param.blocks(out)):
            rows, columns, *kernel = block.shape
            matrix = self.matrix(rows, columns, out.dtype, subkey(key, number))
            block[(..., *(size // 2 for size in kernel))] = gain_value(self.gain) * matrix

    def std(self, param: Param) -> float | None:
        """The RMS of the values, the zeros included."""
        _, rows, columns, *kernel = param.block_shape()
        size = rows * columns * math.prod(kernel)
        return gain_value(self.gain) * math.sqrt(self.squared_norm(rows, columns) / size)


class Orthogonal(Blockwise):
    """gain * Q, with Q uniform over (outputs, inputs * kernel) matrices that are orthogonal.

    Each group, and with `per_gate` each gate, gets its own Q (Saxe et al. 2014). With `flat` the
    layer is ignored, and the rows as they are stored are one Q, as in `mx.init.Orthogonal`.

    >>> Orthogonal("relu")
    Orthogonal(gain='relu', per_gate=True)
    """

    flat = False

    def __init__(self, gain: float | str = 1, per_gate: bool = True, *, flat: bool = False) -> None:
        whole = {"flat": True} if flag("flat", flat) else {}
        super().__init__(gain=checked_gain(gain), per_gate=flag("per_gate", per_gate), **whole)

    def check(self, param: Param) -> None:
        """Raise unless `param` is a float array, and a matrix or a kernel unless `flat`."""
        require_rank(self, param, 1 if self.flat else 2, "a matrix or a kernel")
        require_float(self, param, gain_value(self.gain))

    def _blocks(self, values: np.ndarray, param: Param) -> np.ndarray:
        return values[None] if self.flat else param.blocks(values, self.per_gate)

    def fill(self, out: np.ndarray, param: Param, key: bytes) -> None:
        """Write an orthogonal matrix into each block."""
        for number, block in enumerate(self._blocks(out, param)):
            matrix = orthogonal(len(block), block[0].size, out.dtype, subkey(key, number))
            np.multiply(matrix.reshape(block.shape), gain_value(self.gain), out=block)

    def std(self, param: Param) -> float | None:
        """The gain over the root of a block's longer side."""
        _, rows, *inputs = self._blocks(np.broadcast_to(0, param.sizes), param).shape
        return gain_value(self.gain) / math.sqrt(max(rows, math.prod(inputs)))

    def to_stock(self) -> mx.init.Initializer:
        """`mx.init.Orthogonal`, which sees neither groups nor gates."""
        return mx.init.Orthogonal(gain_value(self.gain), "normal")


class DeltaOrthogonal(Blockwise):
    """An orthogonal matrix at the centre of the kernel, and zeros around it (Xiao et al. 2018).

    >>> DeltaOrthogonal()
    DeltaOrthogonal(gain=1.0)
    """

    def __init__(self, gain: float | str = 1) -> None:
        super().__init__(gain=checked_gain(gain))


class Identity(Blockwise):
    """The identity matrix, at the centre of the kernel if there is one.

    >>> Identity()
    Identity(gain=1.0)
    """

    random = False
    std = Initializer.std

    def __init__(self, gain: float | str = 1) -> None:
        super().__init__(gain=checked_gain(gain))

    def matrix(self, rows: int, columns: int, dtype: np.dtype, key: bytes) -> np.ndarray:
        """The identity, with zeros where it is not square."""
        return np.eye(rows, columns)


class Mirrored(Blockwise):
    """[[W, -W], [-W, W]] with W orthogonal, at the centre of the kernel if there is one.

    Since relu(h) - relu(-h) = h, a ReLU net built of these starts out linear at any depth
    (Balduzzi et al. 2017). Its first layer mirrors only the `outputs`, and its last only the
    `inputs`. On an odd side, the last output copies the first, and the last input is ignored.

    >>> Mirrored(inputs=False)
    Mirrored(inputs=False, outputs=True, gain=1.0)
    """

    inputs: bool
    outputs: bool

    def __init__(self, inputs: bool = True, outputs: bool = True, gain: float | str = 1) -> None:
        super().__init__(
            inputs=flag("inputs", inputs), outputs=flag("outputs", outputs), gain=checked_gain(gain)
        )

    def check(self, param: Param) -> None:
        """Raise unless each mirrored side has at least two units."""
        super().check(param)
        if param.known and not all(self.halves(*param.block_shape()[1:3])):
            raise MxinitError(
                f"{self!r} needs at least 2 units on a mirrored side, but {param.path} has "
                f"shape {param.shape}"
            )

    def halves(self, rows: int, columns: int) -> tuple[int, int]:
        """The shape of W."""
        half_rows = rows // 2 if self.outputs else rows
        half_columns = columns // 2 if self.inputs else columns
        return half_rows, half_columns

    def matrix(self, rows: int, columns: int, dtype: np.dtype, key: bytes) -> np.ndarray:
        """W with its negated copies."""
        matrix = orthogonal(*self.halves(rows, columns), dtype, key)
        if self.inputs:
            matrix = np.hstack([matrix, -matrix, np.zeros((len(matrix), columns % 2), dtype)])
        return np.vstack([matrix, -matrix, matrix[: rows % 2]]) if self.outputs else matrix

    def squared_norm(self, rows: int, columns: int) -> float:
        """The sum of the squares of W, times the number of its copies."""
        half = self.halves(rows, columns)
        copies_per_row = 2 if self.inputs else 1
        return min(half) * copies_per_row * rows / half[0]

"""Fixed patterns for particular layers."""

from __future__ import annotations

from functools import reduce

import numpy as np

from ..errors import MxinitError, number
from ..param import Param
from .base import Initializer, require_float, require_rank


class Bilinear(Initializer):
    """A transposed convolution that upsamples each channel by interpolation, and mixes none.

    For a factor f, use stride f, kernel 2f - f % 2 and padding f // 2.

    >>> Bilinear()
    Bilinear()
    """

    random = False

    def __init__(self) -> None:
        super().__init__()

    def check(self, param: Param) -> None:
        """Raise unless `param` is a float kernel."""
        require_rank(self, param, 3, "a convolution kernel")
        require_float(self, param)

    def fill(self, out: np.ndarray, param: Param, key: bytes) -> None:
        """Write the interpolation kernel from each channel to itself."""
        blocks = param.blocks(out)
        _, rows, columns, *kernel = blocks.shape
        ramps = [1 - abs(np.arange(size) - (size - 1) / 2) / ((size + 1) // 2) for size in kernel]
        # Without a layer the groups are unknown, but they show as a repeat of the diagonal.
        channels = np.arange(min(rows, columns) if param.layer else rows)
        out[...] = 0
        blocks[:, channels, channels % columns] = reduce(np.multiply.outer, ramps)


class LSTMBias(Initializer):
    """Zeros, but `forget_bias` at an LSTM's forget gate (Jozefowicz et al. 2015).

    An LSTM adds two biases, so if both are given this, the value goes into `i2h_bias` alone.
    A recurrent layer that has no forget gate gets zeros.

    >>> LSTMBias()
    LSTMBias(forget_bias=1.0)
    """

    random = False
    is_draw = True
    forget_bias: float

    def __init__(self, forget_bias: float = 1) -> None:
        super().__init__(forget_bias=number("forget_bias", forget_bias))

    def check(self, param: Param) -> None:
        """Raise unless `param` is the bias of a recurrent layer."""
        require_float(self, param, abs(self.forget_bias))
        shape = param.shape or (0,)
        fits = param.layer.kind == "rnn" if param.layer else param.gates == 3 or not shape[0] % 4
        if len(shape) != 1 or not fits:
            raise MxinitError(
                f"{self!r} needs the bias of an LSTM, not {param.path} of shape {param.shape}. "
                "For a cell of your own, mx.init.LSTMBias fills the second quarter of any vector"
            )

    def fill(self, out: np.ndarray, param: Param, key: bytes) -> None:
        """Write zeros, and the forget bias into the second of an LSTM's four gates."""
        out[...] = 0
        has_forget_gate = param.gates == 4 if param.layer else param.gates != 3
        if has_forget_gate:
            out.reshape(4, -1)[1] = self.forget_bias

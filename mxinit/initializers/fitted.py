"""Initializers that reproduce a fit to data, in a form that is small enough for a config."""

from __future__ import annotations

import base64
import math
import reprlib
from typing import Any

import numpy as np

from ..errors import MxinitError, choice, flag, integer, number
from ..param import Param
from ..sampling import subkey
from .base import Initializer, require_float
from .config import as_formula
from .constant import Constant

_LARGEST = 2.0**14  # of the stored values, so that small ones keep their digits too


class Fitted(Initializer):
    """`scale` times the little-endian float16 numbers in the base64 text `values`, row by row.

    With `pairs`, they are the first half of the rows, and the second half is their negative.
    `suggest(batches=...)` makes these, each with the `formula` that a net on other data should get
    in its place. `Fitted.of(array)` makes one of any array.

    >>> Fitted.of([[1, 2], [-1, -2]]).dumps()[:69]
    '["mxinit.fitted", {"shape": [2, 2], "scale": 0.0001220703125, "pairs"'
    """

    random = False
    needs_layer = False
    shape: list[int]
    scale: float
    pairs: bool
    values: str
    formula: Initializer | None = None

    def __init__(
        self, shape: Any, values: str, scale: float = 1, pairs: bool = False, formula: Any = None
    ) -> None:
        try:
            shape = [integer("shape", size, least=1) for size in shape]
            stored = np.frombuffer(base64.b64decode(values, validate=True), "<f2")
        except (TypeError, ValueError):
            raise MxinitError(
                f"shape must be a list of sizes, and values base64, not {reprlib.repr(values)}"
            ) from None
        count = 2 * stored.size if flag("pairs", pairs) else stored.size
        if count != math.prod(shape) or not np.isfinite(stored).all():
            raise MxinitError(f"values does not hold the finite numbers of shape {shape}")
        optional = {} if formula is None else {"formula": as_formula(formula)}
        super().__init__(
            shape=shape, scale=number("scale", scale), pairs=bool(pairs), **optional, values=values
        )

    @property
    def is_draw(self) -> bool:
        """Whether `suggest` made these values, in which case it may replace them."""
        return self.formula is not None

    @classmethod
    def of(cls, array: Any, formula: Any = None) -> Fitted:
        """The initializer that gives `array`, to three digits."""
        array = np.atleast_1d(np.asarray(array, float))
        half = len(array) // 2
        pairs = np.array_equal(array[:half], -array[half:])
        scale = float(np.abs(array).max()) / _LARGEST or 1.0
        stored = ((array[:half] if pairs else array) / scale).astype("<f2")
        return cls(array.shape, base64.b64encode(stored.tobytes()).decode(), scale, pairs, formula)

    def check(self, param: Param) -> None:
        """Raise unless `param` is a float array of this shape."""
        require_float(Constant(self.scale), param, abs(self.scale) * _LARGEST)  # with a short repr
        if param.known and list(param.sizes) != self.shape:
            raise MxinitError(
                f"values of shape {self.shape} do not fit {param.path}, {param.shape}"
            )

    def fill(self, out: np.ndarray, param: Param, key: bytes) -> None:
        """Write the values."""
        stored = np.frombuffer(base64.b64decode(self.values), "<f2").astype(np.float32) * self.scale
        out[...] = (np.concatenate([stored, -stored]) if self.pairs else stored).reshape(out.shape)


class Seeded(Initializer):
    """Always the same draw of `init`, as later layers that were fitted to that draw need it.

    The draw depends on `seed`, and `by` on the layer's "position", which is the same in an export,
    or on the parameter's "path". Without `by` it goes by position too, but cannot tell apart
    weights of one shape that are packed into one product.

    >>> Seeded("mxinit.lecun", 3, by="position")
    Seeded(init=['mxinit.lecun', {'rnd_type': 'gaussian'}], seed=3, by='position')
    """

    random = False
    init: Initializer
    seed: int
    by: str | None = None

    def __init__(self, init: Any, seed: int = 0, by: str | None = None) -> None:
        optional = {} if by is None else {"by": choice("by", by, ("position", "path"))}
        super().__init__(init=as_formula(init), seed=integer("seed", seed), **optional)
        self.__dict__["needs_weight"] = self.init.needs_weight

    @property
    def is_draw(self) -> bool:
        """Whether the values of `init` hold nothing learned."""
        return self.init.is_draw

    def check(self, param: Param) -> None:
        """Raise unless `init` can fill `param`."""
        self.init.check(param)

    def fill(self, out: np.ndarray, param: Param, key: bytes) -> None:
        """Write the values of `init` for a key of its own."""
        self.init.fill(out, param, subkey(b"%d" % self.seed, self._identity(param)))

    def _identity(self, param: Param) -> Any:
        """Return the label that gives `param` a random stream of its own."""
        if self.by == "path":
            return param.path
        position = param.position
        if self.by and position[0] == (None, None):  # the order of the layers is not known
            return param.path
        return (*position, param.twin) if self.by and param.twin else position

    def std(self, param: Param) -> float | None:
        """The std that `init` intends."""
        return self.init.std(param)

"""Initializers that write given values, or keep the present ones."""

from __future__ import annotations

import reprlib
from typing import Any, NoReturn

import mxnet as mx
import numpy as np

from ..errors import MxinitError, flag
from ..param import Param
from .base import Initializer


class Constant(Initializer):
    """One number, or an NDArray, NumPy array or nested list of exactly the parameter's shape.

    With `broadcast`, an array is repeated to fit, as `mx.init.Constant` does.

    >>> Constant(np.eye(2)).dumps()
    '["mxinit.constant", {"value": [[1.0, 0.0], [0.0, 1.0]]}]'
    """

    random = False
    needs_layer = False
    broadcast = False
    value: float | np.ndarray

    def __init__(self, value: Any, *, broadcast: bool = False) -> None:
        array = _as_array(value)
        array.flags.writeable = False
        spread = {"broadcast": True} if flag("broadcast", broadcast) and array.ndim else {}
        super().__init__(value=array if array.ndim else array.item(), **spread)

    @property
    def is_draw(self) -> bool:
        """Whether the value is one number. An array may hold learned values, such as embeddings."""
        return not isinstance(self.value, np.ndarray)

    def check(self, param: Param) -> None:
        """Raise unless the value fits the shape and the dtype of `param`."""
        value = np.asarray(self.value)
        self._check_shape(value, param)
        self._check_dtype(value, param)

    def _check_shape(self, value: np.ndarray, param: Param) -> None:
        if value.ndim and param.shape is not None:
            pairs = zip(param.shape[::-1], value.shape[::-1])
            fits = all(size in (0, n) or (self.broadcast and n == 1) for size, n in pairs)
            extra = value.shape[: max(value.ndim - len(param.shape), 0)]
            ranked = set(extra) <= {1} if self.broadcast else len(param.shape) == value.ndim
            if not fits or not ranked:
                raise MxinitError(
                    f"a Constant of shape {value.shape} does not fit {param.path}, "
                    f"of shape {param.shape}"
                )

    def _check_dtype(self, value: np.ndarray, param: Param) -> None:
        if param.dtype.kind == "f" and not value.ndim and abs(value.item()) <= 65504:
            return  # every float type holds it
        with np.errstate(all="ignore"):
            stored = value.astype(param.dtype)
        is_held = np.isfinite(stored) if param.dtype.kind == "f" else stored == value
        if not is_held.all():
            raise MxinitError(
                f"{param.path} is {param.dtype}, which cannot hold the Constant "
                f"{reprlib.repr(value.tolist())}"
            )

    def fill(self, out: np.ndarray, param: Param, key: bytes) -> None:
        """Write the value."""
        out[...] = self.value

    def std(self, param: Param) -> float:
        """The std of the value."""
        return float(np.std(self.value))

    def to_stock(self) -> mx.init.Initializer:
        """`mx.init.Constant`."""
        return mx.init.Constant(np.array(self.value) if np.ndim(self.value) else self.value)


class Keep(Initializer):
    """Leaves a parameter as it is, also under `force`. One that has no values is an error.

    A rule with `Keep` and no `role` holds for every role, running statistics included.

    >>> Keep().dumps()
    '["mxinit.keep", {}]'
    """

    random = False
    needs_layer = False

    def __init__(self) -> None:
        super().__init__()

    def check(self, param: Param) -> NoReturn:
        """Raise, since only a parameter without values is ever filled."""
        raise MxinitError(
            f"{param.path} is to be kept, but has no values: load them first, with "
            "load_parameters or set_params"
        )


def _as_array(value: Any) -> np.ndarray:
    """A private float64 copy, which holds every smaller float exactly. Huge integers stay so."""
    source = value.asnumpy() if isinstance(value, mx.nd.NDArray) else value
    try:
        # Through objects, because NumPy 1.23 accepts ragged lists with only a warning.
        array = source if isinstance(source, np.ndarray) else np.array(source, dtype=object)
        if array.dtype == object and all(np.isscalar(item) for item in array.flat):
            array = np.array(array.tolist())
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "iuf" or not array.size:
        raise MxinitError(
            f"value must be a number or a rectangular array of numbers, not {reprlib.repr(value)}"
        )
    if not np.isfinite(array).all():
        raise MxinitError(f"value must be finite, not {reprlib.repr(value)}")
    exact = array.dtype.kind == "f" or np.abs(array).max() <= 2**53
    return array.astype(np.float64 if exact else array.dtype)

"""Between MXNet's arrays and NumPy's."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.base import _LIB, check_call
from mxnet.ndarray import NDArray
from mxnet.ndarray.register import _imperative_invoke as invoke

_KEY_DRAW = {"low": 0, "high": 2**62, "shape": 1, "dtype": "int64"}
_per_thread = threading.local()


def to_mxnet(values: np.ndarray, ctx: mx.Context | None = None) -> NDArray:
    """A copy of `values` with its dtype, as the array class of the current mode."""
    make = mx.np.array if mx.util.is_np_array() else mx.nd.array
    return make(values, dtype=values.dtype, ctx=ctx or mx.cpu())


def classic(array: NDArray) -> NDArray:
    """The same memory as a classic NDArray, which `mx.nd` operators accept in either mode."""
    return array.as_nd_ndarray()


def in_this_mode(value: Any) -> Any:
    """An array or a symbol as the class that blocks expect in the current mode."""
    return value.as_np_ndarray() if mx.util.is_np_array() else value.as_nd_ndarray()


def fill_in_place(array: NDArray, fill: Callable[[np.ndarray], None]) -> None:
    """Let `fill` write the whole of `array`; where it is dense host memory, without a copy."""
    if array.stype != "default" or array.ctx.device_type == "gpu":
        values = np.empty(array.shape, array.dtype)
        fill(values)
        array[:] = to_mxnet(values)
        return
    # Operators that the engine has queued on this array would otherwise run after our write.
    check_call(_LIB.MXNDArrayWaitToWrite(array.handle))
    fill(_host_view(array))


def hand_over(array: NDArray) -> None:
    """Make the next `array.copyto(its own context)` return `array` itself.

    Gluon fills a temporary array and then copies it into the parameter. For a temporary that
    nobody else holds, the array serves as well as its copy.
    """
    if type(array) in _HANDED_OVER:
        array.__class__ = _HANDED_OVER[type(array)]


def _handed_over(kind: type) -> type:
    def copyto(array: NDArray, other: Any) -> NDArray:
        array.__class__ = kind
        return array if array.ctx == other else array.copyto(other)

    return type(kind.__name__, (kind,), {"__slots__": (), "copyto": copyto})


_HANDED_OVER = {kind: _handed_over(kind) for kind in (NDArray, mx.np.ndarray)}


def as_numpy(array: NDArray | np.ndarray) -> np.ndarray:
    """The values of `array`, for reading at once; dense host memory is not copied."""
    if isinstance(array, np.ndarray):
        return array
    if array.stype != "default" or array.ctx.device_type == "gpu" or not array.size:
        return array.asnumpy()
    array.wait_to_read()
    return _host_view(array)


def root_mean_square(array: NDArray) -> float:
    """The RMS of `array`, in float64 so that no square overflows."""
    return float(np.sqrt(np.mean(np.square(as_numpy(array), dtype=np.float64))))


def _host_view(array: NDArray) -> np.ndarray:
    address = ctypes.c_void_p()
    # This also brings an array in MKLDNN's blocked layout back to the plain one.
    check_call(_LIB.MXNDArrayGetData(array.handle, ctypes.byref(address)))
    interface = {
        "version": 3,
        "data": (address.value, False),
        "shape": array.shape,
        "typestr": np.dtype(array.dtype).str,
    }
    owner: Any = SimpleNamespace(__array_interface__=interface, keep_alive=array)
    return np.asarray(owner)


def request_key() -> Callable[[], bytes]:
    """Ask MXNet's generator for a sampling key, so that values follow `mx.random.seed`.

    Returns the means to read it, before the next request. Reading late saves a wait on the engine.
    """
    # `mx.nd.random.randint(...).asnumpy()`, less the Python that would dominate a small fill.
    if not hasattr(_per_thread, "key"):
        _per_thread.key = mx.nd.empty((1,), mx.cpu(), "int64")
    drawn = _per_thread.key
    invoke(op_handle("_random_randint"), (), _KEY_DRAW, _KEY_DRAW.values(), drawn, False, False)

    def read() -> bytes:
        key = ctypes.create_string_buffer(8)
        check_call(_LIB.MXNDArraySyncCopyToCPU(drawn.handle, key, ctypes.c_size_t(1)))
        return key.raw

    return read


def set_all(array: NDArray, value: float) -> None:
    """`array[:] = value`, without the Python of MXNet's indexing."""
    if array.stype == "default":
        invoke(op_handle("_set_value"), (), ["src"], [value], array, False, False)
    else:
        array[:] = value


@cache
def op_handle(name: str) -> int | None:
    """The address by which MXNet's C API knows an operator."""
    handle = ctypes.c_void_p()
    check_call(_LIB.NNGetOpHandle(name.encode(), ctypes.byref(handle)))
    return handle.value


def leaves(nested: Any) -> list[Any]:
    """The items of nested lists, tuples and dicts, in order."""
    if isinstance(nested, dict):
        nested = list(nested.values())
    if isinstance(nested, (list, tuple)):
        return [leaf for item in nested for leaf in leaves(item)]
    return [nested]


def map_arrays(change: Callable[[Any], Any], nested: Any) -> Any:
    """`nested` with `change` applied to each MXNet or NumPy array in it."""
    if isinstance(nested, (list, tuple)):
        return [map_arrays(change, item) for item in nested]
    if isinstance(nested, dict):
        return {key: map_arrays(change, item) for key, item in nested.items()}
    return change(nested) if isinstance(nested, (NDArray, np.ndarray)) else nested


def arrays_in(nested: Any) -> list[Any]:
    """The MXNet and NumPy arrays in `nested`."""
    return [leaf for leaf in leaves(nested) if isinstance(leaf, (NDArray, np.ndarray))]

"""Fast conversions between MXNet's arrays and NumPy's, and small helpers for both."""

from __future__ import annotations

import ctypes
import math
import os
import threading
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.base import _LIB, NDArrayHandle, c_handle_array, c_str_array, check_call
from mxnet.ndarray import NDArray
from mxnet.ndarray.ndarray import _new_alloc_handle
from mxnet.ndarray.register import _imperative_invoke as invoke
from mxnet.ndarray.sparse import BaseSparseNDArray

Form = tuple[tuple[int, ...], np.dtype, mx.Context]

_CHUNK = 1 << 16  # values that are converted to float64 at a time
_KEY_DRAW = {"low": 0, "high": 2**62, "shape": 1, "dtype": "int64"}
_per_thread = threading.local()
_give_way = getattr(os, "sched_yield", lambda: None)


def to_mxnet(values: np.ndarray, ctx: mx.Context | None = None) -> NDArray:
    """A copy of `values` with its dtype, as the array class of the current mode."""
    make = mx.np.array if mx.util.is_np_array() else mx.nd.array
    return make(values, dtype=values.dtype, ctx=ctx or mx.cpu())


def classic(array: NDArray) -> NDArray:
    """The same memory as a classic NDArray, which `mx.nd` operators accept in either mode."""
    return array.as_nd_ndarray()


def is_float(array: NDArray) -> bool:
    """Whether `array` holds floats, and at least one."""
    shape, dtype, _ = form_of(array)
    return dtype.kind == "f" and 0 not in shape


def in_this_mode(value: Any) -> Any:
    """An array or a symbol as the class that blocks expect in the current mode."""
    return value.as_np_ndarray() if mx.util.is_np_array() else value.as_nd_ndarray()


def fill_in_place(array: NDArray, fill: Callable[[np.ndarray], None], is_new: bool = False) -> None:
    """Let `fill` write the whole of `array`; where it is dense host memory, without a copy."""
    form = form_of(array)
    if isinstance(array, BaseSparseNDArray) or form[2].device_type == "gpu":
        values = np.empty(array.shape, array.dtype)
        fill(values)
        stored_as(classic(to_mxnet(values)), array.stype).copyto(classic(array))
        return
    # Operators that the engine has queued on this array would otherwise run after our write.
    # A new array has no readers, and waiting for its writers alone saves a trip to the engine.
    check_call((_LIB.MXNDArrayWaitToRead if is_new else _LIB.MXNDArrayWaitToWrite)(array.handle))
    fill(_host_view(array, form))


def stored_as(array: NDArray, stype: str) -> NDArray:
    """`array` in a storage type. A row-sparse weight needs every row, and a cast drops zeros."""
    if stype != "row_sparse":
        return array if array.stype == stype else array.tostype(stype)
    rows = mx.nd.arange(array.shape[0], ctx=array.ctx, dtype="int64")
    values = array.tostype("default")
    return mx.nd.sparse.row_sparse_array((values, rows), array.shape, array.ctx, array.dtype)


def as_numpy(array: NDArray | np.ndarray, form: Form | None = None) -> np.ndarray:
    """The values of `array`, for reading at once; dense host memory is not copied."""
    if isinstance(array, np.ndarray):
        return array
    form = form or form_of(array)
    is_sparse = isinstance(array, BaseSparseNDArray)
    if is_sparse or form[2].device_type == "gpu" or 0 in form[0]:
        return array.asnumpy()
    array.wait_to_read()
    return _host_view(array, form)


def form_of(array: NDArray) -> Form:
    """The shape, dtype and context of an array. Each takes a call to MXNet, unless we made it."""
    return getattr(array.handle, "form", None) or (array.shape, np.dtype(array.dtype), array.ctx)


def allocate(form: Form) -> NDArray:
    """A dense array without values."""
    shape, dtype, ctx = form
    handle = _new_alloc_handle(shape, ctx, False, dtype.type)
    handle.form = form
    return NDArray(handle)


def alias(array: NDArray, form: Form) -> NDArray:
    """`array.detach()`, for a dense array of a known form."""
    handle: Any = NDArrayHandle()
    check_call(_LIB.MXNDArrayDetach(array.handle, ctypes.byref(handle)))
    handle.form = form
    return NDArray(handle)


def copies_of(arrays: list[NDArray], ctx: mx.Context) -> list[NDArray]:
    """Dense copies on `ctx`. One operator makes those of the float32 matrices and vectors."""
    forms = list(map(form_of, arrays))
    dense = [x.tostype("default") if isinstance(x, BaseSparseNDArray) else x for x in arrays]
    plain = {
        place: dense[place]
        for place, (shape, dtype, home) in enumerate(forms)
        if dtype.char == "f" and len(shape) in (1, 2) and all(shape) and home == ctx
    }
    if plain:
        op = op_handle("amp_multicast")
        outputs = invoke(op, list(plain.values()), ["num_outputs"], [len(plain)], None, 0, 1)
        plain = dict(zip(plain, outputs))
    copies = [plain[i] if i in plain else classic(x).copyto(ctx) for i, x in enumerate(dense)]
    for copy, (shape, dtype, _) in zip(copies, forms):
        copy.handle.form = shape, dtype, ctx
    return copies


def evenly_spaced(table: np.ndarray, most: int) -> np.ndarray:
    """A view of at most `most` values along the last axis, from all over it."""
    size = table.shape[-1]
    step = max(math.ceil(size / most), 1)
    while size and math.gcd(step, size) > 1:  # or some channels or positions would never be seen
        step += 1
    return table[..., ::step]


def count_values(array: NDArray) -> int:
    """How many values an array stores. A sparse one has no `size`."""
    return array.data.size if isinstance(array, BaseSparseNDArray) else array.size


def standard_deviation(array: NDArray | np.ndarray) -> float:
    """The std of `array`, in float64 and piece by piece, so that a large one is not copied."""
    values = as_numpy(array).reshape(-1)
    mean = values.sum(dtype=np.float64) / max(values.size, 1)
    squares = 0.0
    for offset in range(0, values.size, _CHUNK):
        deviations = np.subtract(values[offset : offset + _CHUNK], mean, dtype=np.float64)
        squares += np.einsum("i,i->", deviations, deviations)
    return float(squares / max(values.size, 1)) ** 0.5


def root_mean_square(array: NDArray | np.ndarray) -> float:
    """The RMS of `array`, in float64 so that no square overflows."""
    return float(np.sqrt(np.mean(np.square(as_numpy(array), dtype=np.float64))))


def _host_view(array: NDArray, form: Form) -> np.ndarray:
    address = ctypes.c_void_p()
    # This also brings an array in MKLDNN's blocked layout back to the plain one.
    check_call(_LIB.MXNDArrayGetData(array.handle, ctypes.byref(address)))
    shape, dtype = form[:2]
    interface = {
        "version": 3,
        "data": (address.value, False),
        "shape": shape,
        "typestr": dtype.str,
    }
    owner: Any = SimpleNamespace(__array_interface__=interface, keep_alive=array)
    return np.asarray(owner)


def request_key() -> Callable[[], bytes]:
    """Ask MXNet's generator for a sampling key, so that values follow `mx.random.seed`.

    Returns a function that reads the key, to be called before the next request. Reading late saves
    a wait on the engine.
    """
    # `mx.nd.random.randint(...).asnumpy()`, less the Python that would dominate a small fill.
    if not hasattr(_per_thread, "key"):
        _per_thread.key = mx.nd.empty((1,), mx.cpu(), "int64")
        outputs = ctypes.cast(c_handle_array([_per_thread.key]), ctypes.POINTER(NDArrayHandle))
        _per_thread.call = (
            ctypes.c_void_p(op_handle("_random_randint")),
            0,  # the number of inputs
            None,
            ctypes.pointer(ctypes.c_int(1)),  # the number of outputs
            ctypes.pointer(outputs),
            len(_KEY_DRAW),
            c_str_array(list(_KEY_DRAW)),
            c_str_array([str(value) for value in _KEY_DRAW.values()]),
        )
        _per_thread.view = as_numpy(_per_thread.key)
    drawn = _per_thread.key
    view = _per_thread.view
    view[0] = -1  # no key is negative, so this marks it as not yet drawn
    check_call(_LIB.MXImperativeInvoke(*_per_thread.call))

    def read() -> bytes:
        # Going to sleep and being woken would take longer than a small fill.
        for _ in range(200):
            if view[0] >= 0:
                return view.tobytes()
            _give_way()
        drawn.wait_to_read()
        return view.tobytes()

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
        make = getattr(nested, "_make", tuple if isinstance(nested, tuple) else list)
        return make(map_arrays(change, item) for item in nested)
    if isinstance(nested, dict):
        return {key: map_arrays(change, item) for key, item in nested.items()}
    return change(nested) if isinstance(nested, (NDArray, np.ndarray)) else nested


def arrays_in(nested: Any) -> list[Any]:
    """The MXNet and NumPy arrays in `nested`."""
    return [leaf for leaf in leaves(nested) if isinstance(leaf, (NDArray, np.ndarray))]

"""Put a replica in the place of its model, wherever the user's code reaches that."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

from mxnet.base import _LIB, NDArrayHandle, check_call
from mxnet.ndarray import NDArray

from ..arrays import arrays_in
from ..graph.operators import recording_of
from .interception import listening


def require_own(handle: Any) -> None:
    """Raise before a write to a weight that is still the user's, or before a view of it."""
    if hasattr(handle, "is_borrowed"):
        raise ValueError("this weight is read-only")


class Redirect:
    """Turns the user's own blocks and weights into the replica's.

    A loss, or a closure inside the model, reaches them however well the model was copied. Any
    other array of the user's that has a gradient is detached, so that nothing writes to that.
    """

    def __init__(self, twin: Callable[[Any], Any], weight: Callable[[Any], NDArray | None]) -> None:
        self._twin = twin
        self._weight = weight
        self._detached: dict[int, NDArray] = {}

    def _replacement(self, handle: Any) -> NDArray | None:
        if hasattr(handle, "source") or hasattr(handle, "made_here"):
            return None
        weight = self._weight(handle)
        if weight is not None:
            return weight
        gradient = NDArrayHandle()
        check_call(_LIB.MXNDArrayGetGrad(handle, ctypes.byref(gradient)))
        if not gradient.value:
            return None
        check_call(_LIB.MXNDArrayFree(gradient))
        alias = NDArrayHandle()
        with listening(None):
            check_call(_LIB.MXNDArrayDetach(handle, ctypes.byref(alias)))
        return self._detached.setdefault(id(handle), NDArray(alias))

    def _ours(self, array: Any) -> Any:
        other = self._replacement(array.handle) if isinstance(array, NDArray) else None
        return array if other is None else other

    def _our_handle(self, handle: Any) -> Any:
        other = self._replacement(handle)
        return handle if other is None else other.handle

    def on_compiled(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run a cached graph on the replica's weights."""
        return call(args[0], *map(self._ours, args[1:]), **kwargs)

    def on_operator(self, run: Callable[..., Any], *args: Any) -> Any:
        """Run an operator on the replica's weights."""
        op, inputs, keys, values, out, *form = args
        for array in arrays_in(out):
            require_own(self._ours(array).handle)
        with recording_of(op_name(op)):
            result = run(op, list(map(self._ours, inputs)), keys, values, self._ours(out), *form)
        if out is None and isinstance(result, NDArray):
            result.handle.made_here = True
        return result

    def on_view(self, make: Callable[..., Any], *args: Any) -> Any:
        """Make a view of the replica's weight."""
        args[-1]._obj.made_here = True
        require_own(self._our_handle(args[0]))
        return make(self._our_handle(args[0]), *args[1:])

    def on_block(self, call: Callable[..., Any], *args: Any) -> Any:
        """Call the replica's block."""
        return call(self._twin(args[0]), *args[1:])


@cache
def op_name(handle: int) -> str:
    """The name of the operator at an address."""
    name = ctypes.c_char_p()
    check_call(_LIB.MXSymbolGetAtomicSymbolName(ctypes.c_void_p(handle), ctypes.byref(name)))
    return (name.value or b"").decode()

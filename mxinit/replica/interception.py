"""See the operators, views and block calls of one thread, while a replica runs in it.

Gluon's hooks miss functional operators. But every imperative operator goes through one function
of MXNet, and every view through one of a few in its C library. Stand-ins take their places while a
replica is open, and hand a call straight on unless its thread is listening.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from mxnet import gluon
from mxnet.base import _LIB
from mxnet.ndarray import CachedOp, register

# The C functions that make a view, each as f(source, ..., &result), and the operators they equal.
VIEWS = {
    "MXNDArrayReshape": "Reshape",
    "MXNDArrayReshape64": "Reshape",
    "MXNDArraySlice": "slice",
    "MXNDArraySlice64": "slice",
    "MXNDArrayAt": "slice",
    "MXNDArrayAt64": "slice",
    "MXNDArrayDetach": "BlockGrad",
    "MXShallowCopyNDArray": "",
}


class Listener(Protocol):
    """Each method gets MXNet's own function, and then the arguments that were meant for it."""

    def on_operator(self, invoke: Callable[..., Any], *args: Any) -> Any:
        """An imperative operator."""

    def on_view(self, make: Callable[..., Any], *args: Any) -> Any:
        """One of `VIEWS`."""

    def on_block(self, call: Callable[..., Any], *args: Any) -> Any:
        """The call of a Gluon block."""

    def on_compiled(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The call of a cached graph."""


_PLACES: list[tuple[Any, str, str]] = [
    (register, "_imperative_invoke", "on_operator"),
    (gluon.Block, "__call__", "on_block"),
    (CachedOp, "__call__", "on_compiled"),
    *((_LIB, name, "on_view") for name in VIEWS),
]
_thread = threading.local()
_lock = threading.Lock()
_undo: list[Callable[[], None]] = []
_holders: list[object] = []


def install_stand_ins(holder: object) -> None:
    """Put the stand-ins in place, until every `holder` has removed them."""
    with _lock:
        if not _holders:
            for owner, name, method in _PLACES:
                original = getattr(owner, name)
                _undo.append(partial(setattr, owner, name, original))
                setattr(owner, name, _stand_in(original, method))
        _holders.append(holder)


def remove_stand_ins(holder: object) -> None:
    """Give MXNet its own functions back, if `holder` was the last to need the stand-ins."""
    with _lock:
        _holders.remove(holder)
        while _undo and not _holders:
            _undo.pop()()


class listening:
    """Send this thread's calls to `listener`. With None, MXNet is called directly."""

    def __init__(self, listener: Listener | None) -> None:
        self._listener = listener

    def __enter__(self) -> None:
        self._before = getattr(_thread, "listener", None)
        _thread.listener = self._listener

    def __exit__(self, *_: object) -> None:
        _thread.listener = self._before


def _stand_in(original: Callable[..., Any], method: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        listener = getattr(_thread, "listener", None)
        if listener is None:
            return original(*args, **kwargs)
        return getattr(listener, method)(original, *args, **kwargs)

    return call

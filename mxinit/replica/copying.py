"""A private copy of a Gluon block and of all the Python state that it holds."""

from __future__ import annotations

import copy
import enum
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Iterable
from functools import partial
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet.ndarray import NDArray

_PLAIN = {type(None), bool, int, float, str, bytes}
# What Gluon keeps in every block. Much of it is only ever replaced, and so needs no copy.
_GLUONS_OWN = frozenset(vars(gluon.HybridBlock(prefix="")))
LARGE = 1 << 18  # values
_DICTS = (dict, OrderedDict)
_SHARED = (
    type,
    enum.Enum,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.ModuleType,
    mx.sym.Symbol,
    mx.nd.CachedOp,
    mx.init.Initializer,
    mx.mod.BaseModule,
    mx.Context,
    gluon.Trainer,
    gluon.data.Dataset,
    gluon.data.DataLoader,
    mx.io.DataIter,
)
# Their objects stand for something outside themselves, which a copy would be cut off from.
_SHARED_PACKAGES = {"threading", "queue", "multiprocessing", "concurrent", "logging", "tempfile"}


class LargeArrays:
    """Copies of large arrays, each made only once for all the copies of a block.

    With `borrows`, a NumPy array is not copied, and a read-only view takes its place.
    """

    def __init__(self, borrows: bool) -> None:
        self._borrows = borrows
        self._copies: dict[int, tuple[Any, Any]] = {}  # with the original, so that its id stays
        self.has_borrowed = False

    def copy_of(self, array: Any) -> Any:
        """The array to use in the place of `array`."""
        if self._borrows and type(array) is np.ndarray:
            self.has_borrowed = True
            return np.broadcast_to(array, array.shape)
        if id(array) not in self._copies:
            self._copies[id(array)] = array, array.copy()
        return self._copies[id(array)][1]

    def clear(self) -> None:
        """Free the copies."""
        self._copies.clear()


class Copier:
    """Like `copy.deepcopy`, but what cannot be copied, such as a lock or a file, is shared.

    A block loses its hooks and its cached graph, and a parameter becomes `stand_in(parameter)`.
    The arrays whose ids are in `weights` are not copied, and large ones come from `large`.
    """

    def __init__(
        self, stand_in: Callable[[Any], Any], weights: Container[int], large: LargeArrays
    ) -> None:
        self._stand_in = stand_in
        self._weights = weights
        self._large = large
        self._unfilled: list[Callable[[], None]] = []  # a stack, as objects can nest to any depth
        self._copies: dict[int, Any] = {}
        self._originals: list[Any] = []  # held, so that their ids stay theirs
        self.blocks: list[gluon.Block] = []

    def __call__(self, value: Any) -> Any:
        """The copy of `value`: always the same one, and itself if it is a copy."""
        twin = self._shell(value)
        while self._unfilled:
            self._unfilled.pop()()
        return twin

    def _shell(self, value: Any) -> Any:
        """The copy, whose parts may still be the original's."""
        if type(value) in _PLAIN:
            return value
        twin = self._copies.get(id(value))
        if twin is None:
            twin = self._copies[id(value)] = self._copy(value)
            self._copies[id(twin)] = twin
            self._originals.append(value)
        return twin

    def has(self, value: Any) -> bool:
        """Whether `value` has been copied, or is a copy."""
        return id(value) in self._copies

    def _later(self, twin: Any, parts: Any, keys: Any) -> Any:
        """Have the `parts` of `twin` under `keys` replaced by their copies."""

        def fill() -> None:
            for key in keys:
                parts[key] = self._shell(parts[key])

        self._unfilled.append(fill)
        return twin

    def _copy(self, value: Any) -> Any:
        if isinstance(value, gluon.Block):
            return self._block(value)
        if isinstance(value, gluon.Parameter):
            return self._stand_in(value)
        if isinstance(value, dict):
            twin = value.copy() if type(value) in _DICTS else copy.copy(value)
            return self._later(twin, twin, _not_plain(twin.items()))
        if type(value) in (list, deque):
            twin = value.copy()
            return self._later(twin, twin, _not_plain(enumerate(twin)))
        if type(value) is tuple:
            return tuple(map(self._shell, value))
        if isinstance(value, (NDArray, np.ndarray)):
            return self._array(value)
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make(map(self._shell, value))
        return self._callable_or_object(value)

    def _callable_or_object(self, value: Any) -> Any:
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self._shell(value.__self__))
        if isinstance(value, partial):
            keywords = {key: self._shell(item) for key, item in value.keywords.items()}
            return partial(self._shell(value.func), *self._shell(value.args), **keywords)
        if isinstance(value, _SHARED) or type(value).__module__.split(".")[0] in _SHARED_PACKAGES:
            return value
        return self._other(value)

    def _array(self, array: Any) -> Any:
        if isinstance(array, NDArray) and id(array.handle) in self._weights:
            return array
        if array.size < LARGE:
            return array.copy()
        return self._large.copy_of(array)

    def _other(self, value: Any) -> Any:
        try:
            if not hasattr(value, "__dict__"):
                return copy.deepcopy(value)
            # A second owner of a native handle would free it a second time.
            twin = value if hasattr(value, "__del__") else copy.copy(value)
        except Exception:  # whatever an object raises to say that it cannot be copied
            return value
        if twin is value:
            return value
        return self._later(twin, vars(twin), _not_plain(vars(twin).items()))

    def _block(self, block: gluon.Block) -> gluon.Block:
        twin = object.__new__(type(block))
        held = vars(block)
        self.blocks.append(twin)
        own = vars(twin)
        own.update(held)
        params = own["_params"] = object.__new__(gluon.ParameterDict)
        vars(params).update(vars(held["_params"]), _shared=None)
        params._params = {name: self._shell(param) for name, param in params._params.items()}
        own["_reg_params"] = {key: self._shell(p) for key, p in held["_reg_params"].items()}
        own["_children"] = dict(held["_children"])
        self._later(twin, own["_children"], held["_children"])
        own["_scope"] = gluon.block._BlockScope(twin)
        hooks = (*held["_forward_hooks"].values(), *held["_forward_pre_hooks"].values())
        own["_had_hooks"] = any(
            not str(getattr(h, "__module__", "")).startswith("mxinit.") for h in hooks
        )
        own["_forward_hooks"] = OrderedDict()
        own["_forward_pre_hooks"] = OrderedDict()
        if isinstance(block, gluon.HybridBlock):
            own.update(_cached_op=None, _cached_op_args=(), _callback=None)
            if not isinstance(block, gluon.SymbolBlock):
                own["_cached_graph"] = ()
        return self._later(twin, own, _not_plain((k, held[k]) for k in held.keys() - _GLUONS_OWN))


def _not_plain(items: Iterable[tuple[Any, Any]]) -> list[Any]:
    return [key for key, item in items if type(item) not in _PLAIN]

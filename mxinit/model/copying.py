"""A private copy of a Gluon block and of all the Python state that it holds."""

from __future__ import annotations

import copy
import enum
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Container
from functools import partial
from typing import Any

import mxnet as mx
from mxnet import gluon
from mxnet.ndarray import NDArray

_PLAIN = {type(None), bool, int, float, str, bytes}
# What Gluon keeps in every block. Much of it is only ever replaced, and so needs no copy.
_GLUONS_OWN = frozenset(vars(gluon.HybridBlock(prefix="")))
_DICTS = (dict, OrderedDict)
_SHARED = (
    *(type, enum.Enum, types.FunctionType, types.BuiltinFunctionType, types.ModuleType),
    *(mx.sym.Symbol, mx.nd.CachedOp, mx.init.Initializer, mx.mod.BaseModule, mx.Context),
    *(gluon.Trainer, gluon.data.Dataset, gluon.data.DataLoader, mx.io.DataIter),
)
# Their objects stand for something outside themselves, which a copy would be cut off from.
_SHARED_PACKAGES = {"threading", "queue", "multiprocessing", "concurrent", "logging", "tempfile"}


class Copier:
    """Like `copy.deepcopy`, but what cannot be copied, such as a lock or a file, is shared.

    A block loses its hooks and its cached graph, and a parameter becomes `stand_in(parameter)`.
    The arrays whose ids are in `weights` are not copied.
    """

    def __init__(self, stand_in: Callable[[Any], Any], weights: Container[int]) -> None:
        self._stand_in, self._weights = stand_in, weights
        self._copies: dict[int, Any] = {}
        self._originals: list[Any] = []  # held, so that their ids stay theirs
        self.blocks: list[gluon.Block] = []

    def __call__(self, value: Any) -> Any:
        """The copy of `value`: always the same one, and itself if it is a copy."""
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

    def _enter(self, value: Any, twin: Any) -> Any:
        """Before its parts are copied, since they may lead back to it."""
        self._copies[id(value)] = twin
        return twin

    def _copy(self, value: Any) -> Any:
        if isinstance(value, gluon.Block):
            return self._block(value)
        if isinstance(value, gluon.Parameter):
            return self._stand_in(value)
        if isinstance(value, dict):
            twin = self._enter(value, value.copy() if type(value) in _DICTS else copy.copy(value))
            for key, item in value.items():
                if type(item) not in _PLAIN:
                    twin[key] = self(item)
            return twin
        if type(value) in (list, deque):
            twin = self._enter(value, value.copy())
            twin.clear()
            twin.extend(map(self, value))
            return twin
        if type(value) is tuple:
            return tuple(map(self, value))
        if isinstance(value, NDArray):
            return value if id(value.handle) in self._weights else value.copy()
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make(map(self, value))
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self(value.__self__))
        if isinstance(value, partial):
            return partial(self(value.func), *self(value.args), **self(value.keywords))
        if isinstance(value, _SHARED) or type(value).__module__.split(".")[0] in _SHARED_PACKAGES:
            return value
        return self._other(value)

    def _other(self, value: Any) -> Any:
        try:
            if not hasattr(value, "__dict__"):
                return copy.deepcopy(value)
            # A second owner of a native handle would free it a second time.
            twin = value if hasattr(value, "__del__") else copy.copy(value)
        except Exception:  # whatever an object raises to say that it cannot be copied
            return value
        return value if twin is value else self._fill(value, twin, vars(twin))

    def _fill(self, value: Any, twin: Any, attributes: dict[str, Any]) -> Any:
        own = self._enter(value, twin).__dict__
        own.update(attributes)
        for key, item in own.items():
            if type(item) not in _PLAIN:
                own[key] = self(item)
        return twin

    def _block(self, block: gluon.Block) -> gluon.Block:
        twin, held = object.__new__(type(block)), vars(block)
        self.blocks.append(twin)
        self._fill(block, twin, {key: held[key] for key in held.keys() - _GLUONS_OWN})
        own = vars(twin)
        own.update({key: held[key] for key in held.keys() & _GLUONS_OWN})
        params = own["_params"] = object.__new__(gluon.ParameterDict)
        vars(params).update(vars(held["_params"]), _shared=None)
        params._params = {name: self(param) for name, param in params._params.items()}
        own["_reg_params"] = {key: self(param) for key, param in held["_reg_params"].items()}
        own["_children"] = {key: self(child) for key, child in held["_children"].items()}
        own["_scope"] = gluon.block._BlockScope(twin)
        own["_forward_hooks"], own["_forward_pre_hooks"] = OrderedDict(), OrderedDict()
        if isinstance(block, gluon.HybridBlock):
            own.update(_cached_op=None, _cached_op_args=(), _callback=None)
            if not isinstance(block, gluon.SymbolBlock):
                own["_cached_graph"] = ()
        return twin

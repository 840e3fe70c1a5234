"""Copies of a Gluon block whose parameters stand for a replica's weights."""

from __future__ import annotations

import ctypes
from functools import cache, partial
from typing import Any

import mxnet as mx
from mxnet import gluon
from mxnet.base import _LIB, SymbolHandle, check_call
from mxnet.gluon.block import _regroup
from mxnet.gluon.utils import shape_is_known
from mxnet.ndarray import NDArray

from ..arrays import arrays_in, classic, form_of, in_this_mode
from ..graph.nodes import to_json
from ..graph.operators import dtype_on, runnable
from ..graph.symbols import Shapes, inferred_shapes
from .capture import Capture
from .copying import Copier, LargeArrays
from .interception import listening
from .interpreter import SymbolRunner, trainable
from .redirect import require_own

# The modules whose blocks do the same with symbols as with arrays.
_PURE_MODULES = (
    "mxnet.gluon.block",
    "mxnet.gluon.nn.",
    "mxnet.gluon.model_zoo.",
    "mxnet.gluon.rnn.rnn_l",
)


class BlockCopies:
    """The blocks are copied afresh for each use, and all the copies share the replica's weights."""

    def __init__(self, replica: Any) -> None:
        self._replica = replica
        self._parameters = getattr(replica.model, "parameters", {})
        self.large = LargeArrays(replica.borrows)
        #: The parameters that the model or the loss can reach, but that are not the model's.
        self.foreign: set[gluon.Parameter] = set()
        self._new_copier = partial(Copier, self._stand_in, replica.names, self.large)
        self.copier = self._new_copier()  # of the copy in use
        self._compiled: Copier | None = None  # a copy for training that has no Python state

    def close(self) -> None:
        """Free the arrays, which would wait for the garbage collector."""
        self.large.clear()
        blocks = list(self.copier.blocks)
        if self._compiled:
            blocks += self._compiled.blocks
        for block in blocks:
            vars(block)["_cached_op"] = None

    def _stand_in(self, param: gluon.Parameter) -> gluon.Parameter:
        name = param.name
        replica = self._replica
        ours = self._parameters.get(name) is param
        kind: Any = type(param)
        twin: Any = object.__new__(_stand_in_class(kind) if ours else kind)
        twin.__dict__.update(vars(param), _var=None, _trainer=None, _grad=None, init=None)
        if not ours:  # of a block that only the loss uses, or that the model keeps in a list
            self.foreign.add(param)
            if param._data:
                twin._data = [array.detach().copy() for array in param._data]
            return twin
        twin._replica = replica
        twin._data = None
        twin._stype = "default"
        twin._deferred_init = (None, [replica.ctx], None, None)
        twin._dtype = dtype_on(replica.declared[name].dtype, replica.ctx)
        if name in replica.weights:
            twin._shape = form_of(replica.weights[name])[0]
        return twin

    def twin(self, block: gluon.Block) -> gluon.Block:
        """The block to call in the place of `block`."""
        if self.copier.has(block):
            return self.copier(block)
        with listening(None), mx.autograd.pause():
            return self.copier(block)

    def _fresh(self) -> gluon.Block:
        self.copier = self._new_copier()
        with listening(None), mx.autograd.pause():
            return self.copier(self._replica.model.source)

    def for_symbols(self) -> gluon.Block:
        """A copy to call with symbols."""
        twin = self._fresh()
        for block in self.copier.blocks:
            if isinstance(block, gluon.SymbolBlock):  # in NumPy mode, a call rewires its graph
                variables, saved = block._cached_graph
                block._cached_graph = variables, in_this_mode(mx.sym.load_json(to_json(saved)))
        for name, param in self._parameters.items():
            vars(self.copier(param))["_var"] = _variable(name, param.shape)
        return twin

    def for_capture(self, capture: Capture) -> gluon.Block:
        """A copy that runs one operator at a time."""
        twin = self._fresh()
        _note_paths(twin)
        for block in self.copier.blocks:
            vars(block)["_active"] = False
            if isinstance(block, gluon.SymbolBlock):
                runner = SymbolRunner(block._cached_graph[1], (), self._replica.ctx, True)
                vars(block)["_call_cached_op"] = partial(_run_symbol_block, block, runner, capture)
        return twin

    def for_training(self) -> Copier:
        """A copy for one training run, hybridized where the user's is or the code is Gluon's."""
        if self._compiled:
            return self._compiled
        twin = self._fresh()
        ctx = self._replica.ctx
        is_plain: dict[int, bool] = {}
        for block in _children_first(twin):
            if isinstance(block, gluon.contrib.nn.SyncBatchNorm):
                block._kwargs = runnable("_contrib_SyncBatchNorm", block._kwargs, ctx)
            elif isinstance(block, gluon.rnn.rnn_layer._RNNLayer):
                vars(block)["_dtype"] = dtype_on(block._dtype, ctx).name
            elif isinstance(block, gluon.nn.Embedding):
                block._kwargs["dtype"] = dtype_on(block._kwargs["dtype"], ctx).name
            elif isinstance(block, gluon.SymbolBlock):
                variables, symbol = block._cached_graph
                symbol = trainable(symbol, symbol.list_inputs(), ctx, self._replica.sparse)
                block._cached_graph = variables, in_this_mode(symbol)
            below = all(is_plain[id(child)] for child in block._children.values())
            is_plain[id(block)] = below and _is_pure(block)
            if is_plain[id(block)] and not block._active:
                vars(block).update(
                    _active=True, _flags=[("static_alloc", not self._replica.sparse)]
                )
        if getattr(twin, "_active", False):
            self._compiled = self.copier
        return self.copier


def _note_paths(root: gluon.Block) -> None:
    """Store on each block its attribute path from `root`, or None if that has only numbers."""
    stack = [(root, "", False)]
    while stack:
        block, path, is_named = stack.pop()
        if "_mxinit_path" in vars(block):
            continue
        is_layer = type(block).__module__.startswith("mxnet.gluon.nn.") and block._reg_params
        keys = [] if is_layer else [key for key in block._children if not key.isdigit()]
        vars(block)["_mxinit_path"] = path if is_named or keys else None
        for key, child in reversed(block._children.items()):  # a layer's activation is part of it
            child_path = path if is_layer else f"{path}.{key}".lstrip(".")
            stack.append((child, child_path, is_named or key in keys))


def _children_first(root: gluon.Block) -> list[gluon.Block]:
    order = []
    stack = [root]
    while stack:
        order.append(stack.pop())
        stack += order[-1]._children.values()
    return list({id(block): block for block in reversed(order)}.values())


def _is_pure(block: gluon.Block) -> bool:
    """Whether the block's own code is Gluon's, and the same for symbols as for arrays."""
    if not isinstance(block, gluon.HybridBlock) or isinstance(block, gluon.nn.HybridLambda):
        return False
    methods = type(block).forward, block.hybrid_forward
    return all(method.__module__.startswith(_PURE_MODULES) for method in methods)


class _StandIn:
    """Mixed into a Parameter, whose values then are the replica's."""

    _replica: Any
    name: str
    shape: tuple[int, ...]

    def data(self, *_: Any, **__: Any) -> NDArray:
        if self.name in self._replica.weights:
            return self._replica.weights[self.name]
        if not shape_is_known(self.shape):
            raise gluon.parameter.DeferredInitializationError(self.name)
        return self._replica.weight(self.name, self.shape)

    row_sparse_data = data

    def list_data(self) -> list[NDArray]:
        return [self.data()]

    def set_data(self, values: NDArray) -> None:
        with listening(None), mx.autograd.pause():
            require_own(self.data().handle)
            classic(self.data())[:] = classic(values)

    def _finish_deferred_init(self) -> None:
        pass


@cache
def _stand_in_class(kind: type) -> type:
    return type(kind.__name__, (_StandIn, kind), {})


def _variable(name: str, shape: tuple[int, ...] | None) -> mx.sym.Symbol:
    """`mx.sym.var(name, shape=shape)`, which would take most of the time of a description."""
    handle = SymbolHandle()
    check_call(_LIB.MXSymbolCreateVariable(name.encode(), ctypes.byref(handle)))
    if shape is not None:
        check_call(_LIB.MXSymbolSetAttr(handle, b"__shape__", str(shape).encode()))
    return in_this_mode(mx.sym.Symbol(handle))


def _run_symbol_block(
    block: gluon.SymbolBlock, runner: SymbolRunner, capture: Capture, *args: Any
) -> Any:
    variables, symbol = block._cached_graph
    arrays = arrays_in(args)
    params = block.params
    assert len(arrays) == len(variables), f"it takes {len(variables)} inputs, not {len(arrays)}"
    inputs = {variable.name: array for variable, array in zip(variables, arrays)}
    shapes: Shapes = {}

    def weight(name: str) -> NDArray:
        if not shape_is_known(params[name].shape):
            if not shapes:
                shapes.update(inferred_shapes(symbol, {n: x.shape for n, x in inputs.items()}))
            assert name in shapes, f"the shape of {name} does not follow from it"
            params[name].shape = shapes[name]
        return params[name].data()

    return _regroup(list(map(in_this_mode, runner(inputs, weight, capture))), block._out_format)

"""The replica of a Gluon block."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import mxnet as mx
from mxnet import gluon
from mxnet.base import _LIB, SymbolHandle, check_call
from mxnet.gluon.block import _regroup
from mxnet.gluon.utils import shape_is_known
from mxnet.ndarray import NDArray

from ..arrays import arrays_in, classic, form_of, in_this_mode
from ..graph.graph import Graph
from ..graph.layers import measured_graph, read_layers
from ..graph.nodes import to_json
from ..graph.operators import runnable
from ..graph.symbols import Shapes, graph_pieces, inferred_shapes, symbolic_graph
from ..model.gluon import GluonModel
from ..param import Param
from .batch import Batch, entered, require_data
from .capture import Capture
from .copying import Copier
from .interception import listening
from .interpreter import interpret, trainable
from .replica import Replica

# What a batch has shown of a block, so that `initialize(net, suggest(net, x))` needs no second one.
_seen: WeakKeyDictionary[gluon.Block, dict[str, Param]] = WeakKeyDictionary()


class GluonReplica(Replica):
    """The blocks are copied afresh for each use, and all the copies share the replica's weights."""

    model: GluonModel

    def __init__(self, model: GluonModel, improvise: bool = False) -> None:
        super().__init__(model, improvise)
        self._originals = model.values()
        self._large: dict[int, Any] = {}
        for name, param in model.parameters.items():
            self._names.update((id(array.handle), name) for array in param._data or ())
            if isinstance(param, gluon.Constant):
                self._originals.setdefault(name, param.value)
        self._copier = Copier(self._stand_in, self._names, self._large)
        self._trainees: dict[bool, Copier] = {}

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._large.clear()
        for copier in self._trainees.values():
            for block in copier.blocks:
                vars(block)["_cached_op"] = None  # it holds the activations

    def batch(self, data: Sequence[Any], label: Any = None) -> Batch:
        """The arguments of the block. A DataBatch gives its `data`, and by default its `label`."""
        if len(data) == 1 and isinstance(data[0], mx.io.DataBatch):
            labels = data[0].label or [None]
            label = label if label is not None else labels[0] if len(labels) == 1 else labels
            data = data[0].data
        require_data(data)
        return Batch(*entered((list(data), label), self.ctx, self.dtypes))

    def multipliers(self, name: str) -> tuple[float, float]:
        """The parameter's `lr_mult` and `wd_mult`."""
        return self.model.parameters[name].lr_mult, self.model.parameters[name].wd_mult

    def _gradient_stype(self, name: str) -> str:
        return self.model.parameters[name]._grad_stype

    def _stand_in(self, param: gluon.Parameter) -> gluon.Parameter:
        name, ours = param.name, id(self.model.parameters.get(param.name)) == id(param)
        kind: Any = type(param)
        twin: Any = object.__new__(_stand_in_class(kind) if ours else kind)
        twin.__dict__.update(vars(param), _var=None, _trainer=None, _grad=None, init=None)
        if not ours:  # of a block that only the loss uses
            twin._data = param._data and [array.detach().copy() for array in param._data]
            return twin
        twin._replica, twin._data, twin._stype = self, None, "default"
        twin._deferred_init = (None, [self.ctx], None, None)
        twin._dtype = self.dtype_for(self.declared[name].dtype)
        if name in self.weights:
            twin._shape = form_of(self.weights[name])[0]
        return twin

    def _twin(self, block: gluon.Block) -> gluon.Block:
        if self._copier.has(block):
            return self._copier(block)
        with listening(None), mx.autograd.pause():
            return self._copier(block) if block.collect_params().keys() else block

    def _fresh_copy(self) -> gluon.Block:
        self._copier = Copier(self._stand_in, self._names, self._large)
        with listening(None), mx.autograd.pause():
            return self._copier(self.model.source)

    def describe(self, batch: Batch | None = None) -> tuple[dict[str, Param], Graph]:
        """From symbols if the block takes them, and otherwise from a pass over `batch`."""
        params, source = self.declared, self.model.source
        earlier = _seen.get(source, {})
        earlier = earlier if earlier.keys() == params.keys() else {}
        shapes = {name: param.shape for name, param in earlier.items() if param.known}
        outputs, inferred = self._symbolic_graph(batch) or ([], {})
        graph = None
        shapes = {**({} if batch else shapes), **inferred}
        if batch and not (outputs and all(p.known or n in shapes for n, p in params.items())):
            graph = self.graph if self._first else self.run(batch).graph
            shapes.update({name: array.shape for name, array in self.weights.items()})
        params = {
            name: p if p.known else replace(p, shape=shapes.get(name, p.shape))
            for name, p in params.items()
        }
        graph = graph if not outputs else measured_graph(outputs, params, self._originals)
        described = read_layers(params, graph, ordered=True) if graph else dict(params)
        if earlier and not batch:
            described = {name: _recalled(described[name], seen) for name, seen in earlier.items()}
        if any(p.role == "weight" and (not p.layer or p.layer.fans) for p in described.values()):
            # Layers that the pass did not reach still have a kind, though no index.
            with listening(self._redirect()):
                pieces = graph_pieces(self._symbolic_copy, params)
            for name, param in read_layers(
                params, measured_graph(pieces, params, self._originals), False
            ).items():
                layer = described[name].layer
                if param.layer and not layer:
                    described[name] = param
                elif param.layer and layer and layer.fans:  # stored rules select it by that kind
                    described[name] = replace(
                        described[name], layer=replace(layer, made_as=param.layer.kind)
                    )
        if batch:
            _seen[source] = {name: replace(p, own_init=None) for name, p in described.items()}
        return described, graph or Graph([])

    def _symbolic_graph(self, batch: Batch | None) -> tuple[list[Any], Shapes] | None:
        kinds = (gluon.HybridBlock, gluon.nn.Sequential)
        if batch and not all(isinstance(block, kinds) for block in self.model.blocks):
            return None
        with listening(self._redirect()):
            return symbolic_graph(self._symbolic_copy, batch.inputs if batch else (), self.declared)

    @cached_property
    def _symbolic_copy(self) -> gluon.Block:
        twin = self._fresh_copy()
        for block in self._copier.blocks:
            if isinstance(block, gluon.SymbolBlock):  # in NumPy mode, a call rewires its graph
                variables, saved = block._cached_graph
                block._cached_graph = variables, in_this_mode(mx.sym.load_json(to_json(saved)))
        for name, param in self.model.parameters.items():
            vars(self._copier(param))["_var"] = _variable(name, param.shape)
        return twin

    def _run(self, batch: Batch, capture: Capture, own_loss: bool) -> Any:
        twin = self._fresh_copy()
        for block in self._copier.blocks:
            vars(block)["_active"] = False
            if isinstance(block, gluon.SymbolBlock):
                vars(block)["_call_cached_op"] = partial(_interpret_block, block, capture)
        return twin(*batch.inputs)

    def _run_whole(self, batch: Batch, own_loss: bool, compiled: bool) -> Any:
        if compiled not in self._trainees:
            twin = self._trainee()
            self._trainees[compiled] = self._copier
            if compiled:
                try:
                    _hybridize(twin, True)
                    return twin(*batch.copy().inputs)
                except Exception:  # user code may do anything when it meets a symbol
                    self._trainee()
                    self._trainees[compiled] = self._copier
            else:
                _hybridize(twin, False)
        self._copier = self._trainees[compiled]
        return self._copier(self.model.source)(*batch.inputs)

    def _trainee(self) -> gluon.Block:
        twin = self._fresh_copy()
        for block in self._copier.blocks:
            attributes = vars(block)
            if isinstance(block, gluon.SymbolBlock):
                variables, symbol = block._cached_graph
                symbol = trainable(symbol, symbol.list_inputs(), self.ctx)
                block._cached_graph = variables, in_this_mode(symbol)
            elif isinstance(block, gluon.contrib.nn.SyncBatchNorm):
                block._kwargs = runnable("_contrib_SyncBatchNorm", block._kwargs, self.ctx)
            elif isinstance(block, gluon.rnn.rnn_layer._RNNLayer):
                attributes["_dtype"] = self.dtype_for(block._dtype).name
            elif isinstance(block, gluon.nn.Embedding):
                block._kwargs["dtype"] = self.dtype_for(block._kwargs["dtype"]).name
        return twin


class _StandIn:
    """Mixed into a Parameter, whose values then are the replica's."""

    _replica: Replica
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
            classic(self.data())[:] = classic(values)

    def _finish_deferred_init(self) -> None:
        pass


@cache
def _stand_in_class(kind: type) -> type:
    return type(kind.__name__, (_StandIn, kind), {})


def _hybridize(block: gluon.Block, active: bool) -> None:
    """`hybridize`, without Gluon's advice on how to build a net."""
    if isinstance(block, gluon.HybridBlock):
        block.hybridize(active, static_alloc=active)
    else:
        for child in block._children.values():
            _hybridize(child, active)


def _variable(name: str, shape: tuple[int, ...] | None) -> mx.sym.Symbol:
    """`mx.sym.var(name, shape=shape)`, which would take most of the time of a description."""
    handle = SymbolHandle()
    check_call(_LIB.MXSymbolCreateVariable(name.encode(), ctypes.byref(handle)))
    if shape is not None:
        check_call(_LIB.MXSymbolSetAttr(handle, b"__shape__", str(shape).encode()))
    return in_this_mode(mx.sym.Symbol(handle))


def _recalled(param: Param, seen: Param) -> Param:
    has_place = param.layer and (param.layer.index, param.layer.place) != (None, None)
    return param if has_place else replace(param, role=seen.role, layer=seen.layer)


def _interpret_block(block: gluon.SymbolBlock, capture: Capture, *args: Any) -> Any:
    variables, symbol = block._cached_graph
    arrays, params = arrays_in(args), block.params
    assert len(arrays) == len(variables), f"it takes {len(variables)} inputs, not {len(arrays)}"
    inputs = {variable.name: array for variable, array in zip(variables, arrays)}
    shapes: Shapes = {}

    def weight(name: str) -> NDArray:
        if not shape_is_known(params[name].shape):
            shapes.update(
                shapes or inferred_shapes(symbol, {n: x.shape for n, x in inputs.items()})
            )
            assert name in shapes, f"the shape of {name} does not follow from it"
            params[name].shape = shapes[name]
        return params[name].data()

    outputs = interpret(symbol, inputs, weight, capture)
    return _regroup(list(map(in_this_mode, outputs)), block._out_format)

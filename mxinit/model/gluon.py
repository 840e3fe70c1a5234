"""A Gluon block as a Model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet.gluon.utils import shape_is_known
from mxnet.ndarray import NDArray

from ..errors import MxinitError
from .arrays import classic, to_mxnet
from .base import Model, Substitute, blank, unpack_batch
from .description import Param, role_from_name
from .gluon_graph import blocks_in, graph_pieces, restored, run_eagerly, symbolic_graph
from .graph import Node
from .layers import read_layers
from .tracing import Tracer

# An imperative block shows its graph only by running. Its parameters' names and that graph are
# kept, so that `initialize(net, suggest(net, x))` needs no second batch.
_last_graphs: WeakKeyDictionary[gluon.Block, tuple[set[str], list[Node]]] = WeakKeyDictionary()


class GluonModel(Model):
    """The Model of a `gluon.Block`, `HybridBlock` or `SymbolBlock`."""

    default_scale = 0.07

    def __init__(self, block: gluon.Block) -> None:
        self._block = block
        self._params: dict[str, gluon.Parameter] = dict(block.collect_params().items())

    def describe(self, data: Sequence[Any] = ()) -> dict[str, Param]:
        """See `Model.describe`."""
        params, data = self._declared(), unpack_batch(data)
        outputs, shapes = symbolic_graph(self._block, data) or ([], {})
        if data and not (outputs and all(p.known or n in shapes for n, p in params.items())):
            run = self.run(data, substitute=blank)
            outputs = outputs or run.outputs
            _last_graphs[self._block] = (set(params), outputs)
            shapes = {**shapes, **{name: array.shape for name, array in run.weights.items()}}
        elif not outputs:
            names, earlier = _last_graphs.get(self._block, (set(), []))
            outputs = earlier if names == set(params) else []
        params = {n: replace(p, shape=shapes.get(n, p.shape)) for n, p in params.items()}
        described = read_layers(params, outputs, ordered=True)
        if any(p.layer is None and p.role == "weight" for p in described.values()):
            # Layers that the pass did not reach still have a kind, though no index.
            for name, param in read_layers(params, graph_pieces(self._block), False).items():
                if param.layer and not described[name].layer:
                    described[name] = param
        return described

    def _declared(self) -> dict[str, Param]:
        """The parameters as far as they are known without a graph."""
        saved_attrs: dict[str, dict[str, str]] = {}
        for block in blocks_in(self._block):
            if isinstance(block, gluon.SymbolBlock):
                saved_attrs.update(block._cached_graph[1].attr_dict())
        paths, params = self._paths(), {}
        for name, param in self._params.items():
            saved = Node("null", name, saved_attrs.get(name, {}))
            own_init = param.init or saved.attrs.get("__init__")
            shape = param.shape if param.shape is not None else saved.sizes("__shape__") or None
            params[name] = Param(
                name,
                shape and tuple(max(size, 0) for size in shape),
                np.dtype(param.dtype or "float32"),
                role_from_name(name, name not in saved_attrs, own_init),
                tuple(dict.fromkeys(paths[name])),
                own_init=own_init,
                trainable=param.grad_req != "null",
            )
        return params

    def _paths(self) -> dict[str, list[str]]:
        """Each parameter's paths, first the one that `save_parameters` writes."""
        paths: dict[str, list[str]] = defaultdict(list)
        if isinstance(self._block, gluon.SymbolBlock):
            paths.update({name: [name] for name in self._params})
        for path, param in self._block._collect_params_with_prefix().items():
            paths[param.name].append(path)

        def by_attribute(block: gluon.Block, prefix: str) -> None:
            for key, param in block._reg_params.items():
                paths[param.name].append(prefix + key)
            for key, child in block._children.items():
                by_attribute(child, f"{prefix}{key}.")
            for name in block.params:
                paths[name] = paths[name] or [prefix + name.removeprefix(block.params.prefix)]

        by_attribute(self._block, "")
        return paths

    def filled(self) -> Collection[str]:
        """See `Model.filled`."""
        return {name for name, param in self._params.items() if _values(param) is not None}

    def read(self, name: str) -> NDArray:
        """See `Model.read`."""
        param = self._params[name]
        if param._stype != "default" and param._trainer and param._trainer._kv_initialized:
            return param._reduce()  # only the kvstore has every row
        return _values(param)

    def adopt_shapes(self, params: dict[str, Param]) -> None:
        """See `Model.adopt_shapes`."""
        for name, param in params.items():
            if param.known:
                self._params[name].shape = param.shape

    def before_first_update(self, action: Callable[[], None]) -> None:
        """See `Model.before_first_update`.

        Finishing a deferred initialization early would change the order of random draws, so
        this waits for the end of the first forward pass.
        """
        if not any(param._deferred_init for param in self._params.values()):
            return action()

        def once(*_: Any) -> None:
            # A new dict, because Gluon is iterating over the present one.
            hooks = self._block._forward_hooks
            remaining = type(hooks)((k, hook) for k, hook in hooks.items() if hook is not once)
            self._block._forward_hooks = remaining
            action()

        self._block.register_forward_hook(once)

    def write(self, values: dict[str, np.ndarray], ctx: Any = None) -> None:
        """See `Model.write`."""
        targets = {name: self._params[name] for name in values}
        for param in targets.values():
            _refuse_if_distributed(param)
        trainers = {param._trainer for param in targets.values() if param._trainer}
        contexts = [ctx] if isinstance(ctx, mx.Context) else ctx and list(ctx)
        usual = contexts or self._contexts()
        before = {n: self.read(n).copy() for n, p in targets.items() if p._data is not None}
        states = [(vars(item), dict(vars(item))) for item in [*targets.values(), *trainers]]
        try:
            with mx.autograd.pause():
                for name, param in targets.items():
                    _set(param, values[name], contexts, usual)
        except BaseException:
            for attributes, saved in states:
                attributes.update(saved)
            with mx.autograd.pause():
                for name, array in before.items():
                    for copy in targets[name]._data:
                        classic(array).copyto(classic(copy))
            raise

    def _contexts(self) -> list[mx.Context]:
        placed = (p for p in self._params.values() if p._data is not None or p._deferred_init)
        return next((list(param.list_ctx()) for param in placed), [mx.current_context()])

    def _context(self) -> mx.Context:
        return self._contexts()[0]

    def _dtype(self) -> np.dtype:
        dtypes = (np.dtype(param.dtype or "float32") for param in self._params.values())
        return next((dtype for dtype in dtypes if dtype.kind == "f"), np.dtype("float32"))

    def _forward(
        self,
        tracer: Tracer,
        inputs: list[Any],
        labels: list[NDArray],
        substitute: Substitute | None,
        bucket: Any,
    ) -> Any:
        def stand_in(param: gluon.Parameter, *_: Any, **__: Any) -> NDArray:
            if param.name not in tracer.weights:
                with tracer.aside(), mx.autograd.pause():
                    tracer.variable(param.name, self._source(param, substitute), is_param=True)
            return tracer.weights[param.name]

        def overwrite(param: gluon.Parameter, values: NDArray) -> None:
            with tracer.aside(), mx.autograd.pause():
                stand_in(param)[:] = values

        params = self._params.values()
        with restored(params if substitute else ()):
            try:
                for param in params:
                    vars(param).update(
                        data=partial(stand_in, param),
                        row_sparse_data=partial(stand_in, param),
                        set_data=partial(overwrite, param),
                        _finish_deferred_init=lambda: None,
                    )
                return run_eagerly(self._block, inputs, tracer)
            finally:
                for param in params:
                    for method in ("data", "row_sparse_data", "set_data", "_finish_deferred_init"):
                        vars(param).pop(method, None)

    def _source(self, param: gluon.Parameter, substitute: Substitute | None) -> NDArray:
        if isinstance(param, gluon.Constant) and param._data is None:
            return param.value
        if not substitute and param._data is None and not param._deferred_init:
            raise MxinitError(f"{param.name} has no values yet: initialize the model first")
        if not shape_is_known(param.shape):
            raise gluon.parameter.DeferredInitializationError(param.name)
        if substitute and not isinstance(param, gluon.Constant):
            return to_mxnet(substitute(param.name, param.shape, np.dtype(param.dtype or "float32")))
        gluon.Parameter._finish_deferred_init(param)
        return self.read(param.name)


def _values(param: gluon.Parameter) -> NDArray | None:
    if param._data is not None:
        return param._data[0]
    return param._deferred_init[3] if param._deferred_init else None


def _refuse_if_distributed(param: gluon.Parameter) -> None:
    trainer = param._trainer
    if trainer and trainer._kv_initialized and trainer._distributed and trainer._update_on_kvstore:
        raise MxinitError(
            f"the distributed kvstore already holds {param.name}, and would undo the change at "
            "the next step: initialize before the Trainer's first step"
        )


def _set(
    param: gluon.Parameter,
    values: np.ndarray,
    wanted: list[mx.Context] | None,
    usual: list[mx.Context],
) -> None:
    array = to_mxnet(values)
    if param._stype != "default":
        array = classic(array).tostype(param._stype)
    if param._data is not None:
        # As `set_data`, which fails on scalars, and on loaded parameters in NumPy mode.
        trainer = param._trainer
        if trainer and trainer._kv_initialized and trainer._update_on_kvstore:
            trainer._reset_kvstore()  # or its copy would come back at the next step
        for copy in param._data:
            classic(array).copyto(classic(copy))
        if not wanted or wanted == param.list_ctx():
            return
    contexts = wanted or (param.list_ctx() if param._deferred_init else usual)
    param.shape = values.shape
    param._deferred_init = ()
    param._init_impl(array, contexts)

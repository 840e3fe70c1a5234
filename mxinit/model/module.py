"""A bound Module or BucketingModule as a Model."""

from __future__ import annotations

import json
import weakref
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..errors import MxinitError
from .arrays import arrays_in, classic, to_mxnet
from .base import Model, Substitute
from .description import Param, role_from_name
from .graph import from_json, to_json
from .interpreter import interpret
from .layers import read_layers
from .tracing import Tracer

# Modules that mxinit has written. In these, a layer of zeros is zero on purpose.
_written: weakref.WeakSet[Any] = weakref.WeakSet()


class ModuleModel(Model):
    """The Model of an `mx.mod.Module` or `mx.mod.BucketingModule`."""

    default_scale = 0.01

    def __init__(self, module: Any) -> None:
        self._module = module

    @property
    def _bound(self) -> mx.mod.Module:
        if not self._module.binded:
            raise MxinitError("the Module is not bound: call module.bind(data_shapes, ...) first")
        return getattr(self._module, "_curr_module", self._module)

    def _arrays(self) -> dict[str, NDArray]:
        if self._module.params_initialized:
            self._module.get_params()  # brings the host copies up to date
        bound = self._bound
        held = {**bound._arg_params, **bound._aux_params}
        # A checkpoint can hold more than the symbol uses.
        return {name: held[name] for name in bound._param_names + bound._aux_names if name in held}

    def describe(self, data: Sequence[Any] = ()) -> dict[str, Param]:
        """See `Model.describe`."""
        module = self._module
        arrays = {}
        if module.binded:
            module = self._bound
            executor = module._exec_group.execs[0]
            arrays = {**executor.arg_dict, **executor.aux_dict}
        elif isinstance(module, mx.mod.BucketingModule):  # `fit` binds only after `scheme.bind`
            default = module._call_sym_gen(module._default_bucket_key)
            module = mx.mod.Module(*default, state_names=module._state_names)
        attrs, params = module.symbol.attr_dict(), {}
        for name in module._param_names + module._aux_names:
            own_init, array = attrs.get(name, {}).get("__init__"), arrays.get(name)
            params[name] = Param(
                name,
                None if array is None else array.shape,
                np.dtype("float32" if array is None else array.dtype),
                role_from_name(name, False, own_init),
                own_init=own_init,
                trainable=name in module._param_names and name not in module._fixed_param_names,
            )
        return read_layers(params, from_json(json.loads(to_json(module.symbol)), params), True)

    def filled(self) -> Collection[str]:
        """See `Model.filled`.

        A Module has one flag for all its parameters. A layer that a partial load skipped is told
        by being zero throughout.
        """
        if not self._module.params_initialized:
            return ()
        arrays = self._arrays()
        if self._module in _written:
            return arrays.keys()
        layers = defaultdict(list)
        for name, param in self.describe().items():
            layers[param.layer or name].append(name)
        return {
            name
            for names in layers.values()
            if any(name in arrays and arrays[name].asnumpy().any() for name in names)
            for name in names
        }

    def read(self, name: str) -> NDArray:
        """See `Model.read`."""
        return self._arrays()[name]

    def write(self, values: dict[str, np.ndarray], ctx: Any = None) -> None:
        """See `Model.write`."""
        bound = self._bound
        if ctx is not None and set(_as_list(ctx)) != set(bound._context):
            raise MxinitError(f"a Module keeps the contexts it was built with, {bound._context}")
        if bound.optimizer_initialized and bound._update_on_kvstore:
            raise MxinitError(
                "the kvstore already holds this Module's weights, and would undo the change at "
                "the next update: initialize before init_optimizer or fit"
            )
        held = self._arrays()
        before = {name: held[name].copy() if name in held else None for name in values}
        was_initialized = self._module.params_initialized
        try:
            self._set({name: classic(to_mxnet(array)) for name, array in values.items()})
        except BaseException:
            self._set({name: array for name, array in before.items() if array is not None})
            self._module.params_initialized = bound.params_initialized = was_initialized
            raise
        _written.add(self._module)

    def _set(self, arrays: dict[str, NDArray]) -> None:
        bound = self._bound
        for name, array in arrays.items():
            store = bound._aux_params if name in bound._aux_names else bound._arg_params
            # Replaced, not overwritten: the old array may be one that the user loaded and holds.
            sparse = name in store and store[name].stype != "default"
            store[name] = array.tostype(store[name].stype) if sparse else array
        bound._exec_group.set_params(bound._arg_params, bound._aux_params, allow_extra=True)
        self._module.params_initialized = bound.params_initialized = True

    def _context(self) -> mx.Context:
        return self._bound._context[0]

    def _dtype(self) -> np.dtype:
        return np.dtype(self._bound.data_shapes[0].dtype)

    def _forward(
        self,
        tracer: Tracer,
        inputs: list[Any],
        labels: list[NDArray],
        substitute: Substitute | None,
        bucket: Any,
    ) -> Any:
        bound, data = self._bound, arrays_in(inputs)
        symbol, names, label_names = bound.symbol, bound.data_names, bound.label_names
        if bound is not self._module:
            key = self._bucket_of(data) if bucket is None else bucket
            symbol, names, label_names = self._module._call_sym_gen(key)
        if len(data) != len(names):
            raise MxinitError(f"the Module takes {len(names)} inputs {names}, not {len(data)}")
        if not substitute and not self._module.params_initialized:
            raise MxinitError("the Module has no weights yet: call init_params first")
        with tracer.aside():
            arrays, states = self._arrays(), bound._exec_group.execs[0].arg_dict

        def weight(name: str) -> NDArray | None:
            if name in bound._state_names:
                return tracer.variable(name, states[name])
            if name not in arrays:
                return None
            array = arrays[name]
            if substitute:
                array = to_mxnet(substitute(name, array.shape, np.dtype(array.dtype)))
            return tracer.variable(name, array, is_param=True)

        given = {**dict(zip(names, data)), **dict(zip(label_names or (), labels))}
        with tracer.aside():
            outputs = interpret(symbol, given, weight, tracer)
        return outputs[0] if len(outputs) == 1 else outputs

    def _bucket_of(self, data: list[NDArray]) -> Any:
        """The bound bucket that takes these shapes, or else the current one."""
        for key, module in self._module._buckets.items():
            if [desc.shape[1:] for desc in module.data_shapes] == [x.shape[1:] for x in data]:
                return key
        return self._module._curr_bucket_key


def _as_list(ctx: Any) -> list[mx.Context]:
    return [ctx] if isinstance(ctx, mx.Context) else list(ctx)

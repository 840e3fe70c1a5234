"""A Module or a BucketingModule as a Model."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..arrays import as_numpy, classic, stored_as
from ..errors import MxinitError
from ..graph.layers import measured_graph, read_layers
from ..graph.nodes import from_json, to_json
from ..graph.symbols import inferred_shapes
from ..param import Param, role_from_name, saved_initializer
from ..worker import in_worker
from .model import Model, forget_state
from .origins import Note, note_of

NOTES = "_mxinit_notes"  # an attribute of a Module


class ModuleModel(Model):
    """The Model of an `mx.mod.Module` or `mx.mod.BucketingModule`."""

    default_scale = 0.01

    def __init__(self, module: Any) -> None:
        self.source = module
        self._symbols: dict[Any, tuple[mx.sym.Symbol, list[str], list[str]]] = {}

    @property
    def bound(self) -> mx.mod.Module:
        """The plain Module that holds the arrays."""
        if not self.source.binded:
            raise MxinitError("the Module is not bound: call module.bind(data_shapes, ...) first")
        return getattr(self.source, "_curr_module", self.source)

    @cached_property
    def _plain(self) -> mx.mod.Module:
        module = self.source
        if isinstance(module, mx.mod.BucketingModule) and not module.binded:
            # `fit` binds only after `scheme.bind`.
            return mx.mod.Module(
                *module._call_sym_gen(module._default_bucket_key),
                state_names=module._state_names,
                fixed_param_names=module._fixed_param_names,
            )
        return getattr(module, "_curr_module", module)

    def device_arrays(self) -> dict[str, list[NDArray]]:
        """Each parameter on each device. `get_params` would write to the Module's host copies."""
        group = self.bound._exec_group
        names = [name for name in group.arg_names if name in group.param_names]
        return dict(zip(names + group.aux_names, group.param_arrays + group.aux_arrays))

    def sparse_gradients(self) -> set[str]:
        """The names of the parameters whose bound gradient arrays are row-sparse."""
        group = self.bound._exec_group
        pairs = zip(self.device_arrays(), group.grad_arrays or ())
        return {name for name, on in pairs if on[0] is not None and on[0].stype == "row_sparse"}

    def symbol(self, bucket: Any) -> tuple[mx.sym.Symbol, list[str], list[str]]:
        """The symbol of a bucket, and the names of its data and its labels."""
        if bucket not in self._symbols:
            made = self.bound.symbol, self.bound.data_names, self.bound.label_names
            if self.bound is not self.source:
                made = self.source._call_sym_gen(bucket)
            self._symbols[bucket] = made[0], list(made[1]), list(made[2] or ())
        return self._symbols[bucket]

    def states(self, bucket: Any, data: dict[str, NDArray]) -> dict[str, NDArray]:
        """Copies of the recurrent states, or zeros where they were bound for another batch size."""
        group = self.bound._exec_group
        symbol = self.symbol(bucket)[0]
        states = {name: on[0].copy() for name, on in zip(group.state_names, group.state_arrays)}
        sizes = inferred_shapes(symbol, {n: x.shape for n, x in data.items()}) if states else {}
        for name, state in states.items():
            if sizes.get(name, state.shape) != state.shape:
                states[name] = mx.nd.zeros(sizes[name], state.ctx, state.dtype)
        return states

    def declared(self) -> dict[str, Param]:
        """Every parameter by name. Shapes are known once the Module is bound."""
        module = self._plain
        arrays = self.device_arrays() if module.binded else {}
        attrs = module.symbol.attr_dict()
        params = {}
        for name in module._param_names + module._aux_names:
            saved = attrs.get(name, {})
            array = arrays[name][0] if name in arrays else None
            role = role_from_name(name, False, saved_initializer(saved))
            could_learn = name in module._param_names and role != "constant"
            fixed = name in module._fixed_param_names or not float(saved.get("__lr_mult__", 1))
            params[name] = Param(
                name,
                None if array is None else array.shape,
                np.dtype("float32" if array is None else array.dtype),
                role,
                own_init=saved_initializer(saved),
                trainable=could_learn and not fixed,
                frozen=could_learn and fixed,
            )
        return params

    def described(self) -> dict[str, Param]:
        """The parameters with their layers."""
        params = self.declared()
        outputs = from_json(json.loads(to_json(self._plain.symbol)), params)
        graph = measured_graph(outputs, params, self.held())
        return read_layers(params, graph, True)

    def held(self) -> dict[str, NDArray]:
        """The arrays that a forward pass would use, if the Module counts as initialized."""
        if not self.source.params_initialized:
            return {}
        loaded = {*self.bound._arg_params, *self.bound._aux_params}
        return {name: on[0] for name, on in self.device_arrays().items() if name in loaded}

    def values(self) -> dict[str, NDArray]:
        """The arrays on the first device.

        A Module has one flag for all its parameters. A layer that a partial load skipped has no
        note, and is zero throughout.
        """
        arrays = self.held()
        notes = self.notes
        blank = {n for n, x in arrays.items() if n not in notes and not as_numpy(x).any()}
        if not blank:
            return arrays
        layers = defaultdict(set)
        for name, param in self.described().items():
            layers[param.layer or name].add(name)
        skipped = set()
        for names in layers.values():
            if (names & arrays.keys()) <= blank:
                skipped |= names
        return {name: array for name, array in arrays.items() if name not in skipped}

    @property
    def notes(self) -> dict[str, Note]:
        """A note for each parameter that is known to have values. Buckets share their notes."""
        buckets = getattr(self.source, "_buckets", None)
        holder = buckets[self.source._default_bucket_key] if buckets else self.source
        return vars(holder).setdefault(NOTES, {})

    def note(self, names: Iterable[str], drawn: Collection[str]) -> None:
        """Note that the parameters in `names` have just got values, and which were `drawn`."""
        host = {**self.bound._arg_params, **self.bound._aux_params}
        for name in names:
            self.notes[name] = note_of(host[name], self.history(name)[1]) if name in drawn else None

    def context(self) -> mx.Context:
        """The Module's first context."""
        return self.source._context[0] if not self.source.binded else self.bound._context[0]

    def history(self, name: str) -> tuple[Note, int]:
        """The note of a parameter's draw, and how often the optimizer has updated it."""
        optimizer = self.bound._optimizer
        if not optimizer:
            return self.notes.get(name), 0
        counts = optimizer._all_index_update_counts.values()
        keys = [name, *self._indices(name)]  # a kvstore knows parameters by name
        updates = max((count.get(key, 0) for count in counts for key in keys), default=0)
        return self.notes.get(name), updates

    def _indices(self, name: str) -> list[int]:
        """The optimizer's indices for a parameter, one for each device."""
        names = self.bound._exec_group.param_names
        devices = len(self.bound._context)
        return [names.index(name) * devices + i for i in range(devices)] if name in names else []

    @in_worker
    def write(
        self, values: dict[str, NDArray], ctx: Any = None, drawn: Collection[str] = ()
    ) -> None:
        """Set parameters, on the host and on each device."""
        bound = self.bound
        contexts = [ctx] if isinstance(ctx, mx.Context) else ctx
        if contexts and set(contexts) != set(bound._context):
            raise MxinitError(f"a Module keeps the contexts it was built with, {bound._context}")
        if bound.optimizer_initialized and bound._update_on_kvstore:
            raise MxinitError(
                "the kvstore already holds this Module's weights, and would undo the change at "
                "the next update: initialize before init_optimizer or fit"
            )
        on_devices = self.device_arrays()
        arrays = {n: stored_as(classic(x), on_devices[n][0].stype) for n, x in values.items()}
        for name, array in arrays.items():
            # Replaced, not overwritten: the old array may be one that the user loaded and holds.
            host = bound._aux_params if name in bound._aux_names else bound._arg_params
            host[name] = array
            for copy in on_devices[name]:
                array.copyto(copy)
            self.reset_optimizer(name)
        self.source.params_initialized = True
        bound.params_initialized = True
        self.note(arrays, drawn)

    def reset_optimizer(self, name: str) -> None:
        """Drop the optimizer state of a parameter."""
        if not self.bound._updater:
            return
        for index in self._indices(name):
            forget_state(self.bound._updater, index)

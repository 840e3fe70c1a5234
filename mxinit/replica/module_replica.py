"""The replica of a Module: its symbol, run on private weights."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..arrays import arrays_in
from ..errors import MxinitError
from ..graph.graph import Graph
from ..model.module import ModuleModel
from ..param import Param
from .batch import Batch, entered, require_data
from .capture import Capture
from .interpreter import interpret, trainable
from .replica import Replica


class ModuleReplica(Replica):
    """For a BucketingModule, each batch picks its own symbol."""

    model: ModuleModel
    may_change_its_batch = False

    def __init__(self, model: ModuleModel, improvise: bool = False) -> None:
        super().__init__(model, improvise)
        self._originals = model.held()
        for name, arrays in model.device_arrays().items() if self._originals else ():
            self._names.update((id(array.handle), name) for array in arrays)
        self._symbols: dict[Any, tuple[mx.sym.Symbol, list[str], list[str]]] = {}
        self._compiled: dict[Any, _Compiled] = {}

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._compiled = {}

    def describe(self, batch: Batch | None = None) -> tuple[dict[str, Param], Graph]:
        """From the Module's symbol."""
        return self.model.described()

    @cached_property
    def _attrs(self) -> dict[str, dict[str, str]]:
        return self.model.bound.symbol.attr_dict()

    def multipliers(self, name: str) -> tuple[float, float]:
        """As in `fit`: from the variable's attributes, and by default no decay on a bias."""
        attrs = self._attrs.get(name, {})
        decays = name.endswith(("_weight", "_gamma"))
        return float(attrs.get("__lr_mult__", 1)), float(attrs.get("__wd_mult__", decays))

    def batch(self, data: Sequence[Any], label: Any = None) -> Batch:
        """Arrays go by name in a dict or a DataBatch, and otherwise in the order of `data_names`.

        A DataBatch without names is in the order that the Module was bound with.
        """
        bound, bucket = self.model.bound, None
        inputs: Any = data[0] if len(data) == 1 else data
        shapes = bound.data_shapes
        if isinstance(inputs, mx.io.DataBatch):
            source, bucket = inputs, inputs.bucket_key
            shapes = source.provide_data or shapes
            inputs = _named(source.data, shapes)
            if label is None or label is source.label:
                label = _named(source.label, source.provide_label or bound.label_shapes)
        require_data(inputs)
        if bucket is None and bound is not self.model.source:
            bucket = self._bucket_of(arrays_in(inputs))
        _, names, label_names = self._symbol(bucket)
        arrays = _in_order(inputs, names, "inputs")
        dtypes = {desc.name: self.dtype_for(desc.dtype) for desc in bound.data_shapes}
        arrays = [
            entered(array, self.ctx, [d if d.kind == "f" else self.dtypes[0]])
            for array, d in zip(arrays, (dtypes.get(name, self.dtypes[0]) for name in names))
        ]
        if isinstance(label, dict) and label_names:
            label = _in_order(label, label_names, "labels")
        elif isinstance(label, dict):
            label = list(label.values())
        label = label[0] if isinstance(label, (list, tuple)) and len(label) == 1 else label
        layout = next((getattr(d, "layout", None) for d in shapes if d[0] == names[0]), None)
        axis = max((layout or "N").find("N"), 0)
        return Batch(arrays, entered(label, self.ctx, self.dtypes), bucket, axis)

    def _bucket_of(self, data: list[Any]) -> Any:
        """The bound bucket that takes these shapes, or else the current one."""
        for key, module in self.model.source._buckets.items():
            if [desc.shape[1:] for desc in module.data_shapes] == [x.shape[1:] for x in data]:
                return key
        return self.model.source._curr_bucket_key

    def _symbol(self, bucket: Any) -> tuple[mx.sym.Symbol, list[str], list[str]]:
        if bucket not in self._symbols:
            bound = self.model.bound
            made = bound.symbol, bound.data_names, bound.label_names
            if bound is not self.model.source:
                made = self.model.source._call_sym_gen(bucket)
            self._symbols[bucket] = made[0], list(made[1]), list(made[2] or ())
        return self._symbols[bucket]

    def _no_values(self, param: Param) -> str:
        if self._originals:
            return super()._no_values(param)
        return "the Module has no weights yet: call init_params first"

    def _given(self, batch: Batch, own_loss: bool) -> dict[str, NDArray]:
        """The data, the labels and the recurrent states, by the names of their variables."""
        symbol, names, label_names = self._symbol(batch.bucket)
        given = dict(zip(names, batch.inputs))
        given.update(zip(label_names, arrays_in(batch.label)))
        if not own_loss:
            needed = trainable(symbol, names, self.ctx).list_inputs()
            given = {name: array for name, array in given.items() if name in needed}
        group = self.model.bound._exec_group
        for name, arrays in zip(group.state_names, group.state_arrays):
            given[name] = arrays[0].copyto(self.ctx)
        if group.state_names:  # they were bound for a batch of another size, perhaps
            sizes = symbol.infer_shape_partial(**{n: given[n].shape for n in names})[0]
            for name, shape in zip(symbol.list_arguments(), sizes):
                if name in group.state_names and np.prod(shape or 0) and given[name].shape != shape:
                    given[name] = mx.nd.zeros(shape, self.ctx, given[name].dtype)
        return given

    def _parameter(self, name: str) -> NDArray | None:
        return self.weight(name, self.declared[name].sizes) if name in self.declared else None

    def _run(self, batch: Batch, capture: Capture, own_loss: bool) -> Any:
        symbol = self._symbol(batch.bucket)[0]
        outputs = interpret(symbol, self._given(batch, own_loss), self._parameter, capture)
        return outputs[0] if len(outputs) == 1 else outputs

    def _run_whole(self, batch: Batch, own_loss: bool, compiled: bool) -> Any:
        key = batch.bucket, own_loss
        given = self._given(batch, own_loss or key in self._compiled)
        if key not in self._compiled:
            symbol = trainable(self._symbol(batch.bucket)[0], given, self.ctx)
            # A static plan holds its memory, which would add up over buckets.
            self._compiled[key] = _Compiled(symbol, given, is_static=batch.bucket is None)
        run, known = self._compiled[key], {**self.weights, **given}
        return run([known[name] if name in known else self._parameter(name) for name in run.names])


class _Compiled:
    """A symbol that MXNet runs whole. If `is_static`, its steps are planned once, as in `bind`."""

    def __init__(self, symbol: mx.sym.Symbol, data: Collection[str], is_static: bool) -> None:
        self._symbol, self.names = symbol, symbol.list_inputs()
        self._of_weights = [place for place, name in enumerate(self.names) if name not in data]
        self._flags = [
            ("static_alloc", is_static),
            ("static_shape", is_static),
            ("param_indices", self._of_weights),
            ("data_indices", [place for place, name in enumerate(self.names) if name in data]),
        ]
        self._weights: list[Any] = []
        self._run: Any = None

    def __call__(self, inputs: list[Any]) -> Any:
        weights = [inputs[place] for place in self._of_weights]
        # A plan goes wrong without a word if it is given other arrays for its weights.
        if not self._run or any(map(operator.is_not, weights, self._weights)):
            self._weights, self._run = weights, mx.nd.CachedOp(self._symbol, self._flags)
        return self._run(*inputs)


def _named(arrays: Any, shapes: Any) -> Any:
    """A DataBatch's arrays by name, if it has a name for each."""
    if not arrays:
        return None
    return {d[0]: x for d, x in zip(shapes, arrays)} if len(shapes or ()) == len(arrays) else arrays


def _in_order(given: Any, names: list[str], what: str) -> list[Any]:
    if isinstance(given, dict):
        if set(given) == set(names):
            return [given[name] for name in names]
        if len(given) != 1 or len(names) != 1:
            raise MxinitError(f"the Module's {what} are {names}, not {list(given)}")
    arrays = arrays_in(given)
    if len(arrays) != len(names):
        raise MxinitError(f"the Module takes {len(names)} {what} {names}, not {len(arrays)}")
    return arrays

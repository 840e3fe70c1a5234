"""The forms in which users give a batch, read into the one that the model takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..arrays import arrays_in
from ..errors import MxinitError
from ..graph.operators import dtype_on
from ..graph.symbols import NEEDED, input_names
from ..model import GluonModel, Model, ModuleModel
from .batch import Batch, entered, require_data


def is_data_batch(item: Any) -> bool:
    """Whether `item` is what `Module.fit` takes: anything with a list as `data`, and a `label`."""
    return isinstance(getattr(item, "data", None), (list, tuple)) and hasattr(item, "label")


def read_batch(model: Model, dtypes: list[np.dtype], data: Sequence[Any], label: Any) -> Batch:
    """Private arrays for a model whose float types are `dtypes`."""
    if isinstance(model, ModuleModel):
        return _for_module(model, dtypes, data, label)
    assert isinstance(model, GluonModel)
    if len(data) == 1 and is_data_batch(data[0]):
        if label is None:
            labels = data[0].label or [None]
            label = labels[0] if len(labels) == 1 else labels
        data = data[0].data
    elif len(data) == 1 and isinstance(data[0], dict):
        given = data[0]
        defaults = input_names(model.source)
        if _names_the_arguments(given, defaults):
            if label is None and "label" not in defaults:
                label = given.get("label")
            data = [given.get(name, default) for name, default in defaults.items()]
    require_data(data)
    inputs, label = entered((list(data), label), model.context(), dtypes)
    return Batch(inputs, label)


def _names_the_arguments(given: dict[str, Any], defaults: dict[str, Any]) -> bool:
    """Whether `given` has some of a block's arguments by name, and all that have no default."""
    needed = {name for name, default in defaults.items() if default is NEEDED}
    return bool(defaults.keys() & given) and needed <= given.keys()


def _for_module(
    model: ModuleModel, dtypes: list[np.dtype], data: Sequence[Any], label: Any
) -> Batch:
    """The batch for a Module.

    Arrays go by name in a dict or a DataBatch, and otherwise in the order of `data_names`. A
    DataBatch without names is in the order that the Module was bound with.
    """
    bound = model.bound
    bucket = None
    inputs: Any = data[0] if len(data) == 1 else data
    shapes = bound.data_shapes
    if is_data_batch(inputs):
        source = inputs
        bucket = getattr(source, "bucket_key", None)
        shapes = getattr(source, "provide_data", None) or shapes
        inputs = _named(source.data, shapes)
        if label is None or label is source.label:
            label_shapes = getattr(source, "provide_label", None) or bound.label_shapes
            label = _named(source.label, label_shapes)
    require_data(inputs)
    if bucket is None and bound is not model.source:
        bucket = _bucket_of(model.source, arrays_in(inputs))
    _, names, label_names = model.symbol(bucket)
    if isinstance(inputs, dict) and label is None and inputs.keys() >= {*names, *label_names}:
        label = _picked(inputs, label_names)
        inputs = _picked(inputs, names)
    arrays = _module_inputs(model, inputs, names, dtypes[0])
    label = entered(_module_label(label, label_names), model.context(), dtypes)
    return Batch(arrays, label, bucket, _sample_axis(shapes, names[0]))


def _picked(given: dict[str, Any], names: list[str]) -> dict[str, Any] | None:
    return {name: given[name] for name in names} or None


def _module_inputs(
    model: ModuleModel, inputs: Any, names: list[str], default: np.dtype
) -> list[Any]:
    """Private arrays in the order of `names`, for the float type that each was bound with."""
    ctx = model.context()
    bound_as = {desc.name: dtype_on(desc.dtype, ctx) for desc in model.bound.data_shapes}
    arrays = []
    for name, array in zip(names, _in_order(inputs, names, "inputs")):
        dtype = bound_as.get(name, default)
        arrays.append(entered(array, ctx, [dtype if dtype.kind == "f" else default]))
    return arrays


def _module_label(label: Any, names: list[str]) -> Any:
    """The one label, or all of them in the order of `names`."""
    if isinstance(label, dict):
        label = _in_order(label, names, "labels") if names else list(label.values())
    return label[0] if isinstance(label, (list, tuple)) and len(label) == 1 else label


def _sample_axis(shapes: Any, name: str) -> int:
    """Where the layout of the input `name` has its "N", or else 0."""
    layout = next((getattr(desc, "layout", None) for desc in shapes if desc[0] == name), None)
    return layout.index("N") if layout and "N" in layout else 0


def _bucket_of(module: Any, data: list[Any]) -> Any:
    """The bound bucket that takes these shapes, or else the current one."""
    for key, bucket in module._buckets.items():
        if [desc.shape[1:] for desc in bucket.data_shapes] == [x.shape[1:] for x in data]:
            return key
    return module._curr_bucket_key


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

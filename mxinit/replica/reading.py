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
        labels = data[0].label or [None]
        label = label if label is not None else labels[0] if len(labels) == 1 else labels
        data = data[0].data
    elif len(data) == 1 and isinstance(data[0], dict):
        names, given = input_names(model.source), data[0]
        if names.keys() & given and all(n in given for n in names if names[n] is NEEDED):
            label = given.get("label") if label is None and "label" not in names else label
            data = [given.get(name, default) for name, default in names.items()]
    require_data(data)
    return Batch(*entered((list(data), label), model.context(), dtypes))


def _for_module(
    model: ModuleModel, dtypes: list[np.dtype], data: Sequence[Any], label: Any
) -> Batch:
    """Arrays go by name in a dict or a DataBatch, and otherwise in the order of `data_names`.

    A DataBatch without names is in the order that the Module was bound with.
    """
    bound, bucket, ctx = model.bound, None, model.context()
    inputs: Any = data[0] if len(data) == 1 else data
    shapes = bound.data_shapes
    if is_data_batch(inputs):
        source, bucket = inputs, getattr(inputs, "bucket_key", None)
        shapes = getattr(source, "provide_data", None) or shapes
        inputs = _named(source.data, shapes)
        if label is None or label is source.label:
            label = _named(
                source.label, getattr(source, "provide_label", None) or bound.label_shapes
            )
    require_data(inputs)
    if bucket is None and bound is not model.source:
        bucket = _bucket_of(model.source, arrays_in(inputs))
    _, names, label_names = model.symbol(bucket)
    if isinstance(inputs, dict) and label is None and inputs.keys() >= {*names, *label_names}:
        inputs, label = (
            {name: inputs[name] for name in part} or None for part in (names, label_names)
        )
    bound_as = {desc.name: dtype_on(desc.dtype, ctx) for desc in bound.data_shapes}
    arrays = [
        entered(array, ctx, [d if d.kind == "f" else dtypes[0]])
        for array, d in zip(
            _in_order(inputs, names, "inputs"), (bound_as.get(n, dtypes[0]) for n in names)
        )
    ]
    if isinstance(label, dict):
        label = _in_order(label, label_names, "labels") if label_names else list(label.values())
    label = label[0] if isinstance(label, (list, tuple)) and len(label) == 1 else label
    layout = next((getattr(d, "layout", None) for d in shapes if d[0] == names[0]), None)
    return Batch(arrays, entered(label, ctx, dtypes), bucket, max((layout or "N").find("N"), 0))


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

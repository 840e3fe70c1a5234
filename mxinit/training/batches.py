"""The user's batches, read once and in the user's own thread, so that every trial sees the same."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import mxnet as mx

from ..arrays import arrays_in, map_arrays
from ..errors import MxinitError
from ..graph.symbols import input_count
from ..model import GluonModel, Model
from ..replica.reading import is_data_batch

MAX_BYTES = 1 << 30  # beyond this, trials cycle through the batches that were read

#: The model's inputs and the label, as the user gave them.
Item = tuple[tuple[Any, ...], Any]


def read_items(
    model: Model, batches: Any, has_loss: bool, steps: int, samples: int = 0
) -> list[Item]:
    """As many batches as there are `steps`, and then as many as stay within `samples`.

    Without a loss, a block that takes more inputs than a batch has gets the label as its last.
    """
    if not hasattr(batches, "__iter__") and not hasattr(batches, "__getitem__"):
        raise MxinitError(f"batches must yield (data, label) pairs, but is {batches!r}")
    wanted = 0
    if isinstance(model, GluonModel) and not has_loss:
        wanted = input_count(model.source)
    items: list[Item] = []
    room = MAX_BYTES
    _rewind(batches)
    try:
        for given in batches:
            data, label = _inputs_and_label(given, batches, wanted)
            items.append((data, label))
            size, byte_count = _measure(data)
            room -= byte_count
            if len(items) > steps:
                samples -= size
            if room < 0 or (len(items) >= steps and samples < size):
                break
    finally:
        _rewind(batches)
    if not items:
        raise MxinitError("batches is empty; if it is a generator, it may have been used up")
    return items


def _measure(data: Sequence[Any]) -> tuple[int, int]:
    """The number of samples in a batch's inputs, and about how many bytes the dense ones take."""
    arrays = arrays_in([getattr(x, "data", x) if is_data_batch(x) else x for x in data])
    values = sum(math.prod(x.shape) for x in arrays if getattr(x, "stype", "") != "csr")
    size = arrays[0].shape[0] if arrays and arrays[0].shape else 1
    return size, 4 * values


def require_one_source(data: Sequence[Any], label: Any, batches: Any) -> None:
    """Raise if the data is given twice."""
    if batches is not None and (data or label is not None):
        raise MxinitError("pass either a batch and its label, or batches=, and not both")


def _rewind(batches: Any) -> None:
    if isinstance(batches, mx.io.DataIter):
        batches.reset()


def own_batch(batch: Any, iterator: Any = None) -> mx.io.DataBatch:
    """A DataBatch with arrays of its own, as an iterator may fill the same ones again."""
    data = [array.copy() for array in batch.data or ()]
    labels = [array.copy() for array in batch.label or ()]
    keys = ("provide_data", "provide_label")
    names = {key: getattr(batch, key, None) or getattr(iterator, key, None) for key in keys}
    return mx.io.DataBatch(data, labels, bucket_key=getattr(batch, "bucket_key", None), **names)


def _inputs_and_label(item: Any, batches: Any, wanted: int) -> Item:
    """Split an item of `batches` into inputs and a label. Up to `wanted` arrays are all inputs."""
    if is_data_batch(item):
        item = own_batch(item, batches)
        inputs = (*item.data, *item.label)[:wanted] if len(item.data) < wanted else (item,)
        return inputs, None
    if not isinstance(batches, (list, tuple)):  # an iterator may fill the same arrays again
        item = map_arrays(lambda x: x.copy(), item)
    if not _is_plain_sequence(item):
        return (item,), None
    if len(item) == 2 and _is_plain_sequence(item[0]):
        item = (*item[0], item[1])
    if len(item) <= max(wanted, 1):
        return tuple(item), None
    # A DataLoader over several arrays, of which the last is the label.
    return tuple(item[:-1]), item[-1]


def _is_plain_sequence(value: Any) -> bool:
    """Whether it is a list or a tuple, but not a named tuple."""
    return isinstance(value, (list, tuple)) and not hasattr(value, "_fields")

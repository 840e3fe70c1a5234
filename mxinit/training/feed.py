"""The user's batches, read once and only as far as needed, so that every trial sees the same."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mxnet as mx
import numpy as np

from ..arrays import form_of
from ..errors import MxinitError
from ..replica import Replica
from ..replica.batch import Batch
from ..worker import in_worker

MOST_BYTES = 1 << 30  # beyond this, trials go round the batches that were read


class Feed:
    """A DataLoader, an `mx.io.DataIter`, or any iterable of `(data, label)`.

    If the model takes more `inputs` than `data` has, the label is its last one.
    """

    def __init__(self, batches: Any, seed: int, inputs: int = 0) -> None:
        if not hasattr(batches, "__iter__") and not hasattr(batches, "__getitem__"):
            raise MxinitError(f"batches must yield (data, label) pairs, but is {batches!r}")
        self._batches, self._seed, self._inputs = batches, seed, inputs
        self._source: Iterator[Any] | None = None
        self._read: list[Batch] = []
        self._bytes, self._is_complete = 0, False
        self._states = np.random.RandomState(seed).get_state(), random.Random(seed).getstate()
        first = self._next()
        if first is None:
            raise MxinitError("batches is empty; if it is a generator, it may have been used up")
        #: The first batch as the user gave it: the model's inputs, and the label.
        self.first = first

    def get(self, replica: Replica, step: int) -> Batch:
        """The batch of a step. After the last one comes the first again."""
        while len(self._read) <= step and not self._is_complete:
            pair = self._next() if self._read else self.first
            if pair is not None:
                self._read.append(replica.batch(*pair))
                forms = map(form_of, self._read[-1].variables.values())
                self._bytes += sum(math.prod(shape) * dtype.itemsize for shape, dtype, _ in forms)
            self._is_complete = pair is None or self._bytes > MOST_BYTES
        return self._read[step % len(self._read)]

    @in_worker
    def _next(self) -> tuple[tuple[Any, ...], Any] | None:
        with self._own_randomness():
            if self._source is None:
                mx.random.seed(self._seed)
                self._source = _from_the_start(self._batches)
            item = next(self._source, None)
        if item is None:
            return None
        data, label = _inputs_and_label(item, self._batches)
        if len(data) < self._inputs and isinstance(data[0], mx.io.DataBatch):
            return (*data[0].data, *data[0].label[: self._inputs - len(data[0].data)]), None
        return ((*data, label), None) if len(data) < self._inputs else (data, label)

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """A DataLoader shuffles with the global generators, which are the user's."""
        users = np.random.get_state(), random.getstate()
        np.random.set_state(self._states[0])
        random.setstate(self._states[1])
        try:
            yield
        finally:
            self._states = np.random.get_state(), random.getstate()
            np.random.set_state(users[0])
            random.setstate(users[1])


def _from_the_start(batches: Any) -> Iterator[Any]:
    if type(batches) is mx.io.NDArrayIter:
        # A copy, with an order of its own, leaves the user's ready for `fit`.
        twin = object.__new__(mx.io.NDArrayIter)
        vars(twin).update(vars(batches), shuffle=False)
        twin.hard_reset()
        return twin
    if isinstance(batches, mx.io.DataIter):
        batches.reset()
    return iter(batches)


def _inputs_and_label(item: Any, batches: Any) -> tuple[tuple[Any, ...], Any]:
    if isinstance(item, mx.io.DataBatch):
        names = {
            key: getattr(item, key) or getattr(batches, key, None)
            for key in ("provide_data", "provide_label")
        }
        return (mx.io.DataBatch(item.data, item.label, bucket_key=item.bucket_key, **names),), None
    if not isinstance(item, (list, tuple)) or hasattr(item, "_fields"):
        return (item,), None
    if len(item) != 2:  # a DataLoader over several arrays, of which the last is the label
        return (tuple(item), None) if len(item) == 1 else (tuple(item[:-1]), item[-1])
    data, label = item
    several = isinstance(data, (list, tuple)) and not hasattr(data, "_fields")
    return tuple(data) if several else (data,), label

"""Apply an optimizer to a replica's weights, the small ones all at once.

A call to the optimizer costs more than a small layer's whole pass. Most optimizers treat each value
on its own, so they give the same result on many parameters that lie end to end in one vector.
"""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..arrays import as_numpy, classic, form_of, in_this_mode, map_arrays, to_mxnet
from ..replica.replica import Replica, make_variables

_SMALL = 1 << 16  # values
_elementwise: WeakKeyDictionary[mx.optimizer.Optimizer, bool] = WeakKeyDictionary()


@dataclass(frozen=True)
class _Pool:
    """The vector of which some weights are views, and that of their gradients."""

    weights: NDArray
    gradients: NDArray
    places: dict[int, slice]  # the optimizer knows the vector by the first of these indices


class Updater:
    """A fresh copy of `optimizer`, for the present weights of `replica` that are in `names`."""

    def __init__(
        self, replica: Replica, names: list[str], optimizer: mx.optimizer.Optimizer
    ) -> None:
        self.optimizer, self._weights, self._names = _fresh(optimizer), replica.weights, names
        self._update = mx.optimizer.get_updater(self.optimizer)
        alike = defaultdict(list)
        for index, name in enumerate(names):
            rate, decay = replica.multipliers(name)
            self.optimizer.param_dict[index] = SimpleNamespace(lr_mult=rate, wd_mult=decay)
            weight = self._weights[name]
            shape, dtype, _ = form_of(weight)
            # MKLDNN may keep a convolution's arrays in a layout that no view can have.
            is_plain = len(shape) in (1, 2) and weight.handle.gradient.stype == "default"
            if is_plain and math.prod(shape) <= _SMALL:
                alike[dtype, rate, decay].append(index)
        groups = [group for group in alike.values() if len(group) > 2]
        self._pools = (
            list(map(self._pooled, groups)) if groups and _is_elementwise(optimizer) else []
        )

    def _pooled(self, members: list[int]) -> _Pool:
        arrays = [self._weights[self._names[index]] for index in members]
        ends = np.cumsum([0, *(array.size for array in arrays)]).tolist()
        values = np.concatenate([as_numpy(array).reshape(-1) for array in arrays])
        vectors = [classic(to_mxnet(x, arrays[0].ctx)) for x in (values, np.zeros_like(values))]
        pool = _Pool(vectors[0], vectors[1], dict(zip(members, map(slice, ends, ends[1:]))))
        for array, (index, place) in zip(arrays, pool.places.items()):
            form = form_of(array)
            view, gradient = (x._slice(place.start, place.stop).reshape(form[0]) for x in vectors)
            view = self._weights[self._names[index]] = in_this_mode(view)
            view.handle.source, view.handle.form = array.handle.source, form
            make_variables([view], [gradient])
        return pool

    def __call__(self, gradients: dict[int, NDArray]) -> None:
        """Update the weights that have a gradient, which go by their places in `names`."""
        pairs = {index: (x, self._weights[self._names[index]]) for index, x in gradients.items()}
        for pool in list(self._pools):
            if pairs.keys() >= pool.places.keys():
                pairs = {index: pair for index, pair in pairs.items() if index not in pool.places}
                pairs[min(pool.places)] = pool.gradients, pool.weights
            else:
                self._dissolve(pool)
        if pairs:
            slopes, weights = (list(map(in_this_mode, side)) for side in zip(*pairs.values()))
            self._update(list(pairs), slopes, weights)

    def _dissolve(self, pool: _Pool) -> None:
        """A step has missed a member, so each goes on alone, with its part of the state."""
        self._pools = [other for other in self._pools if other is not pool]
        states, counts = self._update.states, self.optimizer._index_update_count
        first = min(pool.places)
        if first not in states:
            return
        whole = states[first]
        for index, place in pool.places.items():
            shape = self._weights[self._names[index]].shape
            states[index] = map_arrays(partial(_part, place, shape), whole)
            self._update.states_synced[index], counts[index] = True, counts.get(first, 0)


def _part(place: slice, shape: tuple[int, ...], vector: NDArray) -> NDArray:
    return vector[place].reshape(shape).copy()


def _is_elementwise(optimizer: mx.optimizer.Optimizer) -> bool:
    """Whether a step on two parameters moves them as it moves both in one vector."""
    if not type(optimizer).__module__.startswith("mxnet."):
        return False  # it may treat a parameter by its size, which no small test would show
    if optimizer not in _elementwise:
        try:
            apart, whole = (_first_step(optimizer, shapes) for shapes in ([(2, 2), (2,)], [(6,)]))
            _elementwise[optimizer] = bool(whole.all()) and np.array_equal(apart, whole)
        except AssertionError:  # it takes only matrices
            _elementwise[optimizer] = False
    return _elementwise[optimizer]


def _first_step(optimizer: mx.optimizer.Optimizer, shapes: list[Any]) -> np.ndarray:
    twin, ends = _fresh(optimizer), np.cumsum(list(map(math.prod, shapes)))
    twin.lr_scheduler, twin.lr = None, 0.1
    values = np.random.RandomState(0).standard_normal((2, 6)).astype("float32")
    gradients, weights = (
        [to_mxnet(part.reshape(shape)) for part, shape in zip(np.split(row, ends), shapes)]
        for row in values
    )
    mx.optimizer.get_updater(twin)(list(range(len(shapes))), gradients, weights)
    return np.concatenate([as_numpy(weight).reshape(-1) for weight in weights]) - values[1]


def _fresh(optimizer: mx.optimizer.Optimizer) -> mx.optimizer.Optimizer:
    """A copy that has taken no step, and knows no parameter."""
    twin = copy.deepcopy(optimizer)
    twin._all_index_update_counts = {0: {}}
    twin._index_update_count = twin._all_index_update_counts[0]
    twin.begin_num_update = twin.num_update = 0
    return twin

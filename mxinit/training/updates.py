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

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..arrays import as_numpy, classic, form_of, in_this_mode, map_arrays, to_mxnet
from ..replica.replica import make_variables

_SMALL = 1 << 16  # values
_ALIGNMENT = 16  # values; CUDA's kernels read an array through wider types than its own


@dataclass(frozen=True)
class _Pool:
    """The vector of which some weights are views, and that of their gradients."""

    weights: NDArray
    gradients: NDArray
    places: dict[int, slice]  # the optimizer knows the vector by the first of these indices


class Updater:
    """Updates those `weights` that are in `names`, which go by the indices of `optimizer`."""

    def __init__(
        self,
        weights: dict[str, NDArray],
        names: dict[int, str],
        optimizer: mx.optimizer.Optimizer,
        may_pool: bool,
    ) -> None:
        self.optimizer, self._weights, self._names = optimizer, weights, names
        self._update = mx.optimizer.get_updater(optimizer)
        unit = copy.copy(optimizer)  # whose rates are the multipliers
        vars(unit).update(lr=1, wd=1, lr_scheduler=None, param_dict=optimizer.param_dict)
        alike = defaultdict(list)
        for index, name in names.items() if may_pool else ():
            shape, dtype, _ = form_of(weights[name])
            # MKLDNN may keep a convolution's arrays in a layout that no view can have.
            is_plain = len(shape) in (1, 2) and weights[name].handle.gradient.stype == "default"
            if is_plain and math.prod(shape) <= _SMALL:
                alike[dtype, unit._get_lr(index), unit._get_wd(index)].append(index)
        self._pools = [self._pooled(group) for group in alike.values() if len(group) > 2]

    def _pooled(self, members: list[int]) -> _Pool:
        arrays = [self._weights[self._names[index]] for index in members]
        rows = [as_numpy(array).reshape(-1) for array in arrays]
        padded = [np.append(row, np.zeros(-len(row) % _ALIGNMENT, row.dtype)) for row in rows]
        starts, values = np.cumsum([0, *map(len, padded)]).tolist(), np.concatenate(padded)
        vectors = [classic(to_mxnet(x, arrays[0].ctx)) for x in (values, np.zeros_like(values))]
        places = {i: slice(start, start + len(row)) for i, start, row in zip(members, starts, rows)}
        for array, (index, place) in zip(arrays, places.items()):
            form = form_of(array)
            view, gradient = (x._slice(place.start, place.stop).reshape(form[0]) for x in vectors)
            view = self._weights[self._names[index]] = in_this_mode(view)
            view.handle.source, view.handle.form = array.handle.source, form
            make_variables([view], [gradient])
        return _Pool(vectors[0], vectors[1], places)

    def __call__(self, gradients: dict[int, NDArray]) -> None:
        """Update the weights that have a gradient."""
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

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
    """One vector that several weights are views of, and another for their gradients."""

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
        self.optimizer = optimizer
        self._weights = weights
        self._names = names
        self._update = mx.optimizer.get_updater(optimizer)
        self._pools: list[_Pool] = []
        if may_pool:
            self._pools = [self._pooled(group) for group in self._groups() if len(group) > 2]

    def _groups(self) -> list[list[int]]:
        """The indices of the small weights, grouped by dtype, `lr_mult` and `wd_mult`."""
        unit = copy.copy(self.optimizer)  # its learning rates and decays are the multipliers
        vars(unit).update(lr=1, wd=1, lr_scheduler=None, param_dict=self.optimizer.param_dict)
        alike = defaultdict(list)
        for index, name in self._names.items():
            weight = self._weights[name]
            shape, dtype, _ = form_of(weight)
            # MKLDNN may keep a convolution's arrays in a layout that no view can have.
            is_plain = len(shape) in (1, 2) and weight.handle.gradient.stype == "default"
            if is_plain and math.prod(shape) <= _SMALL:
                alike[dtype, unit._get_lr(index), unit._get_wd(index)].append(index)
        return list(alike.values())

    def _pooled(self, members: list[int]) -> _Pool:
        """Copy these weights into one vector, and replace each by a view of it."""
        arrays = [self._weights[self._names[index]] for index in members]
        rows = [as_numpy(array).reshape(-1) for array in arrays]
        padded = [np.append(row, np.zeros(-len(row) % _ALIGNMENT, row.dtype)) for row in rows]
        offsets = np.cumsum([0, *map(len, padded)]).tolist()
        values = np.concatenate(padded)
        weights = classic(to_mxnet(values, arrays[0].ctx))
        gradients = classic(to_mxnet(np.zeros_like(values), arrays[0].ctx))
        places = {}
        for index, array, offset, row in zip(members, arrays, offsets, rows):
            stop = offset + len(row)
            places[index] = slice(offset, stop)
            form = form_of(array)
            view = in_this_mode(weights._slice(offset, stop).reshape(form[0]))
            gradient = gradients._slice(offset, stop).reshape(form[0])
            view.handle.source = array.handle.source
            view.handle.form = form
            make_variables([view], [gradient])
            self._weights[self._names[index]] = view
        return _Pool(weights, gradients, places)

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
            grads = [in_this_mode(gradient) for gradient, _ in pairs.values()]
            weights = [in_this_mode(weight) for _, weight in pairs.values()]
            self._update(list(pairs), grads, weights)

    def _dissolve(self, pool: _Pool) -> None:
        """Split a pool and its optimizer state, because a member has got no gradient."""
        self._pools = [other for other in self._pools if other is not pool]
        states = self._update.states
        counts = self.optimizer._index_update_count
        first = min(pool.places)
        if first not in states:
            return
        whole = states[first]
        for index, place in pool.places.items():
            shape = self._weights[self._names[index]].shape
            states[index] = map_arrays(partial(_part, place, shape), whole)
            self._update.states_synced[index] = True
            counts[index] = counts.get(first, 0)


def _part(place: slice, shape: tuple[int, ...], vector: NDArray) -> NDArray:
    return vector[place].reshape(shape).copy()

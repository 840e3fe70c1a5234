"""Write the values of a parameter, once the resolver has chosen its initializer."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..arrays import as_numpy, classic, fill_in_place, in_this_mode, request_key, stored_as
from ..initializers.base import Initializer, is_builtin
from ..sampling import subkey
from .loading import Loaded
from .resolver import Assignment


class Resolved(mx.init.InitDesc):
    """A parameter's name, with callbacks that fill it from the initializer that was chosen.

    A user's override of `__call__` or `_init_weight` passes it to the base class, which calls them.
    """

    on_call: Callable[[NDArray], None]
    on_init_weight: Callable[[NDArray], None]


@dataclass(frozen=True)
class Filler:
    """Fills parameters, both for MXNet's calls and for `mxinit.initialize`.

    `entry` is the initializer that the user gave, and `entered` its method that is running already.
    `weight_of` gives a layer's weight by name, for a bias that depends on it.
    """

    entry: Any
    seed: int | None
    weight_of: Callable[[str], NDArray | None]
    entered: str = ""
    is_new: bool = False  # nothing can be reading the arrays yet

    def __call__(
        self, assignments: list[Assignment], array: NDArray, old: NDArray | None = None
    ) -> None:
        """Write all of `array`. What an assignment keeps comes from `old`."""
        if old is not None and any(assignment.keeps for assignment in assignments):
            stored_as(classic(old), array.stype).copyto(classic(array))
        for assignment, part in pieces(assignments, array):
            if old is None or not assignment.keeps:
                layer = assignment.param.layer
                if assignment.base:
                    assignment = self._with_base(assignment, assignment.base)
                if getattr(assignment.init, "needs_weight", False) and layer and layer.weight:
                    assignment = _with_weight(assignment, self.weight_of(layer.weight))
                _fill(assignment, part, self)

    def _with_base(self, assignment: Assignment, base: Assignment) -> Assignment:
        """Compute the values that a checkpoint lacks, and return the assignment with them."""
        loaded = assignment.init
        assert isinstance(loaded, Loaded)
        assignment.check()
        values = empty(assignment.param.sizes, assignment.param.dtype)
        self([replace(base, param=assignment.param)], values)
        return replace(
            assignment, init=Loaded(loaded.loading, loaded.status, as_numpy(values)), base=None
        )


def pieces(assignments: list[Assignment], array: NDArray) -> Iterator[tuple[Assignment, NDArray]]:
    """Yield each assignment of a parameter with the view of `array` that it fills."""
    if len(assignments) == 1:
        yield assignments[0], array
        return
    offset = 0
    for assignment in assignments:
        shape = assignment.param.sizes
        size = math.prod(shape)
        yield assignment, classic(array)[offset : offset + size].reshape(shape)
        offset += size


def _with_weight(assignment: Assignment, weight: NDArray | None) -> Assignment:
    """The assignment of a bias, with the values of its layer's weight."""
    layer = assignment.param.layer
    if weight is None or layer is None or assignment.param.role != "bias":
        return assignment
    layer = replace(layer, weight_shape=weight.shape, weight_values=as_numpy(weight))
    return replace(assignment, param=replace(assignment.param, layer=layer))


def _fill(assignment: Assignment, array: NDArray, filler: Filler) -> None:
    """Check an assignment, and write all of `array`."""
    assignment.check()
    through = assignment.through or assignment.init
    has_no_override = is_builtin(type(assignment.init)) and is_builtin(type(through))
    if has_no_override and assignment.method == "_init_weight":
        _write(assignment, filler, array)
    else:
        _fill_through_overrides(assignment, array, filler)


def _write(assignment: Assignment, filler: Filler, array: NDArray) -> None:
    """Call the initializer's `fill` on the memory of `array`."""
    init = assignment.init
    param = assignment.param
    assert init is not None
    if filler.seed is None and init.random:
        read_key = request_key()
    else:
        read_key = partial(subkey, str(filler.seed).encode(), param.path)
    is_new = filler.is_new and is_builtin(type(init))
    with assignment.located():
        fill_in_place(array, lambda out: init.fill(out, param, read_key()), is_new)


def _fill_through_overrides(assignment: Assignment, array: NDArray, filler: Filler) -> None:
    """Fill `array` through the methods that MXNet would call, as a user's subclass expects."""
    init = assignment.init
    through = assignment.through or init
    name = assignment.param.name
    assert init is not None and through is not None

    def call_method(target: NDArray) -> None:
        if assignment.method != "_init_weight":
            getattr(init, assignment.method)(desc, target)
        elif filler.entered == "_init_weight" and is_same(init, filler.entry):
            _write(assignment, filler, target)
        else:
            init._init_weight(desc, target)

    desc = Resolved(name, {}, filler.entry)
    desc.on_call = call_method
    desc.on_init_weight = partial(_write, assignment, filler)
    if not is_seedable(init):
        fill_in_place(array, lambda out: out.fill(0))  # as from MXNet; it may not write them all
    if not isinstance(through, Initializer):
        attrs = {"__init__": init} if assignment.method == "_init_weight" else {}
        through(mx.init.InitDesc(name, attrs, filler.entry), in_this_mode(array))
    elif (filler.entered and is_same(through, filler.entry)) or assignment.through is None:
        call_method(in_this_mode(array))
    else:
        through(desc, in_this_mode(array))


def is_same(one: Any, other: Any) -> bool:
    """Whether two initializers are one. MXNet builds a new one from a string for each parameter."""
    return one is other or (type(one) is type(other) and one == other)


def is_seedable(init: Any) -> bool:
    """Whether a seed decides the values. Other initializers draw as they like."""
    if isinstance(init, Initializer):
        return type(init).fill is not Initializer.fill
    return type(init) in (mx.init.Bilinear, mx.init.LSTMBias, mx.init.Zero, mx.init.One)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> NDArray:
    """Return an uninitialized CPU array, of the array class of the current mode."""
    arrays = mx.np if mx.util.is_np_array() else mx.nd
    return arrays.empty(shape, ctx=mx.cpu(), dtype=dtype)

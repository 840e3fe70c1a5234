"""Write the values of a parameter, once the resolver has chosen its initializer."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..arrays import as_numpy, classic, fill_in_place, in_this_mode, request_key, stored_as
from ..initializers.base import Initializer
from ..sampling import subkey
from .loading import Loaded
from .resolver import Assignment


class Resolved(mx.init.InitDesc):
    """The name of a parameter whose initializer is chosen. It passes through a user's overrides."""

    on_call: Callable[[NDArray], None]
    on_init_weight: Callable[[NDArray], None]


@dataclass(frozen=True)
class Filler:
    """The one loop that fills a parameter, whoever asks.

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
        """The assignment of a checkpoint's array, with the values for what that lacks."""
        loaded = assignment.init
        assert isinstance(loaded, Loaded)
        assignment.check()
        values = empty(assignment.param.sizes, assignment.param.dtype)
        self([replace(base, param=assignment.param)], values)
        return replace(
            assignment, init=Loaded(loaded.loading, loaded.status, as_numpy(values)), base=None
        )


def pieces(assignments: list[Assignment], array: NDArray) -> Iterator[tuple[Assignment, NDArray]]:
    """Each assignment of a parameter, with its share of `array`."""
    start = 0
    for assignment in assignments:
        if len(assignments) == 1:
            yield assignment, array
        else:
            end = start + math.prod(assignment.param.sizes)
            yield assignment, classic(array)[start:end].reshape(assignment.param.sizes)
            start = end


def _with_weight(assignment: Assignment, weight: NDArray | None) -> Assignment:
    """The assignment of a bias, with the values of its layer's weight."""
    layer = assignment.param.layer
    if weight is None or layer is None or assignment.param.role != "bias":
        return assignment
    layer = replace(layer, weight_shape=weight.shape, weight_values=as_numpy(weight))
    return replace(assignment, param=replace(assignment.param, layer=layer))


def _fill(assignment: Assignment, array: NDArray, filler: Filler) -> None:
    """Write all of `array`, through the methods that MXNet would call, as a subclass expects."""
    seed, entry, entered = filler.seed, filler.entry, filler.entered
    assignment.check()
    param, init, through = assignment.param, assignment.init, assignment.through or assignment.init
    assert init is not None and through is not None

    is_ours = type(init).__module__.startswith("mxinit.")

    def write(target: NDArray) -> None:
        drawn = seed is None and init.random
        read_key = request_key() if drawn else lambda: subkey(str(seed).encode(), param.path)
        with assignment.located():
            fill_in_place(
                target, lambda out: init.fill(out, param, read_key()), filler.is_new and is_ours
            )

    def dispatch(target: NDArray) -> None:
        if assignment.method != "_init_weight":
            getattr(init, assignment.method)(desc, target)
        elif entered == "_init_weight" and is_same(init, entry):
            write(target)
        else:
            init._init_weight(desc, target)

    if (
        is_ours
        and type(through).__module__.startswith("mxinit.")
        and assignment.method == "_init_weight"
    ):
        return write(array)  # there is no override to pass through
    desc = Resolved(param.name, {}, entry)
    desc.on_call, desc.on_init_weight = dispatch, write
    if not is_seedable(init):
        fill_in_place(array, lambda out: out.fill(0))  # as from MXNet; it may not write them all
    if isinstance(through, Initializer):
        skipped = (entered and is_same(through, entry)) or assignment.through is None
        if skipped:
            dispatch(in_this_mode(array))
        else:
            through(desc, in_this_mode(array))
    else:
        attrs = {"__init__": init} if assignment.method == "_init_weight" else {}
        through(mx.init.InitDesc(param.name, attrs, entry), in_this_mode(array))


def is_same(one: Any, other: Any) -> bool:
    """Whether two initializers are one. MXNet builds a new one from a string for each parameter."""
    return one is other or (type(one) is type(other) and one == other)


def is_seedable(init: Any) -> bool:
    """Whether a seed decides the values. Other initializers draw as they like."""
    if isinstance(init, Initializer):
        return type(init).fill is not Initializer.fill
    return type(init) in (mx.init.Bilinear, mx.init.LSTMBias, mx.init.Zero, mx.init.One)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> NDArray:
    """A host array to fill."""
    return (mx.np if mx.util.is_np_array() else mx.nd).empty(shape, ctx=mx.cpu(), dtype=dtype)

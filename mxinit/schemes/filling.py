"""Write the values of a parameter, once the resolver has chosen its initializer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..errors import located
from ..initializers.base import Initializer
from ..model.arrays import as_numpy, classic, fill_in_place, in_this_mode, request_key
from ..sampling import subkey
from .fresh import note_fresh
from .resolver import Assignment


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


def fill(assignment: Assignment, array: NDArray, seed: int | None, caller: Any) -> None:
    """Write all of `array`, on behalf of the whole-model initializer `caller`."""
    assignment.check()
    param, init = assignment.param, assignment.init
    assert init is not None
    if isinstance(init, Initializer):
        drawn = seed is None and init.random
        key = request_key()() if drawn else subkey(str(seed).encode(), param.path)
        with located(assignment.origin):
            fill_in_place(array, lambda out: init.fill(out, param, key))
    else:
        as_whole_model = assignment.origin == "default" and param.role != "weight"
        desc = mx.init.InitDesc(param.name, {} if as_whole_model else {"__init__": init}, caller)
        fill_in_place(array, lambda out: out.fill(0))
        init(desc, in_this_mode(array))
    if param.role != "weight" and assignment.origin != "role":
        note_fresh(as_numpy(array))


def empty(shape: tuple[int, ...], dtype: np.dtype) -> NDArray:
    """A host array to fill."""
    return (mx.np if mx.util.is_np_array() else mx.nd).empty(shape, ctx=mx.cpu(), dtype=dtype)

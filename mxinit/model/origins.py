"""Where a parameter's values came from: drawn by an initializer, stepped, or given.

MXNet leaves no trace of it. So each draw is noted with a checksum, and the values count as drawn
for as long as they match it. Any change to them ends that. Only a known random
initializer or a scalar constant makes a draw: any other may have handed over learned values.
"""

from __future__ import annotations

import enum
import json
import zlib
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Optional

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..arrays import as_numpy
from ..initializers.base import Initializer
from ..param import is_fused_rnn

#: The checksum of a draw, and the optimizer's count of updates at the time. None: not drawn.
Note = Optional[tuple[int, int]]

_STOCK_DRAWS = (
    mx.init.Uniform,
    mx.init.Normal,
    mx.init.Xavier,
    mx.init.MSRAPrelu,
    mx.init.Orthogonal,
    mx.init.Zero,
    mx.init.One,
    mx.init.LSTMBias,
)
_KNOWN_CALLS = (mx.init.Initializer.__call__, Initializer.__call__)


class Origin(enum.Enum):
    """Where a parameter's values came from.

    `DRAWN` values are an initializer's, and `STEPPED` ones were updated by an optimizer. `GIVEN`
    values were loaded, set by hand, or there before mxinit was imported.
    """

    DRAWN = enum.auto()
    STEPPED = enum.auto()
    GIVEN = enum.auto()


def note_of(array: NDArray | np.ndarray, updates: int) -> Note:
    """The note for values that have just been drawn."""
    return _checksum(array), updates


def origin_of(array: NDArray, note: Note, updates: int) -> Origin:
    """The origin of `array`, which its optimizer has updated so many times."""
    if not note:
        return Origin.STEPPED if updates else Origin.GIVEN
    checksum, updates_at_draw = note
    if updates and updates != updates_at_draw:
        return Origin.STEPPED
    return Origin.DRAWN if checksum == _checksum(array) else Origin.GIVEN


def is_draw(init: Any) -> bool:
    """Whether an initializer, or its JSON, is known to make values that hold nothing learned."""
    if isinstance(init, str):
        return _name_is_draw(init) if init.isalpha() else _text_is_draw(init)
    if isinstance(init, Initializer):
        return init.is_draw
    if type(init) is mx.init.Constant:
        return np.ndim(init.value) == 0
    return type(init) in _STOCK_DRAWS


def draws_parameter(whole: Any, name: str, own: Any) -> bool:
    """Whether a parameter gets a draw from a `whole` model's initializer, or from its `own`."""
    while True:
        if isinstance(whole, mx.init.Mixed):
            whole = next((init for pattern, init in whole.map if pattern.match(name)), None)
        elif isinstance(whole, mx.init.Load) and name not in whole.param:
            whole = whole.default_init
        elif isinstance(whole, PerParameter):
            whole = whole.choose(name)
        else:
            break
    if not isinstance(whole, (mx.init.Initializer, str)):
        return False
    if not (isinstance(whole, str) or type(whole).__call__ in _KNOWN_CALLS):
        return False  # it may ignore the parameter's own initializer
    if isinstance(own, str) and is_fused_rnn(own):
        own = json.loads(own)[1]["init"]
    return is_draw(own or whole)


class PerParameter:
    """A Module's initializer that hands each parameter to the one that `choose(name)` gives."""

    def __init__(self, choose: Callable[[str], Any]) -> None:
        self.choose = choose

    def __call__(self, name: str, array: NDArray) -> None:
        """Fill `array`."""
        self.choose(name)(name, array)


def _text_is_draw(text: str) -> bool:
    try:
        return is_draw(mx.init.create(text))
    except Exception:  # from a constructor that is not ours, or a name that is not registered
        return False


def _checksum(array: NDArray | np.ndarray) -> int:
    raw = as_numpy(array).reshape(-1).view(np.uint8)
    cut = len(raw) - len(raw) % 8192
    # Adding up the bulk is as fast as reading it, which a CRC is not.
    return zlib.crc32(raw[cut:].data) + (int(raw[:cut].view(np.uint64).sum()) if cut else 0)


_name_is_draw = lru_cache(64)(_text_is_draw)  # each bias asks for "zeros"

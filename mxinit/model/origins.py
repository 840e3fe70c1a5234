"""Where a parameter's values came from: drawn by an initializer, stepped, or given.

MXNet leaves no trace of it. So each draw is noted with a checksum, and the values count as drawn
for as long as they match it. Whatever changes them, by any route, ends that.
"""

from __future__ import annotations

import enum
import zlib
from typing import Any, Optional

import numpy as np
from mxnet.ndarray import NDArray

from ..arrays import as_numpy

#: The checksum of a draw, and the optimizer's count of updates at the time. None: not drawn.
Note = Optional[tuple[int, int]]


class Origin(enum.Enum):
    """`GIVEN` values were loaded, set by hand, or there before mxinit was imported."""

    DRAWN = enum.auto()
    STEPPED = enum.auto()
    GIVEN = enum.auto()


def note_of(array: NDArray | np.ndarray, updates: int) -> Note:
    """The note for values that have just been drawn."""
    return _checksum(array), updates


def origin_of(array: NDArray, note: Note, updates: int) -> Origin:
    """The origin of `array`, which its optimizer has updated so many times."""
    if updates and not (note and note[1] == updates):
        return Origin.STEPPED
    return Origin.DRAWN if note and note[0] == _checksum(array) else Origin.GIVEN


def carries_weights(init: Any) -> bool:
    """Whether an initializer only hands over a matrix, as a Constant of word vectors does."""
    return hasattr(init, "value") and np.ndim(init.value) > 1


def _checksum(array: NDArray | np.ndarray) -> int:
    raw = as_numpy(array).reshape(-1).view(np.uint8)
    cut = len(raw) - len(raw) % 8192
    # Adding up the bulk is as fast as reading it, which a CRC is not.
    return zlib.crc32(raw[cut:].data) + (int(raw[:cut].view(np.uint64).sum()) if cut else 0)

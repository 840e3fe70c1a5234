"""Tell new samples from those of an earlier epoch."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np

from ..arrays import as_numpy


class SeenRows:
    """Tells a batch of new samples from one that the loop has had in an earlier epoch."""

    def __init__(self) -> None:
        self._checksums: set[tuple[int, ...]] = set()

    def is_new(self, inputs: list[Any]) -> bool:
        """Whether most of the batch's rows are seen for the first time. Then they are noted."""
        first, *others = inputs or [np.zeros(0)]
        # Other inputs count if they are ids. A state or some noise would make every row look new.
        ids = [x for x in others if x.shape[:1] == first.shape[:1] and not (_rows(x) % 1).any()]
        columns = [map(zlib.crc32, _rows(array)) for array in (first, *ids)]
        checksums = set(zip(*columns))
        is_new = 2 * len(checksums - self._checksums) > len(checksums)
        self._checksums |= checksums
        return is_new


def _rows(array: Any) -> np.ndarray:
    values = np.atleast_1d(as_numpy(array))
    return np.ascontiguousarray(values.reshape(len(values), values.size // max(len(values), 1)))

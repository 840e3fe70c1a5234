"""Tell new samples from those of an earlier epoch."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np
from mxnet.ndarray.sparse import CSRNDArray

from ..arrays import as_numpy

# By the time that half of a batch recurs by chance, over a quarter of all rows have.
_MAX_SHARE_OF_DUPLICATES = 0.1


class SeenRows:
    """Tells a batch of new samples from one that the loop has had in an earlier epoch."""

    def __init__(self) -> None:
        self._checksums: set[tuple[int, ...]] = set()
        self._rows = 0  # in the new batches
        self._duplicates = 0  # among those

    @property
    def has_duplicates(self) -> bool:
        """Whether rows of ids recur well before whole batches do, as in a table of categories."""
        return self._duplicates > _MAX_SHARE_OF_DUPLICATES * self._rows

    def is_new(self, inputs: list[Any]) -> bool:
        """Whether most of the batch's rows are seen for the first time. Then they are noted."""
        first, *others = inputs or [np.zeros(0)]
        # Other inputs count if they are ids. A state or some noise would make every row look new.
        ids = [x for x in others if x.shape[:1] == first.shape[:1] and _holds_ids(x)]
        checksums = set(zip(*map(_checksums, [first, *ids])))
        recurring = len(checksums & self._checksums)
        is_new = 2 * recurring < len(checksums)
        if is_new:
            self._rows += len(checksums)
            if recurring and _holds_ids(first):  # real numbers do not coincide by chance
                self._duplicates += recurring
        self._checksums |= checksums
        return is_new


def _holds_ids(array: Any) -> bool:
    return isinstance(array, CSRNDArray) or not (as_numpy(array) % 1).any()


def _checksums(array: Any) -> list[int]:
    """A checksum for each row."""
    if isinstance(array, CSRNDArray):
        ends = array.indptr.asnumpy()[1:-1]
        columns = np.split(array.indices.asnumpy(), ends)
        values = np.split(array.data.asnumpy(), ends)
        return [zlib.crc32(a.tobytes() + b.tobytes()) for a, b in zip(columns, values)]
    return [zlib.crc32(row.tobytes()) for row in np.atleast_1d(as_numpy(array))]

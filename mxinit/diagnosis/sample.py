"""One batch of a training run, with the model and the loss that it went through."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..arrays import arrays_in, as_numpy
from ..model import Model, open_model
from ..recording.trace import Trace
from ..replica import Replica
from ..replica.batch import Batch
from ..replica.reading import is_data_batch
from ..training.objective import Loss
from ..worker import in_worker
from .checks import findings_of
from .examination import Examination
from .findings import Finding, ranked


@dataclass
class Sample:
    """`value` is the loss before the step. Without a `snapshot`, the present weights are meant."""

    model: Any
    data: Sequence[Any]
    label: Any
    loss: Loss | None
    step: int = 0
    value: float | None = None
    snapshot: Model | None = None
    #: Samples with the same structure went through the same blocks and operators.
    structure: tuple[Any, ...] = ()
    runs_user_code: bool = False

    def with_weights(self) -> Sample:
        """The sample with a snapshot of the weights, so that it can be examined later."""
        return self if self.snapshot else replace(self, snapshot=open_model(self.model).snapshot())

    def inputs_and_labels(self) -> tuple[list[Any], list[Any]]:
        """The arrays, also those of a DataBatch."""
        if self.data and is_data_batch(self.data[0]):
            return arrays_in(self.data[0].data), arrays_in(self.data[0].label)
        return arrays_in(self.data), arrays_in(self.label)

    @contextmanager
    def replica(self) -> Iterator[tuple[Replica, Batch]]:
        """A replica of the model, and the batch as that takes it."""
        with Replica(self.snapshot or open_model(self.model)) as replica:
            yield replica, replica.batch(self.data, self.label)

    @in_worker
    def examined(self, checks: Any) -> tuple[Trace, list[Finding]]:
        """Its trace, and what `checks` find."""
        with self.replica() as (replica, batch):
            exam = Examination(replica, batch, self.loss)
            found = ranked(findings_of(exam, checks), exam.trace)
            return replace(exam.trace, step=self.step), [replace(f, step=self.step) for f in found]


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

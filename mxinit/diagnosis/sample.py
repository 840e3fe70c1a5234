"""One batch of a training run, with the model and the loss that it went through."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import mxnet as mx

from ..arrays import arrays_in, map_arrays
from ..model import Model, open_model
from ..recording.trace import Trace
from ..replica import Replica
from ..replica.batch import Batch
from ..replica.reading import is_data_batch
from ..training.objective import Loss
from ..worker import in_worker
from .checks import findings_of
from .findings import Finding, ranked
from .inspection import Inspection


@dataclass
class Sample:
    """A batch with its model and loss. `value` is the loss before the step.

    `snapshot` holds the weights of that step. Without one, the model's present weights are used.
    """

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
    #: Once it has been examined: the parameters that it reaches, and that the model does not hold.
    foreign: set[Any] = field(default_factory=set)

    def with_weights(self) -> Sample:
        """The sample with a snapshot of the weights, so that it can be examined later."""
        return self if self.snapshot else replace(self, snapshot=open_model(self.model).snapshot())

    def on_the_host(self) -> Sample:
        """The sample with its arrays in CPU memory, which is more plentiful than a GPU's."""

        def moved(value: Any) -> Any:
            if not is_data_batch(value):
                return map_arrays(
                    lambda array: array.as_nd_ndarray().as_in_context(mx.cpu()), value
                )
            batch = copy.copy(value)
            batch.data, batch.label = moved([value.data, value.label])
            return batch

        return replace(self, data=list(map(moved, self.data)), label=moved(self.label))

    def is_like(self, other: Sample) -> bool:
        """Whether both can go through one captured graph."""
        return self.structure == other.structure and self._shapes() == other._shapes()

    def _shapes(self) -> list[tuple[int, ...]]:
        return [array.shape for array in arrays_in(self.inputs_and_labels())]

    def inputs_and_labels(self) -> tuple[list[Any], list[Any]]:
        """The arrays, also those of a DataBatch."""
        if self.data and is_data_batch(self.data[0]):
            return arrays_in(self.data[0].data), arrays_in(self.data[0].label)
        return arrays_in(self.data), arrays_in(self.label)

    @contextmanager
    def replica(self) -> Iterator[tuple[Replica, Batch]]:
        """A replica of the model, and the batch converted for it."""
        with Replica(self.snapshot or open_model(self.model)) as replica:
            yield replica, replica.batch(self.data, self.label)

    @in_worker
    def examined(self, checks: Any) -> tuple[Trace, list[Finding]]:
        """Run the batch on a replica. Returns the trace, and what `checks` find."""
        with self.replica() as (replica, batch):
            inspection = Inspection(replica, batch, self.loss)
            found = ranked(findings_of(inspection, checks), inspection.trace)
            self.foreign = replica.blocks.foreign
            trace = replace(inspection.trace, step=self.step)
            return trace, [replace(finding, step=self.step) for finding in found]

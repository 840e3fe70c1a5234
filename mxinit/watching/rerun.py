"""What a watch keeps of a run so that copies can repeat it: its first batches, and its steps."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Any

from ..arrays import count_values
from ..diagnosis.findings import Diagnosis
from ..diagnosis.remedies import Remedies
from ..diagnosis.sample import Sample
from ..diagnosis.verdict import Outcome, judge
from ..replica import Replica
from ..replica.batch import Batch
from ..training.epochs import SeenRows
from ..training.optimizer import OptimizerSpec
from ..training.task import Task
from ..training.trials import Trial
from ..worker import in_worker

_MAX_BATCHES = 256
_MAX_VALUES = 1 << 26
_MAX_REPEATS = 64
_MAX_RATES = 20_000
_MIN_NEW_BATCHES = 8  # for some to be held out
_USUAL_STEPS = 200
_TIMED_STEPS = 4
_TRIALS_IN_ALL = 9  # as long as the longest, with the searches for a learning rate and `suggest`


class Rerun:
    """It holds a bounded number of batches."""

    def __init__(self) -> None:
        self.samples: list[Sample] = []
        self.wants_samples = True
        self._new: list[Sample] = []  # those that are not from a second epoch
        self._seen = SeenRows()
        self._values = 0
        self._optimizer: Any = None
        self._rescale_grad = 1.0
        self._rates: list[float] = []

    def add_step(self, optimizer: Any, sample_share: float) -> None:
        """Note a step, of whose gradient a sample would make up `sample_share`."""
        if optimizer is None:
            self.wants_samples = False
            return
        if self._optimizer is None:
            self._optimizer = optimizer
            self._rescale_grad = optimizer.rescale_grad / sample_share
        if len(self._rates) < _MAX_RATES:
            self._rates.append(optimizer.lr)

    def add_sample(self, sample: Sample) -> None:
        """Keep a batch, until there are enough."""
        inputs, labels = sample.inputs_and_labels()
        sample = replace(sample, snapshot=None).on_the_host()
        self.samples.append(sample)
        if self._seen.is_new(inputs) or self._seen.has_duplicates:
            self._new.append(sample)
        self._values += sum(map(count_values, [*inputs, *labels]))
        repeats = len(self.samples) - len(self._new)
        has_room = len(self.samples) < _MAX_BATCHES and self._values < _MAX_VALUES
        self.wants_samples = has_room and repeats < _MAX_REPEATS

    @property
    def is_possible(self) -> bool:
        """Whether there is an optimizer, and enough batches or else all that the run had."""
        has_batches = len(self.samples) >= _MIN_NEW_BATCHES
        return self._optimizer is not None and has_batches

    @in_worker
    def judge(self, outcome: Outcome, first: Sample, seconds: float, factor: float) -> Diagnosis:
        """The verdict, with trials of at most `seconds`. The run had `factor` times its rates."""
        deadline = time.monotonic() + seconds
        new = [s for s in self._new if s.structure == first.structure]
        by_heart = len(new) < _MIN_NEW_BATCHES
        samples = [s for s in self.samples if s.structure == first.structure] if by_heart else new
        with first.replica() as (replica, batch):
            replica.run(batch, own_loss=first.loss is None)
            batches = [replica.batch(sample.data, sample.label) for sample in samples] or [batch]
            spec = OptimizerSpec(replica.model, self._optimizer)
            spec.follow(self._rescale_grad, self._rates, factor)
            affordable = seconds / _TRIALS_IN_ALL / _step_time(replica, first, batch, spec)
            steps = max(min(max(outcome.steps, _USUAL_STEPS), int(affordable)), _TIMED_STEPS)
            # All batches go to `spare`, so that `suggest` is fitted as `--init suggest` fits it.
            task = Task(replica, first.loss, batches, spec, steps, 0, len(batches), by_heart)
            return judge(outcome, Remedies(task, batch, first.loss, deadline))


def _step_time(replica: Replica, first: Sample, batch: Batch, spec: OptimizerSpec) -> float:
    """In seconds. The first step takes longer, as it builds the graph."""
    task = Task(replica, first.loss, [batch], spec, 1, by_heart=True)
    trial = task.advance(task.begin(Trial("", 0), replica.weights), 1)
    began = time.monotonic()
    for _ in range(_TIMED_STEPS):
        trial.state.step(batch)
    return (time.monotonic() - began) / _TIMED_STEPS

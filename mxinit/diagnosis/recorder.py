"""Record while a model trains."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import mxnet as mx
import numpy as np

from ..arrays import as_numpy, map_arrays, root_mean_square
from ..errors import MxinitError, integer
from ..model import open_model
from ..recording.board import write_trace, write_updates
from ..recording.trace import Trace
from ..replica import open_ready
from ..training.objective import Loss
from .course import look_at
from .diagnose import examine_model
from .findings import Diagnosis
from .run import Run


class ActivationRecorder:
    """Takes a Trace of `model` on every `every`-th batch, the first included.

    Call `observe` in a Gluon loop, give the recorder itself to a Module as its
    `batch_end_callback`, or give `handler()` to an Estimator. Training is not affected.
    Each trace also goes to `writer`, a TensorBoard `SummaryWriter`. Beyond `max_traces`, every
    other one is dropped, so that those that stay still span the run.
    """

    def __init__(
        self, model: Any, every: int = 1, *, writer: Any = None, max_traces: int = 500
    ) -> None:
        open_model(model)  # refuses what is not a model now, and not in the middle of training
        if writer is not None and not hasattr(writer, "add_histogram_raw"):
            raise MxinitError(f"writer must be a SummaryWriter of tensorboardX, not {writer!r}")
        self.model, self._writer = model, writer
        self.every = integer("every", every, least=1)
        self._most = integer("max_traces", max_traces, least=4)
        self._traces: list[Trace] = []
        self._steps, self._stride = 0, self.every
        self._run: Run | None = None
        self._weights: dict[str, np.ndarray] = {}  # at the last trace, until the step after it
        self._waiting: Callable[[], None] | None = None
        self._unhook: Callable[[], None] = lambda: None

    @property
    def traces(self) -> list[Trace]:
        """The traces so far, each with its `step`."""
        self._collect()
        self._unhook()
        return self._traces

    def diagnose(self) -> Diagnosis:
        """Judge the run so far. Each finding has the `step` at which it was first recorded."""
        if not self.traces or not self._run:
            raise MxinitError("nothing was recorded: the recorder has not observed a batch")
        return self._run.diagnosis()

    def observe(self, *data: Any, label: Any = None, loss: Loss | None = None) -> None:
        """Count one training step, and record `data` if it is due."""
        self._collect()
        self._unhook()
        self._measure_updates()
        step, self._steps = self._steps, self._steps + 1
        if step % self.every:
            return
        model = open_model(self.model)
        if not step and model.is_deferred():
            # Finishing the initialization now would change the order of the user's random draws.
            data, label = map_arrays(lambda array: array.copy(), (data, label))
            self._waiting = partial(self._record, step, data, label, loss)
            self._unhook = model.after_first_pass(self._collect)
        else:
            self._record(step, data, label, loss)

    def _collect(self) -> None:
        take, self._waiting = self._waiting, None
        if take:
            take()

    def _record(self, step: int, data: Sequence[Any], label: Any, loss: Loss | None) -> None:
        model = open_ready(self.model, data)
        if self._run:
            trace, use = look_at(model, data, label, loss, self._run.course.has_yet_to_learn)
        else:
            start = examine_model(model, data, label, loss, None)
            trace, use, self._run = start.trace, None, Run(start, step)
        trace = replace(trace, step=step)
        self._run.add(trace, use)
        if len(self._traces) >= self._most - 1:
            self._stride *= 2
            self._traces[:] = [t for t in self._traces if not (t.step or 0) % self._stride]
        elif self._traces and (self._traces[-1].step or 0) % self._stride:
            self._traces.pop()  # it was there only as the latest
        self._traces.append(trace)
        values = open_model(self.model).values()
        self._weights = {p.name: values[p.name].asnumpy() for p in trace.params if p.trainable}
        if self._writer:
            write_trace(self._writer, trace)

    def _measure_updates(self) -> None:
        before, self._weights = self._weights, {}
        if not before or not self._run:
            return
        values, trace = open_model(self.model).values(), self._traces[-1]
        with np.errstate(all="ignore"):
            updates = {
                name: root_mean_square(as_numpy(values[name]) - old) / size
                for name, old in before.items()
                if (size := root_mean_square(old))
            }
        params = tuple(replace(param, update=updates.get(param.name)) for param in trace.params)
        self._traces[-1] = replace(trace, params=params)
        self._run.add_updates(self._traces[-1])
        if self._writer:
            write_updates(self._writer, self._traces[-1])

    def __call__(self, progress: Any) -> None:
        """Observe the batch that `Module.fit` or `Module.score` has just run."""
        variables = progress.locals or {}
        batch = variables.get("data_batch", variables.get("eval_batch"))
        if not isinstance(batch, mx.io.DataBatch):
            raise MxinitError("the callback was given no batch: call recorder.observe(batch)")
        self.observe(batch)

    def handler(self) -> Any:
        """An event handler for `Estimator.fit`, which records with the Estimator's loss."""
        from mxnet.gluon.contrib.estimator import BatchBegin  # not loaded by `import mxnet`

        observe = self.observe

        class Handler(BatchBegin):
            def batch_begin(self, estimator: Any, batch: Sequence[Any], **_: Any) -> None:
                observe(batch[0], label=batch[1], loss=estimator.loss)

        return Handler()

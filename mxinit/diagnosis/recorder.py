"""Record while a model trains."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ..arrays import map_arrays
from ..errors import MxinitError, cause, integer
from ..model import open_model
from ..recording.trace import Trace
from ..replica import open_ready
from ..replica.reading import is_data_batch
from ..training.batches import own_batch
from ..training.objective import Loss
from .findings import Diagnosis
from .history import UpdateMeter
from .run import Run
from .sample import Sample
from .verdict import judge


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
        self.model = model
        self.every = integer("every", every, least=1)
        self._run = Run(integer("max_traces", max_traces, least=4), writer)
        self._steps = 0
        self._failure = ""
        self._update_meter: UpdateMeter | None = None  # at the last trace, until the step after it
        self._waiting: Sample | None = None
        self._unhook: Callable[[], None] = lambda: None

    @property
    def traces(self) -> list[Trace]:
        """The traces so far, each with its `step`."""
        self._collect()
        self._unhook()
        return self._run.buffer.traces

    @property
    def losses(self) -> tuple[list[int], list[float]]:
        """The steps, and the loss at each."""
        return self._run.losses.steps, self._run.losses.losses

    def diagnose(self) -> Diagnosis:
        """Judge the run so far. Each finding has the `step` at which it was first recorded."""
        if not self.traces:
            raise MxinitError(
                f"nothing was recorded: {self._failure or 'the recorder has not observed a batch'}"
            )
        failure = f"Some batches could not be recorded: {self._failure}" if self._failure else ""
        return replace(judge(self._run.outcome()), failure=failure)

    def observe(self, *data: Any, label: Any = None, loss: Loss | None = None) -> None:
        """Count one training step, and record `data` if it is due. A failure is only a warning."""
        self._collect()
        self._unhook()
        if self._update_meter:
            self._run.add_updates(
                self._steps - 1, self._update_meter.updates(), self._update_meter.weights
            )
            self._update_meter = None
        step = self._steps
        self._steps += 1
        if step % self.every:
            return
        data = tuple(own_batch(x) if is_data_batch(x) else x for x in data)
        data, label = map_arrays(lambda array: array.copy(), (data, label))
        self._waiting = Sample(self.model, data, label, loss, step)
        model = open_model(self.model)
        if not step and model.is_deferred():
            # Finishing the initialization now would change the order of the user's random draws.
            self._unhook = self.model.register_forward_hook(lambda *_: self._collect()).detach
        else:
            self._collect()

    def _collect(self) -> None:
        sample = self._waiting
        self._waiting = None
        run = self._run
        if not sample:
            return
        try:
            open_ready(self.model, sample.data)
            trace = run.add_trace(sample)
            run.step = sample.step
            sample.value = trace.loss
            run.add_sample(sample)
            if trace.loss is not None:
                run.losses.add(sample.step, trace.loss)
            self._update_meter = UpdateMeter(self.model)
        except Exception as error:  # whatever it is, the training that we watch has to go on
            if not self._failure:
                warnings.warn(
                    f"mxinit could not record step {sample.step}: {cause(error)}", stacklevel=3
                )
            self._failure = cause(error)

    def __call__(self, progress: Any) -> None:
        """Observe the batch that `Module.fit` or `Module.score` has just run."""
        variables = progress.locals or {}
        self.observe(variables.get("data_batch", variables.get("eval_batch")))

    def handler(self) -> Any:
        """An event handler for `Estimator.fit`, which records with the Estimator's loss."""
        from mxnet.gluon.contrib.estimator import BatchBegin  # not loaded by `import mxnet`

        observe = self.observe

        class Handler(BatchBegin):
            def batch_begin(self, estimator: Any, batch: Sequence[Any], **_: Any) -> None:
                observe(batch[0], label=batch[1], loss=estimator.loss)

        return Handler()

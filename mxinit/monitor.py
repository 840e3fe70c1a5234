"""Record while a model trains."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import mxnet as mx

from .errors import MxinitError, integer
from .measure.record import record
from .measure.trace import Trace
from .model import open_model
from .model.arrays import map_arrays
from .model.objective import Loss


class ActivationRecorder:
    """Takes a Trace of `model` on every `every`-th batch, the first included.

    Call `observe` in a Gluon loop, give the recorder itself to a Module as its
    `batch_end_callback`, or give `handler()` to an Estimator. Training is not affected.
    """

    def __init__(self, model: Any, every: int = 1) -> None:
        open_model(model)  # refuses what is not a model now, and not in the middle of training
        self.model = model
        self.every = integer("every", every, least=1)
        self._traces: list[Trace] = []
        self._steps = 0
        self._waiting: Callable[[], Trace] | None = None
        self._unhook: Callable[[], None] = lambda: None

    @property
    def traces(self) -> list[Trace]:
        """The traces so far, each with its `step`."""
        self._collect()
        self._unhook()
        return self._traces

    def observe(self, *data: Any, label: Any = None, loss: Loss | None = None) -> None:
        """Count one training step, and record `data` if it is due."""
        self._collect()
        self._unhook()
        step, self._steps = self._steps, self._steps + 1
        if step % self.every:
            return
        model = open_model(self.model)
        waits = not step and model.is_deferred()
        if waits:  # iterators reuse their buffers
            data, label = map_arrays(lambda array: array.copy(), (data, label))
        self._waiting = lambda: replace(
            record(self.model, *data, label=label, loss=loss), step=step
        )
        if waits:
            # Finishing the initialization now would change the order of the user's random draws.
            self._unhook = model.after_first_pass(self._collect)
        else:
            self._collect()

    def _collect(self) -> None:
        take, self._waiting = self._waiting, None
        if take:
            self._traces.append(take())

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

"""The history of a training run, in bounded memory: its losses, traces and weight updates."""

from __future__ import annotations

from dataclasses import replace
from statistics import mean
from typing import Any

import mxnet as mx
import numpy as np

from ..arrays import evenly_spaced, root_mean_square
from ..errors import MxinitError
from ..model import open_model
from ..recording.board import write_trace, write_updates
from ..recording.trace import Trace
from ..training.trials import window

_MAX_POINTS = 1000
_MEASURED_VALUES = 1 << 14  # of a parameter


class History:
    """The loss curve, as `losses` at `steps`. In a long run, each point averages several steps."""

    def __init__(self) -> None:
        self.steps: list[int] = []
        self.losses: list[float] = []
        self._width = 1  # how many steps a point averages
        self._filled = 1  # how many of them the last point has so far

    def add(self, step: int, loss: float) -> None:
        """Take in the loss of a step."""
        if self._filled < self._width:
            self._filled += 1
            self.losses[-1] += (loss - self.losses[-1]) / self._filled
            return
        if len(self.steps) == _MAX_POINTS:
            self.steps = self.steps[::2]
            self._width = 2 * self._width
            self.losses = [(a + b) / 2 for a, b in zip(self.losses[::2], self.losses[1::2])]
        self.steps.append(step)
        self.losses.append(loss)
        self._filled = 1

    def latest(self) -> float:
        """The mean over the last 30% of the run."""
        return mean(self.losses[window(len(self.losses))])

    def summary(self, baseline_loss: float | None) -> str:
        """A sentence on how far the loss has fallen, beside the loss of a constant output."""
        if len(self.losses) < 2:
            return ""
        final = mean(self.losses[-max(len(self.losses) // 10, 1) :])
        text = f"By step {self.steps[-1]}, the loss went from {self.losses[0]:.3g} to {final:.3g}"
        if baseline_loss is None:
            return f"{text}."
        return f"{text}; a constant output has {baseline_loss:.3g}."


class TraceBuffer:
    """At most `most` traces that span a run. Each also goes to `writer`, for TensorBoard."""

    def __init__(self, most: int, writer: Any) -> None:
        if writer is not None and not hasattr(writer, "add_histogram_raw"):
            raise MxinitError(f"writer must be a SummaryWriter of tensorboardX, not {writer!r}")
        self.traces: list[Trace] = []
        self._most = most
        self._writer = writer
        self._count = 0
        self._stride = 1

    def add(self, trace: Trace) -> None:
        """Append a trace. When the buffer is full, every other trace is dropped."""
        if (self._count - 1) % self._stride:
            self.traces.pop()  # it was there only as the latest
        if len(self.traces) >= self._most - 1:
            self.traces[:] = self.traces[::2]
            self._stride = 2 * self._stride
        self.traces.append(trace)
        self._count += 1
        if self._writer:
            write_trace(self._writer, trace)

    def add_updates(self, step: int, updates: dict[str, float]) -> None:
        """Give the trace of `step`, if there is one, the updates that followed it."""
        if self.traces and self.traces[-1].step == step:
            params = (replace(p, update=updates.get(p.name)) for p in self.traces[-1].params)
            self.traces[-1] = replace(self.traces[-1], params=tuple(params))
            if self._writer:
                write_updates(self._writer, self.traces[-1])


class UpdateMeter:
    """Keeps a sample of each parameter's values, to measure how far a later step moves them."""

    def __init__(self, model: Any) -> None:
        self._model = open_model(model)
        self._before = self._values()
        self.weights = {n for n, param in self._model.declared().items() if param.role == "weight"}

    def _values(self) -> dict[str, np.ndarray]:
        mx.nd.waitall()  # a running MKLDNN deconvolution has its weight transposed in place
        sampled = {}
        for name, array in self._model.held().items():
            values = array.asnumpy().reshape(-1)
            if values.dtype.kind == "f":
                sampled[name] = evenly_spaced(values, _MEASURED_VALUES).copy()
        return sampled

    def has_changed(self) -> bool:
        """Whether a trainable parameter has changed. Running statistics do not count."""
        now = self._values()
        params = self._model.declared()
        trainable = (name for name in self._before if params[name].trainable)
        return not all(np.array_equal(now[n], self._before[n], equal_nan=True) for n in trainable)

    def updates(self) -> dict[str, float]:
        """The RMS of each parameter's change, divided by the RMS that the parameter had."""
        now = self._values()
        updates = {}
        with np.errstate(all="ignore"):
            for name, old in self._before.items():
                if size := root_mean_square(old):
                    updates[name] = root_mean_square(now[name] - old) / size
        return updates

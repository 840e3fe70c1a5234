"""The course of a run, in bounded memory: its loss, its traces and its updates."""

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

_MOST_POINTS = 1000
_MEASURED_VALUES = 1 << 14  # of a parameter


class History:
    """`losses` at `steps`. In a long run, each is the mean of several."""

    def __init__(self) -> None:
        self.steps, self.losses = list[int](), list[float]()
        self._width, self._filled = 1, 1

    def add(self, step: int, loss: float) -> None:
        """Take in the loss of a step."""
        if self._filled < self._width:
            self._filled += 1
            self.losses[-1] += (loss - self.losses[-1]) / self._filled
            return
        if len(self.steps) == _MOST_POINTS:
            self.steps, self._width = self.steps[::2], 2 * self._width
            self.losses = [(a + b) / 2 for a, b in zip(self.losses[::2], self.losses[1::2])]
        self.steps.append(step)
        self.losses.append(loss)
        self._filled = 1

    def latest(self) -> float:
        """The mean over the last 30% of the run."""
        return mean(self.losses[window(len(self.losses))])

    def summary(self, constant: float | None) -> str:
        """How far the loss has fallen."""
        if len(self.losses) < 2:
            return ""
        end = mean(self.losses[-max(len(self.losses) // 10, 1) :])
        beside = "" if constant is None else f"; a constant output has {constant:.3g}"
        return f"By step {self.steps[-1]}, the loss went from {self.losses[0]:.3g} to {end:.3g}{beside}."


class TraceBuffer:
    """At most `most` traces that span a run. Each also goes to `writer`, for TensorBoard."""

    def __init__(self, most: int, writer: Any) -> None:
        if writer is not None and not hasattr(writer, "add_histogram_raw"):
            raise MxinitError(f"writer must be a SummaryWriter of tensorboardX, not {writer!r}")
        self.traces, self._most, self._writer = list[Trace](), most, writer
        self._count, self._stride = 0, 1

    def add(self, trace: Trace) -> None:
        """When the buffer is full, every other trace is dropped."""
        if (self._count - 1) % self._stride:
            self.traces.pop()  # it was there only as the latest
        if len(self.traces) >= self._most - 1:
            self.traces[:], self._stride = self.traces[::2], 2 * self._stride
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
    """Some values of each parameter before a step, to measure that step by."""

    def __init__(self, model: Any) -> None:
        self._model = open_model(model)
        self._before = self._values()
        self.weights = {n for n, param in self._model.declared().items() if param.role == "weight"}

    def _values(self) -> dict[str, np.ndarray]:
        mx.nd.waitall()  # a running MKLDNN deconvolution has its weight transposed in place
        arrays = ((name, x.asnumpy().reshape(-1)) for name, x in self._model.held().items())
        return {
            name: evenly_spaced(x, _MEASURED_VALUES).copy()
            for name, x in arrays
            if x.dtype.kind == "f"
        }

    def has_changed(self) -> bool:
        """Whether a parameter has changed since then. Running statistics do in any pass."""
        now, params = self._values(), self._model.declared()
        trainable = (name for name in self._before if params[name].trainable)
        return not all(np.array_equal(now[n], self._before[n], equal_nan=True) for n in trainable)

    def updates(self) -> dict[str, float]:
        """The RMS of each parameter's change since then, over its own."""
        now = self._values()
        with np.errstate(all="ignore"):
            return {
                name: root_mean_square(now[name] - old) / size
                for name, old in self._before.items()
                if (size := root_mean_square(old))
            }

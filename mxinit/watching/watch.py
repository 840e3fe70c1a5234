"""Watch whatever trains inside a `with` block, and judge it."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
from mxnet import gluon
from mxnet.ndarray import NDArray

from ..arrays import arrays_in
from ..diagnosis.checks import OF_THE_TRACE
from ..diagnosis.findings import WARNING, Diagnosis, Finding, ranked
from ..diagnosis.history import Snapshot, TraceBuffer
from ..diagnosis.run import Run, Sample
from ..errors import integer
from ..model import GluonModel
from ..recording.trace import Trace
from ..replica.interception import listening
from .loop_checks import LoopChecks, added_gradients, non_finite
from .passes import Pass, Passes, mean_of

_GROWTH = 1.15  # of the number of passes, from one sample to the next
_MOST_PENDING = 32  # backward passes without an update; then the loop is taken to make its own
_MOST_STRANDS, _MOST_TRACES = 8, 200


def watch(every: int | None = None, writer: Any = None) -> Watch:
    """A context manager that observes the training in this thread, and does not change it.

    It reads the loss at every step, and the layers `every` so many passes; by default, as often as
    1.5% of the time allows. They also go to `writer`, a TensorBoard `SummaryWriter`.
    """
    return Watch(every, writer)


class StopTraining(BaseException):
    """Unwinds a script that has taken its steps. Its own `except Exception` lets this through."""


class Strand:
    """The steps on one set of parameters, and on any that follow after the same backward pass."""

    def __init__(self, writer: Any) -> None:
        self.run, self.signs, self.album = Run(), LoopChecks(), TraceBuffer(_MOST_TRACES, writer)
        self.steps = self.passes = self.turns = self.broken = 0
        self.updated: set[Any] = set()  # the Gluon parameters
        self.model: Any = None

    def look(self, sample: Sample) -> None:
        """Record the layers, and undo what the forward pass draws from the user's generators."""
        states = np.random.get_state(), random.getstate()
        try:
            first = self.run.first
            if first and not self.album.traces and first.step < sample.step:
                self.album.add(first.examined(OF_THE_TRACE)[0])
            self.album.add(self.run.look(sample))
        finally:
            np.random.set_state(states[0])
            random.setstate(states[1])

    def opposes(self, other: Strand) -> bool:
        """Whether the two take turns, and this one's gradient passes through the other's net."""
        if other is self or min(self.turns, other.turns) < 2 or not self.run.first:
            return False
        model = self.run.first.model
        if not isinstance(model, gluon.Block):
            return model.inputs_need_grad and self.passes > self.steps
        return not other.updated.isdisjoint(
            set(GluonModel(model).parameters.values()) - self.updated
        )


class Watch:
    """What `watch` returns. It has `diagnose()` and `traces`, and goes into `plot.training`."""

    def __init__(self, every: int | None = None, writer: Any = None, prepare: Any = None) -> None:
        self.every = None if every is None else integer("every", every, least=1)
        self._writer, self._passes = writer, Passes(self, prepare)
        TraceBuffer(_MOST_TRACES, writer)  # refuses a bad writer now
        #: Of the time, for recording the layers.
        self.share_for_looks, self.most_steps = 0.015, math.inf
        self.strands: dict[Any, Strand] = {}  # by what they update, the latest last
        self._keys: tuple[Any, Any] = (self, None)  # the latest optimizer, and its strand's key
        #: Called after each step, with its strand and its loss. It may stop the loop by raising.
        self.on_step: Callable[[Strand, float | None], None] = lambda strand, loss: None
        self._pending: list[Pass] = []
        self._snapshot: Snapshot | None = None  # of the weights, before the pending update
        self._piled: list[Any] = []  # some gradients, before the pending passes
        self._measuring: tuple[Strand, int, Snapshot] | None = None
        self._count = self._since = self._next = self._samples = 0
        self._spent, self._usual = 0.0, math.inf  # the time in looks; the loss of late

    def __enter__(self) -> Watch:
        self._exits, self._began = ExitStack(), time.perf_counter()
        self._exits.enter_context(self._passes.installed())
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()
        self.on_step = lambda strand, loss: None
        self._passes.safely(self._catch_up)

    def wants_sample(self) -> bool:
        """Samples are dense at first, and grow sparser."""
        return not self._count % self.every if self.every else self._count >= self._next

    def on_prediction(self, model: Any, data: Any) -> None:
        """Compare the input with those of training."""
        for strand in self.strands.values():
            if strand.model is model and data:
                strand.signs.add_prediction(data[0])

    def on_backward(self, seen: Pass) -> None:
        """Keep the pass until an update says whose it is."""
        self._measure_update()
        if self.most_steps < math.inf and self._steps() >= self.most_steps:
            raise StopTraining
        is_due, self._count = self.wants_sample(), self._count + 1
        if is_due:
            self._next = self._since + max(int(_GROWTH * (self._count - self._since)), 1)
        if seen.sample and not self._pending:
            self._samples += 1
            is_measured = (
                self.every or self._samples < 4 or self._samples % 3 == 0 or self._usual == math.inf
            )
            self._snapshot = Snapshot(seen.sample.model) if is_measured else None
            self._piled = [buffer.copy() for buffer in added_gradients(seen.sample.model)[-2:]]
        self._pending.append(seen)
        if len(self._pending) > (0 if list(self.strands) == [None] else _MOST_PENDING):
            self._by_hand()

    def _by_hand(self) -> None:
        """A loop without an optimizer is taken to change its weights after each backward pass."""
        pending = self._pending
        for seen in pending:
            self._pending = [seen]
            self.on_update(None, ())

    def on_update(self, optimizer: Any, params: Any) -> None:
        """End a step, while the weights are still those that its passes saw."""
        passes, self._pending = self._pending, []
        if not passes:
            for strand in list(self.strands.values())[-1:]:
                strand.updated.update(params if strand.steps < 3 else ())
            return
        passes = [seen for seen in passes if seen.is_loss] or passes  # not an earlier stage's
        strand = self._strand(optimizer, params)
        run, step = strand.run, strand.steps
        run.step, strand.steps, strand.passes = step, step + 1, strand.passes + len(passes)
        values = [seen.measure() for seen in passes]
        loss = sum(values) / len(values)
        if "non_finite" not in run.noticed:
            for seen, value in zip(passes, values):
                if source := _source_of_nan(seen, value):
                    run.noticed.setdefault("non_finite", non_finite(step, source, value))
        strand.broken = 0 if math.isfinite(loss) else strand.broken + 1
        run.is_broken, strand.model = bool(strand.broken), passes[0].model
        if passes[0].is_loss:
            run.losses.add(step, loss)
            if loss > 2 * abs(self._usual):  # the size of the next update will say why
                self._next, self._usual = self._count, math.inf
            elif len(self.strands) == 1 and not step % 8:
                self._usual = max(run.losses.losses[-32:])
        if sample := passes[0].sample:
            self._keep(
                strand, replace(sample, step=step, value=values[0] if passes[0].is_loss else None)
            )
        self.on_step(strand, loss if passes[0].is_loss else None)

    def _strand(self, optimizer: Any, params: Any) -> Strand:
        if optimizer is not self._keys[0]:  # a new Trainer, or `load_states`, goes on with the run
            self._keys = optimizer, frozenset(params) or optimizer
        key = self._keys[1]
        if (latest := next(reversed(self.strands), self)) is not key and latest != key:
            if key not in self.strands:
                self.strands[key] = Strand(None if self.strands else self._writer)
                self.strands[key].updated.update(params)
                self._since = self._next = self._count  # its first steps matter most
            self.strands[key] = self.strands.pop(key)
            self.strands[key].turns += 1
            if len(self.strands) > _MOST_STRANDS:
                del self.strands[next(iter(self.strands))]
        return self.strands[key]

    def _steps(self) -> int:
        """Stages add up, and strands that take turns count as one."""
        strands = self.strands.values()
        in_turns = max((strand.steps for strand in strands if strand.turns > 1), default=0)
        return in_turns + sum(strand.steps for strand in strands if strand.turns == 1)

    def _keep(self, strand: Strand, sample: Sample) -> None:
        strand.run.add_sample(sample)
        strand.signs.add_sample(sample)
        strand.signs.add_gradients(self._piled if sample.step else [])
        if self._snapshot:
            self._measuring, self._snapshot = (strand, sample.step, self._snapshot), None
        now = time.perf_counter()
        # A look takes a few steps' time, and more for a small net.
        cost = max(0.02, 4 * (now - self._began) / self._count)
        allowed = self.share_for_looks * (now - self._began)
        if allowed and (self.every or self._spent + cost < allowed):
            strand.look(sample)
            self._spent += time.perf_counter() - now

    def _measure_update(self) -> None:
        if self._measuring:
            (strand, step, snapshot), self._measuring = self._measuring, None
            updates = snapshot.updates()
            strand.run.add_updates(step, updates)
            strand.album.add_updates(step, updates)

    def _catch_up(self) -> None:
        """Look at the nets as they are now."""
        if not self.strands:
            self._by_hand()
        self._measure_update()
        for strand in self.strands.values():
            run, traces = strand.run, strand.album.traces
            if self.share_for_looks and run.samples and (not traces or traces[-1].step != run.step):
                strand.look(replace(run.samples[-1], step=run.step))

    @property
    def failure(self) -> str:
        """Why mxinit could not follow some of the run."""
        return self._passes.failure

    @property
    def main(self) -> Strand:
        """The strand with the most steps, and of those the latest."""
        return max(reversed(self.strands.values()), key=lambda s: s.steps, default=Strand(None))

    @property
    def is_opposed(self) -> bool:
        """Whether nets train against each other, as in a GAN."""
        return any(a.opposes(b) for a in self.strands.values() for b in self.strands.values())

    @property
    def traces(self) -> list[Trace]:
        """The layers at some steps of the longest run, each with its `step`."""
        with listening(None):
            self._passes.safely(self._catch_up)
        return self.main.album.traces

    @property
    def losses(self) -> tuple[list[int], list[float]]:
        """The steps of that run, and the loss at each."""
        return self.main.run.losses.steps, self.main.run.losses.losses

    def diagnose(self) -> Diagnosis:
        """Judge the training so far."""
        trace, is_opposed = (self.traces or [Trace(())])[-1], self.is_opposed
        found, skipped, summary = list[Finding](), list[str](), ""
        for strand in self.strands.values():
            run = strand.run
            layer = strand.album.traces[0][0].name if strand.album.traces else "data"
            is_fed_by_a_net = is_opposed or getattr(strand.model, "inputs_need_grad", False)
            signs = strand.signs.findings(layer, run.step, not is_fed_by_a_net)
            run.noticed.update((finding.kind, finding) for finding in signs)
            with listening(None):
                result = self._passes.safely(run.diagnosis, not is_opposed)
            result = result or Diagnosis(
                tuple(run.noticed.values()), (), trace, run.losses.summary(None)
            )
            found, skipped = found + list(result.findings), skipped + list(result.skipped)
            summary = result.summary if strand is self.main else summary
        if not self.strands:
            message = "Nothing trained: this thread ran no backward pass, in Gluon or in a Module."
            found.append(Finding("no_learning", WARNING, "", 0, message))
        if self.failure:
            skipped.append(f"some of the run, as mxinit failed with {self.failure}")
        return Diagnosis(ranked(found, trace), tuple(dict.fromkeys(skipped)), trace, summary)


def _source_of_nan(seen: Pass, loss: float) -> str | None:
    """A ReLU can turn NaN into 0, so the data is read even if the loss is finite."""

    def has_nan(arrays: list[NDArray]) -> bool:
        return not all(math.isfinite(mean_of(array)) for array in arrays)

    if math.isfinite(loss):
        return "data" if has_nan(arrays_in([seen.data[:1], seen.labels[:1]])) else None
    if has_nan(arrays_in([seen.data[:1], seen.labels])):
        return "data"
    return "layer" if has_nan(arrays_in(seen.outputs)) else "loss"

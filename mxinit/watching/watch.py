"""Watch whatever trains inside a `with` block, and judge it."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from ..diagnosis.findings import WARNING, Diagnosis, Finding, ranked
from ..diagnosis.history import TraceBuffer
from ..errors import integer
from ..recording.trace import Trace
from ..replica.interception import listening
from .optimizer_run import MOST_TRACES, OptimizerRun
from .passes import Passes
from .schedule import Schedule
from .steps import Steps


def watch(every: int | None = None, writer: Any = None) -> Watch:
    """A context manager that observes the training in this thread, and does not change it.

    It reads the loss at every step, and the layers `every` so many passes; by default, as often as
    1.5% of the time allows. They also go to `writer`, a TensorBoard `SummaryWriter`.
    """
    return Watch(every, writer)


class Watch:
    """What `watch` returns. It has `diagnose()` and `traces`, and goes into `plot.training`."""

    def __init__(self, every: int | None = None, writer: Any = None) -> None:
        TraceBuffer(MOST_TRACES, writer)  # refuses a bad writer now
        self._writer = writer
        self.schedule = Schedule(None if every is None else integer("every", every, least=1))
        self.steps = Steps(self.schedule, writer)
        self.passes = Passes(self.steps)
        self._patches = ExitStack()

    def __enter__(self) -> Watch:
        self._patches.enter_context(self.passes.installed())
        return self

    def __exit__(self, *_: object) -> None:
        self._patches.close()
        self.steps.after_step = lambda step: None
        self.passes.safely(self._note_the_present)
        if self._writer:
            self.passes.safely(self._trace_waiting)

    def _note_the_present(self) -> None:
        if set(self.steps.runs) <= {None}:
            self.steps.close_by_hand()
        self.steps.measure_update()
        if self.schedule.share_for_traces:
            for run in self.steps.runs.values():
                run.trace_the_present()

    def _trace_waiting(self) -> None:
        for run in self.steps.runs.values():
            run.trace_waiting()

    @property
    def failure(self) -> str:
        """Why mxinit could not follow some of the run."""
        return self.passes.failure

    @property
    def main(self) -> OptimizerRun:
        """The run with the most steps, and of those the latest."""
        runs = reversed(self.steps.runs.values())
        return max(runs, key=lambda run: run.steps, default=None) or OptimizerRun(None)

    @property
    def is_opposed(self) -> bool:
        """Whether nets train against each other, as in a GAN."""
        runs = self.steps.runs.values()
        return any(one.opposes(other) for one in runs for other in runs)

    @property
    def traces(self) -> list[Trace]:
        """The layers at some steps of the longest run, each with its `step`."""
        with listening(None):
            self.passes.safely(self._note_the_present)
            self.passes.safely(self._trace_waiting)
        return self.main.buffer.traces

    @property
    def losses(self) -> tuple[list[int], list[float]]:
        """The steps of that run, and the loss at each."""
        return self.main.run.losses.steps, self.main.run.losses.losses

    def diagnose(self) -> Diagnosis:
        """Judge the training so far."""
        trace, is_opposed = (self.traces or [Trace(())])[-1], self.is_opposed
        found, skipped, summary = list[Finding](), list[str](), ""
        for strand in self.steps.runs.values():
            run = strand.run
            layer = strand.buffer.traces[0][0].name if strand.buffer.traces else "data"
            is_fed_by_a_net = is_opposed or getattr(strand.model, "inputs_need_grad", False)
            signs = strand.checks.findings(layer, run.step, not is_fed_by_a_net)
            run.noticed.update((finding.kind, finding) for finding in signs)
            with listening(None):
                result = self.passes.safely(run.diagnosis, not is_opposed)
            result = result or Diagnosis(
                tuple(run.noticed.values()), (), trace, run.losses.summary(None)
            )
            found, skipped = found + list(result.findings), skipped + list(result.skipped)
            summary = result.summary if strand is self.main else summary
        if not self.steps.runs:
            message = "Nothing trained: this thread ran no backward pass, in Gluon or in a Module."
            found.append(Finding("no_learning", WARNING, "", 0, message))
        if self.failure:
            skipped.append(f"some of the run, as mxinit failed with {self.failure}")
        return Diagnosis(ranked(found, trace), tuple(dict.fromkeys(skipped)), trace, summary)

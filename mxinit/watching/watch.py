"""Watch whatever trains inside a `with` block, and judge it."""

from __future__ import annotations

import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from ..diagnosis.findings import WARNING, Diagnosis, Finding, ranked
from ..diagnosis.history import TraceBuffer
from ..diagnosis.verdict import judge
from ..errors import integer
from ..recording.trace import Trace
from ..replica.interception import listening
from .optimizer_run import MAX_TRACES, OptimizerRun
from .passes import Passes
from .schedule import Schedule
from .steps import Steps

_MIN_SECONDS_FOR_TRIALS = 10
CANNOT_FOLLOW = (
    "mxinit cannot follow a loop in which the net makes its own training data, as in policy "
    "gradients. It has looked only for values that are not finite."
)


def watch(every: int | None = None, writer: Any = None) -> Watch:
    """A context manager that observes the training in this thread, and does not change it.

    It reads the loss at every step, and the layers `every` so many passes; by default, as often as
    1.5% of the time allows. They also go to `writer`, a TensorBoard `SummaryWriter`.
    """
    return Watch(every, writer)


class Watch:
    """What `watch` returns. It has `diagnose()` and `traces`, and goes into `plot.training`."""

    def __init__(self, every: int | None = None, writer: Any = None) -> None:
        TraceBuffer(MAX_TRACES, writer)  # refuses a bad writer now
        self._writer = writer
        self.schedule = Schedule(None if every is None else integer("every", every, least=1))
        self.steps = Steps(self.schedule, writer)
        self.passes = Passes(self.steps)
        #: What the learning rates were multiplied by, without the optimizers' knowledge.
        self.rate_factor = 1.0
        self._patches = ExitStack()
        self._began = time.monotonic()
        self._ended: float | None = None

    def __enter__(self) -> Watch:
        self._began = time.monotonic()
        self._patches.enter_context(self.passes.installed())
        return self

    def __exit__(self, *_: object) -> None:
        self._patches.close()
        self._ended = time.monotonic()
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
                if not run.makes_its_own_data:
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
        """The run with the most steps, and of those the first."""
        runs = self.steps.runs.values()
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
        return self.main.run.buffer.traces

    @property
    def losses(self) -> tuple[list[int], list[float]]:
        """The steps of that run, and the loss at each."""
        return self.main.run.losses.steps, self.main.run.losses.losses

    def diagnose(self) -> Diagnosis:
        """Judge the training so far.

        If there is room to do twice as well, copies try other initializations and learning rates.
        That takes at most as long as the run did, or ten seconds. Ctrl-C skips it.
        """
        trace = (self.traces or [Trace(())])[-1]
        if not self.steps.runs:
            message = "Nothing trained: this thread ran no backward pass, in Gluon or in a Module."
            nothing = Finding("no_learning", WARNING, "", 0, message)
            return self._with_failure(Diagnosis((nothing,), (), trace))
        verdicts = {run: self._verdict(run) for run in self.steps.runs.values()}
        found = ranked((f for verdict in verdicts.values() for f in verdict.findings), trace)
        skipped = dict.fromkeys(check for verdict in verdicts.values() for check in verdict.skipped)
        main = verdicts[self.main]
        return self._with_failure(replace(main, findings=found, skipped=tuple(skipped)))

    def _with_failure(self, verdict: Diagnosis) -> Diagnosis:
        if verdict.failure or not self.failure:
            return verdict
        failure = f"mxinit failed, so this verdict is not complete: {self.failure}"
        return replace(verdict, failure=failure)

    def _verdict(self, run: OptimizerRun) -> Diagnosis:
        record = run.run
        noticed = tuple(f for f in record.noticed.values() if f.kind == "non_finite")
        bare = Diagnosis(noticed, (), Trace(()), record.losses.summary(None))
        if run.makes_its_own_data:
            return replace(bare, failure=CANNOT_FOLLOW)
        if not record.first:
            if self.failure:
                return bare
            return replace(bare, failure="mxinit saw no block and no Module, only their loss.")
        with listening(None):
            outcome = self.passes.safely(run.outcome, self.is_opposed)
            if not outcome:
                return bare
            verdict = None
            if run is self.main and outcome.needs_trials and run.rerun.is_possible:
                seconds = (self._ended or time.monotonic()) - self._began
                limits = max(seconds, _MIN_SECONDS_FOR_TRIALS), self.rate_factor
                with suppress(KeyboardInterrupt):
                    verdict = self.passes.safely(run.rerun.judge, outcome, record.first, *limits)
            return verdict or judge(outcome)

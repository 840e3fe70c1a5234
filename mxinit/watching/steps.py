"""Group the backward passes of a loop into steps, and give each step to its optimizer's run."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from ..diagnosis.history import UpdateMeter
from ..diagnosis.sample import Sample
from ..model import open_model
from .loop_checks import added_gradients
from .optimizer_run import OptimizerRun
from .passes import Pass
from .schedule import Schedule

_MAX_RUNS = 8
_MAX_RERUNS = 2
_WHOLE_PASSES = 8  # of one step; of further ones, only the loss is kept
_MAX_PASSES = 4096  # without an update; then the loop is taken to make its own
_MAX_PASSES_WITHOUT_A_BLOCK = 32


@dataclass
class _OpenStep:
    """The backward passes since the last update, and what was noted before them."""

    passes: list[Pass] = field(default_factory=list)
    meter: UpdateMeter | None = None
    gradients: list[Any] = field(default_factory=list)  # some of those that are added up
    is_sampled: bool = False
    is_traced: bool = False
    sign_of_life: UpdateMeter | None = None  # shows whether the weights change without an update


@dataclass(frozen=True)
class Step:
    """A finished step. A loop that changes its weights by hand has no `optimizer`."""

    run: OptimizerRun
    optimizer: Any
    loss: float | None
    first_pass: Pass
    is_amp: bool


class Steps:
    """The `Observer` of a loop. Its two callbacks may stop the loop with `StopTraining`."""

    def __init__(self, schedule: Schedule, writer: Any) -> None:
        self.schedule = schedule
        self.runs: dict[Any, OptimizerRun] = {}  # by what they update, the latest last
        self.before_backward: Callable[[Pass], None] = lambda training_pass: None
        self.after_step: Callable[[Step], None] = lambda step: None
        self.keeps_batches = True  # for trials
        self._writer = writer
        self._open = _OpenStep()
        self._optimizer: Any = self  # the latest
        self._key: Any = None  # of its run
        self._snapshots: set[frozenset[str]] = set()  # of which parameters there is a first one
        self._samples = 0
        self._measuring: tuple[OptimizerRun, int, UpdateMeter] | None = None
        self._usual_loss = math.inf
        self._has_jumped = False

    @property
    def count(self) -> int:
        """Stages add up, and runs that take turns count as one."""
        in_turns = max((run.steps for run in self.runs.values() if run.turns > 1), default=0)
        return in_turns + sum(run.steps for run in self.runs.values() if run.turns == 1)

    def wants_sample(self) -> bool:
        """As the schedule says, or to keep the first batches."""
        return self.schedule.is_due or any(run.rerun.wants_samples for run in self.runs.values())

    def on_prediction(self, model: Any, data: Any) -> None:
        """Compare the input with those of training."""
        for run in self.runs.values():
            if run.model is model and data:
                run.predictions += 1
                run.checks.add_prediction(data[0])

    def on_backward(self, training_pass: Pass) -> None:
        """Keep the pass until an update says whose it is."""
        if self._open.passes and self._is_updated_by_hand():
            self.close_by_hand()
        self.measure_update()
        self.before_backward(training_pass)
        is_due = self.schedule.is_due
        self.schedule.count_pass()
        if not self._open.passes and training_pass.sample:
            training_pass.sample = self._prepared(training_pass.sample, is_due)
        elif len(self._open.passes) >= _WHOLE_PASSES:
            value = training_pass.measure()
            training_pass = Pass(
                training_pass.model, measure=lambda: value, is_loss=training_pass.is_loss
            )
        self._open.passes.append(training_pass)

    def _prepared(self, sample: Sample, is_due: bool) -> Sample:
        """Note all that needs the weights and the gradients as they are before the step."""
        names = frozenset(open_model(sample.model).device_arrays())
        is_first = names not in self._snapshots
        self._snapshots.add(names)
        step = self._open
        step.is_sampled = is_due or is_first
        if not step.is_sampled:
            return sample
        self._samples += 1
        is_eventful = self._samples < 4 or self._has_jumped
        if self.schedule.every or is_first or is_eventful or self._samples % 3 == 0:
            step.meter = UpdateMeter(sample.model)
        self._has_jumped = False
        step.gradients = [buffer.copy() for buffer in added_gradients(sample.model)[-2:]]
        step.is_traced = self.schedule.takes_trace()
        return sample.with_weights() if is_first or step.is_traced else sample

    def _is_updated_by_hand(self) -> bool:
        """Whether the passes so far were steps, and not parts of one that is still to come."""
        step = self._open
        count = len(step.passes)
        model = step.passes[0].model
        if list(self.runs) == [None] or count >= _MAX_PASSES:
            return True
        if self.runs:
            return False
        if model is None:
            return count >= _MAX_PASSES_WITHOUT_A_BLOCK
        step.sign_of_life = step.sign_of_life or step.meter or UpdateMeter(model)
        is_power_of_two = count & (count - 1) == 0
        return is_power_of_two and step.sign_of_life.has_changed()

    def close_by_hand(self) -> None:
        """Take each open pass for a step of its own."""
        passes = self._open.passes
        for training_pass in passes:
            self._open.passes = [training_pass]
            self.on_update(None, ())

    def on_update(self, optimizer: Any, params: Any, loss_scale: float = 1) -> None:
        """Finish a step."""
        step = self._open
        self._open = _OpenStep()
        if not step.passes:  # a second Trainer, after the same backward pass
            for run in list(self.runs.values())[-1:]:
                run.updated.update(params)
            return
        passes = [
            training_pass for training_pass in step.passes if training_pass.is_loss
        ] or step.passes
        run = self._run_of(optimizer, params)
        loss = run.add_step(passes, loss_scale)
        if loss is not None:
            self._watch_for_a_jump(run, loss)
        first = passes[0]
        run.rerun.add_step(optimizer, 1 / (len(passes) * first.devices * loss_scale))
        if first.sample:
            value = first.measure() / loss_scale if first.is_loss else None
            unscaled = _divided(first.sample.loss, loss_scale)
            first.sample = replace(first.sample, step=run.run.step, value=value, loss=unscaled)
            self._keep(run, first.sample, step)
        else:
            run.rerun.wants_samples &= run.steps < 3
        self.after_step(Step(run, optimizer, loss, first, is_amp=loss_scale != 1))

    def _watch_for_a_jump(self, run: OptimizerRun, loss: float) -> None:
        if loss > 2 * abs(self._usual_loss):  # the size of the next update will say why
            self.schedule.sample_next()
            self._has_jumped = True
            self._usual_loss = math.inf
        elif len(self.runs) == 1 and run.run.step % 8 == 0:
            self._usual_loss = max(run.run.losses.losses[-32:])

    def _run_of(self, optimizer: Any, params: Any) -> OptimizerRun:
        if optimizer is not self._optimizer:  # a new Trainer, or `load_states`, goes on with a run
            self._optimizer = optimizer
            self._key = frozenset(params) or optimizer
        elif self.runs:
            return self.runs[self._key]
        key = self._key
        if key not in self.runs:
            self.runs[key] = OptimizerRun(None if self.runs else self._writer)
            self.runs[key].rerun.wants_samples = (
                self.keeps_batches and len(self.runs) <= _MAX_RERUNS
            )
            for earlier in list(self.runs.values())[:-1]:
                earlier.rerun.wants_samples = False
            self.runs[key].updated.update(params)
            self.schedule.restart()
        elif next(reversed(self.runs)) == key:
            return self.runs[key]
        self.runs[key] = self.runs.pop(key)
        self.runs[key].turns += 1
        if len(self.runs) > _MAX_RUNS:
            del self.runs[list(self.runs)[_MAX_RERUNS]]
        return self.runs[key]

    def _keep(self, run: OptimizerRun, sample: Sample, step: _OpenStep) -> None:
        if run.rerun.wants_samples:
            run.rerun.add_sample(sample)
        if run.run.first and not step.is_sampled:
            return
        run.run.add_sample(sample)
        run.checks.add_sample(sample)
        if sample.step:
            run.checks.add_gradients(step.gradients)
        if step.meter:
            self._measuring = run, sample.step, step.meter
        if step.is_traced:
            run.trace_later(sample.with_weights())

    def measure_update(self) -> None:
        """Measure the latest step, now that it has been taken."""
        if self._measuring:
            run, step, meter = self._measuring
            self._measuring = None
            run.add_updates(step, meter)


def _divided(loss: Any, scale: float) -> Any:
    if loss is None or scale == 1:
        return loss
    return lambda *given: [term / scale for term in loss(*given)]

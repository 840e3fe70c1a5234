"""The checks name causes, and trials grade them: advice counts if a copy that follows it learns."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from statistics import median

from mxnet.ndarray import NDArray

from ..model import ModuleModel
from ..recording.record import Recording
from ..recording.trace import Trace
from ..suggesting.context import InitContext
from ..suggesting.keeping import keeps_everything
from ..suggesting.suggestion import suggestion
from ..training.baseline import Baseline
from ..training.task import Task
from ..training.trials import Trial, climb
from . import thresholds as limit
from .checks import findings_of
from .examination import Examination
from .findings import DOUBTS, ERROR, WARNING, Diagnosis, Finding, ranked

NEEDS_A_LOSS = "the labels, the starting loss and the last activation: pass label= and loss=."
NEEDS_AN_OPTIMIZER = "the learning rate, and whether the net learns: pass optimizer=, and a loss."
_OWN, _NEW = "as it is", "suggest"


def without_trials(exam: Examination) -> Diagnosis:
    """The findings of the checks, as grave as their measurements say."""
    found, skipped = ranked(findings_of(exam), exam.trace), exam.skipped
    if not skipped:
        if not any(route.body for route in exam.routes):
            skipped.append(
                "the signal and the gradient through depth, as there is no hidden layer."
            )
        elif not any(route.body and route.body[-1].grad_norm for route in exam.routes):
            skipped.append(
                "vanishing and exploding gradients, as none gets past the last layer yet."
            )
        if not exam.batch.is_varied:
            skipped.append("collapsed outputs: pass a batch of different samples.")
        if exam.trace.loss is None:
            skipped.append(NEEDS_A_LOSS)
        elif exam.ending and exam.ending.tail.has_one_label:
            skipped.append("the starting loss and the last activation: all labels are equal.")
        skipped.append(NEEDS_AN_OPTIMIZER)
    return Diagnosis(found, tuple(skipped), exam.trace)


def with_trials(exam: Examination, task: Task, steps: int) -> Diagnosis:
    """The findings, with those about the start and the rate graded by training."""
    static = without_trials(exam)
    static = replace(
        static, skipped=tuple(s for s in static.skipped if s is not NEEDS_AN_OPTIMIZER)
    )
    doubts = [finding for finding in static.findings if finding.kind in DOUBTS]
    rest = [finding for finding in static.findings if finding not in doubts]
    if any(finding.severity == ERROR for finding in rest) or not exam.replica.graph.exits:
        return replace(
            static, skipped=(*static.skipped, "the learning rate, as no rate mends that.")
        )
    trials, skipped = _Trials(exam, task, steps), static.skipped
    found = ranked([*rest, *trials.graded(doubts)], exam.trace)
    if trials.is_unsure:
        skipped += ("whether the net learns more than this batch by heart: pass batches=.",)
    return Diagnosis(found, skipped, exam.trace, trials.summary)


def decayed(before: Trace, after: Trace) -> Finding | None:
    """Weights that have shrunk all over the net. Ask only of a run that does not learn."""
    weights = (p for p in before.params if p.trainable and p.std and p.name.endswith("weight"))
    sizes = {param.name: param.std for param in weights}
    shares = [param.std / sizes[param.name] for param in after.params if param.name in sizes]
    if not (shares and 1 - median(shares) > limit.MOST_SHRINKAGE):
        return None
    message = (
        f"The net does not learn, and its weights have shrunk to {median(shares):.2g} of their "
        "size. Weight decay, or a penalty in the loss, outweighs their gradients: lower it."
    )
    return Finding("no_learning", ERROR, after.layers[0].name, median(shares), message)


class _Trials:
    def __init__(self, exam: Examination, task: Task, steps: int) -> None:
        self._exam, self._task, self._steps = exam, task, steps
        self._layer, self._weights = exam.trace.layers[-1].name, exam.replica.weights
        self._start, self.is_unsure = cache(self._values), task.may_be_by_heart
        given = self._given = self._trial(_OWN, task.optimizer_spec.rate, steps)
        self._bar, self._loss = task.standing(given)
        is_module = isinstance(exam.replica.model, ModuleModel)
        self._unit = "" if is_module else f" Rates are for trainer.step({given.state.divisor})."
        self.summary = (
            ""
            if given.has_exploded
            else (
                f"In {steps} steps, the loss on new samples went from {given.losses[0]:.3g} to "
                f"{self._loss:.3g}; a constant output has {self._bar.loss:.3g}."
            )
        )

    def _values(self, name: str) -> dict[str, NDArray]:
        if name == _OWN:
            return self._weights
        exam = self._exam
        with exam.replica.using(dict(self._weights)):
            context = InitContext(exam.replica, exam.batch, exam.loss, None)
            if keeps_everything(context.params, context.kept):
                context = InitContext(exam.replica, exam.batch, exam.loss, [])
            return context.values(suggestion(context), 0)

    def _trial(self, name: str, rate: float, steps: int) -> Trial:
        return self._task.advance(self._task.begin(Trial(name, rate), self._start(name)), steps)

    def _at_another_rate(self, name: str) -> Iterator[Trial]:
        short, rate = max(self._steps // 4, 1), self._given.rate
        best = climb(lambda r: replace(self._trial(name, r, short), state=None), rate, 2, short)
        if best and not best.has_exploded and not 0.5 < best.rate / (rate or 1e-30) < 2:
            yield self._trial(name, best.rate, self._steps)

    def _remedies(self, is_start_in_doubt: bool, is_learning: bool) -> Iterator[Trial]:
        """Copies that follow some advice, the likeliest first. A net that learns needs a reason."""
        has_rate = self._task.optimizer_spec.has_rate
        if is_start_in_doubt:
            yield self._trial(_NEW, self._given.rate, self._steps)
        if has_rate and (self._given.is_wild or not is_learning):
            yield from self._at_another_rate(_OWN)
        if not is_learning:
            yield from (
                () if is_start_in_doubt else [self._trial(_NEW, self._given.rate, self._steps)]
            )
            yield from self._at_another_rate(_NEW) if has_rate else ()

    def graded(self, doubts: list[Finding]) -> list[Finding]:
        """What is left of the `doubts` about the start, and what the trials add."""
        task, given = self._task, self._given
        if task.learns(given):  # advice is worth a warning if it doubles the gain
            enough = 2 * self._bar.gain(self._loss)
            remedies = self._remedies(bool(doubts), True) if enough < 1 else ()
            better = next((t for t in remedies if Baseline.gain(*task.standing(t)) > enough), None)
            return self._advice(better, doubts, WARNING) if better else []
        if not given.has_exploded:
            with task.replica.using(given.state.weights):
                after = Recording(task.replica, self._exam.batch, self._exam.loss).trace
            if shrunk := decayed(self._exam.trace, after):
                return [shrunk]
        # One batch may be too few samples to learn from, but any sound net can fit it.
        fits = task.is_one_batch and task.fits(given)
        works = task.fits if task.is_one_batch and not fits else task.learns
        if working := next(filter(works, self._remedies(bool(doubts), False)), None):
            self.is_unsure = fits and not (doubts or given.is_wild)  # the other may have had luck
            return [] if self.is_unsure else self._advice(working, doubts, ERROR)
        remark = " But no other start or rate learned either."
        advice = "pass batches=, as one may be too few" if task.is_one_batch else "try more steps"
        message = (
            f"In {self._steps} steps, no start and no rate did better on new samples than a "
            f"constant output. Check that the labels belong to their samples, or {advice}."
        )
        found = [replace(f, severity=WARNING, message=f.message + remark) for f in doubts]
        return found or [Finding("no_learning", WARNING, self._layer, self._loss, message)]

    def _advice(self, working: Trial, doubts: list[Finding], severity: str) -> list[Finding]:
        """What is wrong with the given trial, beside one that is `working`."""
        given, reached = self._given, self._task.standing(working)[1]
        story = (
            f"At a rate of {given.rate:g}, the loss goes from {given.losses[0]:.3g} to "
            f"{given.losses[-1]:.3g} in {len(given.losses)} steps."
        )
        found = []
        if working.rate != given.rate:
            kind = "rate_too_high" if working.rate < given.rate else "rate_too_low"
            start = " from mxinit.suggest's start" if working.name == _NEW else ""
            remedy = f"At {working.rate:g}{start}, it gets to {reached:.3g}: use about that rate."
            message = f"{story} {remedy}{self._unit}"
            found.append(Finding(kind, severity, self._layer, working.rate, message))
        if working.name == _OWN:
            return found + [replace(doubt, severity=WARNING) for doubt in doubts]
        proof = f"From mxinit.suggest's start, a copy got to a loss of {reached:.3g}."
        if not doubts and not found:
            return [Finding("no_learning", severity, self._layer, self._loss, f"{story} {proof}")]
        graded = [replace(f, severity=severity, message=f"{f.message} {proof}") for f in doubts[:1]]
        return found + graded + [replace(doubt, severity=WARNING) for doubt in doubts[1:]]

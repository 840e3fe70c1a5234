"""What the trials make of the findings. Training judges a start better than any threshold."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from ..initializers.distributions import Normal
from ..initializers.variance import Kaiming
from ..model.origins import Origin
from ..recording.trace import Trace
from ..replica import Replica
from ..replica.batch import Batch
from ..schemes.initialize import draw
from ..schemes.resolver import Resolver
from ..schemes.rule import Rule
from ..schemes.scheme import Scheme
from ..training.objective import Loss
from . import thresholds as limit
from .attempts import first_that_learns, learns_in_a_hurry, second_chance
from .batch_trials import BatchTrials, is_wild
from .findings import ERROR, OF_THE_START, SIGNAL_LOST, WARNING, Finding, ranked
from .labels import Task
from .rate import learning_rate, rate_beside
from .signal import along_main_paths, is_mostly_dead
from .values import decayed

Verdict = tuple[list[Finding], list[str]]  # the findings, and what was left unchecked

_DOUBTS = (*OF_THE_START, "high_loss")  # the findings that a trial can settle
_BY_CHANCE = " It died in one short trial, but learned in another, so a run may go either way."
_NEEDS_MORE_SAMPLES = (
    "whether the net learns more than this batch by heart: pass at least "
    f"{limit.LEAST_BATCH_TO_SPLIT} different samples, with a label for each along the same axis."
)


def by_training(
    found: list[Finding],
    trace: Trace,
    task: Task | None,
    replica: Replica,
    batch: Batch,
    loss: Loss | None,
    optimizer: Any,
) -> Verdict:
    """`found`, as trials grade it, and with what they add. `task` is None if it has no constant."""
    doubts = [finding for finding in ranked(found, trace) if finding.kind in _DOUBTS]
    errors = {finding.kind for finding in doubts if finding.severity == ERROR}
    is_spent = Origin.STEPPED in replica.model.origins().values() and not errors.isdisjoint(
        OF_THE_START
    )
    if is_spent:  # by this rate, perhaps, which only a fresh start can show
        replica.load(_fresh_start(replica, batch))
    is_in_doubt = bool(doubts) and not is_spent
    ceiling = _held_out_ceiling(task, bool(errors)) if task and is_in_doubt else math.inf
    constant = task.constant[1] if task else math.inf
    trials = BatchTrials(replica, batch, loss, optimizer, constant, ceiling)
    if is_in_doubt:
        found, skipped = _settled(found, bool(errors), trace, trials)
    else:
        found, skipped = _rated(found, is_spent, trace, trials)
    if not skipped and len(trials.given.losses) < trials.warm_up:
        skipped.append("the peak of the rate's schedule, as the trial ends during the warm-up.")
    return found, skipped


def _rated(found: list[Finding], is_spent: bool, trace: Trace, trials: BatchTrials) -> Verdict:
    """The check of the rate, where the start is not in doubt."""
    finding = learning_rate(trials, trace.layers[-1].name)
    if trials.has_pairs and not (finding or is_spent or trials.falls(trials.given)):
        finding = _standstill(trace, trials)
    if finding or trials.falls(trials.given):
        return [*found, *filter(None, [finding])], []
    return found, ["the learning rate, as a short trial is too short to tell."]


def _held_out_ceiling(task: Task, is_error: bool) -> float:
    """The loss to get below on samples held out from a trial, or infinity if none need be.

    Large weights, which give a high loss, learn one batch by heart and may still never train.
    """
    loss, most = task.trace.loss or 0, task.above_a_constant(limit.MOST_HELD_OUT_LOSS)
    if not loss > task.above_a_constant(limit.RAISED_LOSS if is_error else limit.HIGH_LOSS):
        return math.inf
    return min(most, (loss + task.constant[1]) / 2) if is_error else most


def _settled(found: list[Finding], is_error: bool, trace: Trace, trials: BatchTrials) -> Verdict:
    """Warnings if the net learns, and errors if it does not."""
    is_grave = is_error or (trials.holds_out and _kills_units(trials))
    working = first_that_learns(trials, limit.CLEAR_USE if is_grave else limit.LEAST_USE)
    if not working:
        is_like_a_run = trials.is_like_a_run or _outweighs_noise(found, trace)
        is_telling = not is_error or (is_like_a_run and not trials.may_mislead)
        if is_telling and trials.is_taking_off(limit.NO_USE):
            found = _graded(found, WARNING, " Still, it began to learn as a short trial ended.")
        else:
            where = "on samples held out from it" if trials.holds_out else "from its input"
            remark = f" In a short trial with this optimizer, the net learned too little {where}."
            found = _graded(found, None if is_error else ERROR, remark)
        return found, ["the learning rate, as the start has to be mended first."]
    layer, given = trace.layers[-1].name, trials.given
    if working is given or trials.falls(given):
        rate = learning_rate(trials, layer)
    else:
        rate = rate_beside(working, trials, layer)
    if trials.may_mislead:
        return [*found, *filter(None, [rate])], [_NEEDS_MORE_SAMPLES]
    remark = " Still, it learned in a short trial."
    if working.rate != given.rate:
        remark = f" Still, it learned in a short trial at a rate of {working.rate:g}."
    elif trials.is_dead(given):
        remark = _BY_CHANCE
    found = _graded(found, WARNING, remark)
    return [*found, *filter(None, [rate])], []


def _kills_units(trials: BatchTrials) -> bool:
    """Whether the first steps down from a high loss leave few units, which learn only a little."""
    return any(map(is_mostly_dead, trials.trace_after(trials.given).layers))


def _outweighs_noise(found: list[Finding], trace: Trace) -> bool:
    """Whether the signal is only weak, and not so faint that the noise of a run would drown it."""
    errors = {finding.kind for finding in ranked(found, trace) if finding.severity == ERROR}
    signal = max((trace[path[-1]].signal or 0 for path in trace.paths if path), default=0)
    return errors <= {"vanishing_signal", "collapsed"} and signal > limit.FAINT_OUTPUT


def _graded(found: list[Finding], severity: str | None, remark: str) -> list[Finding]:
    return [
        replace(f, severity=severity or f.severity, message=f.message + remark)
        if f.kind in _DOUBTS
        else f
        for f in found
    ]


def _standstill(trace: Trace, trials: BatchTrials) -> Finding | None:
    """A start that looks sound, and still makes no use of the input by the end of the trial."""
    given, second = trials.given, second_chance(trials)
    learns = learns_in_a_hurry(trials, second or given, limit.LEAST_USE if second else limit.NO_USE)
    if given.has_exploded or trials.use(given) > limit.NO_USE:
        return None
    end = trials.trace_after(given)
    if shrunk := decayed(trace, end):
        return shrunk
    story = (
        f"The start looks sound, but after {len(given.losses)} steps at a rate of {given.rate:g}"
    )
    for found in ranked(along_main_paths(end, True)[0], end):
        if found.kind in SIGNAL_LOST:
            message = (
                f"{story} the signal is lost at {found.layer}, and the output no longer depends "
                "on the input. Lower the rate, or start from mxinit.suggest."
            )
            if learns:
                return replace(found, severity=WARNING, message=message + _BY_CHANCE)
            return replace(found, severity=ERROR, message=message)
    is_moving = trials.falls(given) or trials.is_taking_off(limit.NO_USE_AT_ALL)
    # A net that works learns a little of a small batch by heart, even if there is nothing to learn.
    least = min(limit.PLATEAU_USE, limit.LEAST_BY_HEART / trials.size)
    if learns or is_moving or trials.is_slow or is_wild(given) or trials.use(given) > least:
        return None
    message = (
        f"{story} the loss is {given.losses[-1]:.3g}, and hardly higher if the samples swap their "
        "outputs. So the net has not begun to learn. Check that the labels belong to their "
        "samples, and let mxinit.compare try other starts and rates."
    )
    return Finding("no_learning", ERROR, end.layers[-1].name, given.losses[-1], message)


def _fresh_start(replica: Replica, batch: Batch) -> dict[str, Any]:
    params = {name: p for name, p in replica.describe(batch)[0].items() if name in replica.weights}
    layers = [Rule(Kaiming(), layer=kind) for kind in ("dense", "conv", "deconv")]
    return draw(Resolver(Scheme(layers, Normal(0.05)), params, 0), replica.weights, 0, force=True)

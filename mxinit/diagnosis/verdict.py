"""Turns the outcome of a run into a Diagnosis, for `diagnose`, a watch and a recorder alike.

Checks name causes. Advice on the initialization or the learning rate is a fact only if a copy that
follows it has twice the run's gain: how far the loss on new samples lies below a constant output's.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from ..recording.trace import Trace
from ..training.baseline import learns
from . import thresholds as limit
from .findings import (
    ERROR,
    LOOP_KINDS,
    RATE_KINDS,
    SUSPECTED_KINDS,
    WARNING,
    Diagnosis,
    Finding,
    ranked,
)
from .remedies import GOOD_GAIN, OutOfTime, Remedies, Remedy

BY_HEART = "whether the net learns more than this batch by heart: pass batches=."
_DID_BETTER = "other initialization or learning rate did clearly better"


@dataclass
class Outcome:
    """What is known of a run. Its `gain` is None if the loss says nothing."""

    trace: Trace
    findings: list[Finding]  # of the checks, on the first weights and on the loop
    steps: int
    skipped: list[str] = field(default_factory=list)
    gain: float | None = None
    summary: str = ""
    #: What the layers and the updates show of a run that does not learn. No trial has tested them.
    symptoms: list[Finding] = field(default_factory=list)
    has_blown_up: bool = False
    first_step: int | None = None
    is_trained: bool = False  # before this run began

    @property
    def learns(self) -> bool:
        """Whether the gain is clearly above zero."""
        return self.gain is not None and learns(self.gain)

    @property
    def has_failed(self) -> bool:
        """Whether it does not learn, though it has had time to."""
        has_had_time = self.has_blown_up or self.steps >= limit.MIN_STEPS_TO_STALL
        return self.gain is not None and not self.learns and has_had_time

    @property
    def needs_trials(self) -> bool:
        """Whether another initialization or learning rate could double the gain."""
        has_room = self.gain is not None and self.gain < GOOD_GAIN
        return has_room and not any(map(_is_beyond_remedy, self.findings))

    @property
    def last_layer(self) -> str:
        """The layer to name in a finding about the run as a whole."""
        return self.trace.layers[-1].name if self.trace.layers else "loss"


def judge(outcome: Outcome, remedies: Remedies | None = None) -> Diagnosis:
    """The verdict on a run. Without `remedies`, nothing is tried."""
    faults = [_graded(f, outcome) for f in outcome.findings if f.kind not in SUSPECTED_KINDS]
    skipped = list(outcome.skipped)
    advice = None
    if remedies and outcome.needs_trials:
        advice = _tried_advice(outcome, remedies, skipped)
    if advice is None:
        advice = _untried_advice(outcome, skipped)
    if faults:  # a check has named a cause
        advice = [f for f in advice if f.remedy or f.kind not in ("no_learning", "slow_learning")]
    found = ranked([*advice, *faults], outcome.trace, outcome.is_trained)
    return Diagnosis(found, tuple(skipped), outcome.trace, outcome.summary)


def _is_beyond_remedy(finding: Finding) -> bool:
    if finding.kind == "non_finite":
        return finding.source == "data"
    is_fault = finding.severity == ERROR and finding.kind not in SUSPECTED_KINDS
    return is_fault or finding.kind in ("piled_gradient", "fixed_statistics")


def _graded(fault: Finding, outcome: Outcome) -> Finding:
    """A net that learns gets no error. In one that fails, the loop is the likeliest cause."""
    if outcome.has_failed and fault.kind in LOOP_KINDS:
        return replace(fault, severity=ERROR)
    if outcome.learns or (outcome.gain is None and not outcome.has_blown_up):
        return replace(fault, severity=WARNING)
    return fault


def _untried_advice(outcome: Outcome, skipped: list[str]) -> list[Finding]:
    """The advice that follows from the symptoms alone. What stays open is added to `skipped`."""
    if outcome.learns or any(f.kind == "no_learning" for f in outcome.findings):
        return []
    found = [replace(f, message=f"{f.message} This advice is untried.") for f in outcome.symptoms]
    if outcome.steps < limit.MIN_STEPS_TO_STALL and not outcome.has_blown_up:
        found = [f if f.kind in RATE_KINDS else replace(f, severity=WARNING) for f in found]
    if found or outcome.gain is None:
        return found
    if not outcome.has_failed:
        skipped.append("whether the net learns, as the run does not show that yet.")
        return []
    advice = "Let mxinit compare try other initializations and learning rates."
    return [_no_learning(outcome, advice)]


def _no_learning(outcome: Outcome, advice: str) -> Finding:
    message = (
        f"After {outcome.steps} steps, the loss is no lower than a constant output's. Check that "
        f"the labels belong to their samples. {advice}"
    )
    return Finding("no_learning", WARNING, outcome.last_layer, 0, message, outcome.first_step)


def _tried_advice(outcome: Outcome, remedies: Remedies, skipped: list[str]) -> list[Finding] | None:
    """The advice that trials support, or None if they say nothing about the run."""
    assert outcome.gain is not None
    doubts = [finding for finding in outcome.findings if finding.kind in SUSPECTED_KINDS]
    try:
        # If an unchanged copy learns, the run was just short, or its loop is to blame.
        gain = max(outcome.gain, remedies.own_gain)
    except OutOfTime:
        skipped.append("other initializations and learning rates, as there was no time for trials.")
        return None
    remedy = _remedy_that_doubles(gain, remedies, bool(doubts))
    if remedy:
        if not learns(gain) and remedies.fits_its_one_batch and not doubts:
            skipped.append(BY_HEART)  # the other copy may have had luck
            return []
        return _cured(outcome, remedies, remedy, doubts, WARNING if learns(gain) else ERROR)
    if remedies.was_cut_short:
        skipped.append("some initializations and learning rates, as the time for trials was up.")
        return None
    if learns(gain) or outcome.has_blown_up:
        return None
    return _uncured(outcome, remedies, doubts)


def _remedy_that_doubles(
    gain: float, remedies: Remedies, doubts_initialization: bool
) -> Remedy | None:
    """Search for a change that doubles `gain`, where that is possible and would mean something."""
    learns_by_heart = remedies.task.may_be_by_heart and learns(gain)
    if gain < GOOD_GAIN and not learns_by_heart:
        return remedies.find(2 * gain, doubts_initialization)
    return None


def _uncured(outcome: Outcome, remedies: Remedies, doubts: list[Finding]) -> list[Finding]:
    """The warnings for a net that does not learn, and that no trial has helped."""
    if doubts:
        return [
            replace(doubt, severity=WARNING, message=f"{doubt.message} But no {_DID_BETTER}.")
            for doubt in doubts
        ]
    advice = f"No {_DID_BETTER}."
    if remedies.task.is_one_batch:
        advice += " Or pass batches=, as one may be too few."
    return [_no_learning(outcome, advice)]


def _cured(
    outcome: Outcome, remedies: Remedies, remedy: Remedy, doubts: list[Finding], severity: str
) -> list[Finding]:
    """The findings that a remedy has proved, and the other doubts as warnings."""
    proof = _proof(remedies, remedy)
    kind = "no_learning" if severity == ERROR else "slow_learning"
    general = Finding(kind, severity, outcome.last_layer, remedy.loss, proof, outcome.first_step)
    proved = []
    unproved = []
    if remedy.suggests and doubts:
        proved.append(replace(doubts[0], message=f"{doubts[0].message} {proof}"))
        unproved = [replace(doubt, severity=WARNING) for doubt in doubts[1:]]
    if remedy.needs_its_rate:
        proved.append(_wrong_rate(outcome, remedy, general))
    if not proved:
        proved.append(general)
    options = _options_of(remedy)
    return [replace(finding, severity=severity, remedy=options) for finding in proved] + unproved


def _wrong_rate(outcome: Outcome, remedy: Remedy, general: Finding) -> Finding:
    """The `general` finding, narrowed to a learning rate that is too high or too low."""
    kind = "rate_too_high" if remedy.rate_factor < 1 else "rate_too_low"
    step = next((f.step for f in outcome.symptoms if f.kind == kind), outcome.first_step)
    return replace(general, kind=kind, value=remedy.rate, step=step)


def _options_of(remedy: Remedy) -> dict[str, Any] | None:
    """The options of `mxinit run` that apply the remedy, if there are any."""
    if remedy.drops_loaded_weights:  # `--init suggest` would keep them
        return None
    return {"init": "suggest" if remedy.suggests else None, "rate_factor": remedy.rate_factor}


def _proof(remedies: Remedies, remedy: Remedy) -> str:
    """A sentence that compares the copy that got the remedy with the unchanged one."""
    own = remedies.as_it_is
    spec = remedies.task.optimizer_spec
    changes = []
    if remedy.suggests:
        keep = " with keep=[]" if remedy.drops_loaded_weights else ""
        changes.append(f"from the initialization of mxinit.suggest{keep}")
    if remedy.rate_factor != 1:
        changes.append(f"at {remedy.rate_factor:g} times the learning rate ({remedy.rate:.3g})")
    as_it_is = "blew up" if own.has_blown_up else f"got to {remedies.task.standing(own)[1]:.3g}"
    unit = spec.unit.format(own.state.divisor) if remedy.rate_factor != 1 else ""
    return (
        f"In {remedies.task.steps} steps, a copy {' and '.join(changes)} got to a loss of "
        f"{remedy.loss:.3g}, where one without that change {as_it_is}.{unit}"
    )

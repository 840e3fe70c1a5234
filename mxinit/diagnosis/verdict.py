"""The one judge, of `diagnose` with an optimizer, of a watch and of a recorder.

Checks name causes. Advice on the initialization or the learning rate is a fact only if a copy that
follows it has twice the run's gain: how far the loss on new samples lies below a constant output's.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from ..recording.trace import Trace
from ..training.baseline import learns
from . import thresholds as limit
from .findings import ERROR, LOOP_KINDS, SUSPECTED_KINDS, WARNING, Diagnosis, Finding, ranked
from .remedies import GOOD_GAIN, OutOfTime, Remedies, Remedy

BY_HEART = "whether the net learns more than this batch by heart: pass batches=."
_UNTRIED = " This advice is untried."
_NO_CURE = " But no other initialization or learning rate did clearly better."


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

    @property
    def learns(self) -> bool:
        """Whether the gain is clearly above none."""
        return self.gain is not None and learns(self.gain)

    @property
    def has_failed(self) -> bool:
        """Whether it does not learn, though it has had time to."""
        has_had_time = self.has_blown_up or self.steps >= limit.LEAST_STEPS_TO_STALL
        return self.gain is not None and not self.learns and has_had_time

    @property
    def needs_trials(self) -> bool:
        """Whether another initialization or learning rate could double the gain."""
        has_room = self.gain is not None and self.gain < GOOD_GAIN
        return has_room and not any(map(_is_beyond_remedy, self.findings))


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
    found = ranked([*advice, *faults], outcome.trace)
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


def _untried_advice(outcome: Outcome, skipped: list[str], remark: str = _UNTRIED) -> list[Finding]:
    if outcome.learns or any(f.kind == "no_learning" for f in outcome.findings):
        return []
    found = [replace(f, message=f.message + remark) for f in outcome.symptoms]
    if outcome.steps < limit.LEAST_STEPS_TO_STALL and not outcome.has_blown_up:
        found = [f if f.kind.startswith("rate") else replace(f, severity=WARNING) for f in found]
    if found or outcome.gain is None:
        return found
    if not outcome.has_failed:
        skipped.append("whether the net learns, as the run does not show that yet.")
        return []
    return [_no_learning(outcome, "Let mxinit compare try other initializations and rates.")]


def _no_learning(outcome: Outcome, more: str) -> Finding:
    message = (
        f"After {outcome.steps} steps, the loss is no lower than a constant output's. Check that "
        f"the labels belong to their samples. {more}"
    )
    return Finding("no_learning", WARNING, _last_layer(outcome), 0, message, outcome.first_step)


def _tried_advice(outcome: Outcome, remedies: Remedies, skipped: list[str]) -> list[Finding] | None:
    """None if the trials say nothing about the run."""
    assert outcome.gain is not None
    doubts = [finding for finding in outcome.findings if finding.kind in SUSPECTED_KINDS]
    try:
        # A copy that learns as it is shows that the run was just short, or that its loop is to blame.
        gain = max(outcome.gain, remedies.own_gain)
    except OutOfTime:
        skipped.append("other initializations and learning rates, as there was no time for trials.")
        return None
    is_by_heart = remedies.task.may_be_by_heart
    remedy = None
    if gain < GOOD_GAIN and not (is_by_heart and learns(gain)):
        remedy = remedies.find(2 * gain, bool(doubts))
    if remedy and not learns(gain) and remedies.fits_its_one_batch and not doubts:
        skipped.append(BY_HEART)  # the other copy may have had luck
        return []
    if remedy:
        return _cured(outcome, remedies, remedy, doubts, WARNING if learns(gain) else ERROR)
    if remedies.was_cut_short:
        skipped.append("some initializations and learning rates, as the time for trials was up.")
    if learns(gain) or remedies.was_cut_short or outcome.has_blown_up:
        return None
    found = [replace(f, severity=WARNING, message=f.message + _NO_CURE) for f in doubts]
    more = "Or pass batches=, as one may be too few." if remedies.task.is_one_batch else ""
    return found or [_no_learning(outcome, f"{_NO_CURE.replace(' But no', 'No')} {more}".strip())]


def _cured(
    outcome: Outcome, remedies: Remedies, remedy: Remedy, doubts: list[Finding], severity: str
) -> list[Finding]:
    """The findings that a remedy has proved, and the other doubts as warnings."""
    proof = _proof(remedies, remedy)
    tried = {"init": "suggest" if remedy.suggests else None, "rate_factor": remedy.rate_factor}
    # `--init suggest` would keep the weights that this copy has dropped.
    proved = {"severity": severity, "remedy": None if remedy.drops_loaded_weights else tried}
    general = "no_learning" if severity == ERROR else "slow_learning"
    cause = Finding(general, severity, _last_layer(outcome), remedy.loss, proof, outcome.first_step)
    found = []
    if remedy.suggests and doubts:
        found.append(replace(doubts[0], message=f"{doubts[0].message} {proof}"))
    if remedy.needs_its_rate:
        kind = "rate_too_high" if remedy.rate_factor < 1 else "rate_too_low"
        measured = next((f for f in outcome.symptoms if f.kind == kind), None)
        step = measured.step if measured else outcome.first_step
        found.append(replace(cause, kind=kind, value=remedy.rate, step=step))
    others = [replace(f, severity=WARNING) for f in doubts[1:]] if remedy.suggests else []
    return [replace(f, **proved) for f in found or [cause]] + others  # type: ignore[arg-type]


def _proof(remedies: Remedies, remedy: Remedy) -> str:
    own, spec = remedies.as_it_is, remedies.task.optimizer_spec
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


def _last_layer(outcome: Outcome) -> str:
    return outcome.trace.layers[-1].name if outcome.trace.layers else "loss"

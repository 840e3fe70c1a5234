"""Findings, and the one pass that ranks causes over their symptoms."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..recording.trace import Trace
from ..tables import Table, plain

ERROR = "error"
WARNING = "warning"

_OF_THE_UNITS = ("duplicate_units", "dead_units", "saturated")
_OF_THE_SIGNAL = (*_OF_THE_UNITS, "exploding_signal", "collapsed", "vanishing_signal")
_OF_THE_GRADIENT = ("exploding_gradient", "vanishing_gradient")
#: The findings about the layers that a better initialization can mend.
INITIALIZATION_KINDS = (*_OF_THE_SIGNAL, *_OF_THE_GRADIENT)
SIGNAL_LOST = (*_OF_THE_UNITS, "collapsed", "vanishing_signal")
#: The findings whose severity training overrules, where the net is trained.
SUSPECTED_KINDS = (*INITIALIZATION_KINDS, "high_loss")
RATE_KINDS = ("rate_too_high", "rate_too_low")
LOOP_KINDS = ("piled_gradient", "fixed_statistics", "ordered_batches")
# Every kind of finding. Causes come before what may follow from them.
_TIERS = (
    ("bad_label", "limited_output", "mixed_samples"),
    LOOP_KINDS,
    ("unscaled_input",),
    ("rate_too_high",),
    _OF_THE_SIGNAL,
    ("non_finite", "no_gradient"),
    (*_OF_THE_GRADIENT, "high_loss"),
    ("rate_too_low", "no_learning", "slow_learning", "prediction_differs"),
)
# These are symptoms only of the kinds given. Without one of those, they are a cause themselves.
_SYMPTOMS_OF = {
    "non_finite": ("exploding_signal", "high_loss", "rate_too_high", *LOOP_KINDS),
    "no_gradient": (),
    "rate_too_low": ("vanishing_signal", "vanishing_gradient"),
}
# For each kind, the findings that explain it, so that it is left out.
_EXPLAINED_BY = {
    "no_gradient": (
        "duplicate_units",
        "dead_units",
        "collapsed",
        "vanishing_signal",
        "limited_output",
    ),
    "vanishing_gradient": ("dead_units", "no_gradient", "limited_output"),
    "exploding_gradient": ("dead_units",),
    "high_loss": ("exploding_signal", "bad_label", "non_finite"),
    "non_finite": ("bad_label",),
    "rate_too_high": ("bad_label", "limited_output", *LOOP_KINDS),
    "rate_too_low": ("bad_label", "limited_output", "no_gradient"),
}


@dataclass(frozen=True)
class Finding:
    """One problem, at the first `layer` that has it. `severity` is "error" or "warning".

    `value` is the number in the message. In a run, `step` is when the problem was first seen.
    """

    kind: str
    severity: str
    layer: str
    value: float
    message: str
    step: int | None = None
    source: str | None = None  # of `non_finite`: "data", "layer" or "loss"
    #: The change that made a copy learn: `init`, None or "suggest", and a `rate_factor`.
    remedy: dict[str, Any] | None = field(default=None, hash=False)


@dataclass(frozen=True, repr=False)
class Diagnosis(Table):
    """The `findings`, with the cause first; the checks that were `skipped`; and the `trace`."""

    findings: tuple[Finding, ...]
    skipped: tuple[str, ...]
    trace: Trace
    summary: str = ""  # how far the loss fell, if the net was trained
    failure: str = ""  # why mxinit could not judge all of it

    @property
    def ok(self) -> bool:
        """Whether no finding is an error. Warnings leave this true."""
        return all(finding.severity != ERROR for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON. `pandas.DataFrame(diagnosis.to_dict()["findings"])` is the table."""
        remarks = {"skipped": list(self.skipped), "summary": self.summary, "failure": self.failure}
        return {"ok": self.ok, "findings": plain(self.findings), **remarks}

    def _columns(self) -> Sequence[str]:
        if any(finding.step is not None for finding in self.findings):
            return ("severity", "kind", "step", "layer", "message")
        return ("severity", "kind", "layer", "message")

    def _cells(self) -> Sequence[Sequence[Any]]:
        return [[getattr(found, column) for column in self._columns()] for found in self.findings]

    def _headline(self) -> str:
        return self.failure

    def _notes(self) -> Sequence[str]:
        verdict = "Nothing found that stops training."
        if self.failure and self.ok:
            verdict = ""
        elif not self.ok:
            verdict = "Unlikely to train as it is. Fix the first finding first."
        elif self.summary and self.findings:
            verdict = "Nothing found that stops training for certain."
        elif self.findings and not self.trace.layers:
            return []
        elif self.findings:
            verdict = "It may train, but slowly or only at a well-chosen learning rate."
        return [
            f"{verdict} {self.summary}".strip(),
            *(f"Not checked: {check}" for check in self.skipped),
        ]


def ranked(found: Iterable[Finding], trace: Trace, is_trained: bool = False) -> tuple[Finding, ...]:
    """One finding of each kind, causes first, without those that another one explains.

    If the net `is_trained`, its learning rate may be what has spoilt its weights.
    """
    place = {layer.name: position for position, layer in enumerate(trace.layers)}
    by_kind: dict[str, Finding] = {}
    for finding in sorted(found, key=lambda f: (f.severity != ERROR, place.get(f.layer, 0))):
        by_kind.setdefault(finding.kind, finding)
    kept = [f for f in by_kind.values() if f.remedy or not _is_explained(f, by_kind, place)]
    tier = _tiers(by_kind, is_trained)
    return tuple(sorted(kept, key=lambda f: (tier[f.kind], f.severity != ERROR)))


def _tiers(by_kind: dict[str, Finding], is_trained: bool) -> dict[str, float]:
    """The sort key of each kind: its level in `_TIERS`, or an earlier one if it is a cause here."""
    tier: dict[str, float] = {kind: level for level, kinds in enumerate(_TIERS) for kind in kinds}
    for kind, causes in _SYMPTOMS_OF.items():
        is_error = kind in by_kind and by_kind[kind].severity == ERROR
        if is_error and by_kind.keys().isdisjoint(causes):
            tier[kind] = 0.5
    if "non_finite" in by_kind and by_kind["non_finite"].source == "data":
        tier["non_finite"] = -1
    for kind in SUSPECTED_KINDS:
        # The first weights precede any update, and a trial has shown that they have to change.
        if kind in by_kind and by_kind[kind].remedy and not (is_trained or by_kind[kind].step):
            tier[kind] = min(tier[kind], tier["rate_too_high"] - 0.5)
    return tier


def _is_explained(finding: Finding, others: dict[str, Finding], place: dict[str, int]) -> bool:
    causes = [others[kind] for kind in _EXPLAINED_BY.get(finding.kind, ()) if kind in others]
    if any(cause.severity == ERROR or finding.severity != ERROR for cause in causes):
        return True
    return finding.kind in _OF_THE_SIGNAL and _follows_signal_error(finding, others, place)


def _follows_signal_error(
    finding: Finding, others: dict[str, Finding], place: dict[str, int]
) -> bool:
    # Once the signal has gone wrong, what follows says nothing new. A layer and the activation
    # right after it count as one place for the state of its units.
    here = place.get(finding.layer, 0)
    if finding.kind in ("dead_units", "saturated"):
        here -= 1
    for other in others.values():
        if other is not finding and other.kind in _OF_THE_SIGNAL and other.severity == ERROR:
            there = place.get(other.layer, 0)
            if there < here or (there == here and finding.kind not in _OF_THE_UNITS):
                return True
    return False

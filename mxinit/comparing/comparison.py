"""The result of `compare`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..diagnosis.findings import Diagnosis
from ..tables import Table, find, plain


@dataclass(frozen=True, eq=False)
class Candidate:
    """One initialization at its best learning rate.

    Losers stop early, so each `loss` is the one after its own `steps`.
    """

    name: str
    init: Any = field(repr=False)  # for mxinit.initialize
    rate: float | None = None
    loss: float | None = None  # the mean training loss over the last 30% of the steps
    steps: int = 0
    diverges_from: float | None = None  # the lowest higher learning rate at which it diverged
    #: The training losses, by learning rate.
    curves: dict[float, tuple[float, ...]] = field(default_factory=dict, repr=False)
    error: str | None = None  # why it could not be trained
    unseen_loss: float | None = None  # on samples that it had not trained on; it ranks the rows
    rate_factor: float | None = None  # for a script, in the place of `rate`
    scores: dict[int, float] = field(default_factory=dict)  # by the steps of each round that it ran


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Table):
    """The `rows`, best first. If nothing `learns`, `diagnosis` has the best one's findings."""

    rows: tuple[Candidate, ...]
    learns: bool
    steps: int  # taken by all trials together
    notes: tuple[str, ...] = ()
    diagnosis: Diagnosis | None = None
    measures: dict[int, str] = field(default_factory=dict)  # what each round was scored by
    own: Candidate | None = None  # the user's own initialization at their own learning rate

    @property
    def best(self) -> Candidate:
        """The winner."""
        return self.rows[0]

    def __getitem__(self, name: str | int) -> Candidate:
        return find(self.rows, "name", name)

    def __len__(self) -> int:
        return len(self.rows)

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON. `pandas.DataFrame(result.to_dict()["rows"])` is the table."""
        return {
            "best": self.best.name,
            "rows": [_row_as_dict(row) for row in self.rows],
            "learns": self.learns,
            "steps": self.steps,
            "notes": list(self.notes),
            "result": self._headline(),
            "diagnosis": self.diagnosis.to_dict() if self.diagnosis else None,
        }

    def _headline(self) -> str:
        best = self.best
        own = self.own
        if not self.learns:
            return "Nothing learns: no candidate does better than a constant output."
        if own and _is_same_pair(best, own):
            if len(self.rows) > 1 or len(best.curves) > 1:
                return "Keep yours: no candidate is clearly better."
            return "Keep yours: mxinit cannot tell."
        result = f"Best: {best.name}"
        if best.rate:
            result += f", at a learning rate of {best.rate:g}"
        elif best.rate_factor:
            result += f", at {best.rate_factor:g} times the script's learning rate"
        if not own:
            return f"{result}."
        yours = f"{own.scores[best.steps]:.4g}" if best.steps in own.scores else "blown up"
        score = f"{self.measures[best.steps]} is {best.scores[best.steps]:.4g}"
        return f"{result}. After {best.steps} steps its {score}, and yours is {yours}."

    def _columns(self) -> Sequence[str]:
        is_script = any(row.rate_factor for row in self.rows)
        rounds = [f"{measure} at {steps}" for steps, measure in self.measures.items()]
        return (
            "initializer",
            "rate factor" if is_script else "best rate",
            *rounds,
            "diverges from",
        )

    def _cells(self) -> Sequence[Sequence[Any]]:
        rows = list(self.rows)
        if self.own and not any(_is_same_pair(row, self.own) for row in rows):
            rows.append(self.own)
        cells = []
        for row in rows:
            scores: list[Any] = [row.scores.get(steps) for steps in self.measures]
            if not row.steps:
                scores[0] = "failed" if row.error else "diverged"
            cells.append([row.name, row.rate or row.rate_factor, *scores, row.diverges_from])
        return cells

    def _notes(self) -> Sequence[str]:
        findings = self.diagnosis.findings if self.diagnosis else ()
        causes = [f"{finding.kind}: {finding.message}" for finding in findings]
        failures = [f"{row.name} failed: {row.error}" for row in self.rows if row.error]
        return [*causes, *self.notes, *failures]


def _row_as_dict(row: Candidate) -> dict[str, Any]:
    fields = {key: plain(value) for key, value in vars(row).items()}
    fields["init"] = json.loads(row.init.dumps()) if row.init else None
    fields["scores"] = [{"steps": at, "score": plain(x)} for at, x in row.scores.items()]
    fields["curves"] = [{"rate": rate, "losses": plain(x)} for rate, x in row.curves.items()]
    return fields


def _is_same_pair(one: Candidate, other: Candidate) -> bool:
    return (one.name, one.rate, one.rate_factor) == (other.name, other.rate, other.rate_factor)

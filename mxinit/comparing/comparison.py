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
    """One start at its best rate. Losers stop early, so each `loss` is after its own `steps`."""

    name: str
    init: Any = field(repr=False)  # for mxinit.initialize
    rate: float | None = None
    loss: float | None = None  # the mean training loss over the last 30% of the steps
    steps: int = 0
    diverges_from: float | None = None  # the lowest higher rate at which it was seen to diverge
    curves: dict[float, tuple[float, ...]] = field(default_factory=dict, repr=False)  # by rate
    error: str | None = None  # why it could not be trained
    unseen_loss: float | None = None  # on samples that it had not trained on; it ranks the rows
    rate_factor: float | None = None  # for a script, in the place of `rate`


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Table):
    """The `rows`, best first. If nothing `learns`, `diagnosis` has the best one's findings."""

    rows: tuple[Candidate, ...]
    learns: bool
    steps: int  # taken by all trials together
    notes: tuple[str, ...] = ()
    diagnosis: Diagnosis | None = None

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
        rows = [
            {
                **{key: plain(value) for key, value in vars(row).items()},
                "init": row.init and json.loads(row.init.dumps()),
                "curves": [
                    {"rate": r, "losses": plain(losses)} for r, losses in row.curves.items()
                ],
            }
            for row in self.rows
        ]
        diagnosis = self.diagnosis.to_dict() if self.diagnosis else None
        summary = {"learns": self.learns, "steps": self.steps, "notes": list(self.notes)}
        return {"best": self.best.name, "rows": rows, **summary, "diagnosis": diagnosis}

    def _columns(self) -> Sequence[str]:
        if self.best.rate_factor:
            return ("start", "rate factor", "training loss", "after steps", "diverges from")
        return (
            "start",
            "best rate",
            "unseen loss",
            "training loss",
            "after steps",
            "diverges from",
        )

    def _cells(self) -> Sequence[Sequence[Any]]:
        cells = []
        for row in self.rows:
            result = [row.rate or row.rate_factor, row.unseen_loss, row.loss, row.steps]
            failure = [None, "failed" if row.error else "diverged", None, None]
            if self.best.rate_factor:  # a script has no held-out samples
                del result[1], failure[2]
            cells.append([row.name, *(result if row.steps else failure), row.diverges_from])
        return cells

    def _notes(self) -> Sequence[str]:
        failures = [f"{row.name} failed: {row.error}" for row in self.rows if row.error]
        if self.learns:
            rate = f", at a rate of {self.best.rate:g}" if self.best.rate else ""
            if self.best.rate_factor:
                rate = f", at {self.best.rate_factor:g} times the script's rate"
            return [f"Best: {self.best.name}{rate}.", *self.notes, *failures]
        findings = self.diagnosis.findings if self.diagnosis else ()
        return [
            "Nothing learns: no start, at any rate that was tried, does better than a constant.",
            *(f"{finding.kind}: {finding.message}" for finding in findings),
            *self.notes,
            *failures,
        ]

"""What was done to each parameter."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..tables import Table, find, plain


@dataclass(frozen=True, repr=False)
class Report(Table):
    """The `rows` of `initialize` or `calibrate`. `report[path]` finds one."""

    rows: tuple[Any, ...]
    notes: tuple[str, ...] = ()

    def __getitem__(self, path: str | int) -> Any:
        return find(self.rows, "path", path)

    def __len__(self) -> int:
        return len(self.rows)

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON. `pandas.DataFrame(report.to_dict()["rows"])` is the table."""
        return plain(self)

    def _columns(self) -> Sequence[str]:
        return [field.name for field in dataclasses.fields(self.rows[0]) if field.repr]

    def _cells(self) -> Sequence[Sequence[Any]]:
        columns = self._columns() if self.rows else ()
        return [[getattr(row, column) for column in columns] for row in self.rows]

    def _notes(self) -> Sequence[str]:
        return self.notes

"""Results as text tables, HTML tables and plain data."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np

from .errors import MxinitError, nearest


class Table:
    """A result that prints as a table, and shows as one in a notebook."""

    def _columns(self) -> Sequence[str]:
        raise NotImplementedError

    def _cells(self) -> Sequence[Sequence[Any]]:
        raise NotImplementedError

    def _headline(self) -> str:
        """The line above the table."""
        return ""

    def _notes(self) -> Sequence[str]:
        """The lines below the table."""
        return ()

    def _render(self, style: str) -> str:
        from tabulate import tabulate  # slow to import

        rows = [[_cell(value) for value in row] for row in self._cells()]
        if not rows:
            return ""
        widths = [72 if column == "message" else None for column in self._columns()]
        wrapped = widths if style == "simple" and any(widths) else None
        return tabulate(rows, self._columns(), style, disable_numparse=True, maxcolwidths=wrapped)

    def __repr__(self) -> str:
        parts = [self._headline(), self._render("simple"), *self._notes()]
        return "\n".join(part for part in parts if part)

    def _repr_html_(self) -> str:
        above = f"<p>{escape(self._headline())}</p>" if self._headline() else ""
        below = "".join(f"<p>{escape(note)}</p>" for note in self._notes())
        return above + self._render("html") + below


def find(rows: Sequence[Any], field: str, wanted: str | int) -> Any:
    """The row at a position, or the first whose `field` is `wanted`."""
    if not isinstance(wanted, str):
        return rows[wanted]
    by_field = {getattr(row, field): row for row in reversed(rows)}
    if wanted not in by_field:
        raise MxinitError(f"no row has the {field} {wanted!r}.{nearest(wanted, by_field)}")
    return by_field[wanted]


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.3g}"
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)


def plain(value: Any) -> Any:
    """`value` as dicts, lists and scalars that are strict JSON: NaN and infinity become None."""
    if dataclasses.is_dataclass(value):
        return {f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, np.ndarray):
        return plain(value.tolist())
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

"""What an experiment hands back."""

from __future__ import annotations

from typing import Any, NamedTuple


class ExperimentResult(NamedTuple):
    """Numbers for results.json, a figure, and a few lines to print."""

    results: dict[str, Any]
    figure: Any
    summary: list[str]

"""Progress bars, which are silent unless standard error is a terminal."""

from __future__ import annotations

from typing import Any


def progress(steps: int, title: str) -> Any:
    """A tqdm bar, to use as a context manager."""
    from tqdm.auto import tqdm  # slow to import

    return tqdm(total=steps, desc=title, unit="step", leave=False, disable=None)

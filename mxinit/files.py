"""Output files that are written whole or not at all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch file with the same suffix, which becomes `path` if the block finishes."""
    if path.exists() and not path.is_file():  # a pipe or a device has to stay one
        yield path
        return
    path = path.resolve()
    scratch = path.with_name(f".{path.stem}.{os.getpid()}{path.suffix}")
    try:
        yield scratch
        if path.exists():
            shutil.copymode(path, scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` and a final newline to `path`, as UTF-8."""
    with replacing(path) as scratch:
        scratch.write_text(text + "\n", encoding="utf-8")

"""System calls that Python does not wrap, and what both mechanisms ask about paths."""

from __future__ import annotations

import ctypes
import os
from typing import Any

_libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: Any) -> int:
    """Call a function of the C library. Raises OSError if it fails."""
    words = [ctypes.c_long(x) if isinstance(x, int) else x for x in arguments]
    result = getattr(_libc, name)(*words)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result


def is_within(path: str, folder: str) -> bool:
    """Whether the absolute `path` is `folder`, or lies below it."""
    return os.path.commonpath([path, folder]) == folder


def entries_of(folder: str) -> list[os.DirEntry[str]]:
    """What a folder holds, or nothing if this user may not list it."""
    return list(os.scandir(folder)) if os.access(folder, os.R_OK | os.X_OK) else []

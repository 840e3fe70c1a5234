"""The library's error, and the argument checks that raise it."""

from __future__ import annotations

import difflib
import numbers
import reprlib
import sys
from collections.abc import Collection, Iterable
from typing import Any, cast


class MxinitError(ValueError):
    """Bad input: an argument, a config, or a model that does not fit the request."""


class located:
    """Put `place` in front of the message of an MxinitError raised inside."""

    def __init__(self, place: str) -> None:
        self._place = place

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, MxinitError):
            raise MxinitError(f"{self._place}: {error}") from error.__cause__


def cause(error: BaseException) -> str:
    """Another library's error in one line, without MXNet's native stack trace."""
    lines = [line.strip() for line in str(error).split("Stack trace:")[0].splitlines()]
    kept = [line for line in lines if line and not line.startswith(("Traceback", "File "))]
    return " ".join(kept).replace("MXNetError: ", "")[:400] or type(error).__name__


def nearest(word: str, known: Iterable[str]) -> str:
    """A 'Did you mean' sentence with the closest known spelling, or nothing."""
    close = difflib.get_close_matches(word[:200].lower(), list(known), n=1, cutoff=0.5)
    return f" Did you mean {close[0]!r}?" if close else ""


def choice(what: str, value: Any, known: Collection[str]) -> str:
    """`value` in lower case, if it is one of `known`."""
    if isinstance(value, str) and value.lower() in known:
        return value.lower()
    hint = nearest(value, known) if isinstance(value, str) else ""
    raise MxinitError(
        f"unknown {what} {reprlib.repr(value)}.{hint} Valid: {', '.join(known) or 'none'}."
    )


def number(what: str, value: Any, least: float | None = None) -> float:
    """`value` as a finite float, no smaller than `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise MxinitError(f"{what} must be a number, not {reprlib.repr(value)}")
    if not -sys.float_info.max <= cast(float, value) <= sys.float_info.max:
        raise MxinitError(f"{what} must be finite, not {reprlib.repr(value)}")
    if least is not None and value < least:
        raise MxinitError(f"{what} must be at least {least:g}, not {value}")
    return float(value)


def integer(what: str, value: Any, least: int | None = None) -> int:
    """`value` as an int, no smaller than `least`."""
    is_whole = isinstance(value, float) and value.is_integer()  # as some JSON writers have them
    if isinstance(value, bool) or not (is_whole or isinstance(value, numbers.Integral)):
        raise MxinitError(f"{what} must be an integer, not {reprlib.repr(value)}")
    if least is not None and value < least:
        raise MxinitError(f"{what} must be at least {least}, not {value}")
    return int(value)


def flag(what: str, value: Any) -> bool:
    """`value` as a bool. A string such as "false" is refused, since it would count as true."""
    if not hasattr(value, "__len__") and value in (True, False):
        return bool(value)
    raise MxinitError(f"{what} must be true or false, not {reprlib.repr(value)}")

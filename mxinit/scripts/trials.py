"""Run the script as an isolated trial, one process at a time, and read what it reports."""

from __future__ import annotations

import json
import math
import re
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mxnet as mx

from ..errors import MxinitError
from ..initializers.config import loads
from .process import IsolatedProcess, Isolation

_PATIENCE = 8  # times the longest wait so far
_MIN_PATIENCE = 15  # seconds
_FIRST_PATIENCE = 1800
_START_TRIAL = (
    f"import runpy, sys; sys.path[0] = {str(Path(__file__).parents[2])!r}; "
    "runpy.run_module('mxinit.scripts.trial_child', run_name='__main__')"
)


@dataclass
class TrialResult:
    """What a trial has shown. An unknown loss stands as 0."""

    losses: list[float] = field(default_factory=list)
    printed: list[tuple[int, float]] = field(default_factory=list)
    logged: list[tuple[int, float]] = field(default_factory=list)
    new_steps: int = 0  # before the samples began to recur
    is_loss_unknown: bool = False
    has_ended: bool = False  # by itself
    learning_rate: float | None = None
    gain: float | None = None
    failure: str = ""  # of mxinit's

    @property
    def figures(self) -> list[tuple[int, float]]:
        """Each report of a validation figure: after how many steps it came, and its value."""
        return self.printed or self.logged

    @property
    def is_finite(self) -> bool:
        """Whether the latest loss is."""
        return not self.losses or math.isfinite(self.losses[-1])

    def add(self, message: dict[str, Any], pattern: re.Pattern[str] | None) -> None:
        """Take in a message of the trial."""
        if "loss" in message:
            self._add_step(message)
        elif "ending" in message:
            vars(self).update(message["ending"])
        elif pattern and self.losses:
            figures = self.printed if "output" in message else self.logged
            line = message.get("output") or message.get("log", "")
            figures += [(len(self.losses), number) for number in _numbers(pattern, line)]

    def _add_step(self, report: dict[str, Any]) -> None:
        if report["is_new"] and self.new_steps == len(self.losses):
            self.new_steps += 1
        self.is_loss_unknown |= report["loss"] is None
        self.losses.append(report["loss"] or 0.0)
        if report["learning_rate"]:
            self.learning_rate = max(self.learning_rate or 0, report["learning_rate"])


class Script:
    """A script with its arguments. `denied` has the paths to which its trials could not write."""

    def __init__(self, words: Sequence[str], isolation: Isolation) -> None:
        self.words = list(words)
        self.denied: dict[str, None] = {}
        self._isolation = isolation
        self._longest_wait: float | None = None  # for a report, in the trials so far

    def trial(
        self,
        init: Any,
        rate_factor: float,
        most_steps: int,
        pattern: re.Pattern[str] | None = None,
        most_figures: int | None = None,
        tick: Callable[[], object] = lambda: None,
        measures_gain: bool = False,
    ) -> TrialResult:
        """Train for `most_steps`, or until `pattern` has matched `most_figures` times.

        It is looked for in the output, and if it is not there, in what is logged to files.
        """
        job = {"init": init and init.dumps(), "rate_factor": rate_factor, "suggests": False}
        job.update(most_steps=most_steps, measures_gain=measures_gain)
        result = TrialResult()
        with closing(self._messages(job, self._patience())) as messages:
            for message in messages:
                result.add(message, pattern)
                if "loss" in message:
                    tick()
                if most_figures and len(result.figures) >= most_figures:
                    break
                if not result.is_finite and not measures_gain:
                    break
        return result

    def _patience(self) -> float:
        if self._longest_wait is None:
            return _FIRST_PATIENCE
        return max(_PATIENCE * self._longest_wait, _MIN_PATIENCE)

    def suggestion(self, skipped_steps: int = 0) -> mx.init.Initializer:
        """`suggest`, fitted to the script's batches after `skipped_steps`."""
        job = {"suggests": True, "skipped_steps": skipped_steps}
        with closing(self._messages(job, _FIRST_PATIENCE)) as messages:
            return next(loads(message["config"]) for message in messages if "config" in message)

    def notes(self) -> list[str]:
        """What the user should know about the trials."""
        if not self.denied:
            return []
        more = f" and {len(self.denied) - 3} more" if len(self.denied) > 3 else ""
        return [f"Trials were denied writing to {', '.join(list(self.denied)[:3])}{more}."]

    def _messages(
        self, job: dict[str, Any], patience: float
    ) -> Generator[dict[str, Any], None, None]:
        last_lines: deque[str] = deque(maxlen=200)
        ending: dict[str, Any] = {}
        with tempfile.TemporaryFile("w+", encoding="utf-8") as file:
            json.dump({**job, "words": self.words}, file)
            file.seek(0)
            command = [sys.executable, "-c", _START_TRIAL, str(file.fileno()), "{reports}"]
            with IsolatedProcess(
                self._isolation, command, self.words[0], [file.fileno()]
            ) as process:
                try:
                    for message in self._timed(process.messages(patience)):
                        if "denied" in message:
                            self.denied[message["denied"]] = None
                        elif "exit_code" in message or "refused" in message:
                            ending = ending or message
                        else:
                            if "output" in message:
                                last_lines.append(message["output"])
                            yield message
                except TimeoutError:
                    raise MxinitError(
                        f"it hangs: it took no step in {patience:.0f} seconds"
                    ) from None
        if "refused" in ending:
            raise MxinitError(ending["refused"])
        if ending.get("exit_code", 1):
            raise MxinitError(" ".join([_crash(last_lines, ending), *self.notes()]))

    def _timed(self, messages: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        last = time.monotonic()
        for message in messages:
            if "output" not in message:
                self._longest_wait = max(self._longest_wait or 0, time.monotonic() - last)
                last = time.monotonic()
            yield message


def _numbers(pattern: Any, line: str) -> Iterator[float]:
    for text in pattern.findall(line):
        with suppress(ValueError):
            yield float(text.rstrip(".,"))  # a sentence may end after it


def _crash(lines: Sequence[str], ending: dict[str, Any]) -> str:
    """In the words of the exception, which MXNet follows with a native stack trace."""
    errors = [line for line in lines if re.match(r"[\w.]*(Error|Exception)\b", line)]
    said = errors[-1] if errors else f"exit code {ending.get('exit_code')}"
    if not errors and lines:
        said += f", after {lines[-1].strip()!r}"
    hint = ""
    if re.search("unreachable|name resolution|Connection refused|not known", said):
        hint = " A trial has no network; if it needs that, pass --allow-network."
    return f"it crashed: {said[:300].rstrip('.')}.{hint}"

"""Let SIGTERM and SIGHUP unwind the command, as Ctrl-C does, so that it waits for its trial."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NoReturn


class Ended(BaseException):
    """A signal has asked the command to end."""

    def __init__(self, number: int) -> None:
        self.exit_code = 128 + number


def _end(number: int, _: object) -> NoReturn:
    raise Ended(number)


@contextmanager
def ended_by_signals() -> Iterator[None]:
    """Raise `Ended` on SIGTERM or SIGHUP. A signal that is ignored, as under `nohup`, stays so."""
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) == signal.SIG_DFL:
                    previous = signal.signal(number, _end)
                    undo.callback(signal.signal, number, previous)
        yield

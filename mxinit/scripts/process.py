"""An isolated process, as its parent sees it: what it reports, and what it prints."""

from __future__ import annotations

import json
import os
import select
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import isolation
from ..errors import MxinitError
from ..isolation.supervisor import LANDLOCK, NONE, OVERLAY

_START_SUPERVISOR = (
    f"import sys; sys.path.append({str(Path(isolation.__file__).parents[1])!r}); "
    "from isolation.supervisor import main; main()"
)


@dataclass(frozen=True)
class Isolation:
    """How trials are kept from the user's files, and whether they may use the network."""

    mechanism: str
    allow_network: bool = False

    @classmethod
    def choose(cls, allow_network: bool = False, no_isolation: bool = False) -> Isolation:
        """The best mechanism that the kernel allows. Raises if there is none."""
        if not sys.platform.startswith("linux"):
            raise MxinitError("running a script as a trial needs Linux")
        if no_isolation:
            return cls(NONE, allow_network=True)
        reasons = []
        for mechanism in (OVERLAY, LANDLOCK):
            choice = cls(mechanism, allow_network)
            with IsolatedProcess(choice, [sys.executable, "-I", "-S", "-c", ""], "/") as probe:
                first = next(probe.messages(patience=600), {})
            if first.get("exit_code") == 0:
                return choice
            reasons.append(f"{mechanism}: {first.get('refused', 'it failed')}")
        raise MxinitError(
            f"this system cannot keep a trial from changing your files ({'; '.join(reasons)}). "
            "To run trials all the same, each with all the script's effects, pass --no-isolation"
        )


class IsolatedProcess:
    """Leaving its `with` block ends the command and all that it has started.

    The command gets `script` as its last word, and may write lines of JSON to the descriptor that
    stands in the place of "{reports}" among its words. It inherits the descriptors in `files`.
    """

    def __init__(
        self, how: Isolation, command: list[str], script: str, files: Sequence[int] = ()
    ) -> None:
        self._reports, reports = os.pipe()
        self._output, output = os.pipe()
        job = {
            "mechanism": how.mechanism,
            "allow_network": how.allow_network,
            "command": [str(reports) if word == "{reports}" else word for word in command],
            "script": os.path.abspath(script),
            "reports": reports,
        }
        self._supervisor = subprocess.Popen(
            [sys.executable, "-I", "-S", "-B", "-c", _START_SUPERVISOR, json.dumps(job)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=(reports, *files),
            start_new_session=True,
            env={**os.environ, "PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"},
        )
        os.close(reports)
        os.close(output)

    def __enter__(self) -> IsolatedProcess:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._reports)
        os.close(self._output)
        self._supervisor.communicate()  # which closes its standard input

    def messages(self, patience: float) -> Iterator[dict[str, Any]]:
        """Each report, and each printed line as `output`, until the process has ended.

        Raises TimeoutError after `patience` seconds without a report.
        """
        unread = {self._output: b"", self._reports: b""}
        deadline = time.monotonic() + patience
        while unread:
            ready = select.select(list(unread), [], [], max(deadline - time.monotonic(), 0))[0]
            if self._reports not in ready and time.monotonic() >= deadline:
                raise TimeoutError
            for pipe in ready:
                more = os.read(pipe, 1 << 20)
                *lines, unread[pipe] = (unread[pipe] + (more or b"\n")).split(b"\n")
                if not more:
                    del unread[pipe]
                for line in filter(None, lines):
                    if pipe == self._output:
                        yield {"output": line.decode(errors="replace")}
                    else:
                        yield json.loads(line)
                        deadline = time.monotonic() + patience

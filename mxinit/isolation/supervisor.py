"""The process that isolates a command, and removes all that is left of it.

It ends the command once its own standard input closes. That happens however its parent ends, so
nothing is left behind even after SIGKILL. It tells its parent what happens in lines of JSON.
"""

from __future__ import annotations

import json
import os
import select
import shutil
import signal
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import landlock, overlay, seccomp
from .libc import call, is_within

OVERLAY = "overlay"
LANDLOCK = "landlock"
NONE = "none"
_ADOPT_ORPHANS = 36
_SIGNAL_ON_PARENTS_DEATH = 1
_SHARED_MEMORY = "/dev/shm"


class Supervisor:
    """`command` gets the absolute path of `script`, as it sees that, as its last word."""

    def __init__(
        self, mechanism: str, allow_network: bool, command: list[str], script: str, reports: int
    ) -> None:
        self._mechanism = mechanism
        self._allow_network = allow_network
        self._command = command
        self._script = script
        self._reports = reports
        self._scratch = os.path.realpath(tempfile.mkdtemp(prefix="mxinit-"))
        self._copy = landlock.FolderCopy(os.getcwd(), os.path.join(self._scratch, "files"))
        self._shared_files: set[str] = set()  # that the command has made in shared memory

    def run(self) -> None:
        """Run the command to its end, or until the parent has had enough."""
        try:
            call("prctl", _ADOPT_ORPHANS, 1, 0, 0, 0)
            if self._mechanism == LANDLOCK:
                self._copy.make()
            ours, theirs = socket.socketpair()
            child = os.fork()
            if not child:
                self._become_the_command(theirs)
            theirs.close()
            self._wait_for(child, socket.recv_fds(ours, 1, 1)[1])
        except OSError as error:
            self._report(refused=str(error))
        finally:
            _kill_descendants()
            _remove(self._scratch)
            for path in self._shared_files:
                _remove(path)

    def _become_the_command(self, to_supervisor: socket.socket) -> None:
        try:
            os.setsid()
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            script = self._script
            if self._mechanism == OVERLAY:
                overlay.enter(self._scratch, self._allow_network)
            elif self._mechanism == LANDLOCK:
                os.environ["TMPDIR"] = tempfile.mkdtemp(dir=self._scratch)
                os.environ["PWD"] = self._copy.place_of(os.getcwd())
                script = self._copy.place_of(script)
                os.chdir(os.environ["PWD"])
                landlock.restrict_writes(self._scratch)
                socket.send_fds(
                    to_supervisor, [b"."], [seccomp.install_filter(self._allow_network)]
                )
            call("prctl", _SIGNAL_ON_PARENTS_DEATH, signal.SIGKILL, 0, 0, 0)
            os.execv(self._command[0], [*self._command, script])
        except OSError as error:
            self._report(refused=str(error))
        finally:
            os._exit(1)

    def _wait_for(self, child: int, listeners: list[int]) -> None:
        while True:
            ready = select.select([sys.stdin, *listeners], [], [], 0.02)[0]
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                return self._report(exit_code=os.waitstatus_to_exitcode(status))
            if sys.stdin in ready:
                return None
            if ready:
                seccomp.answer(listeners[0], self._may_change)

    def _may_change(self, path: str, follows_links: bool) -> bool:
        is_device = path.startswith(("/dev/", "/proc/")) and not is_within(path, _SHARED_MEMORY)
        if is_device or not os.path.isabs(path):  # a pipe has no path
            return True
        if follows_links:
            self._copy.copy_on_write(path)
            path = os.path.realpath(path)
        else:
            folder, name = os.path.split(path.rstrip("/"))
            path = os.path.join(os.path.realpath(folder), name)
        if os.path.dirname(path) == _SHARED_MEMORY and not os.path.lexists(path):
            self._shared_files.add(path)
        if is_within(path, self._scratch) or path in self._shared_files or path == os.devnull:
            return True
        self._report(denied=path)
        return False

    def _report(self, **message: Any) -> None:
        with suppress(BrokenPipeError):
            os.write(self._reports, json.dumps(message).encode() + b"\n")


def _kill_descendants() -> None:
    """Orphans become our children, so this reaches one that has left its process group too."""
    while children := _children():
        for child in children:
            os.kill(child, signal.SIGKILL)
        for child in children:
            os.waitpid(child, 0)


def _children() -> list[int]:
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError):
            parent = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()[1]
            if int(parent) == os.getpid():
                found.append(int(pid))
    return found


def _remove(path: str) -> None:
    """Remove a file or a folder, whatever its permissions, and follow no link."""
    if os.path.islink(path) or not os.path.isdir(path):
        return Path(path).unlink(missing_ok=True)
    for parent, folders, _ in os.walk(path):
        for folder in (os.path.join(parent, name) for name in folders):
            if not os.path.islink(folder):
                os.chmod(folder, 0o700)
    return shutil.rmtree(path)


def main() -> None:
    """Supervise the job that is the JSON of the first argument."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # the parent gets it too, and then tells us
    Supervisor(**json.loads(sys.argv[1])).run()

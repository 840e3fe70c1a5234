"""What Landlock leaves open: modes, owners and times, the network, and naming what was denied.

A seccomp filter refuses sockets, and has the kernel ask the supervisor before each call that
changes a file.
"""

from __future__ import annotations

import ctypes
import errno
import os
import platform
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from .libc import call


class Target(NamedTuple):
    """Which arguments of a system call name a file that it changes."""

    folder: int | None  # a descriptor, from which the path starts
    path: int | None
    follows_links: bool = True
    needs: bool | None = None  # whether the file has to exist, for the call to do anything


# By their numbers on x86-64.
_OPEN = 2
_OPEN_AT = 257
_SOCKET = 41
_SECCOMP = 317
_CHANGES = {
    # open, truncate, creat, chmod, chown, utime, setxattr, removexattr, utimes
    **dict.fromkeys((_OPEN, 76, 85, 90, 92, 132, 188, 197, 235), [Target(None, 0)]),
    # openat, fchownat, futimesat, fchmodat, utimensat, fchmodat2
    **dict.fromkeys((_OPEN_AT, 260, 261, 268, 280, 452), [Target(0, 1)]),
    # fchmod, fchown, fsetxattr, fremovexattr
    **dict.fromkeys((91, 93, 190, 199), [Target(0, None)]),
    # rmdir, unlink, lchown, lsetxattr, lremovexattr
    **dict.fromkeys((84, 87, 94, 189, 198), [Target(None, 0, False, needs=True)]),
    263: [Target(0, 1, False, needs=True)],  # unlinkat
    83: [Target(None, 0, False, needs=False)],  # mkdir
    258: [Target(0, 1, False, needs=False)],  # mkdirat
    88: [Target(None, 1, False, needs=False)],  # symlink
    266: [Target(1, 2, False, needs=False)],  # symlinkat
    # rename, link; renameat, linkat, renameat2
    **dict.fromkeys((82, 86), [Target(None, 0, False), Target(None, 1, False)]),
    **dict.fromkeys((264, 265, 316), [Target(0, 1, False), Target(2, 3, False)]),
}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_AT_FDCWD = -100

# The filter's instructions, where it finds a call's number and arguments, and its answers.
_LOAD = 0x20
_IF_EQUAL = 0x15
_IF_ANY_BIT = 0x45
_RETURN = 0x06
_NUMBER = 0
_ARGUMENTS = 16
_ALLOW = 0x7FFF0000
_ASK = 0x7FC00000
_FAIL = 0x00050000
_SET_FILTER = 1
_NEW_LISTENER = 8
_RECEIVE = 0xC0502100
_SEND = 0xC0182101
_CONTINUE = 1


def install_filter(allow_network: bool) -> int:
    """Filter this process and all that it will start. Returns the descriptor for `answer`."""
    if platform.machine() != "x86_64":
        raise OSError(f"its system calls are not known on {platform.machine()}")
    program = [(_LOAD, 0, 0, _NUMBER)]
    program += _by_argument(_OPEN, 1, (_IF_ANY_BIT, _WRITING), _ASK, _ALLOW)
    program += _by_argument(_OPEN_AT, 2, (_IF_ANY_BIT, _WRITING), _ASK, _ALLOW)
    if not allow_network:
        is_local = _IF_EQUAL, socket.AF_UNIX
        program += _by_argument(_SOCKET, 0, is_local, _ALLOW, _FAIL | errno.ENETUNREACH)
    for number in _CHANGES:
        program += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _ASK)]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    return call("syscall", _SECCOMP, _SET_FILTER, _NEW_LISTENER, header)


def _by_argument(
    number: int, argument: int, test: tuple[int, int], if_true: int, if_false: int
) -> list[tuple[int, int, int, int]]:
    return [
        (_IF_EQUAL, 0, 4, number),
        (_LOAD, 0, 0, _ARGUMENTS + 8 * argument),
        (test[0], 0, 1, test[1]),
        (_RETURN, 0, 0, if_true),
        (_RETURN, 0, 0, if_false),
    ]


def answer(listener: int, may_change: Callable[[str, bool], bool]) -> None:
    """Let one waiting call go on, if `may_change(path, follows_links)` holds for its files."""
    request = ctypes.create_string_buffer(80)
    try:
        call("ioctl", listener, _RECEIVE, request)
    except OSError:  # the caller has died, or was interrupted
        return
    identity, pid, _, number, _, _, *arguments = struct.unpack("QIIiIQ6Q", request.raw)
    is_allowed = True
    try:
        for target in _CHANGES[number]:
            path = _path_of(pid, arguments, target)
            if target.needs in (None, os.path.lexists(path)):
                is_allowed &= may_change(path, target.follows_links)
    except OSError:
        is_allowed = False
    outcome = (0, _CONTINUE) if is_allowed else (-errno.EACCES, 0)
    with suppress(OSError):
        call("ioctl", listener, _SEND, struct.pack("QqiI", identity, 0, *outcome))


def _path_of(pid: int, arguments: list[int], target: Target) -> str:
    path = ""
    if target.path is not None and arguments[target.path]:
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            memory.seek(arguments[target.path])
            path = os.fsdecode(memory.read(4096).partition(b"\0")[0])
    if os.path.isabs(path):
        return path
    folder = _AT_FDCWD if target.folder is None else ctypes.c_int(arguments[target.folder]).value
    origin = os.readlink(f"/proc/{pid}/cwd" if folder == _AT_FDCWD else f"/proc/{pid}/fd/{folder}")
    return os.path.join(origin, path) if path else origin

"""Show a process all files through overlays, which send what it changes to a scratch folder."""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import socket
import struct
import tempfile
from pathlib import Path

from .libc import call, entries_of, is_within

_NEW_MOUNTS = 0x20000
_NEW_USER = 0x10000000
_NEW_NETWORK = 0x40000000
_BIND = 0x1000
_RECURSIVE = 0x4000
_PRIVATE = 0x40000
_MOUNT_SETATTR = 442
_AT_FDCWD = -100
_AT_RECURSIVE = 0x8000
_READ_ONLY = 1
_SET_INTERFACE_FLAGS = 0x8914
_UP = 1
_LARGEST_COPY = 1 << 20  # bytes


def enter(scratch: str, allow_network: bool) -> None:
    """Isolate this process and all that it will start. Raises OSError if the kernel refuses."""
    folder = os.getcwd()
    is_privileged = _unshare(_NEW_MOUNTS | (0 if allow_network else _NEW_NETWORK))
    _mount("none", "/", flags=_RECURSIVE | _PRIVATE)
    if not allow_network:
        _start_loopback()
    view = _View(scratch, is_privileged, [folder, tempfile.gettempdir(), os.path.expanduser("~")])
    view.mirror("/")
    if os.statvfs(view.root + folder).f_flag & os.ST_RDONLY & ~os.statvfs(folder).f_flag:
        raise OSError(f"the file system of {folder} takes no overlay")
    os.chroot(view.root)
    os.chdir(folder)


def _unshare(namespaces: int) -> bool:
    """Enter new namespaces, and say whether that needed no user namespace."""
    try:
        call("unshare", namespaces)
        return True
    except PermissionError:
        user = os.geteuid()
        group = os.getegid()
    call("unshare", namespaces | _NEW_USER)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    return False


def _start_loopback() -> None:
    """The script's own processes may talk to each other. Nothing else is on this network."""
    with socket.socket() as probe:
        fcntl.ioctl(probe, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))


class _View:
    """The file tree as the trial sees it, built under `root`. It will write to `used_folders`."""

    def __init__(self, scratch: str, is_privileged: bool, used_folders: list[str]) -> None:
        self._scratch = scratch
        self._used_folders = [os.path.realpath(folder) for folder in used_folders]
        # Only with privileges can an overlay rename a folder that was there before.
        self._option = "redirect_dir=on" if is_privileged else "userxattr"
        self._mount_points = _mount_points()
        self.root = tempfile.mkdtemp(dir=scratch)

    def mirror(self, path: str) -> None:
        """Show `path` and all that is mounted below it."""
        target = self.root + path
        below = self._mounts_below(path)
        if path == "/proc":
            _mount(path, target, flags=_BIND | _RECURSIVE)
        elif path in ("/dev", "/sys") or not os.path.isdir(path):
            _bind_read_only(path, target)
            if path == "/dev" and os.path.isdir("/dev/shm"):
                self.mirror("/dev/shm")
        elif self._overlay(path):
            for mount_point in below:
                self.mirror(mount_point)
        elif below:  # a user namespace must not look under a mount, so it gets no overlay here
            self._mirror_entries(path)
        else:
            _bind_read_only(path, target)

    def _mounts_below(self, path: str) -> list[str]:
        """The nearest ones that this user can reach."""
        nearest: list[str] = []
        for point in self._mount_points:
            is_below = point != path and is_within(point, path) and os.path.exists(point)
            if is_below and not any(is_within(point, other) for other in nearest):
                nearest.append(point)
        return nearest

    def _overlay(self, path: str) -> bool:
        upper = tempfile.mkdtemp(dir=self._scratch)
        work = tempfile.mkdtemp(dir=self._scratch)
        shutil.copymode(path, upper)
        for folder in self._used_folders:
            # A user namespace cannot copy up another user's folder, even on the way to its own.
            if is_within(folder, path):
                os.makedirs(os.path.join(upper, os.path.relpath(folder, path)), exist_ok=True)
        layers = {"lowerdir": path, "upperdir": upper, "workdir": work}
        options = [f"{key}=" + re.sub(r"[\\,:]", r"\\\g<0>", x) for key, x in layers.items()]
        try:
            _mount("overlay", self.root + path, "overlay", ",".join([*options, self._option]))
        except OSError:
            return False
        return True

    def _mirror_entries(self, path: str) -> None:
        _mount(tempfile.mkdtemp(dir=self._scratch), self.root + path, flags=_BIND)
        for entry in entries_of(path):
            target = self.root + entry.path
            if entry.is_symlink():
                os.symlink(os.readlink(entry), target)
            elif entry.is_dir():
                os.mkdir(target)
                self.mirror(entry.path)
            elif entry.is_file() and os.access(entry, os.R_OK):
                if entry.stat().st_size <= _LARGEST_COPY:
                    shutil.copy2(entry, target)
                else:
                    Path(target).touch()
                    _bind_read_only(entry.path, target)


def _mount_points() -> list[str]:
    """Parents first."""
    lines = os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).splitlines()
    escaped = {line.split(" ")[4] for line in lines}
    return sorted(re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), x) for x in escaped)


def _mount(source: str, target: str, kind: str = "", options: str = "", flags: int = 0) -> None:
    names = map(os.fsencode, (source, target, kind))
    call("mount", *names, flags, os.fsencode(options))


def _bind_read_only(source: str, target: str) -> None:
    _mount(source, target, flags=_BIND | _RECURSIVE)
    settings = struct.pack("4Q", _READ_ONLY, 0, 0, 0)
    path = os.fsencode(target)
    call("syscall", _MOUNT_SETATTR, _AT_FDCWD, path, _AT_RECURSIVE, settings, len(settings))

"""Where there are no namespaces: work in a copy of the folder, and deny writes anywhere else."""

from __future__ import annotations

import os
import shutil
import struct
from collections import deque

from .libc import call, entries_of, is_within

_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_ASK_VERSION = 1
_PATH_BENEATH = 1
_NO_NEW_PRIVILEGES = 38
_WRITE_FILE = 1 << 1
_REMOVE_AND_MAKE = 0x1FF0
_MOVE = 1 << 13
_TRUNCATE = 1 << 14
_LARGEST_COPY = 1 << 20
_MAX_BYTES = 1 << 28
_MAX_ENTRIES = 5000


def restrict_writes(scratch: str) -> None:
    """Let this process and all that it will start write only to `scratch` and to devices."""
    version = call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    writing = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    everything = writing | _REMOVE_AND_MAKE | (_MOVE if version >= 2 else 0)
    ruleset = call("syscall", _CREATE_RULESET, struct.pack("Q", everything), 8, 0)
    allowed = {scratch: everything, "/dev/shm": everything, "/dev": writing, "/proc": writing}
    for folder in filter(os.path.isdir, allowed):
        rule = struct.pack("=Qi", allowed[folder], os.open(folder, os.O_PATH))
        call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    call("syscall", _RESTRICT_SELF, ruleset, 0)


class FolderCopy:
    """A copy of `folder` at the same path below `root`, in which large things are links."""

    def __init__(self, folder: str, root: str) -> None:
        self._folder = folder
        self._root = root
        self._links: set[str] = set()

    def place_of(self, path: str) -> str:
        """Where the trial finds an absolute path."""
        return self._root + path if is_within(path, self._folder) else path

    def make(self) -> None:
        """Copy the nearest files first, for as long as that is quick."""
        os.makedirs(self.place_of(self._folder))
        self._link_surroundings()
        folders = deque([self._folder])
        entries = 0
        size = 0
        while folders:
            for entry in os.scandir(folders.popleft()):
                copy = self.place_of(entry.path)
                is_readable = os.access(entry, os.R_OK) and not is_within(self._root, entry.path)
                if entry.is_symlink():
                    os.symlink(self.place_of(os.path.realpath(entry)), copy)
                elif is_readable and entry.is_dir() and entries < _MAX_ENTRIES:
                    entries += len(os.listdir(entry))
                    os.mkdir(copy)
                    folders.append(entry.path)
                elif is_readable and _is_small(entry) and size < _MAX_BYTES:
                    size += max(entry.stat().st_size, _MAX_BYTES // _MAX_ENTRIES)
                    shutil.copy2(entry, copy)
                else:
                    os.symlink(entry.path, copy)
                    self._links.add(copy)

    def _link_surroundings(self) -> None:
        """So that a path such as ../data leads where it did."""
        inner = self._folder
        while (outer := os.path.dirname(inner)) != inner:
            for entry in entries_of(outer):
                if entry.path != inner:
                    os.symlink(entry.path, self._root + entry.path)
            inner = outer

    def copy_on_write(self, path: str) -> None:
        """If `path` leads to one of our links to a file, put a copy in the link's place."""
        real = os.path.realpath(path)
        copy = self.place_of(real)
        if is_within(path, self._root) and copy in self._links and os.path.isfile(real):
            self._links.remove(copy)
            os.unlink(copy)
            shutil.copy2(real, copy)


def _is_small(entry: os.DirEntry[str]) -> bool:
    return entry.is_file() and entry.stat().st_size <= _LARGEST_COPY

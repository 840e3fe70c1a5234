"""Send all that a trial writes to a scratch folder, for the rest of its process.

It guards a user's files against a script that means well. It is no defence against any other.
"""

from __future__ import annotations

import builtins
import contextlib
import io
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Callable
from typing import Any

import mxnet as mx

from ..schemes.hooks import wrapped

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class Sandbox:
    """A file that the trial has written hides the real one. Removing a real one does nothing."""

    def __init__(self, scratch: str) -> None:
        self._scratch, self._lstat, self._open = os.path.realpath(scratch), os.lstat, open

    def install(self) -> None:
        """Take the place of the functions through which Python and MXNet reach files."""
        tempfile.tempdir = os.environ["TMPDIR"] = self._scratch
        reading, writing, symbol = self._at(0, False), self._at(0, True), self._at(1, True)
        places: list[tuple[Any, str, Callable[..., Any]]] = [
            *((owner, "open", self._opening) for owner in (builtins, io, os)),
            *((os, name, reading) for name in ("stat", "lstat", "access", "listdir", "scandir")),
            *((os, name, writing) for name in ("mkdir", "truncate", "chmod", "utime")),
            *((os, name, self._removing) for name in ("remove", "unlink", "rmdir")),
            *((os, name, self._renaming) for name in ("rename", "replace")),
            *((os, name, symbol) for name in ("symlink", "link")),
            (shutil, "rmtree", self._removing),
            (os, "system", lambda *_: 0),  # a shell would go round all this
            (sqlite3, "connect", writing),
            *((owner, "save", writing) for owner in (mx.nd, mx.nd.utils, mx.npx)),
            *((owner, "load", reading) for owner in (mx.nd, mx.nd.utils, mx.npx, mx.sym)),
            (mx.sym.Symbol, "save", symbol),
            (
                mx.recordio.MXRecordIO,
                "__init__",
                lambda stock, it, uri, flag: stock(it, self._path(uri, flag == "w"), flag),
            ),
        ]
        for owner, name, wrapper in places:
            setattr(owner, name, wrapped(getattr(owner, name), wrapper))

    def _exists(self, path: str) -> bool:
        with contextlib.suppress(OSError):
            return bool(self._lstat(path))
        return False

    def _path(self, path: Any, is_written: bool, is_kept: bool = False) -> Any:
        """Where `path` is for the trial. If its content `is_kept`, it is copied there first."""
        if not isinstance(path, (str, bytes, os.PathLike)) or path == ":memory:":
            return path
        real = os.path.abspath(os.fsdecode(path))
        if real.startswith((self._scratch + os.sep, "/dev/", "/proc/")) or real == self._scratch:
            return path
        twin = self._scratch + real
        if not is_written:  # a folder that is in both places is the real one
            is_file = self._exists(twin) and not self._exists(twin + "/.")
            return twin if is_file or (self._exists(twin) and not self._exists(real)) else path
        os.makedirs(os.path.dirname(twin), exist_ok=True)
        if is_kept and not self._exists(twin) and os.path.isfile(real):
            with self._open(real, "rb") as source, self._open(twin, "wb") as copy:
                shutil.copyfileobj(source, copy)
        return twin

    def _at(self, place: int, is_written: bool) -> Callable[..., Any]:
        def call(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            given = list(args)
            if len(given) > place and kwargs.get("dir_fd") is None:
                given[place] = self._path(given[place], is_written, is_kept=True)
            kwargs.update(
                {k: self._path(kwargs[k], is_written) for k in {"fname", "file"} & set(kwargs)}
            )
            return stock(*given, **kwargs)

        return call

    def _opening(self, stock: Callable[..., Any], file: Any, *args: Any, **kwargs: Any) -> Any:
        mode = args[0] if args else kwargs.get("mode", kwargs.get("flags", "r"))
        is_written = bool(set(mode) & set("wax+") if isinstance(mode, str) else mode & _WRITING)
        if kwargs.get("dir_fd") is None:
            file = self._path(file, is_written, is_kept="w" not in str(mode))
        return stock(file, *args, **kwargs)

    def _removing(self, stock: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
        path = path if kwargs.get("dir_fd") is not None else self._path(path, True)
        folder = f"/proc/self/fd/{kwargs['dir_fd']}" if kwargs.get("dir_fd") is not None else None
        if self._exists(path) if folder is None else os.readlink(folder).startswith(self._scratch):
            stock(path, *args, **kwargs)

    def _renaming(self, stock: Callable[..., Any], source: Any, target: Any) -> None:
        source = self._path(source, True, is_kept=True)
        if self._exists(source):
            stock(source, self._path(target, True))

"""Values from a checkpoint."""

from __future__ import annotations

import os
import re
import reprlib
from fnmatch import fnmatchcase
from typing import Any

import mxnet as mx

from ..errors import MxinitError, flag, located
from ..param import Param
from .base import Initializer
from .config import as_initializer


class Pretrained(Initializer):
    """The arrays of `file`, for every role: MXNet's parameters, or PyTorch's `.safetensors`.

    `rename` is `{regex: replacement}`, applied in order to the file's names. They are then matched
    by path, or else by name. `default` fills what the file lacks. `resize` is True or path globs,
    and lets an array of another shape keep its leading part: new units get `default`, and old units
    read new inputs with weight 0. So a larger net starts as the old function (Chen et al. 2016).

    >>> Pretrained("old.params", rename={"^body": "features"}).dumps()
    '["mxinit.pretrained", {"file": "old.params", "default": null, "rename": {"^body": "features"}, "resize": false}]'
    """  # noqa: E501

    random = False
    file: str
    default: mx.init.Initializer | None
    rename: dict[str, str] | None
    resize: bool | list[str]

    def __init__(self, file: Any, default: Any = None, rename: Any = None, resize: Any = False):
        if not isinstance(file, (str, os.PathLike)):
            raise MxinitError(f"file must be a path, not {reprlib.repr(file)}")
        with located("default"):
            default = None if default is None else as_initializer(default)
        super().__init__(
            file=os.fspath(file), default=default, rename=_patterns(rename), resize=_globs(resize)
        )

    def may_resize(self, param: Param) -> bool:
        """Whether `resize` covers a parameter."""
        if isinstance(self.resize, bool):
            return self.resize
        paths = param.paths or [param.name]
        return any(
            fnmatchcase(path.lower(), glob.lower()) for glob in self.resize for path in paths
        )


def _patterns(rename: Any) -> dict[str, str] | None:
    if rename is None:
        return None
    texts = (*rename, *rename.values()) if isinstance(rename, dict) else None
    if texts is None or not all(isinstance(text, str) for text in texts):
        raise MxinitError(f"rename must be {{regex: replacement}}, not {reprlib.repr(rename)}")
    for pattern, replacement in rename.items():
        try:
            re.sub(pattern, replacement, "")
        except (re.error, IndexError) as error:
            raise MxinitError(f"rename has {pattern!r}: {replacement!r}, with {error}") from None
    return dict(rename)


def _globs(resize: Any) -> bool | list[str]:
    globs = [resize] if isinstance(resize, str) else resize
    if isinstance(globs, (list, tuple)) and all(isinstance(glob, str) for glob in globs):
        return list(globs)
    return flag("resize, unless it is a list of path globs,", resize)

"""The files that a command writes: checked before the work, and written together after it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..errors import MxinitError
from ..files import replacing
from .reading import exported_params


def check_outputs(
    plot: Path | None, config: Path | None, model: str, inputs: Sequence[Path | None]
) -> None:
    """Raise if a file cannot be written, or would overwrite an input."""
    # The weights beside an export count as an input even when they are not loaded.
    taken = [Path(path) for path in (model, *inputs, *exported_params(model)) if path]
    for path in filter(None, (plot, config)):
        for other in taken:
            linked = path.exists() and other.exists() and path.samefile(other)
            if linked or path.resolve() == other.resolve():
                raise MxinitError(f"writing {path} would overwrite {other}: choose another name")
        if path.is_dir() or not path.resolve().parent.is_dir():
            raise MxinitError(f"cannot write {path}: it is a folder, or its folder does not exist")
        taken.append(path)
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg", ".jpeg"):
        raise MxinitError(f"{plot}: a plot's name must end in .png, .svg, .pdf or .jpg")


def write_outputs(
    plot: Path | None, draw: Callable[[Any], Any], config: Path | None, init: Any
) -> None:
    """Write the figure `draw(mxinit.plot)` and the config `init`: both whole, or neither."""
    with ExitStack() as files:
        if config:
            files.enter_context(replacing(config)).write_text(init.dumps() + "\n", encoding="utf-8")
        if plot:
            from .. import plot as figures  # loads matplotlib

            draw(figures).savefig(files.enter_context(replacing(plot)))

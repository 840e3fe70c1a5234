"""Run the user's script in this process, as Python would, with a factor on its rates."""

from __future__ import annotations

import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import mxnet as mx

from .passes import patched
from .watch import StopTraining, Watch

INTERRUPTED = 130


def run_script(words: Sequence[str], watching: Watch, rate_factor: float = 1) -> int:
    """Run the file `words[0]` with its arguments under `watching`. Returns its exit code."""

    def scaled(stock: Callable[..., list[float]], *args: Any) -> list[float]:
        return [rate * rate_factor for rate in stock(*args)]

    before = sys.argv, sys.path[0]
    sys.argv, sys.path[0] = list(words), str(Path(words[0]).resolve().parent)
    try:
        with ExitStack() as patches:
            # Schedules and `set_learning_rate` pass through here. LARS does not call up.
            for optimizer in (
                (mx.optimizer.Optimizer, mx.optimizer.LARS) if rate_factor != 1 else ()
            ):
                patches.enter_context(patched(optimizer, "_get_lrs", scaled))
            with watching:
                runpy.run_path(words[0], run_name="__main__")
    except StopTraining:
        pass
    except SystemExit as stop:
        if not isinstance(stop.code, int) and stop.code is not None:
            print(stop.code, file=sys.stderr)
        return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except (Exception, KeyboardInterrupt) as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != words[0]:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    finally:
        sys.argv, sys.path[0] = before
    return 0

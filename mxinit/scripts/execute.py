"""Run a script in this process, as `python script.py` would."""

from __future__ import annotations

import builtins
import importlib.machinery
import os
import sys
import types
from collections.abc import Sequence

INTERRUPTED = 130

_replaced_modules: list[types.ModuleType] = []  # held, as their code is still running


class StopTraining(BaseException):
    """Unwinds a script that has gone far enough. Its own `except Exception` lets this through."""


def execute(words: Sequence[str], path: str | None = None) -> int:
    """Run the file `words[0]`, which is at `path`, with its arguments. Returns its exit code.

    The script stays `__main__`, with its `sys.argv` and `sys.path`, for its exit handlers.
    """
    path = path or os.path.join(os.getcwd(), words[0])
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    main = types.ModuleType("__main__")
    vars(main).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    _replaced_modules.append(sys.modules["__main__"])
    sys.modules["__main__"] = main
    sys.argv = list(words)
    sys.path[0] = os.path.dirname(os.path.realpath(path))
    pid = os.getpid()
    code = 0
    try:
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
    except StopTraining:
        pass
    except SystemExit as stop:
        code = _exit_code(stop)
    except BaseException as error:
        frames = error.__traceback__ and error.__traceback__.tb_next  # less this function's
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        code = INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    if os.getpid() != pid:  # a fork of the script has nothing more to do
        sys.exit(code)
    return code


def _exit_code(stop: SystemExit) -> int:
    if stop.code is None or isinstance(stop.code, int):
        return stop.code or 0
    print(stop.code, file=sys.stderr)
    return 1

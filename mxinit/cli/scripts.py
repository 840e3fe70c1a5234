"""`mxinit run` and `mxinit compare SCRIPT.py`: the user's own training script, unedited."""

from __future__ import annotations

import json
import logging
import math
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ..errors import MxinitError, integer, located, number
from ..files import write_text
from ..initializers.config import load
from ..scripts.process import Isolation
from ..scripts.race import ScriptRace
from ..scripts.session import Session
from ..scripts.trials import Script
from ..watching.steps import Step
from ..watching.watch import Watch
from .outputs import check_outputs, write_outputs
from .signals import ended_by_signals

_CERTAIN = 3  # steps in a row whose loss is not finite


def run(args: Namespace) -> int:
    """Run the script, and then give the verdict on standard error. Returns the exit code."""
    words = _words(args)
    factor = number("--rate-factor", args.rate_factor, least=0)
    most_steps = math.inf if args.steps is None else integer("--steps", args.steps, least=1)
    if args.out and not args.init:
        raise MxinitError("--out saves the config of --init, and there is none")
    check_outputs(args.plot, args.json, args.script, [args.init])
    check_outputs(None, args.out, args.script, [args.init, args.json, args.plot])
    plot, report = (path and path.absolute() for path in (args.plot, args.json))  # it may chdir
    say = _printer()
    init = _initializer(args, say)

    def warn_of_nan(step: Step) -> None:
        if step.run.non_finite_steps == _CERTAIN:
            say(f"error: {step.run.run.noticed['non_finite'].message}")

    with ExitStack() as files:
        writer = args.tensorboard and files.enter_context(_writer(args.tensorboard.absolute()))
        watch = Watch(writer=writer)
        if plot or writer:  # a curve needs points, also in a short run
            watch.schedule.share_for_traces = 0.5
        session = Session(watch, init, factor)
        session.most_steps = most_steps
        session.after_step = warn_of_nan
        session.say = lambda line: say(f"--init: {line}")
        code = session.run(words)
        files.enter_context(_without_logging())
        result = watch.diagnose()
        say(f"{args.script}\n{result}")
        if report:
            write_text(report, json.dumps(result.to_dict()))
        if plot and watch.traces:
            write_outputs(plot, lambda figures: figures.training(watch), None, None)
        elif plot:
            say(f"{args.plot} was not written, as no layer was recorded")
    return code or int(not result.ok)


def _initializer(args: Namespace, say: Callable[[str], None]) -> Any:
    """What `--init` names. It is saved if `--out` asks for that."""
    if args.init != "suggest":
        init = args.init and load(args.init)
    else:
        script = _script(args)
        with ended_by_signals(), located("--init suggest ran the script as a trial"):
            init = script.suggestion()
        for note in script.notes():
            say(note)
        if not args.out:
            say("--init: to keep this config for the script itself, add --out init.json")
    if args.out:
        write_text(args.out, init.dumps())
        say(f"--init: wrote {args.out}. In the script, that is mxinit.load({str(args.out)!r})")
    return init


def _printer() -> Callable[[str], None]:
    """Prints to standard error as it is now: the script may send its own to a log."""
    stream = sys.stderr

    def say(text: str) -> None:
        with suppress(ValueError):  # the script has closed it
            sys.stdout.flush()
        print(f"mxinit: {text}", file=stream, flush=True)

    return say


@contextmanager
def _without_logging() -> Iterator[None]:
    """The handlers are the script's, and matplotlib would fill them."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        yield
    finally:
        logging.disable(before)


def _script(args: Namespace) -> Script:
    return Script(_words(args), Isolation.choose(args.allow_network, args.no_isolation))


def _writer(folder: Path) -> Any:
    try:
        from tensorboardX import SummaryWriter
    except ImportError:
        raise MxinitError("--tensorboard needs tensorboardX: pip install tensorboardX") from None
    return SummaryWriter(str(folder))


def compare_script(args: Namespace) -> int:
    """Print the comparison and write its files. Returns the exit code."""
    words, inits = _words(args), {str(path): load(path) for path in args.init}
    check_outputs(args.plot, args.out, args.script, args.init)
    with ended_by_signals():
        result = ScriptRace(_script(args), inits).run(integer("--steps", args.steps, least=40))
    config = args.out if result.learns else None
    write_outputs(args.plot, lambda plot: plot.comparison(result), config, result.best.init)
    line = [
        "mxinit",
        "run",
        "--init",
        str(args.out),
        "--rate-factor",
        f"{result.best.rate_factor or 1:g}",
        *words,
    ]
    if args.json:
        print(json.dumps({**result.to_dict(), "command": shlex.join(line) if config else None}))
    else:
        print(result, *[f"Train with it:\n  {shlex.join(line)}"] * result.learns, sep="\n")
    return int(not result.learns)


def _words(args: Namespace) -> list[str]:
    if not Path(args.script).is_file():
        raise MxinitError(f"{args.script}: no such script")
    return [args.script, *args.arguments]

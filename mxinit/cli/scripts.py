"""`mxinit run` and `mxinit compare SCRIPT.py`: the user's own training script, unedited."""

from __future__ import annotations

import json
import math
import shlex
import sys
from argparse import Namespace
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import MxinitError, integer, number
from ..files import write_text
from ..initializers.config import load
from ..watching.racing import ScriptRace, suggestion_for
from ..watching.script import run_script
from ..watching.starting import Starting
from ..watching.watch import StopTraining, Strand, Watch
from .outputs import check_outputs, write_outputs

_CERTAIN = 3  # steps in a row whose loss is not finite


def run(args: Namespace) -> int:
    """Run the script, and then give the verdict on standard error. Returns the exit code."""
    words, factor = _words(args), number("--rate-factor", args.rate_factor, least=0)
    steps = None if args.steps is None else integer("--steps", args.steps, least=1)
    check_outputs(args.plot, args.json, args.script, [args.init])
    plot, report = (path and path.absolute() for path in (args.plot, args.json))  # it may chdir
    init = args.init and (suggestion_for(words) if args.init == "suggest" else load(args.init))
    starting, refusals = Starting(init), []

    def or_stop(action: Any, *given: Any) -> None:
        try:
            action(*given)
        except MxinitError as error:  # going on would train another start than the one asked for
            refusals.append(error)
            raise StopTraining from None

    def on_step(strand: Strand, _: float | None) -> None:
        if strand.broken == _CERTAIN:
            print(f"mxinit: error: {strand.run.noticed['non_finite'].message}", file=sys.stderr)
        if strand.steps == _CERTAIN:  # by now all of its nets have run
            or_stop(starting.require_matches)

    with ExitStack() as files:
        writer = args.tensorboard and files.enter_context(_writer(args.tensorboard))
        watching = Watch(writer=writer, prepare=partial(or_stop, starting) if init else None)
        watching.on_step, watching.most_steps = on_step, steps or math.inf
        if plot or writer:  # a curve needs points, also in a short run
            watching.share_for_looks = 0.5
        code = run_script(words, watching, factor)
        if refusals:
            raise refusals[0]
        result = watching.diagnose()
    sys.stdout.flush()
    print(f"\nmxinit: {args.script}\n{result}", file=sys.stderr)
    if report:
        write_text(report, json.dumps(result.to_dict()))
    if plot and watching.traces:
        write_outputs(plot, lambda figures: figures.training(watching), None, None)
    return code or int(not result.ok)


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
    result = ScriptRace(words, inits).run(integer("--steps", args.steps, least=40))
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

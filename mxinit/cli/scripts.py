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
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..comparing.candidates import AS_IT_IS
from ..diagnosis.findings import Diagnosis
from ..errors import MxinitError, integer, located, number
from ..files import write_text
from ..initializers.config import load
from ..scripts.process import Isolation
from ..scripts.race import Figure, ScriptRace
from ..scripts.session import Session
from ..scripts.trials import Script
from ..watching.steps import Step
from ..watching.watch import Watch
from .outputs import check_outputs, write_outputs
from .signals import ended_by_signals

_NON_FINITE_STEPS = 3  # after so many non-finite losses in a row, the user is told at once


def run(args: Namespace) -> int:
    """Run the script, and then give the verdict on standard error. Returns the exit code."""
    words = _words(args)
    factor = number("--rate-factor", args.rate_factor, least=0)
    most_steps = math.inf if args.steps is None else integer("--steps", args.steps, least=1)
    if args.out and not args.init:
        raise MxinitError("--out saves the config of --init, and there is none")
    check_outputs(args.plot, args.json, args.script, [args.init])
    check_outputs(None, args.out, args.script, [args.init, args.json, args.plot])
    # The script may change the working directory.
    plot = _absolute(args.plot)
    report = _absolute(args.json)
    say = _printer()
    init = _initializer(args, say)

    def warn_of_nan(step: Step) -> None:
        if step.run.non_finite_steps == _NON_FINITE_STEPS:
            say(f"error: {step.run.run.noticed['non_finite'].message}")

    with ExitStack() as files:
        writer = None
        if args.tensorboard:
            writer = files.enter_context(_writer(args.tensorboard.absolute()))
        watch = Watch(writer=writer)
        if plot or writer:  # a curve needs points, also in a short run
            watch.schedule.share_for_traces = 0.5
        session = Session(watch, init, factor)
        session.most_steps = most_steps
        session.after_step = warn_of_nan
        session.say = lambda line: say(f"--init: {line}")
        code = session.run(words)
        files.enter_context(_without_logging())
        result, lines = _with_commands(watch.diagnose(), args)
        say("\n".join([args.script, str(result), *lines]))
        if report:
            write_text(report, json.dumps(result.to_dict()))
        if plot and watch.traces:
            write_outputs(plot, lambda figures: figures.training(watch), None, None)
        elif plot:
            say(f"{args.plot} was not written, as no layer was recorded")
    return code or int(not result.ok)


def _absolute(path: Path | None) -> Path | None:
    return path.absolute() if path else None


def _with_commands(result: Diagnosis, args: Namespace) -> tuple[Diagnosis, list[str]]:
    """Add to each finding the command that applies its remedy.

    The commands are also returned as lines of their own, because the table wraps them.
    """
    findings = []
    lines: dict[str, None] = {}
    for finding in result.findings:
        if finding.remedy:
            init = finding.remedy["init"] or args.init
            line = _command(args, init, args.rate_factor * finding.remedy["rate_factor"])
            finding = replace(finding, message=f"{finding.message} Run: {line}")
            lines[f"Run it with the remedy:\n  {line}"] = None
        findings.append(finding)
    return replace(result, findings=tuple(findings)), list(lines)


def _command(args: Namespace, init: Any, rate_factor: float) -> str:
    words = ["mxinit", "run"]
    if init:
        words += ["--init", str(init)]
    if rate_factor != 1:
        words += ["--rate-factor", f"{rate_factor:g}"]
    if init == "suggest":
        if args.allow_network:
            words.append("--allow-network")
        if args.no_isolation:
            words.append("--no-isolation")
    return shlex.join([*words, *_words(args)])


def _initializer(args: Namespace, say: Callable[[str], None]) -> Any:
    """What `--init` names. It is saved if `--out` asks for that."""
    if not args.init:
        return None
    if args.init != "suggest":
        init = load(args.init)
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
    """Turn logging off for a while, so that matplotlib does not write to the script's log."""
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
    inits = {str(path): load(path) for path in args.init}
    steps = integer("--steps", args.steps, least=40)
    figure = Figure.of(args.maximize, args.minimize)
    check_outputs(args.plot, args.out, args.script, args.init)
    with ended_by_signals():
        race = ScriptRace(_script(args), inits, figure)
        result = race.run(steps)
    best = result.best
    config = args.out if result.learns else None
    write_outputs(args.plot, lambda plot: plot.comparison(result), config, best.init)
    init = None if best.name == AS_IT_IS else args.out
    command = _command(args, init, best.rate_factor or 1)
    if args.json:
        print(json.dumps({**result.to_dict(), "command": command if result.learns else None}))
        return int(not result.learns)
    print(result)
    if result.learns and (init or best.rate_factor != 1):
        print(f"Train with it:\n  {command}\nTo keep it, edit the script:")
        print(*_edits(init, best.rate_factor or 1, race.learning_rate), sep="\n")
    return int(not result.learns)


def _edits(config: Path | None, rate_factor: float, learning_rate: float | None) -> Iterator[str]:
    if config:
        yield f"  import mxinit, and initialize with mxinit.load({str(config)!r})"
    if learning_rate:
        was = "as it is" if rate_factor == 1 else f"in place of {learning_rate:g}"
        yield f"  learning rate {learning_rate * rate_factor:.3g}, {was}"


def _words(args: Namespace) -> list[str]:
    if not Path(args.script).is_file():
        raise MxinitError(f"{args.script}: no such script")
    return [args.script, *args.arguments]

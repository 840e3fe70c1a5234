"""The `mxinit` command: arguments and exit codes."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from .. import __version__
from ..errors import MxinitError, cause
from .check import check
from .compare_saved import compare_saved
from .losses import LOSSES
from .scripts import compare_script, run
from .signals import Ended

# The exit codes.
OK = 0
FAILING = 1  # a finding is an error, or no candidate learns
BAD_INPUT = 2
INTERRUPTED = 130  # as a shell reports SIGINT
CLOSED_PIPE = 141  # as a shell reports SIGPIPE


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(BAD_INPUT, f"mxinit: {message} (see {self.prog} --help)\n")


def _parser(has_script: bool) -> argparse.ArgumentParser:
    parser = _Parser(prog="mxinit", description="Weight initialization for MXNet and Gluon.")
    parser.add_argument("--version", action="version", version=f"mxinit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    _add_run(commands)
    _add_compare(commands, has_script)
    _add_check(commands)
    reproduce = commands.add_parser("reproduce", help="run the experiments and draw their figures")
    reproduce.set_defaults(run=_reproduce)
    reproduce.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="activations, training, symmetry or variance (default: all)",
    )
    reproduce.add_argument(
        "--out", type=Path, default=Path("results"), metavar="DIR", help="(default: results)"
    )
    return parser


def _add_task(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="an exported -symbol.json, or a name such as resnet18_v1")
    add("--params", type=Path, metavar="FILE", help="saved weights (default: initialize afresh)")
    add("--label", type=Path, metavar="NPY", help="a label for each sample")
    add("--loss", metavar="NAME", help=", ".join(LOSSES))
    add("--keep", action="append", metavar="GLOB", help="paths to keep; '' keeps nothing")
    add("--json", action="store_true", help="print JSON in place of text")


def _add_check(commands: Any) -> None:
    parser = commands.add_parser(
        "check",
        help="say whether a model can train, and how to fix it",
        epilog="Exit code: 0 if the model is healthy, 1 on a failing finding, 2 on bad input.",
    )
    parser.set_defaults(run=check)
    _add_task(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--data", type=Path, action="append", default=[], metavar="NPY", help="a batch, per input")
    add("--shape", type=_shape, action="append", default=[], help="of a random batch: 32,3,64,64")
    add = parser.add_argument
    add("--init", type=Path, metavar="CONFIG", help="an initializer or a scheme to apply")
    add("--plot", type=Path, metavar="FILE", help="draw signal and gradient against depth")
    add("--suggest", type=Path, metavar="FILE", help="write a config that should train")


def _add_script(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--allow-network", action="store_true", help="let trials use the network")
    add("--no-isolation", action="store_true", help="let trials change your files")
    parser.add_argument("script", metavar="SCRIPT.py", help="your training script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGS", help="its arguments")


def _add_run(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run a training script as it is, and say why it does not learn",
        epilog="Exit code: the script's own if that is not 0, else 1 if a finding is an error.",
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("--init", metavar="CONFIG", help="a config to initialize with, or the word suggest")
    add("--out", type=Path, metavar="FILE", help="save that config")
    add("--rate-factor", type=float, default=1, metavar="F", help="scales every learning rate")
    add("--steps", type=int, metavar="N", help="stop after so many updates")
    add("--json", type=Path, metavar="FILE", help="write the verdict")
    add("--plot", type=Path, metavar="FILE", help="draw the loss and the layers")
    add("--tensorboard", type=Path, metavar="DIR", help="write the layers' statistics")
    _add_script(parser)


def _add_compare(commands: Any, has_script: bool) -> None:
    parser = commands.add_parser(
        "compare",
        help="train a SCRIPT.py or a saved model briefly, to find the initializer and "
        "learning rate",
        description="Train a script briefly, to find its best initializer and learning rate. For a "
        "saved model in place of a script, see: mxinit compare MODEL --help",
        epilog="Exit code: 0 if a candidate learns, 1 if none does, 2 on bad input.",
    )
    parser.set_defaults(run=compare_script if has_script else compare_saved)
    add = parser.add_argument
    shown = "(default: %(default)s)"
    add("--init", type=Path, action="append", default=[], metavar="CONFIG", help="a candidate")
    add(
        "--steps",
        type=int,
        default=3000 if has_script else 1500,
        metavar="N",
        help=f"over all trials {shown}",
    )
    add("--out", type=Path, default="best-init.json", metavar="FILE", help=f"the winner {shown}")
    add("--plot", type=Path, default="comparison.png", metavar="FILE", help=f"the curves {shown}")
    if has_script:
        _add_script_comparison(parser)
    else:
        _add_saved_comparison(parser)


def _add_script_comparison(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON in place of text")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--maximize", metavar="REGEX", help="its group is a validation figure in the output")
    add("--minimize", metavar="REGEX", help="the same, where less is better")
    _add_script(parser)


def _add_saved_comparison(parser: argparse.ArgumentParser) -> None:
    _add_task(parser)
    add = parser.add_argument
    add("--data", type=Path, action="append", required=True, metavar="NPY", help="once per input")
    add("--optimizer", default="sgd", metavar="NAME", help="any of MXNet's (default: sgd)")
    add("--momentum", type=float, metavar="X", help="(default: the optimizer's; 0 for sgd)")
    add("--rates", type=_rates, metavar="A,B", help="learning rates to try (default: search)")
    add("--batch-size", type=int, default=32, metavar="N", help="(default: 32)")
    add("--seed", type=int, default=0, metavar="N", help="(default: 0)")


def _shape(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, re.split(r"[,x ]+", text.strip("()[], "))))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape like 32,3,64,64") from None


def _rates(text: str) -> list[float]:
    try:
        return list(map(float, re.split(r"[, ]+", text.strip("()[], "))))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list like 0.1,0.01") from None


def _reproduce(args: argparse.Namespace) -> int:
    from ..experiments.reproduce import reproduce  # loads matplotlib

    reproduce(args.out, args.names)
    return OK


def _is_about_a_script(words: list[str]) -> bool:
    """Whether `compare` is to take a script's options, and not those of a saved model."""
    has_operand = any(not word.startswith("-") for word in words[1:])
    return not has_operand or any(word.endswith(".py") for word in words)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    words = sys.argv[1:] if argv is None else list(argv)
    args = _parser(_is_about_a_script(words)).parse_args(words)
    try:
        code = args.run(args)
        sys.stdout.flush()
        return code
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return CLOSED_PIPE
    except Exception as error:  # an uncaught one would exit with 1, which means a finding
        expected = isinstance(error, (MxinitError, OSError))
        message = str(error) if expected else f"{type(error).__name__}: {cause(error)}"
        print("mxinit:", *message.splitlines(), file=sys.stderr)
        return BAD_INPUT
    except Ended as ending:
        return ending.exit_code
    except KeyboardInterrupt:
        return INTERRUPTED

"""The `mxinit` command: arguments and exit codes."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from .. import __version__
from ..errors import MxinitError, cause
from .check import check
from .compare_saved import compare_starts
from .losses import LOSSES

OK, FAILING, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(BAD_INPUT, f"mxinit: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="mxinit", description="Weight initialization for MXNet and Gluon.")
    parser.add_argument("--version", action="version", version=f"mxinit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    _add_check(commands)
    _add_compare(commands)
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


def _add_compare(commands: Any) -> None:
    parser = commands.add_parser(
        "compare",
        help="train copies of a model, to find the start and the rate that learn best",
        epilog="Exit code: 0 if a start learns, 1 if none does, 2 on bad input.",
    )
    parser.set_defaults(run=compare_starts)
    _add_task(parser)
    add = parser.add_argument
    add("--data", type=Path, action="append", required=True, metavar="NPY", help="once per input")
    add("--init", type=Path, action="append", default=[], metavar="CONFIG", help="a candidate")
    add("--optimizer", default="sgd", metavar="NAME", help="any of MXNet's (default: sgd)")
    add(
        "--momentum", type=float, metavar="X", help="(default: the optimizer's, which is 0 for sgd)"
    )
    add("--rates", type=_rates, metavar="A,B", help="the rates to try (default: search)")
    add("--steps", type=int, default=1500, metavar="N", help="over all trials (default: 1500)")
    add("--batch-size", type=int, default=32, metavar="N", help="(default: 32)")
    add("--seed", type=int, default=0, metavar="N", help="(default: 0)")
    shown = "(default: %(default)s)"
    add("--out", type=Path, default="best-init.json", metavar="FILE", help=f"the winner {shown}")
    add("--plot", type=Path, default="comparison.png", metavar="FILE", help=f"the curves {shown}")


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


def _reproduce(args: argparse.Namespace) -> bool:
    from ..experiments.reproduce import reproduce  # loads matplotlib

    reproduce(args.out, args.names)
    return True


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    args = _parser().parse_args(argv)
    try:
        return OK if args.run(args) else FAILING
    except Exception as error:  # an uncaught one would exit with 1, which means a finding
        expected = isinstance(error, (MxinitError, OSError))
        message = str(error) if expected else f"{type(error).__name__}: {cause(error)}"
        print("mxinit:", *message.splitlines(), file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED

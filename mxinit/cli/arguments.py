"""The `mxinit` command: arguments and exit codes."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from .. import __version__
from ..errors import MxinitError, cause
from .check import check

OK, FAILING, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(BAD_INPUT, f"mxinit: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="mxinit", description="Weight initialization for MXNet and Gluon.")
    parser.add_argument("--version", action="version", version=f"mxinit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    checking = commands.add_parser(
        "check",
        help="say whether a model can train, and how to fix it",
        epilog="Exit code: 0 if the model is healthy, 1 on a failing finding, 2 on bad input.",
    )
    checking.set_defaults(run=_check)
    add = checking.add_argument
    add("model", metavar="MODEL", help="an exported -symbol.json, or a name such as resnet18_v1")
    add("--params", type=Path, metavar="FILE", help="saved weights (default: initialize afresh)")
    add("--init", type=Path, metavar="CONFIG", help="an initializer or a scheme to apply")
    add = checking.add_mutually_exclusive_group().add_argument
    add("--data", type=Path, action="append", default=[], metavar="NPY", help="a batch, per input")
    add("--shape", type=_shape, action="append", default=[], help="of a random batch: 32,3,64,64")
    add = checking.add_argument
    add("--plot", type=Path, metavar="FILE", help="draw signal and gradient against depth")
    add("--suggest", type=Path, metavar="FILE", help="write a config that should train")
    add("--keep", action="append", metavar="GLOB", help="the paths that --suggest has to keep")
    add("--json", action="store_true", help="print JSON in place of text")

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


def _shape(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, re.split(r"[,x ]+", text.strip("()[], "))))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape like 32,3,64,64") from None


def _check(args: argparse.Namespace) -> int:
    healthy = check(
        args.model,
        params=args.params,
        init=args.init,
        data=args.data,
        shapes=args.shape,
        plot=args.plot,
        suggestion=args.suggest,
        keep=args.keep,
        as_json=args.json,
    )
    return OK if healthy else FAILING


def _reproduce(args: argparse.Namespace) -> int:
    from ..experiments.reproduce import reproduce  # loads matplotlib

    reproduce(args.out, args.names)
    return OK


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    args = _parser().parse_args(argv)
    try:
        return args.run(args)
    except Exception as error:  # an uncaught one would exit with 1, which means a finding
        expected = isinstance(error, (MxinitError, OSError))
        message = str(error) if expected else f"{type(error).__name__}: {cause(error)}"
        print("mxinit:", *message.splitlines(), file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED

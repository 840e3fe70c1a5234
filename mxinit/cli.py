"""The `mxinit` command: arguments and exit codes."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from . import __version__
from .errors import MxinitError

OK, FAILING, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(BAD_INPUT, f"mxinit: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="mxinit", description="Weight initialization for MXNet and Gluon.")
    parser.add_argument("--version", action="version", version=f"mxinit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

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


def _reproduce(args: argparse.Namespace) -> int:
    from .experiments.reproduce import reproduce  # loads matplotlib

    reproduce(args.out, args.names)
    return OK


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    args = _parser().parse_args(argv)
    try:
        return args.run(args)
    except (MxinitError, OSError) as error:
        print("mxinit:", *str(error).splitlines(), file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED

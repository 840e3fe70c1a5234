"""The `mxinit` command."""

from .arguments import BAD_INPUT, FAILING, INTERRUPTED, OK, main

__all__ = ["BAD_INPUT", "FAILING", "INTERRUPTED", "OK", "main"]

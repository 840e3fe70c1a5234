"""A factor on every learning rate of a script."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import mxnet as mx

from ..errors import MxinitError
from ..watching.passes import patched


class RateFactor:
    """It knows whether it has reached an update."""

    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._reached: set[type] = set()  # the kinds of optimizer

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Schedules and `set_learning_rate` pass through one method, which LARS overrides."""
        with ExitStack() as patches:
            if self._factor != 1:
                for kind in (mx.optimizer.Optimizer, mx.optimizer.LARS):
                    patches.enter_context(patched(kind, "_get_lrs", self._scaled))
            yield

    def _scaled(self, stock: Callable[..., list[float]], optimizer: Any, *args: Any) -> list[float]:
        self._reached.add(type(optimizer))
        return [rate * self._factor for rate in stock(optimizer, *args)]

    def require_reached(self, optimizer: Any) -> None:
        """Raise unless the factor has had a part in the steps of `optimizer`, or of any if None."""
        if self._factor == 1 or type(optimizer) in self._reached:
            return
        if optimizer is None and self._reached:
            return
        why = "the script takes no step with an MXNet optimizer"
        if optimizer is not None:
            why = (
                f"the script's {type(optimizer).__name__} reads no learning rate in this process. "
                "It has none, or a parameter server makes the updates"
            )
        raise MxinitError(f"--rate-factor cannot take effect, as {why}")

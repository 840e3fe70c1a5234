"""The interface through which mxinit reads the user's model, and writes to it in one step."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

import mxnet as mx
from mxnet.ndarray import NDArray

from ..param import Param
from .origins import Note, Origin, origin_of


class Model(ABC):
    """A Gluon block or a Module. Only `write` and `finish_deferred` change it."""

    #: MXNet fills weights from U(-scale, scale) if it is given no initializer.
    default_scale: float
    source: Any  # the block or the Module

    @abstractmethod
    def declared(self) -> dict[str, Param]:
        """Every parameter by name, as far as it is known without a graph."""

    @abstractmethod
    def values(self) -> dict[str, NDArray]:
        """The model's own arrays, not copies, for the parameters that hold values."""

    @abstractmethod
    def held(self) -> dict[str, NDArray]:
        """The arrays that a forward pass would use."""

    @abstractmethod
    def device_arrays(self) -> dict[str, list[NDArray]]:
        """Each parameter on each device."""

    @abstractmethod
    def sparse_gradients(self) -> set[str]:
        """The parameters whose gradients are row-sparse, and so are updated lazily."""

    @abstractmethod
    def context(self) -> mx.Context:
        """Where the first copy of the weights lives."""

    @abstractmethod
    def write(
        self, values: dict[str, NDArray], ctx: Any = None, drawn: Collection[str] = ()
    ) -> None:
        """Set parameters and reset their optimizer state: all of them or none, even on Ctrl-C.

        The values of those that are not among the `drawn` count as given.
        """

    def is_deferred(self) -> bool:
        """Whether an initialization waits for the first forward pass."""
        return False

    def pending_initializer(self, name: str) -> Any:
        """The initializer that waits for the shape of a parameter, if there is one."""
        return None

    def finish_deferred(self, params: dict[str, Param]) -> None:  # noqa: B027
        """Complete that initialization, now that `params` has the shapes."""

    @abstractmethod
    def history(self, name: str) -> tuple[Note, int]:
        """The note of a parameter's draw, and how often its present optimizer has updated it."""

    def origins(self) -> dict[str, Origin]:
        """Where the values of each parameter came from, if it has any."""
        return {name: origin_of(x, *self.history(name)) for name, x in self.values().items()}

    def snapshot(self) -> Model:
        """Return a copy for reading, whose values and origins stay as they are now."""
        mx.nd.waitall()  # a running MKLDNN deconvolution has its weight transposed in place
        with mx.autograd.pause():
            held = {name: array.copyto(mx.cpu()) for name, array in self.held().items()}
        origins = self.origins()
        mx.nd.waitall()
        values = {name: held[name] for name in origins}
        frozen = copy.copy(self)
        vars(frozen).update(held=held.copy, values=values.copy, origins=origins.copy)
        return frozen


def forget_state(updater: Any, index: Any) -> None:
    """Drop a parameter's momentum, moments and master copy, and the step count that scales them."""
    updater.states.pop(index, None)
    for counts in updater.optimizer._all_index_update_counts.values():
        counts.pop(index, None)

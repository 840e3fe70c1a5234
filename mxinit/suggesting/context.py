"""A replica, with what `suggest` and `compare` need to know in order to reinitialize it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import mxnet as mx
from mxnet.ndarray import NDArray

from ..arrays import standard_deviation
from ..graph.nodes import Node
from ..initializers.base import Initializer
from ..initializers.config import as_initializer
from ..model import GluonModel
from ..model.origins import is_draw
from ..replica import Replica, described
from ..replica.batch import Batch
from ..schemes.initialize import draw
from ..schemes.resolver import Resolver
from ..schemes.rule import RuleSet
from ..training.objective import Loss, returns_its_loss
from .keeping import kept_parameters
from .rescaling import LayerCall, Rescaled, input_sizes, rescale


class InitContext:
    """A replica with its batch, its graph, its parameters, and which of those are kept.

    The replica has to be opened with `improvise=True`. Its graph is captured here, once.
    """

    def __init__(self, replica: Replica, batch: Batch, loss: Loss | None, keep: Any) -> None:
        batch.require_finite()
        self.replica = replica
        self.batch = batch
        self.loss = loss
        self.graph = replica.run(batch, own_loss=loss is None).graph
        self.params = described(replica, batch)
        self.is_own_loss = loss is None and returns_its_loss(self.graph)
        self.kept = kept_parameters(replica, batch, self.params, keep)
        self.held = replica.model.values()
        self._constants = {  # no initializer can give one that was not loaded
            name: array
            for name, array in replica.weights.items()
            if self.params[name].role == "constant"
        }

    @property
    def has_positions(self) -> bool:
        """Whether the order of the layers is known without a pass, so that rules can go by it."""
        model = self.replica.model
        return not isinstance(model, GluonModel) or model.takes_symbols

    def values(self, init: mx.init.Initializer, seed: int) -> dict[str, NDArray]:
        """The parameters as `initialize(model, init, seed=seed, force=True)` would leave them."""
        sized = {name: param for name, param in self.params.items() if param.known}
        resolver = Resolver(init, sized, self.replica.model.default_scale)
        mx.random.seed(seed)
        values = {**self._constants, **self.held}
        return {**values, **draw(resolver, values, seed, force=True)}

    def present_std(self, name: str) -> float | None:
        """The std that the user's own initializer gives a weight, if that is known."""
        if name in self.held:
            return standard_deviation(self.held[name])
        pending = self.replica.model.pending_initializer(name)
        if not pending or not is_draw(pending):
            return None
        init = as_initializer(pending)
        if isinstance(init, Initializer) and init.random and not isinstance(init, RuleSet):
            return init.std(self.params[name])
        return None

    def rescale(self, decide: Callable[[LayerCall], dict[str, float]]) -> dict[str, Rescaled]:
        """Go through the layers in call order, and multiply weights by what `decide` gives."""
        return rescale(self.replica, self.batch, decide, self.loss is None)

    def input_sizes(self) -> dict[Node, float]:
        """The RMS of what each call of a layer reads."""
        return input_sizes(self.replica, self.batch, self.loss is None)

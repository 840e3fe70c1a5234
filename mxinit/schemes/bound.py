"""A scheme that knows its model and its seed, for MXNet to call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mxnet.ndarray import NDArray

from ..errors import MxinitError, integer
from ..initializers.base import Initializer
from ..model import GluonModel, Model, describe
from ..model.adapter import Request, Site
from .resolver import Resolver
from .rule import RuleSet


class BoundScheme(Initializer, register=False):
    """What `Scheme.bind` returns."""

    scheme: RuleSet
    model: Model
    seed: int | None
    _site: Site
    _held: dict[str, NDArray]  # Gluon's force_reinit drops them before it calls us

    __eq__, __hash__, __reduce__ = object.__eq__, object.__hash__, object.__reduce__

    def __init__(
        self, scheme: RuleSet, model: Model, seed: int | None, data: Sequence[Any]
    ) -> None:
        seed = None if seed is None else integer("seed", seed)
        resolver = Resolver(scheme, describe(model, data), model.default_scale)
        resolver.require_matches()
        held = {n: x for n, x in model.values().items() if resolver.assignments(n)[0].keeps}
        for name in (name for name in resolver.params if name not in held):
            for assignment in resolver.assignments(name):
                assignment.check()
        site = Site([model] if isinstance(model, GluonModel) else [], [resolver.params])
        super().__init__(scheme=scheme, model=model, seed=seed, _site=site, _held=held)

    def dumps(self) -> str:
        """The scheme's config. The model and the seed are not part of it."""
        return self.scheme.dumps()

    def __repr__(self) -> str:
        return f"{self.scheme!r}.bind(..., seed={self.seed})"

    def site_for(self, request: Request) -> Site:
        """The description of the bound model, which has to hold the requested parameter."""
        if request.name not in self._site.descriptions[0]:
            raise MxinitError(f"{request.name} is not in the model that the scheme was bound to")
        if not isinstance(self.model, GluonModel):
            return request.site()  # MXNet may have inferred the shapes since
        if self._held:  # a parameter gets a new array each time that it is initialized
            self._held.update((n, x) for n, x in self.model.values().items() if n in self._held)
        return self._site

    def held(self, request: Request) -> NDArray | None:
        """The values that the requested parameter had."""
        if isinstance(self.model, GluonModel):
            return self._held.get(request.name)
        return request.old_values(request.site())

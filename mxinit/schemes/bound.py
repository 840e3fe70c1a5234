"""A scheme that knows its model and its seed, for MXNet to call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..errors import integer
from ..initializers.base import Initializer
from ..model import GluonModel, Model
from ..replica import describe
from .resolver import Resolver
from .rule import RuleSet
from .scopes import GluonScope


class BoundScheme(Initializer, register=False):
    """A scheme together with its model and its seed, as `Scheme.bind` returns it."""

    scheme: RuleSet
    model: Model
    seed: int | None
    scope: GluonScope | None  # a Module is described anew, as MXNet may have inferred shapes since
    names: frozenset[str]

    __eq__ = object.__eq__
    __hash__ = object.__hash__
    __reduce__ = object.__reduce__

    def __init__(
        self, scheme: RuleSet, model: Model, seed: int | None, data: Sequence[Any]
    ) -> None:
        seed = None if seed is None else integer("seed", seed)
        resolver = Resolver(scheme, describe(model, data), model.default_scale)
        resolver.require_matches()
        kept = {name for name in model.values() if resolver.assignments(name)[0].keeps}
        for name in resolver.params:
            if name in kept:
                continue
            for assignment in resolver.assignments(name):
                assignment.check()
        scope = None
        if isinstance(model, GluonModel):
            scope = GluonScope(model.parameters.values(), model.source)
            scope.adopt(resolver.params)
        names = frozenset(resolver.params)
        super().__init__(scheme=scheme, model=model, seed=seed, scope=scope, names=names)

    def dumps(self) -> str:
        """The scheme's config. The model and the seed are not part of it."""
        return self.scheme.dumps()

    def __repr__(self) -> str:
        return f"{self.scheme!r}.bind(..., seed={self.seed})"

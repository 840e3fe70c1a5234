"""A scheme that knows its model, for MXNet to call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mxnet.ndarray import NDArray

from ..errors import MxinitError, integer
from ..initializers.base import Initializer
from ..model import Model, describe
from ..model.arrays import set_all
from ..model.description import Param
from .filling import fill, pieces
from .resolver import Resolver
from .rule import RuleSet


class BoundScheme(Initializer, register=False):
    """What `Scheme.bind` returns."""

    _yields_to_own_init = False
    scheme: RuleSet
    model: Model
    seed: int | None
    resolver: Resolver
    _held: dict[str, NDArray]  # to keep: Gluon's force_reinit drops them before it calls us
    _waiting: dict[str, str]  # biases, by the deferred weight that they wait for
    _shapes: dict[str, tuple[int, ...]]  # as MXNet has shown them to us

    __eq__, __hash__, __reduce__ = object.__eq__, object.__hash__, object.__reduce__

    def __init__(
        self, scheme: RuleSet, model: Model, seed: int | None, data: Sequence[Any]
    ) -> None:
        resolver = Resolver(scheme, describe(model, data), model.default_scale)
        resolver.require_matches()
        values = model.values()
        held = {n: x for n, x in values.items() if resolver.assignments(n)[0].keeps}
        for name in (name for name in resolver.params if name not in held):
            for assignment in resolver.assignments(name):
                assignment.check()
        seed = None if seed is None else integer("seed", seed)
        super().__init__(scheme=scheme, model=model, seed=seed, resolver=resolver)
        self.__dict__.update(_held=held, _waiting={}, _shapes={})

    def dumps(self) -> str:
        """The scheme's config. The model and the seed are not part of it."""
        return self.scheme.dumps()

    def __repr__(self) -> str:
        return f"{self.scheme!r}.bind(..., seed={self.seed})"

    def _fill_model_param(self, param: Param, arr: NDArray, in_gluon: bool) -> None:
        name = param.name
        if name not in self.resolver.params:
            raise MxinitError(f"{name} is not in the model that the scheme was bound to")
        if name in self._held:
            arr[:] = self._held[name]
            return
        if self.resolver.params[name].shape is None:  # MXNet has inferred the shapes since
            params = describe(self.model)
            self.__dict__["resolver"] = Resolver(self.scheme, params, self.model.default_scale)
        self._shapes[name] = arr.shape
        for assignment, view in pieces(self.resolver.assignments(name), arr):
            param = replace(assignment.param, shape=view.shape)
            if param.layer and getattr(assignment.init, "needs_weight_shape", False):
                shape = self._shapes.get(param.layer.weight, param.layer.weight_shape)
                if not param.layer.hidden and not all(shape):
                    self._waiting[param.layer.weight] = name
                    return set_all(arr, 0)
                param = replace(param, layer=replace(param.layer, weight_shape=shape))
            fill(replace(assignment, param=param), view, self.seed, self)
        if name in self._waiting:
            bias = self._waiting.pop(name)
            values = self.model.values()[bias].copy()
            if not values.asnumpy().any():
                self._fill_model_param(self.resolver.params[bias], values, True)
                self.model.write({bias: values})

    def _fill_array(self, param: Param, arr: NDArray) -> None:
        self._fill_model_param(param, arr, True)

"""A scheme that knows its model, for MXNet to call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from mxnet.ndarray import NDArray

from ..errors import MxinitError, integer
from ..initializers.base import Initializer
from ..model.arrays import fill_in_place, set_all
from ..model.base import Model
from ..model.description import Layer, Param
from .assignment import Assignment
from .plan import Plan

if TYPE_CHECKING:
    from .scheme import Scheme


class BoundScheme(Initializer, register=False):
    """What `Scheme.bind` returns."""

    _yields_to_own_init = False
    scheme: Scheme
    model: Model
    seed: int | None
    plan: Plan
    _waiting: dict[str, str]  # biases, by the deferred weight that they wait for
    _weight_shapes: dict[str, tuple[int, ...]]  # as MXNet has shown them to us

    __eq__, __hash__, __reduce__ = object.__eq__, object.__hash__, object.__reduce__

    def __init__(self, scheme: Scheme, model: Model, seed: int | None, data: Sequence[Any]) -> None:
        super().__init__(
            scheme=scheme,
            model=model,
            seed=None if seed is None else integer("seed", seed),
            plan=Plan(scheme, model.describe(data), model.default_scale),
            _waiting={},
            _weight_shapes={},
        )

    def dumps(self) -> str:
        """The scheme's config. The model and the seed are not part of it."""
        return self.scheme.dumps()

    def __repr__(self) -> str:
        return f"{self.scheme!r}.bind(..., seed={self.seed})"

    def fill_parts(self, out: np.ndarray, name: str, only_covered: bool = False) -> None:
        """Write the values of the parameter `name` into `out`."""
        for assignment, view in self.parts(out, name):
            if assignment.covered or not only_covered:
                assignment.fill(view, self.seed, self)

    def parts(self, values: np.ndarray, name: str) -> list[tuple[Assignment, np.ndarray]]:
        """Each assignment of a parameter, with its share of `values`."""
        assignments = self.plan.assignments[name]
        if not self.plan.params[name].parts:
            param = replace(assignments[0].param, shape=values.shape, dtype=values.dtype)
            if param.layer and param.layer.weight in self._weight_shapes:
                shape = self._weight_shapes[param.layer.weight]
                param = replace(param, layer=replace(param.layer, weight_shape=shape))
            return [(replace(assignments[0], param=param), values)]
        ends = np.cumsum([np.prod(assignment.param.sizes) for assignment in assignments])
        return [(a, v.reshape(a.param.sizes)) for a, v in zip(assignments, np.split(values, ends))]

    def _fill_model_param(self, param: Param, arr: NDArray, in_gluon: bool) -> None:
        if param.name not in self.plan.params:
            raise MxinitError(f"{param.name} is not in the model that the scheme was bound to")
        if self.plan.params[param.name].shape is None:  # MXNet has inferred the shapes since
            self.__dict__["plan"] = Plan(
                self.scheme, self.model.describe(), self.model.default_scale
            )
        first = self.plan.assignments[param.name][0]
        layer = first.param.layer
        if layer and layer.weight == param.name:
            self._weight_shapes[param.name] = arr.shape
        elif layer and getattr(first.init, "needs_weight_shape", False) and self._unsized(layer):
            # Gluon fills a bias at once, even while the size of its weight is unknown.
            self._waiting[layer.weight] = param.name
            return set_all(arr, 0)
        fill_in_place(arr, lambda out: self.fill_parts(out, param.name))
        if param.name in self._waiting:
            self._fill_late(self._waiting.pop(param.name))

    def _fill_array(self, param: Param, arr: NDArray) -> None:
        self._fill_model_param(param, arr, True)

    def _unsized(self, layer: Layer) -> bool:
        return not layer.hidden and not all(
            self._weight_shapes.get(layer.weight, layer.weight_shape)
        )

    def _fill_late(self, bias: str) -> None:
        values = self.model.read(bias).asnumpy()
        if not values.any():  # or else the user has set it in the meantime
            self.fill_parts(values, bias)
            self.model.write({bias: values})

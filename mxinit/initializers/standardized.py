"""A first layer that does to its input what standardizing the data would."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import MxinitError
from ..param import Param
from .base import Initializer, require_float
from .config import as_formula
from .constant import Constant


class Standardized(Initializer):
    """Initializes a dense layer to compute on x what `init` would on (x - mean) / scale.

    Give it to both the weight, which becomes W / scale, and the bias, which becomes
    -(W / scale) @ mean, plus the value of `init` if that is a Constant. `mean` and `scale` are
    numbers, or lists with an entry for each feature.

    >>> Standardized("mxinit.lecun", mean=[30, 0], scale=[0.3, 100]).scale
    [0.3, 100.0]
    """

    needs_weight = True
    init: Initializer
    mean: float | list[float]
    scale: float | list[float]

    def __init__(self, init: Any, mean: Any = 0, scale: Any = 1) -> None:
        init = as_formula(init)
        mean = np.asarray(Constant(mean).value, float)
        scale = np.asarray(Constant(scale).value, float)
        if max(mean.ndim, scale.ndim) > 1 or (scale <= 0).any():
            raise MxinitError("mean and scale must be numbers or flat lists, and scale above 0")
        super().__init__(init=init, mean=mean.tolist(), scale=scale.tolist())

    def check(self, param: Param) -> None:
        """Raise unless `param` is a layer's bias, or a weight with an input for each feature."""
        require_float(self, param)
        if param.role == "bias" and param.layer:
            return
        self.init.check(param)
        features = max(np.size(self.mean), np.size(self.scale))
        if param.known and features > 1 and param.block_shape()[2] != features:
            raise MxinitError(
                f"Standardized has {features} features, but {param.path} reads "
                f"{param.block_shape()[2]}"
            )

    def fill(self, out: np.ndarray, param: Param, key: bytes) -> None:
        """Write the weight, or the bias that goes with the weight that the layer has."""
        if param.role != "bias" or not param.layer:
            self.init.fill(out, param, key)
            np.moveaxis(param.blocks(out), 2, -1)[...] /= np.array(self.scale)
            return
        if param.layer.weight_values is None:
            raise MxinitError(f"Standardized needs the weight that goes with {param.path}")
        weight = replace(param, shape=param.layer.weight_shape)
        blocks = np.moveaxis(weight.blocks(param.layer.weight_values), 2, -1)
        out[...] = self.init.value if isinstance(self.init, Constant) else 0
        out -= (blocks * np.array(self.mean)).reshape(len(out), -1).sum(axis=1)

    def std(self, param: Param) -> float | None:
        """The std of the weight's values. A bias has none of its own."""
        return None if param.role == "bias" and param.layer else super().std(param)

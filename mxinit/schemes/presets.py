"""Schemes with the layer defaults of other frameworks, for porting a model."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ..initializers.base import require_float, require_rank
from ..initializers.constant import Constant
from ..initializers.distributions import Elementwise, Normal, Uniform
from ..initializers.layer_specific import LSTMBias
from ..initializers.orthogonal import Orthogonal
from ..initializers.variance import FanScaled
from ..param import Param, shape_fans
from ..sampling import Distribution
from .rule import Rule
from .scheme import Scheme

__all__ = ["KerasDefault", "PyTorchDefault", "keras", "pytorch"]

_LINEAR = ("dense", "conv", "deconv", "rnn", "product")
_RECURRENT = Orthogonal(per_gate=False)
_NORM_RULES = (Rule(Constant(1), role="gamma"), Rule(Constant(0), role="beta"))


def pytorch() -> Scheme:
    """Return the default initialization of `torch.nn`'s layers, biases included."""
    linear = [Rule(PyTorchDefault(), layer=k, role=r) for k in _LINEAR for r in ("weight", "bias")]
    return Scheme([*linear, Rule(Normal(1), layer="embedding"), *_NORM_RULES], default=Uniform())


def keras() -> Scheme:
    """Return the default initialization of `keras.layers`."""
    rules = [
        Rule(LSTMBias(), layer="rnn", role="bias"),
        *(Rule(KerasDefault(), layer=kind) for kind in _LINEAR),
        Rule(Uniform(0.05), layer="embedding"),
        Rule(Constant(0), role="bias"),
        Rule(Constant(0), role="alpha"),
        *_NORM_RULES,
    ]
    return Scheme(rules, default=Uniform(0.05))


def _stored_fans(param: Param, shape: tuple[int, ...]) -> tuple[float, float]:
    """Fans as PyTorch and Keras read them off a weight: blind to strides and to transposition."""
    if param.layer and param.layer.kind == "product" and len(shape) == 2:
        return shape_fans(shape[::-1] if param.layer.inputs_first else shape)
    if param.layer and param.layer.channels_last:
        shape = (shape[0], shape[-1], *shape[1:-1])
    if param.layer and param.layer.kind == "dense" and param.layer.inputs_first:
        shape = shape[::-1]
    return shape_fans(shape)


class PyTorchDefault(Elementwise):
    """U(±1/√f) for a weight and for its bias, with f the weight's second axis times its kernel.

    In a recurrent layer f is the number of units.

    >>> PyTorchDefault()
    PyTorchDefault()
    """

    needs_weight = True
    spares_upsampling = True

    def __init__(self) -> None:
        super().__init__()

    def check(self, param: Param) -> None:
        """Raise unless `param` is a float matrix, or the bias of a weighted layer."""
        require_float(self, param)
        if not param.layer or param.layer.kind == "norm":
            require_rank(self, param, 2, "a matrix, or the bias of a weighted layer")

    def distribution(self, param: Param) -> Distribution:
        """U(±1/√f)."""
        fan: float = param.layer.hidden if param.layer else 0
        if not fan:
            shape = (
                param.layer.weight_shape if param.layer and param.role == "bias" else param.sizes
            )
            fan = _stored_fans(param, replace(param, shape=shape).sizes)[0]
        return Distribution(1 / math.sqrt(fan), uniform=True)


class KerasDefault(FanScaled):
    """Keras' `glorot_uniform` with Keras' fans, or an orthogonal matrix for a recurrent kernel.

    >>> KerasDefault()
    KerasDefault()
    """

    rnd_type = "uniform"
    factor_type = "avg"
    numerator = 1.0
    spares_upsampling = True

    def __init__(self) -> None:
        super().__init__()

    def fans(self, param: Param) -> tuple[float, float]:
        """The fans that Keras reads off its own kernel for this layer."""
        fan_in, fan_out = _stored_fans(param, param.sizes)
        layer = param.layer
        if layer and layer.kind == "conv" and layer.groups > 1 and param.block_shape()[2] == 1:
            # A depthwise kernel is stored as (*kernel, channels, multiplier).
            return fan_in * layer.groups, fan_out / layer.groups
        return fan_in, fan_out

    def fill(self, out: np.ndarray, param: Param, key: bytes) -> None:
        """Write Glorot's uniform values, or an orthogonal matrix for a recurrent kernel."""
        fill = _RECURRENT.fill if param.side == "state" else super().fill
        fill(out, param, key)

    def std(self, param: Param) -> float | None:
        """The std of whichever of the two applies."""
        return _RECURRENT.std(param) if param.side == "state" else super().std(param)

"""The factor by which weights make up for an activation function."""

from __future__ import annotations

import math

from ..errors import MxinitError, choice, number

_GAINS = {
    # PyTorch's values.
    "linear": 1.0,
    "sigmoid": 1.0,
    "tanh": 5 / 3,
    "relu": math.sqrt(2),
    "leaky_relu": math.sqrt(2),
    "selu": 3 / 4,
    # The rest are 1 / RMS of f(z) for a standard normal z, the rule that gives ReLU its √2.
    "relu6": math.sqrt(2),
    "prelu": math.sqrt(2),
    "elu": 1.245,
    "gelu": 1.534,
    "silu": 1.677,
    "softplus": 1.042,
    "softsign": 2.338,
}
_MXNET_NAMES = {"leaky": "leaky_relu", "softrelu": "softplus", "swish": "silu"}
_DEFAULT_SLOPES = {"leaky_relu": 0.01, "prelu": 0.25}


def gain(activation: str, slope: float | None = None) -> float:
    """The gain for an activation. `slope` is the negative slope of "leaky_relu" or "prelu".

    >>> round(gain("leaky_relu", 0.2), 4)
    1.3868
    """
    name = choice("activation", activation, [*_GAINS, *_MXNET_NAMES])
    name = _MXNET_NAMES.get(name, name)
    if slope is not None and name not in _DEFAULT_SLOPES:
        raise MxinitError(f"{name} has no slope")
    slope = _DEFAULT_SLOPES.get(name, 0) if slope is None else number("slope", slope)
    return _GAINS[name] / math.hypot(1, slope)


def checked_gain(value: float | str) -> float | str:
    """A `gain` argument as it is stored: a number, or an activation's name in lower case."""
    if isinstance(value, str):
        gain(value)
        return value.lower()
    return number("gain", value, least=0)


def gain_value(value: float | str) -> float:
    """The number that a `gain` argument stands for."""
    return gain(value) if isinstance(value, str) else value

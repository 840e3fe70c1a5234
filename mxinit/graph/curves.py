"""All that mxinit knows about an activation function, read off its values on a grid."""

from __future__ import annotations

import math
from functools import cache, cached_property

import numpy as np

GRID = np.linspace(-16, 16, 6401)
_NORMAL = np.linspace(-5, 5, 801)
_WEIGHTS = np.exp(-(_NORMAL**2) / 2) / np.exp(-(_NORMAL**2) / 2).sum()
_FLAT = 0.0396  # of the steepest slope; tanh is this flat at ±0.98


class Curve:
    """An elementwise function, from its `values` on GRID."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values.astype(np.float64)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """The function at `inputs`."""
        return np.interp(inputs, GRID, self.values)

    @cached_property
    def is_activation(self) -> bool:
        """Whether it is defined everywhere, and is no straight line."""
        line = np.linspace(self.values[0], self.values[-1], len(GRID))
        deviation = np.abs(self.values - line).max()
        return bool(np.isfinite(deviation) and deviation > 1e-3 * np.ptp(self.values))

    @cached_property
    def name(self) -> str | None:
        """The usual name of the function, if it has one."""
        return next((n for n, v in _named().items() if np.allclose(self.values, v, 0, 2e-3)), None)

    def gain(self, std: float = 1) -> float:
        """The factor that brings the output for normal input of `std` back to that RMS."""
        return std / math.sqrt(_WEIGHTS @ self(std * _NORMAL) ** 2 or 1)

    def distortion(self, std: float = 1) -> float:
        """The share of the output's mean square that is not proportional to the input."""
        output = self(std * _NORMAL)
        linear = (_WEIGHTS @ (output * _NORMAL)) ** 2 / (_WEIGHTS @ _NORMAL**2)
        return float(1 - linear / (_WEIGHTS @ output**2 or 1))

    @cached_property
    def mirrored(self) -> Curve:
        """f(h) - f(-h), which is what the next layer reads from a mirrored pair of units."""
        return Curve(self.values - self.values[::-1])

    @cached_property
    def slope(self) -> float:
        """The slope at 0: at a kink, the mean of the two."""
        return float(self.mirrored(np.array(0.005)) / 0.01)

    @cached_property
    def is_rectifier(self) -> bool:
        """Whether it is exactly zero for negative input, so that a unit can die."""
        return not self.values[GRID <= 0].any()

    @cached_property
    def steep_range(self) -> tuple[float, float]:
        """The outputs beyond which it saturates. A side that does not saturate is infinite."""
        slopes = np.abs(np.diff(self.values))
        steep = np.flatnonzero(slopes > _FLAT * slopes.max())
        if not steep.size or steep[-1] == len(slopes) - 1:
            return -math.inf, math.inf
        edges = [float(f"{self.values[i]:.3g}") for i in (steep[0], steep[-1] + 1)]
        if self.is_rectifier or not steep[0]:
            edges[0] = math.copysign(math.inf, self.values[0] - self.values[-1])
        low, high = sorted(edges)
        return (low + 1e-6, high - 1e-6) if low < high else (-math.inf, math.inf)

    @property
    def bounds(self) -> tuple[float, float]:
        """The least and the greatest output. An end that is still growing has no bound."""
        ends = [self.values[0], self.values[-1]]
        for place, inner in enumerate((self.values[200], self.values[-201])):
            if abs(ends[place] - inner) > 0.01:
                ends[place] = math.copysign(math.inf, ends[place] - inner)
        return min(*ends, self.values.min()), max(*ends, self.values.max())

    @property
    def is_gate(self) -> bool:
        """Whether it rises from 0 to a bound, as a sigmoid does."""
        return bool(np.isfinite(self.steep_range).all() and abs(self.values.min()) < 1e-3)


@cache
def _named() -> dict[str, np.ndarray]:
    x = GRID
    sigmoid = 1 / (1 + np.exp(-x))
    return {
        "relu": np.maximum(x, 0),
        "relu6": np.clip(x, 0, 6),
        "sigmoid": sigmoid,
        "tanh": np.tanh(x),
        "gelu": x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
        "silu": x * sigmoid,
        "hard_swish": x * np.clip(x + 3, 0, 6) / 6,
        "softplus": np.logaddexp(x, 0),
        "mish": x * np.tanh(np.logaddexp(x, 0)),
    }

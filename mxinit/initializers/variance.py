"""Initializers whose variance follows from the fans."""

from __future__ import annotations

import math

import mxnet as mx

from ..errors import choice, number
from ..param import Param, shape_fans
from ..sampling import Distribution
from .base import require_rank
from .distributions import Elementwise
from .gains import checked_gain, gain_value

_UNIT = {
    "uniform": Distribution(1, uniform=True),
    "gaussian": Distribution(1),
    "truncated": Distribution(1, cut=2),
}
_FACTORS = ("in", "out", "avg")


class FanScaled(Elementwise, register=False):
    """Variance `numerator` / fan, where `factor_type` says which fan."""

    rnd_type: str
    factor_type: str

    @property
    def numerator(self) -> float:
        """The variance at a fan of 1."""
        raise NotImplementedError

    def fans(self, param: Param) -> tuple[float, float]:
        """Fan-in and fan-out, as this initializer counts them."""
        return param.fans()

    def check(self, param: Param) -> None:
        """Raise unless `param` is a float matrix or kernel."""
        require_rank(self, param, 2, "a matrix or a kernel")
        super().check(param)

    def distribution(self, param: Param) -> Distribution:
        """The distribution of `rnd_type` with the variance `numerator` / fan."""
        fan_in, fan_out = self.fans(param)
        fan = {"in": fan_in, "out": fan_out, "avg": (fan_in + fan_out) / 2}[self.factor_type]
        unit = _UNIT[self.rnd_type]
        return Distribution(math.sqrt(self.numerator / fan) / unit.std, 0, unit.uniform, unit.cut)

    def to_stock(self) -> mx.init.Initializer:
        """`mx.init.Xavier`, which takes its fans from the shape alone."""
        if self.rnd_type == "truncated":
            return super().to_stock()
        magnitude = self.numerator * (3 if self.rnd_type == "uniform" else 1)
        return mx.init.Xavier(self.rnd_type, self.factor_type, magnitude)


class VarianceScaling(FanScaled):
    """Variance `variance` / fan, for "uniform", "gaussian" and "truncated" (at 2 sigmas) alike.

    >>> VarianceScaling(2, factor_type="out")
    VarianceScaling(variance=2.0, rnd_type='gaussian', factor_type='out')
    """

    variance: float

    def __init__(
        self, variance: float = 1, rnd_type: str = "gaussian", factor_type: str = "in"
    ) -> None:
        super().__init__(
            variance=number("variance", variance, least=0),
            rnd_type=choice("rnd_type", rnd_type, _UNIT),
            factor_type=choice("factor_type", factor_type, _FACTORS),
        )

    @property
    def numerator(self) -> float:
        """`variance` itself."""
        return self.variance


class Glorot(FanScaled):
    """Variance gain² * 2 / (fan_in + fan_out) (Glorot and Bengio 2010).

    >>> Glorot(gain="tanh")
    Glorot(rnd_type='uniform', gain='tanh')
    """

    factor_type = "avg"
    gain: float | str

    def __init__(self, rnd_type: str = "uniform", gain: float | str = 1) -> None:
        super().__init__(rnd_type=choice("rnd_type", rnd_type, _UNIT), gain=checked_gain(gain))

    @property
    def numerator(self) -> float:
        """The square of the gain."""
        return gain_value(self.gain) * gain_value(self.gain)


class Kaiming(FanScaled):
    """Variance gain² / fan (He et al. 2015).

    >>> Kaiming()
    Kaiming(rnd_type='gaussian', factor_type='in', gain='relu')
    """

    gain: float | str

    def __init__(
        self, rnd_type: str = "gaussian", factor_type: str = "in", gain: float | str = "relu"
    ) -> None:
        super().__init__(
            rnd_type=choice("rnd_type", rnd_type, _UNIT),
            factor_type=choice("factor_type", factor_type, _FACTORS),
            gain=checked_gain(gain),
        )

    numerator = Glorot.numerator


class LeCun(FanScaled):
    """Variance 1 / fan_in (LeCun et al. 1998).

    >>> LeCun("truncated")
    LeCun(rnd_type='truncated')
    """

    factor_type = "in"
    numerator = 1.0

    def __init__(self, rnd_type: str = "gaussian") -> None:
        super().__init__(rnd_type=choice("rnd_type", rnd_type, _UNIT))


class Xavier(FanScaled):
    """MXNet's rule: with c = √(magnitude / fan), U(-c, c) or N(0, c²). Fans are the shape's.

    The Gaussian form thus has three times the variance of the uniform one.

    >>> Xavier(factor_type="in")
    Xavier(rnd_type='uniform', factor_type='in', magnitude=3.0)
    """

    needs_layer = False
    magnitude: float

    def __init__(
        self, rnd_type: str = "uniform", factor_type: str = "avg", magnitude: float = 3
    ) -> None:
        super().__init__(
            rnd_type=choice("rnd_type", rnd_type, ("uniform", "gaussian")),
            factor_type=choice("factor_type", factor_type, _FACTORS),
            magnitude=number("magnitude", magnitude, least=0),
        )

    @property
    def numerator(self) -> float:
        """The magnitude, or a third of it for the uniform form."""
        return self.magnitude / (3 if self.rnd_type == "uniform" else 1)

    def fans(self, param: Param) -> tuple[float, float]:
        """The shape's fans, as MXNet reads them for any layer."""
        return shape_fans(param.sizes)

    def to_stock(self) -> mx.init.Initializer:
        """`mx.init.Xavier`, with the same arguments."""
        return mx.init.Xavier(self.rnd_type, self.factor_type, self.magnitude)

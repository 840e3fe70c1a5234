"""Initializers that draw each value independently, at a scale that the user gives."""

from __future__ import annotations

import math

import mxnet as mx
import numpy as np

from ..errors import MxinitError, number
from ..param import Param
from ..sampling import Distribution, subkey
from .base import Initializer, require_float


class Elementwise(Initializer, register=False):
    """An initializer whose values are independent draws from a normal or uniform distribution."""

    def distribution(self, param: Param) -> Distribution:
        """The distribution of each value of `param`."""
        raise NotImplementedError

    def check(self, param: Param) -> None:
        """Raise unless `param` is a float array that can hold every draw."""
        values = self.distribution(param) if param.known else Distribution(0)
        require_float(self, param, abs(values.mean) + values.reach)

    def fill(self, out: np.ndarray, param: Param, key: bytes) -> None:
        """Draw each value from the distribution."""
        self.distribution(param).fill(out, key)

    def std(self, param: Param) -> float | None:
        """The std of the distribution."""
        return self.distribution(param).std


class Uniform(Elementwise):
    """U(mean - scale, mean + scale), as `mx.init.Uniform`.

    >>> Uniform.between(0, 1)
    Uniform(scale=0.5, mean=0.5)
    """

    needs_layer = False
    scale: float
    mean: float

    def __init__(self, scale: float = 0.07, *, mean: float = 0) -> None:
        super().__init__(scale=number("scale", scale, least=0), mean=number("mean", mean))

    @classmethod
    def between(cls, low: float, high: float) -> Uniform:
        """U(low, high)."""
        low = number("low", low)
        high = number("high", high, least=low)
        return cls(high / 2 - low / 2, mean=high / 2 + low / 2)

    def distribution(self, param: Param) -> Distribution:
        """U(mean - scale, mean + scale)."""
        return Distribution(self.scale, self.mean, uniform=True)

    def to_stock(self) -> mx.init.Initializer:
        """`mx.init.Uniform`, if the mean is 0."""
        return super().to_stock() if self.mean else mx.init.Uniform(self.scale)


class Normal(Elementwise):
    """N(mean, sigma²), as `mx.init.Normal`.

    >>> Normal(0.5).dumps()
    '["mxinit.normal", {"sigma": 0.5, "mean": 0.0}]'
    """

    needs_layer = False
    sigma: float
    mean: float

    def __init__(self, sigma: float = 0.01, *, mean: float = 0) -> None:
        super().__init__(sigma=number("sigma", sigma, least=0), mean=number("mean", mean))

    def distribution(self, param: Param) -> Distribution:
        """N(mean, sigma²)."""
        return Distribution(self.sigma, self.mean)

    def to_stock(self) -> mx.init.Initializer:
        """`mx.init.Normal`, if the mean is 0."""
        return super().to_stock() if self.mean else mx.init.Normal(self.sigma)


class TruncatedNormal(Elementwise):
    """N(mean, sigma²) without the values beyond `cut` sigmas. `sigma` is before the cut.

    >>> TruncatedNormal(0.02)
    TruncatedNormal(sigma=0.02, mean=0.0, cut=2.0)
    """

    needs_layer = False
    sigma: float
    mean: float
    cut: float

    def __init__(self, sigma: float = 0.01, *, mean: float = 0, cut: float = 2) -> None:
        if number("cut", cut) <= 0:
            raise MxinitError(f"cut must be above 0, not {cut}")
        super().__init__(
            sigma=number("sigma", sigma, least=0), mean=number("mean", mean), cut=float(cut)
        )

    def distribution(self, param: Param) -> Distribution:
        """N(mean, sigma²), cut at `cut` sigmas."""
        return Distribution(self.sigma, self.mean, cut=self.cut)


class Sparse(Initializer):
    """N(0, sigma²), with ceil(sparsity * rows) zeros in each column of a matrix (Martens 2010).

    >>> Sparse(0.9)
    Sparse(sparsity=0.9, sigma=0.01)
    """

    needs_layer = False
    sparsity: float
    sigma: float

    def __init__(self, sparsity: float, sigma: float = 0.01) -> None:
        if not 0 <= number("sparsity", sparsity) <= 1:
            raise MxinitError(f"sparsity must be between 0 and 1, not {sparsity}")
        super().__init__(sparsity=float(sparsity), sigma=number("sigma", sigma, least=0))

    def check(self, param: Param) -> None:
        """Raise unless `param` is a float matrix."""
        require_float(self, param, Distribution(self.sigma).reach)
        if param.shape is not None and len(param.shape) != 2:
            raise MxinitError(f"{self!r} needs a matrix, but {param.path} has shape {param.shape}")

    def _zeros(self, param: Param) -> int:
        return math.ceil(round(self.sparsity * param.sizes[0], 9))  # 0.07 * 100 is above 7

    def fill(self, out: np.ndarray, param: Param, key: bytes) -> None:
        """Draw normal values, and then the places of each column's zeros."""
        Distribution(self.sigma).fill(out, key)
        lottery = np.empty(out.shape)
        Distribution(1, uniform=True).fill(lottery, subkey(key, "zeros"))
        np.put_along_axis(out, lottery.argsort(axis=0)[: self._zeros(param)], 0, axis=0)

    def std(self, param: Param) -> float:
        """Sigma, less what the zeros take away."""
        return self.sigma * math.sqrt(1 - self._zeros(param) / param.sizes[0])

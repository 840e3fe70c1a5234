"""Summaries of one layer's values, in NumPy."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ..threads import in_parallel

HISTOGRAM_VALUES = 1 << 17  # larger layers are sampled
_CACHE_SIZED = 1 << 17


@dataclass(frozen=True, eq=False)
class Histogram:
    """`counts[i]` values lie from `edges[i]` to `edges[i + 1]`; `below` and `above` lie outside."""

    edges: np.ndarray
    counts: np.ndarray
    below: int
    above: int

    @property
    def total(self) -> int:
        """How many values were counted."""
        return int(self.counts.sum()) + self.below + self.above


def sample(values: np.ndarray) -> np.ndarray:
    """All of `values`, or evenly spaced ones if there are more than HISTOGRAM_VALUES."""
    step = -(-values.size // HISTOGRAM_VALUES)
    while math.gcd(step, values.size) > 1:  # or some positions would never be seen
        step += 1
    return values.reshape(-1)[::step]


def histogram(values: np.ndarray, bins: int, limits: tuple[float, float] | None) -> Histogram:
    """Equal bins over `limits`, or over the finite values."""
    values = values[np.isfinite(values)].astype(np.float64)
    low, high = limits or ((values.min(), values.max()) if values.size else (0, 0))
    if low == high:
        margin = abs(low) / 100 or 0.5
        low, high = low - margin, high + margin
    below, above = int(np.count_nonzero(values < low)), int(np.count_nonzero(values > high))
    places = np.clip((values - low) / (high - low) * bins, 0, bins - 1).astype(np.intp)
    counts = np.bincount(places, minlength=bins)
    counts[0] -= below
    counts[-1] -= above
    return Histogram(np.linspace(low, high, bins + 1), counts, below, above)


class Moments:
    """The mean and variance across samples, at each position of each unit."""

    def __init__(self, values: np.ndarray, sample_axis: int, unit_axis: int) -> None:
        values = np.moveaxis(np.atleast_1d(values), sample_axis, 0)
        table = values.reshape(len(values), -1)
        mean, variance = _column_moments(table)
        spread = float(variance.max())
        if table.dtype != np.float64 and not 1e-24 < spread < 1e24:  # float32 squares ran out
            mean, variance = _column_moments(table.astype(np.float64))

        def by_unit(columns: np.ndarray) -> np.ndarray:
            shaped = columns.reshape(1, *values.shape[1:], *[1] * (values.ndim == 1))
            return np.moveaxis(shaped, unit_axis, 0).reshape(shaped.shape[unit_axis], -1)

        self.samples, self.size = len(values), values.size
        self._means, self._variances = by_unit(mean), by_unit(variance)
        self.mean = float(mean.mean())
        self.signal = math.sqrt(variance.mean())
        self.std = math.sqrt(variance.mean() + mean.var())

    @property
    def norm(self) -> float:
        """The Euclidean length of all the values."""
        return math.hypot(self.mean, self.std) * math.sqrt(self.size)

    @property
    def dead(self) -> float:
        """The share of units that are zero on every sample and position."""
        return float(1 - np.mean(self._means.any(axis=1) | self._variances.any(axis=1)))

    def fingerprints(self) -> np.ndarray:
        """Two numbers for each unit, equal where units are, on the scale of the layer."""
        spread = np.sqrt(self._variances.mean(axis=1) + self._means.var(axis=1))
        scale = math.hypot(self.mean, self.std) or 1
        return np.column_stack([self._means.mean(axis=1), spread]) / scale


def share_of_copies(fingerprints: np.ndarray) -> float:
    """The share of rows that equal another one, to rounding."""
    mixed = fingerprints @ np.sqrt([2.0, 3.0, 5.0, 7.0])[: fingerprints.shape[1]]
    ranked = fingerprints[mixed.argsort()]
    same = np.abs(np.diff(ranked, axis=0)).max(axis=1, initial=0) < 2e-6
    return float(np.mean(np.append(same, False) | np.insert(same, 0, False)))


def _column_moments(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    count, columns = table.shape
    mean, variance = np.empty(columns), np.empty(columns)
    width = max(_CACHE_SIZED // count, 64)
    dtype = np.promote_types(table.dtype, np.float32 if count <= 4096 else np.float64)

    def summarize(number: int) -> None:
        span = slice(number * width, (number + 1) * width)
        with np.errstate(all="ignore"):
            # Relative to the first sample, so that a small spread on a large mean is not lost.
            shifted = np.subtract(table[:, span], table[0, span], dtype=dtype)
            offset = shifted.sum(axis=0).astype(np.float64) / count
            squares = np.einsum("ij,ij->j", shifted, shifted).astype(np.float64) / count
            mean[span] = offset + table[0, span]
            variance[span] = np.maximum(squares - offset * offset, 0)

    in_parallel(summarize, -(-columns // width))
    return mean, variance

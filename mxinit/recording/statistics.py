"""Summaries of layers' values, in NumPy.

Layers of one shape are stacked along a first axis and summarized together. In a deep, narrow net
the time would otherwise go into the number of NumPy calls.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from ..arrays import evenly_spaced
from ..threads import in_parallel

Key = TypeVar("Key")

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


def stacks(
    arrays: dict[Key, np.ndarray], kinds: Mapping[Key, Hashable] | None = None
) -> Iterator[tuple[list[Key], np.ndarray]]:
    """`arrays` in stacks that fit the cache, each of one shape, dtype and kind."""
    groups = defaultdict(list)
    for key, array in arrays.items():
        kind = kinds[key] if kinds else None
        groups[array.shape, array.dtype, kind].append(key)
    for keys in groups.values():
        count = max(_CACHE_SIZED // arrays[keys[0]].size, 1)
        for offset in range(0, len(keys), count):
            chunk = keys[offset : offset + count]
            if len(chunk) == 1:
                yield chunk, arrays[chunk[0]][None]  # a view, where a stack would copy
            else:
                yield chunk, np.stack([arrays[key] for key in chunk])


def sample(stack: np.ndarray) -> np.ndarray:
    """A row for each layer: all its values, or HISTOGRAM_VALUES evenly spaced ones."""
    return np.ascontiguousarray(evenly_spaced(stack.reshape(len(stack), -1), HISTOGRAM_VALUES))


def histograms(rows: np.ndarray, bins: int, limits: tuple[float, float] | None) -> list[Histogram]:
    """For each row, equal bins over `limits`, or over its finite values."""
    low = rows.min(axis=1).astype(float)
    high = rows.max(axis=1).astype(float)
    if not np.isfinite([low, high]).all():
        finite = [row[np.isfinite(row)] for row in rows]
        empty = Histogram(
            np.linspace(*(limits or (-0.5, 0.5)), bins + 1), np.zeros(bins, int), 0, 0
        )
        return [histograms(row[None], bins, limits)[0] if row.size else empty for row in finite]
    below = above = np.zeros(len(rows), int)
    if limits:
        low[:], high[:] = limits
        below = (rows < low[:, None]).sum(axis=1)
        above = (rows > high[:, None]).sum(axis=1)
    margin = np.where(low == high, np.where(low, np.abs(low) / 100, 0.5), 0)
    low = low - margin
    high = high + margin
    scaled = np.subtract(rows, low[:, None], dtype=float)
    scaled *= (bins / (high - low))[:, None]
    if limits:
        np.clip(scaled, 0, bins, out=scaled)
    scaled += (bins + 1) * np.arange(len(rows))[:, None]
    counts = np.bincount(scaled.astype(np.intp).ravel(), minlength=(bins + 1) * len(rows))
    counts = counts.reshape(len(rows), -1)
    counts[:, -2] += counts[:, -1]  # the last bin includes its upper edge
    counts = counts[:, :-1]
    counts[:, 0] -= below
    counts[:, -1] -= above
    edges = np.linspace(low, high, bins + 1, axis=1)
    return [Histogram(*row) for row in zip(edges, counts, below.tolist(), above.tolist())]


class Moments:
    """The mean and variance across samples, at each position of each unit of each layer.

    The axes are those of one layer. Each result has an entry for each layer in the stack.
    """

    def __init__(self, stack: np.ndarray, sample_axis: int = 0, unit_axis: int = -1) -> None:
        if stack.ndim < 3:
            stack = stack.reshape(len(stack), -1, 1)
            sample_axis = 0
            unit_axis = 1
        moved = np.moveaxis(stack, sample_axis + 1, 1)
        table = moved.reshape(*moved.shape[:2], -1)
        mean, variance = _column_moments(table)
        spread = variance.max(axis=1)
        if table.dtype != np.float64 and not ((spread > 1e-24) & (spread < 1e24)).all():
            mean, variance = _column_moments(table.astype(np.float64))  # float32 squares ran out

        def by_unit(columns: np.ndarray) -> np.ndarray:
            shape = list(stack.shape)
            shape[sample_axis + 1] = 1
            shaped = np.moveaxis(columns.reshape(shape), unit_axis % (stack.ndim - 1) + 1, 1)
            return shaped.reshape(*shaped.shape[:2], -1)

        self.samples = table.shape[1]
        self.size = table[0].size
        self._means = by_unit(mean)
        self._variances = by_unit(variance)
        self.mean = mean.mean(axis=1)
        self.signal = np.sqrt(variance.mean(axis=1))
        self.std = np.sqrt(variance.mean(axis=1) + mean.var(axis=1))

    @property
    def norm(self) -> np.ndarray:
        """The Euclidean length of all the values."""
        return np.hypot(self.mean, self.std) * math.sqrt(self.size)

    @property
    def dead(self) -> np.ndarray:
        """The share of units that are zero on every sample and position."""
        return 1 - np.mean(self._means.any(axis=2) | self._variances.any(axis=2), axis=1)

    def fingerprints(self) -> np.ndarray:
        """Each unit's mean and std over the RMS of its layer. Identical units get equal ones."""
        spread = np.sqrt(self._variances.mean(axis=2) + self._means.var(axis=2))
        scale = np.hypot(self.mean, self.std)
        moments = np.stack([self._means.mean(axis=2), spread], axis=2)
        return moments / np.where(scale, scale, 1)[:, None, None]


def attention_of(probabilities: np.ndarray, axis: int) -> dict[str, float]:
    """A softmax's mean entropy over the largest possible, and its share of near one-hot rows."""
    logs = np.log(np.maximum(probabilities, 1e-30))
    entropy = -(probabilities * logs).sum(axis=axis).mean(dtype=np.float64)
    count = probabilities.shape[axis]
    saturated = float(np.mean(probabilities.max(axis=axis) > 0.99)) if count > 1 else 0.0
    return {"entropy": float(entropy) / (math.log(count) or 1), "saturated": saturated}


def order_along(sequences: np.ndarray, axis: int) -> float:
    """How much neighbours along one of the first two axes depend on each other.

    It counts standard deviations above what the same values give in a random order.
    """
    values = np.moveaxis(sequences[:128, :64, :16], axis, 0).astype(float)
    values -= values.mean(axis=0)
    values -= values.mean(axis=1, keepdims=True)
    # Uncorrelated features of one size, so that a few large ones do not drown the rest.
    whitened, sizes, _ = np.linalg.svd(values.reshape(-1, values.shape[2]), full_matrices=False)
    values = (whitened * (sizes > 1e-6 * sizes[0])).reshape(*values.shape[:2], -1)

    def dependence(ordered: np.ndarray) -> float:
        return float(np.square(np.tensordot(ordered[:-1], ordered[1:], ([0, 1], [0, 1]))).sum())

    orders = np.random.RandomState(0).rand(24, *values.shape[:2]).argsort(axis=1)
    by_chance = [dependence(values[order, np.arange(values.shape[1])]) for order in orders]
    return float((dependence(values) - np.mean(by_chance)) / (np.std(by_chance) or math.inf))


def share_of_one_feature(values: np.ndarray, sample_axis: int, unit_axis: int) -> float:
    """The share of the units' variation across samples that lies along its largest direction."""
    if values.ndim < 2 or values.shape[unit_axis] < 2:
        return 0.0
    table = np.moveaxis(values, (sample_axis, unit_axis), (0, -1))[..., :256].astype(float)
    table = (table - table.mean(axis=0)).reshape(-1, table.shape[-1])
    variances = np.linalg.eigvalsh(table.T @ table)
    return float(variances[-1] / variances.sum()) if len(table) > 4 and variances[-1] > 0 else 0.0


def share_of_copies(fingerprints: np.ndarray) -> np.ndarray:
    """For each layer, the share of units whose fingerprint equals another one's, to rounding."""
    mixed = np.einsum("luk,k", fingerprints, np.sqrt([2, 3, 5, 7])[: fingerprints.shape[2]])
    ranked = np.take_along_axis(fingerprints, mixed.argsort(axis=1)[:, :, None], axis=1)
    same = np.abs(np.diff(ranked, axis=1)).max(axis=2, initial=0) < 2e-6
    edge = np.zeros((len(same), 1), bool)
    return np.mean(np.hstack([same, edge]) | np.hstack([edge, same]), axis=1)


def _column_moments(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    layers, count, columns = table.shape
    mean = np.empty((layers, columns))
    variance = np.empty((layers, columns))
    width = max(_CACHE_SIZED // count, 64)
    dtype = np.promote_types(table.dtype, np.float32 if count <= 4096 else np.float64)

    def summarize(number: int) -> None:
        span = slice(number * width, (number + 1) * width)
        # Relative to the first sample, so that a small spread on a large mean is not lost.
        shifted = np.subtract(table[:, :, span], table[:, :1, span], dtype=dtype)
        offset = shifted.sum(axis=1).astype(np.float64) / count
        squares = np.einsum("lij,lij->lj", shifted, shifted).astype(np.float64) / count
        mean[:, span] = offset + table[:, 0, span]
        variance[:, span] = np.maximum(squares - offset * offset, 0)

    in_parallel(summarize, math.ceil(columns / width))
    return mean, variance

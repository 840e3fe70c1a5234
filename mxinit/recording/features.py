"""The scale of each feature that a first layer reads."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from mxnet.ndarray import NDArray

from ..arrays import as_numpy, root_mean_square
from .trace import InputStats


class Features:
    """The mean and scale of each of the `count` features that `values` has along its last axes."""

    def __init__(self, values: NDArray, count: int) -> None:
        is_sparse = values.stype != "default"  # its zeros mean "absent", and must stay so
        table = np.zeros((1, 1)) if is_sparse else as_numpy(values).reshape(-1, count).astype(float)
        self.mean = table.mean(axis=0)
        self.std = table.std(axis=0)
        # By its std alone, a pixel that is rarely on would look as if it had a smaller unit.
        self.scales = np.maximum(self.std, np.abs(table - self.mean).max(axis=0) / 4)
        self.varies = self.scales > 1e-6 * np.abs(self.mean)
        self.typical = float(np.median(self.scales[self.varies])) if self.varies.any() else 0.0
        self.overall = float(table.mean()), float(table.std())
        self.are_measurable = len(table) >= 16 and self.varies.any()

    @property
    def ratios(self) -> np.ndarray:
        """Each varying feature's scale over the typical one."""
        return self.scales[self.varies] / self.typical

    @property
    def are_alike(self) -> bool:
        """Whether the features seem to be in one unit, as pixels are."""
        if not self.are_measurable:
            return True
        return bool(self.ratios.max() < 10 and np.mean(self.ratios < 1 / 3) < 0.2)

    @property
    def are_off_centre(self) -> bool:
        """Whether the means dwarf the variation."""
        return bool(self.are_measurable and self.offset > 3)

    @property
    def offset(self) -> float:
        """The features' means over their variation."""
        return math.sqrt(np.mean(self.mean**2) / np.mean(self.scales**2))

    def standardization(self, centred: bool) -> tuple[Any, Any]:
        """The mean and the scale to apply: one of each, or if need be one for each feature."""
        mean, std = self.overall
        if self.are_alike and std < 1.5 * math.sqrt(np.mean(self.std**2)):
            means = np.array([mean])
            scales = np.array([std])
        else:
            means = self.mean
            scales = np.where(self.varies, self.scales, np.abs(self.mean))
        if not centred:
            scales = np.hypot(means, scales)
            means = np.zeros(1)
        scales = np.array([float(f"{scale or self.typical:.2g}") for scale in scales])
        places = 2 - np.floor(np.log10(scales)).astype(int)
        means = np.array([round(float(m), int(n)) for m, n in zip(means, places)])
        return means.squeeze().tolist(), scales.squeeze().tolist()


def input_stats(layer: str, values: NDArray, count: int) -> InputStats:
    """The scale of what a first layer reads, and of its `count` features if it has any."""
    rms = root_mean_square(values if values.stype == "default" else values.data)
    features = Features(values, count) if count and math.isfinite(rms) else None
    if not features or not features.are_measurable:
        return InputStats(layer, rms)
    ratio = float(features.ratios.max() / np.quantile(features.ratios, 0.2))
    return InputStats(layer, rms, ratio, int(features.scales.argmax()), features.offset)

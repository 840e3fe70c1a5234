"""The variance law of a linear net: fan_in * Var(w) forward, and fan_out * Var(w) backward."""

from __future__ import annotations

import mxnet as mx
import numpy as np

from ..initializers.variance import VarianceScaling
from ..mlp import MLP
from ..plot import COLORS, new_figure
from ..recording.record import record
from .flower import Progress
from .outcome import ExperimentResult

WIDTHS = (256, 1024, 128, 512, 64, 768, 192)  # the first is the input's
FACTORS = ("in", "out", "avg")
STEPS = len(FACTORS)


def measure_factor(factor: str) -> dict[str, dict[str, list[float]]]:
    """Each layer's output variance and gradient variance, as predicted and as measured."""
    mx.random.seed(0)
    net = MLP(WIDTHS[1:], activation=None, use_bias=False)
    net.initialize(VarianceScaling(factor_type=factor))
    layers = record(net, np.random.RandomState(0).randn(512, WIDTHS[0])).layers
    fan_in = np.array(WIDTHS[:-1])
    fan_out = np.array(WIDTHS[1:])
    variance = 1 / {"in": fan_in, "out": fan_out, "avg": (fan_in + fan_out) / 2}[factor]
    # The input and the gradient at the output both have variance 1.
    backward = np.cumprod(np.append((fan_out * variance)[1:], 1)[::-1])[::-1]
    return {
        "forward": {
            "predicted": np.cumprod(fan_in * variance).tolist(),
            "measured": [layer.std**2 for layer in layers],
        },
        "backward": {
            "predicted": backward.tolist(),
            "measured": [(layer.grad_std or 0) ** 2 for layer in layers],
        },
    }


def run(progress: Progress) -> ExperimentResult:
    """Measure the three factor types, and draw them over the law's prediction."""
    figure, (axes,) = new_figure(1, 2, (11, 4.2), sharey=True)
    results = {}
    summary = []
    for color, factor in zip(COLORS, FACTORS):
        results[factor] = measure_factor(factor)
        errors = []
        for ax, series in zip(axes, results[factor].values()):
            ax.plot(series["predicted"], color=color, label=f'"{factor}", predicted')
            ax.plot(series["measured"], "o", color=color, label=f'"{factor}", measured')
            errors.append(np.abs(np.divide(series["measured"], series["predicted"]) - 1).max())
        summary.append(
            f"{factor:<4} worst gap to the law: {errors[0]:.1%} forward, {errors[1]:.1%} backward"
        )
        progress(1)
    titles = (
        "Variance of the output: times fan_in · Var(w) a layer",
        "Variance of the gradient: times fan_out · Var(w) a layer",
    )
    for ax, title in zip(axes, titles):
        ax.set(yscale="log", xlabel="layer (inputs → outputs)")
        ax.set_title(title, fontsize=11)
        ticks = [f"{i}\n{a}→{b}" for i, (a, b) in enumerate(zip(WIDTHS, WIDTHS[1:]), start=1)]
        ax.set_xticks(range(len(ticks)), ticks, fontsize=8)
    axes[1].legend(frameon=False, title="factor_type", loc="upper left", bbox_to_anchor=(1, 1))
    return ExperimentResult({"variance": results}, figure, summary)

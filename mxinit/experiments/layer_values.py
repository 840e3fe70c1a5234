"""How the activations of a five-layer net are spread, for six choices of weights."""

from __future__ import annotations

from typing import Any, NamedTuple

import mxnet as mx
import numpy as np

from ..initializers.distributions import Normal
from ..initializers.variance import Kaiming, Xavier
from ..mlp import MLP
from ..plot import COLORS, draw_histogram, new_figure
from ..recording.record import record
from ..recording.trace import LayerStats
from .flower import Progress
from .outcome import ExperimentResult


class Case(NamedTuple):
    """One row of the figure."""

    activation: str
    init: mx.init.Initializer
    std: str  # of the weights, as the figure shows it
    effect: str  # what happens to the activations


_XAVIER = Xavier("gaussian", "in", 1)
CASES = {
    "sigmoid-normal-1": Case("sigmoid", Normal(1), "1", "saturates at 0 and 1"),
    "sigmoid-normal-0.01": Case("sigmoid", Normal(0.01), "0.01", "collapses onto 0.5"),
    "sigmoid-xavier": Case("sigmoid", _XAVIER, r"$\sqrt{1/n}$", "keeps its breadth"),
    "relu-normal-0.01": Case("relu", Normal(0.01), "0.01", "vanishes"),
    "relu-xavier": Case("relu", _XAVIER, r"$\sqrt{1/n}$", "fades by √2 a layer"),
    "relu-kaiming": Case("relu", Kaiming(), r"$\sqrt{2/n}$", "holds"),
}
STEPS = len(CASES)


def measure_case(key: str, seed: int = 0) -> list[LayerStats]:
    """The five activations of one case, on 1,000 standard normal inputs."""
    activation = CASES[key].activation
    mx.random.seed(seed)
    net = MLP([100] * 5, activation=activation, use_bias=False)
    net.initialize(CASES[key].init)
    trace = record(net, np.random.RandomState(seed).randn(1000, 100), bins=30, limits=(0, 1))
    return [layer for layer in trace.layers if layer.kind == activation]


def run(progress: Progress) -> ExperimentResult:
    """Measure and draw all six cases."""
    figure, axes = new_figure(len(CASES), 5, (11, 10), sharex=True, sharey="row")
    results: dict[str, Any] = {}
    summary = []
    for row, (key, (activation, _, std, effect)) in zip(axes, CASES.items()):
        layers = measure_case(key)
        results[key] = [_numbers(layer) for layer in layers]
        is_relu = activation == "relu"
        for ax, layer, numbers in zip(row, layers, results[key]):
            draw_histogram(ax, layer, COLORS[0 if is_relu else 1])
            note = f"std {layer.std:.2g}"
            if is_relu:
                first = numbers["counts"][0] / layer.histogram.total
                note += f"\n{first:.0%} in the first bar\n{numbers['above_1']:.1%} above 1"
            ax.text(0.97, 0.97, note, ha="right", va="top", fontsize=9, transform=ax.transAxes)
        # ReLU's bar at zero is cut off, or it would flatten all the others.
        row[0].set_ylim(0, 0.07 if is_relu else row[0].get_ylim()[1] * 1.2)
        row[0].set_ylabel(f"{'ReLU' if is_relu else 'sigmoid'}, std {std}\n{effect}")
        stds = " ".join(f"{layer.std:<8.2g}" for layer in layers)
        summary.append(f"{key:<20} std {stds} {effect.replace('√2', '1.41')}")
        progress(1)
    for number, ax in enumerate(axes[0], start=1):
        ax.set_title(f"layer {number}")
    axes[0, 0].set_xticks([0, 0.5, 1], ["0", "0.5", "1"])
    figure.suptitle("Share of activations in each bin, by the std of the weights (n = 100 inputs)")
    figure.supxlabel("activation")
    return ExperimentResult({"activations": results}, figure, summary)


def _numbers(layer: LayerStats) -> dict[str, Any]:
    return {
        "mean": layer.mean,
        "std": layer.std,
        "counts": layer.histogram.counts.tolist(),
        "above_1": layer.histogram.above / layer.histogram.total,
    }

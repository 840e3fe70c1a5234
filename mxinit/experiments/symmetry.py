"""Why weights have to be random: equal units get equal gradients, and stay equal."""

from __future__ import annotations

import mxnet as mx
import numpy as np

from ..initializers.constant import Constant
from ..initializers.variance import Xavier
from ..plot import COLORS, new_figure
from .flower import Progress, accuracy, descend, flower_net
from .outcome import ExperimentResult

INITS = {"zero": Constant(0), "constant": Constant(0.5), "xavier": Xavier("gaussian", "in", 1)}
_TITLES = ("All 0: nothing moves", "All 0.5: four units act as one", "Xavier: the units part")
RATE = 0.05  # the learning rate
STAGES = 30  # how often the weights are recorded
EVERY = 100  # steps in a stage
STEPS = len(INITS) * STAGES * EVERY


def run(progress: Progress) -> ExperimentResult:
    """Train from zeros, from one constant and from random weights, and follow the four units."""
    figure, ((losses, *panels),) = new_figure(1, 4, (13, 3.5))
    results = {}
    summary = []
    steps = np.arange(STAGES) * EVERY
    for ax, title, (name, init) in zip(panels, _TITLES, INITS.items()):
        mx.random.seed(0)
        net = flower_net(init)
        loss = []
        history = []
        for _ in range(STAGES):
            history.append(net.hidden[0].weight.data().asnumpy())
            loss += descend(net, RATE, EVERY, EVERY, progress)
        spread = float(np.ptp(history[-1], axis=0).max())
        results[name] = {"loss": loss, "accuracy": accuracy(net), "unit_spread": spread}
        summary.append(f"{name:<9} last loss {loss[-1]:.6f}, hidden units differ by {spread:.3g}")
        losses.plot(steps, loss, label=name, color=COLORS[list(INITS).index(name)])
        for unit, width in enumerate((7, 5, 3, 1)):  # nested widths show lines that coincide
            track = [weights[unit, 1] for weights in history]
            shade = ("#CFE3F0", "#7FB8D8", "#0072B2", "black")[unit]
            ax.plot(steps, track, linewidth=width, color=shade, label=f"unit {unit + 1}")
        ax.set(title=title, xlabel="step", ylabel="weight from $x_2$")
        ax.sharey(panels[0])
    losses.set(title="Loss", xlabel="step")
    losses.legend(frameon=False)
    panels[0].legend(frameon=False, ncols=2, loc="upper center")
    return ExperimentResult({"symmetry": results}, figure, summary)

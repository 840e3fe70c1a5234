"""Small weights against Xavier's on the flower data, with a wrong tanh derivative and the right."""

from __future__ import annotations

from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import nn

from ..initializers.distributions import Normal
from ..initializers.variance import Xavier
from ..mlp import MLP
from ..plot import COLORS, new_figure
from .flower import Progress, accuracy, descend, flower, flower_net, predict
from .outcome import ExperimentResult

INITS = {"normal-0.01": Normal(0.01), "xavier": Xavier("gaussian", "in", 1)}
DERIVATIVES = {"reference": "wrong derivative, $a - a^2$", "exact": "right derivative, $1 - a^2$"}
LONG_STEPS = 100_000
LONG_EVERY = 1000  # steps between two recorded losses
SEEDS = 8  # brief runs for each initializer
BRIEF_STEPS = 2000
BRIEF_EVERY = 20  # steps between two recorded losses
BRIEF_RATE = 0.05  # the learning rate
STEPS = 4 * LONG_STEPS + 2 * SEEDS * BRIEF_STEPS


class _MisderivedTanh(nn.Activation):
    """tanh, with the derivative a - a² that the published tables were made with."""

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        held = F.BlockGrad(x)
        a = F.tanh(held)
        return a + (x - held) * (a - a * a)  # the second term is 0, but its gradient is not


def published_net(init: str, derivative: str) -> MLP:
    """The net with the initial weights and the tanh derivative of one column of the loss table."""
    draws = flower()[2]
    net = flower_net([w * 0.01 if init == "normal-0.01" else w / w.shape[1] ** 0.5 for w in draws])
    if derivative == "reference":
        net.hidden[0].act = _MisderivedTanh("tanh")
    return net


def brief_run(init: str, seed: int, progress: Progress) -> dict[str, Any]:
    """A short run from a fresh draw of the initializer, with the right derivative."""
    mx.random.seed(seed)
    net = flower_net(INITS[init])
    loss = descend(net, BRIEF_RATE, BRIEF_STEPS, BRIEF_EVERY, progress)
    return {"seed": seed, "loss": loss, "accuracy": accuracy(net)}


def run(progress: Progress) -> ExperimentResult:
    """The four long runs and the brief ones."""
    figure, (top, bottom) = new_figure(2, 4, (13, 6.8))
    _draw_points(top[0], "The data")
    results: dict[str, Any] = {init: {} for init in INITS}
    summary = []
    boundaries = iter(bottom)
    for ax, (derivative, title) in zip(top[1:], DERIVATIVES.items()):
        for color, init in zip(COLORS[2:], INITS):
            net = published_net(init, derivative)
            curve = descend(net, 0.001, LONG_STEPS, LONG_EVERY, progress)
            loss = curve[:: 10_000 // LONG_EVERY]
            score = accuracy(net)
            results[init][derivative] = {"loss": loss, "accuracy": score}
            ax.plot(np.arange(len(curve)) * LONG_EVERY / 1000, curve, color=color, label=init)
            _draw_boundary(next(boundaries), net, f"{init}, {title.split(',')[0]}: {score:.1%}")
            summary.append(
                f"{init:<12} {derivative:<10} loss {loss[0]:.6f} -> {loss[-1]:.6f}, "
                f"accuracy {score:.2%}"
            )
        ax.set(title=title.capitalize(), xlabel="thousand steps at learning rate 0.001")

    seeds = {init: [brief_run(init, seed, progress) for seed in range(SEEDS)] for init in INITS}
    for color, (init, runs) in zip(COLORS[2:], seeds.items()):
        for brief in runs:
            steps = np.arange(0, BRIEF_STEPS, BRIEF_EVERY)
            top[3].plot(steps, brief["loss"], color=color, linewidth=0.9)
        finals = [brief["loss"][-1] for brief in runs]
        summary.append(
            f"{init:<12} {SEEDS} seeds    last loss {min(finals):.3f} to {max(finals):.3f}"
        )
    top[3].set(
        title=f"Right derivative, {SEEDS} fresh draws",
        xlabel=f"steps at learning rate {BRIEF_RATE}",
    )
    for ax in top[1:]:
        ax.set(ylim=(0.3, 0.8), ylabel="loss")
    top[1].legend(frameon=False, loc="upper right")
    summary.append("'reference' has the tutorial's wrong tanh derivative; 'exact' the right one.")
    return ExperimentResult({"training": results, "training_seeds": seeds}, figure, summary)


def _draw_points(ax: Any, title: str) -> None:
    points, classes, _ = flower()
    ax.scatter(*points.T, c=[COLORS[int(c)] for c in classes], s=9, linewidths=0)
    ax.set(aspect="equal", xlim=(-5, 5), ylim=(-5, 5), xlabel="$x_1$", ylabel="$x_2$")
    ax.set_title(title, fontsize=11)


def _draw_boundary(ax: Any, net: MLP, title: str) -> None:
    side = np.linspace(-5, 5, 300)
    x, y = np.meshgrid(side, side)
    logits = predict(net, np.column_stack([x.ravel(), y.ravel()])).reshape(x.shape)
    ax.contourf(x, y, logits, [-1e9, 0, 1e9], colors=COLORS[:2], alpha=0.18)
    _draw_points(ax, title)

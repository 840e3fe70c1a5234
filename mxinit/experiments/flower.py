"""The flower data set, and full-batch training of a small net on it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import mxnet as mx
import numpy as np

from ..initializers.constant import Constant
from ..mlp import MLP

Progress = Callable[[int], Any]


def flower() -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """400 points on eight petals, their two classes, and standard normal weights for the net.

    The weights continue the data's random stream, as they did for the published tables.
    """
    stream = np.random.RandomState(1)
    points = []
    for half in (0, 1):
        angle = np.linspace(3.12 * half, 3.12 * (half + 1), 200) + 0.2 * stream.randn(200)
        radius = 4 * np.sin(4 * angle) + 0.2 * stream.randn(200)
        points.append(np.column_stack([radius * np.sin(angle), radius * np.cos(angle)]))
    return np.vstack(points), np.repeat([0.0, 1.0], 200), [stream.randn(4, 2), stream.randn(1, 4)]


def flower_net(init: mx.init.Initializer | list[np.ndarray]) -> MLP:
    """2 inputs, 4 tanh units and 1 logit, from an initializer or from the two weight matrices."""
    net = MLP([4], 1, "tanh", dtype="float64")
    if isinstance(init, list):
        net.hidden.initialize(Constant(init[0]))
        net.output.initialize(Constant(init[1]))
    else:
        net.initialize(init)
    predict(net, np.zeros((1, 2)))  # resolves the deferred shapes
    return net


def predict(net: MLP, points: np.ndarray) -> np.ndarray:
    """The logit of class 1 at each point."""
    return net(mx.nd.array(points, dtype="float64")).asnumpy()[:, 0]


def accuracy(net: MLP) -> float:
    """The share of the flower's points that `net` gets right."""
    points, classes, _ = flower()
    return float(np.mean((predict(net, points) > 0) == classes))


def descend(net: MLP, rate: float, steps: int, every: int, progress: Progress) -> list[float]:
    """Train `net` by gradient descent. Returns the loss before every `every`-th step.

    The block is bound as an executor: `gluon.Trainer` would take several times as long, nearly
    all of it in Python.
    """
    points, classes, _ = flower()
    logit = net(mx.sym.var("data"))
    label = mx.sym.var("label")
    loss = mx.sym.mean(mx.sym.Activation(logit, act_type="softrelu") - label * logit)
    weights = {name: param.data() for name, param in net.collect_params().items()}
    gradients = {name: array.zeros_like() for name, array in weights.items()}
    inputs = {
        "data": mx.nd.array(points, dtype="float64"),
        "label": mx.nd.array(classes[:, None], dtype="float64"),
    }
    executor = mx.sym.make_loss(loss).bind(mx.cpu(), {**inputs, **weights}, gradients)
    pairs = [array for name in weights for array in (weights[name], gradients[name])]
    count = len(weights)
    settings = {"lrs": [rate] * count, "wds": [0] * count, "num_weights": count}

    losses = []
    for step in range(steps):
        executor.forward(is_train=True)
        if step % every == 0:
            losses.append(float(executor.outputs[0].asscalar()))
        executor.backward()
        mx.nd.multi_sgd_update(*pairs, out=list(weights.values()), **settings)
        if step % 100 == 99:
            executor.outputs[0].wait_to_read()  # keeps the engine's queue short
            progress(100)
    return losses

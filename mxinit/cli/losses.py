"""The loss that a command is told to use, or that a symbol ends in."""

from __future__ import annotations

import re
from functools import partial

import mxnet as mx
from mxnet import gluon
from mxnet.ndarray import NDArray

from ..errors import choice
from ..graph.nodes import Node
from ..training.objective import Loss

LOSSES = {
    "softmax_ce": gluon.loss.SoftmaxCELoss,
    "sigmoid_bce": gluon.loss.SigmoidBCELoss,
    "l2": gluon.loss.L2Loss,
    "l1": gluon.loss.L1Loss,
    "huber": gluon.loss.HuberLoss,
    "hinge": gluon.loss.HingeLoss,
    "squared_hinge": gluon.loss.SquaredHingeLoss,
    "logistic": gluon.loss.LogisticLoss,
    "kl_div": gluon.loss.KLDivLoss,
}
_OTHER_NAMES = {
    "softmax_ce": "ce softmax crossentropy softmaxcrossentropy softmaxoutput",
    "sigmoid_bce": "bce sigmoid sigmoidbinarycrossentropy logisticregressionoutput",
    "l2": "mse linearregressionoutput",
    "l1": "mae maeregressionoutput",
}


def loss_named(text: str) -> Loss:
    """By our name, Gluon's class name, or a common abbreviation."""
    word = re.sub(r"[-_ ]|loss$", "", text.lower())
    for name, loss in LOSSES.items():
        if word in (name.replace("_", ""), *_OTHER_NAMES.get(name, "").split()):
            return loss()
    return LOSSES[choice("loss", text, LOSSES)]()


def loss_of(layer: Node) -> Loss:
    """The loss whose gradient a loss layer gives."""
    if layer.op in ("SoftmaxOutput", "SVMOutput"):
        return partial(_class_loss, layer)
    return loss_named(layer.op)


def _class_loss(layer: Node, output: NDArray, label: NDArray) -> NDArray:
    if layer.flag("multi_output"):
        output = mx.nd.transpose(output, (0, *range(2, output.ndim), 1))
        if label.size == output.size:
            label = mx.nd.transpose(label, (0, *range(2, label.ndim), 1))
    scores = output.reshape(-1, output.shape[-1])
    if label.size == scores.size:  # the chance of each class
        return -(scores.log_softmax() * label.reshape(scores.shape)).sum(axis=1)
    label = label.reshape(-1).astype(scores.dtype)
    if layer.op == "SVMOutput":
        signs = mx.nd.one_hot(label, scores.shape[1], 1, -1, dtype=scores.dtype)
        hinge = (layer.number("margin", 1) - signs * scores).relu()
        return (hinge if layer.flag("use_linear") else hinge**2).sum(axis=1)
    losses = -scores.log_softmax().pick(label)
    if not layer.flag("use_ignore"):
        return losses
    used = label != layer.number("ignore_label", -1)
    return losses * used / used.mean().clip(1 / used.size, 1)

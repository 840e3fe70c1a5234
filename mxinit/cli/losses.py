"""The loss that a command is told to use."""

from __future__ import annotations

import re

from mxnet import gluon

from ..errors import choice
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
    """The loss for a key of `LOSSES`, a Gluon class name, or a common abbreviation."""
    word = re.sub(r"[-_ ]|loss$", "", text.lower())
    for name, loss in LOSSES.items():
        if word in (name.replace("_", ""), *_OTHER_NAMES.get(name, "").split()):
            return loss()
    return LOSSES[choice("loss", text, LOSSES)]()

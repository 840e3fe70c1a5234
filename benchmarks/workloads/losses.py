"""Each loss, with that of the best constant output on held-out labels."""

import mxinit  # noqa: F401  (before mxnet, for Python 3.12)

import mxnet as mx
import numpy as np
from mxnet import gluon

from .workload import binary_entropy, class_entropy, gaussian_entropy, squared_error


def poisson_loss(log_rate, count):
    return (log_rate.exp() - count * log_rate).mean(axis=1) + 1


def poisson_constant(labels, held_out):
    return np.mean(labels.mean() - held_out * np.log(labels.mean())) + 1


QUANTILES = (0.1, 0.5, 0.9)


def pinball_loss(quantiles, future):
    miss, levels = future.expand_dims(2) - quantiles, mx.nd.array(QUANTILES)
    return mx.nd.maximum(levels * miss, (levels - 1) * miss).mean(axis=(1, 2))


def pinball_constant(labels, held_out):
    miss, levels = held_out[..., None] - np.quantile(labels, QUANTILES), np.array(QUANTILES)
    return np.maximum(levels * miss, (levels - 1) * miss).mean()


def cross_entropy_with_chances(log_chances, chances):
    return -(chances * log_chances).sum(axis=1)


def chances_constant(labels, held_out):
    return -(held_out * np.log(labels.mean(axis=0))).sum(axis=1).mean()


def hinge_constant(labels, held_out):
    return np.mean((1 - labels.mean() * held_out) ** 2)


def huber_constant(labels, held_out):
    miss = np.abs(held_out - np.median(labels))
    return np.where(miss > 1, miss - 0.5, miss**2 / 2).mean()


def focal_loss(logits, tags):
    margins = logits * (2 * tags - 1)
    return (mx.nd.sigmoid(-margins) ** 2 * mx.nd.Activation(-margins, "softrelu")).mean(axis=1)


def focal_constant(labels, held_out):
    def loss(tags, chance):
        return -tags * (1 - chance) ** 2 * np.log(chance) - (1 - tags) * chance**2 * np.log1p(
            -chance
        )

    chances = np.linspace(0.01, 0.99, 99)
    return loss(held_out.mean(), chances[loss(labels.mean(), chances).argmin()])


def absolute_constant(labels, held_out):
    return np.abs(held_out - np.median(labels)).mean()


def smoothed_entropy(logits, label):
    chances = mx.nd.one_hot(label, logits.shape[1], 0.91, 0.01)
    return -(chances * logits.log_softmax()).sum(axis=1)


def smoothed_constant(labels, held_out):
    def chances(classes):
        return 0.9 * np.bincount(classes.astype(int)) / len(classes) + 0.01

    return -chances(held_out) @ np.log(chances(labels))


CLASSES = gluon.loss.SoftmaxCELoss(), class_entropy
TAGS = gluon.loss.SigmoidBCELoss(), binary_entropy
VALUES = gluon.loss.L2Loss(), squared_error
OWN = None, gaussian_entropy
COUNTS = poisson_loss, poisson_constant
PINBALL = pinball_loss, pinball_constant
CHANCES = cross_entropy_with_chances, chances_constant
MARGINS = gluon.loss.SquaredHingeLoss(), hinge_constant
HUBER = gluon.loss.HuberLoss(), huber_constant
FOCAL = focal_loss, focal_constant
MEDIANS = gluon.loss.L1Loss(), absolute_constant
SMOOTHED = smoothed_entropy, smoothed_constant

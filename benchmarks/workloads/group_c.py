"""The nets of group C, on which only `diagnose` was tuned."""

import mxinit  # noqa: F401  (before mxnet, for Python 3.12)

import numpy as np
from mxnet import gluon
from mxnet.gluon import nn

from .nets import Residual, chain, conv, dense


def apply(function):
    return nn.HybridLambda(function)


def swapped(first, second):
    return apply(lambda F, x: F.swapaxes(x, first, second))


def reshaped(*shape):
    return apply(lambda F, x: F.reshape(x, shape))


def mean_over(axis):
    return apply(lambda F, x: F.mean(x, axis))


def centred():
    """Takes the level off the waves."""
    return apply(lambda F, x: x - 5)


def distinct_ids():
    """Numbers the items after the 24 users, so that one embedding serves both."""
    return apply(lambda F, x: F.broadcast_add(x, F.reshape(24 * F.arange(2), (1, 2))))


def per_position(units, activation=None):
    return nn.Dense(units, activation, flatten=False)


class Growing(nn.HybridSequential):
    def hybrid_forward(self, F, x):
        return F.concat(x, super().hybrid_forward(F, x))


def densenet(depth, norm):
    def layer():
        before = [nn.BatchNorm()] * norm
        return chain(*before, nn.Activation("relu"), conv(8, None), kind=Growing)

    layers = (layer() for _ in range(depth))
    return chain(conv(8, None), nn.AvgPool2D(), *layers, nn.Activation("relu"), nn.Dense(10))


def mobilenet(depth, norm):
    def bent(layer):
        relu6 = apply(lambda F, x: F.clip(x, 0, 6))
        return chain(layer, nn.BatchNorm(), relu6) if norm else chain(layer, nn.Swish())

    pairs = (chain(bent(conv(16, None, groups=16)), bent(nn.Conv2D(16, 1))) for _ in range(depth))
    return chain(bent(conv(16, None, strides=2)), *pairs, nn.Dense(10))


def mixer(depth, width=16):
    """The rows of a digit are its tokens."""

    def mlp(units):
        return chain(per_position(32), nn.GELU(), per_position(units))

    net = chain(reshaped(0, 8, 8), per_position(width))
    for _ in range(depth):
        net.add(chain(nn.LayerNorm(), swapped(1, 2), mlp(8), swapped(1, 2), kind=Residual))
        net.add(chain(nn.LayerNorm(), mlp(width), kind=Residual))
    net.add(nn.LayerNorm(), apply(lambda F, x: F.mean(x, axis=1)), nn.Dense(10))
    return net


def causal(channels, dilation, activation=None):
    layer = nn.Conv1D(channels, 2, padding=dilation, dilation=dilation, activation=activation)
    return chain(layer, apply(lambda F, x: F.slice_axis(x, axis=2, begin=0, end=-dilation)))


def wavenet(width=16):
    def gate(F, x):
        value, opening = F.split(x, 2, axis=1)
        return F.tanh(value) * F.sigmoid(opening)

    blocks = (
        chain(causal(2 * width, dilation), apply(gate), nn.Conv1D(width, 1), kind=Residual)
        for dilation in (1, 2, 4)
    )
    first, last = (swapped(1, 2) for _ in range(2))
    return chain(nn.Embedding(27, width), first, *blocks, last, per_position(27))


def temporal_convolutions():
    layers = (causal(16, dilation, "relu") for dilation in (1, 2, 4, 8))
    latest = apply(lambda F, x: F.slice_axis(x, axis=2, begin=-1, end=None))
    return chain(apply(lambda F, x: F.expand_dims(x - 5, 1)), *layers, latest, nn.Dense(4))


class Recommender(nn.HybridBlock):
    """Scores a user and an item from the product of their vectors, or else from both."""

    def __init__(self, is_product):
        super().__init__()
        self.users, self.items = nn.Embedding(24, 8), nn.Embedding(24, 8)
        self.score, self.is_product = dense(0 if is_product else 3, 1), is_product

    def hybrid_forward(self, F, pairs):
        users, items = F.split(pairs, 2, axis=1, squeeze_axis=True)
        users, items = self.users(users), self.items(items)
        return self.score(users * items if self.is_product else F.concat(users, items))


class Highway(nn.HybridBlock):
    def __init__(self, width, activation):
        super().__init__()
        self.change, self.gate = nn.Dense(width, activation), nn.Dense(width, "sigmoid")

    def hybrid_forward(self, F, x):
        gate = self.gate(x)
        return gate * self.change(x) + (1 - gate) * x


def highway(depth, outputs, activation, width=32):
    layers = (Highway(width, activation) for _ in range(depth))
    return chain(nn.Dense(width, activation), *layers, nn.Dense(outputs))


def deep_sets():
    points = (per_position(32, "relu") for _ in range(3))
    return chain(*points, apply(lambda F, x: F.max(x, axis=1)), *dense(1, 4))


class GraphConvolution(nn.HybridBlock):
    """Over a chain of eight nodes."""

    def __init__(self, units):
        super().__init__()
        near = np.abs(np.subtract.outer(*[np.arange(8)] * 2)) < 2
        self.edges = self.params.get_constant("edges", near / near.sum(axis=0))
        self.layer = per_position(units, "relu")

    def hybrid_forward(self, F, x, edges):
        return self.layer(F.swapaxes(F.dot(F.swapaxes(x, 1, 2), edges), 1, 2))


def graph_network(depth):
    layers = (GraphConvolution(24) for _ in range(depth))
    return chain(reshaped(0, 8, 8), *layers, nn.Dense(10))


def elman(depth, activation, bidirectional):
    """Reads a digit row by row, and gives its class after the last."""
    layer = gluon.rnn.RNN(32, depth, activation, "NTC", bidirectional=bidirectional)
    rows = reshaped(0, 8, 8)
    latest = apply(lambda F, x: F.slice_axis(x, axis=1, begin=-1, end=None))
    return chain(rows, layer, latest, nn.Dense(10))

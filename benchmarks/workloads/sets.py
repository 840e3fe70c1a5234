"""Nets on sets and graphs."""

import mxinit  # noqa: F401  (before mxnet, for Python 3.12)

import numpy as np
from mxnet.gluon import nn

from . import data
from .losses import (
    CLASSES,
)
from .nets import (
    Joined,
    Residual,
    apply,
    chain,
    dense,
    mean_over,
    normalized,
    per_position,
    repeated,
    reshaped,
    swapped,
)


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


class AttentionPool(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.score = chain(per_position(16, "tanh"), per_position(1))

    def hybrid_forward(self, F, x):
        return F.sum(F.broadcast_mul(x, F.softmax(self.score(x), axis=1)), axis=1)


def attention_pooling(depth):
    return chain(*(per_position(24, "relu") for _ in range(depth)), AttentionPool(), nn.Dense(4))


def pairs_of_points(F, x):
    """Each of six points beside each other one."""
    x = F.slice_axis(x, axis=1, begin=0, end=6)
    return F.concat(F.repeat(x, 6, axis=1), F.tile(x, (1, 6, 1)), dim=2)


def relation_network(depth):
    relations = repeated(depth, lambda: per_position(16, "relu"))
    return chain(apply(pairs_of_points), relations, mean_over(1), *dense(1, 4, width=24))


def graph_attention(depth):
    def join(F, _, values, own, other):
        scores = F.LeakyReLU(F.broadcast_add(own, F.swapaxes(other, 1, 2)))
        return F.LeakyReLU(values + F.batch_dot(F.softmax(scores), values), act_type="elu")

    layers = repeated(depth, lambda: Joined(join, per_position(16), *map(per_position, (1, 1))))
    return chain(reshaped(0, 8, 8), layers, nn.Dense(10))


def pointnet(depth):
    shared = repeated(depth, lambda: normalized(nn.Conv1D(12, 1)))
    return chain(swapped(1, 2), shared, nn.GlobalMaxPool1D(), *dense(1, 4, width=24))


def vlad(depth):
    """The points' offsets are summed for each of four soft clusters."""

    def join(F, x, shares, offsets):
        return F.batch_dot(F.softmax(shares), offsets, transpose_a=True) / 3

    local = repeated(depth, lambda: per_position(12, "relu"))
    return chain(local, Joined(join, per_position(4), per_position(12)), nn.Dense(4))


def graph_isomorphism(depth):
    """The rows of a digit are the nodes of a path, and each adds up its neighbours."""
    neighbours = chain(swapped(1, 2), nn.AvgPool1D(3, 1, 1), swapped(1, 2))
    update = lambda: chain(per_position(16, "relu"), per_position(16, "relu"))  # noqa: E731
    layers = repeated(depth, lambda: chain(chain(neighbours, kind=Residual), update()))
    return chain(reshaped(0, 8, 8), layers, nn.Dense(10))


def equivariant_sets(depth):
    def layer():
        pooled = chain(apply(lambda F, x: F.max(x, 1, True)), per_position(12))
        return Joined(
            lambda F, _, x, top: F.tanh(F.broadcast_sub(x, top)), per_position(12), pooled
        )

    return chain(repeated(depth, layer), apply(lambda F, x: F.max(x, 1)), nn.Dense(4))


FAMILIES = {
    "attention pooling": (data.point_clouds, CLASSES, attention_pooling, (2,), (3,)),
    "relation network": (data.point_clouds, CLASSES, relation_network, (2,), (3,)),
    "graph attention": (data.digits, CLASSES, graph_attention, (1,), (2,)),
    "PointNet": (data.point_clouds, CLASSES, pointnet, (1,), (2,)),
    "VLAD": (data.point_clouds, CLASSES, vlad, (1,), (2,)),
    "GIN": (data.digits, CLASSES, graph_isomorphism, (1,), (2,)),
    "equivariant sets": (data.point_clouds, CLASSES, equivariant_sets, (1,), (3,)),
}

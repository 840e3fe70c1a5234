"""The nets of group F, on which only `diagnose` was tuned."""

import mxinit  # noqa: F401  (before mxnet, for Python 3.12)

import numpy as np
from mxnet.gluon import nn

from .group_c import apply, centred, distinct_ids, per_position, reshaped, swapped
from .group_d import side_by_side
from .nets import Attention, Residual, chain, conv, dense, normalized


class Joined(nn.HybridBlock):
    """`join(F, x, *outputs)`, of blocks that all read x."""

    def __init__(self, join, *blocks):
        super().__init__()
        self.join, self.blocks = join, chain(*blocks)

    def hybrid_forward(self, F, x):
        return self.join(F, x, *(block(x) for block in self.blocks))


def deep_fm(depth):
    """A factorization machine and a deep net share the embeddings."""

    def join(F, vectors, deep):
        return deep + F.sum(F.sum(vectors, axis=1) ** 2 - F.sum(vectors**2, axis=1), 1, True) / 2

    return chain(distinct_ids(), nn.Embedding(48, 6), Joined(join, dense(depth, 1, width=32)))


def resnext(depth, norm):
    def bent(layer):
        return normalized(layer) if norm else chain(layer, nn.Activation("relu"))

    def block():
        layers = bent(nn.Conv2D(8, 1)), bent(conv(8, None, groups=2)), nn.Conv2D(16, 1)
        return chain(chain(*layers, kind=Residual), nn.Activation("relu"))

    return chain(conv(16, strides=2), *(block() for _ in range(depth)), nn.Dense(10))


def vision_transformer(depth):
    def block():
        wide = per_position(32), nn.GELU(), per_position(16)
        branches = [Attention(16)], wide
        return chain(*(chain(nn.LayerNorm(), *branch, kind=Residual) for branch in branches))

    patches = nn.Conv2D(16, 4, 4), reshaped(0, 0, -1), swapped(1, 2)
    return chain(*patches, *(block() for _ in range(depth)), nn.Dense(10))


def spatial_attention(depth):
    def block():
        summary = apply(lambda F, x: F.concat(F.mean(x, 1, True), F.max(x, 1, True)))
        mask = chain(summary, conv(1, "sigmoid"))
        return chain(conv(), Joined(lambda F, x, mask: F.broadcast_mul(x, mask), mask))

    return chain(conv(strides=2), *(block() for _ in range(depth)), nn.Dense(10))


def gaussian_units(depth):
    bump = (chain(nn.Dense(48), apply(lambda F, x: F.exp(-(x**2)))) for _ in range(depth))
    return chain(*bump, nn.Dense(1))


def pyramid(depth):
    """As in an FPN, a coarse level is enlarged and added to a fine one."""
    coarse = chain(conv(strides=2), *(conv() for _ in range(depth)), nn.Conv2D(8, 1))

    def join(F, _, lateral, coarse):
        return lateral + F.repeat(F.repeat(coarse, 2, axis=2), 2, axis=3)

    return chain(conv(), Joined(join, nn.Conv2D(8, 1), coarse), conv(1, None))


def dueling(depth):
    def join(F, _, value, advantage):
        return F.broadcast_add(advantage, value - F.mean(advantage, 1, True))

    streams = Joined(join, dense(1, 1, width=32), dense(1, 4, width=32))
    return chain(centred(), *dense(depth, 1)[:-1], streams)


def memory_network(hops):
    def hop():
        return chain(nn.Dense(16, use_bias=False), apply("softmax"), nn.Dense(24), kind=Residual)

    return chain(nn.Dense(24), *(hop() for _ in range(hops)), *dense(1, 6, width=32))


def hypernetwork(depth):
    """One net makes the weights with which the features of another are read."""

    def join(F, _, features, weights):
        return F.sum(F.broadcast_mul(F.reshape(weights, (0, 6, 8)), F.expand_dims(features, 1)), 2)

    return Joined(join, nn.Dense(8, "tanh"), dense(depth, 48, width=32))


def soft_forest(depth):
    """Each of twelve trees has three soft splits, and so eight leaves."""

    def leaves(F, x):
        chances = F.ones_like(F.slice_axis(x, axis=2, begin=0, end=1))
        for split in F.split(x, 3, axis=2):
            chances = F.concat(*(F.broadcast_mul(chances, p) for p in (split, 1 - split)), dim=2)
        return chances

    splits = nn.Dense(36, "sigmoid"), reshaped(0, 12, 3), apply(leaves)
    return chain(*dense(depth, 1, width=32)[:-1], *splits, nn.Dense(10))


def reversible(depth):
    def coupling():
        half = apply(lambda F, x: F.slice_axis(x, axis=1, begin=0, end=10))

        def join(F, x, shift):
            first, second = F.split(x, 2, axis=1)
            return F.concat(second + shift, first)

        return Joined(join, chain(half, dense(1, 10, width=32)))

    return chain(*(coupling() for _ in range(depth)), nn.Dense(6))


def volumes(depth):
    layers = (nn.Conv3D(8, 2, activation="relu") for _ in range(depth))
    return chain(reshaped(0, 1, 4, 4, 4), *layers, *dense(1, 10, width=32))


class MinimalGatedUnit(nn.HybridBlock):
    def __init__(self, steps, width=24):
        super().__init__()
        self.steps, self.first = steps, nn.Dense(width, "tanh")
        self.forget, self.news = nn.Dense(width, "sigmoid"), nn.Dense(width, "tanh")

    def hybrid_forward(self, F, x):
        first, *others = F.split(F.flatten(x), self.steps, axis=1)
        state = self.first(first)
        for piece in others:
            forget = self.forget(F.concat(piece, state))
            state = (1 - forget) * state + forget * self.news(F.concat(piece, forget * state))
        return state


def minimal_gated(steps):
    return chain(MinimalGatedUnit(steps), nn.Dense(10))


def fourier_features(depth):
    def waves(F, x):
        return F.concat(*(wave(x * k) for k in (0.5, 1, 2) for wave in (F.sin, F.cos)))

    return chain(apply(waves), *dense(depth, 1, width=48))


def low_rank(depth):
    pairs = (chain(nn.Dense(12, use_bias=False), nn.Dense(64, "relu")) for _ in range(depth))
    return chain(*pairs, nn.Dense(10))


def pointer(depth):
    """Scores each position beside the mean of all."""
    context = apply(lambda F, x: F.broadcast_like(F.mean(x, 1, True), x))
    both = Joined(lambda F, x, context: F.concat(x, context, dim=2), context)
    layers = (per_position(24, "tanh") for _ in range(depth))
    return chain(nn.Embedding(20, 12), both, *layers, per_position(1), nn.Flatten())


def tabnet(steps):
    """Each step masks the features, and the steps' decisions are summed."""

    def step():
        mask = chain(nn.Dense(20), apply("softmax"))
        masked = Joined(lambda F, x, mask: 20 * x * mask, mask)
        return chain(masked, normalized(nn.Dense(32)))

    total = Joined(lambda F, _, *decisions: F.add_n(*decisions), *(step() for _ in range(steps)))
    return chain(total, nn.Dense(6))


def alexnet(depth):
    local = apply(lambda F, x: F.LRN(x, nsize=5))
    top = (chain(nn.Dense(48, "relu"), nn.Dropout(0.2)) for _ in range(depth))
    return chain(conv(), local, nn.MaxPool2D(3, 2), conv(16), *top, nn.Dense(10))


def concatenated_relu(depth):
    both = (apply(lambda F, x: F.relu(F.concat(x, -x))) for _ in range(depth))
    return chain(*(chain(nn.Dense(24), signs) for signs in both), nn.Dense(6))


def count_model(depth):
    """The logarithm of a Poisson rate, from parallel layers of several widths."""
    layers = (side_by_side(*(nn.Dense(8 * n, "softsign") for n in (1, 3))) for _ in range(depth))
    return chain(*layers, nn.Dense(1))


def poisson_loss(log_rate, count):
    return (log_rate.exp() - count * log_rate).mean(axis=1) + 1


def poisson_constant(labels, held_out):
    return np.mean(labels.mean() - held_out * np.log(labels.mean())) + 1

"""The nets of group G, on which only `diagnose` was tuned."""

import mxinit  # noqa: F401  (before mxnet, for Python 3.12)

import mxnet as mx
import numpy as np
from mxnet.gluon import nn

from .group_c import apply, centred, distinct_ids, mean_over, per_position, reshaped, swapped
from .group_d import side_by_side
from .group_f import Joined
from .nets import Attention, Residual, chain, conv, dense, normalized

QUANTILES = (0.1, 0.5, 0.9)


def repeated(depth, block):
    return chain(*(block() for _ in range(depth)))


def summed(*branches):
    return Joined(lambda F, _, *outputs: F.add_n(*outputs), *branches)


def rows_as_tokens(width=16):
    return chain(reshaped(0, 8, 8), per_position(width))


def pairs_of_points(F, x):
    """Each of six points beside each other one."""
    x = F.slice_axis(x, axis=1, begin=0, end=6)
    return F.concat(F.repeat(x, 6, axis=1), F.tile(x, (1, 6, 1)), dim=2)


def ghostnet(depth):
    def block():
        cheap = Joined(lambda F, x, ghost: F.concat(x, ghost), conv(4, groups=4))
        return chain(nn.Conv2D(4, 1, activation="relu"), cheap)

    return chain(conv(strides=2), repeated(depth, block), nn.Dense(10))


def repvgg(depth):
    def block():
        branches = (chain(x, nn.BatchNorm()) for x in (conv(8, None), nn.Conv2D(8, 1)))
        return chain(summed(*branches, nn.BatchNorm()), nn.Activation("relu"))

    return chain(conv(strides=2), repeated(depth, block), nn.Dense(10))


def poolformer(depth):
    def block():
        pooled = chain(swapped(1, 2), nn.AvgPool1D(3, 1, 1), swapped(1, 2))
        mixing = [Joined(lambda F, x, pooled: pooled - x, pooled)]
        wide = [per_position(32, "relu"), per_position(16)]
        return chain(*(chain(nn.LayerNorm(), *x, kind=Residual) for x in (mixing, wide)))

    return chain(rows_as_tokens(), repeated(depth, block), nn.Dense(10))


def gmlp(depth):
    def block():
        gate = chain(per_position(16, "relu"), swapped(1, 2), per_position(8), swapped(1, 2))
        gated = Joined(lambda F, _, x, gate: x * (1 + gate), per_position(16, "relu"), gate)
        return chain(nn.LayerNorm(), gated, per_position(16), kind=Residual)

    return chain(rows_as_tokens(), repeated(depth, block), nn.Dense(10))


def linear_attention(depth):
    def join(F, x, queries, keys, values):
        summary = F.batch_dot(keys, values, transpose_a=True)
        weight = F.sum(F.broadcast_mul(queries, F.sum(keys, 1, True)), 2, True)
        return x + F.broadcast_div(F.batch_dot(queries, summary), weight + 1e-3)

    def block():
        return Joined(join, *(per_position(8, "softrelu") for _ in range(2)), per_position(16))

    return chain(rows_as_tokens(), repeated(depth, block), *dense(1, 10, width=32))


def perceiver(depth):
    """Four latent vectors read the words, and then each other."""

    def join(F, _, scores, values):
        return F.batch_dot(F.softmax(scores, axis=1), values, transpose_a=True)

    reading = Joined(join, per_position(4), per_position(16))
    latent = repeated(depth, lambda: chain(nn.LayerNorm(), Attention(16), kind=Residual))
    return chain(nn.Embedding(100, 16), reading, latent, nn.Dense(5))


def network_in_network(depth):
    local = repeated(depth, lambda: nn.Conv2D(24, 1, activation="relu"))
    first = nn.Conv2D(24, 5, 2, 1, activation="relu")
    return chain(first, local, nn.Conv2D(10, 1), nn.GlobalAvgPool2D(), nn.Flatten())


def atrous_pyramid(depth):
    rates = (nn.Conv2D(4, 3, padding=n, dilation=n, activation="relu") for n in (1, 2))
    return chain(repeated(depth, lambda: conv(4)), side_by_side(*rates), nn.Conv2D(1, 1))


def hourglass(depth):
    enlarged = apply(lambda F, x: F.repeat(F.repeat(x, 2, axis=2), 2, axis=3))
    return chain(conv(4), nn.MaxPool2D(), repeated(depth, conv), enlarged, conv(1, None))


def noise_subtraction(depth):
    noise = chain(repeated(depth, lambda: conv(4)), conv(1, None))
    return Joined(lambda F, x, noise: x - noise, noise)


class IndependentRecurrence(nn.HybridBlock):
    """As in an IndRNN, each unit sees only its own past."""

    def __init__(self, width=24):
        super().__init__()
        self.news, self.past = per_position(width), nn.Conv1D(width, 1, groups=width)

    def hybrid_forward(self, F, x):
        states = []
        for piece in F.split(F.swapaxes(self.news(x), 1, 2), 4, axis=2):
            states.append(F.relu(piece + self.past(states[-1]) if states else piece))
        return F.swapaxes(F.concat(*states, dim=2), 1, 2)


def independent_recurrence(depth):
    last = apply(lambda F, x: F.slice_axis(x, axis=1, begin=3, end=4))
    return chain(reshaped(0, 4, 16), repeated(depth, IndependentRecurrence), last, nn.Dense(10))


def trend_and_season(depth):
    def level(F, x):
        return F.mean(x, 1, True)

    season = chain(apply(lambda F, x: F.broadcast_sub(x, level(F, x))), dense(depth, 4, width=48))
    return summed(season, chain(apply(lambda F, x: level(F, x) - 5), nn.Dense(4)))


def quantile_forecaster(depth):
    return chain(centred(), *dense(depth, 12, width=48), reshaped(0, 4, 3))


def pinball_loss(quantiles, future):
    miss, levels = future.expand_dims(2) - quantiles, mx.nd.array(QUANTILES)
    return mx.nd.maximum(levels * miss, (levels - 1) * miss).mean(axis=(1, 2))


def pinball_constant(labels, held_out):
    miss, levels = held_out[..., None] - np.quantile(labels, QUANTILES), np.array(QUANTILES)
    return np.maximum(levels * miss, (levels - 1) * miss).mean()


def wide_and_deep(depth):
    return summed(nn.Dense(6), dense(depth, 6, width=48))


def autoint(depth):
    """The embeddings of a user and an item attend to each other."""
    layers = repeated(depth, lambda: chain(Attention(16), kind=Residual))
    return chain(distinct_ids(), nn.Embedding(48, 16), layers, *dense(1, 1, width=32))


def relation_network(depth):
    relations = repeated(depth, lambda: per_position(16, "relu"))
    return chain(apply(pairs_of_points), relations, mean_over(1), *dense(1, 4, width=24))


def kolmogorov_arnold(depth):
    """Each edge is a learned curve: a sum of five fixed bumps."""

    def bumps(F, x):
        return F.concat(*(F.exp(-((x - centre) ** 2)) for centre in range(-2, 3)))

    layers = repeated(depth, lambda: chain(apply(bumps), nn.Dense(12)))
    return chain(layers, apply(bumps), nn.Dense(1))


class Polynomial(nn.HybridBlock):
    """Each layer multiplies the state by a new linear map of the input."""

    def __init__(self, degree):
        super().__init__()
        self.maps, self.last = repeated(degree, lambda: nn.Dense(48)), nn.Dense(6)

    def hybrid_forward(self, F, x):
        state, *factors = (layer(x) for layer in self.maps)
        for factor in factors:
            state = state + state * factor / 2
        return self.last(state)


def state_space(depth):
    """A long causal filter for each channel, behind a gate."""

    def block():
        causal = apply(lambda F, x: F.slice_axis(x, axis=2, begin=0, end=12))
        memory = nn.Conv1D(16, 6, padding=5, groups=16), causal
        filtered = chain(per_position(16), swapped(1, 2), *memory, swapped(1, 2))
        gated = Joined(lambda F, _, x, gate: x * gate, filtered, per_position(16, "sigmoid"))
        return chain(gated, per_position(16), kind=Residual)

    return chain(nn.Embedding(27, 16), repeated(depth, block), per_position(27))


def spatial_warping(depth):
    def warp(F, image, change):
        unmoved = F.reshape(F.eye(2, 3), (1, 6))
        grid = F.GridGenerator(F.broadcast_add(change / 10, unmoved), "affine", (8, 8))
        return F.BilinearSampler(image, grid)

    return chain(Joined(warp, dense(1, 6, "tanh", 16)), *dense(depth, 10, width=48))


class Res2Block(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.scales, self.merge = repeated(2, lambda: conv(4)), nn.Conv2D(12, 1)

    def hybrid_forward(self, F, x):
        first, second, third = F.split(x, 3, axis=1)
        second = self.scales[0](second)
        return F.relu(x + self.merge(F.concat(first, second, self.scales[1](second + third))))


def res2net(depth):
    return chain(conv(12, strides=2), repeated(depth, Res2Block), nn.Dense(10))


def selective_kernels(depth):
    def join(F, _, near, far, choice):
        return F.broadcast_mul(near, choice) + F.broadcast_mul(far, 1 - choice)

    def block():
        choice = chain(nn.GlobalAvgPool2D(), nn.Conv2D(8, 1, activation="sigmoid"))
        return Joined(join, nn.Conv2D(8, 1, activation="relu"), conv(), choice)

    return chain(conv(strides=2), repeated(depth, block), nn.Dense(10))


def ordinal(depth):
    """One score against fixed thresholds."""
    ranks = apply(lambda F, x: F.broadcast_sub(x, F.reshape(2 * F.arange(-2, 3), (1, 5))))
    return chain(*dense(depth, 1, width=48), ranks)


def student(depth):
    return chain(*dense(depth, 6, "softrelu", 48), apply("log_softmax"))


def cross_entropy_with_chances(log_chances, chances):
    return -(chances * log_chances).sum(axis=1)


def chances_constant(labels, held_out):
    return -(held_out * np.log(labels.mean(axis=0))).sum(axis=1).mean()


def deep_svm(depth):
    return chain(repeated(depth, lambda: chain(nn.Dense(48), nn.PReLU())), nn.Dense(1))


def hinge_constant(labels, held_out):
    return np.mean((1 - labels.mean() * held_out) ** 2)


def deeponet(depth):
    """The product of a net for each of the two inputs."""

    def net(column):
        own = apply(lambda F, x: F.slice_axis(x, axis=1, begin=column, end=column + 1))
        return chain(own, dense(depth, 12, "tanh", 32))

    return Joined(lambda F, _, branch, trunk: F.mean(branch * trunk, 1, True), net(0), net(1))


def darknet(depth):
    def unit(channels, size, **settings):
        layer = nn.Conv2D(channels, size, padding=size // 2, use_bias=False, **settings)
        return chain(layer, nn.BatchNorm(), nn.LeakyReLU(0.1))

    blocks = repeated(depth, lambda: chain(unit(4, 1), unit(8, 3), kind=Residual))
    return chain(unit(8, 3, strides=3), blocks, nn.Dense(2))


def xception(depth):
    def separable():
        return normalized(chain(conv(8, None, groups=8), nn.Conv2D(8, 1)))

    exit_flow = summed(chain(repeated(depth, separable), nn.MaxPool2D()), nn.Conv2D(8, 1, 2))
    return chain(conv(strides=2), exit_flow, nn.Dense(10))

"""The nets of group I, which is set aside for `diagnose`."""

import mxinit  # noqa: F401  (before mxnet, for Python 3.12)

import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet.gluon import nn

from .group_c import apply, centred, distinct_ids, mean_over, per_position, reshaped, swapped
from .group_d import side_by_side
from .group_f import Joined
from .group_g import repeated, rows_as_tokens, summed
from .group_h import part, pointwise, product
from .nets import Attention, Residual, chain, conv, dense, normalized


def all_convolutional(depth):
    body = conv(strides=2), conv(16, strides=2), repeated(depth, lambda: pointwise(16))
    return chain(*body, nn.Conv2D(10, 2), nn.Flatten())


def factorized_kernels(depth):
    def block():
        shapes = ((3, 1), (1, 0)), ((1, 3), (0, 1))
        return chain(*(nn.Conv2D(8, size, padding=pad, activation="relu") for size, pad in shapes))

    return chain(conv(strides=2), repeated(depth, block), nn.Dense(10))


def preactivation(depth):
    def unit(layer):
        return chain(nn.BatchNorm(), nn.Activation("relu"), layer)

    def block():
        return chain(unit(pointwise(4, None)), unit(conv(8, None)), kind=Residual)

    return chain(conv(8, None, strides=2), repeated(depth, block), unit(nn.Dense(10)))


def one_shot_aggregation(depth):
    """As in a VoVNet, the outputs of all layers are joined once, at the end."""
    later = pointwise(8)
    for _ in range(depth):
        later = chain(conv(), Joined(lambda F, x, rest: F.concat(x, rest), later))
    return chain(conv(strides=2), later, pointwise(8), nn.Dense(10))


def star_blocks(depth):
    def block():
        star = product(pointwise(16), pointwise(16, None))
        return chain(conv(8, None, groups=8), star, pointwise(8, None), kind=Residual)

    return chain(conv(strides=2), repeated(depth, block), nn.Dense(10))


def non_local(depth):
    def join(F, x, queries, keys, values):
        scores = F.softmax(F.batch_dot(queries, keys, transpose_a=True) / 2)
        return x + F.batch_dot(values, scores, transpose_b=True)

    def block():
        return Joined(join, *(nn.Conv1D(width, 1) for width in (4, 4, 8)))

    return chain(conv(strides=2), reshaped(0, 8, 16), repeated(depth, block), nn.Dense(10))


def conformer(depth):
    def block():
        local = swapped(1, 2), nn.Conv1D(16, 3, padding=1, groups=16), swapped(1, 2)
        branches = [Attention(16)], [*local, nn.Swish(), per_position(16)]
        return chain(*(chain(nn.LayerNorm(), *x, kind=Residual) for x in branches))

    return chain(rows_as_tokens(), repeated(depth, block), mean_over(1), nn.Dense(10))


def synthesizer(depth):
    """Each token says where it attends, without looking at the others."""

    def block():
        scores = chain(per_position(16, "relu"), per_position(8), apply("softmax"))
        return Joined(lambda F, x, p, values: x + F.batch_dot(p, values), scores, per_position(16))

    return chain(rows_as_tokens(), repeated(depth, block), nn.Dense(10))


def retention(depth):
    """Causal attention without a softmax, which fades with the distance."""

    def join(F, x, queries, keys, values):
        gaps = F.broadcast_sub(
            F.reshape(F.arange(12), (1, 12, 1)), F.reshape(F.arange(12), (1, 1, 12))
        )
        fading = F.exp(-F.abs(gaps) / 2) * (gaps >= 0) / 8
        scores = F.broadcast_mul(F.batch_dot(queries, keys, transpose_b=True), fading)
        return x + F.batch_dot(scores, values)

    def block():
        return Joined(join, per_position(8), per_position(8), per_position(16))

    return chain(nn.Embedding(27, 16), repeated(depth, block), per_position(27))


def token_shift(depth):
    """As in RWKV's channel mixing, each letter is blended with the one before it."""

    def blend(F, x):
        return F.concat(x, F.concat(0 * F.slice_axis(x, 1, 0, 1), F.slice_axis(x, 1, 0, -1)), dim=2)

    def block():
        value = chain(per_position(24, "relu"), apply("square"), per_position(16))
        gated = product(per_position(16, "sigmoid"), value)
        return chain(nn.LayerNorm(), apply(blend), gated, kind=Residual)

    return chain(nn.Embedding(27, 16), repeated(depth, block), per_position(27))


def pooled_words(depth):
    pools = side_by_side(mean_over(1), apply(lambda F, x: F.max(x, 1)))
    return chain(nn.Embedding(100, 16), pools, dense(depth, 5, "tanh", 24))


def projected_lstm(depth):
    layer = lambda: chain(gluon.rnn.LSTM(16, layout="NTC"), per_position(12))  # noqa: E731
    return chain(reshaped(0, 4, 16), repeated(depth, layer), nn.Dense(10))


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


def gated_residual(depth):
    """The block of a temporal fusion Transformer."""

    def block():
        gated = product(nn.Dense(32, "sigmoid"), nn.Dense(32))
        return chain(chain(nn.Dense(32), nn.ELU(), gated, kind=Residual), nn.LayerNorm())

    return chain(nn.Dense(32), repeated(depth, block), nn.Dense(6))


def feature_tokens(depth):
    tokens = chain(reshaped(0, 5, 4), swapped(1, 2), nn.Conv1D(64, 5, groups=4), reshaped(0, 4, 16))
    layers = repeated(depth, lambda: chain(Attention(16), kind=Residual))
    return chain(tokens, layers, dense(1, 6, width=32))


def mish(depth):
    bend = lambda F, x: x * F.tanh(F.Activation(x, "softrelu"))  # noqa: E731
    return chain(repeated(depth, lambda: chain(nn.Dense(48), apply(bend))), nn.Dense(6))


def input_skips(depth):
    """As in a NeRF, every layer sees the coordinates again."""
    net = nn.Dense(40, "relu")
    for _ in range(depth):
        net = chain(Joined(lambda F, x, hidden: F.concat(x, hidden), net), nn.Dense(40, "relu"))
    return chain(net, nn.Dense(1))


def snake(depth):
    bend = lambda F, x: x + F.sin(x) ** 2  # noqa: E731
    return chain(repeated(depth, lambda: chain(nn.Dense(32), apply(bend))), nn.Dense(1))


def multi_rate(depth):
    """As in N-HiTS, one net for each rate at which the past is sampled."""

    def branch(size):
        return chain(reshaped(0, 1, 24), nn.AvgPool1D(size), dense(depth, 4, width=24))

    return chain(centred(), summed(branch(1), branch(3)))


def reversible_scaling(depth):
    """Each series is standardized for the net, and the forecast gets its scale back."""

    def spread(F, x):
        return F.sqrt(F.mean(x**2, 1, True))

    net = chain(apply(lambda F, x: F.broadcast_div(x, spread(F, x))), dense(depth, 4, width=40))
    restored = Joined(lambda F, x, forecast: F.broadcast_mul(forecast, spread(F, x)), net)
    return chain(centred(), restored)


def absolute_constant(labels, held_out):
    return np.abs(held_out - np.median(labels)).mean()


def strided_forecaster(depth):
    layers = repeated(depth, lambda: nn.Conv1D(12, 3, 2, 1, activation="relu"))
    return chain(centred(), reshaped(0, 1, 24), layers, nn.Dense(4))


def gated_convolutions(depth):
    block = lambda: product(conv(4, "tanh"), pointwise(4, "sigmoid"))  # noqa: E731
    return chain(conv(4), repeated(depth, block), pointwise(1, None))


def pyramid_pooling(depth):
    def context():
        enlarged = apply(lambda F, x: F.repeat(F.repeat(x, 4, axis=2), 4, axis=3))
        pooled = chain(nn.AvgPool2D(4), pointwise(2), enlarged)
        return Joined(lambda F, x, pooled: F.concat(x, pooled), pooled)

    return chain(repeated(depth, lambda: conv(4)), context(), pointwise(1, None))


def coordinate_channels(depth):
    def with_places(F, x):
        steps = F.arange(12) / 6 - 1
        grids = (F.broadcast_like(F.reshape(steps, s), x) for s in ((1, 1, 12, 1), (1, 1, 1, 12)))
        return F.concat(x, *grids)

    body = conv(8, strides=3), repeated(depth, lambda: pointwise(8))
    return chain(apply(with_places), *body, nn.GlobalMaxPool2D(), nn.Dense(2))


def bottleneck_adapters(depth):
    adapter = lambda: chain(nn.Dense(8, "relu"), nn.Dense(48), kind=Residual)  # noqa: E731
    layers = repeated(depth, lambda: chain(nn.Dense(48, "tanh"), adapter()))
    return chain(layers, nn.Dense(10))


def comparing(depth):
    """One net reads the difference and the product of two digits."""

    def contrast(F, x):
        left, right = F.split(x, 2, axis=1)
        return F.concat(F.abs(left - right), left * right)

    return chain(apply(contrast), normalized(nn.Dense(32)), dense(depth, 1, width=32))


def feature_masks(depth):
    """As in a MaskNet, the embeddings are scaled by a mask that is made from them."""
    masked = Joined(lambda F, x, mask: x * (1 + mask), dense(1, 16, width=24))
    return chain(
        distinct_ids(), nn.Embedding(48, 8), nn.Flatten(), masked, dense(depth, 1, width=32)
    )


def smoothed_entropy(logits, label):
    chances = mx.nd.one_hot(label, logits.shape[1], 0.91, 0.01)
    return -(chances * logits.log_softmax()).sum(axis=1)


def smoothed_constant(labels, held_out):
    def chances(classes):
        return 0.9 * np.bincount(classes.astype(int)) / len(classes) + 0.01

    return -chances(held_out) @ np.log(chances(labels))


def two_halves(depth):
    halves = (chain(part(2, n, n + 4), dense(depth, 16, width=24)) for n in (0, 4))
    return chain(side_by_side(*halves), nn.Activation("relu"), nn.Dense(10))

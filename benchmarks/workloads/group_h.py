"""The nets of group H, on which only `diagnose` was tuned."""

import mxinit  # noqa: F401  (before mxnet, for Python 3.12)

import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet.gluon import nn

from .group_c import (
    Growing,
    apply,
    centred,
    distinct_ids,
    mean_over,
    per_position,
    reshaped,
    swapped,
)
from .group_d import side_by_side
from .group_f import Joined
from .group_g import repeated, rows_as_tokens, summed
from .nets import Attention, Residual, chain, conv, dense, normalized


def pointwise(channels, activation="relu"):
    return nn.Conv2D(channels, 1, activation=activation)


def part(axis, begin, end):
    return apply(lambda F, x: F.slice_axis(x, axis=axis, begin=begin, end=end))


def product(*branches):
    return Joined(lambda F, _, left, right: F.broadcast_mul(left, right), *branches)


def inception(depth):
    def block():
        pooled = chain(nn.MaxPool2D(3, 1, 1), pointwise(4))
        return side_by_side(pointwise(4), chain(pointwise(4), conv(4)), pooled)

    return chain(conv(strides=2), repeated(depth, block), nn.Dense(10))


def cross_stage(depth):
    """As in a CSPNet, half of the channels pass by the blocks."""
    blocks = repeated(depth, lambda: chain(pointwise(6), conv(6, None), kind=Residual))
    halves = side_by_side(part(1, 0, 6), chain(part(1, 6, 12), blocks))
    return chain(conv(12, strides=2), halves, pointwise(8), nn.Dense(10))


def convmixer(depth):
    def block():
        spatial = chain(conv(12, groups=12), nn.BatchNorm(), kind=Residual)
        return chain(spatial, pointwise(12), nn.BatchNorm())

    return chain(nn.Conv2D(12, 2, 2, activation="relu"), repeated(depth, block), nn.Dense(10))


def channel_attention(depth):
    """As in an ECA-Net, each channel's gate reads its neighbours' means."""

    def block():
        means = chain(nn.GlobalAvgPool2D(), reshaped(0, 1, 8))
        gate = chain(means, nn.Conv1D(1, 3, padding=1, activation="sigmoid"), reshaped(0, 8, 1, 1))
        return chain(pointwise(8), Joined(lambda F, x, gate: F.broadcast_mul(x, gate), gate))

    return chain(conv(strides=2), repeated(depth, block), nn.Dense(10))


def shift_net(depth):
    """Neighbours mix only as groups of channels are moved by a pixel."""

    def shift(F, x):
        still, down, right = F.split(x, 3, axis=1)
        moved = (
            F.concat(F.slice_axis(y, axis, -1, None), F.slice_axis(y, axis, 0, -1), dim=axis)
            for y, axis in ((down, 2), (right, 3))
        )
        return F.concat(still, *moved)

    blocks = repeated(depth, lambda: chain(apply(shift), pointwise(12)))
    return chain(nn.Conv2D(12, 2, 2, activation="relu"), blocks, nn.Dense(10))


def resmlp(depth):
    def block():
        across = chain(swapped(1, 2), per_position(8), swapped(1, 2), kind=Residual)
        return chain(across, chain(per_position(32), nn.GELU(), per_position(16), kind=Residual))

    return chain(rows_as_tokens(), repeated(depth, block), nn.Dense(10))


def fnet(depth):
    """The tokens are mixed by a fixed cosine transform."""

    def cosines(F, x):
        places = F.reshape(F.arange(8), (8, 1))
        basis = F.cos(F.dot(places + 0.5, places, transpose_b=True) * np.pi / 8) / 2
        return F.swapaxes(F.dot(F.swapaxes(x, 1, 2), basis), 1, 2)

    def block():
        wide = chain(per_position(32, "relu"), per_position(16), kind=Residual)
        return chain(chain(apply(cosines), kind=Residual), nn.LayerNorm(), wide, nn.LayerNorm())

    return chain(rows_as_tokens(), repeated(depth, block), nn.Dense(10))


def attention_free(depth):
    def join(F, x, queries, keys, values):
        return x + F.broadcast_mul(queries, F.sum(F.softmax(keys, axis=1) * values, 1, True))

    def block():
        return Joined(join, per_position(16, "sigmoid"), per_position(16), per_position(16))

    return chain(nn.Embedding(100, 16), repeated(depth, block), mean_over(1), nn.Dense(5))


def rms_norm(depth):
    def unit_rms(F, x):
        return F.broadcast_mul(x, F.rsqrt(F.mean(x**2, 1, True) + 1e-6))

    def block():
        gated = product(chain(nn.Dense(48), nn.Swish()), nn.Dense(48))
        return chain(apply(unit_rms), gated, nn.Dense(32), kind=Residual)

    return chain(nn.Dense(32), repeated(depth, block), apply(unit_rms), nn.Dense(6))


def self_normalizing(depth):
    return chain(repeated(depth, lambda: chain(nn.Dense(48), nn.SELU())), nn.Dense(6))


def with_dropout(depth):
    return chain(
        repeated(depth, lambda: chain(nn.Dense(64, "relu"), nn.Dropout(0.3))), nn.Dense(10)
    )


def patch_forecaster(depth):
    patches = chain(centred(), reshaped(0, 4, 6), per_position(16))
    layers = repeated(depth, lambda: chain(nn.LayerNorm(), Attention(16), kind=Residual))
    return chain(patches, layers, nn.Dense(4))


def dense_encoder(depth):
    """As in TiDE, a linear forecast beside blocks with linear skips."""

    def block():
        return chain(summed(dense(1, 32, width=32), nn.Dense(32)), nn.LayerNorm())

    deep = chain(repeated(depth, block), nn.Dense(4))
    return chain(centred(), summed(deep, nn.Dense(4)))


def robust_regression(depth):
    return dense(depth, 1, "softsign", 48)


def huber_constant(labels, held_out):
    miss = np.abs(held_out - np.median(labels))
    return np.where(miss > 1, miss - 0.5, miss**2 / 2).mean()


def dot_interactions(depth):
    """As in DLRM, a dense net reads the embeddings and all their dot products."""
    dots = apply(lambda F, x: F.flatten(F.concat(x, F.batch_dot(x, x, transpose_b=True), dim=2)))
    return chain(distinct_ids(), nn.Embedding(48, 8), dots, *dense(depth, 1, width=32))


def window_model(depth):
    """Each letter is told from the embeddings of the three before it."""
    window = chain(swapped(1, 2), nn.Conv1D(32, 3, padding=2), part(2, 0, 12), swapped(1, 2))
    hidden = repeated(depth, lambda: per_position(32, "tanh"))
    return chain(nn.Embedding(27, 12), window, hidden, per_position(27))


def attentive_recurrence(depth):
    def pooled(F, states, scores):
        return F.sum(F.broadcast_mul(states, F.softmax(scores, axis=1)), 1)

    reader = gluon.rnn.GRU(16, depth, "NTC", bidirectional=True)
    scores = chain(per_position(8, "tanh"), per_position(1))
    return chain(reshaped(0, 4, 16), reader, Joined(pooled, scores), nn.Dense(10))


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


def autoencoder(depth):
    return chain(dense(depth, 8, "softrelu", 32), dense(depth, 64, width=32))


class Shrinkage(nn.HybridBlock):
    """Unrolled sparse coding: the same two maps and a soft threshold, several times."""

    def __init__(self, rounds):
        super().__init__()
        self.rounds, self.drive, self.mutual = rounds, nn.Dense(48), nn.Dense(48)

    def hybrid_forward(self, F, x):
        drive = code = self.drive(x)
        for _ in range(self.rounds):
            code = drive + self.mutual(F.relu(code - 0.1) - F.relu(-code - 0.1)) / 2
        return code


def sparse_coding(rounds):
    return chain(Shrinkage(rounds), nn.Activation("relu"), nn.Dense(6))


def soft_argmax(depth):
    """A heat map, and the mean place under it."""

    def place(F, heat):
        chances = F.reshape(F.softmax(F.flatten(heat)), (0, 6, 6))
        steps = F.reshape(F.arange(6) * 0.5 - 1.25, (1, 6))
        means = (F.sum(F.broadcast_mul(F.sum(chances, axis), steps), 1, True) for axis in (2, 1))
        return F.concat(*means)

    hidden = repeated(depth, lambda: pointwise(6))
    return chain(conv(6, strides=2), hidden, pointwise(1, None), apply(place))


def linknet(depth):
    down, up = conv(strides=2), nn.Conv2DTranspose(4, 2, 2, activation="relu")
    inner = chain(down, repeated(depth, lambda: pointwise(8)), up, kind=Residual)
    return chain(conv(4), inner, pointwise(1, None))


def back_projection(depth):
    """Each stage corrects the picture by what is lost on the way down and up."""

    def stage():
        round_trip = chain(nn.Conv2D(4, 2, 2, activation="tanh"), nn.Conv2DTranspose(4, 2, 2))
        return Joined(lambda F, x, again: x + (x - again) / 2, round_trip)

    return chain(conv(4), repeated(depth, stage), pointwise(1, None))


def tagger(depth):
    layers = repeated(depth, lambda: chain(nn.Dense(16, "relu"), kind=Growing))
    return chain(nn.Dense(32, "tanh"), layers, nn.Dense(20))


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


def ensemble(depth):
    members = (dense(depth, 10, width=16) for _ in range(3))
    return chain(summed(*members), apply(lambda F, x: x / 3))


def filter_network(depth):
    """A product of sines of the coordinates, with a linear map between any two."""

    def wave():
        return chain(nn.Dense(32), apply("sin"))

    net = wave()
    for _ in range(depth):
        net = product(chain(net, nn.Dense(32)), wave())
    return chain(net, nn.Dense(1))


def two_towers(depth):
    """Each of two digits has its own encoder."""
    towers = (chain(part(1, n, n + 1), dense(depth, 16, width=32)) for n in range(2))
    return chain(product(*towers), nn.Dense(1))

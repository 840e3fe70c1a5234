"""The nets of group E, on which only `diagnose` was tuned."""

import mxinit  # noqa: F401  (before mxnet, for Python 3.12)

from mxnet import gluon
from mxnet.gluon import nn

from .group_c import apply, per_position, reshaped, swapped
from .group_d import side_by_side
from .nets import Residual, chain, conv, dense, normalized


def shufflenet(depth):
    def unit():
        shuffle = reshaped(0, -4, 2, -1, -2), swapped(1, 2), reshaped(0, -3, -2)
        grouped = normalized(nn.Conv2D(16, 1, groups=2))
        rest = conv(16, None, groups=16), nn.BatchNorm(), nn.Conv2D(16, 1, groups=2)
        return chain(chain(grouped, *shuffle, *rest, kind=Residual), nn.Activation("relu"))

    return chain(conv(16, strides=2), *(unit() for _ in range(depth)), nn.Dense(10))


def convnext(depth):
    def block():
        wide = nn.Conv2D(32, 1), nn.GELU(), nn.Conv2D(16, 1)
        return chain(conv(16, None, groups=16), nn.LayerNorm(1), *wide, kind=Residual)

    return chain(nn.Conv2D(16, 2, 2), *(block() for _ in range(depth)), nn.Dense(10))


def gated_linear_units(depth):
    def gate(F, x):
        value, opening = F.split(x, 2, axis=1)
        return value * F.sigmoid(opening)

    return chain(*(chain(nn.Dense(96), apply(gate)) for _ in range(depth)), nn.Dense(6))


class AttentionPool(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.score = chain(per_position(16, "tanh"), per_position(1))

    def hybrid_forward(self, F, x):
        return F.sum(F.broadcast_mul(x, F.softmax(self.score(x), axis=1)), axis=1)


def attention_pooling(depth):
    return chain(*(per_position(24, "relu") for _ in range(depth)), AttentionPool(), nn.Dense(4))


def encoder_and_decoder(recurrent):
    """The encoder's last state is the decoder's input at each of four steps."""
    encoder, decoder = (getattr(gluon.rnn, recurrent)(24, layout="NTC") for _ in range(2))
    past = apply(lambda F, x: F.reshape(x - 5, (0, 6, 4)))
    state = apply(lambda F, x: F.repeat(F.slice_axis(x, axis=1, begin=-1, end=None), 4, axis=1))
    return chain(past, encoder, state, decoder, per_position(1), nn.Flatten())


def bag_of_words(depth):
    average = apply(lambda F, x: F.mean(x, axis=1))
    return chain(nn.Embedding(100, 16), average, *dense(depth, 5, width=32))


class MixtureDensity(nn.HybridBlock):
    """Returns its own loss: the negative log-likelihood of three Gaussians, less its constant."""

    def __init__(self, depth, activation):
        super().__init__()
        self.body = dense(depth, 9, activation, 32)

    def hybrid_forward(self, F, x, target):
        logits, means, log_spreads = F.split(self.body(x), 3, axis=1)
        distances = F.broadcast_sub(means, target) * F.exp(-log_spreads)
        parts = F.log_softmax(logits) - distances**2 / 2 - log_spreads
        return F.max(F.log_softmax(parts), axis=1) - F.max(parts, axis=1)


class Modulated(nn.HybridBlock):
    """As in FiLM, half of the features scale and shift what each layer makes of the others."""

    def __init__(self, depth, width=32):
        super().__init__()
        self.layers = chain(*(nn.Dense(width) for _ in range(depth)))
        self.controls = chain(*(nn.Dense(2 * width) for _ in range(depth)))
        self.last = nn.Dense(6)

    def hybrid_forward(self, F, features):
        x, condition = F.split(features, 2, axis=1)
        for layer, control in zip(self.layers, self.controls):
            scale, shift = F.split(control(condition), 2, axis=1)
            x = F.relu((1 + scale) * layer(x) + shift)
        return self.last(x)


class Flow(nn.HybridBlock):
    """Euler steps along one field, as in a neural ODE."""

    def __init__(self, steps, activation, width=24):
        super().__init__()
        self.first, self.last, self.steps = nn.Dense(width), nn.Dense(6), steps
        self.field = dense(1, width, activation, 48)

    def hybrid_forward(self, F, x):
        x = self.first(x)
        for _ in range(self.steps):
            x = x + 0.5 * self.field(x)
        return self.last(x)


def capsules(depth):
    def squash(F, x):
        length = F.sum(x**2, axis=2, keepdims=True)
        return F.broadcast_mul(x, F.sqrt(length + 1e-8) / (1 + length))

    layers = (chain(nn.Dense(48), reshaped(0, 12, 4), apply(squash)) for _ in range(depth))
    return chain(conv(strides=2), *layers, nn.Dense(10))


def cosine_classifier(depth):
    unit = apply(lambda F, x: 8 * F.L2Normalization(x))
    return chain(*dense(depth, 24), unit, nn.Dense(10, use_bias=False))


def grid_detector(depth):
    def layer(strides):
        return chain(conv(8, None, strides=strides), nn.LeakyReLU(0.1))

    return chain(layer(2), layer(2), *(layer(1) for _ in range(depth)), nn.Conv2D(1, 1))


def deconvolutions(norm):
    def up(channels):
        return nn.Conv2DTranspose(channels, 2, 2)

    middle = normalized(up(8)) if norm else chain(up(8), nn.ELU())
    code = nn.Dense(12), nn.Dense(64, "relu"), reshaped(0, 16, 2, 2)
    return chain(conv(strides=2), *code, middle, up(8), nn.ELU(), nn.Conv2D(1, 1))


def instance_norm(depth):
    def layer():
        return chain(conv(6, None), nn.InstanceNorm(scale=True), nn.Activation("relu"))

    return chain(*(layer() for _ in range(depth)), conv(1, None))


def fractal(order):
    """The mean of one layer and of two smaller fractals in a row."""
    if not order:
        return nn.Dense(32, "relu")
    paths = side_by_side(fractal(0), chain(fractal(order - 1), fractal(order - 1)))
    return chain(paths, apply(lambda F, x: F.mean(F.reshape(x, (0, 2, -1)), axis=1)))


def fractalnet(order):
    return chain(fractal(order), nn.Dense(10))


def bilinear_pooling(depth):
    pairs = apply(lambda F, x: F.batch_dot(x, x, transpose_b=True) / 16)
    layers = (conv(12) for _ in range(depth))
    return chain(conv(12, strides=2), *layers, reshaped(0, 0, -1), pairs, nn.Dense(10))


class QuasiRecurrent(nn.HybridBlock):
    """A convolution gives the gates of eight steps, and only their blending runs in time."""

    def __init__(self, width=24):
        super().__init__()
        self.gates = nn.Conv1D(2 * width, 3, padding=1)

    def hybrid_forward(self, F, x):
        news, gates = F.split(self.gates(x), 2, axis=1)
        steps = zip(F.split(F.tanh(news), 8, axis=2), F.split(F.sigmoid(gates), 8, axis=2))
        states = [0]
        for new, keep in steps:
            states.append(keep * states[-1] + (1 - keep) * new)
        return F.concat(*states[1:], dim=2)


def quasi_recurrent(depth):
    return chain(reshaped(0, 8, 8), *(QuasiRecurrent() for _ in range(depth)), nn.Dense(10))


def additive_model(depth):
    """Each of two features has a net of its own, and their outputs are summed."""
    layers = (nn.Conv1D(48, 1, groups=2, activation="softrelu") for _ in range(depth))
    total = apply(lambda F, x: F.sum(x, axis=1))
    return chain(reshaped(0, 0, 1), *layers, nn.Conv1D(2, 1, groups=2), total)

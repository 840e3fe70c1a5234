"""The nets of group D, on which only `diagnose` was tuned."""

import mxinit  # noqa: F401  (before mxnet, for Python 3.12)

from mxnet import gluon
from mxnet.gluon import nn
from mxnet.gluon.contrib.nn import HybridConcurrent

from .group_c import apply, swapped
from .nets import chain, conv, dense


def side_by_side(*branches):
    return chain(*branches, kind=lambda: HybridConcurrent(1))


def squeezenet(depth):
    def fire():
        return chain(
            nn.Conv2D(6, 1, activation="relu"),
            side_by_side(nn.Conv2D(8, 1, activation="relu"), conv()),
        )

    fires = (fire() for _ in range(depth))
    return chain(
        conv(16), nn.MaxPool2D(), *fires, nn.Conv2D(10, 1), nn.GlobalAvgPool2D(), nn.Flatten()
    )


def maxout(depth, outputs):
    def layer():
        return chain(nn.Dense(64), apply(lambda F, x: F.max(F.reshape(x, (0, 32, 2)), axis=2)))

    return chain(*(layer() for _ in range(depth)), nn.Dense(outputs))


class Siamese(nn.HybridBlock):
    """One tower reads both images of a pair."""

    def __init__(self, tower):
        super().__init__()
        self.tower, self.score = tower(), nn.Dense(1)

    def hybrid_forward(self, F, pairs):
        left, right = F.split(pairs, 2, axis=1)
        return self.score(F.abs(self.tower(left) - self.tower(right)))


def dense_tower():
    return dense(2, 16)


def convolutional_tower():
    return chain(conv(), nn.MaxPool2D(), nn.Dense(24, "tanh"))


class Experts(nn.HybridBlock):
    def __init__(self, depth, count=3, width=24):
        super().__init__()
        self.gate, self.count = nn.Dense(count), count
        self.experts = side_by_side(*(dense(depth, width, width=width) for _ in range(count)))

    def hybrid_forward(self, F, x):
        answers = F.reshape(self.experts(x), (0, self.count, -1))
        return F.sum(F.broadcast_mul(answers, F.expand_dims(F.softmax(self.gate(x)), 2)), axis=1)


def mixture(depth, outputs):
    return chain(Experts(depth), nn.Activation("relu"), nn.Dense(outputs))


class Cross(nn.HybridBlock):
    """Each layer multiplies by the first one's output once more."""

    def __init__(self, depth, width=24):
        super().__init__()
        self.first, self.layers = nn.Dense(width), chain(*(nn.Dense(width) for _ in range(depth)))

    def hybrid_forward(self, F, x):
        x = start = self.first(x)
        for layer in self.layers:
            x = x + start * layer(x)
        return x


def deep_and_cross(depth, outputs):
    return chain(side_by_side(Cross(depth), dense(1, 16)), nn.Dense(outputs))


def upscaler(depth, activation):
    layers = (conv(12, activation) for _ in range(depth))
    return chain(nn.AvgPool2D(), *layers, conv(4, None), apply(lambda F, x: F.depth_to_space(x, 2)))


def normalized_by_sample(depth, norm):
    layers = (chain(conv(8, None), norm(), nn.Activation("relu")) for _ in range(depth))
    return chain(conv(), nn.MaxPool2D(), *layers, nn.Dense(10))


def text_convolutions(depth):
    def branch(width):
        layers = (nn.Conv1D(16, width, activation="relu") for _ in range(depth))
        return chain(*layers, nn.GlobalMaxPool1D())

    turned = swapped(1, 2)
    return chain(nn.Embedding(27, 12), turned, side_by_side(branch(2), branch(3)), nn.Dense(1))


def sine_network(depth):
    return chain(*(chain(nn.Dense(48), apply("sin")) for _ in range(depth)), nn.Dense(1))


def convolutions_then(recurrent):
    """Reads the columns of a digit's feature map."""
    columns = apply(lambda F, x: F.swapaxes(F.reshape(x, (0, -3, 0)), 1, 2))
    layer = getattr(gluon.rnn, recurrent)(24, layout="NTC")
    return chain(conv(), nn.MaxPool2D(), columns, layer, nn.Dense(10))


class Stacks(nn.HybridBlock):
    """As in N-BEATS, each block explains a part of the past, and adds to the forecast."""

    def __init__(self, count, depth):
        super().__init__()
        self.blocks = chain(*(dense(depth, 28, width=32) for _ in range(count)))

    def hybrid_forward(self, F, past):
        past, parts = past - 5, []
        for block in self.blocks:
            both = block(past)
            past = past - F.slice_axis(both, axis=1, begin=0, end=24)
            parts.append(F.slice_axis(both, axis=1, begin=24, end=28))
        return F.add_n(*parts) + 5


def localizer(depth):
    layers = (chain(conv(8, None, strides=2), nn.PReLU()) for _ in range(2))
    return chain(*layers, *(chain(nn.Dense(32), nn.PReLU()) for _ in range(depth)), nn.Dense(2))

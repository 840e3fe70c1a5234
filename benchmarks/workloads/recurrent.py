"""Recurrent nets."""

import mxinit  # noqa: F401  (before mxnet, for Python 3.12)

from mxnet import gluon
from mxnet.gluon import nn

from . import data
from .losses import (
    CLASSES,
)
from .nets import (
    Joined,
    apply,
    chain,
    conv,
    per_position,
    repeated,
    reshaped,
)


def elman(depth, activation, bidirectional):
    """Reads a digit row by row, and gives its class after the last."""
    layer = gluon.rnn.RNN(32, depth, activation, "NTC", bidirectional=bidirectional)
    rows = reshaped(0, 8, 8)
    latest = apply(lambda F, x: F.slice_axis(x, axis=1, begin=-1, end=None))
    return chain(rows, layer, latest, nn.Dense(10))


def convolutions_then(recurrent):
    """Reads the columns of a digit's feature map."""
    columns = apply(lambda F, x: F.swapaxes(F.reshape(x, (0, -3, 0)), 1, 2))
    layer = getattr(gluon.rnn, recurrent)(24, layout="NTC")
    return chain(conv(), nn.MaxPool2D(), columns, layer, nn.Dense(10))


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


def attentive_recurrence(depth):
    def pooled(F, states, scores):
        return F.sum(F.broadcast_mul(states, F.softmax(scores, axis=1)), 1)

    reader = gluon.rnn.GRU(16, depth, "NTC", bidirectional=True)
    scores = chain(per_position(8, "tanh"), per_position(1))
    return chain(reshaped(0, 4, 16), reader, Joined(pooled, scores), nn.Dense(10))


def projected_lstm(depth):
    layer = lambda: chain(gluon.rnn.LSTM(16, layout="NTC"), per_position(12))  # noqa: E731
    return chain(reshaped(0, 4, 16), repeated(depth, layer), nn.Dense(10))


FAMILIES = {
    "convolutional-recurrent": (data.digits, CLASSES, convolutions_then, ("GRU",), ("LSTM",)),
    "quasi-recurrent": (data.digits, CLASSES, quasi_recurrent, (1,), (2,)),
    "minimal gated": (data.digits, CLASSES, minimal_gated, (4,), (8,)),
    "IndRNN": (data.digits, CLASSES, independent_recurrence, (1,), (2,)),
    "attentive GRU": (data.digits, CLASSES, attentive_recurrence, (1,), (2,)),
    "projected LSTM": (data.digits, CLASSES, projected_lstm, (1,), (2,)),
}

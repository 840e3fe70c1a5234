"""Forecasters."""

import mxinit  # noqa: F401  (before mxnet, for Python 3.12)

from mxnet import gluon
from mxnet.gluon import nn

from . import data
from .losses import (
    MEDIANS,
    PINBALL,
    VALUES,
)
from .nets import (
    Attention,
    Joined,
    Residual,
    apply,
    causal,
    chain,
    dense,
    per_position,
    repeated,
    reshaped,
    summed,
)


def centred():
    """Takes the level off the waves."""
    return apply(lambda F, x: x - 5)


def temporal_convolutions():
    layers = (causal(16, dilation, "relu") for dilation in (1, 2, 4, 8))
    latest = apply(lambda F, x: F.slice_axis(x, axis=2, begin=-1, end=None))
    return chain(apply(lambda F, x: F.expand_dims(x - 5, 1)), *layers, latest, nn.Dense(4))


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


def encoder_and_decoder(recurrent):
    """The encoder's last state is the decoder's input at each of four steps."""
    encoder, decoder = (getattr(gluon.rnn, recurrent)(24, layout="NTC") for _ in range(2))
    past = apply(lambda F, x: F.reshape(x - 5, (0, 6, 4)))
    state = apply(lambda F, x: F.repeat(F.slice_axis(x, axis=1, begin=-1, end=None), 4, axis=1))
    return chain(past, encoder, state, decoder, per_position(1), nn.Flatten())


def dueling(depth):
    def join(F, _, value, advantage):
        return F.broadcast_add(advantage, value - F.mean(advantage, 1, True))

    streams = Joined(join, dense(1, 1, width=32), dense(1, 4, width=32))
    return chain(centred(), *dense(depth, 1)[:-1], streams)


def trend_and_season(depth):
    def level(F, x):
        return F.mean(x, 1, True)

    season = chain(apply(lambda F, x: F.broadcast_sub(x, level(F, x))), dense(depth, 4, width=48))
    return summed(season, chain(apply(lambda F, x: level(F, x) - 5), nn.Dense(4)))


def quantile_forecaster(depth):
    return chain(centred(), *dense(depth, 12, width=48), reshaped(0, 4, 3))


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


def strided_forecaster(depth):
    layers = repeated(depth, lambda: nn.Conv1D(12, 3, 2, 1, activation="relu"))
    return chain(centred(), reshaped(0, 1, 24), layers, nn.Dense(4))


FAMILIES = {
    "N-BEATS": (data.waves, VALUES, Stacks, (2, 2), (3, 3)),
    "encoder-decoder": (data.centred_waves, VALUES, encoder_and_decoder, ("GRU",), ("LSTM",)),
    "dueling": (data.centred_waves, VALUES, dueling, (1,), (3,)),
    "trend and season": (data.centred_waves, VALUES, trend_and_season, (1,), (3,)),
    "quantiles": (data.centred_waves, PINBALL, quantile_forecaster, (2,), (4,)),
    "patch forecaster": (data.centred_waves, VALUES, patch_forecaster, (1,), (2,)),
    "dense encoder": (data.centred_waves, VALUES, dense_encoder, (1,), (2,)),
    "N-HiTS": (data.centred_waves, VALUES, multi_rate, (1,), (3,)),
    "reversible scaling": (data.centred_waves, VALUES, reversible_scaling, (2,), (4,)),
    "median forecaster": (data.centred_waves, MEDIANS, strided_forecaster, (2,), (3,)),
}

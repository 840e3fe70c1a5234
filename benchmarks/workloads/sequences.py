"""Attention, mixers and other nets on tokens."""

import mxinit  # noqa: F401  (before mxnet, for Python 3.12)

import numpy as np
from mxnet.gluon import nn

from . import data
from .losses import (
    CLASSES,
    TAGS,
)
from .nets import (
    Attention,
    Joined,
    Residual,
    apply,
    causal,
    chain,
    dense,
    mean_over,
    part,
    per_position,
    product,
    repeated,
    reshaped,
    rows_as_tokens,
    side_by_side,
    swapped,
)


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


def text_convolutions(depth):
    def branch(width):
        layers = (nn.Conv1D(16, width, activation="relu") for _ in range(depth))
        return chain(*layers, nn.GlobalMaxPool1D())

    turned = swapped(1, 2)
    return chain(nn.Embedding(27, 12), turned, side_by_side(branch(2), branch(3)), nn.Dense(1))


def bag_of_words(depth):
    average = apply(lambda F, x: F.mean(x, axis=1))
    return chain(nn.Embedding(100, 16), average, *dense(depth, 5, width=32))


def vision_transformer(depth):
    def block():
        wide = per_position(32), nn.GELU(), per_position(16)
        branches = [Attention(16)], wide
        return chain(*(chain(nn.LayerNorm(), *branch, kind=Residual) for branch in branches))

    patches = nn.Conv2D(16, 4, 4), reshaped(0, 0, -1), swapped(1, 2)
    return chain(*patches, *(block() for _ in range(depth)), nn.Dense(10))


def pointer(depth):
    """Scores each position beside the mean of all."""
    context = apply(lambda F, x: F.broadcast_like(F.mean(x, 1, True), x))
    both = Joined(lambda F, x, context: F.concat(x, context, dim=2), context)
    layers = (per_position(24, "tanh") for _ in range(depth))
    return chain(nn.Embedding(20, 12), both, *layers, per_position(1), nn.Flatten())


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


def perceiver(depth):
    """Four latent vectors read the words, and then each other."""

    def join(F, _, scores, values):
        return F.batch_dot(F.softmax(scores, axis=1), values, transpose_a=True)

    reading = Joined(join, per_position(4), per_position(16))
    latent = repeated(depth, lambda: chain(nn.LayerNorm(), Attention(16), kind=Residual))
    return chain(nn.Embedding(100, 16), reading, latent, nn.Dense(5))


def state_space(depth):
    """A long causal filter for each channel, behind a gate."""

    def block():
        causal = apply(lambda F, x: F.slice_axis(x, axis=2, begin=0, end=12))
        memory = nn.Conv1D(16, 6, padding=5, groups=16), causal
        filtered = chain(per_position(16), swapped(1, 2), *memory, swapped(1, 2))
        gated = Joined(lambda F, _, x, gate: x * gate, filtered, per_position(16, "sigmoid"))
        return chain(gated, per_position(16), kind=Residual)

    return chain(nn.Embedding(27, 16), repeated(depth, block), per_position(27))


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


def window_model(depth):
    """Each letter is told from the embeddings of the three before it."""
    window = chain(swapped(1, 2), nn.Conv1D(32, 3, padding=2), part(2, 0, 12), swapped(1, 2))
    hidden = repeated(depth, lambda: per_position(32, "tanh"))
    return chain(nn.Embedding(27, 12), window, hidden, per_position(27))


def conformer(depth):
    def block():
        local = swapped(1, 2), nn.Conv1D(16, 3, padding=1, groups=16), swapped(1, 2)
        branches = [Attention(16)], [*local, nn.Swish(), per_position(16)]
        return chain(*(chain(nn.LayerNorm(), *x, kind=Residual) for x in branches))

    return chain(rows_as_tokens(), repeated(depth, block), mean_over(1), nn.Dense(10))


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


FAMILIES = {
    "text convolutions": (data.real_text, TAGS, text_convolutions, (1,), (2,)),
    "bag of words": (data.topics, CLASSES, bag_of_words, (1,), (3,)),
    "ViT": (data.digits, CLASSES, vision_transformer, (1,), (2,)),
    "pointer": (data.largest_token, CLASSES, pointer, (1,), (3,)),
    "PoolFormer": (data.digits, CLASSES, poolformer, (1,), (2,)),
    "gMLP": (data.digits, CLASSES, gmlp, (1,), (2,)),
    "Perceiver": (data.topics, CLASSES, perceiver, (1,), (2,)),
    "state space": (data.text, CLASSES, state_space, (1,), (2,)),
    "FNet": (data.digits, CLASSES, fnet, (1,), (2,)),
    "attention-free": (data.topics, CLASSES, attention_free, (1,), (2,)),
    "letter window": (data.text, CLASSES, window_model, (1,), (2,)),
    "Conformer": (data.digits, CLASSES, conformer, (1,), (2,)),
    "retention": (data.text, CLASSES, retention, (1,), (2,)),
    "token shift": (data.text, CLASSES, token_shift, (1,), (2,)),
    "pooled words": (data.topics, CLASSES, pooled_words, (1,), (3,)),
}

"""The nets on which steps are counted, each with its data, optimizer and authors' initializer.

`suggest` is tuned on TUNING alone.
"""

from functools import partial

import mxinit

from mxnet import gluon
from mxnet.gluon import nn

from benchmarks.real_data import (
    LECTURERS,
    LETTERS,
    STUDENTS,
    TOPICS,
    VOCABULARY,
    diamonds,
    fashion,
    noisy_fashion,
    ratings,
    text,
    words,
)
from benchmarks.workloads.nets import Attention, Residual, apply, chain, dense, per_position

GLUON, SMALL, TORCH = mxinit.Uniform(), mxinit.Normal(0.02), mxinit.presets.pytorch()
FAN_OUT, KERAS = mxinit.Kaiming(factor_type="out"), mxinit.presets.keras()


def conv(channels, activation=None, size=3, **settings):
    return nn.Conv2D(channels, size, padding=size // 2, activation=activation, **settings)


def normalized(channels, size=3, **settings):
    layer = conv(channels, size=size, use_bias=False, **settings)
    return chain(layer, nn.BatchNorm(), nn.Activation("relu"))


def residual(*layers):
    return chain(*layers, kind=Residual)


def swap():
    return apply(lambda F, x: F.swapaxes(x, 1, 2))


def patches(width):
    cut = nn.Conv2D(width, 4, 4, 1)
    return chain(cut, apply(lambda F, x: F.reshape(x, (0, 0, -1))), swap())


def feed_forward(width, hidden):
    return chain(per_position(hidden), nn.GELU(), per_position(width))


class Positions(nn.HybridBlock):
    def __init__(self, length, width):
        super().__init__()
        self.table = self.params.get("positions_weight", shape=(length, width))

    def hybrid_forward(self, F, x, table):
        return F.broadcast_add(x, F.expand_dims(table, 0))


class CausalAttention(nn.HybridBlock):
    def __init__(self, width, length):
        super().__init__()
        self.width, self.length = width, length
        self.query, self.key, self.value, self.out = (per_position(width) for _ in range(4))

    def hybrid_forward(self, F, x):
        places = F.arange(self.length)
        future = F.broadcast_greater(places.reshape((1, 1, -1)), places.reshape((1, -1, 1)))
        scores = F.batch_dot(self.query(x), self.key(x), transpose_b=True) / self.width**0.5
        return self.out(
            F.batch_dot(F.softmax(F.broadcast_sub(scores, 1e4 * future)), self.value(x))
        )


def transformer(attention, depth, width):
    def block():
        return chain(
            residual(nn.LayerNorm(), attention()),
            residual(nn.LayerNorm(), feed_forward(width, 2 * width)),
        )

    return chain(Positions(16, width), *(block() for _ in range(depth)), nn.LayerNorm())


def pooled_tokens():
    return chain(apply(lambda F, x: F.mean(x, axis=1)), nn.Dense(10))


def cnn(width=16):
    convolutions = conv(width, "relu"), nn.MaxPool2D(), conv(2 * width, "relu"), nn.MaxPool2D()
    return chain(*convolutions, dense(1, 10, width=4 * width))


def batchnorm_cnn(width=4):
    first, last = normalized(3 * width, strides=2), normalized(8 * width, strides=2)
    return chain(first, normalized(6 * width), last, nn.GlobalAvgPool2D(), nn.Dense(10))


def resnet(width=16, has_second_block=True):
    def block():
        branch = normalized(width), conv(width, use_bias=False), nn.BatchNorm()
        return chain(residual(*branch), nn.Activation("relu"))

    second = block() if has_second_block else chain()
    return chain(normalized(width, strides=2), block(), second, nn.AvgPool2D(3), nn.Dense(10))


def vision_transformer(width=32):
    return chain(patches(width), transformer(partial(Attention, width), 1, width), pooled_tokens())


def recurrent_letters(kind, width=24):
    layers = nn.Embedding(len(LETTERS), width), kind(2 * width, layout="NTC")
    return chain(*layers, per_position(len(LETTERS)))


def layernorm_mlp():
    return chain(*(chain(nn.Dense(96), nn.LayerNorm(), nn.GELU()) for _ in range(4)), nn.Dense(10))


def dropout_mlp():
    return chain(*(chain(nn.Dense(n, "relu"), nn.Dropout(0.2)) for n in (256, 128)), nn.Dense(10))


def lenet():
    first, second = conv(6, "tanh", 5), nn.Conv2D(16, 3, activation="tanh")
    return chain(
        first, nn.AvgPool2D(), second, nn.Dense(120, "tanh"), nn.Dense(84, "tanh"), nn.Dense(10)
    )


def vgg():
    stages = (chain(normalized(n), nn.MaxPool2D()) for n in (8, 16, 32))
    return chain(*stages, nn.Dense(64), nn.BatchNorm(), nn.Activation("relu"), nn.Dense(10))


def all_convolutional():
    layers = (conv(n, "relu", strides=s) for n, s in ((16, 2), (16, 1), (32, 2), (32, 1)))
    return chain(*layers, nn.GlobalAvgPool2D(), nn.Dense(10))


def preactivation():
    def half():
        return chain(nn.BatchNorm(), nn.Activation("relu"), conv(24, use_bias=False))

    end = nn.BatchNorm(), nn.Activation("relu"), nn.GlobalAvgPool2D(), nn.Dense(10)
    return chain(
        conv(24, size=5, strides=3), residual(half(), half()), residual(half(), half()), *end
    )


def mobilenet():
    def separable(inputs, outputs, strides):
        return chain(normalized(inputs, groups=inputs, strides=strides), normalized(outputs, 1))

    body = normalized(16, strides=2), separable(16, 32, 2), separable(32, 64, 1)
    return chain(*body, nn.GlobalAvgPool2D(), nn.Dense(10))


def mixer():
    tokens = residual(nn.LayerNorm(), swap(), feed_forward(16, 32), swap())
    return chain(
        patches(32),
        tokens,
        residual(nn.LayerNorm(), feed_forward(32, 64)),
        nn.LayerNorm(),
        pooled_tokens(),
    )


def denoiser():
    up = nn.Conv2DTranspose(8, 4, 2, 1, activation="relu")
    return chain(conv(16, "relu", strides=2), conv(16, "relu"), up, conv(1))


def row_reader():
    rows = apply(lambda F, x: F.squeeze(x, axis=1))
    return chain(
        rows,
        gluon.rnn.GRU(48, layout="NTC"),
        apply(lambda F, h: F.slice_axis(h, 1, -1, None)),
        nn.Dense(10),
    )


def letter_transformer():
    body = transformer(partial(CausalAttention, 32, 16), 1, 32)
    return chain(nn.Embedding(len(LETTERS), 32), body, per_position(len(LETTERS)))


def letter_convolutions():
    def causal(dilation):
        layer = nn.Conv1D(48, 2, padding=dilation, dilation=dilation, activation="relu")
        return chain(layer, apply(lambda F, h: F.slice_axis(h, 2, 0, 16)))

    return chain(
        nn.Embedding(len(LETTERS), 24),
        swap(),
        causal(1),
        causal(2),
        swap(),
        per_position(len(LETTERS)),
    )


def residual_table():
    blocks = (residual(nn.BatchNorm(), nn.Dense(96, "relu"), nn.Dense(48)) for _ in range(2))
    return chain(nn.Dense(48), *blocks, nn.BatchNorm(), nn.Activation("relu"), nn.Dense(5))


def text_cnn():
    features = swap(), nn.Conv1D(32, 3, activation="relu"), nn.GlobalMaxPool1D()
    return chain(nn.Embedding(VOCABULARY, 24), *features, nn.Dense(len(TOPICS)))


def tagger(words=VOCABULARY):
    return chain(nn.Embedding(words, 24), gluon.rnn.GRU(32, layout="NTC"), per_position(2))


def bag_of_words():
    mean = apply(lambda F, x: F.mean(x, axis=1))
    return chain(nn.Embedding(VOCABULARY, 32), mean, dense(1, len(TOPICS)))


def word_model():
    return chain(nn.Embedding(VOCABULARY, 24), gluon.rnn.LSTM(32, layout="NTC"), per_position(500))


class Recommender(nn.HybridBlock):
    """The product of a student's vector with a lecturer's, or a `head` on both."""

    def __init__(self, head=None):
        super().__init__()
        self.students, self.lecturers = nn.Embedding(STUDENTS, 16), nn.Embedding(LECTURERS, 16)
        self.head = head

    def hybrid_forward(self, F, pairs):
        student, lecturer = F.split(pairs, 2, axis=1, squeeze_axis=True)
        vectors = self.students(student), self.lecturers(lecturer)
        if self.head is None:
            return F.sum(vectors[0] * vectors[1], axis=1, keepdims=True)
        return self.head(F.concat(*vectors))


TUNING = {
    "MLP, SGD": (partial(dense, 3, 10, width=128), fashion, "sgd", GLUON),
    "MLP, Adam": (partial(dense, 5, 10), fashion, "adam", TORCH),
    "tanh MLP": (partial(dense, 2, 10, "tanh", 128), fashion, "adam", KERAS),
    "CNN": (cnn, fashion, "adam", TORCH),
    "BatchNorm CNN": (batchnorm_cnn, fashion, "sgd", FAN_OUT),
    "ResNet": (resnet, fashion, "adam", FAN_OUT),
    "Vision Transformer": (vision_transformer, fashion, "adam", SMALL),
    "LSTM on letters": (partial(recurrent_letters, gluon.rnn.LSTM), text, "adam", TORCH),
    "MLP on a table": (partial(dense, 3, 1), partial(diamonds, "price"), "adam", TORCH),
    "dropout MLP": (dropout_mlp, fashion, "sgd", KERAS),
    "LeNet": (lenet, fashion, "sgd", GLUON),
    "MobileNet": (mobilenet, fashion, "adam", FAN_OUT),
    "mixer": (mixer, fashion, "adam", SMALL),
    "denoiser": (denoiser, noisy_fashion, "adam", TORCH),
    "CNN on words": (text_cnn, partial(words, "topic"), "adam", GLUON),
    "GRU tagger": (tagger, partial(words, "capitals"), "adam", mxinit.Xavier()),
    "matrix factorization": (Recommender, ratings, "adam", mxinit.Normal(0.1)),
}
SET_ASIDE = {
    "LayerNorm MLP": (layernorm_mlp, fashion, "adam", TORCH),
    "VGG": (vgg, fashion, "adam", FAN_OUT),
    "all-convolutional": (all_convolutional, fashion, "adam", KERAS),
    "pre-activation ResNet": (preactivation, fashion, "sgd", FAN_OUT),
    "GRU on rows": (row_reader, fashion, "adam", TORCH),
    "Transformer on letters": (letter_transformer, text, "adam", SMALL),
    "convolutions on letters": (letter_convolutions, text, "sgd", TORCH),
    "residual net on a table": (residual_table, partial(diamonds, "cut"), "adam", TORCH),
    "bag of words": (bag_of_words, partial(words, "topic"), "adam", KERAS),
    "LSTM on words": (word_model, partial(words, "next"), "adam", GLUON),
    "MLP on ratings": (lambda: Recommender(dense(2, 1, width=32)), ratings, "adam", GLUON),
}

"""Models that other people write."""

import mxnet as mx
from mxnet import gluon
from mxnet.gluon import nn

from benchmarks.workloads.nets import Attention
from tests.helpers import sequence


def dcgan_generator(width=32):
    net = nn.HybridSequential()
    for channels, stride, padding in ((4 * width, 1, 0), (2 * width, 2, 1), (width, 2, 1)):
        net.add(nn.Conv2DTranspose(channels, 4, stride, padding, use_bias=False))
        net.add(nn.BatchNorm(), nn.Activation("relu"))
    net.add(nn.Conv2DTranspose(3, 4, 2, 1, activation="tanh"))
    return net


class LanguageModel(gluon.Block):
    def __init__(self, vocabulary=200, width=48, recurrent=gluon.rnn.LSTM, **settings):
        super().__init__()
        self.output = nn.Dense(vocabulary, flatten=False)  # declared first, called last
        self.embed = nn.Embedding(vocabulary, width)
        self.rnn = recurrent(width, 2, layout="NTC", **settings)

    def forward(self, tokens):
        return self.output(self.rnn(self.embed(tokens)))


class Residual(gluon.HybridBlock):
    def __init__(self, *branch):
        super().__init__()
        self.branch = sequence(*branch)

    def hybrid_forward(self, F, x):
        return x + self.branch(x)


class Transformer(gluon.HybridBlock):
    """An encoder whose output layer is tied to its embedding."""

    def __init__(self, vocabulary=50, width=32, length=6, depth=3):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.position = self.params.get("position", shape=(1, length, width))
        self.layers = nn.HybridSequential()
        for _ in range(depth):
            wide, narrow = nn.Dense(2 * width, flatten=False), nn.Dense(width, flatten=False)
            self.layers.add(Residual(Attention(width), nn.Dropout(0.1)), nn.LayerNorm())
            self.layers.add(Residual(wide, nn.GELU(), narrow), nn.LayerNorm())
        self.output = nn.Dense(vocabulary, flatten=False, params=self.embed.params)

    def hybrid_forward(self, F, tokens, position):
        return self.output(self.layers(F.broadcast_add(self.embed(tokens), position)))


class ControlFlow(gluon.HybridBlock):
    def __init__(self, width=16):
        super().__init__()
        self.first, self.step = nn.Dense(width, flatten=False), nn.Dense(width, in_units=width)
        self.drop, self.last = nn.Dropout(0.2), nn.Dense(3)

    def hybrid_forward(self, F, x):
        def body(item, state):
            state = F.tanh(self.step(self.drop(state)) + item)
            return state, state

        items = F.swapaxes(self.first(x), 0, 1)
        _, state = F.contrib.foreach(body, items, F.zeros_like(F.sum(items, axis=0)))
        return self.last(state)


class Reuse(gluon.Block):
    def __init__(self, width=32, rounds=5):
        super().__init__()
        self.last, self.again, self.first = nn.Dense(3), nn.Dense(width), nn.Dense(width)
        self.rounds = rounds

    def forward(self, x):
        x = mx.nd.relu(self.first(x.reshape(x.shape[0], -1)))
        for _ in range(self.rounds):
            x = mx.nd.relu(self.again(x))
        return self.last(x)


class Unrolled(gluon.HybridBlock):
    def __init__(self, cell, length):
        super().__init__()
        self.cell, self.length, self.last = cell, length, nn.Dense(3)

    def hybrid_forward(self, F, x):
        return self.last(self.cell.unroll(self.length, x, merge_outputs=False)[0][-1])


def bucketing_module(batch=16, longest=6):
    def symbol_for(length):
        embedded = mx.sym.Embedding(mx.sym.var("data"), input_dim=50, output_dim=16, name="embed")
        outputs, _ = mx.rnn.LSTMCell(24, prefix="lstm_").unroll(length, embedded)
        logits = mx.sym.FullyConnected(outputs[-1], num_hidden=5, name="head")
        return mx.sym.SoftmaxOutput(logits, name="softmax"), ["data"], ["softmax_label"]

    module = mx.mod.BucketingModule(symbol_for, longest)
    module.bind([("data", (batch, longest))], [("softmax_label", (batch,))])
    return module


def tokens(batch=16, length=6, vocabulary=50):
    return mx.nd.random.randint(0, vocabulary, (batch, length)).astype("float32")


def sequences():
    return mx.nd.random.normal(shape=(16, 6, 8))


QUICK_MODELS = {
    "bidirectional LSTM": (lambda: LanguageModel(bidirectional=True, dropout=0.2), tokens),
    "bidirectional GRU": (
        lambda: LanguageModel(recurrent=gluon.rnn.GRU, bidirectional=True),
        tokens,
    ),
    "unrolled LSTM cell": (lambda: Unrolled(gluon.rnn.LSTMCell(16), 6), sequences),
    "unrolled GRU cell": (lambda: Unrolled(gluon.rnn.GRUCell(16), 6), sequences),
    "tied Transformer": (Transformer, tokens),
    "BucketingModule": (bucketing_module, tokens),
    "control flow": (ControlFlow, sequences),
    "reused layer": (lambda: Reuse(rounds=12), sequences),
    "DCGAN generator": (dcgan_generator, lambda: mx.nd.random.normal(shape=(8, 50, 1, 1))),
}

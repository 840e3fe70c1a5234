"""The blocks that workloads share, and the plainest nets."""

import mxinit  # noqa: F401  (before mxnet, for Python 3.12)

import mxnet as mx
from mxnet import gluon
from mxnet.gluon import nn
from mxnet.gluon.contrib.nn import HybridConcurrent


class Residual(nn.HybridSequential):
    def hybrid_forward(self, F, x):
        return x + super().hybrid_forward(F, x)


def chain(*layers, kind=nn.HybridSequential):
    net = kind()
    net.add(*layers)
    return net


def dense(depth, outputs, activation="relu", width=64):
    return chain(*(nn.Dense(width, activation) for _ in range(depth)), nn.Dense(outputs))


def conv(channels=8, activation="relu", **settings):
    return nn.Conv2D(channels, 3, padding=1, activation=activation, **settings)


def normalized(layer):
    return chain(layer, nn.BatchNorm(), nn.Activation("relu"))


def lenet():
    return chain(conv(), nn.MaxPool2D(), conv(16), nn.MaxPool2D(), *dense(1, 10))


def residual(depth, outputs, width=64):
    blocks = (chain(*dense(1, width, width=width), kind=Residual) for _ in range(depth))
    return chain(nn.Dense(width), *blocks, nn.Dense(outputs))


def resnet(depth):
    def block():
        branch = normalized(conv(activation=None)), conv(activation=None), nn.BatchNorm()
        return chain(chain(*branch, kind=Residual), nn.Activation("relu"))

    stem = normalized(conv(activation=None))
    return chain(stem, *(block() for _ in range(depth)), nn.GlobalAvgPool2D(), nn.Dense(10))


class UNet(nn.HybridBlock):
    def __init__(self, norm):
        super().__init__()

        def level(channels):
            return normalized(conv(channels, None)) if norm else conv(channels)

        self.first = level(8)
        self.second = chain(nn.MaxPool2D(), level(16))
        self.bottom = chain(nn.MaxPool2D(), level(16), nn.Conv2DTranspose(16, 2, 2))
        self.up = chain(level(16), nn.Conv2DTranspose(8, 2, 2))
        self.last = chain(level(8), nn.Conv2D(1, 1))

    def hybrid_forward(self, F, x):
        first = self.first(x)
        second = self.second(first)
        return self.last(F.concat(first, self.up(F.concat(second, self.bottom(second)))))


class VAE(nn.HybridBlock):
    """Returns the logits of the pixels, and the KL term."""

    def __init__(self, depth, activation):
        super().__init__()
        self.encoder = chain(*dense(depth, 1, activation)[:-1])
        self.mean, self.log_variance = nn.Dense(6), nn.Dense(6)
        self.decoder = dense(depth, 64, activation)

    def hybrid_forward(self, F, x):
        hidden = self.encoder(x)
        mean, log_variance = self.mean(hidden), self.log_variance(hidden)
        code = mean + F.exp(log_variance / 2) * F.random.normal_like(mean)
        divergence = F.sum(F.exp(log_variance) + mean**2 - 1 - log_variance, axis=1) / 2
        return self.decoder(code), divergence


def language_model(recurrent, depth):
    return chain(nn.Embedding(27, 16), recurrent(32, depth, "NTC"), nn.Dense(27, flatten=False))


class Attention(nn.HybridBlock):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.out = nn.Dense(3 * width, flatten=False), nn.Dense(width, flatten=False)
        self.scale = width**-0.5

    def hybrid_forward(self, F, x):
        query, key, value = F.split(self.qkv(x), 3, axis=2)
        scores = F.softmax(F.batch_dot(query, key, transpose_b=True) * self.scale)
        return self.out(F.batch_dot(scores, value))


class Transformer(nn.HybridBlock):
    def __init__(self, depth, pre_norm, vocabulary=10, length=8, width=24):
        super().__init__()
        self.words = nn.Embedding(vocabulary, width)
        self.positions = self.params.get("positions", shape=(1, length, width))
        self.layers = nn.HybridSequential()
        for _ in range(depth):
            wide, narrow = (
                nn.Dense(2 * width, "relu", flatten=False),
                nn.Dense(width, flatten=False),
            )
            for branch in ([Attention(width)], [wide, narrow]):
                if pre_norm:
                    self.layers.add(chain(nn.LayerNorm(), *branch, kind=Residual))
                else:
                    self.layers.add(chain(*branch, kind=Residual), nn.LayerNorm())
        self.layers.add(*[nn.LayerNorm()] * pre_norm, nn.Dense(vocabulary, flatten=False))

    def hybrid_forward(self, F, tokens, positions):
        return self.layers(F.broadcast_add(self.words(tokens), positions))


class Forecaster(nn.HybridBlock):
    """Returns its own loss, a Gaussian's negative log-likelihood, as GluonTS's networks do."""

    def __init__(self, depth=3):
        super().__init__()
        self.body = chain(*dense(depth, 1)[:-1])
        self.mean, self.spread = nn.Dense(4), nn.Dense(4, "softrelu")

    def hybrid_forward(self, F, past, future):
        hidden = self.body(past)
        spread = self.spread(hidden) + 0.01
        return F.mean(F.square((future - self.mean(hidden)) / spread) / 2 + F.log(spread), axis=1)


def module(net, shape, loss_layer, label_shape):
    """`net` as a bound Module that ends in `loss_layer`."""
    output = loss_layer(net(mx.sym.var("data")), mx.sym.var("label"))
    made = mx.mod.Module(output, label_names=["label"])
    made.bind([("data", shape)], [("label", label_shape)])
    return made


def vae_loss(outputs, pixels):
    logits, divergence = outputs
    return gluon.loss.SigmoidBCELoss()(logits, pixels) + 0.2 * divergence / 64


def apply(function):
    return nn.HybridLambda(function)


def swapped(first, second):
    return apply(lambda F, x: F.swapaxes(x, first, second))


def reshaped(*shape):
    return apply(lambda F, x: F.reshape(x, shape))


def mean_over(axis):
    return apply(lambda F, x: F.mean(x, axis))


def per_position(units, activation=None):
    return nn.Dense(units, activation, flatten=False)


class Growing(nn.HybridSequential):
    def hybrid_forward(self, F, x):
        return F.concat(x, super().hybrid_forward(F, x))


def causal(channels, dilation, activation=None):
    layer = nn.Conv1D(channels, 2, padding=dilation, dilation=dilation, activation=activation)
    return chain(layer, apply(lambda F, x: F.slice_axis(x, axis=2, begin=0, end=-dilation)))


def side_by_side(*branches):
    return chain(*branches, kind=lambda: HybridConcurrent(1))


class Joined(nn.HybridBlock):
    """`join(F, x, *outputs)`, of blocks that all read x."""

    def __init__(self, join, *blocks):
        super().__init__()
        self.join, self.blocks = join, chain(*blocks)

    def hybrid_forward(self, F, x):
        return self.join(F, x, *(block(x) for block in self.blocks))


def repeated(depth, block):
    return chain(*(block() for _ in range(depth)))


def summed(*branches):
    return Joined(lambda F, _, *outputs: F.add_n(*outputs), *branches)


def rows_as_tokens(width=16):
    return chain(reshaped(0, 8, 8), per_position(width))


def pointwise(channels, activation="relu"):
    return nn.Conv2D(channels, 1, activation=activation)


def part(axis, begin, end):
    return apply(lambda F, x: F.slice_axis(x, axis=axis, begin=begin, end=end))


def product(*branches):
    return Joined(lambda F, _, left, right: F.broadcast_mul(left, right), *branches)

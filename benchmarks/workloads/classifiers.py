"""Convolutional classifiers."""

import mxinit  # noqa: F401  (before mxnet, for Python 3.12)

from mxnet.gluon import nn

from . import data
from .losses import (
    CLASSES,
)
from .nets import (
    Growing,
    Joined,
    Residual,
    apply,
    chain,
    conv,
    dense,
    normalized,
    part,
    pointwise,
    product,
    repeated,
    reshaped,
    side_by_side,
    summed,
    swapped,
)


def densenet(depth, norm):
    def layer():
        before = [nn.BatchNorm()] * norm
        return chain(*before, nn.Activation("relu"), conv(8, None), kind=Growing)

    layers = (layer() for _ in range(depth))
    return chain(conv(8, None), nn.AvgPool2D(), *layers, nn.Activation("relu"), nn.Dense(10))


def mobilenet(depth, norm):
    def bent(layer):
        relu6 = apply(lambda F, x: F.clip(x, 0, 6))
        return chain(layer, nn.BatchNorm(), relu6) if norm else chain(layer, nn.Swish())

    pairs = (chain(bent(conv(16, None, groups=16)), bent(nn.Conv2D(16, 1))) for _ in range(depth))
    return chain(bent(conv(16, None, strides=2)), *pairs, nn.Dense(10))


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


def normalized_by_sample(depth, norm):
    layers = (chain(conv(8, None), norm(), nn.Activation("relu")) for _ in range(depth))
    return chain(conv(), nn.MaxPool2D(), *layers, nn.Dense(10))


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


def capsules(depth):
    def squash(F, x):
        length = F.sum(x**2, axis=2, keepdims=True)
        return F.broadcast_mul(x, F.sqrt(length + 1e-8) / (1 + length))

    layers = (chain(nn.Dense(48), reshaped(0, 12, 4), apply(squash)) for _ in range(depth))
    return chain(conv(strides=2), *layers, nn.Dense(10))


def bilinear_pooling(depth):
    pairs = apply(lambda F, x: F.batch_dot(x, x, transpose_b=True) / 16)
    layers = (conv(12) for _ in range(depth))
    return chain(conv(12, strides=2), *layers, reshaped(0, 0, -1), pairs, nn.Dense(10))


def resnext(depth, norm):
    def bent(layer):
        return normalized(layer) if norm else chain(layer, nn.Activation("relu"))

    def block():
        layers = bent(nn.Conv2D(8, 1)), bent(conv(8, None, groups=2)), nn.Conv2D(16, 1)
        return chain(chain(*layers, kind=Residual), nn.Activation("relu"))

    return chain(conv(16, strides=2), *(block() for _ in range(depth)), nn.Dense(10))


def spatial_attention(depth):
    def block():
        summary = apply(lambda F, x: F.concat(F.mean(x, 1, True), F.max(x, 1, True)))
        mask = chain(summary, conv(1, "sigmoid"))
        return chain(conv(), Joined(lambda F, x, mask: F.broadcast_mul(x, mask), mask))

    return chain(conv(strides=2), *(block() for _ in range(depth)), nn.Dense(10))


def volumes(depth):
    layers = (nn.Conv3D(8, 2, activation="relu") for _ in range(depth))
    return chain(reshaped(0, 1, 4, 4, 4), *layers, *dense(1, 10, width=32))


def alexnet(depth):
    local = apply(lambda F, x: F.LRN(x, nsize=5))
    top = (chain(nn.Dense(48, "relu"), nn.Dropout(0.2)) for _ in range(depth))
    return chain(conv(), local, nn.MaxPool2D(3, 2), conv(16), *top, nn.Dense(10))


def ghostnet(depth):
    def block():
        cheap = Joined(lambda F, x, ghost: F.concat(x, ghost), conv(4, groups=4))
        return chain(nn.Conv2D(4, 1, activation="relu"), cheap)

    return chain(conv(strides=2), repeated(depth, block), nn.Dense(10))


def repvgg(depth):
    def block():
        branches = (chain(x, nn.BatchNorm()) for x in (conv(8, None), nn.Conv2D(8, 1)))
        return chain(summed(*branches, nn.BatchNorm()), nn.Activation("relu"))

    return chain(conv(strides=2), repeated(depth, block), nn.Dense(10))


def network_in_network(depth):
    local = repeated(depth, lambda: nn.Conv2D(24, 1, activation="relu"))
    first = nn.Conv2D(24, 5, 2, 1, activation="relu")
    return chain(first, local, nn.Conv2D(10, 1), nn.GlobalAvgPool2D(), nn.Flatten())


class Res2Block(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.scales, self.merge = repeated(2, lambda: conv(4)), nn.Conv2D(12, 1)

    def hybrid_forward(self, F, x):
        first, second, third = F.split(x, 3, axis=1)
        second = self.scales[0](second)
        return F.relu(x + self.merge(F.concat(first, second, self.scales[1](second + third))))


def res2net(depth):
    return chain(conv(12, strides=2), repeated(depth, Res2Block), nn.Dense(10))


def selective_kernels(depth):
    def join(F, _, near, far, choice):
        return F.broadcast_mul(near, choice) + F.broadcast_mul(far, 1 - choice)

    def block():
        choice = chain(nn.GlobalAvgPool2D(), nn.Conv2D(8, 1, activation="sigmoid"))
        return Joined(join, nn.Conv2D(8, 1, activation="relu"), conv(), choice)

    return chain(conv(strides=2), repeated(depth, block), nn.Dense(10))


def xception(depth):
    def separable():
        return normalized(chain(conv(8, None, groups=8), nn.Conv2D(8, 1)))

    exit_flow = summed(chain(repeated(depth, separable), nn.MaxPool2D()), nn.Conv2D(8, 1, 2))
    return chain(conv(strides=2), exit_flow, nn.Dense(10))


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


FAMILIES = {
    "SqueezeNet": (data.digits, CLASSES, squeezenet, (2,), (3,)),
    "GroupNorm": (data.digits, CLASSES, normalized_by_sample, (3, nn.GroupNorm), (5, nn.GroupNorm)),
    "ShuffleNet": (data.digits, CLASSES, shufflenet, (1,), (3,)),
    "ConvNeXt": (data.digits, CLASSES, convnext, (2,), (3,)),
    "capsules": (data.digits, CLASSES, capsules, (1,), (2,)),
    "bilinear pooling": (data.digits, CLASSES, bilinear_pooling, (1,), (2,)),
    "ResNeXt": (data.digits, CLASSES, resnext, (2, True), (3, False)),
    "spatial attention": (data.digits, CLASSES, spatial_attention, (1,), (2,)),
    "volumes": (data.digits, CLASSES, volumes, (1,), (2,)),
    "AlexNet": (data.digits, CLASSES, alexnet, (1,), (2,)),
    "GhostNet": (data.digits, CLASSES, ghostnet, (1,), (2,)),
    "RepVGG": (data.digits, CLASSES, repvgg, (1,), (2,)),
    "network in network": (data.digits, CLASSES, network_in_network, (1,), (2,)),
    "Res2Net": (data.digits, CLASSES, res2net, (1,), (2,)),
    "selective kernels": (data.digits, CLASSES, selective_kernels, (1,), (2,)),
    "Xception": (data.digits, CLASSES, xception, (1,), (2,)),
    "Inception": (data.digits, CLASSES, inception, (1,), (2,)),
    "cross stage": (data.digits, CLASSES, cross_stage, (1,), (2,)),
    "ConvMixer": (data.digits, CLASSES, convmixer, (1,), (2,)),
    "channel attention": (data.digits, CLASSES, channel_attention, (1,), (2,)),
    "shift": (data.digits, CLASSES, shift_net, (1,), (3,)),
    "all-convolutional": (data.digits, CLASSES, all_convolutional, (1,), (2,)),
    "factorized kernels": (data.digits, CLASSES, factorized_kernels, (1,), (2,)),
    "pre-activation": (data.digits, CLASSES, preactivation, (1,), (2,)),
    "VoVNet": (data.digits, CLASSES, one_shot_aggregation, (1,), (2,)),
    "StarNet": (data.digits, CLASSES, star_blocks, (1,), (2,)),
    "non-local": (data.digits, CLASSES, non_local, (1,), (2,)),
}

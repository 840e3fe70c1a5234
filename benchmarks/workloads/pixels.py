"""Convolutional nets that segment, restore or locate."""

import mxinit  # noqa: F401  (before mxnet, for Python 3.12)

from mxnet.gluon import nn

from . import data
from .losses import (
    TAGS,
    VALUES,
)
from .nets import (
    Joined,
    Residual,
    apply,
    chain,
    conv,
    normalized,
    pointwise,
    product,
    repeated,
    reshaped,
    side_by_side,
)


def upscaler(depth, activation):
    layers = (conv(12, activation) for _ in range(depth))
    return chain(nn.AvgPool2D(), *layers, conv(4, None), apply(lambda F, x: F.depth_to_space(x, 2)))


def localizer(depth):
    layers = (chain(conv(8, None, strides=2), nn.PReLU()) for _ in range(2))
    return chain(*layers, *(chain(nn.Dense(32), nn.PReLU()) for _ in range(depth)), nn.Dense(2))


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


def pyramid(depth):
    """As in an FPN, a coarse level is enlarged and added to a fine one."""
    coarse = chain(conv(strides=2), *(conv() for _ in range(depth)), nn.Conv2D(8, 1))

    def join(F, _, lateral, coarse):
        return lateral + F.repeat(F.repeat(coarse, 2, axis=2), 2, axis=3)

    return chain(conv(), Joined(join, nn.Conv2D(8, 1), coarse), conv(1, None))


def atrous_pyramid(depth):
    rates = (nn.Conv2D(4, 3, padding=n, dilation=n, activation="relu") for n in (1, 2))
    return chain(repeated(depth, lambda: conv(4)), side_by_side(*rates), nn.Conv2D(1, 1))


def hourglass(depth):
    enlarged = apply(lambda F, x: F.repeat(F.repeat(x, 2, axis=2), 2, axis=3))
    return chain(conv(4), nn.MaxPool2D(), repeated(depth, conv), enlarged, conv(1, None))


def noise_subtraction(depth):
    noise = chain(repeated(depth, lambda: conv(4)), conv(1, None))
    return Joined(lambda F, x, noise: x - noise, noise)


def darknet(depth):
    def unit(channels, size, **settings):
        layer = nn.Conv2D(channels, size, padding=size // 2, use_bias=False, **settings)
        return chain(layer, nn.BatchNorm(), nn.LeakyReLU(0.1))

    blocks = repeated(depth, lambda: chain(unit(4, 1), unit(8, 3), kind=Residual))
    return chain(unit(8, 3, strides=3), blocks, nn.Dense(2))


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


def gated_convolutions(depth):
    block = lambda: product(conv(4, "tanh"), pointwise(4, "sigmoid"))  # noqa: E731
    return chain(conv(4), repeated(depth, block), pointwise(1, None))


def pyramid_pooling(depth):
    def context():
        enlarged = apply(lambda F, x: F.repeat(F.repeat(x, 4, axis=2), 4, axis=3))
        pooled = chain(nn.AvgPool2D(4), pointwise(2), enlarged)
        return Joined(lambda F, x, pooled: F.concat(x, pooled), pooled)

    return chain(repeated(depth, lambda: conv(4)), context(), pointwise(1, None))


def coordinate_channels(depth):
    def with_places(F, x):
        steps = F.arange(12) / 6 - 1
        grids = (F.broadcast_like(F.reshape(steps, s), x) for s in ((1, 1, 12, 1), (1, 1, 1, 12)))
        return F.concat(x, *grids)

    body = conv(8, strides=3), repeated(depth, lambda: pointwise(8))
    return chain(apply(with_places), *body, nn.GlobalMaxPool2D(), nn.Dense(2))


FAMILIES = {
    "upscaling": (data.sharp_digits, VALUES, upscaler, (2, "tanh"), (4, "relu")),
    "localizer": (data.placed_digits, VALUES, localizer, (1,), (3,)),
    "grid detector": (data.marked_cells, TAGS, grid_detector, (1,), (3,)),
    "deconvolutions": (data.sharp_digits, VALUES, deconvolutions, (True,), (False,)),
    "InstanceNorm": (data.ink, TAGS, instance_norm, (2,), (3,)),
    "pyramid": (data.ink, TAGS, pyramid, (1,), (2,)),
    "atrous pyramid": (data.ink, TAGS, atrous_pyramid, (1,), (2,)),
    "hourglass": (data.ink, TAGS, hourglass, (1,), (2,)),
    "noise subtraction": (data.photo_patches, VALUES, noise_subtraction, (2,), (3,)),
    "Darknet": (data.placed_digits, VALUES, darknet, (1,), (2,)),
    "soft argmax": (data.placed_digits, VALUES, soft_argmax, (1,), (2,)),
    "LinkNet": (data.ink, TAGS, linknet, (1,), (2,)),
    "back projection": (data.photo_patches, VALUES, back_projection, (1,), (2,)),
    "gated convolutions": (data.photo_patches, VALUES, gated_convolutions, (1,), (2,)),
    "pyramid pooling": (data.ink, TAGS, pyramid_pooling, (1,), (2,)),
    "CoordConv": (data.placed_digits, VALUES, coordinate_channels, (1,), (2,)),
}

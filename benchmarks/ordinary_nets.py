"""`suggest` beside the usual initializers on nets that train anyway."""

import sys

import mxinit

from mxnet.gluon import nn
from mxnet.gluon.model_zoo.vision import BasicBlockV1, ResNetV1

from examples.deep_nets import Residual, chain, conv, table


def normalized(layer):
    return chain(layer, nn.BatchNorm(), nn.Activation("relu"))


def bare_conv():
    return nn.Conv2D(16, 3, padding=1)


NETS = {
    "2 ReLU layers": lambda: mxinit.MLP([128, 64], 10),
    "8 ReLU layers": lambda: mxinit.MLP([63] * 8, 10),
    "3 tanh layers": lambda: mxinit.MLP([64] * 3, 10, "tanh"),
    "2 sigmoid layers": lambda: mxinit.MLP([64] * 2, 10, "sigmoid"),
    "LeNet": lambda: chain(
        conv(8), nn.MaxPool2D(), conv(), nn.MaxPool2D(), nn.Dense(64, "relu"), nn.Dense(10)
    ),
    "6 convolutions, pooled": lambda: chain(
        *(chain(conv(c), conv(c), nn.MaxPool2D()) for c in (16, 32, 32)),
        nn.Dense(64, "relu"),
        nn.Dense(10),
    ),
    "4 BatchNorm layers": lambda: chain(
        *(normalized(nn.Dense(64)) for _ in range(4)), nn.Dense(10)
    ),
    "8 BatchNorm convolutions": lambda: chain(
        *(normalized(bare_conv()) for _ in range(8)), nn.GlobalAvgPool2D(), nn.Dense(10)
    ),
    "3 BatchNorm ResNet blocks": lambda: chain(
        normalized(bare_conv()),
        *(
            chain(normalized(bare_conv()), bare_conv(), nn.BatchNorm(), kind=Residual)
            for _ in range(3)
        ),
        nn.GlobalAvgPool2D(),
        nn.Dense(10),
    ),
    "narrow ResNet-18": lambda: ResNetV1(
        BasicBlockV1, [2] * 4, [8, 8, 16, 32, 64], 10, thumbnail=True
    ),
}

if __name__ == "__main__":
    print(table({name: NETS[name] for name in sys.argv[1:] or NETS}))

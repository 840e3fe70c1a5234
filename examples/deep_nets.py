"""Train very deep nets without normalization on scikit-learn's digits, from five initializations.

python examples/deep_nets.py                   # the whole table
python examples/deep_nets.py "100 ReLU layers"   # one row
"""

import argparse

import mxinit

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from mxnet.gluon import nn
from sklearn.datasets import load_digits
from tabulate import tabulate

images, digits = load_digits(return_X_y=True)
order = np.random.RandomState(0).permutation(len(images))
images, digits = images[order].reshape(-1, 1, 8, 8).astype("float32") / 16, digits[order]
TRAIN, TEST = (images[:1300], digits[:1300]), (images[1300:], digits[1300:])
BATCH = TRAIN[0][:200]  # what suggest and calibrate look at


class Residual(nn.HybridSequential):
    def hybrid_forward(self, F, x):
        return x + super().hybrid_forward(F, x)


def chain(*layers, kind=nn.HybridSequential):
    net = kind()
    net.add(*layers)
    return net


def residual_block(width=64):
    return chain(nn.Dense(width, "relu"), nn.Dense(width), kind=Residual)


def conv(channels=16):
    return nn.Conv2D(channels, 3, padding=1, activation="relu")


NETS = {
    "100 ReLU layers": lambda: mxinit.MLP([64] * 100, 10),
    "100 tanh layers": lambda: mxinit.MLP([64] * 100, 10, "tanh"),
    "50 convolutions": lambda: chain(*(conv() for _ in range(50)), nn.Dense(10)),
    "50 residual blocks": lambda: chain(
        nn.Dense(64), *(residual_block() for _ in range(50)), nn.Dense(10)
    ),
}


def lsuv(net, seed):
    mxinit.initialize(net, mxinit.Orthogonal(), BATCH, seed=seed)
    mxinit.calibrate(net, BATCH)


def using(init):
    return lambda net, seed: mxinit.initialize(net, init, BATCH, seed=seed)


METHODS = {
    "MXNet's default": using(mx.init.Uniform()),
    "Xavier": using(mxinit.Xavier()),
    "Kaiming": using(mxinit.Kaiming()),
    "LSUV": lsuv,
    "suggest": lambda net, seed: using(mxinit.suggest(net, BATCH))(net, seed),
}


def train(net, seed=0, steps=500, rate=0.001):
    """Test accuracy after plain SGD with momentum 0.9, on batches of 50."""
    mx.random.seed(seed)
    net.hybridize(static_alloc=True)
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": rate, "momentum": 0.9})
    loss = gluon.loss.SoftmaxCrossEntropyLoss()
    for rows in np.random.RandomState(seed).randint(len(TRAIN[0]), size=(steps, 50)):
        with autograd.record():
            error = loss(net(mx.nd.array(TRAIN[0][rows])), mx.nd.array(TRAIN[1][rows]))
        error.backward()
        trainer.step(50)
        error.wait_to_read()
    return float(np.mean(net(mx.nd.array(TEST[0])).asnumpy().argmax(axis=1) == TEST[1]))


def median_accuracy(make, method, seeds=3, **settings):
    scores = []
    for seed in range(seeds):
        net = make()
        method(net, seed)
        scores.append(train(net, seed, **settings))
    return np.median(scores)


def table(nets, methods=METHODS, **settings):
    rows = [
        [name, *(f"{median_accuracy(make, m, **settings):.1%}" for m in methods.values())]
        for name, make in nets.items()
    ]
    return tabulate(rows, ["Net", *methods], "github")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("nets", nargs="*", default=list(NETS))
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    print(table({name: NETS[name] for name in args.nets}, steps=args.steps, seeds=args.seeds))

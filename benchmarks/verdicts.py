"""How often `diagnose` is right: its verdict before training, against the outcome on digits.

Pairs of a net and an initializer are drawn at random. The thresholds were chosen on the pairs of
`--draw tuning`; the default draw played no part in that.
"""

import argparse
import multiprocessing
import os
import random
from collections import Counter

import mxinit

import mxnet as mx
from mxnet import gluon
from mxnet.gluon import nn
from tqdm import tqdm

from examples.deep_nets import BATCH, METHODS, Residual, chain, train, using

RATES, STEPS = (0.001, 0.01), 400
NEAR_CHANCE, TRAINS = 0.25, 0.8

ACTIVATIONS = {
    "relu": lambda: nn.Activation("relu"),
    "tanh": lambda: nn.Activation("tanh"),
    "sigmoid": lambda: nn.Activation("sigmoid"),
    "leaky": lambda: nn.LeakyReLU(0.1),
    "elu": nn.ELU,
    "swish": nn.Swish,
}
DEPTHS = {
    "dense": (1, 2, 3, 5, 8, 12, 20, 30, 50),
    "dense+norm": (2, 5, 10, 20, 40),
    "conv": (1, 2, 4, 6, 10, 20),
    "conv+norm": (2, 4, 10),
    "residual": (3, 8, 15, 30),
    "residual+norm": (3, 10),
    "lstm": (1, 2),
}
INITS = {
    **METHODS,
    "Uniform(0.01)": using(mxinit.Uniform(0.01)),
    "Normal(0.01)": using(mxinit.Normal(0.01)),
    "Normal(0.1)": using(mxinit.Normal(0.1)),
    "Normal(0.3)": using(mxinit.Normal(0.3)),
    "Normal(1)": using(mxinit.Normal(1)),
    "Uniform(0, 0.1)": using(mxinit.Uniform.between(0, 0.1)),
    "Gaussian Xavier": using(mxinit.Xavier("gaussian")),
    "Orthogonal": using(mxinit.Orthogonal()),
    "PyTorch": using(mxinit.presets.pytorch()),
    "zeros": using(mxinit.Constant(0)),
    "Constant(0.02)": using(mxinit.Constant(0.02)),
    "bias -2": using(
        mxinit.Scheme([mxinit.Rule(mxinit.Constant(-2), role="bias")], "mxinit.kaiming")
    ),
}


def draw_pair(draw, number):
    pick = random.Random(f"{draw} {number}").choice
    family = pick([*DEPTHS, "dense", "dense", "dense", "conv"])
    activation = pick([*ACTIVATIONS, "relu", "relu", "relu", "tanh"])
    return family, pick(DEPTHS[family]), pick((32, 64, 96)), activation, pick(list(INITS)), number


def build(family, depth, width, activation, init, seed):
    def unit():
        conv = family.startswith("conv")
        layer = nn.Conv2D(width // 4, 3, padding=1) if conv else nn.Dense(width)
        return [layer, *([nn.BatchNorm()] if "norm" in family else []), ACTIVATIONS[activation]()]

    if family == "lstm":
        body = [
            nn.HybridLambda(lambda F, x: x.reshape((0, 8, 8))),
            gluon.rnn.LSTM(width, depth, "NTC"),
        ]
    elif family.startswith("residual"):
        body = [
            nn.Dense(width),
            *(chain(*unit(), *unit()[:-1], kind=Residual) for _ in range(depth)),
        ]
    else:
        body = [layer for _ in range(depth) for layer in unit()]
    net = chain(*body, nn.Dense(10))
    INITS[init](net, seed)
    return net


def outcome(pair):
    """The better of two rates, so that a rate that is too high is not blamed on the weights."""
    return max(train(build(*pair), pair[-1], STEPS, rate) for rate in RATES)


def judge(pair):
    return pair, not mxinit.diagnose(build(*pair), mx.nd.array(BATCH)).ok, outcome(pair)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draw", default="test")
    parser.add_argument("--pairs", type=int, default=400)
    args = parser.parse_args()
    pairs = [draw_pair(args.draw, number) for number in range(args.pairs)]
    os.environ["OMP_NUM_THREADS"] = "1"
    with multiprocessing.get_context("spawn").Pool() as pool:
        results = list(tqdm(pool.imap(judge, pairs), total=len(pairs), mininterval=10))
    total, flagged = Counter(), Counter()
    for pair, alarm, score in results:
        group = "near chance" if score < NEAR_CHANCE else "train" if score >= TRAINS else "between"
        total[group] += 1
        flagged[group] += alarm
        if (group, alarm) in (("near chance", False), ("train", True)):
            print("false alarm" if alarm else "missed", pair, f"{score:.0%}")
    for group, count in total.items():
        print(f"{group}: {flagged[group]} of {count} flagged ({flagged[group] / count:.1%})")


if __name__ == "__main__":
    main()

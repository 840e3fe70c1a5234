"""Whether `suggest` trains better than the usual initializers, by held-out loss.

A run has batches of 32, and a learning rate that is constant for half of it and then falls to 0.
A learning rate is tuned on one seed, and then run with three. There are two measures:

- steps: how many times our 500 steps the best rival needs for our loss, each at its best learning
  rate. The rival runs at powers of two of our steps, between which they are interpolated.
- epochs: our loss over the authors' after four epochs of 8,000 samples, at the learning rate that
  is best for their initializer.
"""

import argparse
import hashlib
import itertools
import math
from functools import cache, partial

import mxinit

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from tabulate import tabulate

from benchmarks.outcomes import on_each_core, saved
from benchmarks.real_nets import SET_ASIDE, TUNING
from benchmarks.workloads.workload import BATCH, OPTIMIZERS

NETS = {**TUNING, **SET_ASIDE}
RIVALS, SEEDS, HELD_OUT = ("authors'", "Xavier", "Kaiming", "LSUV"), (0, 1, 2), 4096
STEPS, EPOCHS, EPOCH = 500, 4, 8000
FIRST_RATES = {"sgd": 0.04, "adam": 0.005}


def batches(name, seed, samples=None):
    inputs, labels = (array[HELD_OUT:][:samples] for array in NETS[name][1]())
    stream = np.random.RandomState(seed)
    while True:
        order = stream.permutation(len(inputs))
        for rows in order[: len(inputs) // BATCH * BATCH].reshape(-1, BATCH):
            yield mx.nd.array(inputs[rows]), mx.nd.array(labels[rows])


def loss_of(name):
    labels = NETS[name][1]()[1][:100]
    return gluon.loss.L2Loss() if (labels % 1).any() else gluon.loss.SoftmaxCELoss()


@cache
def suggestion(name, seed, samples=None):
    """For the net under its authors' initializer, fitted to the batches that a run begins with."""
    net = initialized(name, "authors'", seed)
    return mxinit.suggest(net, batches=batches(name, seed, samples), loss=loss_of(name), seed=seed)


def initialized(name, init_name, seed, samples=None):
    net, x = NETS[name][0](), mx.nd.array(NETS[name][1]()[0][-256:])
    inits = {"authors'": NETS[name][3], "Xavier": mxinit.Xavier(), "Kaiming": mxinit.Kaiming()}
    if init_name == "suggest":
        mxinit.initialize(net, suggestion(name, seed, samples), x)
    elif init_name.startswith("["):  # a config
        mxinit.initialize(net, init_name, x, seed=seed)
    else:
        mxinit.initialize(net, inits.get(init_name, mxinit.Orthogonal()), x, seed=seed)
    if init_name == "LSUV":
        mxinit.calibrate(net, x)
    net.hybridize(static_alloc=True)
    return net


def held_out(name, net):
    """The loss, and the accuracy where there are classes."""
    inputs, labels = (mx.nd.array(array[:HELD_OUT]) for array in NETS[name][1]())
    outputs = mx.nd.concat(*(net(part) for part in inputs.split(16, axis=0)), dim=0)
    loss = float(np.nan_to_num(loss_of(name)(outputs, labels).mean().asscalar(), nan=np.inf))
    has_classes = isinstance(loss_of(name), gluon.loss.SoftmaxCELoss)
    return loss, float(
        (outputs.argmax(-1) == labels).mean().asscalar()
    ) if has_classes else math.nan


def train(name, init_name, rate, steps, seed, samples=None, points=None, every=0):
    if init_name == "suggest":
        suggestion(name, seed, samples)  # before the seed is set, so that a cached one is the same
    mx.random.seed(seed)
    net = initialized(name, init_name, seed, samples)
    return fit(net, name, rate, steps, seed, samples, points, every)


def fit(net, name, rate, steps, seed, samples=None, points=None, every=0):
    loss, optimizer = loss_of(name), NETS[name][2]
    loss.hybridize(static_alloc=True)
    trainer = gluon.Trainer(net.collect_params(), optimizer, OPTIMIZERS[optimizer])
    for step, (x, y) in enumerate(itertools.islice(batches(name, seed, samples), steps)):
        if every and not step % every:
            points.append((step, held_out(name, net)[0]))
        trainer.set_learning_rate(rate * min(1, 2 - 2 * step / steps))
        with autograd.record():
            error = loss(net(x), y)
        error.backward()
        trainer.step(BATCH)
        if not np.isfinite(error.asnumpy()).all():
            return math.inf, 0
    return held_out(name, net)


def result(name, init_name, rate, steps, seed, samples=None):
    config = init_name
    if init_name == "suggest":
        config = hashlib.sha256(suggestion(name, seed, samples).dumps().encode()).hexdigest()
    run = partial(train, name, init_name, rate, steps, seed, samples)
    return saved(["steps", name, config, rate, steps, seed, samples], run)


def best_rate(name, init_name, steps, first, samples=None):
    """Climb in factors of two, until both neighbours are worse."""
    place = 0
    while True:
        near = {
            p: result(name, init_name, first * 2.0**p, steps, 0, samples)[0]
            for p in (place - 1, place, place + 1)
        }
        best = min(near, key=near.get)
        if best == place or abs(best) > 8:
            return first * 2.0**place, near[place]
        place = best


def over_seeds(name, init_name, rate, steps, samples=None):
    """The mean loss and accuracy."""
    return np.mean([result(name, init_name, rate, steps, s, samples) for s in SEEDS], axis=0)


def at_its_best(name, init_name, steps, first):
    return over_seeds(name, init_name, best_rate(name, init_name, steps, first)[0], steps)


def best_rival(name):
    """Its name and its learning rate."""
    rates = {rival: best_rate(name, rival, STEPS, FIRST_RATES[NETS[name][2]]) for rival in RIVALS}
    two = sorted(rates, key=lambda rival: rates[rival][1])[:2]
    best = min(two, key=lambda rival: over_seeds(name, rival, rates[rival][0], STEPS)[0])
    return best, rates[best][0]


def step_factor(name, ours="suggest", rival=None):
    """The best rival, or the given one; its steps over ours; our loss, and its own."""
    best, rate = best_rival(name)
    rival = rival or best
    loss = at_its_best(name, ours, STEPS, rate)[0]
    theirs = {STEPS: at_its_best(name, rival, STEPS, rate)[0]}
    for steps in (2 * STEPS, 4 * STEPS):
        if loss < min(theirs.values()):
            theirs[steps] = at_its_best(name, rival, steps, rate)[0]
    if loss > theirs[STEPS]:
        theirs[STEPS // 2] = at_its_best(name, rival, STEPS // 2, rate)[0]
    counts = sorted(theirs)
    losses = np.minimum.accumulate([theirs[steps] for steps in counts])
    # Not beyond the ends, so a factor is between 0.5 and 4.
    needed = np.interp(math.log(loss), np.log(losses[::-1]), np.log(counts[::-1]))
    if loss < losses[-1]:  # a rival that overfits never gets there: count to where it was best
        needed = math.log(counts[np.argmin(losses)])
    return [rival, math.exp(needed) / STEPS, loss, theirs[STEPS]]


def loss_ratio(name):
    """After several epochs at the authors' learning rate: our loss over theirs, and both."""
    steps = EPOCHS * EPOCH // BATCH
    rate = best_rate(name, "authors'", steps, FIRST_RATES[NETS[name][2]] / 2, EPOCH)[0]
    ours, theirs = (over_seeds(name, n, rate, steps, EPOCH)[0] for n in ("suggest", "authors'"))
    return [ours / theirs, ours, theirs]


def judge(name):
    return [name, *step_factor(name), *loss_ratio(name)]


def draw(path, every=25):
    """Held-out loss during one run at each one's best learning rate, on every third net."""
    names = list(SET_ASIDE)[::3]
    figure, (axes,) = mxinit.plot.new_figure(1, len(names), (2.7 * len(names), 3))
    for ax, name in zip(axes, names):
        rival, first = best_rival(name)
        for init_name in ("suggest", rival):
            points = []
            rate = best_rate(name, init_name, STEPS, first)[0]
            train(name, init_name, rate, STEPS, 0, points=points, every=every)
            ax.plot(*zip(*points), label=init_name)
        lowest = min(line.get_ydata()[-1] for line in ax.lines)
        ax.set(title=name, xlabel="step", ylim=(0.93 * lowest, 1.9 * lowest))
        ax.legend(frameon=False)
    axes[0].set_ylabel("held-out loss")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", nargs="?", choices=("tuning", "aside"), default="aside")
    parser.add_argument("--figure", help="only draw some curves, into this file")
    args = parser.parse_args()
    if args.figure:
        return draw(args.figure)
    rows = on_each_core(judge, list(TUNING if args.group == "tuning" else SET_ASIDE))
    by_steps = ["Best rival", "Step factor", "Our loss", "Its loss"]
    by_epochs = ["Loss ratio after epochs", "Our loss", "Authors' loss"]
    print(tabulate(rows, ["Net", *by_steps, *by_epochs], "github", floatfmt=".4g"))
    print(f"geometric mean: {math.exp(np.mean([math.log(row[2]) for row in rows])):.2f}")


if __name__ == "__main__":
    main()

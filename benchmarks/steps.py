"""How many times as many steps the best usual start needs for the held-out loss of `suggest`'s.

A run has batches of 32, and a rate that is constant for half of it and then falls to 0. Each start
gets its best rate on one seed, and then three seeds. The rivals run at twice our steps; the best of
them then runs at further powers of two, between which the steps are interpolated.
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
from benchmarks.real_nets import LONG, SET_ASIDE, TUNING
from benchmarks.workloads.workload import BATCH, OPTIMIZERS

NETS = {**TUNING, **SET_ASIDE}
RIVALS, SEEDS, HELD_OUT = ("authors'", "Xavier", "Kaiming", "LSUV"), (0, 1, 2), 4096
FIRST_RATES = {"sgd": 0.04, "adam": 0.005}


def batches(name, seed):
    inputs, labels = (array[HELD_OUT:] for array in NETS[name][1]())
    stream = np.random.RandomState(seed)
    while True:
        for rows in stream.permutation(len(inputs))[: len(inputs) // BATCH * BATCH].reshape(
            -1, BATCH
        ):
            yield mx.nd.array(inputs[rows]), mx.nd.array(labels[rows])


def loss_of(name):
    labels = NETS[name][1]()[1][:100]
    return gluon.loss.L2Loss() if (labels % 1).any() else gluon.loss.SoftmaxCELoss()


@cache
def suggestion(name, seed):
    """Fitted to the batches that the run begins with."""
    return mxinit.suggest(
        NETS[name][0](), batches=batches(name, seed), loss=loss_of(name), seed=seed
    )


def started(name, start, seed):
    net, x = NETS[name][0](), mx.nd.array(NETS[name][1]()[0][-256:])
    inits = {"authors'": NETS[name][3], "Xavier": mxinit.Xavier(), "Kaiming": mxinit.Kaiming()}
    init = suggestion(name, seed) if start == "suggest" else inits.get(start, mxinit.Orthogonal())
    mxinit.initialize(net, init, x, seed=None if start == "suggest" else seed)
    if start == "LSUV":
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


def train(name, start, rate, steps, seed, points=None, every=0):
    mx.random.seed(seed)
    net, loss, optimizer = started(name, start, seed), loss_of(name), NETS[name][2]
    loss.hybridize(static_alloc=True)
    trainer = gluon.Trainer(net.collect_params(), optimizer, OPTIMIZERS[optimizer])
    for step, (x, y) in enumerate(itertools.islice(batches(name, seed), steps)):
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


def result(name, start, rate, steps, seed):
    config = (
        hashlib.sha256(suggestion(name, seed).dumps().encode()).hexdigest()
        if start == "suggest"
        else start
    )
    return saved(
        ["steps", name, config, rate, steps, seed], partial(train, name, start, rate, steps, seed)
    )


def best_rate(name, start, steps, first):
    """Climb in factors of two, until both neighbours are worse."""
    place = 0
    while True:
        near = {
            p: result(name, start, first * 2.0**p, steps, 0)[0]
            for p in (place - 1, place, place + 1)
        }
        best = min(near, key=near.get)
        if best == place or abs(best) > 8:
            return first * 2.0**place, near[place]
        place = best


def at_its_best(name, start, steps, first):
    """The rate, and the mean loss and accuracy over the seeds."""
    rate = best_rate(name, start, steps, first)[0]
    return (rate, *np.mean([result(name, start, rate, steps, seed) for seed in SEEDS], axis=0))


def best_rival(name, steps):
    """It and its rate. In a long run, the better two of a short one compete."""
    rates = {start: best_rate(name, start, 1000, FIRST_RATES[NETS[name][2]]) for start in RIVALS}
    two = sorted(rates, key=lambda start: rates[start][1])[:2]
    found = {
        start: at_its_best(name, start, steps, rates[start][0])
        for start in two[: 1 + (steps <= 1000)]
    }
    start = min(found, key=lambda start: found[start][1])
    return start, found[start][0]


def judge(job):
    name, steps = job
    rival, rate = best_rival(name, 2 * steps)
    _, loss, accuracy = at_its_best(name, "suggest", steps, rate)
    theirs = {n: at_its_best(name, rival, n, rate)[1:] for n in (steps, 2 * steps)}
    if loss < theirs[2 * steps][0] and steps <= 500:
        theirs[4 * steps] = at_its_best(name, rival, 4 * steps, rate)[1:]
    if loss > theirs[steps][0]:
        theirs[steps // 2] = at_its_best(name, rival, steps // 2, rate)[1:]
    counts = sorted(theirs, reverse=True)
    losses = np.maximum.accumulate([theirs[n][0] for n in counts])
    needed = math.exp(
        np.interp(math.log(loss), np.log(losses), np.log(counts))
    )  # not beyond the ends
    return [name, steps, rival, needed / steps, loss, theirs[steps][0], accuracy, theirs[steps][1]]


def draw(path, steps=500, every=25):
    """Held-out loss during one run at each start's best rate, on every third net set aside."""
    names = list(SET_ASIDE)[::3]
    figure, (axes,) = mxinit.plot.new_figure(1, len(names), (2.7 * len(names), 3))
    for ax, name in zip(axes, names):
        rival, rate = best_rival(name, 2 * steps)
        for start in ("suggest", rival):
            points = []
            train(name, start, best_rate(name, start, steps, rate)[0], steps, 0, points, every)
            ax.plot(*zip(*points), label=start)
        lowest = min(line.get_ydata()[-1] for line in ax.lines)
        ax.set(title=name, xlabel="step", ylim=(0.93 * lowest, 1.9 * lowest))
        ax.legend(frameon=False)
    axes[0].set_ylabel("held-out loss")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help="tuning, aside or long (default: the last two)")
    jobs = {"tuning": (TUNING, 500), "aside": (SET_ASIDE, 500), "long": (LONG, 4000)}
    parser.add_argument("--figure", help="only draw some curves, into this file")
    args = parser.parse_args()
    if args.figure:
        return draw(args.figure)
    for group in args.groups or ("aside", "long"):
        rows = on_each_core(judge, [(name, jobs[group][1]) for name in jobs[group][0]])
        header = [
            "Net",
            "Steps",
            "Best rival",
            "Factor",
            "Loss",
            "Its loss",
            "Accuracy",
            "Its accuracy",
        ]
        print(tabulate(rows, header, "github", floatfmt=".4g"))
        print(f"geometric mean: {math.exp(np.mean([math.log(row[3]) for row in rows])):.2f}\n")


if __name__ == "__main__":
    main()

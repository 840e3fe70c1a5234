"""Every call at a usual size and at ten times that. Each section yields rows of (work, result)."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import mxinit

import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet.gluon import nn

from benchmarks.timing import ms, seconds

LOSS = gluon.loss.SoftmaxCrossEntropyLoss()


class Unrolled(gluon.Block):
    def __init__(self):
        super().__init__()
        self.cell, self.head = gluon.rnn.LSTMCell(32), nn.Dense(4)

    def forward(self, x):
        return self.head(self.cell.unroll(x.shape[1], x, merge_outputs=False)[0][-1])


def chain(*layers):
    net = nn.Sequential()
    net.add(*layers, nn.Dense(4))
    return net


def deep(scale):
    return chain(*(nn.Dense(64, "relu") for _ in range(20 * scale))), mx.nd.random.randn(32, 64)


def long(scale):
    return Unrolled(), mx.nd.random.randn(32, 35 * scale, 8)


def wordy(scale):
    net = chain(nn.Embedding(50_000 * scale, 32, sparse_grad=True), nn.Dense(32, "relu"))
    return net, mx.nd.random.uniform(0, 50_000 * scale - 1, (32, 10)).floor()


def many(scale):
    return deep(1)[0], mx.nd.random.randn(256 * scale, 64)


def laden(scale):
    net, x = deep(1)
    net.table, net.words = np.ones(2_000_000 * scale), {str(i): i for i in range(10_000 * scale)}
    return net, x


SIZES = {
    "20 layers": deep,
    "35 unrolled steps": long,
    "50,000 words": wordy,
    "256 rows": many,
    "attributes of 17 MB": laden,
}


def times(net, x):
    """The least seconds of a training step, and of each call."""
    y = mx.nd.arange(len(x)) % 4
    mxinit.initialize(net, mxinit.Kaiming(), x)
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1e-4})
    batches, task = [(x, y)] * 4, {"label": y, "loss": LOSS}

    def step():
        with mx.autograd.record():
            loss = LOSS(net(x), y)
        loss.backward()
        trainer.step(len(x))

    def watched():
        with mxinit.watch() as watch:
            for _ in range(3):
                step()
        watch.diagnose()

    calls = {
        "step": step,
        "record": partial(mxinit.record, net, x, **task),
        "diagnose": partial(mxinit.diagnose, net, x, **task),
        "watch": watched,
        "initialize": partial(mxinit.initialize, net, mxinit.Kaiming(), x, force=True),
        "calibrate": partial(mxinit.calibrate, net, x),
        "suggest": partial(mxinit.suggest, net, x, **task),
        "compare": partial(
            mxinit.compare,
            net,
            batches,
            loss=LOSS,
            inits={"x": mxinit.Xavier()},
            rates=[1e-3],
            steps=16,
        ),
    }
    return {
        name: min(seconds(call) for _ in range(3 + 4 * (name == "step")))
        for name, call in calls.items()
    }


def growth():
    for size, make in SIZES.items():
        usual, large = (times(*make(scale)) for scale in (1, 10))
        ratios = [f"{name} {large[name] / usual[name]:.1f}×" for name in usual]
        yield f"Ten times {size}", ", ".join(ratios)
        steps = [f"{t['record'] / t['step']:.1f} ({ms(t['record'])})" for t in (usual, large)]
        yield "… record, in training steps", " and ".join(steps)


def commands():
    with tempfile.TemporaryDirectory() as folder:
        net = nn.HybridSequential()
        net.add(nn.Conv2D(8, 3, 2, activation="relu"), nn.Dense(4))
        net.initialize()
        net.hybridize()
        net(mx.nd.zeros((1, 3, 32, 32)))
        net.export(f"{folder}/net")
        given = ["net-symbol.json", "--data", "x.npy", "--label", "y.npy", "--loss", "softmax_ce"]
        for words in (["check", "--suggest", "s.json"], ["compare", "--steps", "300"]):
            results = []
            for rows in (6_000, 60_000):
                x = np.lib.format.open_memmap(f"{folder}/x.npy", "w+", "float32", (rows, 3, 32, 32))
                x[:] = np.random.rand(rows, 3, 1, 32)
                x.flush()
                np.save(f"{folder}/y.npy", x[:, 0, 0, :4].argmax(axis=1))
                del x
                began = time.perf_counter()
                peak = (
                    "import sys, re; from mxinit.cli import main; assert main(sys.argv[1:]) < 2; "
                )
                peak += "print(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])"
                said = subprocess.check_output(
                    [sys.executable, "-c", peak, *words, *given],
                    cwd=folder,
                    env={**os.environ, "PYTHONPATH": os.getcwd()},
                )
                took = time.perf_counter() - began
                results.append(f"{took:.1f} s and {int(said.split()[-1]) / 1024:.0f} MB")
            yield f"mxinit {words[0]}, on 6,000 and 60,000 images", "; ".join(results)

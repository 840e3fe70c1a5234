"""Time and memory. Each section yields rows of (work, result)."""

import os
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from functools import partial

import mxinit
from mxinit.experiments.flower import descend, flower
from mxinit.experiments.small_weights import published_net

import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision

from benchmarks.timing import in_turns, medians, ms, seconds

WEIGHT = mx.init.InitDesc("layer_weight")


def fills():
    try:
        import torch
    except ImportError:
        torch = None
        yield "PyTorch", "not installed: pip install '.[torch]'"
    cases = [
        ("Normal", 4096, mxinit.Normal(), mx.init.Normal(), "normal_"),
        ("Uniform", 4096, mxinit.Uniform(), mx.init.Uniform(), "uniform_"),
        ("Truncated normal", 4096, mxinit.TruncatedNormal(1), None, "trunc_normal_"),
        ("Orthogonal", 2048, mxinit.Orthogonal(), mx.init.Orthogonal(), "orthogonal_"),
    ]
    for name, side, ours, stock, theirs in cases:
        array, buffer = mx.nd.zeros((side, side)), np.empty((side, side), "float32")
        work = {"mxinit": partial(ours, WEIGHT, array), "fill": partial(buffer.fill, 1)}
        if stock:
            work["stock"] = partial(stock, WEIGHT, array)
        if torch:
            work["PyTorch"] = partial(getattr(torch.nn.init, theirs), torch.empty(side, side))
        took = medians(work, 5 if name == "Orthogonal" else 15)
        yield (
            f"{name}, {side}×{side}",
            f"{ms(took['mxinit'])} (plain fill {ms(took['fill'])})",
        )
        for rival in ("stock", "PyTorch"):
            if rival in took:
                ratio = took[rival] / took["mxinit"]
                result = f"{ratio:.2f}× as fast ({ms(took[rival])})"
                yield f"… against {rival}", result


def slowdown(work, ours, baseline, name, rounds):
    took = medians({"ours": ours, "baseline": baseline}, rounds)
    ours, baseline = took.values()
    return work, f"{ours / baseline:.2f}× {name} ({ms(ours)}, {ms(baseline)})"


def stack(depth, width=16):
    net = nn.HybridSequential()
    net.add(*(nn.Dense(width, "relu", in_units=width) for _ in range(depth)))
    net.initialize(mxinit.Kaiming())
    return net


def first_initialize(init):
    """The seconds that ResNet-50 takes in a new process, which has yet to get its memory."""
    return in_fresh_process(f"""
import time, mxinit, mxnet as mx
net = mx.gluon.model_zoo.vision.resnet50_v1()
net.infer_shape(mx.nd.zeros((1, 3, 32, 32)))
mx.nd.waitall()
start = time.perf_counter()
net.initialize({init})
mx.nd.waitall()
print(time.perf_counter() - start)""")


def models():
    inits = ("mxinit.Kaiming()", "mx.init.MSRAPrelu()")
    ours, stock = np.median([[first_initialize(init) for init in inits] for _ in range(7)], axis=0)
    result = f"{stock / ours:.2f}× as fast as MSRAPrelu ({ms(ours)}, {ms(stock)})"
    yield "net.initialize(Kaiming()), ResNet-50, in a new process", result
    resnet = vision.resnet50_v1()
    mxinit.initialize(resnet, mxinit.Constant(0), mx.nd.zeros((1, 3, 32, 32)))
    again = partial(partial, resnet.initialize, force_reinit=True)
    took = medians({"ours": again(mxinit.Kaiming()), "stock": again(mx.init.MSRAPrelu())}, 11)
    ours, stock = took.values()
    yield "… again, with force_reinit", f"{stock / ours:.2f}× as fast ({ms(ours)}, {ms(stock)})"


def small_layers(init, setup=""):
    """The seconds for 200 layers, in a new process that imports mxinit only if it has to."""
    imports = "import mxinit" if "mxinit" in init + setup else "vars(numpy)['bool'] = bool"
    return in_fresh_process(f"""
import numpy, time
{imports}
import mxnet as mx
{setup}
def once():
    net = mx.gluon.nn.HybridSequential()
    net.add(*(mx.gluon.nn.Dense(16, in_units=16) for _ in range(200)))
    start = time.perf_counter()
    net.collect_params().initialize({init})
    mx.nd.waitall()
    return time.perf_counter() - start
print(numpy.median([once() for _ in range(9)]))""")


def plugin():
    heap = "objects = [[] for _ in range(3_000_000)]"
    stock, kaiming = ("mx.init.Xavier()",), ("mxinit.Kaiming()",)
    for work, ours, baseline, name in (
        ("Xavier, 200 layers of 16×16", ("mxinit.Xavier()",), stock, "stock"),
        ("Kaiming, the same", kaiming, stock, "stock Xavier"),
        ("… among 3 million live objects", (*kaiming, heap), kaiming, "without them"),
        ("Stock Xavier, among them", (*stock, heap), stock, "without them"),
        ("Stock Xavier, with mxinit imported", (*stock, "mxinit"), stock, "without it"),
    ):
        rounds = [[small_layers(*ours), small_layers(*baseline)] for _ in range(5)]
        took, usual = np.median(rounds, axis=0)
        yield work, f"{took / usual:.2f}× {name} ({ms(took)}, {ms(usual)})"


LOADING = """
import resource, sys, time, mxinit, mxnet as mx
net, x = mx.gluon.model_zoo.vision.resnet50_v1(), mx.nd.zeros((1, 3, 32, 32))
began = time.perf_counter()
{}
net(x).wait_to_read()
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def loading():
    """Each in a new process, up to the end of the first pass, which completes deferred shapes."""

    def measure(line):
        return np.array(
            subprocess.check_output([sys.executable, "-c", LOADING.format(line)]).split(), float
        )

    with tempfile.TemporaryDirectory() as folder:
        file = os.path.join(folder, "old.params")
        measure(f"net.initialize(); net(x); net.save_parameters({file!r})")
        lines = f"net.initialize(mxinit.Pretrained({file!r}))", f"net.load_parameters({file!r})"
        ours, stock = np.median([list(map(measure, lines)) for _ in range(21)], axis=0)
    yield (
        "Pretrained on ResNet-50, time",
        f"{ours[0] / stock[0]:.2f}× load_parameters ({ms(ours[0])})",
    )
    yield "Pretrained on ResNet-50, peak memory", f"{ours[1] / stock[1]:.2f}× load_parameters"


def training_step(net, x):
    net.initialize(mxinit.Kaiming(), force_reinit=True)
    net.hybridize(static_alloc=True)
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1e-4, "momentum": 0.9})
    loss, label = gluon.loss.SoftmaxCrossEntropyLoss(), mx.nd.zeros(len(x))

    def step():
        with mx.autograd.record():
            error = loss(net(x), label)
        error.backward()
        trainer.step(len(x))
        error.wait_to_read()

    return step


def recording():
    net, x = mxinit.MLP([64] * 100, 10), mx.nd.random.normal(shape=(64, 64))
    step, work = training_step(net, x), "record, 100 layers of width 64, batch 64"
    yield slowdown(work, partial(mxinit.record, net, x), step, "a training step", 21)
    for side in (224, 32):
        net, x = vision.resnet18_v1(), mx.nd.random.normal(shape=(32, 3, side, side))
        step, work = training_step(net, x), f"record, ResNet-18, batch 32 of {side}×{side}"
        yield slowdown(work, partial(mxinit.record, net, x), step, "a training step", 5)


def watching():
    """Plain and watched runs take turns. A watched one includes all but the verdict at its end."""
    for work, net, shape, steps, rounds in (
        (
            "an MLP of 128, 64 and 10 units, batch 100",
            mxinit.MLP([128, 64], 10),
            (100, 784),
            2000,
            7,
        ),
        ("ResNet-18, batch 32 of 32×32", vision.resnet18_v1(classes=10), (32, 3, 32, 32), 60, 3),
    ):
        step = training_step(net, mx.nd.random.normal(shape=shape))

        def run(is_watched, step=step, steps=steps):
            with mxinit.watch() if is_watched else nullcontext():
                return seconds(lambda: [step() for _ in range(steps)])

        times = [[run(False), run(True)] for _ in range(rounds + 1)][1:]
        cost = np.median([watched / plain - 1 for plain, watched in times])
        yield f"watch, {steps:,} steps of {work}", f"{cost:.1%} of training time"


MINUTE = """
import os, signal, mxinit
from benchmarks.steps import train
train({name!r}, "Xavier", 0.001, 10, 0)
os.kill(os.getpid(), signal.SIGSTOP)
if {is_watched}:
    with mxinit.watch() as watch:
        watch.schedule.share_for_traces /= 2  # its clock also runs in the other program's turns
        train({name!r}, "Xavier", 0.001, {steps}, 0)
    assert not watch.diagnose().findings
else:
    train({name!r}, "Xavier", 0.001, {steps}, 0)
os._exit(0)
"""


def watched_minute():
    """Runs of about a minute that learn well, with the verdict at their end."""
    for name, steps in (("CNN", 65_000), ("VGG", 32_000), ("pre-activation ResNet", 13_000)):
        programs = [MINUTE.format(name=name, steps=steps, is_watched=x) for x in (False, True)]
        plain, watched = in_turns(programs)
        work = f"watch and its verdict, {plain:.0f} s of {name} at {ms(plain / steps)} a step"
        yield work, f"{watched / plain - 1:.1%} of training time"


def fitting():
    x, y = mx.nd.random.normal(shape=(2048, 3, 32, 32)), mx.nd.arange(2048) % 10
    batches = list(zip(x.split(64, axis=0), y.split(64, axis=0)))
    task = {"batches": batches, "loss": gluon.loss.SoftmaxCrossEntropyLoss()}
    step = training_step(vision.resnet18_v1(classes=10), x[:32])
    fit = partial(mxinit.suggest, vision.resnet18_v1(classes=10), **task)
    yield slowdown("suggest(batches=), ResNet-18, batch 32 of 32×32", fit, step, "a step", 1)
    config = mxinit.suggest(vision.resnet50_v1(classes=10), **task).dumps()
    yield "Its config for ResNet-50", f"{len(config) / 2**20:.0f} MiB"


def in_fresh_process(code):
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}  # an installed package has its bytecode
    return float(subprocess.check_output([sys.executable, "-c", code], env=env))


def peak_growth(setup, work):
    """The megabytes that `work` adds, at its peak, to a new process that has run `setup`."""
    return in_fresh_process(f"""
import mxinit, mxnet as mx, numpy as np, re
from benchmarks.speed import training_step, vision
size = lambda key: int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
{setup}
mx.nd.waitall()
open("/proc/self/clear_refs", "w").write("5")
before = size("VmRSS")
{work}
mx.nd.waitall()
print(size("VmHWM") - before)""")


def memory():
    setup = """net, x = vision.resnet18_v1(), mx.nd.random.normal(shape=(32, 3, 224, 224))
mxinit.initialize(net, mxinit.Kaiming(), x)"""
    ours = peak_growth(setup, "mxinit.record(net, x)")
    step = peak_growth(setup + "\nstep = training_step(net, x)", "step()")
    result = f"{ours / step:.2f}× a training step's ({ours:,.0f} MB, {step:,.0f} MB)"
    yield "Peak memory of record, ResNet-18, batch 32 of 224×224", result
    setup = "net = mx.gluon.nn.Embedding(2**20, 512)\nnet.initialize(mxinit.Normal())"
    extra = peak_growth(setup, "mxinit.initialize(net, mxinit.Kaiming(), force=True)")
    yield "mxinit.initialize, a 2 GB embedding", f"{extra / 2048:.2f} extra copies"


def footprint():
    for init, dtype in (("Normal()", "float32"), ("TruncatedNormal()", "float16")):
        extra = in_fresh_process(f"""
import mxinit, mxnet as mx, numpy as np, re
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
array = mx.nd.ones((1024, 2**20 // np.dtype("{dtype}").itemsize), dtype="{dtype}")
array.wait_to_read()
before = peak()
mxinit.{init}(mx.init.InitDesc("weight"), array)
print(peak() - before)""")
        yield (
            f"Memory beyond a 1 GB {dtype} tensor, {init}",
            f"{extra:.0f} MB",
        )
    code = """
import numpy, time; vars(numpy).setdefault("bool", bool)
import mxnet
start = time.perf_counter()
import mxinit
print(time.perf_counter() - start)"""
    took = np.median([in_fresh_process(code) for _ in range(5)])
    yield "import mxinit, after import mxnet", ms(took)


def scaling():
    small, large = (mx.nd.zeros((4096, 2048 * n)) for n in (1, 10))
    fill = partial(partial, mxinit.Normal(), WEIGHT)
    yield slowdown("Normal, 10× the size", fill(large), fill(small), "the time", 7)


def experiment():
    points, classes, draws = flower()

    def in_numpy():
        (w1, w2), b1, b2 = (w / w.shape[1] ** 0.5 for w in draws), np.zeros(4), np.zeros(1)
        for _ in range(10_000):
            hidden = np.tanh(points @ w1.T + b1)
            error = (1 / (1 + np.exp(-(hidden @ w2.T + b2))) - classes[:, None]) / len(points)
            below = error @ w2 * (1 - hidden**2)
            w2, b2 = w2 - 0.001 * error.T @ hidden, b2 - 0.001 * error.sum(axis=0)
            w1, b1 = w1 - 0.001 * below.T @ points, b1 - 0.001 * below.sum(axis=0)

    def in_mxnet():
        for derivative in ("reference", "exact"):
            descend(published_net("xavier", derivative), 0.001, 5000, 1000, lambda steps: None)

    yield slowdown("10,000 steps of the flower experiment", in_mxnet, in_numpy, "NumPy", 5)

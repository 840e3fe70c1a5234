"""Very deep nets without normalization, from `suggest` and from its rivals.

The figure is test accuracy on digits after 500 steps of SGD with momentum 0.9. For the Transformers
it is the held-out loss on reversing tokens, after 300 steps of Adam without warm-up.
"""

import argparse
from functools import partial

import mxinit

import mxnet as mx
from tabulate import tabulate

from benchmarks.outcomes import on_each_core, outcome, saved, suggestion
from benchmarks.workloads import convolutions, nets, on_digits, transformer

STEPS = 500
NETS = {
    "100 ReLU layers": partial(nets.dense, 100, 10),
    "100 tanh layers": partial(nets.dense, 100, 10, "tanh"),
    "1,000 ReLU layers": partial(nets.dense, 1000, 10),
    "1,000 tanh layers": partial(nets.dense, 1000, 10, "tanh"),
    "1,000 residual blocks": partial(nets.residual, 1000, 10),
    "500 convolutions": partial(convolutions, 500),
}
DEEP = {name: on_digits("plain", make) for name, make in NETS.items()}
DEEP.update({f"post-norm, {depth} layers": transformer(depth, False) for depth in (4, 48)})
RATES = {"sgd": (3e-5, 1e-4, 1e-3), "adam": (1e-3, 3e-3)}
ONE_RATE = {  # these take minutes for each run
    "1,000 ReLU layers": [1e-4],
    "1,000 tanh layers": [1e-4],
    "1,000 residual blocks": [1e-3],
    "500 convolutions": [3e-5],
}
STARTS = {"Xavier": mxinit.Xavier().dumps(), "Kaiming": mxinit.Kaiming().dumps(), "LSUV": "lsuv"}


def accuracy(name, start, rate):
    def train():
        work, (images, digits) = DEEP[name], DEEP[name].split()[1]
        net = work.started(start)
        work.train(net, rate, STEPS)
        return float((net(mx.nd.array(images)).asnumpy().argmax(axis=1) == digits).mean())

    return saved(["accuracy", name, start, rate], train)


def cell(job):
    name, label = job
    if label == "compare":
        start, rate = saved(["compare", name, suggestion(name, DEEP)], partial(chosen, name))
        return f"{accuracy(name, start, rate):.1%} at {rate:g}"
    start = STARTS.get(label) or suggestion(name, DEEP)
    if DEEP[name].optimizer == "adam":
        loss, rate = min((outcome(name, start, r, workloads=DEEP)[0], r) for r in RATES["adam"])
        return f"loss {loss:.2g} at {rate:g}"
    score, rate = max((accuracy(name, start, r), r) for r in ONE_RATE.get(name, RATES["sgd"]))
    return f"{score:.1%} at {rate:g}"


def chosen(name):
    work, momentum = DEEP[name], {"momentum": 0.9}
    best = mxinit.compare(
        work.make(), work.batches(), loss=work.loss, optimizer_params=momentum
    ).best
    return best.init.dumps(), best.rate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the nets' names")
    wanted = parser.parse_args().names
    names = [name for name in DEEP if not wanted or any(part in name for part in wanted)]
    jobs = [(name, "compare") for name in names if name == "1,000 ReLU layers"]
    jobs += [(name, "suggest") for name in names]
    jobs += [(name, label) for name in names if name.startswith("100 ") for label in STARTS]
    cells, labels = dict(zip(jobs, on_each_core(cell, jobs))), [*STARTS, "suggest", "compare"]
    rows = [[name, *(cells.get((name, label)) for label in labels)] for name in names]
    print(tabulate(rows, ["Net", *labels], "github"))


if __name__ == "__main__":
    main()

"""Training outcomes on the workloads. Each is saved as it comes, so that a long run can resume.

Delete results/outcomes after a change to a workload, or to what a start's JSON means.
"""

import argparse
import hashlib
import json
import multiprocessing
import os
from pathlib import Path

import mxinit

import numpy as np
from tqdm import tqdm

from benchmarks.workloads import SET_ASIDE, WORKLOADS

FOLDER = Path("results/outcomes")
STEPS = 300
LADDER = [float(f"{digit}e{power}") for power in range(-12, 3) for digit in (1, 3)]
SPANS = {"sgd": (1e-3, 0.3), "adam": (3e-4, 0.03)}


def saved(key, compute):
    path = FOLDER / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]}.json"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        scratch = path.with_suffix(f".{os.getpid()}")
        scratch.write_text(json.dumps(compute()))
        scratch.replace(path)
    return json.loads(path.read_text())


def outcome(name, start, rate, seed=0, steps=STEPS, workloads=WORKLOADS):
    """The held-out loss and the training curve, from `start`: a config's text, or "lsuv"."""
    work = workloads[name]
    return saved(
        [name, start, rate, seed, steps],
        lambda: work.train(work.started(start, seed), rate, steps, seed),
    )


def grid(name, start, seed=0):
    """The held-out loss at each rate, and past the usual ones for as long as an end is best."""
    low, high = map(LADDER.index, SPANS[WORKLOADS[name].optimizer])
    while True:
        losses = {rate: outcome(name, start, rate, seed)[0] for rate in LADDER[low : high + 1]}
        best = min(losses, key=losses.get)
        learned = losses[best] < 0.9 * WORKLOADS[name].constant_loss()
        first = outcome(name, start, LADDER[low], seed)[1]
        unstable = not np.all(np.array(first[:30]) < first[0] + 3 * abs(first[0]))
        if low and (best == LADDER[low] if learned else unstable):
            low -= 1
        elif high + 1 < len(LADDER) and best == LADDER[high] and (learned or best < 1):
            high += 1
        else:
            return losses


def rivals(name):
    authors = WORKLOADS[name].authors or mxinit.Uniform()
    inits = {"authors'": authors, "Xavier": mxinit.Xavier(), "Kaiming": mxinit.Kaiming()}
    return {**{label: init.dumps() for label, init in inits.items()}, "LSUV": "lsuv"}


def suggestion(name, workloads=WORKLOADS):
    data, task = workloads[name].task()
    return mxinit.suggest(workloads[name].make(), *data, **task).dumps()


def share(name, loss, best):
    """The part of the drop from a constant output's loss down to `best` that `loss` attains."""
    constant = WORKLOADS[name].constant_loss()
    return max((constant - loss) / (constant - best), 0)


def chosen_workloads(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", help='parts of names, "tuning" or "aside"')
    wanted = parser.parse_args().names
    return [
        name
        for name, work in WORKLOADS.items()
        if not wanted
        or any(part in name for part in wanted)
        or ("aside" if work.family in SET_ASIDE else "tuning") in wanted
    ]


def on_each_core(work, items):
    """`work` for each item, in order, in one single-threaded process for each core."""
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MXNET_SUBGRAPH_VERBOSE="0")
    os.environ["TQDM_DISABLE"] = "1"  # for the workers
    with multiprocessing.get_context("spawn").Pool() as pool:
        return list(tqdm(pool.imap(work, items), total=len(items), mininterval=20))


def groups(names):
    """The names of the tuning workloads and of those set aside, where there are any."""
    aside = [name for name in names if WORKLOADS[name].family in SET_ASIDE]
    found = {"tuning": [name for name in names if name not in aside], "set aside": aside}
    return {label: group for label, group in found.items() if group}

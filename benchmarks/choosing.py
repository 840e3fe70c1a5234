"""How good are the start and the rate that `compare` chooses, beside what users would pick?

Each choice is trained for 300 steps with a new seed. Its score is its share of the best drop in
held-out loss that any start reaches at any rate of an exhaustive grid.
"""

import itertools
import time

import mxinit

import mxnet as mx
import numpy as np
from tabulate import tabulate

from benchmarks import outcomes
from benchmarks.outcomes import STEPS, grid, outcome, rivals, saved, share, suggestion
from benchmarks.workloads import SET_ASIDE_FIRST, WORKLOADS
from benchmarks.workloads.workload import OPTIMIZERS, USUAL_RATES

BUDGET, NEW_SEED = 1500, 1
XAVIER = mxinit.Xavier().dumps()


def race(name):
    work = WORKLOADS[name]
    settings = {"optimizer": work.optimizer, "optimizer_params": OPTIMIZERS[work.optimizer]}
    return mxinit.compare(work.make(), work.batches(), loss=work.loss, steps=BUDGET, **settings)


def choice(name):
    best = race(name).best
    return best.name, best.init.dumps(), best.rate


def slowdown(name):
    """The time of `compare` over that of as many plain hybridized steps."""
    work, start = WORKLOADS[name], time.perf_counter()
    result = race(name)
    took = time.perf_counter() - start
    step = work.stepper(work.started(result.best.init), result.best.rate / 10)[0]
    for number, batch in enumerate(list(itertools.islice(work.batches(), 20 + result.steps))):
        start = time.perf_counter() if number == 20 else start
        step(*batch)
    mx.nd.waitall()
    return took / (time.perf_counter() - start)


def range_test(name):
    """One run from Xavier with a rising rate. The picks of Lightning and of fastai."""
    work, rates = WORKLOADS[name], np.geomspace(1e-8, 10, BUDGET)
    step, optimizer = work.stepper(work.started(XAVIER), rates[0])
    smooth, average = [], 0
    for rate, batch in zip(rates, work.batches()):
        optimizer.set_learning_rate(rate)
        average = 0.98 * average + 0.02 * step(*batch)
        smooth.append(average / (1 - 0.98 ** (len(smooth) + 1)))
        if not smooth[-1] < min(smooth) + 3 * abs(min(smooth)) + 1:
            break
    smooth = smooth[:-1] or smooth
    steepest = 50 + np.argmin(np.gradient(smooth)[50:]) if len(smooth) > 60 else 0
    return float(rates[steepest]), float(rates[np.nanargmin(smooth)] / 10)


def judge(name):
    starts = [suggestion(name), *rivals(name).values()]
    losses = {(start, rate): x for start in starts for rate, x in grid(name, start).items()}
    best = min(losses.values())
    winner, config, rate = saved(["compare", name, starts[0]], lambda: choice(name))
    picks = [min(losses, key=losses.get), (XAVIER, USUAL_RATES[WORKLOADS[name].optimizer])]
    picks += [(XAVIER, found) for found in saved(["range test", name], lambda: range_test(name))]
    scores = [
        share(name, outcome(name, *pick, NEW_SEED)[0], best) for pick in [(config, rate), *picks]
    ]
    curve = outcome(name, config, rate, NEW_SEED, 5 * STEPS)[1]
    # It has diverged if it ends having lost half of what it had gained after 300 steps.
    halfway = (WORKLOADS[name].constant_loss() + np.mean(curve[STEPS - 50 : STEPS])) / 2
    diverged = len(curve) < 5 * STEPS or not np.mean(curve[-100:]) < halfway
    return [name, winner, rate, *scores, diverged]


def main():
    names = outcomes.chosen_workloads(__doc__)
    rows = dict(zip(names, outcomes.on_each_core(judge, names)))
    picks = ["compare", "the grid's best", "Xavier, usual rate"]
    picks += ["range test, steepest", "range test, minimum / 10"]
    header = ["Workload", "Start", "Rate", *picks, "Diverges"]
    print(tabulate(rows.values(), header, "github", floatfmt=["", "", "g", *[".2f"] * 7]))
    groups = outcomes.groups(names)
    if first := outcomes.groups(names, SET_ASIDE_FIRST).get("set aside"):
        groups["set aside before compare was written"] = first
    for label, group in groups.items():
        *scores, diverged = np.array([rows[name][3:] for name in group], float).T
        print(f"\n{label}: {diverged.sum():.0f} of {len(group)} diverge")
        for pick, column in zip(picks, scores):
            print(f"  {pick}: mean {column.mean():.2f}, worst {column.min():.2f}")
    times = {name: slowdown(name) for name in groups.get("set aside", ())}  # one by one
    if times:
        print(tabulate(times.items(), ["Workload", "Time"], "github", floatfmt=".2f"))
        print(f"time: median {np.median(list(times.values())):.2f}, most {max(times.values()):.2f}")


if __name__ == "__main__":
    main()

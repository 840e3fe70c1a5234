"""How good are the start and the rate that `compare` chooses, beside what users would pick?

Each choice is trained for 300 steps with a new seed. Its score is its share of the best drop in
held-out loss that any start reaches at any rate of an exhaustive grid.
"""

import mxinit

import numpy as np
from tabulate import tabulate

from benchmarks import outcomes
from benchmarks.outcomes import grid, outcome, rivals, saved, share, suggestion
from benchmarks.workloads import WORKLOADS
from benchmarks.workloads.workload import OPTIMIZERS, USUAL_RATES

BUDGET, NEW_SEED = 1500, 1
XAVIER = mxinit.Xavier().dumps()


def race(name):
    work = WORKLOADS[name]
    settings = {"optimizer": work.optimizer, "optimizer_params": OPTIMIZERS[work.optimizer]}
    model = work.make()
    if work.family != "Module":
        model.hybridize(static_alloc=True)
    return mxinit.compare(model, work.epoch(), loss=work.loss, steps=BUDGET, **settings)


def choice(name):
    best = race(name).best
    return best.name, best.init.dumps(), best.rate


def judge(name):
    starts = [suggestion(name), *rivals(name).values()]
    losses = {(start, rate): x for start in starts for rate, x in grid(name, start).items()}
    best = min(losses.values())
    winner, config, rate = saved(["compare", name, starts[0]], lambda: choice(name))
    picks = [min(losses, key=losses.get), (XAVIER, USUAL_RATES[WORKLOADS[name].optimizer])]
    scores = [
        share(name, outcome(name, *pick, NEW_SEED)[0], best) for pick in [(config, rate), *picks]
    ]
    return [name, winner, rate, *scores]


def main():
    names = outcomes.chosen_workloads(__doc__)
    rows = dict(zip(names, outcomes.on_each_core(judge, names)))
    picks = ["compare", "the grid's best", "Xavier, usual rate"]
    header = ["Workload", "Start", "Rate", *picks]
    print(tabulate(rows.values(), header, "github", floatfmt=["", "", "g", *[".2f"] * 7]))
    groups = outcomes.groups(names)
    for label, group in groups.items():
        scores = np.array([rows[name][3:] for name in group], float).T
        print(f"\n{label}")
        for pick, column in zip(picks, scores):
            print(f"  {pick}: mean {column.mean():.2f}, worst {column.min():.2f}")


if __name__ == "__main__":
    main()

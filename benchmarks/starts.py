"""`suggest` beside the usual initializers, each at its own best rate.

A score is the drop in held-out loss after 300 steps, from the loss of a constant output, over the
largest drop that one of the four rivals attains. It is the mean of two seeds.
"""

import numpy as np
from tabulate import tabulate

from benchmarks import outcomes
from benchmarks.outcomes import grid, outcome, rivals, share, suggestion


def at_its_best_rate(name, start):
    """The mean over two seeds. The second is run only at the first one's two best rates."""
    first = grid(name, start)
    rates = sorted(first, key=first.get)[:2]
    return min((first[rate] + outcome(name, start, rate, 1)[0]) / 2 for rate in rates)


def judge(name):
    starts = [*rivals(name).values(), suggestion(name)]
    losses = [at_its_best_rate(name, start) for start in starts]
    return [name, *(share(name, loss, min(losses[:-1])) for loss in losses)]


def main():
    names = outcomes.chosen_workloads(__doc__)
    rows = dict(zip(names, outcomes.on_each_core(judge, names)))
    header = ["Workload", *rivals(names[0]), "suggest"]
    for label, group in outcomes.groups(names).items():
        scores = np.array([rows[name][1:] for name in group])
        ends = [[f"{label}: mean", *scores.mean(axis=0)], [f"{label}: worst", *scores.min(axis=0)]]
        print(tabulate([*map(rows.get, group), *ends], header, "github", floatfmt=".2f"), "\n")


if __name__ == "__main__":
    main()

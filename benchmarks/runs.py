"""How often `recorder.diagnose()` is right about a run, judged by the run's held-out loss.

Each workload trains for 300 steps from `suggest`'s start, with every tenth batch recorded: at
several multiples of the usual rate, and once with its labels shuffled. A run has learned nothing if
it attains under a tenth of the best one's drop in loss, and has trained well if it attains 0.7.
"""

import itertools
from collections import Counter

import mxinit

import mxnet as mx
import numpy as np

from benchmarks import outcomes
from benchmarks.verdicts import DOES_NOT_LEARN, GOOD
from benchmarks.workloads import WORKLOADS
from benchmarks.workloads.workload import USUAL_RATES

RUNS = {f"{factor:g} times the rate": factor for factor in (0.001, 1, 10, 300)}
RUNS["shuffled labels"] = 1
EVERY = 10


def watched(work, start, rate, is_shuffled):
    """The held-out loss after a run, and the recorder that saw it."""
    mx.random.seed(0)
    model = work.started(start)
    recorder, step = mxinit.ActivationRecorder(model, EVERY), work.stepper(model, rate)[0]
    pairs = zip(work.batches(), work.batches(seed=int(is_shuffled)))
    with np.errstate(all="ignore"):
        for (data, _), (other, label) in itertools.islice(pairs, outcomes.STEPS):
            inputs = (data[0], other[1]) if isinstance(data, tuple) else (data,)
            recorder.observe(*inputs, label=label, loss=work.loss)
            step(inputs if isinstance(data, tuple) else data, label)
        return np.nan_to_num(work.held_out_loss(model), nan=np.inf), recorder


def judge(name):
    """For each run that is clearly good or bad: its label, which it is, and its findings."""
    work, start = WORKLOADS[name], outcomes.suggestion(name)
    runs = {
        label: watched(work, start, factor * USUAL_RATES[work.optimizer], "shuffled" in label)
        for label, factor in RUNS.items()
    }
    best = min(loss for loss, _ in runs.values())
    shares = {label: outcomes.share(name, loss, best) for label, (loss, _) in runs.items()}
    return [
        (label, share >= GOOD, runs[label][1].diagnose().findings)
        for label, share in shares.items()
        if best < work.constant_loss() and not DOES_NOT_LEARN <= share < GOOD
    ]


def main():
    names = outcomes.chosen_workloads(__doc__)
    results = dict(zip(names, outcomes.on_each_core(judge, names)))
    for title, group in outcomes.groups(names).items():
        verdicts = {}
        print(f"\n{title}")
        for name in group:
            for label, trains, findings in results[name]:
                said = [f"{f.severity} {f.kind}" for f in findings]
                key = "trains well" if trains else f"learns nothing, {label}"
                verdicts.setdefault(key, Counter()).update(said[:1] or ["no finding"])
                if trains == bool(findings):
                    print(f"  {key}: {name}, {label}, {said}")
        for key, counts in sorted(verdicts.items()):
            print(f"{key}: {sum(counts.values())} runs, by first finding {dict(counts)}")


if __name__ == "__main__":
    main()

"""How often `diagnose` is right, judged by training.

A start learns at no rate if it attains under a tenth of the best drop in held-out loss at every
rate tried, and trains well if it attains 0.7 at one. `diagnose` gets the labels and the loss for
those, and for the planted faults the optimizer as well.
"""

from collections import Counter
from functools import partial

import mxinit

from benchmarks import outcomes
from benchmarks.faults import FAULTS, Patient
from benchmarks.outcomes import grid, outcome, rivals, share, suggestion
from benchmarks.timing import medians
from benchmarks.workloads import SET_ASIDE_FROM_ALL, WORKLOADS

NO_RATE, TRAINS_WELL = 0.1, 0.7
POWERS = {"sgd": (-2, -1, -3, 0, -4, -6, -8), "adam": (-2, -3, -1)}
POOR_STARTS = {
    "zeros": mxinit.Constant(0),
    "tiny": mxinit.Normal(0.003),
    "huge": mxinit.Normal(1),
    "positive": mxinit.Uniform.between(0, 0.1),
    "negative biases": mxinit.Scheme(
        [mxinit.Rule(mxinit.Constant(-3), role="bias")], mxinit.Uniform()
    ),
}


def trained_starts(name):
    """For each start: its label, its config, and its best share."""
    work, usual = WORKLOADS[name], {**rivals(name), "suggest": suggestion(name)}
    losses = {label: min(grid(name, start).values()) for label, start in usual.items()}
    best = min(losses.values())
    for label, start in {**usual, **{k: v.dumps() for k, v in POOR_STARTS.items()}}.items():
        found = share(name, losses[label], best) if label in usual else 0
        for power in () if label in usual else POWERS[work.optimizer]:
            if found < TRAINS_WELL:
                found = max(found, share(name, outcome(name, start, float(f"1e{power}"))[0], best))
        yield label, start, found


def judged_starts(name):
    """For each start: its label, its best share, and its findings."""
    work = WORKLOADS[name]
    data, task = work.task()
    for label, start, found in trained_starts(name):
        yield label, found, mxinit.diagnose(work.started(start), *data, **task).findings


def judged_faults(name):
    """For each fault that applies: its group, its name, whether it came first, and what did."""
    work, start = WORKLOADS[name], suggestion(name)
    losses = grid(name, start)
    for group, plants in FAULTS.items():
        for plant in plants:
            data, task = work.task()
            case = Patient(
                work, work.started(start), list(data), **task, rate=min(losses, key=losses.get)
            )
            kinds = plant(case)
            if kinds:
                first = [finding.kind for finding in case.diagnosis().findings[:1]]
                yield group, plant.__name__, first == kinds, first


def slowdown(name):
    work = WORKLOADS[name]
    model, (data, task) = work.started(suggestion(name)), work.task()
    calls = {call: partial(call, model, *data, **task) for call in (mxinit.diagnose, mxinit.record)}
    ours, baseline = medians(calls, 5).values()
    return ours / baseline


def judge(name):
    return list(judged_starts(name)), list(judged_faults(name))


def main():
    names = outcomes.chosen_workloads(__doc__, SET_ASIDE_FROM_ALL)
    results = dict(zip(names, outcomes.on_each_core(judge, names)))
    for title, group in outcomes.groups(names, SET_ASIDE_FROM_ALL).items():
        total, hits = Counter(), Counter()
        print(f"\n{title}")
        for name in group:
            for label, score, findings in results[name][0]:
                is_error = any(finding.severity == "error" for finding in findings)
                end = (
                    "no rate" if score < NO_RATE else "well" if score >= TRAINS_WELL else "between"
                )
                for key, hit in ((f"{end}, an error", is_error), (f"{end}, any finding", findings)):
                    total[key] += 1
                    hits[key] += bool(hit)
                if (end, is_error) in (("no rate", False), ("well", True)):
                    said = [f"{f.severity} {f.kind} {f.value:.2g}" for f in findings]
                    print(f"  {'false alarm' if is_error else 'missed'}: {name}, {label}, {said}")
            for kind, fault, is_named, first in results[name][1]:
                total.update(["faults", f"faults of the {kind}"])
                hits.update(["faults", f"faults of the {kind}"] * is_named)
                if not is_named:
                    print(f"  not named: {name}, {fault}, {first}")
        for key in sorted(total):
            print(f"{key}: {hits[key]} of {total[key]} ({hits[key] / total[key]:.1%})")
        times = sorted(map(slowdown, group))
        print(f"time over record's: median {times[len(times) // 2]:.1f}, most {times[-1]:.1f}")


if __name__ == "__main__":
    main()

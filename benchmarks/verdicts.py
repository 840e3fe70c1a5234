"""How often `diagnose` is right, judged by training.

A start learns at no rate if it attains under a tenth of the best drop in held-out loss at every
rate tried, and trains well if it attains 0.7 at one. `diagnose` gets the labels, the loss and the
optimizer. That has the usual rate, unless the start trains well only at another. Then it is also
diagnosed at the usual rate, and one that learns at no rate also at ten times that. Every start is
diagnosed without the optimizer too.
"""

from collections import Counter
from functools import partial
from statistics import median

import mxinit

from benchmarks import outcomes
from benchmarks.faults import FAULTS, Patient
from benchmarks.outcomes import grid, outcome, rivals, share, suggestion
from benchmarks.timing import medians
from benchmarks.workloads import SET_ASIDE_FROM_ALL, WORKLOADS
from benchmarks.workloads.workload import USUAL_RATES

NO_RATE, TRAINS_WELL = 0.1, 0.7
RATES = {  # for the poor starts: the usual one, and then the likeliest
    "sgd": (1e-2, 1e-1, 1e-3, 1.0, 1e-4, 1e-6, 1e-8, 0.3, 0.03),
    "adam": (1e-3, 1e-2, 1e-1, 3e-3, 0.03),
}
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
    """For each start: its label, its config, and its share at each rate that was tried."""
    work, usual = WORKLOADS[name], {**rivals(name), "suggest": suggestion(name)}
    losses = {label: grid(name, start) for label, start in usual.items()}
    best = min(min(by_rate.values()) for by_rate in losses.values())
    for label, start in usual.items():
        yield label, start, {rate: share(name, loss, best) for rate, loss in losses[label].items()}
    for label, init in POOR_STARTS.items():
        shares = {}
        for rate in RATES[work.optimizer]:
            if max(shares.values(), default=0) < TRAINS_WELL:
                shares[rate] = share(name, outcome(name, init.dumps(), rate)[0], best)
        yield label, init.dumps(), shares


def judged_starts(name):
    """For each start that is clearly good or bad: its label, which it is, and its diagnoses."""
    work = WORKLOADS[name]
    for label, start, shares in trained_starts(name):
        usual, best = USUAL_RATES[work.optimizer], max(shares, key=shares.get)
        if NO_RATE <= shares[best] < TRAINS_WELL:
            continue
        data, task = work.task()
        case = Patient(work, work.started(start), list(data), **task, rate=usual)
        found = {"without it": mxinit.diagnose(case.model, *data, **task)}
        if shares[best] >= TRAINS_WELL > shares[usual]:
            there = "learns nothing" if shares[usual] < NO_RATE else "learns slowly"
            found[f"at the usual rate, where it {there}"] = case.diagnosis()
            case.rate = best  # or an error could be right
        found["with the optimizer"] = case.diagnosis()
        if shares[best] < NO_RATE:
            case.rate *= 10
            found["at ten times the usual rate"] = case.diagnosis()
        yield label, shares[best] >= TRAINS_WELL, {key: x.findings for key, x in found.items()}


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
    """The time over `record`'s: without the optimizer, and with it, less 100 plain steps."""
    work = WORKLOADS[name]
    model, (data, task) = work.started(suggestion(name)), work.task()
    # A tiny start is the likeliest to need all the steps.
    weak = Patient(
        work,
        work.started(POOR_STARTS["tiny"]),
        list(data),
        **task,
        rate=USUAL_RATES[work.optimizer],
    )
    step, batch = (
        work.stepper(work.started(suggestion(name)), 1e-12)[0],
        next(work.batches(size=128)),
    )
    calls = {call: partial(call, model, *data, **task) for call in (mxinit.diagnose, mxinit.record)}
    calls.update(trials=weak.diagnosis, steps=lambda: [step(*batch) for _ in range(100)])
    ours, baseline, with_trials, steps = medians(calls, 9).values()
    return ours / baseline, (with_trials - steps) / baseline


def judge(name):
    return list(judged_starts(name)), list(judged_faults(name))


def main():
    names = outcomes.chosen_workloads(__doc__, SET_ASIDE_FROM_ALL, left_out=())
    results = dict(zip(names, outcomes.on_each_core(judge, names)))
    for title, group in outcomes.groups(names, SET_ASIDE_FROM_ALL).items():
        total, hits = Counter(), Counter()
        print(f"\n{title}")
        for name in group:
            for label, trains, diagnoses in results[name][0]:
                for call, findings in diagnoses.items():
                    is_error = any(finding.severity == "error" for finding in findings)
                    end = f"{call}, {'trains well' if trains else 'learns at no rate'}"
                    total.update([f"{end}, an error", f"{end}, any finding"])
                    hits[f"{end}, an error"] += is_error
                    hits[f"{end}, any finding"] += bool(findings)
                    if trains == is_error:
                        said = [f"{f.severity} {f.kind} {f.value:.2g}" for f in findings]
                        print(f"  {end}: {name}, {label}, {said}")
            for kind, fault, is_named, first in results[name][1]:
                total.update(["faults", f"faults of the {kind}"])
                hits.update(["faults", f"faults of the {kind}"] * is_named)
                if not is_named:
                    print(f"  not named: {name}, {fault}, {first}")
        for key in sorted(total):
            print(f"{key}: {hits[key]} of {total[key]} ({hits[key] / total[key]:.1%})")
        timed = group if title == "set aside" else ()
        for call, times in zip(
            ("without it", "with it, less 100 steps"), zip(*map(slowdown, timed))
        ):
            print(f"time over record's, {call}: median {median(times):.1f}, most {max(times):.1f}")


if __name__ == "__main__":
    main()

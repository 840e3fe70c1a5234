"""How often `diagnose` is right, judged by training.

Ten starts of each workload train for 300 steps at the usual rate. One does not learn if it attains
under a tenth of the best drop in held-out loss, and is good if it attains 0.7. `diagnose` gets that
rate, and either an epoch of batches or one batch of 128. Faults are planted in a good start.
"""

from collections import Counter

import mxinit

from benchmarks import outcomes
from benchmarks.faults import FAULTS, Patient
from benchmarks.outcomes import grid, outcome, rivals, share, suggestion
from benchmarks.workloads import WORKLOADS
from benchmarks.workloads.workload import USUAL_RATES

DOES_NOT_LEARN, GOOD = 0.1, 0.7
POOR_STARTS = {
    "zeros": mxinit.Constant(0),
    "tiny": mxinit.Normal(0.003),
    "huge": mxinit.Normal(1),
    "positive": mxinit.Uniform.between(0, 0.1),
    "negative biases": mxinit.Scheme(
        [mxinit.Rule(mxinit.Constant(-3), role="bias")], mxinit.Uniform()
    ),
}


def judged_starts(name):
    """For each start that is clearly good or bad: its label, which it is, and its findings."""
    work, rate = WORKLOADS[name], USUAL_RATES[WORKLOADS[name].optimizer]
    starts = {**rivals(name), "suggest": suggestion(name)}
    best = min(min(grid(name, start).values()) for start in starts.values())
    starts.update((label, init.dumps()) for label, init in POOR_STARTS.items())
    for label, start in starts.items():
        attained = share(name, outcome(name, start, rate)[0], best)
        if not DOES_NOT_LEARN <= attained < GOOD:
            data, task = work.task()
            case = Patient(work, work.started(start), list(data), **task, rate=rate)
            found = {"batches": case.diagnosis(work.epoch()), "one batch": case.diagnosis()}
            yield label, attained >= GOOD, {key: x.findings for key, x in found.items()}


def judged_faults(name):
    """For each fault that applies: its name, whether it came first, and what did."""
    work, start = WORKLOADS[name], suggestion(name)
    losses = grid(name, start)
    for plant in (plant for plants in FAULTS.values() for plant in plants):
        data, task = work.task()
        rate = min(losses, key=losses.get)
        case = Patient(work, work.started(start), list(data), **task, rate=rate)
        if kinds := plant(case):
            first = [finding.kind for finding in case.diagnosis().findings[:1]]
            yield plant.__name__, first == kinds, first


def judge(name):
    return list(judged_starts(name)), list(judged_faults(name))


def main():
    names = outcomes.chosen_workloads(__doc__)
    results = dict(zip(names, outcomes.on_each_core(judge, names)))
    for title, group in outcomes.groups(names).items():
        total, hits = Counter(), Counter()
        print(f"\n{title}")
        for name in group:
            for label, is_good, diagnoses in results[name][0]:
                for call, findings in diagnoses.items():
                    is_error = any(finding.severity == "error" for finding in findings)
                    end = f"{call}, {'good' if is_good else 'does not learn'}"
                    total.update([f"{end}, an error", f"{end}, any finding"])
                    hits[f"{end}, an error"] += is_error
                    hits[f"{end}, any finding"] += bool(findings)
                    if bool(findings) if is_good else not is_error:
                        said = [f"{f.severity} {f.kind} {f.value:.2g}" for f in findings]
                        print(f"  {end}: {name}, {label}, {said}")
            for fault, is_named, first in results[name][1]:
                total["faults"] += 1
                hits["faults"] += is_named
                if not is_named:
                    print(f"  not named: {name}, {fault}, {first}")
        for key in sorted(total):
            print(f"{key}: {hits[key]} of {total[key]} ({hits[key] / total[key]:.1%})")


if __name__ == "__main__":
    main()

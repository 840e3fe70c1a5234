"""Run experiments, and save their figures and numbers."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path

from ..errors import MxinitError, choice
from ..files import replacing, write_text
from ..progress import progress
from . import layer_values, small_weights, symmetry, variance_law

EXPERIMENTS = {
    "activations": layer_values,
    "training": small_weights,
    "symmetry": symmetry,
    "variance": variance_law,
}


def reproduce(out: Path, names: Sequence[str] = ()) -> None:
    """Write NAME.png for each of `names`, or for all, and add its numbers to results.json."""
    names = [choice("experiment", name, EXPERIMENTS) for name in names or EXPERIMENTS]
    os.environ.setdefault("MXNET_SUBGRAPH_VERBOSE", "0")  # or MXNet logs a line at every bind
    out.mkdir(parents=True, exist_ok=True)
    store = out / "results.json"
    try:
        results = {**json.loads(store.read_bytes())} if store.exists() else {}
    except (ValueError, TypeError):
        raise MxinitError(f"{store} is not a results file: move it, or change --out") from None
    for name in names:
        with progress(EXPERIMENTS[name].STEPS, name) as bar:
            outcome = EXPERIMENTS[name].run(bar.update)
        with replacing(out / f"{name}.png") as scratch:
            outcome.figure.savefig(scratch)
        results.update(outcome.results)
        write_text(store, json.dumps(results, indent=1))
        print(f"{name}: {out / name}.png", *outcome.summary, sep="\n  ", flush=True)
    print(f"All numbers: {store}")

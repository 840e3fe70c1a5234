"""A script as a trial: what `racing.Process` starts, with `python -m`.

It writes a line of JSON after each step, and waits whenever it has taken the steps that it was
asked for. Asked to suggest, it gathers the script's batches instead, and writes a config.
"""

from __future__ import annotations

import json
import os
import random
import sys
from glob import escape
from typing import Any

import numpy as np
from mxnet import gluon

from ..arrays import arrays_in
from ..diagnosis.run import Sample
from ..errors import MxinitError
from ..initializers.config import load
from ..model import open_model
from ..replica import describe
from ..suggesting.fitting import MOST_SAMPLES
from ..suggesting.suggestion import suggest_for
from .sandbox import Sandbox
from .script import run_script
from .starting import Starting, by_name
from .watch import StopTraining, Strand, Watch

_MOST_BATCHES = 256


def main(job: dict[str, Any]) -> None:
    """Run the script of `job`."""
    orders, reports = os.fdopen(job["orders"]), os.fdopen(job["reports"], "w", buffering=1)
    starting = Starting(load(job["init"]) if job["init"] else None)
    watching, samples, wanted = Watch(prepare=starting), list[Sample](), [0]
    watching.share_for_looks, watching.every = 0, 1 if job["suggests"] else None

    def report(**message: Any) -> None:
        print(json.dumps(message), file=reports)

    def on_step(strand: Strand, loss: float | None) -> None:
        if job["suggests"]:
            samples.extend(s for s in list(strand.run.samples)[-1:] if s.step == strand.run.step)
            first = samples[0].data if samples else [[0]]
            size = len((arrays_in(getattr(first[0], "data", first)) or [[0]])[0])
            if (len(samples) + 1) * size > MOST_SAMPLES or strand.steps > _MOST_BATCHES:
                raise StopTraining
        if strand.steps == 3:
            starting.require_matches()
        if strand.steps == 3 and watching.is_opposed:
            report(refusal="its nets train against each other, so mxinit cannot rank their losses")
        elif strand is watching.main and not job["suggests"]:
            report(loss=loss)
            wanted[0] -= 1
            if wanted[0] <= 0:
                wanted[0] = int(orders.readline() or os._exit(0))

    watching.on_step, wanted[0] = on_step, int(orders.readline())
    np.random.seed(0)  # so that all trials see the same batches, unless the script seeds itself
    random.seed(0)
    Sandbox(job["scratch"]).install()
    code = run_script(job["words"], watching, 0 if job["suggests"] else job["rate_factor"])
    if job["suggests"] and not code:
        report(config=_suggestion(samples, starting))
    report(code=code, failure=watching.failure)


def _suggestion(samples: list[Sample], starting: Starting) -> str:
    if not samples:
        raise MxinitError("the script trained no block and no Module")
    first = samples[0]
    params = open_model(first.model).declared()
    is_block, alike = isinstance(first.model, gluon.Block), samples
    if is_block:
        alike = [s for s in samples if open_model(s.model).declared().keys() == params.keys()]
    elif any(sample.model is not first.model for sample in samples):
        alike = [first]  # each bucket has a Module of its own, and a fit to one does not hold
    keep = [
        escape(param.path)
        for name, param in params.items()
        if name in starting.kept and param.role != "constant"
    ]
    items = [(tuple(sample.data), sample.label) for sample in alike]
    scheme = suggest_for(open_model(first.model), items, first.loss, keep, 0)
    is_pieced = is_block and not first.model.prefix
    if is_pieced or starting.drawn - params.keys():  # paths and positions would be ambiguous
        scheme = by_name(scheme, describe(open_model(first.model), first.data))
    return scheme.dumps()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
    os._exit(0)  # the script's own threads and exit handlers must not hold it up

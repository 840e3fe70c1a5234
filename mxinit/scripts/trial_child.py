"""The isolated side of a trial, which runs as `__main__`. It reports in lines of JSON.

It trains for some steps, or else gathers the script's batches and suggests a config for them.
"""

from __future__ import annotations

import json
import logging
import os
import random
import sys
from typing import Any

import mxnet as mx
import numpy as np

from ..arrays import arrays_in
from ..errors import MxinitError, cause
from ..initializers.config import loads
from ..training.epochs import SeenRows
from ..watching.passes import patched
from ..watching.steps import Step
from ..watching.watch import Watch
from .execute import StopTraining
from .gathering import Gathering
from .session import Session

_STEPS_TO_SEE_A_GAN = 3


class _Child:
    def __init__(self, job: dict[str, Any], reports: int, script: str) -> None:
        self._job = job
        self._script = script
        self._reports = os.fdopen(reports, "w", buffering=1)
        self._seen = SeenRows()
        self._watch = Watch()
        self._watch.schedule.share_for_traces = 0

    def run(self) -> None:
        np.random.seed(0)  # so that all trials see the same batches, unless the script seeds itself
        random.seed(0)
        try:
            with patched(logging.FileHandler, "emit", self._log):
                code = self._suggest() if self._job["suggests"] else self._train()
            self._report(exit_code=code)
        except MxinitError as error:
            self._report(refused=str(error))

    def _report(self, **message: Any) -> None:
        print(json.dumps(message), file=self._reports)

    def _log(self, stock: Any, handler: logging.Handler, record: logging.LogRecord) -> None:
        stock(handler, record)
        self._report(log=handler.format(record))

    def _train(self) -> int:
        job = self._job
        session = Session(self._watch, job["init"] and loads(job["init"]), job["rate_factor"])
        session.after_step = self._after_step
        session.most_steps = job["most_steps"]
        self._watch.steps.keeps_batches = job["measures_gain"]
        code = session.run(job["words"], self._script)
        run = self._watch.main
        gain = None
        if job["measures_gain"] and run.run.first and not code:
            gain = self._watch.passes.safely(run.run.gain, run.rerun.samples)
        ending = {"has_ended": not session.was_cut_short, "failure": self._watch.failure}
        self._report(ending={**ending, "gain": gain})
        return code

    def _after_step(self, step: Step) -> None:
        if step.run.steps == _STEPS_TO_SEE_A_GAN and self._watch.is_opposed:
            raise MxinitError("its nets train against each other, so mxinit cannot rank them")
        if step.run is self._watch.main or step.run.turns == 1:  # the next fold or stage
            is_new = self._seen.is_new(arrays_in(step.first_pass.data))
            self._report(
                loss=step.loss, is_new=is_new, learning_rate=_learning_rate(step.optimizer)
            )

    def _suggest(self) -> int:
        gathering = Gathering(self._watch, self._job["skipped_steps"])
        session = Session(self._watch)

        def after_step(step: Step) -> None:
            self._report(gathered=step.run.steps)
            if not gathering.add(step):
                raise StopTraining

        session.after_step = after_step
        code = session.run(self._job["words"], self._script)
        if not code:
            try:
                self._report(config=gathering.suggestion().dumps())
            except Exception as error:
                raise MxinitError(f"it has no suggestion for this script: {cause(error)}") from None
        return code


def _learning_rate(optimizer: Any) -> float | None:
    """As the script has set it. Asking a schedule might move that on."""
    if optimizer is None or isinstance(optimizer, mx.optimizer.AdaDelta):
        return None
    return float(getattr(optimizer.lr_scheduler, "base_lr", optimizer.lr) or 0)


if __name__ == "__main__":
    job_file, reports_pipe, script_path = sys.argv[1:]
    with open(int(job_file), encoding="utf-8") as file:
        child = _Child(json.load(file), int(reports_pipe), script_path)
    child.run()
    os._exit(0)  # the script's own threads and exit handlers must not hold it up

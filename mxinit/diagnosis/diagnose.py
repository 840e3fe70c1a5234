"""Will this model train? If not: where, why, and what to do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..measure.record import Recording
from ..measure.trace import Trace
from ..model import Model, Replica, in_worker, open_ready, replicate
from ..model.arrays import arrays_in, as_numpy
from ..model.batch import Batch
from ..model.objective import Loss
from ..tables import Table, plain
from .checks import Finding, Route, non_finite


@dataclass(frozen=True, repr=False)
class Diagnosis(Table):
    """The `findings`, the checks that were `skipped` and why, and the `trace` behind them."""

    findings: tuple[Finding, ...]
    skipped: tuple[str, ...]
    trace: Trace

    @property
    def ok(self) -> bool:
        """Whether no finding is an error. Warnings leave this true."""
        return all(finding.severity != "error" for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON. `pandas.DataFrame(diagnosis.to_dict()["findings"])` is the table."""
        return {"ok": self.ok, "findings": plain(self.findings), "skipped": list(self.skipped)}

    def _columns(self) -> Sequence[str]:
        return ("severity", "kind", "layer", "message")

    def _cells(self) -> Sequence[Sequence[Any]]:
        return [[getattr(found, column) for column in self._columns()] for found in self.findings]

    def _notes(self) -> Sequence[str]:
        verdict = "Nothing found that stops training." if self.ok else "Unlikely to train as it is."
        return [verdict, *(f"Not checked: {check}" for check in self.skipped)]


def diagnose(model: Any, *data: Any, label: Any = None, loss: Loss | None = None) -> Diagnosis:
    """Record `model` on one batch, as `record` does, and judge whether it can train."""
    return _diagnose(open_ready(model, data), data, label, loss)


@in_worker
def _diagnose(model: Model, data: Sequence[Any], label: Any, loss: Loss | None) -> Diagnosis:
    with replicate(model) as replica:
        return examine(replica, replica.batch(data, label), loss)


def examine(replica: Replica, batch: Batch, loss: Loss | None) -> Diagnosis:
    """The diagnosis of a replica with its present weights."""
    trace = Recording(replica, batch, loss).trace
    paths = [Route(names, trace, _has_different_samples(batch)) for names in trace.paths]
    broken = non_finite(trace.layers)
    if broken:
        found = [*filter(None, (path.exploding_signal() for path in paths)), broken]
        skipped = ["everything else, as some values are not finite."]
    else:
        found = [finding for path in paths for finding in path.findings()]
        skipped = [check for path in paths for check in path.skipped]
    findings: dict[str, Finding] = {}
    for finding in sorted(found, key=lambda finding: finding.severity != "error"):
        findings.setdefault(finding.kind, finding)
    return Diagnosis(tuple(findings.values()), tuple(dict.fromkeys(skipped)), trace)


def _has_different_samples(batch: Batch) -> bool:
    batches = (np.atleast_1d(as_numpy(array)) for array in arrays_in(batch.inputs))
    return any((batch != batch[0]).any() for batch in batches)

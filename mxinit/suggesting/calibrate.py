"""Layer-sequential unit variance (Mishkin and Matas 2016), in a single forward pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mxnet.ndarray import NDArray

from ..arrays import as_numpy, to_mxnet
from ..errors import MxinitError
from ..model import Model, open_model
from ..model.origins import Origin
from ..replica import Replica, described, open_ready
from ..replica.batch import Batch
from ..schemes.report import Report
from ..worker import in_worker
from .keeping import ALL_KEPT, keeps_everything, kept_parameters
from .rescaling import LayerCall, rescale, unit_variance

_RECURRENT = "recurrent: left as it was"


@dataclass(frozen=True)
class CalibratedLayer:
    """A row of the report: a weight, its factor, and the std of its layer's output."""

    path: str
    status: str
    scale: float = 1.0
    std_before: float | None = None  # with the layers before it already calibrated
    std: float | None = None
    intended_std: float | None = None


def calibrate(model: Any, *data: Any, keep: Sequence[str] | None = None) -> Report:
    """Rescale each weight, in call order, so that its layer's output has a std of 1 on `data`.

    A shared weight is set by its first use. Frozen, dead and recurrent layers are left alone, and
    so is what was loaded or trained, or else the path globs in `keep`. The report says which.
    """
    _require_finite(open_model(model), data)
    target = open_ready(model, data)
    report, values = _calibrate(target, data, keep)
    target.write(
        values, drawn={n for n, origin in target.origins().items() if origin is Origin.DRAWN}
    )
    return report


@in_worker
def _require_finite(model: Model, data: Sequence[Any]) -> None:
    with Replica(model) as replica:
        replica.batch(data).require_finite()


@in_worker
def _calibrate(target: Model, data: Sequence[Any], keep: Any) -> tuple[Report, dict[str, NDArray]]:
    with Replica(target) as replica:
        return _rescale(replica, replica.batch(data), keep)


def _rescale(replica: Replica, batch: Batch, keep: Any) -> tuple[Report, dict[str, NDArray]]:
    graph, params = replica.run(batch).graph, described(replica, batch)
    kept, held = kept_parameters(replica, batch, params, keep), replica.model.values()
    statuses: dict[str, str] = {}

    def decide(reached: LayerCall) -> dict[str, float]:
        name = reached.node.weight or ""
        factors: dict[str, float] = {}
        layer = params[name].layer
        if layer and layer.kind == "rnn":
            statuses[name] = _RECURRENT
        elif name in kept or not params[name].trainable:
            statuses[name] = kept.get(name, "frozen")
        else:
            statuses[name], factors = unit_variance(reached, kept)
        return factors

    rows, values = {}, {}
    for name, layer in rescale(replica, batch, decide).items():
        shared = layer.is_shared and statuses[name] == "calibrated"
        rows[name] = CalibratedLayer(
            params[name].path,
            "shared: calibrated at its first use" if shared else statuses[name],
            next(iter(layer.factors.values()), 1.0),
            layer.std_before,
            layer.std,
            1.0 if layer.factors else None,
        )
        for param, factor in layer.factors.items():
            array = (as_numpy(held[param]) * np.float64(factor).reshape(1)).astype(
                held[param].dtype
            )
            if not np.isfinite(array).all():
                raise MxinitError(
                    f"calibrating would overflow {params[param].path}, a {array.dtype}"
                )
            values[param] = to_mxnet(array)
    if not rows:
        raise MxinitError("the model called no weighted layer on this data")
    for name, unused in params.items():
        if unused.role == "weight" and unused.layer and name not in rows:
            status = _RECURRENT if unused.layer.kind == "rnn" else "not reached"
            rows[name] = CalibratedLayer(unused.path, status)
    # A fused layer is met by its first weight, and the others belong right after that.
    first = {p.name: n.weight for n in graph.flow if n.op == "RNN" for p in n.params_at(1)}
    place = {name: number for number, name in enumerate(rows)}
    order = sorted(rows, key=lambda name: place.get(first.get(name) or name, place[name]))
    notes = (ALL_KEPT,) if keeps_everything(params, kept) else ()
    return Report(tuple(rows[name] for name in order), notes), values

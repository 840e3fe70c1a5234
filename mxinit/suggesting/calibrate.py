"""Layer-sequential unit variance (Mishkin and Matas 2016), in a single forward pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mxnet.ndarray import NDArray

from ..arrays import as_numpy, to_mxnet
from ..errors import MxinitError
from ..graph.graph import Graph
from ..model import Model, open_model
from ..model.origins import Origin
from ..param import Param
from ..replica import Replica, described, open_ready
from ..replica.batch import Batch
from ..schemes.report import Report
from ..worker import in_worker
from .builder import is_recurrent
from .keeping import ALL_KEPT, keeps_everything, kept_parameters
from .rescaling import LayerCall, Rescaled, Status, rescale, unit_variance

_RECURRENT = "recurrent: left as it was"
_SHARED = "shared: calibrated at its first use"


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
    drawn = {name for name, origin in target.origins().items() if origin is Origin.DRAWN}
    target.write(values, drawn=drawn)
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
    """Calibrate the replica. Returns the report, and the new values for the model."""
    graph = replica.run(batch).graph
    params = described(replica, batch)
    kept = kept_parameters(replica, batch, params, keep)
    held = replica.model.values()
    skipped: dict[str, str] = {}  # the reason for each weight that is left alone
    outcomes: dict[str, Status] = {}

    def decide(call: LayerCall) -> dict[str, float]:
        name = call.node.weight or ""
        factors: dict[str, float] = {}
        if is_recurrent(params[name]):
            skipped[name] = _RECURRENT
        elif name in kept or not params[name].trainable:
            skipped[name] = kept.get(name, "frozen")
        else:
            outcomes[name], factors = unit_variance(call, kept)
        return factors

    rows = {}
    values = {}
    for name, layer in rescale(replica, batch, decide).items():
        status = skipped[name] if name in skipped else _status(outcomes[name], layer)
        rows[name] = _row(params[name], status, layer)
        for scaled, factor in layer.factors.items():
            values[scaled] = _multiplied(params[scaled], held[scaled], factor)
    if not rows:
        raise MxinitError("the model called no weighted layer on this data")
    for name, param in params.items():
        if name not in rows and param.role == "weight" and param.layer:
            rows[name] = _unvisited_row(param)
    notes = (ALL_KEPT,) if keeps_everything(params, kept) else ()
    return Report(_in_call_order(rows, graph), notes), values


def _status(outcome: Status, layer: Rescaled) -> str:
    if outcome is Status.CALIBRATED and layer.is_shared:
        return _SHARED
    return outcome.value


def _row(weight: Param, status: str, layer: Rescaled) -> CalibratedLayer:
    scale = next(iter(layer.factors.values()), 1.0)
    intended_std = 1.0 if layer.factors else None
    return CalibratedLayer(weight.path, status, scale, layer.std_before, layer.std, intended_std)


def _unvisited_row(weight: Param) -> CalibratedLayer:
    status = _RECURRENT if is_recurrent(weight) else "not reached"
    return CalibratedLayer(weight.path, status)


def _multiplied(param: Param, values: NDArray, factor: float) -> NDArray:
    """`values` times `factor`, computed in float64. Raises if that overflows their dtype."""
    product = as_numpy(values) * np.float64(factor).reshape(1)
    array = product.astype(values.dtype)
    if not np.isfinite(array).all():
        raise MxinitError(f"calibrating would overflow {param.path}, a {array.dtype}")
    return to_mxnet(array)


def _in_call_order(rows: dict[str, CalibratedLayer], graph: Graph) -> tuple[CalibratedLayer, ...]:
    """The rows, with all the weights of a fused recurrent layer right after its first one."""
    first_weight = {}
    for node in graph.flow:
        if node.op == "RNN":
            for param in node.params_at(1):
                first_weight[param.name] = node.weight
    position = {name: number for number, name in enumerate(rows)}
    order = sorted(
        rows, key=lambda name: position.get(first_weight.get(name) or name, position[name])
    )
    return tuple(rows[name] for name in order)

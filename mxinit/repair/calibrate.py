"""Layer-sequential unit variance (Mishkin and Matas 2016), in a single forward pass."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..errors import MxinitError
from ..model import Model, Replica, in_worker, open_model, open_ready, replicate
from ..model.arrays import classic, to_mxnet
from ..model.batch import Batch
from ..model.nodes import Node, Operator
from ..schemes.report import Report
from .keeping import kept_parameters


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
    so is a backbone, or in its place the path globs in `keep`. The report says which.
    """
    _require_finite(open_model(model), data)
    target = open_ready(model, data)
    report, values = _calibrate(target, data, keep)
    target.write(values)
    return report


@in_worker
def _require_finite(model: Model, data: Sequence[Any]) -> None:
    with replicate(model) as replica:
        replica.batch(data).require_finite()


@in_worker
def _calibrate(target: Model, data: Sequence[Any], keep: Any) -> tuple[Report, dict[str, NDArray]]:
    with replicate(target) as replica:
        return _rescale(replica, replica.batch(data), keep)


def _rescale(replica: Replica, batch: Batch, keep: Any) -> tuple[Report, dict[str, NDArray]]:
    params, graph = replica.describe(batch)
    kept, held = kept_parameters(replica.model, params, graph, keep), replica.model.values()
    rows: dict[str, CalibratedLayer] = {}
    factors: dict[str, float] = {}

    def visit(node: Node, inputs: list[NDArray], run: Operator) -> list[NDArray]:
        outputs, name = run(inputs), node.weight
        if name is None:
            return outputs
        if name in rows:
            if rows[name].status == "calibrated":
                rows[name] = replace(rows[name], status="shared: calibrated at its first use")
            return outputs
        before = outputs[0].asnumpy().astype(np.float64)
        status, scales = kept.get(name, "frozen"), [1.0]
        if node.is_recurrent:
            status = "recurrent: left as it was"
        elif params[name].trainable and name not in kept:
            status, scales = _solve(before, inputs, run)
        for position, scale in enumerate(scales, start=1):
            if scale != 1 and not any(p.name in kept for p in node.params_at(position)):
                factors.update({param.name: scale for param in node.params_at(position)})
                with mx.autograd.pause():
                    classic(inputs[position]).__imul__(scale)
        outputs = run(inputs)
        std = float(outputs[0].asnumpy().std(dtype=np.float64))
        intended = 1.0 if status.startswith("calibrated") else None
        rows[name] = CalibratedLayer(
            params[name].path, status, scales[0], before.std(), std, intended
        )
        return outputs

    with np.errstate(all="ignore"):
        replica.run(batch, visit)
        values = {name: held[name].asnumpy() for name in factors}
        values = {
            n: (v * np.float64(factors[n]).reshape(1)).astype(v.dtype) for n, v in values.items()
        }
    if not rows:
        raise MxinitError("the model called no weighted layer on this data")
    for name, array in values.items():
        if not np.isfinite(array).all():
            raise MxinitError(f"calibrating would overflow {params[name].path}, a {array.dtype}")
    for name, param in params.items():
        if param.role == "weight" and param.layer and name not in rows:
            status = "recurrent: left as it was" if param.layer.kind == "rnn" else "not reached"
            rows[name] = CalibratedLayer(param.path, status)
    return Report(tuple(rows.values())), {name: to_mxnet(x) for name, x in values.items()}


def _solve(output: np.ndarray, inputs: list[NDArray], run: Operator) -> tuple[str, list[float]]:
    """The factor s for the weight, such that s * product + bias has variance 1."""
    if not np.isfinite(output).all():
        return "not finite", [1.0]
    product = output
    if len(inputs) > 2 and inputs[2].asnumpy().any():
        unbiased = run([*inputs[:2], classic(inputs[2]).zeros_like()])
        product = unbiased[0].asnumpy().astype(np.float64)
    bias = output - product
    if not product.var():
        return "dead: its output ignores its weight or its input", [1.0]
    if bias.var() >= 0.9:
        return "calibrated, with its bias", [1 / output.std()] * 2
    covariance = np.mean((product - product.mean()) * bias)
    root = math.sqrt(covariance**2 + product.var() * (1 - bias.var()))
    return "calibrated", [float((root - covariance) / product.var())]

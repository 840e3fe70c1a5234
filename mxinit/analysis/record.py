"""Measure every layer's output and gradient on one batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..errors import MxinitError, cause, integer, number
from ..model import open_model
from ..model.arrays import arrays_in, as_numpy, classic, to_mxnet
from ..model.base import Run
from ..model.graph import WEIGHTED, Node
from ..model.tracing import Operator, is_recorded
from ..sampling import Distribution
from .statistics import Histogram, Moments, histogram, sample, share_of_copies
from .trace import LayerStats, Trace

Loss = Callable[..., Any]

_RECORDED = (*WEIGHTED, "norm", "activation", "pool", "add", "custom", "loop")
# Beyond these values, the slope is below about 4% of its peak.
_STEEP_RANGE = {
    "tanh": (-0.98, 0.98),
    "sigmoid": (0.01, 0.99),
    "softsign": (-0.8, 0.8),
    "hard_sigmoid": (1e-6, 1 - 1e-6),
    "relu6": (-np.inf, 6 - 1e-6),
}


def record(
    model: Any,
    *data: Any,
    label: Any = None,
    loss: Loss | None = None,
    bins: int = 30,
    limits: tuple[float, float] | None = None,
) -> Trace:
    """Run one batch through `model`, forward and backward, and summarize each layer.

    Gradients are those of `loss(output, label)`, or else of a fixed random projection of the
    output. Each histogram has `bins` bins, over `limits` or else over the layer's own range.
    BatchNorm uses the batch's statistics, dropout is off, and the model is left as it was.
    """
    bins = integer("bins", bins, least=1)
    if limits is not None and not number("limits", limits[0]) < number("limits", limits[1]):
        raise MxinitError(f"limits must be (low, high) with low below high, not {limits}")
    return measure(model, data, label, loss, bins, limits).trace


@dataclass(frozen=True)
class Measurement:
    """A trace, with the graph behind it."""

    trace: Trace
    stats: dict[Node, LayerStats]
    outputs: list[Node]


@dataclass
class _Probed:
    """A layer between the forward and the backward pass."""

    axes: tuple[int, int]
    forward: dict[str, Any]
    fingerprints: np.ndarray
    histogram: Histogram
    probes: list[NDArray] = field(default_factory=list)


def measure(
    model: Any,
    data: Sequence[Any],
    label: Any,
    loss: Loss | None,
    bins: int = 30,
    limits: tuple[float, float] | None = None,
) -> Measurement:
    """`record`, for callers that also want the graph."""
    layers: dict[Node, _Probed] = {}
    unit_axes: dict[Node, int] = {}

    def visit(node: Node, inputs: list[NDArray], run: Operator) -> list[NDArray]:
        outputs = run(inputs)
        unit_axes[node] = _unit_axis(node, unit_axes)
        if node.op == "Concat":
            # MKLDNN kills the process if it has to split a blocked gradient at an odd channel.
            # A product is not its operator, so the gradient arrives in the plain layout.
            return [outputs[0] * 1]
        if node.kind not in _RECORDED or not _is_float(outputs[0]):
            return outputs
        axes = (int(node.op == "RNN"), unit_axes[node] if outputs[0].ndim > 1 else 1)
        probes = []
        if mx.autograd.is_recording():
            for position in range(len(outputs) if node.op == "RNN" else 1):
                outputs[position], probe = _with_probe(outputs[position])
                probes.append(probe)
        layers[node] = _summarize(node, as_numpy(outputs[0]), axes, bins, limits)
        layers[node].probes = probes
        return outputs

    with np.errstate(all="ignore"):
        run = open_model(model).run(data, visit, label, use_loss_layers=loss is None)
        if not layers:
            raise MxinitError("the model called no layer or activation on this data")
        failure = _backward(run, loss)
        stats = {node: _finish(node, layer, not failure) for node, layer in layers.items()}
    notes = (f"No gradients: {failure}",) if failure else ()
    return Measurement(Trace(tuple(stats.values()), notes=notes), stats, run.outputs)


def _is_float(array: NDArray) -> bool:
    return np.dtype(array.dtype).kind == "f" and array.size > 0


def _unit_axis(node: Node, known: dict[Node, int]) -> int:
    if node.op in ("Convolution", "Deconvolution"):
        return -1 if node.attrs.get("layout", "").endswith("C") else 1
    if node.kind in WEIGHTED:
        return -1
    return known.get(node.sources[0], 1) if node.sources else 1


def _with_probe(output: NDArray) -> tuple[NDArray, NDArray]:
    """`output` plus a zero variable, whose gradient is that of `output`."""
    probe = mx.nd.zeros(output.shape, output.context, output.dtype)
    # An addition's backward pass does not read its inputs, so the gradient can overwrite it.
    mx.autograd.mark_variables(probe, probe.detach())
    return mx.nd.elemwise_add(classic(output), probe), probe


def _summarize(
    node: Node,
    values: np.ndarray,
    axes: tuple[int, int],
    bins: int,
    limits: tuple[float, float] | None,
) -> _Probed:
    moments, some = Moments(values, *axes), np.array(sample(values))
    low, high = _STEEP_RANGE.get(node.activation or "", (-np.inf, np.inf))
    forward = {
        "shape": values.shape,
        "mean": moments.mean,
        "std": moments.std,
        "signal": moments.signal if moments.samples > 1 else None,
        "dead": moments.dead,
        "saturated": float(np.mean((some < low) | (some > high))),
    }
    return _Probed(axes, forward, moments.fingerprints(), histogram(some, bins, limits))


def _backward(run: Run, loss: Loss | None) -> str:
    """Fill the probes with gradients. Returns why that was not possible, or nothing."""
    result = run.result
    if loss is not None:
        try:
            with mx.autograd.record():
                result = loss(result) if run.label is None else loss(result, run.label)
                for array in arrays_in(result):
                    array.wait_to_read()
        except (mx.MXNetError, AssertionError, TypeError) as error:
            given = "without a label" if run.label is None else "on the output and the label"
            raise MxinitError(f"the loss failed {given}: {cause(error)}") from error
    heads = [array for array in arrays_in(result) if _is_float(array) and is_recorded(array)]
    if not heads:
        return "no output is differentiable."
    weights = None if loss else [_projection(head, i) for i, head in enumerate(heads)]
    try:
        mx.autograd.backward(heads, weights)
    except mx.MXNetError as error:
        return cause(error)
    return ""


def _projection(head: NDArray, position: int) -> NDArray:
    values = np.empty(head.shape, head.dtype)
    Distribution(1).fill(values, b"projection %d" % position)
    return to_mxnet(values, head.context)


def _finish(node: Node, layer: _Probed, has_gradients: bool) -> LayerStats:
    # A recurrent layer has a probe on its states too, and may be used through those alone.
    gradients = [Moments(as_numpy(p), *layer.axes) for p in layer.probes if has_gradients]
    gradient = max(gradients, key=lambda moments: moments.norm, default=None)
    prints = layer.fingerprints
    if gradient and len(gradient.fingerprints()) == len(prints):
        prints = np.hstack([prints, gradient.fingerprints()])
    return LayerStats(
        name=node.name,
        kind=node.activation or node.kind,
        copies=share_of_copies(prints),
        grad_std=gradient.std if gradient else None,
        grad_norm=gradient.norm if gradient else None,
        histogram=layer.histogram,
        **layer.forward,
    )

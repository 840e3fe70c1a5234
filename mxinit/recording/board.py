"""Send traces to TensorBoard, through a `SummaryWriter` such as tensorboardX's."""

from __future__ import annotations

from typing import Any

from .trace import LayerStats, Trace

_LAYER_SCALARS = ("mean", "std", "signal", "dead", "saturated", "grad_std", "entropy")


def write_trace(writer: Any, trace: Trace) -> None:
    """The loss, each layer's statistics and histogram, and each parameter's std and gradient."""
    scalars = {"loss": trace.loss}
    for layer in trace.layers:
        scalars.update({f"{key}/{layer.name}": getattr(layer, key) for key in _LAYER_SCALARS})
        _write_histogram(writer, layer, trace.step)
    for param in trace.params:
        scalars[f"parameter_std/{param.path}"] = param.std
        scalars[f"parameter_grad_std/{param.path}"] = param.grad_std
    _write_scalars(writer, scalars, trace.step)


def write_updates(writer: Any, trace: Trace) -> None:
    """Each parameter's update, which is known one step after its trace."""
    _write_scalars(writer, {f"update/{p.path}": p.update for p in trace.params}, trace.step)


def _write_histogram(writer: Any, layer: LayerStats, step: int | None) -> None:
    count = int(layer.histogram.counts.sum())
    if not count:
        return
    total = count * layer.mean
    squares = count * (layer.mean * layer.mean + layer.std * layer.std)
    edges = layer.histogram.edges.tolist()
    counts = layer.histogram.counts.tolist()
    writer.add_histogram_raw(
        f"values/{layer.name}", edges[0], edges[-1], count, total, squares, edges[1:], counts, step
    )


def _write_scalars(writer: Any, scalars: dict[str, float | None], step: int | None) -> None:
    for tag, value in scalars.items():
        if value is not None:
            writer.add_scalar(tag, value, step)

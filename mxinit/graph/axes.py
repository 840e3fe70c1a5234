"""Along which axis of each array the samples lie, and along which the units."""

from __future__ import annotations

from .nodes import WEIGHTED, Node

_SWAPS = ("SwapAxis", "transpose", "_np_transpose")


def axes_of(flow: list[Node], given: int = 0) -> dict[Node, tuple[int, int]]:
    """The sample axis and the unit axis of each node in `flow`, which has run.

    The samples of the first input are along `given`, unless a recurrent layer reads it time-major.
    """
    inputs = [node for node in flow if node.op == "null" and node.shape]
    if not inputs:
        return dict.fromkeys(flow, (0, 1))
    first = min(inputs, key=lambda node: node.name or "~")
    start = given or int(_is_time_major(flow, first))
    count = first.shape[start]
    axes: dict[Node, tuple[int, int]] = {}
    for node in flow:
        sample, unit = axes.get(node.sources[0], (0, 1)) if node.sources else (start, 1 - start)
        sample = 1 if node.op == "RNN" else _moved(node, sample)
        if node.shape[sample : sample + 1] != (count,) and node.op != "RNN":
            sample = node.shape.index(count) if count in node.shape[:2] else 0
        if "onvolution" in node.op:
            unit = -1 if node.attrs.get("layout", "").endswith("C") else 1
        elif node.kind in WEIGHTED or unit == sample or unit >= len(node.shape):
            unit = -1
        if len(node.shape) > 1 and unit % len(node.shape) == sample:
            unit = 1 - sample
        axes[node] = sample, unit
    return axes


def _moved(node: Node, axis: int) -> int:
    if node.op == "SwapAxis":
        one, other = int(node.number("dim1", 0)), int(node.number("dim2", 0))
        return {one: other, other: one}.get(axis, axis) % len(node.shape)
    if node.op in _SWAPS and axis < len(node.shape):
        order = node.sizes("axes") or range(len(node.shape))[::-1]
        return [place % len(node.shape) for place in order].index(axis)
    return axis


def _is_time_major(flow: list[Node], data: Node) -> bool:
    layer = next((node for node in flow if node.is_recurrent), None)
    if layer is None or len(data.shape) < 2:
        return False
    if layer.cell:
        return layer.shape[0] == data.shape[1] != data.shape[0]
    node = layer
    while node.sources and node.op not in _SWAPS:
        node = node.sources[0]
    return node is data and layer.shape[:2] == data.shape[:2]

"""Find the axis of each array that holds the samples, and the axis that holds the units."""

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
    input_axis = given or int(_is_time_major(flow, first))
    batch_size = first.shape[input_axis]
    axes: dict[Node, tuple[int, int]] = {}
    for node in flow:
        inherited = (input_axis, 1 - input_axis)
        if node.sources:
            inherited = axes.get(node.sources[0], (0, 1))
        sample = _sample_axis(node, inherited[0], batch_size)
        axes[node] = sample, _unit_axis(node, inherited[1], sample)
    return axes


def _sample_axis(node: Node, inherited: int, batch_size: int) -> int:
    """The sample axis of the node's output, given that of its first source."""
    if node.op == "RNN":
        return 1
    axis = _moved(node, inherited)
    if node.shape[axis : axis + 1] == (batch_size,):
        return axis
    return node.shape.index(batch_size) if batch_size in node.shape[:2] else 0


def _unit_axis(node: Node, inherited: int, sample_axis: int) -> int:
    """The unit axis of the node's output, given that of its first source."""
    axis = inherited
    if "onvolution" in node.op:
        axis = -1 if node.attrs.get("layout", "").endswith("C") else 1
    elif node.kind in WEIGHTED or axis == sample_axis or axis >= len(node.shape):
        axis = -1
    if len(node.shape) > 1 and axis % len(node.shape) == sample_axis:
        return 1 - sample_axis
    return axis


def _moved(node: Node, axis: int) -> int:
    """Where `axis` ends up if `node` is a transposition."""
    if node.op == "SwapAxis":
        one = int(node.number("dim1", 0))
        other = int(node.number("dim2", 0))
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

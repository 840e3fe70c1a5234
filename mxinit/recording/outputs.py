"""The outputs of a pass: those of some nodes, and a gradient to stand in for a loss."""

from __future__ import annotations

from typing import Any

import numpy as np
from mxnet.ndarray import NDArray

from ..arrays import arrays_in, as_numpy, classic, is_float, to_mxnet
from ..graph.nodes import Node, Operator
from ..graph.operators import operator
from ..replica import Replica
from ..replica.batch import Batch
from ..sampling import Distribution


def outputs_of(
    replica: Replica, batch: Batch, own_loss: bool, nodes: list[Node], unmixed: bool = False
) -> dict[Node, np.ndarray]:
    """What `nodes` give in one pass. With `unmixed`, BatchNorm keeps the samples apart."""
    found = {}
    wanted = set(nodes)

    def visit(node: Node, inputs: list[NDArray], run: Operator) -> list[NDArray]:
        if unmixed and node.normalizes and "BatchNorm" in node.op:
            run = operator(node.op, {**node.attrs, "use_global_stats": "True"}, replica.ctx)
        outputs = run(inputs)
        if node in wanted:
            found[node] = outputs[0].detach()
        return outputs

    replica.run(batch, visit, own_loss)
    return {node: as_numpy(array) for node, array in found.items()}


def project(result: Any) -> tuple[list[NDArray], list[NDArray]]:
    """The outputs, and a fixed random gradient for each, to stand in for a loss."""
    heads = [classic(array) for array in arrays_in(result) if is_float(array)]
    return heads, [_projection(head, position) for position, head in enumerate(heads)]


def _projection(head: NDArray, position: int) -> NDArray:
    values = np.empty(head.shape, head.dtype)
    Distribution(1).fill(values, b"projection %d" % position)
    return to_mxnet(values, head.context)

"""The checks of how the layers are connected."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ...arrays import arrays_in, as_numpy, classic, map_arrays, to_mxnet
from ...graph.nodes import Node, Operator, upstream
from ...recording.outputs import outputs_of, project
from ...recording.record import Recording
from ...recording.statistics import order_along
from ...replica import Replica
from ...replica.batch import Batch
from ...training.optimizer import OptimizerSpec
from ...training.steps import Training
from .. import thresholds as limit
from ..findings import ERROR, WARNING, Finding
from ..inspection import Inspection
from .signal import collapsed, dead_layer, dead_units, vanishing_signal

_SIGNAL_LOST = (dead_units, vanishing_signal, collapsed)
_LAYOUT = "A recurrent layer's default layout is TNC: for (batch, time, features), pass 'NTC'."


def no_gradient(inspection: Inspection) -> Finding | None:
    """Weights that get no gradient, even after a few steps in which a zero could wake up."""
    replica, seen, trace, graph = (
        inspection.replica,
        inspection.seen,
        inspection.trace,
        inspection.replica.graph,
    )
    if trace.params and not any(param.trainable for param in trace.params):
        message = "No parameter is trainable: all have grad_req='null' or lr_mult=0, or are fixed."
        return Finding("no_gradient", ERROR, trace.layers[0].name, len(trace.params), message)
    if seen.backward_error:
        message = f"The backward pass fails, so nothing can learn: {seen.backward_error}"
        return Finding("no_gradient", ERROR, trace.layers[-1].name, 0, message)
    weights = (p for p in trace.params if p.trainable and replica.declared[p.name].role == "weight")
    idle = {param.name: param for param in weights if not param.grad_norm}
    # Where the signal is lost, that says why there is no gradient.
    if not idle or any(
        (lost := check(inspection)) and lost.severity == ERROR for check in _SIGNAL_LOST
    ):
        return None
    for name in _woken(inspection) if seen.is_differentiable else ():
        idle.pop(name, None)
    if not idle:
        return None
    # A head that the loss ignores, or a backbone under autograd.pause, may well be meant so.
    reached = [node for node, name in seen.names.items() if trace[name].grad_norm]
    before = set(upstream(source for node in reached for source in node.inputs))
    cut = [
        n for n in graph.flow if n.weight in idle and n.recorded and (n in before or not reached)
    ]
    dead = [
        n for n, name in seen.names.items() if trace[name].is_rectifier and trace[name].dead == 1
    ]
    if cut and {*upstream(dead), *graph.downstream(dead)}.issuperset(cut):
        return dead_layer(trace[seen.names[dead[0]]])  # which may lie off the main path
    first = idle[cut[-1].weight or ""] if cut else next(iter(idle.values()))
    cause = "The loss does not depend on it, or it runs under autograd.pause."
    if set(reached).isdisjoint(graph.heads):
        cause = (
            "None gets to the last layer. Look after it for stop_gradient, a softmax or a norm "
            "over a single value, or a mask or a weight of zero in the loss."
        )
    elif cut:
        cause = (
            "Look after that layer for stop_gradient, detach or asnumpy, or for two zero layers "
            "in a row, of which each waits for the other."
        )
    others = f", and so do {len(idle) - 1} more weights" * (len(idle) > 1)
    message = f"{first.path} gets no gradient and will never learn{others}. {cause}"
    severity = ERROR if cut else WARNING
    return Finding("no_gradient", severity, first.layer or first.path, len(idle), message)


def _woken(inspection: Inspection) -> set[str]:
    replica, loss = (
        inspection.replica,
        inspection.loss if inspection.trace.loss is not None else _projection,
    )
    optimizer_spec = OptimizerSpec(replica.model, mx.optimizer.Adam(epsilon=1e-30))
    training = Training(replica, loss, replica.weights, optimizer_spec, limit.WAKING_RATE)
    woken: set[str] = set()
    for step in range(1, limit.MOST_WAKING_STEPS + 1):
        training.step(inspection.batch)
        count = len(woken)
        woken.update(name for name, slope in training.gradients.items() if as_numpy(slope).any())
        # Zero layers wake up one after the other.
        has_settled = step >= limit.LEAST_WAKING_STEPS and len(woken) == count
        if has_settled or woken.issuperset(training.names.values()):
            break
    else:
        woken.update(training.names.values())  # for all that is known
    return woken


def _projection(result: Any, *_: Any) -> list[NDArray]:
    return [head * classic(seed) for head, seed in zip(*project(result))]


def fixed_statistics(inspection: Inspection) -> Finding | None:
    """A norm layer that trains on running statistics which are still those of its initializer."""
    for node, name in inspection.seen.names.items():
        if node.kind == "norm" and not node.normalizes and inspection.trace[name].grad_norm != 0:
            mean, variance = (
                as_numpy(inspection.replica.weights[node.params_at(i)[0].name]) for i in (3, 4)
            )
            if not mean.any() and (variance == 1).all():
                message = (
                    f"{name} uses its running statistics in training, but they were never "
                    "measured, so it normalizes nothing. Turn off use_global_stats and "
                    "run it in training mode, or load pretrained statistics."
                )
                return Finding("fixed_statistics", WARNING, name, 0, message)
    return None


def mixed_samples(inspection: Inspection) -> Finding | None:
    """The first layer at which changing one sample changes the others."""
    replica, batch, own_loss, seen = (
        inspection.replica,
        inspection.batch,
        inspection.own_loss,
        inspection.seen,
    )
    first = arrays_in(batch.inputs)[0]
    axis = _sample_axis(replica, seen, first.shape)
    values = np.moveaxis(first.asnumpy(), axis, 0) if first.stype == "default" else np.zeros(0)
    other = next((row for row in values if (row != values[len(values) // 2]).any()), None)
    if other is None:
        return None
    values[len(values) // 2] = other
    changed = to_mxnet(np.moveaxis(values, 0, axis), replica.ctx)
    inputs = map_arrays(lambda array: changed if array is first else array, batch.inputs)
    graph = replica.graph

    def spread_at(nodes: list[Node]) -> dict[Node, float]:
        def share_moved(given: Batch) -> dict[Node, float]:
            now = outputs_of(replica, given, own_loss, nodes, unmixed=True)
            pairs = ((n, x) for n, x in before.items() if n in now and x.size >= len(values))
            return {n: np.mean(np.abs(now[n] - x) > 1e-6 * np.abs(x).mean()) for n, x in pairs}

        before = outputs_of(replica, batch, own_loss, nodes, unmixed=True)
        shares = share_moved(replace(batch, inputs=inputs))
        spread = {node: share for node, share in shares.items() if share > 1.01 / len(values)}
        # A model with a state or a randomness of its own differs between any two passes.
        return {} if not spread or any(share_moved(batch).values()) else spread

    if not spread_at([*graph.heads, *graph.outputs]):
        return None
    node, share = next(iter(spread_at([*seen.names, *graph.outputs]).items()))
    name = seen.names.get(node, node.label)
    hint = "Check the axes of the reshapes, softmaxes and sums before it."
    if node.kind == "rnn":
        hint = _LAYOUT
    message = (
        f"Changing one of {len(values)} samples changes {share:.0%} of the output of "
        f"{name}, so samples leak into each other. {hint}"
    )
    return Finding("mixed_samples", WARNING, name, float(share), message)


def recurs_across_samples(inspection: Inspection) -> Finding | None:
    """A time-major recurrent layer whose data has an order only along its other axis.

    With an output for each position, the shapes fit either layout, and only the data can tell.
    """
    replica, batch, own_loss, seen = (
        inspection.replica,
        inspection.batch,
        inspection.own_loss,
        inspection.seen,
    )
    layer = next((node for node in seen.names if node.op == "RNN"), None)
    shape = arrays_in(batch.inputs)[0].shape
    if not layer or batch.sample_axis or not _sample_axis(replica, seen, shape):
        return None
    read = []

    def visit(node: Node, inputs: list[NDArray], run: Operator) -> list[NDArray]:
        if node is layer:
            read.append(inputs[0].asnumpy())
        return run(inputs)

    replica.run(batch, visit, own_loss)
    if not read or min(read[0].shape[:2]) < 4:
        return None
    in_time, in_batch = order_along(read[0], 0), order_along(read[0], 1)
    if not in_batch > max(limit.CLEAR_ORDER, limit.ORDER_RATIO * in_time):
        return None
    message = (
        f"{seen.names[layer]} takes the data's first axis for time, but only along the second do "
        f"neighbours depend on each other. So it seems to run from sample to sample. {_LAYOUT}"
    )
    return Finding("mixed_samples", WARNING, seen.names[layer], in_batch, message)


def _sample_axis(replica: Replica, seen: Recording, shape: tuple[int, ...]) -> int:
    """Where the graph has the samples, unless it ends with a result for each row of the input."""
    axis = next((seen.axes[n][0] for n in replica.graph.flow if n.name == "<input 0>"), 0)
    ends = (head.shape for head in replica.graph.heads)
    per_row = axis and any(e[0] == shape[0] != shape[1] and e[:2] != shape[:2] for e in ends)
    return 0 if per_row else axis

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
from ...recording.trace import ParamStats
from ...replica import Replica
from ...replica.batch import FIRST_INPUT, Batch
from ...training.optimizer import OptimizerSpec
from ...training.steps import Training
from .. import thresholds as limit
from ..findings import ERROR, WARNING, Finding
from ..inspection import Inspection
from .signal import collapsed, dead_layer, dead_units, vanishing_signal

_SIGNAL_LOST = (dead_units, vanishing_signal, collapsed)
_LAYOUT = "A recurrent layer's default layout is TNC: for (batch, time, features), pass 'NTC'."


def no_gradient(inspection: Inspection) -> Finding | None:
    """Weights that get no gradient, even after a few steps that let zero layers become nonzero."""
    trace = inspection.trace
    if trace.params and not any(param.trainable for param in trace.params):
        message = "No parameter is trainable: all have grad_req='null' or lr_mult=0, or are fixed."
        return Finding("no_gradient", ERROR, trace.layers[0].name, len(trace.params), message)
    if error := inspection.recording.backward_error:
        message = f"The backward pass fails, so nothing can learn: {error}"
        return Finding("no_gradient", ERROR, trace.layers[-1].name, 0, message)
    idle = _weights_without_gradient(inspection)
    if not idle or _is_signal_lost(inspection):  # a lost signal already explains it
        return None
    if inspection.recording.is_differentiable:
        for name in _woken(inspection):
            idle.pop(name, None)
    return _explain_idle(inspection, idle) if idle else None


def _weights_without_gradient(inspection: Inspection) -> dict[str, ParamStats]:
    declared = inspection.replica.declared
    return {
        param.name: param
        for param in inspection.trace.params
        if param.trainable and declared[param.name].role == "weight" and not param.grad_norm
    }


def _is_signal_lost(inspection: Inspection) -> bool:
    findings = (check(inspection) for check in _SIGNAL_LOST)
    return any(finding is not None and finding.severity == ERROR for finding in findings)


def _explain_idle(inspection: Inspection, idle: dict[str, ParamStats]) -> Finding:
    """The finding for weights that never get a gradient, with the likeliest cause."""
    names = inspection.recording.names
    reached = [node for node, name in names.items() if inspection.trace[name].grad_norm]
    cut = _cut_off(inspection, idle, reached)
    if dead := _blocking_rectifier(inspection, cut):
        return dead
    if set(reached).isdisjoint(inspection.replica.graph.heads):
        cause = (
            "None gets to the last layer. Look after it for stop_gradient, a softmax or a norm "
            "over a single value, or a mask or a weight of zero in the loss."
        )
    elif cut:
        cause = (
            "Look after that layer for stop_gradient, detach or asnumpy, or for two zero layers "
            "in a row, of which each waits for the other."
        )
    else:
        cause = "The loss does not depend on it, or it runs under autograd.pause."
    named = idle[cut[-1].weight or ""] if cut else next(iter(idle.values()))
    others = f", and so do {len(idle) - 1} more weights" if len(idle) > 1 else ""
    message = f"{named.path} gets no gradient and will never learn{others}. {cause}"
    severity = ERROR if cut else WARNING
    return Finding("no_gradient", severity, named.layer or named.path, len(idle), message)


def _cut_off(
    inspection: Inspection, idle: dict[str, ParamStats], reached: list[Node]
) -> list[Node]:
    """The layers with `idle` weights that the gradient should get to from the `reached` ones.

    That leaves out a head that the loss ignores, and a backbone under `autograd.pause`, which may
    well be intended.
    """
    before = set(upstream(source for node in reached for source in node.inputs))
    return [
        node
        for node in inspection.replica.graph.flow
        if node.weight in idle and node.recorded and (node in before or not reached)
    ]


def _blocking_rectifier(inspection: Inspection, cut: list[Node]) -> Finding | None:
    """A dead rectifier that explains all the `cut` layers. It may lie off the main path."""
    trace = inspection.trace
    names = inspection.recording.names
    dead = [n for n, name in names.items() if trace[name].is_rectifier and trace[name].dead == 1]
    if cut and {*upstream(dead), *inspection.replica.graph.downstream(dead)}.issuperset(cut):
        return dead_layer(trace[names[dead[0]]])
    return None


def _woken(inspection: Inspection) -> set[str]:
    """Train for a few steps, and return the names of the weights that get a gradient in them."""
    replica = inspection.replica
    loss = inspection.loss if inspection.trace.loss is not None else _projection
    optimizer_spec = OptimizerSpec(replica.model, mx.optimizer.Adam(epsilon=1e-30))
    training = Training(replica, loss, replica.weights, optimizer_spec, limit.WAKING_RATE)
    woken: set[str] = set()
    for step in range(1, limit.MAX_WAKING_STEPS + 1):
        training.step(inspection.batch)
        count = len(woken)
        woken.update(
            name for name, gradient in training.gradients.items() if as_numpy(gradient).any()
        )
        # Zero layers wake up one after the other.
        has_settled = step >= limit.MIN_WAKING_STEPS and len(woken) == count
        if has_settled or woken.issuperset(training.names.values()):
            break
    else:
        woken.update(training.names.values())  # the rest may still follow
    return woken


def _projection(result: Any, *_: Any) -> list[NDArray]:
    """A stand-in for a missing loss, which sends a gradient into every output."""
    return [head * classic(seed) for head, seed in zip(*project(result))]


def fixed_statistics(inspection: Inspection) -> Finding | None:
    """A norm layer that trains on running statistics which are still those of its initializer."""
    for node, name in inspection.recording.names.items():
        if node.kind == "norm" and not node.normalizes and inspection.trace[name].grad_norm != 0:
            weights = inspection.replica.weights
            mean = as_numpy(weights[node.params_at(3)[0].name])
            variance = as_numpy(weights[node.params_at(4)[0].name])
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
    change = _with_one_sample_changed(inspection)
    if not change:
        return None
    changed, count = change
    graph = inspection.replica.graph
    names = inspection.recording.names
    if not _leaks(inspection, changed, count, [*graph.heads, *graph.outputs]):
        return None
    leaks = _leaks(inspection, changed, count, [*names, *graph.outputs])
    node, share = next(iter(leaks.items()))
    name = names.get(node, node.label)
    hint = "Check the axes of the reshapes, softmaxes and sums before it."
    if node.kind == "rnn":
        hint = _LAYOUT
    message = (
        f"Changing one of {count} samples changes {share:.0%} of the output of "
        f"{name}, so samples leak into each other. {hint}"
    )
    return Finding("mixed_samples", WARNING, name, float(share), message)


def _with_one_sample_changed(inspection: Inspection) -> tuple[Batch, int] | None:
    """The batch with its middle sample replaced by a different one, and the number of samples."""
    batch = inspection.batch
    first = arrays_in(batch.inputs)[0]
    axis = _sample_axis(inspection.replica, inspection.recording, first.shape)
    if first.stype != "default":
        return None
    samples = np.moveaxis(first.asnumpy(), axis, 0)
    middle = len(samples) // 2
    other = next((sample for sample in samples if (sample != samples[middle]).any()), None)
    if other is None:
        return None
    samples[middle] = other
    changed = to_mxnet(np.moveaxis(samples, 0, axis), inspection.replica.ctx)
    inputs = map_arrays(lambda array: changed if array is first else array, batch.inputs)
    return replace(batch, inputs=inputs), len(samples)


def _leaks(
    inspection: Inspection, changed: Batch, count: int, nodes: list[Node]
) -> dict[Node, float]:
    """The share of each node's output that `changed` moves, where that exceeds one sample's."""

    def outputs_on(batch: Batch) -> dict[Node, np.ndarray]:
        return outputs_of(inspection.replica, batch, inspection.own_loss, nodes, unmixed=True)

    before = outputs_on(inspection.batch)

    def shares_moved(batch: Batch) -> dict[Node, float]:
        now = outputs_on(batch)
        return {
            node: np.mean(np.abs(now[node] - old) > 1e-6 * np.abs(old).mean())
            for node, old in before.items()
            if node in now and old.size >= count
        }

    leaks = {node: share for node, share in shares_moved(changed).items() if share > 1.01 / count}
    # A model with a state or a randomness of its own differs between any two passes.
    if leaks and any(shares_moved(inspection.batch).values()):
        return {}
    return leaks


def recurs_across_samples(inspection: Inspection) -> Finding | None:
    """A time-major recurrent layer whose data has an order only along its other axis.

    With an output for each position, the shapes fit either layout, and only the data can tell.
    """
    replica = inspection.replica
    batch = inspection.batch
    own_loss = inspection.own_loss
    recording = inspection.recording
    layer = next((node for node in recording.names if node.op == "RNN"), None)
    shape = arrays_in(batch.inputs)[0].shape
    if not layer or batch.sample_axis or not _sample_axis(replica, recording, shape):
        return None
    read = []

    def visit(node: Node, inputs: list[NDArray], run: Operator) -> list[NDArray]:
        if node is layer:
            read.append(inputs[0].asnumpy())
        return run(inputs)

    replica.run(batch, visit, own_loss)
    if not read or min(read[0].shape[:2]) < 4:
        return None
    in_time = order_along(read[0], 0)
    in_batch = order_along(read[0], 1)
    if not in_batch > max(limit.CLEAR_ORDER, limit.ORDER_RATIO * in_time):
        return None
    message = (
        f"{recording.names[layer]} takes the data's first axis for time, but only along the second "
        f"do neighbours depend on each other. So it seems to run from sample to sample. {_LAYOUT}"
    )
    return Finding("mixed_samples", WARNING, recording.names[layer], in_batch, message)


def _sample_axis(replica: Replica, recording: Recording, shape: tuple[int, ...]) -> int:
    """The input's axis of samples. It is 0 if a last layer has one result for each input row."""
    axis = next((recording.axes[n][0] for n in replica.graph.flow if n.name == FIRST_INPUT), 0)
    if not axis:
        return 0
    for head in replica.graph.heads:
        if head.shape[0] == shape[0] != shape[1] and head.shape[:2] != shape[:2]:
            return 0
    return axis

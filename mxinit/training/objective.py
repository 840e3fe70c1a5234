"""The loss of a pass, and its gradients."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..arrays import arrays_in, as_numpy, classic, is_float
from ..errors import MxinitError, cause
from ..graph.graph import Graph
from ..graph.nodes import Node, evaluate
from ..replica.batch import Batch
from ..replica.replica import Replica
from .loss_layers import LossLayer

Loss = Callable[..., Any]
_LINEAR_KINDS = ("add", "multiply", "scale", "identity", "reshape")


@dataclass(frozen=True)
class Objective:
    """The `terms` to descend. A Gluon loop would divide their gradient by `count`."""

    terms: list[NDArray]
    count: int
    #: Returns the mean loss, and the factor from the terms' gradient to that of the mean loss.
    #: It blocks until the terms are computed.
    measure: Callable[[], tuple[float, float]]

    def value(self) -> float:
        """The mean loss."""
        return self.measure()[0]


def has_loss_layers(replica: Replica) -> bool:
    """Whether the model ends in an operator such as SoftmaxOutput, and was given its label."""
    return any(node.kind == "loss" for node in replica.graph.outputs)


def returns_its_loss(graph: Graph) -> bool:
    """Whether the model compares its last layer with an input, and returns the result.

    A custom operator at the end may make a gradient of its own, of which its output says nothing.
    """
    after = graph.downstream(graph.heads)
    first = graph.outputs[0] if graph.outputs else None
    if not first or first not in after or first.op == "Custom":
        return False
    input_count = sum(node.op == "null" for node in graph.flow)
    if input_count < 2:
        return False
    is_rescaled_output = all(node.kind in _LINEAR_KINDS for node in after if node.carries_data)
    return not is_rescaled_output and _reads_raw_data(graph, after)


def _reads_raw_data(graph: Graph, nodes: Iterable[Node]) -> bool:
    """Whether any of `nodes` reads data that has passed no layer, as a label has not."""
    computed = graph.downstream(node for node in graph.flow if node.weight)
    for node in nodes:
        if any(source not in computed and not source.weight for source in node.sources):
            return True
    return False


def objective(replica: Replica, result: Any, batch: Batch, loss: Loss | None) -> Objective:
    """`loss(result, label)`; without a loss, the model's loss layers or else its outputs."""
    if loss is None and has_loss_layers(replica):
        return _own_layers_objective(replica, result, batch)
    output = result
    with replica.recording():
        if loss is None:
            pairs = zip(arrays_in(result), replica.graph.outputs)
            result = [array for array, node in pairs if node.kind != "stop"]
        else:
            result = _call(loss, result, batch.label)
        if isinstance(loss, LossLayer):
            return layers_objective([(loss, result, [batch.label])], batch.size)
        terms = [classic(term) for term in arrays_in(result) if is_float(term)]
        if not terms:
            raise MxinitError("the loss has to be an NDArray of floats")
        size = terms[0].size
        terms = [term if term.size == size else term * (size / term.size) for term in terms]

    def measure() -> tuple[float, float]:
        with _failing_loss(output, batch.label):
            total = float(sum(as_numpy(term).sum(dtype=np.float64) for term in terms))
        return total / size, 1 / size

    return Objective(terms, size, measure)


def _own_layers_objective(replica: Replica, result: Any, batch: Batch) -> Objective:
    """The objective of the loss layers that the model itself ends in."""
    variables = {**replica.weights, **batch.variables}
    layers = []
    for node, output in zip(replica.graph.outputs, arrays_in(result)):
        if node.kind == "loss":
            _, *label_inputs = zip(node.inputs, node.ports)
            labels = evaluate(label_inputs, {}, variables)
            layers.append((LossLayer(node), classic(output), labels))
    return layers_objective(layers, batch.size)


def hybridized(loss: Loss | None) -> Loss | None:
    """A hybridized copy of one of Gluon's own losses. Any other loss is returned as it is."""
    if type(loss).__module__ != mx.gluon.loss.__name__:
        return loss
    twin: Any = copy.copy(loss)
    twin.hybridize(static_alloc=True)

    def call(*args: Any) -> Any:
        try:
            return twin(*args)
        except Exception:  # some of them read shapes, or take no symbols
            twin.hybridize(False)
            return twin(*args)

    return call


def require_objective(replica: Replica, batch: Batch, loss: Loss | None) -> None:
    """Raise if there is nothing to descend, before any initialization is blamed for it."""
    read = [node for node in replica.graph.nodes if node.name in batch.variables]
    if loss is None and batch.label is not None and len(read) < 2:
        raise MxinitError("the model has no loss layer that reads the labels: pass loss=")
    run = replica.run(batch, own_loss=loss is None)
    objective(replica, run.result, run.batch, loss).value()


def _call(loss: Loss, result: Any, label: Any) -> Any:
    if not callable(loss):
        raise MxinitError(f"loss must be a function such as gluon.loss.L2Loss(), not {loss!r}")
    with _failing_loss(result, label):
        return loss(result) if label is None else loss(result, label)


@contextmanager
def _failing_loss(result: Any, label: Any) -> Iterator[None]:
    """Turn an error in the loss into an MxinitError that gives the shapes."""
    try:
        yield
    except (mx.MXNetError, AssertionError, TypeError, ValueError, IndexError) as error:
        output = _shapes(result)
        labelled = "without a label" if label is None else f"with a label of shape {_shapes(label)}"
        message = f"the loss failed on an output of shape {output}, {labelled}: {cause(error)}"
        raise MxinitError(message) from error


def _shapes(arrays: Any) -> str:
    return ", ".join(str(array.shape) for array in arrays_in(arrays))


def layers_objective(layers: list[tuple[LossLayer, Any, list[Any]]], count: int) -> Objective:
    """The objective of loss layers, each with its output and labels. The first sets the scale."""

    def measure() -> tuple[float, float]:
        found = [
            layer.losses(*map(as_numpy, (output, *labels))) for layer, output, labels in layers
        ]
        _, ratio = found[0]
        return sum(total for total, _ in found) / ratio, 1 / ratio

    return Objective([output for _, output, _ in layers], count, measure)


def backward(heads: Sequence[NDArray], seeds: Sequence[NDArray] | None = None) -> bool:
    """Run the backward pass, and say whether any of `heads` was differentiable.

    `autograd.grad` cannot stand in for this: MKLDNN's deconvolution crashes in it.
    """
    pairs = [pair for pair in zip(heads, seeds or [None] * len(heads)) if _is_recorded(pair[0])]
    if pairs:
        mx.autograd.backward([head for head, _ in pairs], [seed for _, seed in pairs])
    return bool(pairs)


def gradient_of(variable: NDArray) -> NDArray | None:
    """The gradient that `variable` has got since the last call, or None if none reached it."""
    if not variable._fresh_grad:
        return None
    variable._fresh_grad = False
    return variable.handle.gradient


def _is_recorded(array: NDArray) -> bool:
    try:
        mx.autograd.get_symbol(array)
    except mx.MXNetError:
        return False
    return True

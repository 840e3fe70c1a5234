"""The loss of a pass, and its gradients."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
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

Loss = Callable[..., Any]


@dataclass(frozen=True)
class Objective:
    """The `terms` to descend. `scale` times the gradient of their sum is that of the mean loss."""

    terms: list[NDArray]
    scale: float
    value: Callable[[], float]  # the mean loss; calling it waits for the engine


def has_loss_layers(replica: Replica) -> bool:
    """Whether the model ends in an operator such as SoftmaxOutput, and was given its label."""
    return any(node.kind == "loss" for node in replica.graph.outputs)


def returns_its_loss(graph: Graph) -> bool:
    """Whether the model compares its last layer with an input, and returns the result."""
    after = graph.downstream(graph.heads)
    made = graph.downstream(node for node in graph.flow if node.weight)
    reads = (s for node in after for s in node.sources if s not in made and not s.weight)
    first = graph.outputs[0] if graph.outputs else None
    if first not in after or len([node for node in graph.flow if node.op == "null"]) < 2:
        return False
    linear = ("add", "multiply", "scale", "identity", "reshape")
    is_rescaled_output = all(node.kind in linear for node in after if node.carries_data)
    return any(reads) and not is_rescaled_output


def objective(replica: Replica, result: Any, batch: Batch, loss: Loss | None) -> Objective:
    """`loss(result, label)`; without a loss, the model's loss layers or else its outputs."""
    if loss is None and has_loss_layers(replica):
        return _of_loss_layers(replica, arrays_in(result), batch)
    output = result
    with replica.recording():
        if loss is None:
            pairs = zip(arrays_in(result), replica.graph.outputs)
            result = [array for array, node in pairs if node.kind != "stop"]
        else:
            result = _call(loss, result, batch.label)
        terms = [classic(term) for term in arrays_in(result) if is_float(term)]
        if not terms:
            raise MxinitError("the loss has to be an NDArray of floats")
        size = terms[0].size
        terms = [term if term.size == size else term * (size / term.size) for term in terms]

    def value() -> float:
        with _failing_loss(output, batch.label):
            return float(sum(as_numpy(term).sum(dtype=np.float64) for term in terms)) / size

    return Objective(terms, 1 / size, value)


def hybridized(loss: Loss | None) -> Loss | None:
    """One of Gluon's own losses as a single graph, where it can be. Any other stays as it is."""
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
    """Raise if there is nothing to descend, before any start is blamed for it."""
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
    try:
        yield
    except (mx.MXNetError, AssertionError, TypeError, ValueError, IndexError) as error:
        output, given = (", ".join(str(x.shape) for x in arrays_in(v)) for v in (result, label))
        labelled = "without a label" if label is None else f"with a label of shape {given}"
        message = f"the loss failed on an output of shape {output}, {labelled}: {cause(error)}"
        raise MxinitError(message) from error


def _of_loss_layers(replica: Replica, outputs: list[NDArray], batch: Batch) -> Objective:
    layers = {n: out for n, out in zip(replica.graph.outputs, outputs) if n.kind == "loss"}

    def value() -> float:
        known, total = {**replica.weights, **batch.variables}, 0.0
        for node, output in layers.items():
            labels = evaluate(list(zip(node.inputs, node.ports))[1:], {}, known)
            values = [as_numpy(array).astype(np.float64) for array in (output, *labels)]
            total += node.number("grad_scale", 1) * float(_layer_loss(node, *values).mean())
        return total

    return Objective(list(map(classic, layers.values())), 1 / batch.size, value)  # as `fit` scales


def _layer_loss(node: Node, output: np.ndarray, label: np.ndarray | None = None) -> np.ndarray:
    """These operators give only the gradient of their loss, and never its value."""
    if label is None:
        return output
    if node.op not in ("SoftmaxOutput", "SVMOutput"):
        label = label.reshape(output.shape)
        if node.op == "LogisticRegressionOutput":
            return -label * _log(output) - (1 - label) * _log(1 - output)
        error = np.abs(output - label)
        return error if node.op == "MAERegressionOutput" else error**2 / 2
    if label.shape == output.shape:
        return -(label * _log(output)).sum(axis=1)
    scores = np.moveaxis(output, 1, -1) if node.flag("multi_output") else output
    scores, classes = scores.reshape(label.size, -1), label.reshape(-1, 1)
    if node.op == "SVMOutput":
        signs = np.where(np.arange(scores.shape[1]) == classes, 1, -1)
        hinge = np.maximum(node.number("margin", 1) - signs * scores, 0)
        return (hinge if node.flag("use_linear") else hinge**2).sum(axis=1)
    if node.flag("use_ignore"):
        used = classes[:, 0] != node.number("ignore_label", -1)
        scores, classes = scores[used], classes[used]
    places = np.minimum(np.maximum(classes[:, 0].astype(int), 0), scores.shape[1] - 1)
    return -_log(scores[np.arange(len(places)), places]) if len(places) else np.zeros(1)


def _log(chances: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(chances, 1e-30))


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

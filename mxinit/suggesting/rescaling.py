"""One pass that rescales weights in call order, each with the ones before it already set."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import Enum

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..arrays import as_numpy, classic, root_mean_square
from ..graph.nodes import Node, Operator, evaluate
from ..replica import Replica
from ..replica.batch import Batch


@dataclass(frozen=True)
class LayerCall:
    """A layer at the first use of its weight, before it is rescaled."""

    node: Node
    inputs: list[NDArray]
    output: np.ndarray
    run: Operator
    size: float  # the RMS of the data that it reads


@dataclass
class Rescaled:
    """What the pass did to one layer."""

    factors: dict[str, float]  # by the name of the parameter
    std_before: float
    std: float
    is_shared: bool = False


class Status(Enum):
    """What `unit_variance` found for a layer. The value is its status in a report."""

    CALIBRATED = "calibrated"
    CALIBRATED_WITH_BIAS = "calibrated, with its bias"
    NOT_FINITE = "not finite"
    NORMALIZED = "normalized: its output ignores the scale of its weight"
    DEAD = "dead: its output ignores its weight or its input"


def rescale(
    replica: Replica,
    batch: Batch,
    decide: Callable[[LayerCall], dict[str, float]],
    own_loss: bool = True,
) -> dict[str, Rescaled]:
    """Multiply the replica's parameters by the factors that `decide` gives for each layer."""
    done: dict[str, Rescaled] = {}

    def visit(node: Node, inputs: list[NDArray], run: Operator) -> list[NDArray]:
        outputs = run(inputs)
        name = node.weight
        if name in done:
            done[name].is_shared = True
        elif name:
            before = as_numpy(outputs[0]).astype(np.float64)
            factors = decide(LayerCall(node, inputs, before, run, _size_read(node, inputs)))
            if name in factors and node.product:
                factors.update(dict.fromkeys(node.product.parts, factors[name]))
            if factors:
                for param, factor in factors.items():
                    with mx.autograd.pause():
                        classic(replica.weights[param]).__imul__(factor)
                outputs = run(_with_present_weights(node, inputs, replica))
            after = as_numpy(outputs[0]).std(dtype=np.float64)
            done[name] = Rescaled(factors, float(before.std()), float(after))
        return outputs

    replica.run(batch, visit, own_loss)
    return done


def input_sizes(replica: Replica, batch: Batch, own_loss: bool) -> dict[Node, float]:
    """The RMS of what each call of a layer reads, under the replica's present weights."""
    sizes = {}

    def measure(node: Node, inputs: list[NDArray], run: Operator) -> list[NDArray]:
        if node.weight:
            sizes[node] = _size_read(node, inputs)
        return run(inputs)

    replica.run(batch, measure, own_loss)
    return sizes


def _with_present_weights(node: Node, inputs: list[NDArray], replica: Replica) -> list[NDArray]:
    """The inputs, with those that come from a weight, say by a cast or a mask, computed anew."""
    return [
        array if source.carries_data else evaluate([(source, port)], {}, replica.weights)[0]
        for array, source, port in zip(inputs, node.inputs, node.ports)
    ]


def _size_read(node: Node, inputs: list[NDArray]) -> float:
    """The RMS of the data among a layer's inputs."""
    return root_mean_square(inputs[node.product.data if node.product else 0])


def scale_of(node: Node) -> str | None:
    """The parameter that a layer's output is proportional to."""
    return node.product.scale if node.product else node.weight


def unit_variance(call: LayerCall, kept: Collection[str]) -> tuple[Status, dict[str, float]]:
    """Find the factor s for which s * product + bias has variance 1.

    Returns the outcome, and the factor for each parameter that is to be scaled. This is LSUV
    (Mishkin and Matas 2016), solved in closed form and not iterated.
    """
    node = call.node
    output = call.output
    weight = scale_of(node)
    if not np.isfinite(output).all():
        return Status.NOT_FINITE, {}
    if not weight:
        return Status.NORMALIZED, {}
    product = output
    if node.bias and as_numpy(call.inputs[-1]).any():
        unbiased = call.run([*call.inputs[:-1], classic(call.inputs[-1]).zeros_like()])
        product = as_numpy(unbiased[0]).astype(np.float64)
    bias = output - product
    if not product.var():
        return Status.DEAD, {}
    if bias.var() >= 0.9:
        scaled = [weight]
        if node.bias and node.bias not in kept:
            scaled.append(node.bias)
        return Status.CALIBRATED_WITH_BIAS, dict.fromkeys(scaled, float(1 / output.std()))
    covariance = np.mean((product - product.mean()) * bias)
    root = math.sqrt(covariance**2 + product.var() * (1 - bias.var()))
    return Status.CALIBRATED, {weight: float((root - covariance) / product.var())}

"""Find the activations of a pass: any elementwise formula of one array that is not linear."""

from __future__ import annotations

from collections import defaultdict
from functools import lru_cache
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..arrays import as_numpy, classic
from .curves import GRID, Curve
from .nodes import Node, evaluate, upstream
from .operators import operator

#: The kinds of node that can be part of a formula.
ARITHMETIC = ("activation", "add", "multiply", "scale", "custom", "other")


def mark_activations(flow: list[Node], outputs: list[Node], weights: dict[str, NDArray]) -> None:
    """Mark the last node of each nonlinear elementwise formula as an activation.

    That node gets the formula's curve and reads straight from the formula's argument. The nodes in
    between become "inner".
    """
    formulas = _Formulas(flow, outputs)
    unmarked = {node: (node.kind, node.activation) for node in formulas.members}
    for node, ((argument, port),) in formulas.arguments.items():
        if formulas.is_last(node):
            _mark(node, argument, port, weights)
    # A step of one formula may be read outside it as well, and then it is not inner.
    for node in reversed(flow):
        if node.kind == "inner":
            continue
        for step in node.sources:
            if step.kind != "inner":
                continue
            step.kind, step.activation = unmarked[step]
            if step.activation:
                ((argument, port),) = formulas.arguments[step]
                _mark(step, argument, port, weights)


class _Formulas:
    """The nodes that are steps of an elementwise formula of one array.

    `arguments` gives that array for each of the `members`, as a node and one of its outputs.
    """

    def __init__(self, flow: list[Node], outputs: list[Node]) -> None:
        self._flow = flow
        self._outputs = outputs
        self._users: dict[Node, list[Node]] = defaultdict(list)
        for node in flow:
            for source in node.sources:
                self._users[source].append(node)
        self.members = {node for node in flow if _is_elementwise(node)}
        self.arguments: dict[Node, set[tuple[Node, int]]] = {}
        # A node that joins two arrays ends the formulas before it, which may make more such nodes.
        count = -1
        while count != len(self.members):
            count = len(self.members)
            self._drop_joins()

    def is_last(self, node: Node) -> bool:
        """Whether `node` is the last step of its formula.

        Two activations in a row count as two, unless they are steps of one formula, as in Mish.
        """
        users = self._users[node]
        if node.activation and all(user.activation and self.is_last(user) for user in users):
            return True
        return node in self._outputs or any(user not in self.members for user in users)

    def _drop_joins(self) -> None:
        """Find the arguments of each member, and drop the members that have more than one."""
        self.arguments = {}
        for node in self._flow:
            if node in self.members:
                self.arguments[node] = self._arguments_of(node)
                if len(self.arguments[node]) > 1:
                    self.members.remove(node)

    def _arguments_of(self, node: Node) -> set[tuple[Node, int]]:
        found = set()
        for source, port in zip(node.inputs, node.ports):
            if source in self.members and not self.is_last(source):
                found |= self.arguments[source]
            elif source.carries_data:
                found.add((source, port))
        return found


def _mark(node: Node, argument: Node, port: int, weights: dict[str, NDArray]) -> None:
    alone = node.inputs == [argument]
    curve = _own_curve(node.op, _key(node)) if alone else _curve(node, argument, port, weights)
    if curve is None or not (curve.is_activation or node.activation):
        return
    for inner in upstream([node], [argument])[:-1]:
        inner.kind = "inner"
        inner.activation = None
    node.activation = node.activation or curve.name or "formula"
    node.kind = "activation"
    node.curve = curve
    node.sources = [argument]


def _is_elementwise(node: Node) -> bool:
    if node.kind not in ARITHMETIC or node.implicit or not node.inputs:
        return False
    if node.activation:
        return True
    fits = (n.shape == node.shape if n.carries_data else np.prod(n.shape) == 1 for n in node.inputs)
    return all(fits) and _treats_each_value_alone(node.op, _key(node), len(node.inputs))


def _key(node: Node) -> tuple[tuple[str, str], ...]:
    return tuple(node.attrs.items())


@lru_cache(1024)
def _treats_each_value_alone(op: str, attrs: Any, count: int) -> bool:
    """Run the operator on a table, and again on part of its values in another order."""
    tables = np.random.RandomState(0).uniform(0.1, 0.9, (count, 4, 6)).astype("float32")
    run = operator(op, dict(attrs), mx.cpu())
    picked = [17, 3, 9, 22, 0, 12]

    def part(table: np.ndarray) -> np.ndarray:
        return table.reshape(-1)[picked].reshape(3, 2)

    try:
        whole = run([mx.nd.array(table) for table in tables])[0].asnumpy()
        some = run([mx.nd.array(part(table)) for table in tables])[0].asnumpy()
    except mx.MXNetError:
        return False
    return whole.shape == (4, 6) and some.shape == (3, 2) and np.allclose(part(whole), some)


@lru_cache(1024)
def _own_curve(op: str, attrs: Any) -> Curve:
    grid = mx.nd.array(GRID[:, None], mx.cpu(), "float32")
    return Curve(operator(op, dict(attrs), mx.cpu())([grid])[0].asnumpy()[:, 0])


def _curve(node: Node, argument: Node, port: int, weights: dict[str, NDArray]) -> Curve | None:
    ctx = next((classic(array).ctx for array in weights.values()), mx.current_context())
    grid = mx.nd.array(GRID.reshape(-1, *[1] * (len(node.shape) - 1)), ctx, "float32")
    given: dict[Node, list[Any]] = {argument: [grid] * (port + 1)}
    try:
        for inner in upstream([node], [argument]):
            if not inner.carries_data:
                continue
            for source, place in zip(inner.inputs, inner.ports):
                if not source.carries_data:  # a number, or PReLU's slopes
                    values = as_numpy(evaluate([(source, place)], {}, weights)[0])
                    mean = np.full((1,) * max(values.ndim, 1), values.mean())
                    given[source] = [mx.nd.array(mean, ctx, "float32")] * (place + 1)
        return Curve(evaluate([(node, 0)], given, weights)[0].asnumpy().reshape(-1))
    except mx.MXNetError:
        return None

"""Which layers share their units, and which parameters end a residual branch."""

from __future__ import annotations

from ..param import Wiring
from .graph import Graph
from .nodes import WEIGHTED, Node

_PASSES_ZERO = ("identity", "scale", "reshape", "pool", "activation")


def wiring_of(graph: Graph) -> dict[str, Wiring]:
    """The wiring of each parameter that a layer reads. A shared one belongs to its first user."""
    spaces = _spaces(graph)
    ends = _branch_ends(graph)
    found: dict[str, Wiring] = {}
    for node in graph.flow:
        for position in range(1, len(node.inputs)):
            for param in node.params_at(position):
                wiring = Wiring(
                    reads=spaces[node.sources[0]],
                    writes=spaces[node],
                    directions=2 if node.flag("bidirectional") else 1,
                    ends_a_branch=node in ends,
                    feeds_an_activation=ends.get(node, False),
                )
                found.setdefault(param.name, wiring)
    return found


def _spaces(graph: Graph) -> dict[Node, int]:
    """A number for each node, which is the same where the outputs are the same units.

    A weighted layer or a concatenation makes new units. Any other operator passes them on.
    """
    numbers = {node: number for number, node in enumerate(graph.flow)}
    parents = list(numbers.values())

    def root(number: int) -> int:
        while parents[number] != number:
            parents[number] = parents[parents[number]]
            number = parents[number]
        return number

    for node in graph.flow:
        if node.kind not in WEIGHTED and "concat" not in node.op.lower():
            for source in node.sources:
                if source in numbers:
                    parents[root(numbers[node])] = root(numbers[source])
    spaces = {node: root(number) for node, number in numbers.items()}
    return {**{source: -1 for node in graph.flow for source in node.sources}, **spaces}


def _branch_ends(graph: Graph) -> dict[Node, bool]:
    """The last layer of each residual branch, and whether an activation comes after it."""
    ends = {}
    for end in graph.branches.values():
        has_activation = False
        while len(end.sources) == 1 and (end.kind in _PASSES_ZERO or _has_fixed_gamma(end)):
            has_activation |= end.kind == "activation"
            end = end.sources[0]
        ends[end] = has_activation
    return ends


def _has_fixed_gamma(node: Node) -> bool:
    return "BatchNorm" in node.op and node.flag("fix_gamma", True)

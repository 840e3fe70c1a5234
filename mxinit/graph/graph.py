"""The graph of a model: its layers, its residual branches, and the main path of the signal."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

from ..param import on_side, side_of
from .nodes import WEIGHTED, Node, upstream


class Graph:
    """`nodes` is all that `outputs` need, inputs first; `flow` is the part that carries data."""

    def __init__(self, outputs: list[Node], ports: Sequence[int] = ()) -> None:
        self.outputs, self.ports = outputs, ports
        self.nodes = upstream(outputs)
        self.flow = [node for node in self.nodes if node.carries_data and node.kind != "inner"]
        self.users: dict[Node, list[Node]] = defaultdict(list)
        params = {node.name for node in self.nodes if node.is_param}
        for node in self.flow:
            for source in node.sources:
                self.users[source].append(node)
            weight = node.weight if node.kind != "rnn" else None
            if weight and side_of(weight):
                sides = on_side(weight, "input"), on_side(weight, "state")
                if params.issuperset(sides):
                    node.cell, node.reads_state = sides[1], weight == sides[1]

    @cached_property
    def branches(self) -> dict[Node, Node]:
        """For each residual addition, the input that is its branch."""
        # As bit sets over `flow`: the layers, and the model's inputs, that a node depends on.
        layers: dict[Node, int] = {}
        origins: dict[Node, int] = {}
        found, late = {}, self.downstream(self.heads)
        for position, node in enumerate(self.flow):
            layers[node] = (
                node.kind in WEIGHTED and not node.cell and node.kind != "embedding"
            ) << position
            origins[node] = (node.op == "null") << position
            for source in node.sources:
                layers[node] |= layers[source]
                origins[node] |= origins[source]
            if node.kind != "add" or len(node.sources) != 2:
                continue
            for branch, shortcut in (node.sources, node.sources[::-1]):
                on_branch = bin(layers[branch] & ~layers[shortcut]).count("1")
                on_shortcut = bin(layers[shortcut] & ~layers[branch]).count("1")
                is_fork = origins[branch] & origins[shortcut] and on_shortcut < min(2, on_branch)
                # A loss may add a term of the targets alone, which is no shortcut.
                if is_fork and (node not in late or _ends_in_a_layer(branch)):
                    found[node] = branch
        return found

    def downstream(self, starts: Iterable[Node]) -> set[Node]:
        """The nodes that depend on one of `starts`."""
        starts, found = set(starts), set()
        for node in self.nodes:
            if any(source in found or source in starts for source in node.inputs):
                found.add(node)
        return found

    @cached_property
    def behind_a_layer(self) -> set[Node]:
        """The nodes that no longer see the scale of the data itself."""
        return self.downstream(node for node in self.flow if node.weight or node.normalizes)

    def only_user(self, node: Node) -> Node | None:
        """The one node that reads `node`."""
        users = self.users[node]
        return users[0] if len(users) == 1 and node not in self.outputs else None

    def after(self, node: Node, *skipped: str) -> Node | None:
        """The only user of `node` that is not of a `skipped` kind, looking through those."""
        user = self.only_user(node)
        while user and user.kind in skipped:
            user = self.only_user(user)
        return user

    def feeds_norm(self, node: Node) -> bool:
        """Whether `node` goes straight into a norm layer, which makes its scale irrelevant."""
        user = self.after(node, "identity")
        return user is not None and user.normalizes

    @cached_property
    def heads(self) -> list[Node]:
        """The last weighted layers. A detector has several, at different depths."""
        inner: set[Node] = set()
        for node in reversed(self.flow):
            if node in inner or node.kind in WEIGHTED:
                inner.update(node.sources)
        return [node for node in self.flow if node.kind in WEIGHTED and node not in inner]

    @cached_property
    def exits(self) -> list[Node]:
        """The heads, and the earlier layers that reach an output around them."""
        weighted = [node for node in self.flow if node.kind in WEIGHTED]
        read = {source for node in upstream(self.outputs, weighted) for source in node.sources}
        return [node for node in weighted if node in read or node in self.heads]

    @cached_property
    def main_paths(self) -> list[list[Node]]:
        """For each output, the main way to it."""
        return [self._way_to(output) for output in dict.fromkeys(self.outputs)]

    @cached_property
    def side_path(self) -> list[Node]:
        """The longest main way that shares no layer with `main_paths`, such as an encoder's."""
        on_main = (node for path in self.main_paths for node in path if node.weight)
        behind = self.downstream(on_main).union(*self.main_paths)
        ends = (n for n in self.flow if n not in behind and not behind.isdisjoint(self.users[n]))
        end = min(ends, key=lambda node: self._ways[node][0][1], default=None)
        return self._way_to(end) if end and self._ways[end][0][0] > 1 else []

    def _way_to(self, end: Node) -> list[Node]:
        path, step = [], end if end.carries_data else None
        while step:
            path.append(step)
            step = self._ways[step][1]
        return path[::-1]

    @cached_property
    def _ways(self) -> dict[Node, tuple[tuple[int, int], Node | None]]:
        """For each node, the rank and the last step of the way to it through the most layers.

        It takes the shortcut around a residual branch, and never leads through a gate or back in
        time, because a healthy net may carry little signal or gradient in those places.
        """
        # The layers on the way, and minus its length: a way through earlier time steps is longer.
        rank: dict[Node, tuple[int, int]] = {}
        previous: dict[Node, Node | None] = {}
        for node in self.flow:
            best = previous[node] = max(self._ways_into(node), key=rank.__getitem__, default=None)
            layers, shortness = rank[best] if best else (0, 0)
            rank[node] = -1 if node.reads_state else layers + (node.kind in WEIGHTED), shortness - 1
        return {node: (rank[node], previous[node]) for node in self.flow}

    def _ways_into(self, node: Node) -> list[Node]:
        if node.kind == "stop":
            return []
        if node.kind in WEIGHTED:
            return node.sources[:1]
        ways = [source for source in node.sources if source is not self.branches.get(node)]
        if node.kind == "multiply":
            return [way for way in ways if not _is_gate(way)] or ways
        return ways


def _ends_in_a_layer(node: Node) -> bool:
    while len(node.sources) == 1 and not node.weight:
        node = node.sources[0]
    return bool(node.weight)


def _is_gate(node: Node) -> bool:
    while node.kind in ("other", "reshape", "scale") and len(node.sources) == 1:  # as in 1 - z
        node = node.sources[0]
    return node.curve is not None and node.curve.is_gate

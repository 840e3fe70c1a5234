"""The graph of a model: its layers, its residual branches, and the main path of the signal."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from ..param import on_side, side_of
from .nodes import WEIGHTED, Node, upstream


class _Path(NamedTuple):
    """The best path from an input to some node. Of two, the greater `rank` is the better."""

    layers: int  # how many weighted layers are on it
    shortness: int  # minus its length: a path through earlier time steps is longer
    previous: Node | None  # the node before the last

    @property
    def rank(self) -> tuple[int, int]:
        return self.layers, self.shortness


class Graph:
    """`nodes` is all that `outputs` need, inputs first; `flow` is the part that carries data."""

    def __init__(self, outputs: list[Node], ports: Sequence[int] = ()) -> None:
        self.outputs = outputs
        self.ports = ports
        self.nodes = upstream(outputs)
        self.flow = [node for node in self.nodes if node.carries_data and node.kind != "inner"]
        self.users: dict[Node, list[Node]] = defaultdict(list)
        params = {node.name for node in self.nodes if node.is_param}
        for node in self.flow:
            for source in node.sources:
                self.users[source].append(node)
            weight = node.weight if node.kind != "rnn" else None
            if weight and side_of(weight):
                state_weight = on_side(weight, "state")
                if on_side(weight, "input") in params and state_weight in params:
                    node.cell = state_weight
                    node.reads_state = weight == state_weight

    @cached_property
    def branches(self) -> dict[Node, Node]:
        """For each residual addition, the input that is its branch."""
        # As bit sets over `flow`: the layers, and the model's inputs, that a node depends on.
        layers: dict[Node, int] = {}
        origins: dict[Node, int] = {}
        found = {}
        after_heads = self.downstream(self.heads)
        for position, node in enumerate(self.flow):
            bit = 1 << position
            layers[node] = bit if _is_feedforward_layer(node) else 0
            origins[node] = bit if node.op == "null" else 0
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
                if is_fork and (node not in after_heads or _ends_in_a_layer(branch)):
                    found[node] = branch
        return found

    def downstream(self, sources: Iterable[Node]) -> set[Node]:
        """The nodes that depend on one of `sources`."""
        sources = set(sources)
        found: set[Node] = set()
        for node in self.nodes:
            if any(source in found or source in sources for source in node.inputs):
                found.add(node)
        return found

    @cached_property
    def behind_a_layer(self) -> set[Node]:
        """The nodes downstream of a weighted layer or a norm layer."""
        return self.downstream(node for node in self.flow if node.weight or node.normalizes)

    def only_user(self, node: Node) -> Node | None:
        """The node that reads `node`, or None if there are several or `node` is an output."""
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
    def output_layers(self) -> list[Node]:
        """The heads, and the earlier layers that reach an output around them."""
        weighted = [node for node in self.flow if node.kind in WEIGHTED]
        read = {source for node in upstream(self.outputs, weighted) for source in node.sources}
        return [node for node in weighted if node in read or node in self.heads]

    @cached_property
    def main_paths(self) -> list[list[Node]]:
        """For each output, the path to it through the most layers."""
        return [self._path_to(output) for output in dict.fromkeys(self.outputs)]

    @cached_property
    def side_path(self) -> list[Node]:
        """The longest path that joins `main_paths` but shares no layer, such as an encoder's."""
        on_main = (node for path in self.main_paths for node in path if node.weight)
        behind = self.downstream(on_main).union(*self.main_paths)
        joining = (n for n in self.flow if n not in behind and not behind.isdisjoint(self.users[n]))
        last = min(joining, key=lambda node: self._best_paths[node].shortness, default=None)
        if last is None or self._best_paths[last].layers <= 1:
            return []
        return self._path_to(last)

    def _path_to(self, last: Node) -> list[Node]:
        path = []
        step = last if last.carries_data else None
        while step:
            path.append(step)
            step = self._best_paths[step].previous
        return path[::-1]

    @cached_property
    def _best_paths(self) -> dict[Node, _Path]:
        """For each node, the path to it through the most layers.

        It takes the shortcut around a residual branch, and never leads through a gate or back in
        time, because a healthy net may carry little signal or gradient in those places.
        """
        paths: dict[Node, _Path] = {}
        for node in self.flow:
            previous = max(self._path_sources(node), key=lambda n: paths[n].rank, default=None)
            layers, shortness, _ = paths[previous] if previous else _Path(0, 0, None)
            if node.reads_state:
                layers = -1
            elif node.kind in WEIGHTED:
                layers += 1
            paths[node] = _Path(layers, shortness - 1, previous)
        return paths

    def _path_sources(self, node: Node) -> list[Node]:
        """The sources through which a main path may reach `node`."""
        if node.kind == "stop":
            return []
        if node.kind in WEIGHTED:
            return node.sources[:1]
        sources = [source for source in node.sources if source is not self.branches.get(node)]
        if node.kind == "multiply":
            return [source for source in sources if not _is_gate(source)] or sources
        return sources


def _is_feedforward_layer(node: Node) -> bool:
    """Whether `node` is a weighted layer, other than an embedding or a part of a recurrent cell."""
    return node.kind in WEIGHTED and not node.cell and node.kind != "embedding"


def _ends_in_a_layer(node: Node) -> bool:
    while len(node.sources) == 1 and not node.weight:
        node = node.sources[0]
    return bool(node.weight)


def _is_gate(node: Node) -> bool:
    while node.kind in ("other", "reshape", "scale") and len(node.sources) == 1:  # as in 1 - z
        node = node.sources[0]
    return node.curve is not None and node.curve.is_gate

"""The shape of a graph: its residual branches, and the main path of the signal."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property

from ..model.graph import WEIGHTED, Node, upstream


def weight_of(node: Node) -> str | None:
    """The name of the weight of a weighted layer; for a fused RNN, of its first one."""
    weights = node.params_at(1) if node.kind in WEIGHTED else []
    return weights[0].name if weights else None


def is_recurrent(node: Node) -> bool:
    """Whether `node` is a fused RNN, or one of the products inside a cell."""
    in_cell = (weight_of(node) or "").endswith(("i2h_weight", "h2h_weight", "h2r_weight"))
    return node.kind == "rnn" or in_cell


class Structure:
    """The part of a graph that the data flows through."""

    def __init__(self, outputs: list[Node]) -> None:
        self.outputs = outputs
        self.nodes = [node for node in upstream(outputs) if node.carries_data]
        self.users: dict[Node, list[Node]] = defaultdict(list)
        #: For each residual addition, the input that is its branch.
        self.branches: dict[Node, Node] = {}
        # As bit sets over `nodes`: the layers, and the model's inputs, that a node depends on.
        self._layers: dict[Node, int] = {}
        self._origins: dict[Node, int] = {}
        for position, node in enumerate(self.nodes):
            is_layer = node.kind in WEIGHTED and not (is_recurrent(node) and node.kind != "rnn")
            self._layers[node] = is_layer << position
            self._origins[node] = (node.op == "null") << position
            for source in node.sources:
                self.users[source].append(node)
                self._layers[node] |= self._layers[source]
                self._origins[node] |= self._origins[source]
            if node.kind == "add" and len(node.sources) == 2:
                self._find_branch(node)

    def _find_branch(self, add: Node) -> None:
        for branch, shortcut in (add.sources, add.sources[::-1]):
            on_branch = bin(self._layers[branch] & ~self._layers[shortcut]).count("1")
            on_shortcut = bin(self._layers[shortcut] & ~self._layers[branch]).count("1")
            related = self._origins[branch] & self._origins[shortcut]
            if related and on_shortcut <= 1 and on_branch > on_shortcut:
                self.branches[add] = branch

    def only_user(self, node: Node) -> Node | None:
        """The one node that reads `node`. The gate inside a SiLU does not count."""
        users = self.users[node]
        silu = [user for user in users if user.activation == "silu"]
        if len(users) == 2 and silu and node.activation != "sigmoid":
            return silu[0]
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
        return user is not None and user.kind == "norm"

    @cached_property
    def head_inputs(self) -> set[Node]:
        """What the last weighted layers read. A detector has several, at different depths."""
        inner: set[Node] = set()
        for node in reversed(self.nodes):
            if node in inner or node.kind in WEIGHTED:
                inner.update(node.sources)
        heads = (node for node in self.nodes if node.kind in WEIGHTED and node not in inner)
        return {head.inputs[0].behind("identity", "reshape") for head in heads}

    def main_paths(self) -> list[list[Node]]:
        """For each output, the way to it through the most layers, from the input on.

        It takes the shortcut around a residual branch, and never leads through a gate or back in
        time, because a healthy net may carry little signal or gradient in those places.
        """
        rank: dict[Node, tuple[int, int]] = {}  # the layers on the way, and the latest of them
        previous: dict[Node, Node | None] = {}
        for position, node in enumerate(self.nodes):
            best = max(self._ways_into(node), key=rank.__getitem__, default=None)
            previous[node], rank[node] = best, rank[best] if best else (0, 0)
            if (weight_of(node) or "").endswith("h2h_weight") and node.kind != "rnn":
                rank[node] = (-1, 0)
            elif node.kind in WEIGHTED:
                rank[node] = (rank[node][0] + 1, position)
        paths = []
        for output in dict.fromkeys(self.outputs):
            path, step = [], output if output.carries_data else None
            while step:
                path.append(step)
                step = previous[step]
            paths.append(path[::-1])
        return paths

    def _ways_into(self, node: Node) -> list[Node]:
        if node.kind == "stop":
            return []
        if node.kind in WEIGHTED:
            return node.sources[:1]
        ways = [source for source in node.sources if source is not self.branches.get(node)]
        if node.kind == "multiply" or node.activation == "silu":
            return [way for way in ways if not _is_gate(way)] or ways
        return ways


def _is_gate(node: Node) -> bool:
    while node.kind in ("other", "reshape", "scale") and len(node.sources) == 1:  # as in 1 - z
        node = node.sources[0]
    return node.activation in ("sigmoid", "hard_sigmoid")

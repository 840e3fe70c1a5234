"""Which initializer suits each layer, from the graph around it."""

from __future__ import annotations

import math
from collections import defaultdict

from ..initializers.base import Initializer, arguments_of
from ..initializers.constant import Constant
from ..initializers.distributions import Normal
from ..initializers.gains import gain, gain_value
from ..initializers.orthogonal import DeltaOrthogonal, Mirrored, Orthogonal
from ..initializers.variance import Kaiming
from ..model.description import Param
from ..model.graph import Graph
from ..model.nodes import Node

#: From this many activations in a row, a chain is deep enough to need more than the right gain.
DEEP = 6
SEEING_DEPTH, MANY_NORMALIZED_BRANCHES = 4, 17
# Activations with f(h) - f(-h) = h / gain, exactly or near 0, so that mirrored pairs are linear.
_MIRROR_GAINS = {"relu": 1, "relu6": 1, "gelu": 1, "silu": 1, "softplus": 1, "sigmoid": 2}
_MIRROR_GAINS |= {"leaky_relu": 1, "prelu": 1}
# Activations that are close to the identity near 0, where orthogonal layers keep the signal.
_NEAR_IDENTITY = ("tanh", "softsign", "elu", "selu")
_SEE_THROUGH = ("identity", "norm", "pool", "reshape")


class Chooser:
    """`weights` and `gammas` map a parameter's name to its initializer."""

    def __init__(self, structure: Graph, params: dict[str, Param]) -> None:
        self._structure, self._params = structure, params
        self._calls: dict[str, list[Node]] = defaultdict(list)
        for node in structure.flow:
            name = node.weight
            layer = params[name].layer if name else None
            if name and layer and layer.kind != "rnn":
                self._calls[name].append(node)
        self._links = self._find_links()
        self._feeder = {after: layer for layer, (_, after) in self._links.items()}
        self._depths = self._chain_depths()
        self._mirrored = self._mirrored_links()
        self._resting = self._branches_may_rest()
        self.weights = {name: self._for_layer(name) for name in self._calls}
        self.silenced: set[str] = set()  # the weights that are small on purpose
        self.gammas: dict[str, Initializer] = {}
        for branch in structure.branches.values() if self._resting else ():
            self._silence(branch)

    def _find_links(self) -> dict[Node, tuple[Node | None, Node]]:
        """For each layer that feeds just one other: the activation between them, and that one."""
        links = {}
        for layer in (node for calls in self._calls.values() for node in calls):
            activation, after = None, self._structure.after(layer, *_SEE_THROUGH)
            if after and after.kind == "activation":
                activation, after = after, self._structure.after(after, *_SEE_THROUGH)
            if after and after.weight in self._calls and layer.kind != "embedding":
                links[layer] = (activation, after)
        return links

    def _chain_depths(self) -> dict[Node, int]:
        """For each layer, the number of links in its chain."""
        depths = {}
        for first in (node for node in self._links if node not in self._feeder):
            chain = [first]
            while chain[-1] in self._links:
                chain.append(self._links[chain[-1]][1])
            depths.update(dict.fromkeys(chain, len(chain) - 1))
        return depths

    def _mirrored_links(self) -> set[Node]:
        """The layers whose outputs are mirrored. All uses of a shared weight have to agree."""
        chosen = {
            layer
            for layer, (activation, after) in self._links.items()
            if self._depths[layer] >= DEEP
            # Centre taps carry only as many features as the image has channels. Normalizing
            # the many channels made from those few blows the gradient up.
            and (layer.kind == "dense" or not self._structure.feeds_norm(layer))
            and activation
            and activation.activation in _MIRROR_GAINS
            and self._halves_line_up(layer, after)
            and not (_resamples(layer) or _resamples(after))
        }
        while True:
            kept = {
                layer
                for layer in chosen
                if all(call in chosen for call in self._twins(layer))
                and all(self._feeder.get(c) in chosen for c in self._twins(self._links[layer][1]))
            }
            if kept == chosen:
                return kept
            chosen = kept

    def _twins(self, layer: Node) -> list[Node]:
        return self._calls[layer.weight or ""]

    def _param(self, layer: Node) -> Param:
        return self._params[layer.weight or ""]

    def _halves_line_up(self, layer: Node, after: Node) -> bool:
        (groups, units, *_), (next_groups, _, inputs, *_) = (
            self._param(node).block_shape() for node in (layer, after)
        )
        if groups > 1 or next_groups > 1 or units < 2:
            return False
        channels_first = layer.kind != "dense" and not layer.attrs.get("layout", "").endswith("C")
        flattened = channels_first and after.kind == "dense" and after.flag("flatten", True)
        same_axis = (layer.kind == "dense") == (after.kind == "dense")
        return (flattened and units % 2 == 0) or (units == inputs and (same_axis or flattened))

    def _for_layer(self, name: str) -> Initializer:
        layer, param = self._calls[name][0], self._params[name]
        if layer.kind == "embedding":
            tied = any(call.kind == "dense" for call in self._calls[name])
            return Normal(rounded(param.sizes[1] ** -0.5) if tied else 1)
        _, rows, columns, *kernel = param.block_shape()
        before = layer.inputs[0].behind(*_SEE_THROUGH)
        if before.kind != "activation":  # a first layer goes by the activation after it
            before = self._structure.after(layer, *_SEE_THROUGH) or layer
            normalized = layer.inputs[0].behind("identity", "pool", "reshape").kind == "norm"
            before = layer if self._feeder.get(layer) and not normalized else before
        activation, depth = before.activation, self._depths.get(layer, 0)

        inputs, outputs = self._feeder.get(layer) in self._mirrored, layer in self._mirrored
        if inputs or outputs:
            half = Mirrored(inputs, outputs).halves(rows, columns)
            undo = _MIRROR_GAINS[activation or ""] / (1 + _slope(before)) if inputs else 1
            return Mirrored(inputs, outputs, rounded(undo * _widening(*half)))
        if activation == "tanh" or (depth >= DEEP and activation in (*_NEAR_IDENTITY, None)):
            lift = {"tanh": 1 + max(depth, 3) ** -0.5, "softsign": 1 + 2 * max(depth, 3) ** -0.5}
            factor = lift.get(activation or "", 1)
            if kernel and depth >= DEEP and layer in self._feeder and not _resamples(layer):
                return DeltaOrthogonal(rounded(factor * _widening(rows, columns)))
            return Orthogonal(rounded(factor * _widening(rows, columns * math.prod(kernel))))
        if activation is None and self._structure.branches and not self._resting:
            return Kaiming()  # after a sum of branches; a gain of 1 learns more slowly
        return Kaiming(gain=_fitting_gain(before))

    def _branches_may_rest(self) -> bool:
        """Whether residual branches should start at zero.

        That leaves only the main path. If it is a few convolutions and a global pooling, it sees
        too little and learning starts slowly, which only a net with many branches gains by.
        """
        path = max(self._structure.main_paths, key=len, default=[])
        pooled = any(node.kind == "pool" and math.prod(node.shape[2:]) == 1 for node in path)
        if not pooled or sum(node.kind == "conv" for node in path) >= SEEING_DEPTH:
            return True
        normalized = any(node.kind == "norm" for node in self._structure.flow)
        return len(self._structure.branches) >= (MANY_NORMALIZED_BRANCHES if normalized else DEEP)

    def _has_index(self, gamma: str) -> bool:
        """Whether an index rule can select this gamma, and no other."""
        layer = self._params[gamma].layer
        alike = [p for p in self._params.values() if p.role == "gamma" and p.layer == layer]
        return bool(layer and layer.index is not None and len(alike) == 1)

    def _silence(self, branch: Node) -> None:
        """Make a residual branch start at zero, so that its block starts as the identity."""
        node, activated = branch, False
        while (
            node.kind in ("identity", "scale", "reshape", "activation") and len(node.sources) == 1
        ):
            activated |= node.kind == "activation"
            node = node.sources[0]
        if self._structure.only_user(node) is None:
            return
        # A ReLU passes no gradient at exactly zero, so before an activation, be small instead.
        count = len(self._structure.branches)
        small = rounded(0.5 / count)
        names = [param.name for param in node.params_at(1) if self._params[param.name].trainable]
        if names and node.kind == "norm" and _scales_its_output(node) and self._has_index(names[0]):
            self.gammas[names[0]] = Constant(small if activated else 0)
        elif names and names[0] in self.weights and node.kind != "embedding":
            self.weights[names[0]] = Kaiming(gain=small) if activated else Constant(0)
            self.silenced.add(names[0])
            # The steps of all branches add up, so the more there are, the less each may learn
            # at first (Zhang et al. 2019). That is set by the layer before the last.
            inner, damping = self._feeder.get(node, node).weight, 2.5 / count**0.5
            if inner and inner not in self.silenced and damping < 1:
                self.weights[inner] = scaled(self.weights[inner], damping)
                self.silenced.add(inner)


def rounded(value: float) -> float:
    """`value` to three digits, for people to read."""
    return float(f"{value:.3g}")


def scaled(init: Initializer, factor: float) -> Initializer:
    """`init` with `factor` times its gain."""
    arguments = arguments_of(init)
    return type(init)(**{**arguments, "gain": rounded(gain_value(arguments["gain"]) * factor)})


def _widening(rows: int, columns: int) -> float:
    """An orthogonal matrix keeps the total length, so more outputs would each get less."""
    return math.sqrt(max(rows / columns, 1))


def _resamples(layer: Node) -> bool:
    """Whether a centre tap alone would skip input pixels, or leave output pixels empty."""
    return layer.kind == "deconv" or math.prod(layer.sizes("stride")) > 1


def _slope(node: Node) -> float:
    return node.number("slope", 0.25) if node.activation in ("leaky_relu", "prelu") else 0


def _fitting_gain(node: Node) -> float | str:
    if node.activation == "leaky_relu":
        return rounded(gain("leaky_relu", _slope(node)))
    # PyTorch's 1 for sigmoid lets the signal shrink fourfold a layer, and its 3/4 for SELU
    # gives up self-normalization.
    special = {"sigmoid": 4, "hard_sigmoid": 4, "selu": 1, None: 1}
    return special.get(node.activation, node.activation or 1)


def _scales_its_output(norm: Node) -> bool:
    if "BatchNorm" in norm.op:
        return not norm.flag("fix_gamma", True)
    return norm.op != "InstanceNorm"  # Gluon freezes its gamma, and an export does not say so

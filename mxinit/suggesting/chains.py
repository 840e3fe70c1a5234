"""The recipe for long chains of layers, in which the right gain is no longer enough.

Each activation distorts the signal a little, and over many layers that makes all inputs look alike
or makes the gradient erratic. So a long chain is initialized close to linear. Mirrored pairs of
units cancel the even part of the activation (Balduzzi et al. 2017), and a smaller signal is
distorted less.
"""

from __future__ import annotations

import math

from ..graph.curves import GRID, Curve
from ..graph.nodes import Node
from ..initializers.orthogonal import DeltaOrthogonal, Mirrored, Orthogonal
from .builder import SEE_THROUGH, SchemeBuilder
from .choices import rounded

#: The distortions of a chain's activations may add up to this. Five ReLUs reach it.
MAX_DISTORTION = 2.55
#: The total distortion that remains in a chain, if it has to be made more linear.
DISTORTION_LEFT = 0.25
_LINEAR = Curve(GRID)


def long_chains(builder: SchemeBuilder) -> None:
    """Give each chain orthogonal weights, mirrored and scaled as its activations require."""
    chains = _Chains(builder)
    for name, (layer, *_) in builder.calls.items():
        if chains.can_linearize(layer):
            _linearize(builder, chains, name, layer)
            builder.sizes[name] = chains.output_size(layer)


class _Chains:
    """The runs of layers in which each feeds only the next, perhaps through an activation."""

    def __init__(self, builder: SchemeBuilder) -> None:
        self._builder = builder
        self.following = _links(builder)
        self.previous = {after: layer for layer, after in self.following.items()}
        #: For each layer in a chain, the number of links in that chain.
        self.lengths: dict[Node, int] = {}
        for first in self.following:
            if first not in self.previous:
                chain = _chain(first, self.following)
                self.lengths.update(dict.fromkeys(chain, len(chain) - 1))
        candidates = {layer for layer in self.following if self._should_mirror(layer)}
        #: The layers whose outputs are mirrored.
        self.mirrored = self._consistent(candidates)

    def can_linearize(self, layer: Node) -> bool:
        """Whether the layer is in a chain that mirroring or a small signal makes nearly linear."""
        if layer not in self.lengths:
            return False
        before = self.previous.get(layer)
        is_mirrored = before in self.mirrored or layer in self.mirrored
        if not is_mirrored and not _is_nearly_odd(_curve(self._builder, before or layer)):
            return False
        return _is_matrix(self._builder, layer) and self.lengths[layer] >= 2

    def output_size(self, layer: Node) -> float:
        """The RMS that the layer's output is meant to have."""
        if layer not in self.following:
            return 1
        return _size(self._effective_curve(layer), self.lengths[layer])

    def gain(self, layer: Node) -> float:
        """The gain that takes the signal from the previous layer's RMS to that of this one."""
        size = self.output_size(layer)
        before = self.previous.get(layer)
        if not before:
            return size
        curve = self._effective_curve(before)
        is_normalized = self._builder.graph.feeds_norm(before)
        input_size = 1 if is_normalized else _size(curve, self.lengths[layer])
        return curve.gain(input_size) * size / input_size

    def _effective_curve(self, layer: Node) -> Curve:
        """The function between `layer` and the next, as the next one sees it."""
        curve = _curve(self._builder, layer)
        return curve.mirrored if layer in self.mirrored else curve

    def _should_mirror(self, layer: Node) -> bool:
        builder = self._builder
        curve = _curve(builder, layer)
        if _is_nearly_odd(curve) or not curve.mirrored.distortion() < 0.15 or not curve.slope:
            return False
        # Centre taps carry only as many features as the image has channels. Normalizing the many
        # channels made from those few blows the gradient up.
        if not _is_dense(layer) and builder.graph.feeds_norm(layer):
            return False
        is_long = self.lengths[layer] * curve.distortion() > MAX_DISTORTION
        return is_long and _halves_line_up(builder, layer, self.following[layer])

    def _consistent(self, layers: set[Node]) -> set[Node]:
        """The largest subset of `layers` in which all uses of a shared weight are mirrored."""
        while True:
            agreed = {layer for layer in layers if self._all_uses_agree(layer, layers)}
            if agreed == layers:
                return agreed
            layers = agreed

    def _all_uses_agree(self, layer: Node, mirrored: set[Node]) -> bool:
        writers = self._builder.calls[layer.weight or ""]
        if not mirrored.issuperset(writers):
            return False
        readers = self._builder.calls[self.following[layer].weight or ""]
        return all(self.previous.get(reader) in mirrored for reader in readers)


def _linearize(builder: SchemeBuilder, chains: _Chains, name: str, layer: Node) -> None:
    """Choose a mirrored or an orthogonal initializer for the weight `name` of a layer."""
    before = chains.previous.get(layer)
    mirrors_inputs = before in chains.mirrored
    mirrors_outputs = layer in chains.mirrored
    gain = chains.gain(layer)
    _, rows, columns, *kernel = builder.params[name].block_shape()
    if mirrors_inputs or mirrors_outputs:
        gain *= _widening(*Mirrored(mirrors_inputs, mirrors_outputs).halves(rows, columns))
        why = "mirrored pairs of units make this long chain start out linear"
        builder.choose(name, Mirrored(mirrors_inputs, mirrors_outputs, rounded(gain, 4)), why)
        return
    why = "orthogonal weights keep the signal on the straight part of the activation"
    if kernel and before and not _resamples(layer) and chains.lengths[layer] > 5:
        gain *= _widening(rows, columns)
        builder.choose(name, DeltaOrthogonal(rounded(gain, 4)), why)
    else:
        gain *= _widening(rows, columns * math.prod(kernel))
        builder.choose(name, Orthogonal(rounded(gain, 4)), why)


def _links(builder: SchemeBuilder) -> dict[Node, Node]:
    """Map each layer that feeds just one other, perhaps through an activation, to that other."""
    links = {}
    for calls in builder.calls.values():
        for layer in calls:
            after = builder.graph.after(builder.activation_after(layer) or layer, *SEE_THROUGH)
            if after and after.weight in builder.calls and layer.kind != "embedding":
                links[layer] = after
    return links


def _chain(first: Node, links: dict[Node, Node]) -> list[Node]:
    chain = [first]
    while chain[-1] in links:
        chain.append(links[chain[-1]])
    return chain


def _curve(builder: SchemeBuilder, layer: Node) -> Curve:
    activation = builder.activation_after(layer)
    return activation.curve if activation else _LINEAR


def _is_nearly_odd(curve: Curve) -> bool:
    """Whether it is like tanh or ELU: close to a line through the origin, without mirroring."""
    return curve.distortion() < 0.15 and not curve.mirrored.distortion() < 1e-6 < curve.distortion()


def _size(curve: Curve, length: int) -> float:
    """The largest RMS, up to 1, at which a chain of `curve` stays straight enough."""
    sizes = (2 ** (-step / 4) for step in range(21))
    return next((s for s in sizes if length * curve.distortion(s) <= DISTORTION_LEFT), 1)


def _is_dense(layer: Node) -> bool:
    return layer.product.is_plain if layer.product else layer.kind == "dense"


def _is_matrix(builder: SchemeBuilder, layer: Node) -> bool:
    """Whether the layer multiplies by its weight unchanged, and that weight is not settled."""
    return layer.weight not in builder.settled and (not layer.product or layer.product.is_plain)


def _halves_line_up(builder: SchemeBuilder, layer: Node, after: Node) -> bool:
    """Whether the two halves of the outputs of `layer` are those of the inputs of `after`."""
    for node in (layer, after):
        if not _is_matrix(builder, node) or _resamples(node):
            return False
    groups, units, *_ = builder.param(layer).block_shape()
    next_groups, _, inputs, *_ = builder.param(after).block_shape()
    if groups > 1 or next_groups > 1 or units < 2:
        return False
    if _flattens_channels(layer, after):
        return units % 2 == 0 or units == inputs
    return units == inputs and _is_dense(layer) == _is_dense(after)


def _flattens_channels(layer: Node, after: Node) -> bool:
    """Whether `after` is a dense layer that reads the maps of `layer` channel by channel."""
    channels_first = not _is_dense(layer) and not layer.attrs.get("layout", "").endswith("C")
    return channels_first and _is_dense(after) and after.flag("flatten", True)


def _widening(rows: int, columns: int) -> float:
    """The gain that makes up for an orthogonal matrix spreading its input over more outputs."""
    return math.sqrt(max(rows / columns, 1))


def _resamples(layer: Node) -> bool:
    """Whether a centre tap alone would skip input pixels, or leave output pixels empty."""
    return layer.kind == "deconv" or math.prod(layer.sizes("stride")) > 1

"""The recipe for long chains of layers, in which the right gain is no longer enough.

Each activation distorts the signal a little, and over many layers that makes all inputs look alike
or makes the gradient erratic. So a long chain starts close to linear: mirrored pairs of units
cancel the even part of the activation (Balduzzi et al. 2017), and a smaller signal is distorted less.
"""

from __future__ import annotations

import math

from ..graph.curves import GRID, Curve
from ..graph.nodes import Node
from ..initializers.orthogonal import DeltaOrthogonal, Mirrored, Orthogonal
from .builder import SEE_THROUGH, SchemeBuilder
from .choices import rounded

#: The distortions of a chain's activations may add up to this. Five ReLUs reach it.
MOST_DISTORTION = 2.55
#: What a chain is left with, if it has to be made more linear.
DISTORTION_LEFT = 0.25
_LINEAR = Curve(GRID)


def long_chains(builder: SchemeBuilder) -> None:
    """Give each chain orthogonal weights, mirrored and scaled as its activations ask."""
    links = _links(builder)
    feeder = {after: layer for layer, after in links.items()}
    chains = [_chain(layer, links) for layer in links if layer not in feeder]
    lengths = {layer: len(chain) - 1 for chain in chains for layer in chain}
    mirrored = _mirrored(builder, links, feeder, lengths)

    def seen_through(layer: Node) -> Curve:
        """The function between `layer` and the next, as the next one sees it."""
        curve = _curve(builder, layer)
        return curve.mirrored if layer in mirrored else curve

    for name, (layer, *_) in builder.calls.items():
        before = feeder.get(layer)
        inputs, outputs = before in mirrored, layer in mirrored
        odd = layer in lengths and _is_nearly_odd(_curve(builder, before or layer))
        if not (inputs or outputs or odd) or not _is_matrix(builder, layer) or lengths[layer] < 2:
            continue
        size = _size(seen_through(layer), lengths[layer]) if layer in links else 1
        gain = size
        if before:
            earlier = _size(seen_through(before), lengths[layer])
            normalized = builder.graph.feeds_norm(before)
            gain = seen_through(before).gain(1 if normalized else earlier) * size
            gain /= 1 if normalized else earlier
        _, rows, columns, *kernel = builder.params[name].block_shape()
        if inputs or outputs:
            gain *= _widening(*Mirrored(inputs, outputs).halves(rows, columns))
            why = "mirrored pairs of units make this long chain start out linear"
            builder.choose(name, Mirrored(inputs, outputs, rounded(gain, 4)), why)
        else:
            centred = kernel and before and not _resamples(layer) and lengths[layer] > 5
            gain *= _widening(rows, columns * (1 if centred else math.prod(kernel)))
            why = "orthogonal weights keep the signal on the straight part of the activation"
            builder.choose(
                name, (DeltaOrthogonal if centred else Orthogonal)(rounded(gain, 4)), why
            )
        builder.sizes[name] = size


def _links(builder: SchemeBuilder) -> dict[Node, Node]:
    """For each layer that feeds just one other, perhaps through an activation: that one."""
    links = {}
    for layer in (node for calls in builder.calls.values() for node in calls):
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


def _mirrored(
    builder: SchemeBuilder,
    links: dict[Node, Node],
    feeder: dict[Node, Node],
    lengths: dict[Node, int],
) -> set[Node]:
    """The layers whose outputs are mirrored. All uses of a shared weight have to agree."""
    chosen = set()
    for layer, after in links.items():
        curve = _curve(builder, layer)
        helps = not _is_nearly_odd(curve) and curve.mirrored.distortion() < 0.15 and curve.slope
        # Centre taps carry only as many features as the image has channels. Normalizing the many
        # channels made from those few blows the gradient up.
        fits = _is_dense(layer) or not builder.graph.feeds_norm(layer)
        is_long = lengths[layer] * curve.distortion() > MOST_DISTORTION
        if helps and is_long and fits and _halves_line_up(builder, layer, after):
            chosen.add(layer)
    while True:
        agreed = {
            layer
            for layer in chosen
            if all(call in chosen for call in builder.calls[layer.weight or ""])
            and all(feeder.get(call) in chosen for call in builder.calls[links[layer].weight or ""])
        }
        if agreed == chosen:
            return agreed
        chosen = agreed


def _is_dense(layer: Node) -> bool:
    return layer.product.is_plain if layer.product else layer.kind == "dense"


def _is_matrix(builder: SchemeBuilder, layer: Node) -> bool:
    """Whether the weight is used as it is, and is ours to set."""
    return layer.weight not in builder.settled and (not layer.product or layer.product.is_plain)


def _halves_line_up(builder: SchemeBuilder, layer: Node, after: Node) -> bool:
    if not all(_is_matrix(builder, node) and not _resamples(node) for node in (layer, after)):
        return False
    (groups, units, *_), (next_groups, _, inputs, *_) = (
        builder.param(node).block_shape() for node in (layer, after)
    )
    if groups > 1 or next_groups > 1 or units < 2:
        return False
    channels_first = not _is_dense(layer) and not layer.attrs.get("layout", "").endswith("C")
    flattened = channels_first and _is_dense(after) and after.flag("flatten", True)
    same_axis = _is_dense(layer) == _is_dense(after)
    return (flattened and units % 2 == 0) or (units == inputs and (same_axis or flattened))


def _widening(rows: int, columns: int) -> float:
    """An orthogonal matrix keeps the total length, so more outputs would each get less."""
    return math.sqrt(max(rows / columns, 1))


def _resamples(layer: Node) -> bool:
    """Whether a centre tap alone would skip input pixels, or leave output pixels empty."""
    return layer.kind == "deconv" or math.prod(layer.sizes("stride")) > 1

"""Keep the scales that the user's initializer has, since their learning rate is tuned for those."""

from __future__ import annotations

from ..arrays import standard_deviation
from .builder import SchemeBuilder
from .rescaling import LayerCall
from .scales import restart

_MOST_FACTOR = 4  # between the user's scale and the formula's, in one layer
_LEAST_SIGNAL, _MOST_SIGNAL = 1 / 30, 4  # at a last layer, as a share of the formulas'


def keep_healthy_scales(builder: SchemeBuilder) -> None:
    """In a regression, give each formula the user's scale, if the signal then stays healthy."""
    factors = _factors(builder) if builder.is_regression else {}
    if not factors:
        return
    usual, kept = _read_by_heads(builder, {}), _read_by_heads(builder, factors)
    if all(_LEAST_SIGNAL * usual[n] <= kept.get(n, 0) <= _MOST_SIGNAL * usual[n] for n in usual):
        for name, factor in factors.items():
            builder.scale(name, factor, "at the scale that it has now")


def _factors(builder: SchemeBuilder) -> dict[str, float]:
    """For each layer whose own scale is near that of its formula, the one over the other."""
    names = [name for name, (call, *_) in builder.calls.items() if call.kind != "embedding"]
    free = [name for name in names if name in builder.choices and name not in builder.settled]
    own = {name: std for name in free if (std := builder.context.present_std(name))}
    if own:
        restart(builder)
    weights = builder.context.replica.weights
    factors = {
        name: std / (standard_deviation(weights[name]) or 1e-30) for name, std in own.items()
    }
    return {name: x for name, x in factors.items() if 1 / _MOST_FACTOR < x < _MOST_FACTOR}


def _read_by_heads(builder: SchemeBuilder, factors: dict[str, float]) -> dict[str, float]:
    """The RMS of each last layer's input, once the replica's weights have these factors."""
    sizes = {}

    def decide(reached: LayerCall) -> dict[str, float]:
        name = reached.node.weight or ""
        if reached.node in builder.graph.heads:
            sizes[name] = reached.size
        return {name: factors[name]} if name in factors else {}

    builder.context.rescale(decide)
    return sizes

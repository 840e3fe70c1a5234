"""Keep the scales of the user's initializer, since their learning rate is tuned for those."""

from __future__ import annotations

from ..arrays import standard_deviation
from .builder import SchemeBuilder
from .rescaling import LayerCall
from .scales import reinitialize

_MAX_FACTOR = 4  # between the user's scale and the formula's, in one layer
# The bounds on the RMS that a last layer reads, relative to what the formulas give it.
_MIN_SIGNAL = 1 / 30
_MAX_SIGNAL = 4


def keep_healthy_scales(builder: SchemeBuilder) -> None:
    """In a regression, give each formula the user's scale, if the signal then stays healthy."""
    factors = _factors(builder) if builder.is_regression else {}
    if not factors:
        return
    usual = _read_by_heads(builder, {})
    kept = _read_by_heads(builder, factors)
    if all(_MIN_SIGNAL * usual[n] <= kept.get(n, 0) <= _MAX_SIGNAL * usual[n] for n in usual):
        for name, factor in factors.items():
            builder.scale(name, factor, "at the scale that it has now")


def _factors(builder: SchemeBuilder) -> dict[str, float]:
    """The ratio of the user's std to the formula's, for each weight where the two are close."""
    names = [name for name, (call, *_) in builder.calls.items() if call.kind != "embedding"]
    free = [name for name in names if name in builder.choices and name not in builder.settled]
    stds = {name: builder.context.present_std(name) for name in free}
    own = {name: std for name, std in stds.items() if std}
    if own:
        reinitialize(builder)
    weights = builder.context.replica.weights
    factors = {
        name: std / (standard_deviation(weights[name]) or 1e-30) for name, std in own.items()
    }
    return {name: x for name, x in factors.items() if 1 / _MAX_FACTOR < x < _MAX_FACTOR}


def _read_by_heads(builder: SchemeBuilder, factors: dict[str, float]) -> dict[str, float]:
    """The RMS of each last layer's input, once the replica's weights have these factors."""
    sizes = {}

    def decide(call: LayerCall) -> dict[str, float]:
        name = call.node.weight or ""
        if call.node in builder.graph.heads:
            sizes[name] = call.size
        return {name: factors[name]} if name in factors else {}

    builder.context.rescale(decide)
    return sizes

"""The checks of the signal and the gradient, along the main path to one output."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import wraps

from ...graph.nodes import WEIGHTED
from ...recording.outputs import outputs_of
from ...recording.statistics import share_of_one_feature
from ...recording.trace import LayerStats, ParamStats
from .. import thresholds as limit
from ..findings import ERROR, WARNING, Finding
from ..inspection import Inspection, SignalPath

_LARGER = "Use larger weights: Kaiming() before ReLU, Orthogonal() before tanh, or mxinit.suggest."
_SMALLER = "Use smaller weights, start residual branches at zero, or use mxinit.suggest."


def _on_each_route(
    check: Callable[[SignalPath], Finding | None],
) -> Callable[[Inspection], Finding | None]:
    """The check of all outputs. An error comes before a warning."""

    @wraps(check)
    def on_each(inspection: Inspection) -> Finding | None:
        found = filter(None, map(check, inspection.paths))
        return min(found, key=lambda finding: finding.severity != ERROR, default=None)

    return on_each


@_on_each_route
def exploding_signal(route: SignalPath) -> Finding | None:
    """The first layer whose signal is too large, if that lasts to the end."""
    end = _first(route.body[-1:], lambda x: route.signal(x) > limit.MOST_SIGNAL)
    if not end:
        return None
    layer = _first(route.body, lambda x: route.signal(x) > limit.MOST_SIGNAL) or end
    message = (
        f"The signal has grown to {route.signal(layer):.3g} at {layer.name}"
        f"{_until(layer, end, route.signal(end))}; about 1 is healthy. The first updates would be "
        f"far too large. {_SMALLER}"
    )
    severity = (
        ERROR if max(map(route.signal, [end, *route.tail])) > limit.HOPELESS_GROWTH else WARNING
    )
    return Finding("exploding_signal", severity, layer.name, route.signal(layer), message)


@_on_each_route
def vanishing_signal(route: SignalPath) -> Finding | None:
    """The first layer whose values are too small, if that lasts to the end."""
    end = _first(route.body[-1:], lambda x: route.signal(x) < limit.LEAST_SIGNAL)
    if not end or _rms(end) >= limit.LEAST_SIGNAL / limit.LEAST_SHARE:
        return None
    layer = _first(route.body, lambda x: route.signal(x) < limit.LEAST_SIGNAL) or end
    message = (
        f"The signal has shrunk to {route.signal(layer):.2g} at {layer.name}"
        f"{_until(layer, end, route.signal(end))}; about 1 is healthy. The last layer has almost "
        f"nothing to learn from. {_LARGER}"
    )
    severity = ERROR if route.signal(end) < limit.HOPELESS_SIGNAL else WARNING
    return Finding("vanishing_signal", severity, layer.name, route.signal(layer), message)


@_on_each_route
def collapsed(route: SignalPath) -> Finding | None:
    """The first layer that gives all inputs nearly the same output, if that lasts to the end."""

    def is_alike(x: LayerStats) -> bool:
        is_large = _rms(x) >= limit.LEAST_SIGNAL / limit.LEAST_SHARE
        return route.is_varied and is_large and route.signal(x) < limit.LEAST_SHARE * _rms(x)

    end = _first(route.body[-1:], is_alike)
    if not end:
        return None
    layer = _first(route.body, is_alike) or end
    message = (
        f"From {layer.name} on, every input gives almost the same output: its values are about "
        f"{_rms(layer):.2g}, but differ between samples by only {route.signal(layer):.2g}"
        f"{_until(layer, end, route.signal(end))}. Use weights with mean 0 and a larger spread, "
        "and zero biases, or use mxinit.suggest."
    )
    return Finding("collapsed", ERROR, layer.name, route.signal(layer), message)


@_on_each_route
def alike_tokens(route: SignalPath) -> Finding | None:
    """The first layer at which the positions of a sequence have become nearly the same."""

    def share(x: LayerStats) -> float:
        return 1 if x.across_positions is None else x.across_positions / (_rms(x) or 1)

    attends = any(layer.kind == "softmax" for layer in route.trace.layers)
    end = _first(route.body[-1:], lambda x: attends and share(x) < limit.LEAST_TOKEN_SHARE)
    layer = end and _first(route.body, lambda x: share(x) < limit.LEAST_TOKEN_SHARE)
    if not (end and layer and _rms(end) and layer is not route.body[0]):
        return None
    message = (
        f"From {layer.name} on, the tokens of a sequence are almost alike: they differ by "
        f"{share(layer):.2g} of their size{_until(layer, end, share(end))}. Attention has averaged "
        "them. Start the residual branches small or at zero, as mxinit.suggest does."
    )
    return Finding("collapsed", ERROR, layer.name, share(layer), message)


@_on_each_route
def constant_output(route: SignalPath) -> Finding | None:
    """A function after the last layer that turns every input into the same output."""
    if not (route.is_varied and route.tail and route.tail[0].signal):
        return None
    layer = _first(route.tail[1:], lambda x: x.kind == "softmax" and not x.std)
    if not layer:
        return None
    message = (
        f"{layer.name} gives {layer.mean:.3g} for every input, as a softmax over one unit does. "
        "Use a sigmoid for one unit, or a unit for each class, and check the softmax's axis."
    )
    return Finding("collapsed", ERROR, layer.name, 0.0, message)


@_on_each_route
def dead_units(route: SignalPath) -> Finding | None:
    """The first rectifier that is mostly dead."""
    layer = _first(route.layers, lambda x: x.is_rectifier and x.dead > limit.MOST_DEAD)
    return dead_layer(layer) if layer else None


def dead_layer(layer: LayerStats) -> Finding:
    """The finding for a rectifier that is known to be dead."""
    advice = (
        "Start the layer before it with zero biases and weights of mean 0, such as Kaiming(). "
        "If the units died in training, start again at a lower rate."
    )
    message = (
        f"{layer.dead:.0%} of the units of {layer.name} are zero for every sample, and a dead "
        f"ReLU passes no gradient. {advice}"
    )
    return Finding("dead_units", ERROR, layer.name, layer.dead, message)


@_on_each_route
def saturated(route: SignalPath) -> Finding | None:
    """The first bounded activation, or attention, that sits on its flat ends."""
    attention = [x for x in route.trace.layers if x.kind == "softmax" and x.is_hidden]
    layers = [x for x in (*route.layers, *attention) if x.kind != "softmax" or x.is_hidden]
    layer = _first(layers, lambda x: x.saturated > limit.MOST_SATURATED)
    if not layer:
        return None
    state = f"values of {layer.name} sit on the flat ends of {layer.kind}"
    if layer.kind == "softmax":
        state = f"rows of {layer.name} put all their attention on one position"
    message = (
        f"{layer.saturated:.0%} of the {state}, where almost no gradient passes. Use smaller "
        "weights before it, such as Glorot(), or use mxinit.suggest."
    )
    hopeless = max(x.saturated for x in layers) > limit.HOPELESS_SATURATED
    return Finding(
        "saturated", ERROR if hopeless else WARNING, layer.name, layer.saturated, message
    )


@_on_each_route
def duplicate_units(route: SignalPath) -> Finding | None:
    """The first hidden layer most of whose units are copies of each other."""
    layer = _first(route.hidden, lambda x: x.kind in WEIGHTED and x.copies > limit.MOST_COPIES)
    if not layer:
        return None
    message = (
        f"{layer.copies:.0%} of the units of {layer.name} are copies of each other. Copies get "
        "equal updates and stay equal, so they act as one unit. Start from random weights, such "
        "as Kaiming(), and not from a constant."
    )
    return Finding("duplicate_units", ERROR, layer.name, layer.copies, message)


@_on_each_route
def gradient_through_depth(route: SignalPath) -> Finding | None:
    """The gradient at the first layer, against that at the last hidden one."""
    layers = [layer for layer in route.body if layer.grad_norm is not None]
    if not layers or not layers[-1].grad_norm:
        return None
    # Heads that branch off earlier add gradient of their own, which is not growth.
    tapped = {name for layer in route.trace.layers if layer.is_head for name in layer.inputs}
    last = max(x.grad_norm or 0 for x in layers if x is layers[-1] or x.name in tapped)
    ratios = {layer: (layer.grad_norm or 0) / last for layer in reversed(layers)}
    kinds = [layer.kind for layer in route.trace.layers]
    is_normalized = 3 * kinds.count("norm") >= sum(kind in WEIGHTED for kind in kinds)
    most = limit.MOST_NORMALIZED_GRADIENT if is_normalized else limit.MOST_GRADIENT
    overall = ratios[layers[0]]
    if not (overall < limit.LEAST_GRADIENT or overall > most):
        return None
    grows = overall > most
    layer = next(x for x, r in ratios.items() if (r > most if grows else r < limit.LEAST_GRADIENT))
    effect = "would take far larger steps than the last" if grows else "would barely learn"
    message = (
        f"Going backward, the gradient has {'grown' if grows else 'shrunk'} to "
        f"{ratios[layer]:.3g} times its size at {layer.name}{_until(layer, layers[0], overall)}, "
        f"so the first layers {effect}. mxinit.suggest gives a start that evens it out."
    )
    kind = "exploding_gradient" if grows else "vanishing_gradient"
    return Finding(kind, WARNING, layer.name, ratios[layer], message)


def one_feature(inspection: Inspection) -> Finding | None:
    """Weights that lean one way, so that by the end all units follow a single feature.

    That alone is no fault: the input may have just one, and a trained net may need no more.
    """
    replica, seen = inspection.replica, inspection.seen

    def leans(param: ParamStats) -> bool:
        by_chance = limit.LEAN_BY_CHANCE / math.sqrt(replica.weights[param.name].size)
        is_weight = replica.declared[param.name].role == "weight"
        return is_weight and abs(param.mean) > max(limit.MOST_LEAN, by_chance) * param.std > 0

    leaning = {param.layer: param for param in filter(leans, seen.trace.params)}
    nodes = {name: node for node, name in seen.names.items()}
    suspects = {}
    for route in inspection.paths:
        first = next((leaning[x.name] for x in route.hidden if x.name in leaning), None)
        if first and route.body:
            suspects[nodes[route.body[-1].name]] = first
    outputs = (
        outputs_of(replica, inspection.batch, inspection.own_loss, list(suspects))
        if suspects
        else {}
    )
    for end, values in outputs.items():
        param = suspects[end]
        share = share_of_one_feature(values, *seen.axes[end])
        if share > limit.MOST_OF_ONE_FEATURE:
            message = (
                f"{param.path} has a mean of {param.mean:.2g} beside a std of {param.std:.2g}, so "
                f"the units of {param.layer} all compute about the same sum. At {seen.names[end]}, "
                f"one feature makes up {share:.2%} of their variation. Start from weights with "
                "mean 0, such as Kaiming()."
            )
            severity = ERROR if share > limit.HOPELESS_ONE_FEATURE else WARNING
            return Finding("duplicate_units", severity, param.layer or param.path, share, message)
    return None


def _first(layers: Iterable[LayerStats], test: Callable[[LayerStats], bool]) -> LayerStats | None:
    return next(filter(test, layers), None)


def _rms(layer: LayerStats) -> float:
    return math.hypot(layer.mean, layer.std)


def _until(layer: LayerStats, end: LayerStats, value: float) -> str:
    return "" if layer is end else f", and {value:.2g} at {end.name}"

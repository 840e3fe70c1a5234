"""The checks of the signal and the gradient, along the main path to one output."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import wraps

from ...graph.nodes import WEIGHTED
from ...recording.outputs import outputs_of
from ...recording.statistics import share_of_one_feature
from ...recording.trace import LayerStats, ParamStats, Trace
from .. import thresholds as limit
from ..findings import ERROR, WARNING, Finding
from ..inspection import Inspection, SignalPath

_LARGER = "Use larger weights: Kaiming() before ReLU, Orthogonal() before tanh, or mxinit.suggest."
_SMALLER = "Use smaller weights, initialize residual branches at zero, or use mxinit.suggest."


def _on_each_path(
    check: Callable[[SignalPath], Finding | None],
) -> Callable[[Inspection], Finding | None]:
    """Make a check of one path run on all paths. It gives the first error, or the first warning."""

    @wraps(check)
    def on_each(inspection: Inspection) -> Finding | None:
        found = filter(None, map(check, inspection.paths))
        return min(found, key=lambda finding: finding.severity != ERROR, default=None)

    return on_each


@_on_each_path
def exploding_signal(path: SignalPath) -> Finding | None:
    """The first layer whose signal is too large, if that lasts to the end."""
    span = _lasting(path, lambda x: path.signal(x) > limit.MAX_SIGNAL)
    if not span:
        return None
    layer, last = span
    message = (
        f"The signal has grown to {path.signal(layer):.3g} at {layer.name}"
        f"{_until(layer, last, path.signal(last))}; about 1 is healthy. The first updates would be "
        f"far too large. {_SMALLER}"
    )
    largest = max(map(path.signal, [last, *path.output_layers]))
    severity = ERROR if largest > limit.HOPELESS_GROWTH else WARNING
    return Finding("exploding_signal", severity, layer.name, path.signal(layer), message)


@_on_each_path
def vanishing_signal(path: SignalPath) -> Finding | None:
    """The first layer whose values are too small, if that lasts to the end."""
    span = _lasting(path, lambda x: path.signal(x) < limit.MIN_SIGNAL)
    if not span:
        return None
    layer, last = span
    if _rms(last) >= limit.MIN_SIGNAL / limit.MIN_SHARE:  # which `collapsed` reports
        return None
    message = (
        f"The signal has shrunk to {path.signal(layer):.2g} at {layer.name}"
        f"{_until(layer, last, path.signal(last))}; about 1 is healthy. The last layer has almost "
        f"nothing to learn from. {_LARGER}"
    )
    severity = ERROR if path.signal(last) < limit.HOPELESS_SIGNAL else WARNING
    return Finding("vanishing_signal", severity, layer.name, path.signal(layer), message)


@_on_each_path
def collapsed(path: SignalPath) -> Finding | None:
    """The first layer that gives all inputs nearly the same output, if that lasts to the end."""

    def is_alike(x: LayerStats) -> bool:
        is_large = _rms(x) >= limit.MIN_SIGNAL / limit.MIN_SHARE
        return path.is_varied and is_large and path.signal(x) < limit.MIN_SHARE * _rms(x)

    span = _lasting(path, is_alike)
    if not span:
        return None
    layer, last = span
    message = (
        f"From {layer.name} on, every input gives almost the same output: its values are about "
        f"{_rms(layer):.2g}, but differ between samples by only {path.signal(layer):.2g}"
        f"{_until(layer, last, path.signal(last))}. Use weights with mean 0 and a larger spread, "
        "and zero biases, or use mxinit.suggest."
    )
    return Finding("collapsed", ERROR, layer.name, path.signal(layer), message)


@_on_each_path
def alike_tokens(path: SignalPath) -> Finding | None:
    """The first layer at which the positions of a sequence have become nearly the same."""

    def share(x: LayerStats) -> float:
        return 1 if x.across_positions is None else x.across_positions / (_rms(x) or 1)

    attends = any(layer.kind == "softmax" for layer in path.trace.layers)
    span = _lasting(path, lambda x: share(x) < limit.MIN_TOKEN_SHARE) if attends else None
    if not span:
        return None
    layer, last = span
    if not _rms(last) or layer is path.body[0]:
        return None
    message = (
        f"From {layer.name} on, the tokens of a sequence are almost alike: they differ by "
        f"{share(layer):.2g} of their size{_until(layer, last, share(last))}. Attention has "
        "averaged them. Initialize the residual branches small or at zero, as mxinit.suggest does."
    )
    return Finding("collapsed", ERROR, layer.name, share(layer), message)


@_on_each_path
def constant_output(path: SignalPath) -> Finding | None:
    """A function after the last layer that turns every input into the same output."""
    if not (path.is_varied and path.output_layers and path.output_layers[0].signal):
        return None
    layer = _first(path.output_layers[1:], lambda x: x.kind == "softmax" and not x.std)
    if not layer:
        return None
    message = (
        f"{layer.name} gives {layer.mean:.3g} for every input, as a softmax over one unit does. "
        "Use a sigmoid for one unit, or a unit for each class, and check the softmax's axis."
    )
    return Finding("collapsed", ERROR, layer.name, 0.0, message)


@_on_each_path
def dead_units(path: SignalPath) -> Finding | None:
    """The first rectifier that is mostly dead."""
    layer = _first(path.layers, lambda x: x.is_rectifier and x.dead > limit.MAX_DEAD)
    return dead_layer(layer) if layer else None


def dead_layer(layer: LayerStats) -> Finding:
    """The finding for a rectifier that is known to be dead."""
    advice = (
        "Initialize the layer before it with zero biases and weights of mean 0, such as Kaiming(). "
        "If the units died in training, start again at a lower learning rate."
    )
    message = (
        f"{layer.dead:.0%} of the units of {layer.name} are zero for every sample, and a dead "
        f"ReLU passes no gradient. {advice}"
    )
    return Finding("dead_units", ERROR, layer.name, layer.dead, message)


@_on_each_path
def saturated(path: SignalPath) -> Finding | None:
    """The first bounded activation, or attention, that sits on its flat ends."""
    attention = [x for x in path.trace.layers if x.kind == "softmax" and x.is_hidden]
    layers = [x for x in (*path.layers, *attention) if x.kind != "softmax" or x.is_hidden]
    layer = _first(layers, lambda x: x.saturated > limit.MAX_SATURATED)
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
    severity = ERROR if hopeless else WARNING
    return Finding("saturated", severity, layer.name, layer.saturated, message)


@_on_each_path
def duplicate_units(path: SignalPath) -> Finding | None:
    """The first hidden layer most of whose units are copies of each other."""
    layer = _first(path.hidden, lambda x: x.kind in WEIGHTED and x.copies > limit.MAX_COPIES)
    if not layer:
        return None
    message = (
        f"{layer.copies:.0%} of the units of {layer.name} are copies of each other. Copies get "
        "equal updates and stay equal, so they act as one unit. Initialize with random weights, "
        "such as Kaiming(), and not with a constant."
    )
    return Finding("duplicate_units", ERROR, layer.name, layer.copies, message)


@_on_each_path
def gradient_through_depth(path: SignalPath) -> Finding | None:
    """A gradient that vanishes or explodes between the last hidden layer and the first layer."""
    layers = [layer for layer in path.body if layer.grad_norm is not None]
    if not layers or not layers[-1].grad_norm:
        return None
    ratios = _gradient_ratios(layers, path.trace)
    most = limit.MAX_NORMALIZED_GRADIENT if _is_normalized(path.trace) else limit.MAX_GRADIENT
    overall = ratios[layers[0]]
    if overall > most:
        kind = "exploding_gradient"
        layer = next(x for x, ratio in ratios.items() if ratio > most)
        change = "grown"
        effect = "would take far larger steps than the last"
    elif overall < limit.MIN_GRADIENT:
        kind = "vanishing_gradient"
        layer = next(x for x, ratio in ratios.items() if ratio < limit.MIN_GRADIENT)
        change = "shrunk"
        effect = "would barely learn"
    else:
        return None
    message = (
        f"Going backward, the gradient has {change} to "
        f"{ratios[layer]:.3g} times its size at {layer.name}{_until(layer, layers[0], overall)}, "
        f"so the first layers {effect}. mxinit.suggest gives an initialization that evens it out."
    )
    return Finding(kind, WARNING, layer.name, ratios[layer], message)


def _gradient_ratios(layers: list[LayerStats], trace: Trace) -> dict[LayerStats, float]:
    """Each layer's gradient norm over that of the last of `layers`, from the last to the first."""
    # Heads that branch off earlier add gradient of their own, which is not growth.
    tapped = {name for layer in trace.layers if layer.is_head for name in layer.inputs}
    reference = max(x.grad_norm or 0 for x in layers if x is layers[-1] or x.name in tapped)
    return {layer: (layer.grad_norm or 0) / reference for layer in reversed(layers)}


def _is_normalized(trace: Trace) -> bool:
    """Whether the net has at least one norm layer for every three weighted layers."""
    kinds = [layer.kind for layer in trace.layers]
    return 3 * kinds.count("norm") >= sum(kind in WEIGHTED for kind in kinds)


def one_feature(inspection: Inspection) -> Finding | None:
    """Weights with a mean far from 0, so that all last hidden units follow a single feature.

    That alone is no fault: the input may have just one, and a trained net may need no more.
    """
    replica = inspection.replica
    recording = inspection.recording

    def leans(param: ParamStats) -> bool:
        by_chance = limit.LEAN_BY_CHANCE / math.sqrt(replica.weights[param.name].size)
        is_weight = replica.declared[param.name].role == "weight"
        return is_weight and abs(param.mean) > max(limit.MAX_LEAN, by_chance) * param.std > 0

    leaning = {param.layer: param for param in filter(leans, recording.trace.params)}
    nodes = {name: node for node, name in recording.names.items()}
    suspects = {}
    for path in inspection.paths:
        first = next((leaning[x.name] for x in path.hidden if x.name in leaning), None)
        if first and path.body:
            suspects[nodes[path.body[-1].name]] = first
    if not suspects:
        return None
    outputs = outputs_of(replica, inspection.batch, inspection.own_loss, list(suspects))
    for last, values in outputs.items():
        param = suspects[last]
        share = share_of_one_feature(values, *recording.axes[last])
        if share > limit.MAX_OF_ONE_FEATURE:
            message = (
                f"{param.path} has a mean of {param.mean:.2g} beside a std of {param.std:.2g}, so "
                f"the units of {param.layer} all compute about the same sum. At "
                f"{recording.names[last]}, one feature makes up {share:.2%} of their variation. "
                "Initialize the weights with mean 0, such as Kaiming()."
            )
            severity = ERROR if share > limit.HOPELESS_ONE_FEATURE else WARNING
            return Finding("duplicate_units", severity, param.layer or param.path, share, message)
    return None


def _lasting(
    path: SignalPath, test: Callable[[LayerStats], bool]
) -> tuple[LayerStats, LayerStats] | None:
    """If the body's last layer passes `test`: the first layer that does, and that last one."""
    if not path.body or not test(path.body[-1]):
        return None
    return next(filter(test, path.body)), path.body[-1]


def _first(layers: Iterable[LayerStats], test: Callable[[LayerStats], bool]) -> LayerStats | None:
    return next(filter(test, layers), None)


def _rms(layer: LayerStats) -> float:
    return math.hypot(layer.mean, layer.std)


def _until(layer: LayerStats, last: LayerStats, value: float) -> str:
    return "" if layer is last else f", and {value:.2g} at {last.name}"

"""The ways in which a net fails to train, each as a check along the main path of its signal."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from ..measure.trace import LayerStats, Trace
from ..model.nodes import WEIGHTED

# Chosen on the tuning draw of benchmarks/verdicts.py.
LEAST_SIGNAL, MOST_SIGNAL, MOST_OUTPUT = 0.003, 40, 1000
FAINT_SIGNAL, FAINT_SHARE, LEAST_SHARE = 0.014, 0.1, 0.01  # a share is signal / RMS
MOST_DEAD, MOST_SATURATED, MOST_COPIES = 0.85, 0.5, 0.5
LEAST_GRADIENT, MOST_GRADIENT, MOST_NORMALIZED_GRADIENT = 0.003, 100, 1000
# A last layer that reads this many positions of each channel can learn from less.
MANY_POSITIONS, LEAST_SIGNAL_AT_MANY = 16, 0.001

_BIGGER = "Use larger weights: Kaiming() before ReLU, Orthogonal() before tanh, or mxinit.suggest."
_SMALLER = "Use smaller weights, start residual branches at zero, or use mxinit.suggest."
_RESCALE = "Scale the data to about 1, or the first layer to the data, as mxinit.suggest does."


@dataclass(frozen=True)
class Finding:
    """One problem, at the first `layer` that has it. `severity` is "error" or "warning"."""

    kind: str
    severity: str
    layer: str
    value: float
    message: str


def non_finite(layers: Sequence[LayerStats]) -> Finding | None:
    """The first layer with NaN or infinity in its output, or going backward, in its gradient."""
    for layer in layers:
        if not math.isfinite(layer.std):
            message = (
                f"The output of {layer.name} contains NaN or infinity, so every update would too. "
                "Check the data and this layer's weights; if the layers before it grow, use "
                "smaller weights."
            )
            return Finding("non_finite", "error", layer.name, layer.std, message)
    for layer in reversed(layers):
        if layer.grad_std is not None and not math.isfinite(layer.grad_std):
            message = (
                f"The gradient at {layer.name} contains NaN or infinity, so one step would ruin "
                "the weights. Check the loss, and any root, logarithm or division after this layer."
            )
            return Finding("non_finite", "error", layer.name, layer.grad_std, message)
    return None


class Route:
    """The recorded layers on the way to one output, and the checks on them."""

    def __init__(self, names: Sequence[str], trace: Trace, varied: bool) -> None:
        layers = {layer.name: layer for layer in trace.layers}
        rows = list(takewhile(lambda row: math.isfinite(row.std), (layers[n] for n in names)))
        # The last layer may be zero or small on purpose, so it is not part of the body.
        end = max((i for i, row in enumerate(rows) if row.kind in WEIGHTED), default=len(rows))
        self._all, self._varied = rows, varied
        self._hidden = [row for row in rows[:end] if row.kind in (*WEIGHTED, "pool")]
        # Pooling averages signal away by design, and a norm layer undoes the scale before it.
        self._body = [row for row in rows[:end] if row.kind != "pool" and not row.feeds_norm]
        tapped = {name for layer in trace.layers if layer.is_head for name in layer.inputs}
        self._tapped = [row for row in rows[:end] if row.name in tapped]
        self._wide = bool(self._hidden) and self._has_many_positions(self._hidden[-1])
        kinds = [layer.kind for layer in trace.layers]
        self._normalized = 3 * kinds.count("norm") >= sum(kind in WEIGHTED for kind in kinds)
        self.skipped: list[str] = []

    def findings(self) -> list[Finding]:
        """The causes, without the symptoms that follow from them further on."""
        place = {layer.name: position for position, layer in enumerate(self._all)}
        units = [found for found in (self._copies(), self._dead(), self._saturated()) if found]
        scale = self.exploding_signal() or self._fading_signal()
        start = min((place[f.layer] for f in units if f.severity == "error"), default=math.inf)
        if scale and place[scale.layer] >= start:
            scale = None
        start = place[scale.layer] if scale else start
        # A layer's activation, right after it, counts as the same place.
        same = [f for f in units if place[f.layer] <= start + (f.kind != "duplicate_units")]
        gradient = self._gradient()
        if any(found.kind == "dead_units" for found in same):
            gradient = None
        return [found for found in (*same, scale, gradient) if found]

    def _has_many_positions(self, layer: LayerStats) -> bool:
        positions = math.prod(layer.shape[2:])
        return layer.kind in ("conv", "deconv", "pool") and positions >= MANY_POSITIONS

    def _signal(self, layer: LayerStats) -> float:
        return layer.signal if self._varied and layer.signal is not None else layer.std

    def _advice(self, layer: LayerStats, usual: str) -> str:
        return f"{_RESCALE} Otherwise: {usual}" if layer is self._all[0] else usual

    def exploding_signal(self) -> Finding | None:
        """The first layer whose signal is too large, if that lasts to the end."""
        end = _first(self._body[-1:], lambda layer: self._signal(layer) > MOST_SIGNAL)
        end = end or _first(self._all[-1:], lambda layer: self._signal(layer) > MOST_OUTPUT)
        if not end:
            return None
        layer = _first(self._body, lambda layer: self._signal(layer) > MOST_SIGNAL) or end
        message = (
            f"The signal has grown to {self._signal(layer):.3g} at {layer.name}"
            f"{_until(layer, end, self._signal(end))}; about 1 is healthy. The first updates "
            f"would be far too large. {self._advice(layer, _SMALLER)}"
        )
        return Finding("exploding_signal", "error", layer.name, self._signal(layer), message)

    def _fading_signal(self) -> Finding | None:
        if not self._varied:
            self.skipped.append("collapsed outputs, which take a batch of different samples.")
        if not self._body:
            return None
        end = self._body[-1]
        if self._is_collapsed(end):
            layer = _first(self._body, self._is_collapsed) or end
            message = (
                f"From {layer.name} on, every input gives almost the same output: its values are "
                f"about {_rms(layer):.2g}, but differ between samples by only "
                f"{self._signal(layer):.2g}{_until(layer, end, self._signal(end))}. Use weights "
                "with mean 0 and a larger spread, and zero biases, or use mxinit.suggest."
            )
            return Finding("collapsed", "error", layer.name, self._signal(layer), message)
        least = LEAST_SIGNAL_AT_MANY if self._wide else LEAST_SIGNAL
        if self._signal(end) >= least:
            return None
        layer = _first(self._body, lambda layer: self._signal(layer) < least) or end
        message = (
            f"The signal has shrunk to {self._signal(layer):.2g} at {layer.name}"
            f"{_until(layer, end, self._signal(end))}; about 1 is healthy. The last layer has "
            f"almost nothing to learn from. {self._advice(layer, _BIGGER)}"
        )
        return Finding("vanishing_signal", "error", layer.name, self._signal(layer), message)

    def _is_collapsed(self, layer: LayerStats) -> bool:
        signal, size = self._signal(layer), _rms(layer)
        faint = not self._wide and signal < FAINT_SIGNAL and signal < FAINT_SHARE * size
        return self._varied and size >= LEAST_SIGNAL and (faint or signal < LEAST_SHARE * size)

    def _dead(self) -> Finding | None:
        rectifiers = [layer for layer in self._all if layer.kind in ("relu", "relu6")]
        layer = _first(rectifiers, lambda layer: layer.dead > MOST_DEAD)
        if not layer:
            return None
        message = (
            f"{layer.dead:.0%} of the units of {layer.name} are zero for every sample, and a "
            "dead ReLU passes no gradient. Start the layer before it with zero biases and random "
            "weights of mean 0, such as Kaiming()."
        )
        return Finding("dead_units", "error", layer.name, layer.dead, message)

    def _saturated(self) -> Finding | None:
        layer = _first(self._all, lambda layer: layer.saturated > MOST_SATURATED)
        if not layer:
            return None
        message = (
            f"{layer.saturated:.0%} of the values of {layer.name} sit on the flat ends of "
            f"{layer.kind}, where almost no gradient passes. Use smaller weights before it, such "
            "as Glorot(), and data of about unit scale."
        )
        return Finding("saturated", "error", layer.name, layer.saturated, message)

    def _copies(self) -> Finding | None:
        nodes = [node for node in self._hidden if node.copies > MOST_COPIES]
        if not nodes or nodes[0].kind == "pool":
            return None
        layer = nodes[0]
        message = (
            f"{layer.copies:.0%} of the units of {layer.name} are copies of each other. Copies "
            "get equal updates and stay equal, so they act as one unit. Start from random "
            "weights, such as Kaiming(), and not from a constant."
        )
        severity = "warning" if all(map(self._has_many_positions, nodes)) else "error"
        return Finding("duplicate_units", severity, layer.name, layer.copies, message)

    def _gradient(self) -> Finding | None:
        layers = [layer for layer in self._body if layer.grad_norm is not None]
        if not self._body:
            self.skipped.append("signal and gradient through depth, as there is no hidden layer.")
            return None
        last = layers[-1].grad_norm if layers else None
        if not last:
            reason = "none was recorded" if last is None else "none gets past the last layer yet"
            self.skipped.append(f"vanishing and exploding gradients, as {reason}.")
            return None
        # Heads that branch off earlier add gradient of their own, which is not growth.
        last = max([last, *(tap.grad_norm or 0 for tap in self._tapped if tap in layers)])
        ratios = {layer: (layer.grad_norm or 0) / last for layer in reversed(layers)}
        overall = ratios[layers[0]]
        most = MOST_NORMALIZED_GRADIENT if self._normalized else MOST_GRADIENT
        if LEAST_GRADIENT <= overall <= most:
            return None
        grows = overall > most
        layer = next(la for la, r in ratios.items() if (r > most if grows else r < LEAST_GRADIENT))
        effect = "would take far larger steps than the last" if grows else "would barely learn"
        message = (
            f"Going backward, the gradient has {'grown' if grows else 'shrunk'} to "
            f"{ratios[layer]:.3g} times its size at {layer.name}"
            f"{_until(layer, layers[0], overall)}, so the first layers {effect}. "
            f"{_SMALLER if grows else _BIGGER}"
        )
        # Deep BatchNorm nets start with large ratios, and still train.
        severity = "warning" if grows and self._normalized else "error"
        kind = "exploding_gradient" if grows else "vanishing_gradient"
        return Finding(kind, severity, layer.name, ratios[layer], message)


def _first(layers: Sequence[LayerStats], test: Callable[[LayerStats], bool]) -> LayerStats | None:
    return next(filter(test, layers), None)


def _rms(layer: LayerStats) -> float:
    return math.hypot(layer.mean, layer.std)


def _until(layer: LayerStats, end: LayerStats, value: float) -> str:
    return "" if layer is end else f", and {value:.2g} at {end.name}"

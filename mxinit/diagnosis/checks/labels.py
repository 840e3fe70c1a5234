"""The checks of the labels and the loss. They vary the last layers' outputs."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ...arrays import arrays_in, as_numpy
from ...training.loss_probe import LossProbe, Values
from .. import thresholds as limit
from ..findings import ERROR, WARNING, Finding
from ..inspection import Inspection, LossAnalysis

# By what share the loss changes with other labels.
Change = Callable[[np.ndarray], float]


def bad_label(inspection: Inspection) -> Finding | None:
    """Labels that are not finite, or that the loss does not read as they are meant."""
    end = inspection.loss_analysis
    if not end:
        return None
    labels = list(map(as_numpy, arrays_in(end.batch.label)))
    count = sum(int((~np.isfinite(label)).sum()) for label in labels)
    if count:
        message = f"{count} of the labels are NaN or infinite. Drop or mask those samples."
        return Finding("bad_label", ERROR, end.layer, count, message)
    start, constant = end.constant
    if not labels or constant == math.inf:
        return None
    # Random outputs of a fitting size, on which a change to a label has to show.
    stream, size = np.random.RandomState(0), max(constant, 1) ** 0.5
    outputs, others = (
        {
            n: x * (not end.activations) + size * stream.standard_normal(n.shape)
            for n, x in start.items()
        }
        for _ in range(2)
    )
    usual = end.probe.loss(outputs)
    for place, label in enumerate(labels) if math.isfinite(usual) else ():

        def change(other: np.ndarray, place: int = place) -> float:
            return abs(end.probe.loss(outputs, {place: other}) - usual) / (abs(usual) or 1)

        is_class = label.dtype.kind != "f" or not change(np.floor(label) + 0.25)
        fault = _no_class(end, label, change) if is_class else _out_of_reach(end, label)
        broadcast = _broadcast(end, label, change)
        if broadcast and not math.isclose(end.probe.loss(others), usual, rel_tol=1e-5):
            fault = broadcast
        if fault:
            return Finding("bad_label", ERROR, end.layer, *fault)
    slopes = end.probe.gradient(outputs)[1]
    if not any(slope.any() for slope in slopes.values()):  # which `no_gradient` reports
        return None
    return _unbounded_loss(end, slopes) or _nothing_to_learn(end, outputs, usual)


def _broadcast(end: LossAnalysis, label: np.ndarray, change: Change) -> tuple[float, str] | None:
    """The loss reads the labels, but it makes no difference which sample has which."""
    if label.size % end.batch.size:  # some other array that the loss reads
        return None
    shuffled = np.random.RandomState(0).permutation(label.reshape(-1)).reshape(label.shape)
    if (shuffled == label).all() or change(shuffled) > 1e-6 or not change(0 * label) > 1e-4:
        return None
    if change(np.roll(shuffled, 1)) > 1e-6:  # the first order had the same loss by chance
        return None
    return label.size, (
        f"The loss does not pair each label with its own output: labels of shape {label.shape} "
        f"broadcast against an output of shape {end.heads[-1].shape}. Give both the same shape."
    )


def _no_class(end: LossAnalysis, label: np.ndarray, change: Change) -> tuple[float, str] | None:
    """The loss takes the labels as class numbers, and reads one of them as another."""
    low, high = float(label.min()), float(label.max())
    if not change(0 * label + (low == 0)):  # it does not read them at all
        return None
    if (label % 1).any():
        return high, "The loss takes class numbers, but the labels have fractions, which it drops."
    for value, other in ((high, high - 1), (low, 0)):
        is_outside = value >= end.probe.units or value < 0
        if is_outside and not change(np.where(label == value, other, label)):
            return value, (
                f"The labels run from {low:g} to {high:g}, but {end.layer} has no unit for class "
                f"{value:g}, which MXNet reads as another without a word. Number the classes from "
                "0, and give the last layer a unit for each."
            )
    return None


def _out_of_reach(end: LossAnalysis, label: np.ndarray) -> tuple[float, str] | None:
    """Targets that lie beyond the bound of the last activation."""
    margin = 0.05 * np.ptp(label)
    for node, (low, high) in end.bounds.items():
        is_outside = label.min() < low - margin or label.max() > high + margin
        if is_outside and math.prod(node.shape) == label.size:
            return float(label.max()), (
                f"The labels run from {label.min():.3g} to {label.max():.3g}, but "
                f"{end.names.get(node, node.label)} gives only {low:.3g} to {high:.3g}. Rescale "
                "the labels, or remove that activation."
            )
    return None


def _unbounded_loss(end: LossAnalysis, slopes: Values) -> Finding | None:
    near, far = (
        end.probe.loss({node: -size * np.sign(slope) for node, slope in slopes.items()})
        for size in (1e3, 1e4)
    )
    if not far < 5 * near < 0:
        return None
    message = (
        "The loss has no minimum: it falls for ever as the output grows. Look for labels outside 0 "
        "to 1 in a binary cross-entropy, logits where log-probabilities are expected, a wrong "
        "sign, or the output and the label in each other's place."
    )
    return Finding("bad_label", ERROR, end.layer, far, message)


def _nothing_to_learn(end: LossAnalysis, outputs: Values, usual: float) -> Finding | None:
    """The labels differ, and still one constant is the best output for every sample."""
    start, constant = end.constant
    if end.activations or end.probe.has_one_label:
        return None
    if sum(np.abs(slope).sum() for slope in end.probe.gradient(start)[1].values()) > 1e-3:
        return None
    # A loss that compares the samples is flat there too, but falls lower from random `outputs`.
    lowest = end.probe.floor(outputs, -math.inf)
    if not math.isclose(lowest, constant, abs_tol=1e-3 * abs(usual - constant)):
        return None
    message = (
        "No output has a lower loss than a constant one, so there is nothing to learn. A hinge "
        "loss needs labels of -1 and 1, and a softmax cross-entropy needs a unit for each class."
    )
    return Finding("bad_label", ERROR, end.layer, constant, message)


def limited_output(inspection: Inspection) -> Finding | None:
    """A last activation that keeps the loss up, even if each sample chooses its output freely."""
    end = inspection.loss_analysis
    if not end or end.probe.has_one_label or not end.activations or end.batch.label is None:
        return None
    (start, constant), node = end.constant, end.activations[-1]
    is_rectifier = bool(node.curve and node.curve.is_rectifier)
    share = (
        limit.MOST_FLOOR_OF_A_CLIP if is_rectifier and _is_clipped(end.free) else limit.MOST_FLOOR
    )
    reached = end.probe.floor(end.probe.now, share * constant)
    if not 0 < share * constant < reached:
        return None
    possible = end.free.floor(end.free.now, -constant)
    if possible < -constant / 100:  # without it the loss has no floor, so it is part of the loss
        return None
    possible = max(possible, 0)
    bar = possible + share * (constant - possible)
    if not reached > bar > possible:
        return None
    if node.kind != "softmax" and not is_rectifier:  # or it only began on a flat end
        reached = min(reached, end.probe.floor(start, bar))
    message = (
        f"Behind {end.names[node]}, the loss cannot fall below {reached:.3g}; without it, it "
        f"could reach {possible:.2g}. Remove that {node.activation or node.kind}. Gluon's "
        "cross-entropy losses apply their own softmax or sigmoid."
    )
    # A rectifier that is off for some samples may come on again.
    severity = WARNING if is_rectifier else ERROR
    found = Finding("limited_output", severity, end.names[node], reached, message)
    return found if reached > bar else None


def _is_clipped(free: LossProbe) -> bool:
    """Whether the loss wants most outputs that are zero to be lower still, as with logits."""
    slopes = free.gradient(free.now)[1]
    at_zero = np.concatenate([slopes[node][values == 0] for node, values in free.now.items()])
    return bool(at_zero.size and np.mean(at_zero > 0) > 0.5)


def high_loss(inspection: Inspection) -> Finding | None:
    """A loss that starts far above that of the best constant output."""
    end = inspection.loss_analysis
    if not end or end.probe.has_one_label:
        return None
    loss, constant = end.trace.loss or 0, end.constant[1]
    if not loss > end.above_a_constant(0.5):
        return None
    now, best = end.probe.now, end.constant[0]
    is_offset = all(node.kind != "embedding" for node in now) and end.is_offset
    offset = max(abs(x.mean() - best[node].mean()) for node, x in now.items())
    is_far = is_offset and offset > limit.FAR_LABELS and not end.activations
    if not (is_far or loss > end.above_a_constant(limit.HIGH_LOSS)):
        return None
    advice = f"The output of {end.layer} is far from the labels. Try mxinit.suggest."
    if is_offset:
        advice = (
            f"The labels lie about {offset:.3g} from what {end.layer} gives. Start that layer's "
            "bias at their level, as mxinit.suggest does with label= and loss=, or standardize "
            "the targets of a regression."
        )
    elif all(node.kind == "embedding" for node in now) and end.is_offset:
        advice = (
            "The output is far from the labels' level, which each row of an embedding has to learn "
            "on its own. Subtract the labels' mean, or add it to the output."
        )
    message = f"The loss starts at {loss:.3g}, where a constant output has {constant:.3g}. {advice}"
    hopeless = is_far or loss > end.above_a_constant(limit.HOPELESS_LOSS)
    severity = ERROR if hopeless else WARNING
    return Finding("high_loss", severity, end.layer, loss, message)

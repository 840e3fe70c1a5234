"""The checks of the labels and the loss. They vary the last layers' outputs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...arrays import arrays_in, as_numpy
from ...training.loss_probe import LossProbe, Values
from .. import thresholds as limit
from ..findings import ERROR, WARNING, Finding
from ..inspection import Inspection, LossAnalysis

# Takes other values for a label array, and returns the relative change in the loss.
Change = Callable[[np.ndarray], float]
# The value and the message of a finding.
Fault = tuple[float, str]


@dataclass(frozen=True)
class _RandomOutputs:
    """Two draws of the last layers' outputs, on which a change to a label has to show."""

    values: Values
    other_values: Values
    loss: float  # at `values`


def bad_label(inspection: Inspection) -> Finding | None:
    """Labels that are not finite, or that the loss does not read as they are meant."""
    analysis = inspection.loss_analysis
    if not analysis:
        return None
    labels = list(map(as_numpy, arrays_in(analysis.batch.label)))
    count = sum(int((~np.isfinite(label)).sum()) for label in labels)
    if count:
        message = f"{count} of the labels are NaN or infinite. Drop or mask those samples."
        return Finding("bad_label", ERROR, analysis.layer, count, message)
    _, constant = analysis.constant
    if not labels or constant == math.inf:
        return None
    outputs = _random_outputs(analysis)
    if math.isfinite(outputs.loss):
        for place, label in enumerate(labels):
            if fault := _misread(analysis, outputs, place, label):
                return Finding("bad_label", ERROR, analysis.layer, *fault)
    gradients = analysis.probe.gradient(outputs.values)[1]
    if not any(gradient.any() for gradient in gradients.values()):  # which `no_gradient` reports
        return None
    return _unbounded_loss(analysis, gradients) or _nothing_to_learn(analysis, outputs)


def _random_outputs(analysis: LossAnalysis) -> _RandomOutputs:
    """Noise of a size that suits the loss, around the best constant output."""
    constant_output, constant = analysis.constant
    stream = np.random.RandomState(0)
    size = max(constant, 1) ** 0.5
    centre_factor = 0 if analysis.activations else 1  # an activation may be flat at that constant

    def draw() -> Values:
        return {
            node: centre * centre_factor + size * stream.standard_normal(node.shape)
            for node, centre in constant_output.items()
        }

    values = draw()
    other_values = draw()
    return _RandomOutputs(values, other_values, analysis.probe.loss(values))


def _misread(
    analysis: LossAnalysis, outputs: _RandomOutputs, place: int, label: np.ndarray
) -> Fault | None:
    """What is wrong with how the loss reads `label`, which is label array number `place`."""

    def change(other: np.ndarray) -> float:
        loss = analysis.probe.loss(outputs.values, {place: other})
        return abs(loss - outputs.loss) / (abs(outputs.loss) or 1)

    is_class = label.dtype.kind != "f" or not change(np.floor(label) + 0.25)
    fault = _no_class(analysis, label, change) if is_class else _out_of_reach(analysis, label)
    broadcast = _broadcast(analysis, label, change)
    if not broadcast:
        return fault
    other_loss = analysis.probe.loss(outputs.other_values)
    ignores_outputs = math.isclose(other_loss, outputs.loss, rel_tol=1e-5)
    return fault if ignores_outputs else broadcast


def _broadcast(analysis: LossAnalysis, label: np.ndarray, change: Change) -> Fault | None:
    """The loss reads the labels, but it makes no difference which sample has which."""
    if label.size % analysis.batch.size:  # some other array that the loss reads
        return None
    shuffled = np.random.RandomState(0).permutation(label.reshape(-1)).reshape(label.shape)
    if (shuffled == label).all() or change(shuffled) > 1e-6 or not change(0 * label) > 1e-4:
        return None
    if change(np.roll(shuffled, 1)) > 1e-6:  # the first order had the same loss by chance
        return None
    return label.size, (
        f"The loss does not pair each label with its own output: labels of shape {label.shape} "
        f"broadcast against an output of shape {analysis.heads[-1].shape}. Give both the same "
        "shape."
    )


def _no_class(analysis: LossAnalysis, label: np.ndarray, change: Change) -> Fault | None:
    """The loss takes the labels as class numbers, and reads one of them as another."""
    low = float(label.min())
    high = float(label.max())
    other_class = 1 if low == 0 else 0
    if not change(0 * label + other_class):  # it does not read them at all
        return None
    if (label % 1).any():
        return high, "The loss takes class numbers, but the labels have fractions, which it drops."
    for value, other in ((high, high - 1), (low, 0)):
        is_outside = value >= analysis.probe.units or value < 0
        if is_outside and not change(np.where(label == value, other, label)):
            return value, (
                f"The labels run from {low:g} to {high:g}, but {analysis.layer} has no unit for "
                f"class {value:g}, which MXNet reads as another without a word. Number the classes "
                "from 0, and give the last layer a unit for each."
            )
    return None


def _out_of_reach(analysis: LossAnalysis, label: np.ndarray) -> Fault | None:
    """Targets that lie beyond the bound of the last activation."""
    margin = 0.05 * np.ptp(label)
    for node, (low, high) in analysis.bounds.items():
        is_outside = label.min() < low - margin or label.max() > high + margin
        if is_outside and math.prod(node.shape) == label.size:
            return float(label.max()), (
                f"The labels run from {label.min():.3g} to {label.max():.3g}, but "
                f"{analysis.names.get(node, node.label)} gives only {low:.3g} to {high:.3g}. "
                "Rescale the labels, or remove that activation."
            )
    return None


def _unbounded_loss(analysis: LossAnalysis, gradients: Values) -> Finding | None:
    """The loss keeps falling, however far the outputs move against their gradient."""

    def loss_at(distance: float) -> float:
        outputs = {node: -distance * np.sign(gradient) for node, gradient in gradients.items()}
        return analysis.probe.loss(outputs)

    near = loss_at(1e3)
    far = loss_at(1e4)
    if not far < 5 * near < 0:
        return None
    message = (
        "The loss has no minimum: it falls for ever as the output grows. Look for labels outside 0 "
        "to 1 in a binary cross-entropy, logits where log-probabilities are expected, a wrong "
        "sign, or the output and the label in each other's place."
    )
    return Finding("bad_label", ERROR, analysis.layer, far, message)


def _nothing_to_learn(analysis: LossAnalysis, outputs: _RandomOutputs) -> Finding | None:
    """The labels differ, and still one constant is the best output for every sample."""
    constant_output, constant = analysis.constant
    if analysis.activations or analysis.probe.has_one_label:
        return None
    gradients = analysis.probe.gradient(constant_output)[1]
    if sum(np.abs(gradient).sum() for gradient in gradients.values()) > 1e-3:
        return None
    # A loss that compares the samples is flat there too, but falls lower from random `outputs`.
    lowest = analysis.probe.floor(outputs.values, -math.inf)
    if not math.isclose(lowest, constant, abs_tol=1e-3 * abs(outputs.loss - constant)):
        return None
    message = (
        "No output has a lower loss than a constant one, so there is nothing to learn. A hinge "
        "loss needs labels of -1 and 1, and a softmax cross-entropy needs a unit for each class."
    )
    return Finding("bad_label", ERROR, analysis.layer, constant, message)


def limited_output(inspection: Inspection) -> Finding | None:
    """A last activation that keeps the loss up, even if each sample chooses its output freely."""
    analysis = inspection.loss_analysis
    if not analysis or analysis.probe.has_one_label:
        return None
    if not analysis.activations or analysis.batch.label is None:
        return None
    node = analysis.activations[-1]
    is_rectifier = bool(node.curve and node.curve.is_rectifier)
    floors = _loss_floors(analysis, is_rectifier)
    if not floors:
        return None
    reached, possible = floors
    name = analysis.names[node]
    message = (
        f"Behind {name}, the loss cannot fall below {reached:.3g}; without it, it "
        f"could reach {possible:.2g}. Remove that {node.activation or node.kind}. Gluon's "
        "cross-entropy losses apply their own softmax or sigmoid."
    )
    # A rectifier that is off for some samples may come on again.
    severity = WARNING if is_rectifier else ERROR
    return Finding("limited_output", severity, name, reached, message)


def _loss_floors(analysis: LossAnalysis, is_rectifier: bool) -> tuple[float, float] | None:
    """The lowest loss with the last activation and without it, or None if the gap is tolerable."""
    constant_output, constant = analysis.constant
    is_clip = is_rectifier and _is_clipped(analysis.free)
    share = limit.MAX_FLOOR_OF_A_CLIP if is_clip else limit.MAX_FLOOR
    reached = analysis.probe.floor(analysis.probe.now, share * constant)
    if not 0 < share * constant < reached:
        return None
    possible = analysis.free.floor(analysis.free.now, -constant)
    if possible < -constant / 100:  # without it the loss has no floor, so it is part of the loss
        return None
    possible = max(possible, 0)
    tolerated = possible + share * (constant - possible)
    if not reached > tolerated > possible:
        return None
    if analysis.activations[-1].kind != "softmax" and not is_rectifier:
        # The descent may only have begun where the activation is saturated.
        reached = min(reached, analysis.probe.floor(constant_output, tolerated))
    return (reached, possible) if reached > tolerated else None


def _is_clipped(free: LossProbe) -> bool:
    """Whether the loss wants most outputs that are zero to be lower still, as with logits."""
    gradients = free.gradient(free.now)[1]
    at_zero = np.concatenate([gradients[node][values == 0] for node, values in free.now.items()])
    return bool(at_zero.size and np.mean(at_zero > 0) > 0.5)


def high_loss(inspection: Inspection) -> Finding | None:
    """An initial loss far above that of the best constant output."""
    analysis = inspection.loss_analysis
    if not analysis or analysis.probe.has_one_label:
        return None
    loss = analysis.trace.loss or 0
    constant_output, constant = analysis.constant
    if not loss > analysis.above_a_constant(0.5):
        return None
    outputs = analysis.probe.now
    needs_bias = all(node.kind != "embedding" for node in outputs) and analysis.is_offset
    offset = max(abs(x.mean() - constant_output[node].mean()) for node, x in outputs.items())
    is_far = needs_bias and offset > limit.FAR_LABELS and not analysis.activations
    if not (is_far or loss > analysis.above_a_constant(limit.HIGH_LOSS)):
        return None
    advice = _high_loss_advice(analysis, needs_bias, offset)
    message = f"The loss starts at {loss:.3g}, where a constant output has {constant:.3g}. {advice}"
    hopeless = is_far or loss > analysis.above_a_constant(limit.HOPELESS_LOSS)
    severity = ERROR if hopeless else WARNING
    return Finding("high_loss", severity, analysis.layer, loss, message)


def _high_loss_advice(analysis: LossAnalysis, needs_bias: bool, offset: float) -> str:
    if needs_bias:
        return (
            f"The labels lie about {offset:.3g} from what {analysis.layer} gives. Initialize that "
            "layer's bias at their level, as mxinit.suggest does with label= and loss=, or "
            "standardize the targets of a regression."
        )
    if all(node.kind == "embedding" for node in analysis.probe.now) and analysis.is_offset:
        return (
            "The output is far from the labels' level, which each row of an embedding has to learn "
            "on its own. Subtract the labels' mean, or add it to the output."
        )
    return f"The output of {analysis.layer} is far from the labels. Try mxinit.suggest."

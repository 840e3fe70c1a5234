"""The checks of the values themselves: the data, and what is not a number."""

from __future__ import annotations

import math

from ...arrays import arrays_in, as_numpy, is_float, root_mean_square
from ...recording.trace import Trace
from ...replica.batch import Batch
from .. import thresholds as limit
from ..findings import ERROR, WARNING, Finding
from ..inspection import Inspection


def non_finite(inspection: Inspection) -> Finding | None:
    """Where NaN or infinity begins: in the data, a parameter, an output, the loss or a gradient."""
    return _non_finite_forward(inspection.trace) or _non_finite_gradient(inspection.trace)


def _non_finite_forward(trace: Trace) -> Finding | None:
    for read in trace.inputs:
        if not math.isfinite(read.rms):
            message = (
                f"The data that {read.layer} reads holds NaN or infinity. Drop or fill those "
                "values."
            )
            return _non_finite_at(read.layer, read.rms, message, "data")
    for param in trace.params:
        if not math.isfinite(param.std):
            message = (
                f"{param.path} holds NaN or infinity. Load an earlier checkpoint, and look for a "
                "bad batch or too high a learning rate in the run that made this one."
            )
            return _non_finite_at(param.layer or param.path, param.std, message)
    for layer in trace.layers:
        if not math.isfinite(layer.std):
            message = (
                f"The output of {layer.name} holds NaN or infinity, so every update would too. If "
                "the signal does not explode before it, look for a root, a logarithm or a division."
            )
            return _non_finite_at(layer.name, layer.std, message)
    if trace.loss is not None and not math.isfinite(trace.loss):
        message = (
            "The loss is NaN or infinite, though the output is finite. Look in the loss for a "
            "root, a logarithm or a division. With from_sigmoid=True, it needs probabilities."
        )
        return _non_finite_at(trace.layers[-1].name, trace.loss, message, "loss")
    return None


def _non_finite_gradient(trace: Trace) -> Finding | None:
    for layer in reversed(trace.layers):
        if layer.grad_std is not None and not math.isfinite(layer.grad_std):
            message = (
                f"The gradient at {layer.name} holds NaN or infinity, so one step would ruin the "
                "weights. Look for a root, a logarithm or a division after it or in the loss."
            )
            return _non_finite_at(layer.name, layer.grad_std, message)
    return None


def _non_finite_at(layer: str, value: float, message: str, source: str = "layer") -> Finding:
    return Finding("non_finite", ERROR, layer, value, message, source=source)


def blank_data(inspection: Inspection) -> Finding | None:
    """Data that is all zeros, or the same for samples whose labels differ."""
    trace = inspection.trace
    batch = inspection.batch
    if batch.is_varied:
        return None
    labels = (as_numpy(x) for x in arrays_in(batch.label) if x.shape[:1] == (batch.size,))
    heads = (layer for layer in trace.layers if layer.is_head)
    # The model may draw noise of its own, or have its samples along another axis.
    are_alike = all(x.signal is not None and x.signal <= 1e-5 * x.std for x in heads)
    if trace.inputs and not any(read.rms for read in trace.inputs):
        fault = "The data is all zeros"
    elif are_alike and any((label != label[0]).any() for label in labels):
        fault = f"All {batch.size} samples are the same, though their labels differ"
    else:
        return None
    message = (
        f"{fault}. Pass a real batch. If this is one, look at how it is loaded: a cast to "
        "integers, for one, turns values between 0 and 1 into 0."
    )
    return Finding("unscaled_input", ERROR, trace.layers[0].name, 0, message)


def unscaled_input(inspection: Inspection) -> Finding | None:
    """Features that are far from unit scale, or from each other's, whatever the weights are."""
    trace = inspection.trace
    batch = inspection.batch
    for read in trace.inputs:
        if read.ratio > limit.MAX_FEATURE_RATIO:
            value = read.ratio
            fault = (
                f"differ in scale by a factor of {value:.3g}; feature {read.largest} is the largest"
            )
        elif read.offset > limit.MAX_OFFSET:
            value = read.offset
            fault = f"have means {read.offset:.3g} times as large as their spread"
        elif _is_off_scale(read.rms) and not (trace[read.layer].feeds_norm or _is_scaled(batch)):
            value = read.rms
            fault = f"have an RMS of {read.rms:.3g}, where about 1 is healthy"
        else:
            continue
        message = (
            f"The features that {read.layer} reads {fault}. No initialization makes up for that, "
            "since a weight's steps grow with its input. Scale the data, each feature to a mean of "
            "0 and a std of 1."
        )
        return Finding("unscaled_input", WARNING, read.layer, value, message)
    return None


def _is_scaled(batch: Batch) -> bool:
    """Whether the data itself is at unit scale, so that any other is the model's own doing."""
    dense = [x for x in arrays_in(batch.inputs) if x.stype == "default" and is_float(x)]
    return bool(dense) and not any(_is_off_scale(root_mean_square(x)) for x in dense)


def _is_off_scale(rms: float) -> bool:
    return 0 < rms < limit.MIN_INPUT or rms > limit.MAX_INPUT

"""Set the scales of a builder from one batch, by running it on the replica."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import replace
from glob import escape
from typing import Any

import numpy as np

from ..arrays import as_numpy, root_mean_square
from ..errors import MxinitError
from ..graph.nodes import Node
from ..initializers.base import arguments_of
from ..initializers.constant import Constant
from ..initializers.gains import gain_value
from ..initializers.orthogonal import Orthogonal
from ..initializers.standardized import Standardized
from ..param import input_glob
from ..recording.features import Features
from ..recording.outputs import project
from ..schemes.rule import Rule
from ..training.loss_probe import LossProbe
from ..training.objective import backward, gradient_of, has_loss_layers
from .builder import SEE_THROUGH, ZERO, SchemeBuilder
from .choices import rounded
from .rescaling import LayerCall, scale_of

_TOLERATED_DRIFT = 4  # in a layer's RMS, before it gets a gain of its own
_MAX_CORRECTION = 100  # a signal that is further off than this was lost, not scaled
_MAX_UNEXPLAINED = 3  # more such gains would only paper over an activation that was missed
_FAR_PRIOR = 4  # an author's bias is replaced if it adds this many times the least loss
#: The initial spread of the output: a share of the targets' spread, or an RMS for logits.
OUTPUT_SHARE = 0.5


def reinitialize(builder: SchemeBuilder) -> None:
    """Initialize the replica with the builder's scheme so far."""
    builder.context.replica.set_weights(builder.context.values(builder.scheme(), 0))


def wake_zeros(builder: SchemeBuilder) -> None:
    """Give each parameter at zero its fallback if it gets no gradient, as before a ReLU."""
    context = builder.context
    fallbacks = builder.fallbacks
    builder.fallbacks = {}
    if not fallbacks:
        return
    reinitialize(builder)
    result = context.replica.run(context.batch, own_loss=False).result
    if not backward(*project(result)):
        return
    for name, fallback in fallbacks.items():
        gradient = gradient_of(context.replica.weights[name])
        if gradient is None or not as_numpy(gradient).any():
            builder.choices[name] = fallback


def standardize_features(builder: SchemeBuilder) -> None:
    """Centre and scale a first dense layer's input, if its features have units of their own."""

    def decide(call: LayerCall) -> dict[str, float]:
        if _is_first_dense_layer(builder, call.node):
            _standardize(builder, call)
        return {}

    if any(_is_first_dense_layer(builder, node) for node in builder.graph.flow):
        builder.context.rescale(decide)


def _is_first_dense_layer(builder: SchemeBuilder, node: Node) -> bool:
    name = node.weight or ""
    is_ours = name in builder.choices and name not in builder.settled and not node.product
    is_first = node not in builder.graph.behind_a_layer
    return is_ours and is_first and node.kind == "dense" and len(builder.calls[name]) == 1


def _standardize(builder: SchemeBuilder, call: LayerCall) -> None:
    node = call.node
    weight = builder.param(node)
    features = Features(call.inputs[0], weight.block_shape()[2])
    if features.are_alike and not features.are_off_centre:
        return
    bias = None if node.bias in builder.settled else node.bias
    mean, scale = features.standardization(centred=bool(bias))
    init = Standardized(builder.choices[weight.name].init, mean, scale)
    builder.choose(weight.name, init, "each feature is scaled, as if the data were standardized")
    if bias:
        builder.choose(bias, Standardized(ZERO, mean), "it centres each feature")


def scale_to_data(builder: SchemeBuilder) -> None:
    """Scale each first layer to the data, and any other whose output is far from what was meant."""
    reinitialize(builder)
    sizes_by_weight = defaultdict(list)
    uses = Counter(node.weight for node in builder.graph.flow if node.weight)
    if max(uses.values(), default=0) > 1:
        for node, size in builder.context.input_sizes().items():
            sizes_by_weight[node.weight].append(size)

    def decide(call: LayerCall) -> dict[str, float]:
        call = _as_all_uses(call, sizes_by_weight[call.node.weight])
        node = call.node
        name = scale_of(node) or ""
        is_first = node not in builder.graph.behind_a_layer
        if node.is_recurrent and is_first and not node.reads_state:
            return _first_recurrent(builder, call)
        if name not in builder.choices or name in builder.settled or node.kind == "embedding":
            return {}
        if is_first:
            return _first_layer(builder, call, name)
        return {} if name in builder.small else _later_layer(builder, call, name)

    builder.context.rescale(decide)


def _as_all_uses(call: LayerCall, sizes: list[float]) -> LayerCall:
    """The first use of a shared weight, as if it read as much as its uses do on average."""
    if len(sizes) < 2:
        return call
    size = math.sqrt(np.mean(np.square(sizes)))
    if not sizes[0]:
        return replace(call, size=size, output=np.array(math.inf))
    factor = size / sizes[0]
    return replace(call, size=call.size * factor, output=call.output * factor)


def _first_recurrent(builder: SchemeBuilder, call: LayerCall) -> dict[str, float]:
    """Scale the input weights of a recurrent layer that reads the data to the RMS of that."""
    name = call.node.weight or ""
    size = call.size
    layer = builder.params[name].layer
    if not size or abs(math.log(size)) < math.log(1.1) or name in builder.settled or not layer:
        return {}
    why = f"{name}: scaled to the data, whose RMS is {size:.3g}"
    place: dict[str, Any] = {"index": layer.index}
    if not builder.context.has_positions:
        place = {"path": escape(builder.params[name].path.rpartition(".")[0]) + "*"}
    rule = Rule(Orthogonal(rounded(1 / size)), name=input_glob(name), why=why, **place)
    builder.extra_rules.insert(0, rule)
    return {name: 1 / size}


def _first_layer(builder: SchemeBuilder, call: LayerCall, name: str) -> dict[str, float]:
    """Scale the weight of a layer that reads the data to the RMS of that."""
    node = call.node
    size = call.size
    if isinstance(builder.choices[name].init, Standardized) or not size:
        return {}
    factor = _unit_response(builder, call, name)
    if not builder.graph.feeds_norm(node):
        factor /= size
    if abs(math.log(factor)) < math.log(1.1):
        return {}
    builder.scale(name, factor, f"scaled to the data, whose RMS is {size:.3g}")
    return {name: factor}


def _unit_response(builder: SchemeBuilder, call: LayerCall, name: str) -> float:
    """The factor that undoes whatever a product does to its weight, such as scaling it."""
    product = call.node.product
    if not product or product.is_plain:
        return 1
    arguments = arguments_of(builder.choices[name].init)
    meant = gain_value(arguments.get("gain", arguments.get("value", 1)))
    operand = as_numpy(call.inputs[product.operand])
    found = root_mean_square(operand[operand != 0]) * math.sqrt(product.fans[0])
    if not 0 < found < math.inf:
        return 1
    factor = meant / found
    return 1 if 0.8 < factor < 1.25 else factor


def _later_layer(builder: SchemeBuilder, call: LayerCall, name: str) -> dict[str, float]:
    """Scale the weight of a layer behind others, if its output is far from the intended RMS."""
    node = call.node
    factor = _unit_response(builder, call, name)
    if factor != 1:
        factor = rounded(factor, 1)
        builder.scale(name, factor, "rescaled for what the layer does to its weight")
    drift = root_mean_square(call.output) * factor / builder.sizes.get(name, 1)
    if drift < math.inf and not builder.graph.feeds_norm(node) and not _is_quiet(builder, node):
        factor *= _correct_drift(builder, node, name, drift)
    return {name: factor} if factor != 1 else {}


def _correct_drift(builder: SchemeBuilder, node: Node, name: str, drift: float) -> float:
    """Undo a large `drift` of a layer's RMS, or note why not. Returns the factor applied."""
    if 1 / _TOLERATED_DRIFT < drift < _TOLERATED_DRIFT:
        return 1
    path = builder.params[name].path
    if node.sources[0].behind(*SEE_THROUGH).kind in ("other", "custom"):
        builder.unexplained.append(path)
    if drift <= 1 / _MAX_CORRECTION:
        note = f"The signal is lost before {path}, and no gain would restore it."
        builder.notes.setdefault("signal", note)
        return 1
    if len(builder.unexplained) > _MAX_UNEXPLAINED:
        note = f"What comes before {path} is not understood, and keeps changing the scale."
        builder.notes.setdefault("signal", note)
        return 1
    correction = 2.0 ** -round(math.log2(drift))
    builder.scale(name, correction, "corrected for the scale of its input on this batch")
    return correction


def _is_quiet(builder: SchemeBuilder, node: Node) -> bool:
    """Whether the layer reads something that was made small on purpose."""
    source = node.sources[0]
    while len(source.sources) == 1 and not source.weight and source.kind != "norm":
        source = source.sources[0]
    names = {param.name for param in source.params_at(1)}
    if not any(name in builder.settled and name not in builder.context.kept for name in names):
        return False
    return not any(source in path for path in builder.graph.main_paths)


def last_layers(builder: SchemeBuilder) -> list[Node]:
    """The layers whose outputs the loss reads, if there is a loss."""
    context = builder.context
    graph = builder.graph
    if not (context.loss or has_loss_layers(context.replica) or context.is_own_loss):
        return []
    branches = {branch.behind("identity", "scale") for branch in graph.branches.values()}
    heads = [n for n in graph.heads if n.weight in builder.calls and n.kind != "embedding"]
    return [node for node in heads if node not in branches and not graph.feeds_norm(node)]


def scale_to_task(builder: SchemeBuilder) -> None:
    """Centre the output on the best constant, with a spread that suits the targets."""
    context = builder.context
    heads = last_layers(builder)
    if not heads:
        return
    reinitialize(builder)
    probe = LossProbe(context.replica, context.batch, context.loss, heads)
    if not probe.now:  # with the new weights, the model calls other layers
        return
    constants, baseline = probe.best_constant()
    if not math.isfinite(baseline):
        raise MxinitError("the loss is NaN or infinite for a constant output: check the labels")
    one_call_each = {node.weight: node for node in probe.now}
    for head in one_call_each.values():
        _scale_head_to_task(builder, probe, head, constants, baseline)


def _scale_head_to_task(
    builder: SchemeBuilder,
    probe: LossProbe,
    head: Node,
    constants: dict[str, np.ndarray],
    baseline: float,
) -> None:
    """Set the weight and bias of one last layer. `baseline` is the loss of the `constants`."""
    constant_outputs = probe.broadcast(constants)
    step, lowest = probe.free_descent(constant_outputs, [head])
    has_targets = False
    spread = 1.0
    if step and lowest < baseline - abs(baseline) / 10:
        has_targets = True
        builder.is_regression = True
        spread = root_mean_square(step[head]) or 1
    prior = _check_prior(builder, probe, head, constants, baseline)
    deviation = probe.now[head] - prior
    factor = spread / (root_mean_square(deviation) or spread)
    # Behind an exponential, say, that spread would cost far more than a squared loss makes it.
    floor = max(lowest, baseline - max(abs(baseline), 1))
    most_loss = baseline + max(OUTPUT_SHARE * (baseline - floor), 0)
    if most_loss > baseline:
        for _ in range(6):
            output = constant_outputs[head] + OUTPUT_SHARE * factor * deviation
            if probe.loss({**constant_outputs, head: output}) > most_loss:
                factor /= 2
    _scale_head(builder, head, factor, has_targets)
    _set_bias(builder, head, constants[head.weight or ""], spread)


def _check_prior(
    builder: SchemeBuilder,
    probe: LossProbe,
    head: Node,
    constants: dict[str, np.ndarray],
    baseline: float,
) -> np.ndarray:
    """Reset a settled bias that is far from the labels. Returns its mean until now, or else 0."""
    bias = head.bias
    if not bias or bias not in builder.settled:
        return np.zeros(1)
    prior = as_numpy(builder.context.replica.weights[bias]).mean(keepdims=True)
    loss = probe.loss(probe.broadcast({**constants, head.weight or "": prior}))
    if loss > baseline + _FAR_PRIOR * abs(baseline) and bias not in builder.context.kept:
        builder.settled.discard(bias)
        builder.choose(bias, ZERO, "its own initializer is far from the labels")
    return prior


def _scale_head(builder: SchemeBuilder, node: Node, factor: float, has_targets: bool) -> None:
    name = scale_of(node)
    is_tied = len({n.kind for n in builder.calls[node.weight or ""]}) > 1
    if name and name not in builder.settled and not is_tied:
        if name in builder.small:
            factor = min(factor, 1 / OUTPUT_SHARE)
        why = "scaled to the targets" if has_targets else "the output starts close to its bias"
        builder.scale(name, OUTPUT_SHARE * factor, why)


def _set_bias(builder: SchemeBuilder, node: Node, constant: np.ndarray, spread: float) -> None:
    bias = _bias_after(builder, node)
    if not bias or bias in builder.settled or np.abs(constant).max() < spread / 50:
        return
    values = np.round(constant, 2 - math.floor(math.log10(spread)))
    why = "the constant output with the least loss"
    earlier = builder.choices.get(bias)
    if earlier and isinstance(earlier.init, Standardized):  # a linear model
        builder.choose(bias, Standardized(Constant(values.squeeze()), earlier.init.mean), why)
    elif len(values) in (1, math.prod(builder.params[bias].sizes)):
        shape = builder.params[bias].sizes if len(values) > 1 else ()
        builder.choose(bias, Constant(values.reshape(shape)), why)


def _bias_after(builder: SchemeBuilder, layer: Node) -> str | None:
    """A layer's bias, which may be added by an operator of its own."""
    after = builder.graph.after(layer, "identity", "reshape")
    if layer.bias or not (after and after.kind == "custom" and "add" in after.op):
        return layer.bias
    added = (source.behind("identity", "reshape") for source in after.inputs)
    return next((source.name for source in added if source.is_param), None)

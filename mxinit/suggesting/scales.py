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
_MOST_CORRECTION = 100  # a signal that is further off than this was lost, not scaled
_MOST_UNEXPLAINED = 3  # more such gains would only paper over an activation that was missed
_FAR_PRIOR = 4  # an author's bias is replaced if it adds this many times the least loss
#: The output starts with this share of the targets' spread, or with this spread for classes.
OUTPUT_SHARE = 0.5


def restart(builder: SchemeBuilder) -> None:
    """Give the replica the builder's weights."""
    builder.context.replica.restart(builder.context.values(builder.scheme(), 0))


def wake_zeros(builder: SchemeBuilder) -> None:
    """A parameter that starts at zero has to get a gradient, which a ReLU after it would block."""
    context, fallbacks, builder.fallbacks = builder.context, builder.fallbacks, {}
    if fallbacks:
        restart(builder)
        if backward(*project(context.replica.run(context.batch, own_loss=False).result)):
            for name, fallback in fallbacks.items():
                slope = gradient_of(context.replica.weights[name])
                if slope is None or not as_numpy(slope).any():
                    builder.choices[name] = fallback


def standardize_features(builder: SchemeBuilder) -> None:
    """Centre and scale a first dense layer's input, if its features have units of their own."""

    def decide(reached: LayerCall) -> dict[str, float]:
        if _is_first_dense_layer(builder, reached.node):
            _standardize(builder, reached)
        return {}

    if any(_is_first_dense_layer(builder, node) for node in builder.graph.flow):
        builder.context.rescale(decide)


def _is_first_dense_layer(builder: SchemeBuilder, node: Node) -> bool:
    name = node.weight or ""
    is_ours = name in builder.choices and name not in builder.settled and not node.product
    is_first = node not in builder.graph.behind_a_layer
    return is_ours and is_first and node.kind == "dense" and len(builder.calls[name]) == 1


def _standardize(builder: SchemeBuilder, reached: LayerCall) -> None:
    node = reached.node
    weight = builder.param(node)
    features = Features(reached.inputs[0], weight.block_shape()[2])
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
    restart(builder)
    sizes_by_weight = defaultdict(list)
    uses = Counter(node.weight for node in builder.graph.flow if node.weight)
    if max(uses.values(), default=0) > 1:
        for node, size in builder.context.input_sizes().items():
            sizes_by_weight[node.weight].append(size)

    def decide(reached: LayerCall) -> dict[str, float]:
        reached = _as_all_uses(reached, sizes_by_weight[reached.node.weight])
        node = reached.node
        name = scale_of(node) or ""
        is_first = node not in builder.graph.behind_a_layer
        if node.is_recurrent and is_first and not node.reads_state:
            return _first_recurrent(builder, reached)
        if name not in builder.choices or name in builder.settled or node.kind == "embedding":
            return {}
        if is_first:
            return _first_layer(builder, reached, name)
        return {} if name in builder.small else _later_layer(builder, reached, name)

    builder.context.rescale(decide)


def _as_all_uses(reached: LayerCall, sizes: list[float]) -> LayerCall:
    """The first use of a shared weight, as if it read as much as its uses do on average."""
    if len(sizes) < 2:
        return reached
    size = math.sqrt(np.mean(np.square(sizes)))
    if not sizes[0]:
        return replace(reached, size=size, output=np.array(math.inf))
    factor = size / sizes[0]
    return replace(reached, size=reached.size * factor, output=reached.output * factor)


def _first_recurrent(builder: SchemeBuilder, reached: LayerCall) -> dict[str, float]:
    name, size = reached.node.weight or "", reached.size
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


def _first_layer(builder: SchemeBuilder, reached: LayerCall, name: str) -> dict[str, float]:
    node, size = reached.node, reached.size
    if isinstance(builder.choices[name].init, Standardized) or not size:
        return {}
    factor = _unit_response(builder, reached, name) / (
        1 if builder.graph.feeds_norm(node) else size
    )
    if abs(math.log(factor)) < math.log(1.1):
        return {}
    builder.scale(name, factor, f"scaled to the data, whose RMS is {size:.3g}")
    return {name: factor}


def _unit_response(builder: SchemeBuilder, reached: LayerCall, name: str) -> float:
    """The factor that undoes whatever a product does to its weight, such as scaling it."""
    product = reached.node.product
    if not product or product.is_plain:
        return 1
    arguments = arguments_of(builder.choices[name].init)
    meant = gain_value(arguments.get("gain", arguments.get("value", 1)))
    operand = as_numpy(reached.inputs[product.operand])
    found = root_mean_square(operand[operand != 0]) * math.sqrt(product.fans[0])
    return meant / found if 0 < found < math.inf and not 0.8 < meant / found < 1.25 else 1


def _later_layer(builder: SchemeBuilder, reached: LayerCall, name: str) -> dict[str, float]:
    factor = _unit_response(builder, reached, name)
    if factor != 1:
        builder.scale(name, rounded(factor, 1), "rescaled for what the layer does to its weight")
        factor = rounded(factor, 1)
    drift = root_mean_square(reached.output) * factor / builder.sizes.get(name, 1)
    if (
        not drift < math.inf
        or builder.graph.feeds_norm(reached.node)
        or _is_quiet(builder, reached.node)
    ):
        return {name: factor} if factor != 1 else {}
    path, before = builder.params[name].path, reached.node.sources[0].behind(*SEE_THROUGH)
    is_off = not 1 / _TOLERATED_DRIFT < drift < _TOLERATED_DRIFT
    builder.unexplained += [path] * (is_off and before.kind in ("other", "custom"))
    if not drift > 1 / _MOST_CORRECTION:
        builder.notes.setdefault(
            "signal", f"The signal is lost before {path}, and no gain would restore it."
        )
    elif is_off and len(builder.unexplained) > _MOST_UNEXPLAINED:
        builder.notes.setdefault(
            "signal",
            f"What comes before {path} is not understood, and keeps changing the scale.",
        )
    elif is_off:
        correction = 2.0 ** -round(math.log2(drift))
        builder.scale(name, correction, "corrected for the scale of its input on this batch")
        factor *= correction
    return {name: factor} if factor != 1 else {}


def _is_quiet(builder: SchemeBuilder, node: Node) -> bool:
    """Whether the layer reads something that was made small on purpose."""
    source = node.sources[0]
    while len(source.sources) == 1 and not source.weight and source.kind != "norm":
        source = source.sources[0]
    names = {param.name for param in source.params_at(1)}
    return any(name in builder.settled and name not in builder.context.kept for name in names) and (
        source not in {n for path in builder.graph.main_paths for n in path}
    )


def last_layers(builder: SchemeBuilder) -> list[Node]:
    """The layers whose outputs the loss reads, if there is a loss."""
    context, graph = builder.context, builder.graph
    if not (context.loss or has_loss_layers(context.replica) or context.is_own_loss):
        return []
    branches = {branch.behind("identity", "scale") for branch in graph.branches.values()}
    heads = [n for n in graph.heads if n.weight in builder.calls and n.kind != "embedding"]
    return [node for node in heads if node not in branches and not graph.feeds_norm(node)]


def scale_to_task(builder: SchemeBuilder) -> None:
    """Start the output at the best constant, with a spread that suits the targets."""
    context, heads = builder.context, last_layers(builder)
    if not heads:
        return
    restart(builder)
    tail = LossProbe(context.replica, context.batch, context.loss, heads)
    if not tail.now:  # under the builder, the model takes another way
        return
    constants, least = tail.best_constant()
    if not math.isfinite(least):
        raise MxinitError("the loss is NaN or infinite for a constant output: check the labels")
    for node in {node.weight: node for node in tail.now}.values():
        step, lowest = tail.free_descent(tail.spread_out(constants), [node])
        step = step if lowest < least - abs(least) / 10 else None
        spread = (root_mean_square(step[node]) if step else 1) or 1
        builder.is_regression |= bool(step)
        prior = np.zeros(1)
        if node.bias and node.bias in builder.settled:
            prior = as_numpy(context.replica.weights[node.bias]).mean(keepdims=True)
            own = tail.loss(tail.spread_out({**constants, node.weight or "": prior}))
            if own > least + _FAR_PRIOR * abs(least) and node.bias not in context.kept:
                builder.settled.discard(node.bias)  # the author's bias is the fault
                builder.choose(node.bias, ZERO, "its own initializer is far from the labels")
        now, level = tail.now[node] - prior, tail.spread_out(constants)
        factor = spread / (root_mean_square(now) or spread)
        # Behind an exponential, say, that spread would cost far more than a squared loss makes it.
        most = least + max(OUTPUT_SHARE * (least - max(lowest, least - max(abs(least), 1))), 0)
        for _ in range(6 if most > least else 0):
            if tail.loss({**level, node: level[node] + OUTPUT_SHARE * factor * now}) > most:
                factor /= 2
        _scale_head(builder, node, factor, bool(step))
        _set_bias(builder, node, constants[node.weight or ""], spread)


def _scale_head(builder: SchemeBuilder, node: Node, factor: float, has_targets: bool) -> None:
    name, is_tied = scale_of(node), len({n.kind for n in builder.calls[node.weight or ""]}) > 1
    if name and name not in builder.settled and not is_tied:
        factor = min(factor, 1 / OUTPUT_SHARE) if name in builder.small else factor
        why = "scaled to the targets" if has_targets else "the output starts close to its bias"
        builder.scale(name, OUTPUT_SHARE * factor, why)


def _set_bias(builder: SchemeBuilder, node: Node, constant: np.ndarray, spread: float) -> None:
    bias = _bias_after(builder, node)
    if not bias or bias in builder.settled or np.abs(constant).max() < spread / 50:
        return
    values = np.round(constant, 2 - math.floor(math.log10(spread)))
    why, earlier = "the constant output with the least loss", builder.choices.get(bias)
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

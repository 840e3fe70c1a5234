"""The formula for each part of a graph. Each recipe amends the choices of those before it."""

from __future__ import annotations

import math

import mxnet as mx
import numpy as np

from ..arrays import standard_deviation
from ..graph.nodes import KINDS, Node, upstream
from ..initializers.base import Initializer
from ..initializers.config import as_initializer
from ..initializers.constant import Constant
from ..initializers.distributions import Normal
from ..initializers.layer_specific import LSTMBias
from ..initializers.orthogonal import Orthogonal
from ..initializers.variance import Kaiming
from ..param import ROLE_VALUES, Param
from ..schemes.rule import Rule
from .builder import ZERO, SchemeBuilder
from .choices import Choice, rounded, scaled
from .rescaling import scale_of
from .scales import OUTPUT_SHARE

_NORMALIZED_GAIN = 0.5  # before a norm layer the scale sets only how fast a weight turns
_NEGLIGIBLE = 0.1  # a residual branch that is to be smaller than this starts at zero
_SMALL, _EXPONENTIAL = 0.1, 1000  # a gain; what a function reaches on the grid if it grows so fast
_MOST_FREQUENT_ROWS = 256  # an alphabet's rows are all updated often, and a vocabulary's are not
_LEAST_SIGMA, _MOST_SIGMA = 0.02, 0.1  # of an embedding with more rows
_LARGEST_HIDDEN_BIAS = 2  # beyond it, the activation that follows hardly sees the signal


def own_initializers(builder: SchemeBuilder) -> None:
    """Keep a pattern or a value that the author chose, such as a prior, unless it stops the signal.

    A random initializer says only how large the weights are, which the other recipes know better.
    """
    main = {node for path in builder.graph.main_paths for node in path}.difference(
        builder.graph.heads
    )
    on_main_path = {s.name for n in main for s in upstream(n.inputs, n.sources) if s.is_param}
    heads = {node.weight for node in builder.graph.heads}
    for name, param in builder.params.items():
        usual = {"zeros": 0, "ones": 1}.get(str(param.own_init), np.nan)
        if (
            param.own_init is None
            or usual == ROLE_VALUES.get(param.role)
            or name in builder.settled
        ):
            continue
        if param.role == "constant" or param.parts or not param.trainable:
            continue
        own, reset = as_initializer(param.own_init), ROLE_VALUES.get(param.role)
        if not param.layer and (own == ZERO or _is_random(own)):
            continue  # it stays unless it turns out to be a table
        if param.layer and _is_a_fault(own, param, name in on_main_path, name in heads):
            if reset is not None:
                builder.choose(name, Constant(reset), "its own initializer would stop the signal")
        elif param.role != "weight" or not _is_random(own):
            builder.settled.add(name)
            builder.own.append(name)
            if own == ZERO:
                why = "from its own zeros it would never get a gradient"
                builder.fallbacks[name] = Choice(Kaiming() if reset is None else Constant(1), why)
    for head in builder.graph.heads:  # a prior holds only behind the weights that were meant for it
        if head.bias in builder.settled and head.weight and builder.param(head).own_init:
            builder.settled.add(head.weight)


def _is_random(init: mx.init.Initializer) -> bool:
    return init.random if isinstance(init, Initializer) else False


def _is_a_fault(own: mx.init.Initializer, param: Param, on_main_path: bool, is_head: bool) -> bool:
    if not isinstance(own, Constant) or np.ptp(own.value):
        return False
    value = float(np.mean(own.value))
    if param.role == "weight" and value:  # equal units stay equal
        return not is_head and param.known and min(param.sizes[:2]) > 1
    if param.role in ("weight", "gamma"):
        return on_main_path and not value
    return on_main_path and param.role in ("bias", "beta") and abs(value) > _LARGEST_HIDDEN_BIAS


def gains(builder: SchemeBuilder) -> None:
    """Give each layer the gain that makes up for the activation before it."""
    for name, (layer, *_) in builder.calls.items():
        if layer.kind == "embedding" or name in builder.settled:
            continue
        activation = builder.activation_before(layer)
        gain, why = 1.0, "it reads a signal of about unit scale"
        if activation:
            gain = activation.curve.gain()
            why = f"its gain makes up for the {activation.activation}"
        after = builder.activation_after(layer)
        if after and after.curve.values.max() > _EXPONENTIAL:
            gain, why = _SMALL * gain, "it feeds an exponential, so it starts small"
            builder.small.add(name)
        if builder.graph.feeds_norm(layer):
            gain, why = _NORMALIZED_GAIN, "a norm layer follows, and smaller weights learn faster"
        init = Kaiming(gain="relu" if abs(gain - 2**0.5) < 1e-3 else rounded(gain))
        builder.choose(name, init if len(builder.params[name].sizes) > 1 else Normal(1), why)
        if layer.product and layer.product.scale not in (name, None):
            builder.choose(layer.product.scale, Constant(rounded(gain)), why)


def embeddings(builder: SchemeBuilder) -> None:
    """Give an embedding, and all that is added to it, the same scale where they meet."""
    layers = [calls[0] for calls in builder.calls.values() if calls[0].kind == "embedding"]
    sizes: dict[Node, float] = {}  # of a sum, if one of its terms is not free to be 1
    for layer in layers:
        sigma = _bound_sigma(builder, layer)
        if sigma is not None:
            sizes[_sum_of(builder, layer)] = sigma * _factor_after(builder, layer) or 1
    why = "the same scale as the rest of the embedding"
    for layer in layers:
        if layer.weight and layer.weight not in {*builder.choices, *builder.settled}:
            sigma = sizes.get(_sum_of(builder, layer), 1) / _factor_after(builder, layer)
            builder.choose(
                layer.weight, Normal(rounded(sigma)), "unit scale" if sigma == 1 else why
            )
    for node in builder.graph.flow:
        for table in _tables_added_by(builder, node) if KINDS.get(node.op) == "add" else ():
            builder.tables.append(table)
            builder.choose(table, Normal(rounded(sizes.get(_sum_of(builder, node), 1))), why)


def _bound_sigma(builder: SchemeBuilder, layer: Node) -> float | None:
    """The std of an embedding that cannot be at unit scale."""
    name, context = layer.weight or "", builder.context
    if name in context.kept:
        return standard_deviation(context.held[name])
    if name in builder.settled:
        return None
    reasons = {}
    if any(call in builder.graph.heads or call.kind != "embedding" for call in builder.calls[name]):
        sigma = OUTPUT_SHARE * builder.params[name].sizes[1] ** -0.5
        reasons[sigma] = "it is a last layer too, so it starts small"
    if _has_rare_rows(builder, name):
        sigma = float(np.clip(context.present_std(name) or 0, _LEAST_SIGMA, _MOST_SIGMA))
        reasons[sigma] = "most rows get too few updates to lose the noise of large values"
        _mark_small_after(builder, layer)
    if not reasons:
        return None
    sigma = min(reasons)
    builder.choose(name, Normal(rounded(sigma, 2)), reasons[sigma])
    return sigma


def _has_rare_rows(builder: SchemeBuilder, name: str) -> bool:
    return builder.params[name].sizes[0] > _MOST_FREQUENT_ROWS


def _mark_small_after(builder: SchemeBuilder, layer: Node) -> None:
    """The layers that read a small signal must not make up for that, up to a norm layer."""
    reached = {layer}
    for node in builder.graph.flow:
        if not node.normalizes and not reached.isdisjoint(node.sources):
            reached.add(node)
    builder.small.update(node.weight for node in reached if node.weight)


def _sum_of(builder: SchemeBuilder, node: Node) -> Node:
    """The last node of the sum that `node` is a term of."""
    while True:
        users = [user for user in builder.graph.users[node] if "_like" not in user.op]
        joins = len(users) == 1 and users[0] not in builder.graph.branches
        if not joins or users[0].kind not in (
            "add",
            "custom",
            "scale",
            "identity",
            "reshape",
            "other",
        ):
            return node
        node = users[0]


def _tables_added_by(builder: SchemeBuilder, add: Node) -> list[str]:
    made = upstream(add.inputs, add.sources)
    if any(KINDS.get(n.op) in ("dense", "conv", "deconv") or "dot" in n.op for n in made):
        return []  # a layer that reads a constant, such as a cell's first state
    found = (node for node in made if node.is_param)
    tables = (builder.params[n.name] for n in found if sum(size > 1 for size in n.shape) > 1)
    taken = {*builder.calls, *builder.settled}
    return [p.name for p in tables if p.role == "weight" and p.trainable and p.name not in taken]


def _factor_after(builder: SchemeBuilder, node: Node) -> float:
    """What the graph multiplies the output of `node` by, such as the root of the width."""
    factor, user = 1.0, builder.graph.after(node, "identity", "reshape")
    while user and user.kind == "scale":
        factor *= abs(user.number("scalar", 1) or 1) ** (-1 if "div" in user.op else 1)
        user = builder.graph.after(user, "identity", "reshape")
    return factor


def multiplied_outputs(builder: SchemeBuilder) -> None:
    """Where two towers' outputs are multiplied, the size of each sets the step of the other.

    So what they read starts with vectors of unit length, and not with values of unit size.
    """
    graph = builder.graph
    towers = {n: {n} for n in graph.heads}
    for node in graph.flow:
        sides = [towers[source] for source in node.sources if source in towers]
        if sides and node not in towers:
            towers[node] = set().union(*sides)
        is_product = node.kind == "multiply" or "dot" in node.op
        if (
            is_product
            and len(sides) == 2
            and not sides[0] & sides[1]
            and not any(s.curve and s.curve.is_gate for s in node.sources)
        ):
            for layer in (x for x in upstream(towers[node]) if x.weight in builder.choices):
                builder.small.add(layer.weight or "")
                if layer.kind == "embedding" and not _has_rare_rows(builder, layer.weight or ""):
                    why = "its tower's output is multiplied with another, so it starts small"
                    builder.choose(
                        layer.weight or "", Normal(rounded(layer.shape[-1] ** -0.5)), why
                    )


def recurrent_layers(builder: SchemeBuilder) -> None:
    """Orthogonal gates keep the state's length, and an open forget gate keeps its memory."""
    recurrent = [p for p in builder.params.values() if p.layer and p.layer.kind == "rnn"]
    if any(param.name not in builder.context.kept for param in recurrent):
        why = "recurrent layers: orthogonal gates keep the length of the state"
        builder.extra_rules.append(Rule(Orthogonal(), layer="rnn", why=why))
    if not any(p.name in builder.settled for p in recurrent if p.role == "bias") and any(
        param.gates == 4 for param in recurrent
    ):
        why = "an LSTM starts out remembering"
        builder.extra_rules.append(Rule(LSTMBias(), layer="rnn", role="bias", why=why))


def residual_branches(builder: SchemeBuilder) -> None:
    """The n branches of a net add up, so each starts at 1 / n of the usual scale."""
    count = len(builder.graph.branches)
    for branch in builder.graph.branches.values():
        end = branch
        while end.kind in ("identity", "scale", "reshape", "activation") and len(end.sources) == 1:
            end = end.sources[0]
        name = _gamma_of(end) if end.kind == "norm" else scale_of(end)
        if not name or name in builder.settled or not builder.params[name].trainable:
            continue
        if builder.graph.only_user(end) is None or not (
            end.kind == "norm" or name in builder.choices
        ):
            continue
        usual = builder.choices[name].init if name in builder.choices else Constant(1)
        why = f"it ends one of {count} residual branches, which start small"
        builder.choose(name, scaled(usual, 1 / count), why)
        builder.settled.add(name)
        if 1 / count < _NEGLIGIBLE:
            builder.fallbacks[name] = builder.choices[name]
            builder.choose(
                name, ZERO, f"it ends one of {count} residual branches, which start at zero"
            )
            # The steps of the branches add up too. Their size is set by the layer before the last
            # (Zhang et al. 2019).
            inner = builder.activation_before(end) if end.weight else None
            layer = (inner or end).sources[0].behind("identity")
            if inner and layer.weight in builder.choices and layer.weight not in builder.settled:
                factor = 1 / math.sqrt(count * _NEGLIGIBLE)
                builder.scale(layer.weight, factor, "smaller, as the branches' steps add up")
                builder.settled.add(layer.weight)


def _gamma_of(norm: Node) -> str | None:
    """The gamma that scales a norm layer's output. An export does not say that one is frozen."""
    fixed = norm.flag("fix_gamma", True) if "BatchNorm" in norm.op else norm.op == "InstanceNorm"
    return next((param.name for param in norm.params_at(1) if not fixed), None)

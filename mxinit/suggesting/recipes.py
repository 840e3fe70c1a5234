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
from .builder import ZERO, SchemeBuilder, is_recurrent
from .choices import Choice, rounded, scaled
from .rescaling import scale_of
from .scales import OUTPUT_SHARE

_NORMALIZED_GAIN = 0.5  # before a norm layer the scale sets only how fast a weight turns
_NEGLIGIBLE = 0.1  # a residual branch that is to be smaller than this starts at zero
_SMALL_GAIN = 0.1  # a factor on the gain of a layer that feeds an exponential
_EXPONENTIAL = 1000  # an activation that exceeds this on the grid counts as an exponential
_MAX_FREQUENT_ROWS = 256  # an alphabet's rows are all updated often, and a vocabulary's are not
# The bounds on the std of an embedding with more rows than that.
_MIN_SIGMA = 0.02
_MAX_SIGMA = 0.1
#: The kinds of node that a term may pass on its way into a sum.
_WITHIN_A_SUM = ("add", "custom", "scale", "identity", "reshape", "other")
#: The kinds of node that may follow the last layer of a residual branch.
_AFTER_A_BRANCH = ("identity", "scale", "reshape", "activation")
_LARGEST_HIDDEN_BIAS = 2  # beyond it, the activation that follows hardly sees the signal


def own_initializers(builder: SchemeBuilder) -> None:
    """Keep a pattern or a value that the author chose, such as a prior, unless it stops the signal.

    A random initializer says only how large the weights are, which the other recipes know better.
    """
    on_main_path = _hidden_parameters_on_main_path(builder)
    heads = {node.weight for node in builder.graph.heads}
    for name, param in builder.params.items():
        if name not in builder.settled and _has_own_initializer(param):
            _keep_or_reset(builder, param, name in on_main_path, name in heads)
    for head in builder.graph.heads:  # a prior holds only behind the weights that were meant for it
        if head.bias in builder.settled and head.weight and builder.param(head).own_init:
            builder.settled.add(head.weight)


def _hidden_parameters_on_main_path(builder: SchemeBuilder) -> set[str]:
    """The names of the parameters that the main paths use, apart from those of the last layers."""
    nodes = {node for path in builder.graph.main_paths for node in path}
    names: set[str] = set()
    for node in nodes.difference(builder.graph.heads):
        names.update(read.name for read in upstream(node.inputs, node.sources) if read.is_param)
    return names


def _has_own_initializer(param: Param) -> bool:
    """Whether a trainable parameter declares an initializer other than its role's default."""
    if param.own_init is None or param.role == "constant" or param.parts or not param.trainable:
        return False
    value = {"zeros": 0, "ones": 1}.get(str(param.own_init))
    return value is None or value != ROLE_VALUES.get(param.role)


def _keep_or_reset(builder: SchemeBuilder, param: Param, on_main_path: bool, is_head: bool) -> None:
    """Keep a parameter's own initializer if it looks deliberate, and replace it if it is faulty."""
    own = as_initializer(param.own_init)
    reset = ROLE_VALUES.get(param.role)
    if not param.layer and (own == ZERO or _is_random(own)):
        return  # it stays unless it turns out to be a table
    if param.layer and _is_a_fault(own, param, on_main_path, is_head):
        if reset is not None:
            builder.choose(param.name, Constant(reset), "its own initializer would stop the signal")
    elif param.role != "weight" or not _is_random(own):
        builder.settled.add(param.name)
        builder.own.append(param.name)
        if own == ZERO:
            fallback = Kaiming() if reset is None else Constant(1)
            why = "from its own zeros it would never get a gradient"
            builder.fallbacks[param.name] = Choice(fallback, why)


def _is_random(init: mx.init.Initializer) -> bool:
    return init.random if isinstance(init, Initializer) else False


def _is_a_fault(own: mx.init.Initializer, param: Param, on_main_path: bool, is_head: bool) -> bool:
    """Whether `own` is a constant that stops the signal, or that makes all units equal."""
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
        gain = 1.0
        why = "it reads a signal of about unit scale"
        if activation:
            gain = activation.curve.gain()
            why = f"its gain makes up for the {activation.activation}"
        after = builder.activation_after(layer)
        if after and after.curve.values.max() > _EXPONENTIAL:
            gain = _SMALL_GAIN * gain
            why = "it feeds an exponential, so it starts small"
            builder.small.add(name)
        if builder.graph.feeds_norm(layer):
            gain = _NORMALIZED_GAIN
            why = "a norm layer follows, and smaller weights learn faster"
        init = Kaiming(gain="relu" if abs(gain - 2**0.5) < 1e-3 else rounded(gain))
        builder.choose(name, init if len(builder.params[name].sizes) > 1 else Normal(1), why)
        if layer.product and layer.product.scale not in (name, None):
            builder.choose(layer.product.scale, Constant(rounded(gain)), why)


def embeddings(builder: SchemeBuilder) -> None:
    """Give an embedding, and all that is added to it, the same scale where they meet."""
    layers = [calls[0] for calls in builder.calls.values() if calls[0].kind == "embedding"]
    sizes: dict[Node, float] = {}  # the RMS of each sum with a term that cannot have unit scale
    for layer in layers:
        sigma = _bound_sigma(builder, layer)
        if sigma is not None:
            sizes[_sum_of(builder, layer)] = sigma * _factor_after(builder, layer) or 1
    why = "the same scale as the rest of the embedding"
    for layer in layers:
        if layer.weight and layer.weight not in {*builder.choices, *builder.settled}:
            sigma = sizes.get(_sum_of(builder, layer), 1) / _factor_after(builder, layer)
            reason = "unit scale" if sigma == 1 else why
            builder.choose(layer.weight, Normal(rounded(sigma)), reason)
    for node in builder.graph.flow:
        if KINDS.get(node.op) == "add":
            for table in _tables_added_by(builder, node):
                builder.tables.append(table)
                sigma = sizes.get(_sum_of(builder, node), 1)
                builder.choose(table, Normal(rounded(sigma)), why)


def _bound_sigma(builder: SchemeBuilder, layer: Node) -> float | None:
    """The std of an embedding that cannot have unit scale, or None. A new one is given that std."""
    name = layer.weight or ""
    context = builder.context
    if name in context.kept:
        return standard_deviation(context.held[name])
    if name in builder.settled:
        return None
    reasons = {}
    if any(call in builder.graph.heads or call.kind != "embedding" for call in builder.calls[name]):
        sigma = OUTPUT_SHARE * builder.params[name].sizes[1] ** -0.5
        reasons[sigma] = "it is a last layer too, so it starts small"
    if _has_rare_rows(builder, name):
        sigma = float(np.clip(context.present_std(name) or 0, _MIN_SIGMA, _MAX_SIGMA))
        reasons[sigma] = "most rows get too few updates to lose the noise of large values"
        _mark_small_after(builder, layer)
    if not reasons:
        return None
    sigma = min(reasons)
    builder.choose(name, Normal(rounded(sigma, 2)), reasons[sigma])
    return sigma


def _has_rare_rows(builder: SchemeBuilder, name: str) -> bool:
    return builder.params[name].sizes[0] > _MAX_FREQUENT_ROWS


def _mark_small_after(builder: SchemeBuilder, layer: Node) -> None:
    """Mark the layers from `layer` up to a norm layer, so that they leave its output small."""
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
        if not joins or users[0].kind not in _WITHIN_A_SUM:
            return node
        node = users[0]


def _tables_added_by(builder: SchemeBuilder, add: Node) -> list[str]:
    """The trainable tables, such as position embeddings, that `add` adds to the signal."""
    made = upstream(add.inputs, add.sources)
    if any(KINDS.get(n.op) in ("dense", "conv", "deconv") or "dot" in n.op for n in made):
        return []  # a layer that reads a constant, such as a cell's first state
    tables = [builder.params[n.name] for n in made if n.is_param and _count_long_axes(n) > 1]
    taken = {*builder.calls, *builder.settled}
    return [p.name for p in tables if p.role == "weight" and p.trainable and p.name not in taken]


def _count_long_axes(node: Node) -> int:
    return sum(size > 1 for size in node.shape)


def _factor_after(builder: SchemeBuilder, node: Node) -> float:
    """What the graph multiplies the output of `node` by, such as the root of the width."""
    factor = 1.0
    user = builder.graph.after(node, "identity", "reshape")
    while user and user.kind == "scale":
        scalar = abs(user.number("scalar", 1) or 1)
        factor *= scalar**-1 if "div" in user.op else scalar
        user = builder.graph.after(user, "identity", "reshape")
    return factor


def multiplied_outputs(builder: SchemeBuilder) -> None:
    """Make two towers small if their outputs are multiplied, as each scales the other's gradient.

    Their embeddings get vectors of unit length, and not values of unit size.
    """
    heads_behind = {head: {head} for head in builder.graph.heads}
    for node in builder.graph.flow:
        sides = [heads_behind[source] for source in node.sources if source in heads_behind]
        if sides and node not in heads_behind:
            heads_behind[node] = set().union(*sides)
        if len(sides) == 2 and sides[0].isdisjoint(sides[1]) and _is_ungated_product(node):
            _make_towers_small(builder, heads_behind[node])


def _is_ungated_product(node: Node) -> bool:
    if node.kind != "multiply" and "dot" not in node.op:
        return False
    return not any(source.curve and source.curve.is_gate for source in node.sources)


def _make_towers_small(builder: SchemeBuilder, heads: set[Node]) -> None:
    for layer in upstream(heads):
        name = layer.weight or ""
        if name not in builder.choices:
            continue
        builder.small.add(name)
        if layer.kind == "embedding" and not _has_rare_rows(builder, name):
            why = "its tower's output is multiplied with another, so it starts small"
            builder.choose(name, Normal(rounded(layer.shape[-1] ** -0.5)), why)


def recurrent_layers(builder: SchemeBuilder) -> None:
    """Give recurrent layers orthogonal weights, and LSTMs an open forget gate."""
    recurrent = [p for p in builder.params.values() if is_recurrent(p)]
    if any(param.name not in builder.context.kept for param in recurrent):
        why = "recurrent layers: orthogonal gates keep the length of the state"
        builder.extra_rules.append(Rule(Orthogonal(), layer="rnn", why=why))
    has_settled_bias = any(p.name in builder.settled for p in recurrent if p.role == "bias")
    has_lstm = any(param.gates == 4 for param in recurrent)
    if has_lstm and not has_settled_bias:
        why = "an LSTM starts out remembering"
        builder.extra_rules.append(Rule(LSTMBias(), layer="rnn", role="bias", why=why))


def residual_branches(builder: SchemeBuilder) -> None:
    """Scale each of a net's n residual branches by 1 / n, since their outputs add up."""
    count = len(builder.graph.branches)
    for branch in builder.graph.branches.values():
        last = _last_layer_of(branch)
        name = _branch_scale(builder, last)
        if not name:
            continue
        usual = builder.choices[name].init if name in builder.choices else Constant(1)
        why = f"it ends one of {count} residual branches, which start small"
        builder.choose(name, scaled(usual, 1 / count), why)
        builder.settled.add(name)
        if 1 / count < _NEGLIGIBLE:
            builder.fallbacks[name] = builder.choices[name]
            why = f"it ends one of {count} residual branches, which start at zero"
            builder.choose(name, ZERO, why)
            _shrink_layer_before(builder, last, count)


def _last_layer_of(branch: Node) -> Node:
    node = branch
    while node.kind in _AFTER_A_BRANCH and len(node.sources) == 1:
        node = node.sources[0]
    return node


def _branch_scale(builder: SchemeBuilder, last: Node) -> str | None:
    """The parameter that scales the branch that ends in `last`, if it may be changed."""
    name = _gamma_of(last) if last.kind == "norm" else scale_of(last)
    if not name or name in builder.settled or not builder.params[name].trainable:
        return None
    if builder.graph.only_user(last) is None:
        return None
    return name if last.kind == "norm" or name in builder.choices else None


def _shrink_layer_before(builder: SchemeBuilder, last: Node, count: int) -> None:
    """Scale down the layer before the last of a branch, which sets the size of the last's updates.

    The updates of all `count` branches add up, as their outputs do (Zhang et al. 2019).
    """
    activation = builder.activation_before(last) if last.weight else None
    if not activation:
        return
    name = activation.sources[0].behind("identity").weight
    if name in builder.choices and name not in builder.settled:
        factor = 1 / math.sqrt(count * _NEGLIGIBLE)
        builder.scale(name, factor, "smaller, as the branches' steps add up")
        builder.settled.add(name)


def _gamma_of(norm: Node) -> str | None:
    """The gamma that scales a norm layer's output. An export does not say that one is frozen."""
    fixed = norm.flag("fix_gamma", True) if "BatchNorm" in norm.op else norm.op == "InstanceNorm"
    if fixed:
        return None
    return next((param.name for param in norm.params_at(1)), None)

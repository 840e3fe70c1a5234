"""Read the layer and role of each parameter from the operators that use it."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..param import RUNNING_ROLES, Layer, Param, is_fused_rnn, on_side, side_of
from .graph import Graph
from .nodes import WEIGHTED, Node, upstream
from .products import mark_product, may_be_product
from .wiring import wiring_of

_GATES = {"lstm": 4, "gru": 3, "rnn_relu": 1, "rnn_tanh": 1}
_NORM_ROLES = ("gamma", "beta", *RUNNING_ROLES)  # in the order of a norm operator's inputs


def measured_graph(outputs: list[Node], params: dict[str, Param], held: dict[str, Any]) -> Graph:
    """The graph of a symbol, with its products measured. `held` has the values of any masks."""
    for node in filter(may_be_product, upstream(outputs)):
        mark_product(node, params, held.get)
    return Graph(outputs)


def read_layers(params: dict[str, Param], graph: Graph, ordered: bool) -> dict[str, Param]:
    """`params` with layers and roles, in graph order. A shared one belongs to its first user."""
    found: dict[str, Param] = {}
    for param in _uses(params, graph, ordered):
        declared = params[param.name]
        if declared.role == "constant" or (param.role == "input" and declared.own_init):
            param = replace(param, role=declared.role)
        found.setdefault(param.name, param)
    for name, param in params.items():
        found.setdefault(name, param)
    if ordered:
        for name, wiring in wiring_of(graph).items():
            found[name] = replace(found[name], wiring=wiring)
    return _with_twins_counted(found, graph)


def _uses(params: dict[str, Param], graph: Graph, ordered: bool) -> Iterator[Param]:
    """Each use of a parameter in graph order, with the layer and the role that it has there."""
    # Products have a count of their own, so that stored `index` rules keep their meaning.
    places: dict[str, int] = {}
    in_layers: set[str | None] = set()
    if any(node.product for node in graph.flow):
        in_layers = {node.weight for node in graph.flow if not node.product}
    for node, index in _layer_indices(graph, ordered):
        if node.product and node.weight not in in_layers:
            place = places.setdefault(node.product.weight, len(places)) if ordered else None
            yield from _in_product(node, params, place)
        else:
            yield from _used_by(node, params, index)


def _layer_indices(graph: Graph, ordered: bool) -> Iterator[tuple[Node, int | None]]:
    """Each operator, with the index of the weighted layer that it is or comes straight from."""
    indices: dict[str, int] = {}
    passed_on: dict[Node, int | None] = {}
    for node in graph.nodes:
        if not node.inputs:
            continue
        index = passed_on.get(node.sources[0]) if len(node.sources) == 1 else None
        if ordered and node.weight and not node.product:
            index = indices.setdefault(node.cell or node.weight, len(indices))
        elif node.kind in WEIGHTED and node.kind != "product":
            index = None
        passed_on[node] = None if node.kind == "norm" else index
        yield node, index


def _with_twins_counted(params: dict[str, Param], graph: Graph) -> dict[str, Param]:
    """Number the weights that share a product or have no layer, since shapes may be deferred."""
    counts: Counter[Any] = Counter()
    for name in dict.fromkeys([*(node.name for node in graph.nodes if node.is_param), *params]):
        param = params.get(name)
        if param and param.role == "weight" and (not param.layer or param.layer.kind == "product"):
            params[name] = replace(param, twin=counts[param.position[:2]])
            counts[param.position[:2]] += 1
    return params


def _used_by(node: Node, params: dict[str, Param], index: int | None) -> Iterator[Param]:
    """The parameters that `node` reads, each with its layer and role."""
    if node.kind == "rnn":
        yield from _fused_rnn(node, _params_at(node, 1, params), index)
        for state in _params_at(node, 2, params) + _params_at(node, 3, params):
            yield replace(state, role="input") if state.name.startswith(node.name) else state
    elif node.kind in WEIGHTED and node.kind != "product":
        yield from _in_weighted_layer(node, params, index)
    elif node.kind == "norm":
        yield from _in_norm(node, params, index)
    elif node.activation == "prelu":
        yield from (replace(param, role="alpha") for param in _params_at(node, 1, params))
    elif node.kind == "loss":
        yield from (replace(param, role="input") for param in _params_at(node, 1, params))


def _params_at(node: Node, position: int, params: dict[str, Param]) -> list[Param]:
    return [params[variable.name] for variable in node.params_at(position)]


def _in_weighted_layer(node: Node, params: dict[str, Param], index: int | None) -> Iterator[Param]:
    weights = _params_at(node, 1, params)
    layer = _weighted_layer(node, weights[0], params, index) if weights else None
    for weight in weights:
        yield weight.placed("weight", layer)
    for bias in _params_at(node, 2, params):
        yield bias.placed("bias", layer)


def _in_norm(node: Node, params: dict[str, Param], index: int | None) -> Iterator[Param]:
    layer = Layer("norm", index)
    learned = _params_at(node, 2, params) or _params_at(node, 1, params)
    is_layer_frozen = any(param.frozen for param in learned)
    for position, role in enumerate(_NORM_ROLES, start=1):
        for param in _params_at(node, position, params):
            # The statistics of a frozen layer are frozen with it.
            frozen = is_layer_frozen if role in RUNNING_ROLES else param.frozen
            yield replace(param, role=role, layer=layer, frozen=frozen)


def _in_product(node: Node, params: dict[str, Param], place: int | None) -> Iterator[Param]:
    assert node.product
    weight = params[node.product.weight]
    layer = Layer(
        "product",
        weight=weight.name,
        weight_shape=weight.shape or (),
        inputs_first=node.product.inputs_first or node.kind == "deconv",
        fans=node.product.fans,
        place=place,
    )
    for name in (weight.name, *node.product.parts):
        yield params[name].placed(params[name].role, layer)
    if node.bias:
        bias = params[node.bias]
        yield bias.placed(bias.role if node.kind == "product" else "bias", layer)


def _weighted_layer(
    node: Node, weight: Param, params: dict[str, Param], index: int | None
) -> Layer:
    layer = Layer(
        node.kind,
        index,
        weight.name,
        weight.shape or (),
        stride=node.sizes("stride"),
        groups=int(node.number("num_group", 1)),
        channels_last=node.attrs.get("layout", "").endswith("C"),
        inputs_first=node.kind == "deconv" or ("dot" in node.op and not node.flag("transpose_b")),
    )
    if not node.cell:
        return layer
    recurrent = params[node.cell].shape or (0, 0)
    projection = params.get(on_side(node.cell, "projection"))
    shape = projection.shape if projection and projection.shape else recurrent
    hidden = shape[-1 if layer.channels_last else 1]
    gates = 1
    if hidden and side_of(weight.name) != "projection":
        gates = recurrent[0] // hidden
    return replace(layer, kind="rnn", gates=gates, hidden=hidden)


def _fused_rnn(node: Node, used: list[Param], index: int | None) -> Iterator[Param]:
    gates = _GATES[node.attrs["mode"]]
    hidden = int(node.number("state_size", 0))

    def describe(param: Param) -> Param:
        stacked = 1 if side_of(param.name) == "projection" else gates
        layer = Layer("rnn", index, gates=stacked, hidden=hidden)
        return replace(param, role="bias" if param.name.endswith("bias") else "weight", layer=layer)

    if len(used) == 1 and used[0].known:
        parts = tuple(map(describe, _unpack(node, used[0], gates, hidden)))
        yield replace(describe(used[0]), parts=parts)
    else:
        yield from map(describe, used)


def _unpack(node: Node, packed: Param, gates: int, hidden: int) -> Iterator[Param]:
    """The pieces of a symbolic RNN's flat vector, in storage order: weights, then biases."""
    rows = gates * hidden
    depth = int(node.number("num_layers", 1))
    sides = "lr" if node.flag("bidirectional") else "l"
    state = int(node.number("projection_size", 0)) or hidden
    weights = {}
    biases = {}
    for level in range(depth):
        for side in sides:
            weights[f"{side}{level}_i2h_weight"] = (rows, state * len(sides) if level else 0)
            weights[f"{side}{level}_h2h_weight"] = (rows, state)
            if node.number("projection_size", 0):
                weights[f"{side}{level}_h2r_weight"] = (state, hidden)
            biases[f"{side}{level}_i2h_bias"] = biases[f"{side}{level}_h2h_bias"] = (rows,)
    rest = packed.sizes[0] - sum(r * c for r, c in weights.values()) - rows * len(biases)
    inputs = rest // (rows * len(sides))

    weight_init = bias_init = packed.own_init
    if is_fused_rnn(str(packed.own_init)):
        settings = json.loads(packed.own_init)[1]
        weight_init = settings["init"]
        forget = json.dumps(["lstmbias", {"forget_bias": settings["forget_bias"]}])
        bias_init = forget if gates == 4 else None
    for piece, shape in {**weights, **biases}.items():
        name = f"{packed.name}.{piece}"
        sizes = tuple(size or inputs for size in shape)
        own_init = weight_init if piece in weights else bias_init
        yield replace(packed, name=name, paths=(name,), shape=sizes, own_init=own_init)

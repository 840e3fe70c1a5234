"""Read the layer and role of each parameter from the operators that use it."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..param import Layer, Param, on_side, side_of
from .graph import Graph
from .nodes import WEIGHTED, Node, upstream
from .products import mark_product, may_be_product
from .wiring import wiring_of

_GATES = {"lstm": 4, "gru": 3, "rnn_relu": 1, "rnn_tanh": 1}
_NORM_ROLES = ("gamma", "beta", "running_mean", "running_var")


def measured_graph(outputs: list[Node], params: dict[str, Param], held: dict[str, Any]) -> Graph:
    """The graph of a symbol, with its products measured. `held` has the values of any masks."""
    for node in filter(may_be_product, upstream(outputs)):
        mark_product(node, params, held.get)
    return Graph(outputs)


def read_layers(params: dict[str, Param], graph: Graph, ordered: bool) -> dict[str, Param]:
    """`params` with layers and roles, in graph order. A shared one belongs to its first user."""
    found: dict[str, Param] = {}
    indices: dict[str, int] = {}
    products: dict[str, int] = {}
    has_products = any(node.product for node in graph.flow)
    in_layers = {n.weight for n in graph.flow if has_products and not n.product}
    feeding: dict[Node, int | None] = {}  # the weighted layer that a node comes straight from
    for node in graph.nodes:
        if not node.inputs:
            feeding[node] = None
            continue
        index = feeding.get(node.sources[0]) if len(node.sources) == 1 else None
        # Products have a count of their own, so that stored `index` rules keep their meaning.
        if ordered and node.weight and not node.product:
            index = indices.setdefault(node.cell or node.weight, len(indices))
        elif node.kind in WEIGHTED and node.kind != "product":
            index = None
        feeding[node] = None if node.kind == "norm" else index
        used = _used_by(node, params, index)
        if node.product and node.weight not in in_layers:
            place = products.setdefault(node.product.weight, len(products)) if ordered else None
            used = _in_product(node, params, place)
        for param in used:
            declared = params[param.name]
            if declared.role == "constant" or (param.role == "input" and declared.own_init):
                param = replace(param, role=declared.role)
            found.setdefault(param.name, param)
    placed = {**found, **{name: param for name, param in params.items() if name not in found}}
    for name, wiring in wiring_of(graph).items() if ordered else ():
        placed[name] = replace(placed[name], wiring=wiring)
    return _with_twins_counted(placed, graph)


def _with_twins_counted(params: dict[str, Param], graph: Graph) -> dict[str, Param]:
    """Tell apart the weights of one product, and those of no layer. Any shape may be deferred."""
    counts: Counter[Any] = Counter()
    for name in dict.fromkeys([*(node.name for node in graph.nodes if node.is_param), *params]):
        param = params.get(name)
        if param and param.role == "weight" and (not param.layer or param.layer.kind == "product"):
            params[name] = replace(param, twin=counts[param.position[:2]])
            counts[param.position[:2]] += 1
    return params


def _used_by(node: Node, params: dict[str, Param], index: int | None) -> Iterator[Param]:
    def at(position: int) -> list[Param]:
        return [params[variable.name] for variable in node.params_at(position)]

    if node.kind == "rnn":
        yield from _fused_rnn(node, at(1), index)
        for state in at(2) + at(3):
            yield replace(state, role="input") if state.name.startswith(node.name) else state
    elif node.kind in WEIGHTED and node.kind != "product":
        layer = _weighted_layer(node, at(1)[0], params, index) if at(1) else None
        yield from (param.placed("weight", layer) for param in at(1))
        yield from (param.placed("bias", layer) for param in at(2))
    elif node.kind == "norm":
        layer, frozen = Layer("norm", index), any(p.frozen for p in at(2) or at(1))
        for position, role in enumerate(_NORM_ROLES, start=1):
            for param in at(position):  # the statistics of a frozen layer are frozen with it
                held = frozen if role.startswith("running") else param.frozen
                yield replace(param, role=role, layer=layer, frozen=held)
    elif node.activation == "prelu":
        yield from (replace(param, role="alpha") for param in at(1))
    elif node.kind == "loss":
        yield from (replace(param, role="input") for param in at(1))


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
    hidden = ((projection and projection.shape) or recurrent)[-1 if layer.channels_last else 1]
    gated = hidden and side_of(weight.name) != "projection"
    return replace(layer, kind="rnn", gates=recurrent[0] // hidden if gated else 1, hidden=hidden)


def _fused_rnn(node: Node, used: list[Param], index: int | None) -> Iterator[Param]:
    gates, hidden = _GATES[node.attrs["mode"]], int(node.number("state_size", 0))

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
    rows, depth = gates * hidden, int(node.number("num_layers", 1))
    sides = "lr" if node.flag("bidirectional") else "l"
    state = int(node.number("projection_size", 0)) or hidden
    weights, biases = {}, {}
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
    if str(packed.own_init).startswith('["fusedrnn"'):
        settings = json.loads(packed.own_init)[1]
        weight_init = settings["init"]
        forget = json.dumps(["lstmbias", {"forget_bias": settings["forget_bias"]}])
        bias_init = forget if gates == 4 else None
    for piece, shape in {**weights, **biases}.items():
        name, sizes = f"{packed.name}.{piece}", tuple(size or inputs for size in shape)
        own_init = weight_init if piece in weights else bias_init
        yield replace(packed, name=name, paths=(name,), shape=sizes, own_init=own_init)

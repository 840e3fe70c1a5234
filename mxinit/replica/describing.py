"""The layer of each parameter, from a model's graph."""

from __future__ import annotations

from dataclasses import replace
from weakref import WeakKeyDictionary

from mxnet import gluon

from ..graph.graph import Graph
from ..graph.layers import measured_graph, read_layers
from ..graph.nodes import Node
from ..graph.symbols import Shapes, graph_pieces, symbolic_graph
from ..model import GluonModel, ModuleModel
from ..param import Param
from .batch import Batch
from .interception import listening
from .replica import Replica

# What a batch has shown of a block, so that `initialize(net, suggest(net, x))` needs no second one.
_seen: WeakKeyDictionary[gluon.Block, dict[str, Param]] = WeakKeyDictionary()


def described(replica: Replica, batch: Batch | None = None) -> dict[str, Param]:
    """Every parameter with its layer, in the order of an export.

    They come from symbols if the model takes them, and otherwise from a pass over `batch`.
    """
    model = replica.model
    if isinstance(model, ModuleModel):
        return model.described()
    assert isinstance(model, GluonModel)
    earlier = _seen.get(model.source, {})
    if batch or earlier.keys() != replica.declared.keys():
        earlier = {}
    copy = replica.blocks.for_symbols()
    params, graph = _shapes_and_graph(replica, copy, batch, earlier)
    found = read_layers(params, graph, ordered=True) if graph else dict(params)
    if earlier:
        found = {name: _recalled(found[name], seen) for name, seen in earlier.items()}
    if any(map(_lacks_a_stock_layer, found.values())):
        _add_layers_of_children(replica, copy, params, found)
    if batch:
        _seen[model.source] = {name: replace(p, own_init=None) for name, p in found.items()}
    return found


def _shapes_and_graph(
    replica: Replica, copy: gluon.Block, batch: Batch | None, earlier: dict[str, Param]
) -> tuple[dict[str, Param], Graph | None]:
    """The parameters with every shape that can be found, and the graph if there is one."""
    outputs, inferred = _called_with_symbols(replica, copy, batch)
    shapes = {name: param.sizes for name, param in earlier.items() if param.known}
    shapes.update(inferred)
    has_all_shapes = all(p.known or name in shapes for name, p in replica.declared.items())
    graph = None
    if batch and not (outputs and has_all_shapes):
        graph = replica.graph if replica.has_run else replica.run(batch).graph
        shapes.update({name: array.shape for name, array in replica.weights.items()})
    params = _with_shapes(replica.declared, shapes)
    if outputs:
        graph = measured_graph(outputs, params, replica.originals)
    return params, graph


def _called_with_symbols(
    replica: Replica, copy: gluon.Block, batch: Batch | None
) -> tuple[list[Node], Shapes]:
    """The block's outputs and the shapes that `batch` implies. Empty if it takes no symbols."""
    assert isinstance(replica.model, GluonModel)
    if batch and not replica.model.takes_symbols:
        return [], {}
    with listening(replica.redirect()):
        symbolic = symbolic_graph(copy, batch.inputs if batch else (), replica.declared)
    return symbolic or ([], {})


def _with_shapes(params: dict[str, Param], shapes: Shapes) -> dict[str, Param]:
    return {
        name: param if param.known else replace(param, shape=shapes.get(name, param.shape))
        for name, param in params.items()
    }


def _lacks_a_stock_layer(param: Param) -> bool:
    """Whether `param` is a weight with no layer, or only with a measured product."""
    return param.role == "weight" and (not param.layer or bool(param.layer.fans))


def _add_layers_of_children(
    replica: Replica, copy: gluon.Block, params: dict[str, Param], found: dict[str, Param]
) -> None:
    """Complete `found` from the child blocks: a layer that no pass reached still has a kind."""
    with listening(replica.redirect()):
        pieces = measured_graph(graph_pieces(copy, params), params, replica.originals)
    for name, param in read_layers(params, pieces, ordered=False).items():
        layer = found[name].layer
        if param.layer and not layer:
            found[name] = param
        elif param.layer and layer and layer.fans:  # stored rules select it by that kind
            found[name] = replace(found[name], layer=replace(layer, made_as=param.layer.kind))


def _recalled(param: Param, seen: Param) -> Param:
    """`param`, with what an earlier batch has `seen` of it unless it has a numbered layer."""
    if param.layer and (param.layer.index is not None or param.layer.place is not None):
        return param
    return replace(param, role=seen.role, layer=seen.layer, wiring=seen.wiring)

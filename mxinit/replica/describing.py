"""The layer of each parameter, from a model's graph."""

from __future__ import annotations

from dataclasses import replace
from weakref import WeakKeyDictionary

from mxnet import gluon

from ..graph.graph import Graph
from ..graph.layers import measured_graph, read_layers
from ..graph.symbols import graph_pieces, symbolic_graph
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
    model, params = replica.model, replica.declared
    if isinstance(model, ModuleModel):
        return model.described()
    assert isinstance(model, GluonModel)
    earlier = _seen.get(model.source, {})
    earlier = earlier if earlier.keys() == params.keys() and not batch else {}
    copy, symbolic = replica.blocks.for_symbols(), None
    if not batch or model.takes_symbols:
        with listening(replica.redirect()):
            symbolic = symbolic_graph(copy, batch.inputs if batch else (), params)
    outputs, inferred = symbolic or ([], {})
    shapes = {**{name: p.shape for name, p in earlier.items() if p.known}, **inferred}
    graph: Graph | None = None
    if batch and not (outputs and all(p.known or n in shapes for n, p in params.items())):
        graph = replica.graph if replica.has_run else replica.run(batch).graph
        shapes.update({name: array.shape for name, array in replica.weights.items()})
    params = {
        n: p if p.known else replace(p, shape=shapes.get(n, p.shape)) for n, p in params.items()
    }
    graph = measured_graph(outputs, params, replica.originals) if outputs else graph
    found = read_layers(params, graph, ordered=True) if graph else dict(params)
    found = {name: _recalled(found[name], seen) for name, seen in earlier.items()} or found
    if any(p.role == "weight" and (not p.layer or p.layer.fans) for p in found.values()):
        # Layers that the pass did not reach still have a kind, though no index.
        with listening(replica.redirect()):
            pieces = measured_graph(graph_pieces(copy, params), params, replica.originals)
        for name, param in read_layers(params, pieces, False).items():
            layer = found[name].layer
            if param.layer and not layer:
                found[name] = param
            elif param.layer and layer and layer.fans:  # stored rules select it by that kind
                found[name] = replace(found[name], layer=replace(layer, made_as=param.layer.kind))
    if batch:
        _seen[model.source] = {name: replace(p, own_init=None) for name, p in found.items()}
    return found


def _recalled(param: Param, seen: Param) -> Param:
    has_place = param.layer and (param.layer.index, param.layer.place) != (None, None)
    return (
        param if has_place else replace(param, role=seen.role, layer=seen.layer, wiring=seen.wiring)
    )

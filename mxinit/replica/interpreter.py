"""Run a symbol, of a Module or a SymbolBlock: node by node through a Capture, or as a whole."""

from __future__ import annotations

import json
import operator
from collections.abc import Callable, Collection
from functools import cache, partial
from typing import Any

import mxnet as mx
from mxnet.ndarray import NDArray

from ..arrays import arrays_in
from ..errors import MxinitError
from ..graph.nodes import KINDS, Node, Operator, evaluate, to_json
from ..graph.operators import dtype_on, is_annotation, runnable, without_dropout
from .capture import Capture


class SymbolRunner:
    """Runs a symbol on arrays. The parameters in `sparse` get row-sparse gradients."""

    def __init__(
        self, symbol: mx.sym.Symbol, sparse: Collection[str], ctx: mx.Context, is_alone: bool
    ) -> None:
        self._symbol = symbol
        self._sparse = sparse
        self._ctx = ctx
        # A static plan holds its memory, which would add up over buckets.
        self._is_static = is_alone and not sparse
        self._names: list[str] = []
        self._weights: list[Any] = []
        self._whole: Any = None

    def __call__(
        self, inputs: dict[str, NDArray], weight: Callable[[str], Any], capture: Capture | None
    ) -> list[NDArray]:
        """The outputs. `weight` gives a parameter by name, or None if there is none.

        Without a `capture`, MXNet runs the whole graph as it does in training.
        """
        if capture:
            return _interpret(self._symbol, inputs, weight, capture, self._sparse)
        if not self._names:
            self._symbol = trainable(self._symbol, inputs, self._ctx, self._sparse)
            self._names = self._symbol.list_inputs()
        arrays = [inputs[name] if name in inputs else weight(name) for name in self._names]
        places = [place for place, name in enumerate(self._names) if name not in inputs]
        weights = [arrays[place] for place in places]
        # A CachedOp silently computes wrong results if it is given other arrays for its weights.
        if not self._whole or any(map(operator.is_not, weights, self._weights)):
            flags: list[Any] = [(key, self._is_static) for key in ("static_alloc", "static_shape")]
            data = [place for place, name in enumerate(self._names) if name in inputs]
            flags += [("param_indices", places), ("data_indices", data)]
            self._whole = mx.nd.CachedOp(self._symbol, flags)
            self._weights = weights
        return arrays_in(self._whole(*arrays))


def _interpret(
    symbol: mx.sym.Symbol,
    inputs: dict[str, NDArray],
    weight: Callable[[str], NDArray | None],
    capture: Capture,
    sparse: Collection[str],
) -> list[NDArray]:
    """The outputs of `symbol`. `weight` gives a parameter by name, or None if there is none.

    A loss operator such as SoftmaxOutput is skipped where its label is not among `inputs`.
    """
    graph = json.loads(to_json(symbol))
    entries = graph["nodes"]
    shapes = cache(partial(_output_shapes, symbol, inputs))
    nodes: list[Node] = []
    run: Operator
    for position, entry in enumerate(entries):
        _make_dense(entry, entries, sparse)
        if entry["op"] == "null":
            sources = []
            run = partial(_variable, entry["name"], inputs, weight)
        elif _lacks_label(entry, entries, inputs):
            sources = entry["inputs"][:1]
            run = list  # passes its input on
        else:
            attrs = {k: v for k, v in entry.get("attrs", {}).items() if not is_annotation(k)}
            sources = entry["inputs"]
            if not sources and "shape" in attrs:
                # A recurrent layer's first state leaves its batch size to shape inference.
                attrs["shape"] = str(shapes().get(position, attrs["shape"]))
            whole = _control_flow(entry) if "subgraphs" in entry else None
            name = entry["name"].removesuffix("_fwd")
            run = partial(capture.call, entry["op"], attrs, name=name, run=whole)
        ports = [source[1] for source in sources]
        source_nodes = [nodes[source[0]] for source in sources]
        nodes.append(Node("", "", {}, source_nodes, ports, operator=run))
    return evaluate([(nodes[head[0]], head[1]) for head in graph["heads"]], {}, {})


def _variable(
    name: str, inputs: dict[str, NDArray], weight: Callable[[str], NDArray | None], _: Any
) -> list[NDArray]:
    found = inputs[name] if name in inputs else weight(name)
    if found is None:
        raise MxinitError(f"the model needs a value for its input {name!r}")
    return [found]


def trainable(
    symbol: mx.sym.Symbol, inputs: Collection[str], ctx: mx.Context, sparse: Collection[str] = ()
) -> mx.sym.Symbol:
    """A copy of `symbol` for MXNet to train as a whole, with dense weights and any batch size.

    It keeps its dropout, and skips a loss operator whose label is not among `inputs`.
    """
    graph = json.loads(to_json(symbol))
    for entry in graph["nodes"]:
        _make_dense(entry, graph["nodes"], sparse)
        attrs = entry["attrs"] = runnable(entry["op"], entry.get("attrs", {}), ctx)
        attrs.pop("__shape__", None)  # batches have any size
        if attrs.get("__dtype__") == "2" and dtype_on("float16", ctx) != "float16":
            del attrs["__dtype__"]
        if _lacks_label(entry, graph["nodes"], inputs):
            entry.update(op="_copy", attrs={}, inputs=entry["inputs"][:1])
    return mx.sym.load_json(json.dumps(graph, ensure_ascii=False))


def _make_dense(entry: dict[str, Any], nodes: list[Any], sparse: Collection[str]) -> None:
    """A replica holds weights as dense arrays. Those in `sparse` still get sparse gradients."""
    entry["op"] = entry["op"].replace("_contrib_SparseEmbedding", "Embedding")
    for key in ("sparse_grad", "deterministic", "__storage_type__"):
        entry.get("attrs", {}).pop(key, None)
    if entry["op"] == "Embedding" and nodes[entry["inputs"][1][0]]["name"] in sparse:
        entry["attrs"]["sparse_grad"] = "True"


def _lacks_label(entry: dict[str, Any], nodes: list[Any], inputs: Collection[str]) -> bool:
    if KINDS.get(entry["op"]) != "loss" or len(entry["inputs"]) < 2:
        return False
    label = nodes[entry["inputs"][1][0]]
    while label["inputs"]:
        label = nodes[label["inputs"][0][0]]
    return label["name"] not in inputs


def _output_shapes(symbol: mx.sym.Symbol, inputs: dict[str, NDArray]) -> dict[int, tuple[int, ...]]:
    """The shapes of the operators that have no inputs, by node position."""
    graph = json.loads(to_json(symbol))
    made = [i for i, n in enumerate(graph["nodes"]) if n["op"] != "null" and not n["inputs"]]
    graph["heads"] += [[position, 0, 0] for position in made]
    widened = mx.sym.load_json(json.dumps(graph, ensure_ascii=False))
    known = {name: inputs[name].shape for name in widened.list_inputs() if name in inputs}
    shapes = widened.infer_shape_partial(**known)[1][-len(made) :]
    return {position: shape for position, shape in zip(made, shapes) if shape}


def _control_flow(entry: dict[str, Any]) -> Operator:
    """A function that runs a control-flow operator, as a graph, since it cannot be invoked."""
    count = len(entry["inputs"])
    variables = [{"op": "null", "name": f"input{i}", "inputs": []} for i in range(count)]
    node = {**_entry_without_dropout(entry), "inputs": [[i, 0, 0] for i in range(count)]}
    graph = {
        "nodes": [*variables, node],
        "arg_nodes": list(range(count)),
        "heads": [[count, i, 0] for i in range(int(entry["attrs"]["num_outputs"]))],
        "attrs": {"mxnet_version": ["int", 10901]},
    }
    cached = mx.nd.CachedOp(mx.sym.load_json(json.dumps(graph, ensure_ascii=False)))

    def run(inputs: list[NDArray]) -> list[NDArray]:
        outputs = cached(*inputs)
        return outputs if isinstance(outputs, list) else [outputs]

    return run


def _entry_without_dropout(entry: dict[str, Any]) -> dict[str, Any]:
    """A copy of a node's JSON entry, with dropout turned off in it and in its bodies."""
    copy = {**entry, "attrs": without_dropout(entry["op"], entry.get("attrs", {}))}
    if entry.get("subgraphs"):
        copy["subgraphs"] = [
            {**body, "nodes": [_entry_without_dropout(node) for node in body["nodes"]]}
            for body in entry["subgraphs"]
        ]
    return copy

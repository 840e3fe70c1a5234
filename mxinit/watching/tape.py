"""Write down one pass of a Gluon loop, so that a replica can run it again as a model and a loss."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet.ndarray import NDArray

from ..arrays import arrays_in, classic, in_this_mode, map_arrays
from ..diagnosis.sample import Sample
from ..graph.nodes import KINDS, Node, Operator, evaluate, to_json, upstream
from ..graph.operators import dtype_on
from ..model.gluon import blocks_in
from ..replica.capture import view_again
from ..replica.interception import VIEWS, listening
from ..replica.redirect import op_name

Output = tuple[Node, int]  # of a node, by its port


class Tape:
    """A graph of the operators, the views, and the calls of blocks that no other block has called.

    Only an array's handle holds its node, so the tape forgets what MXNet's own graph forgets.
    Arrays that come from outside the pass are copied.
    """

    def __init__(self) -> None:
        #: Whether the loop has drawn a choice from the net's probabilities.
        self.draws_from_an_output = False
        self._handles: WeakValueDictionary[int, Any] = WeakValueDictionary()  # that have a node
        # For the node of a block: that block, and its arguments with placeholders for the arrays.
        self._blocks: WeakKeyDictionary[Node, tuple[gluon.Block, Any]] = WeakKeyDictionary()
        self._port_counts: WeakKeyDictionary[Node, int] = WeakKeyDictionary()

    def close(self) -> None:
        """Let go of the graph, though the user keeps some of its arrays."""
        for handle in list(self._handles.values()):
            del handle.taped
        self._handles.clear()

    def _source(self, array: Any, may_be_weight: bool = True) -> Output:
        if hasattr(getattr(array, "handle", None), "taped"):
            return array.handle.taped
        with listening(None), mx.autograd.pause():
            is_weight = may_be_weight and array.grad is not None  # as a penalty reads one
            return Node(
                "null", "", is_param=is_weight, value=array if is_weight else array.copy()
            ), 0

    def _add(
        self, op: str, attrs: dict[str, str], run: Operator, sources: list[Output], handles: Any
    ) -> Node:
        node = Node(op, "", attrs, [node for node, _ in sources], [port for _, port in sources])
        node.operator = lambda inputs: list(map(in_this_mode, run(inputs)))
        for port, handle in enumerate(handles):
            handle.taped = node, port
            self._handles[id(handle)] = handle
        self._port_counts[node] = len(handles)
        return node

    def operator(self, run: Callable[..., Any], *args: Any) -> Any:
        """Run an operator, and write it down. One that reads only data just makes more of that."""
        op, inputs, keys, values, _, is_np, _ = args
        depends = any(hasattr(x.handle, "taped") or x.grad is not None for x in inputs)
        sources = [self._source(array) for array in inputs] if depends else []
        result = run(*args)
        outputs = arrays_in(result)
        if sources and outputs:
            name = op_name(op)
            self.draws_from_an_output |= name.endswith("multinomial")
            again = partial(_operator_again, op, list(keys), list(values), is_np)
            if name == "_copyto":  # as `astype` does it, into an array of the new type
                again = partial(_cast_again, outputs[0].dtype)
            attrs = dict(zip(keys, map(str, values)))
            self._add(name, attrs, again, sources, [array.handle for array in outputs])
        return result

    def view(self, make: Callable[..., Any], *args: Any) -> Any:
        """Make a view, and write it down. What is detached counts as data."""
        status = make(*args)
        if hasattr(args[0], "taped") and VIEWS[make.__name__] != "BlockGrad":
            again = partial(view_again, make, args[1:-1])
            self._add(make.__name__, {}, again, [args[0].taped], [args[-1]._obj])
        return status

    def block(self, block: gluon.Block, args: tuple[Any, ...], call: Callable[[], Any]) -> Any:
        """Call a block, and write it down."""
        sources = [self._source(array, may_be_weight=False) for array in arrays_in(args)]
        form = _placeholders(args)
        result = call()

        def again(inputs: list[Any]) -> list[Any]:
            return arrays_in(block(*_filled(form, inputs)))

        handles = [array.handle for array in arrays_in(result) if isinstance(array, NDArray)]
        node = self._add(f"block {type(block).__name__}", {}, again, sources, handles)
        self._blocks[node] = block, form
        return result

    def sample(self, heads: list[NDArray], is_loss: bool) -> Sample | None:
        """The way to `heads`: up to the last layers as a model, and from there as its loss."""
        ends = [self._source(head) for head in heads]
        calls = _calls(upstream(node for node, _ in ends))
        blocks = {node: self._blocks[node][0] for node in calls if node in self._blocks}
        body = self._body(calls, blocks)
        if not body:
            return None
        in_body = set(body)
        rest = [node for node in calls if node not in in_body]
        model, inputs, outputs = self._as_model(body, rest, ends)
        labels = _outside_of(rest)
        finish = partial(_run, [*outputs, *((node, 0) for node in labels)], ends)
        loss = (lambda *given: finish(*arrays_in(given))) if is_loss else None
        sample = Sample(model, inputs, [node.value for node in labels] or None, loss)
        sample.structure = tuple(node.op for node in calls)
        sample.runs_user_code = "Custom" in sample.structure or not _are_stock(blocks.values())
        return sample

    def _as_model(
        self, body: list[Node], rest: list[Node], ends: list[Output]
    ) -> tuple[gluon.Block, Any, list[Output]]:
        """A block that runs `body`, its arguments, and which outputs it returns."""
        data = _outside_of(body)
        arrays = [node.value for node in data]
        if len(body) == 1 and data == body[0].inputs:
            block, form = self._blocks[body[0]]
            ports = range(self._port_counts[body[0]])
            return block, _filled(form, arrays), [(body[0], port) for port in ports]
        read = list(ends)
        for node in rest:
            read += zip(node.inputs, node.ports)
        in_body = set(body)
        outputs = [output for output in dict.fromkeys(read) if output[0] in in_body]
        children = (self._blocks[node][0] for node in body if node in self._blocks)
        replay = _Replay(children, partial(_run, [(node, 0) for node in data], outputs))
        return replay, arrays, outputs

    def _body(self, calls: list[Node], blocks: dict[Node, gluon.Block]) -> list[Node]:
        """The calls that make up the model. An activation before a Loss block is its last."""
        layers = [node for node, block in blocks.items() if has_parameters(block)]
        losses = (node for node, block in blocks.items() if isinstance(block, gluon.loss.Loss))
        before_a_loss = upstream(node.inputs[0] for node in losses)
        activations = [node for node in before_a_loss if node.kind in ("activation", "softmax")]
        needed = set(upstream([*layers, *activations])) if layers else set()
        return [node for node in calls if node in needed]


def _calls(nodes: list[Node]) -> list[Node]:
    return [node for node in nodes if node.operator]


def _outside_of(calls: list[Node]) -> list[Node]:
    """The arrays that they read from outside the pass, other than weights."""
    sources = (source for node in calls for source in node.inputs)
    return [source for source in sources if not source.operator and not source.is_param]


def _run(given: Sequence[Output], wanted: Sequence[Output], *arrays: Any) -> list[Any]:
    values: dict[Node, dict[int, Any]] = {}
    for (node, port), array in zip(given, arrays):
        values.setdefault(node, {})[port] = array
    return evaluate(wanted, values, {})


class _Replay(gluon.Block):
    """Blocks that the user's loop calls one after another."""

    is_replay = True

    def __init__(self, blocks: Iterable[gluon.Block], run: Callable[..., Any]) -> None:
        super().__init__(prefix="")
        self._run = lambda *inputs: run(*inputs)  # a copy of this block shares a function
        for block in dict.fromkeys(blocks):
            self.register_child(block, block.name if block.name not in self._children else None)

    def forward(self, *inputs: Any) -> Any:
        return self._run(*inputs)


def has_parameters(block: gluon.Block) -> bool:
    """Whether it or a block inside it has any."""
    return any(child.params.keys() for child in blocks_in(block))


def _are_stock(blocks: Iterable[gluon.Block]) -> bool:
    return all(_is_stock(inner) for block in blocks for inner in blocks_in(block))


def _is_stock(block: gluon.Block) -> bool:
    """Whether running it runs no code but MXNet's and ours."""
    if isinstance(block, (gluon.nn.Lambda, gluon.nn.HybridLambda)):
        return False
    if isinstance(block, gluon.SymbolBlock) and has_custom_operator(block._cached_graph[1]):
        return False
    methods = block.forward, getattr(block, "hybrid_forward", block.forward)
    return all(str(method.__module__).startswith(("mxnet.", "mxinit.")) for method in methods)


def has_custom_operator(symbol: mx.sym.Symbol) -> bool:
    """Whether it has an operator that is written in Python."""
    return any(node["op"] == "Custom" for node in json.loads(to_json(symbol))["nodes"])


def hides_its_loss(head: NDArray, block: gluon.Block | None) -> bool:
    """Whether `head` comes from an operator that makes its own gradient, perhaps inside `block`."""
    symbols = [mx.autograd.get_symbol(head), *getattr(block, "_cached_graph", ())[1:]]
    for graph in (json.loads(to_json(symbol)) for symbol in symbols):
        op = graph["nodes"][graph["heads"][0][0]]["op"]
        if "CachedOp" not in op:
            return op == "Custom" or (KINDS.get(op) == "loss" and "Output" in op)
    return False


def _operator_again(
    op: int, keys: list[str], values: list[Any], is_np: bool, inputs: list[Any]
) -> Any:
    return mx.nd.register._imperative_invoke(op, inputs, keys, values, None, is_np, True)


def _cast_again(dtype: Any, inputs: list[Any]) -> list[Any]:
    return [mx.nd.cast(classic(inputs[0]), dtype_on(dtype, inputs[0].ctx))]


def _placeholders(nested: Any) -> Any:
    return map_arrays(lambda _: np.empty(0), nested)


def _filled(form: Any, arrays: list[Any]) -> Any:
    left = iter(arrays)
    return map_arrays(lambda _: next(left), form)

"""Get the graph of a Gluon block: from symbols where it allows that, or by running it."""

from __future__ import annotations

import inspect
import json
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import mxnet as mx
from mxnet import gluon
from mxnet.gluon.block import _regroup
from mxnet.gluon.rnn.rnn_layer import _RNNLayer
from mxnet.gluon.utils import shape_is_known
from mxnet.ndarray import NDArray

from .arrays import arrays_in, in_this_mode, leaves, map_arrays
from .graph import WEIGHTED, Node, from_json, to_json
from .interpreter import interpret
from .tracing import Tracer

Shapes = dict[str, tuple[int, ...]]


def blocks_in(block: gluon.Block) -> list[gluon.Block]:
    """`block` and all blocks below it, each once."""
    found: dict[gluon.Block, None] = {}
    block.apply(lambda child: found.setdefault(child))
    return list(found)


@contextmanager
def restored(objects: Iterable[Any]) -> Iterator[None]:
    """Put back every attribute of `objects` afterwards."""
    saved = [(vars(item), dict(vars(item))) for item in objects]
    try:
        yield
    finally:
        for attributes, before in saved:
            attributes.clear()
            attributes.update(before)


@contextmanager
def _unobserved(blocks: list[gluon.Block]) -> Iterator[None]:
    """Call `blocks` without a trace of it: no hooks, no attributes kept, no layer numbers used."""
    with restored(blocks), mx.name.NameManager():
        for block in blocks:
            vars(block).update(_forward_hooks=OrderedDict(), _forward_pre_hooks=OrderedDict())
        yield


def symbolic_graph(block: gluon.Block, data: Sequence[Any]) -> tuple[list[Node], Shapes] | None:
    """The outputs of `block` and the shapes that `data` implies. None if it takes no symbols."""
    blocks, params = blocks_in(block), dict(block.collect_params().items())
    if not all(isinstance(b, (gluon.HybridBlock, gluon.nn.Sequential)) for b in blocks):
        return None
    numbers, known = count(), {}

    def variable(like: Any = None, name: str = "", **settings: Any) -> mx.sym.Symbol:
        made = mx.sym.var(name or f"mxinit_input{next(numbers)}", **settings)
        if like is not None:
            known[made.name] = like.shape
        return in_this_mode(made)

    with _unobserved(blocks), restored(params.values()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for child in blocks:
            if isinstance(child, gluon.SymbolBlock):  # in NumPy mode, a call rewires its graph
                variables, saved = child._cached_graph
                child._cached_graph = variables, in_this_mode(mx.sym.load_json(to_json(saved)))
        for name, param in params.items():
            param._var = variable(name=name, shape=param.shape)
        try:
            inputs = map_arrays(variable, data) if data else _guess_inputs(block, variable)
            results = [r for r in leaves(block(*inputs)) if isinstance(r, mx.sym.Symbol)]
            symbol = mx.sym.Group([result.as_nd_ndarray() for result in results])
            shapes = inferred_shapes(symbol, known) if data else {}
        except Exception:  # user code may do anything when it meets a symbol
            return None
    return from_json(json.loads(to_json(symbol)), params), shapes


def inferred_shapes(symbol: mx.sym.Symbol, known: Shapes) -> Shapes:
    """The shapes of those variables that follow from the `known` ones."""
    given = {name: known[name] for name in symbol.list_inputs() if name in known}
    arguments, _, states = symbol.infer_shape_partial(**given)
    names = symbol.list_arguments() + symbol.list_auxiliary_states()
    return {n: s for n, s in zip(names, arguments + states) if s and min(s) > 0}


def _guess_inputs(block: gluon.Block, variable: Callable[[], mx.sym.Symbol]) -> list[Any]:
    if isinstance(block, gluon.SymbolBlock):
        return _regroup([variable() for _ in block._cached_graph[0]], block._in_format)
    if isinstance(block, gluon.rnn.RecurrentCell):
        return [variable(), [variable() for _ in block.state_info()]]
    if isinstance(block, _RNNLayer):
        return [variable(), None, variable() if block._use_sequence_length else None]
    if not isinstance(block, gluon.HybridBlock):
        return [variable()]
    arguments = list(inspect.signature(block.hybrid_forward).parameters.values())[1:]
    return [
        variable()
        for argument in arguments
        if argument.kind is argument.POSITIONAL_OR_KEYWORD
        and argument.default is argument.empty
        and argument.name not in block._reg_params
    ]


def graph_pieces(block: gluon.Block) -> list[Node]:
    """The outputs of the largest parts of `block` that take symbols, in no particular order."""
    pieces = []
    for child in block._children.values():
        graph = symbolic_graph(child, ()) if len(child.collect_params().keys()) else ([], {})
        pieces += graph[0] if graph else graph_pieces(child)
    return pieces


def run_eagerly(block: gluon.Block, inputs: list[Any], tracer: Tracer) -> Any:
    """Call `block` with no cached graph in between, so that `tracer` sees each operator."""
    stack: list[gluon.Block] = []

    def tracked(child: gluon.Block, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        stack.append(child)
        try:
            return forward(*args, **kwargs)
        finally:
            stack.pop()

    def name_for(node: Node) -> str:
        owner = next((b.name for b in reversed(stack) if b.name), "")
        current = stack[-1] if stack else block
        if isinstance(current, gluon.rnn.RecurrentCell):
            weights = node.params_at(1) if node.kind in WEIGHTED else []
            if weights:
                return weights[0].name.removesuffix("_weight")
        elif current.name and (not current._children or node.kind in WEIGHTED):
            return current.name
        return f"{owner}_{node.activation or node.kind}".lstrip("_")

    blocks = blocks_in(block)
    tracer.name_for = name_for
    with _unobserved(blocks):
        for child in blocks:
            changes = {"forward": partial(tracked, child, child.forward)}
            if isinstance(child, gluon.SymbolBlock):
                changes["_call_cached_op"] = partial(_run_symbol_block, child, tracer)
            vars(child).update(changes, _active=False)
        return block(*inputs)


def _run_symbol_block(block: gluon.SymbolBlock, tracer: Tracer, *args: Any) -> Any:
    variables, symbol = block._cached_graph
    arrays, params = arrays_in(args), block.params
    assert len(arrays) == len(variables), f"it takes {len(variables)} inputs, not {len(arrays)}"
    inputs = {variable.name: array for variable, array in zip(variables, arrays)}
    shapes: Shapes = {}

    def weight(name: str) -> NDArray:
        if not shape_is_known(params[name].shape):
            shapes.update(
                shapes or inferred_shapes(symbol, {n: x.shape for n, x in inputs.items()})
            )
            assert name in shapes, f"the shape of {name} does not follow from it"
            params[name].shape = shapes[name]
        return params[name].data()

    with tracer.aside():
        outputs = interpret(symbol, inputs, weight, tracer)
    return _regroup(list(map(in_this_mode, outputs)), block._out_format)

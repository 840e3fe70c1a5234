"""The graph of a Gluon block from symbols, which needs neither weights nor a forward pass."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import mxnet as mx
from mxnet import gluon
from mxnet.gluon.block import _regroup
from mxnet.gluon.rnn.rnn_layer import _RNNLayer

from ..arrays import in_this_mode, leaves, map_arrays
from .nodes import Node, from_json, to_json

Shapes = dict[str, tuple[int, ...]]
NEEDED = inspect.Parameter.empty


def symbolic_graph(
    block: gluon.Block, data: Sequence[Any], params: dict[str, Any]
) -> tuple[list[Node], Shapes] | None:
    """The outputs of `block` and the shapes that `data` implies. None if it takes no symbols.

    This sets attributes, so `block` has to be a replica's.
    """
    numbers = count()
    known: Shapes = {}

    def variable(like: Any = None) -> mx.sym.Symbol:
        made = mx.sym.var(f"mxinit_input{next(numbers)}")
        if like is not None:
            known[made.name] = like.shape
        return in_this_mode(made)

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
    return [variable() for _ in range(input_count(block))]


def input_names(block: gluon.Block) -> dict[str, Any]:
    """The arguments of the block's forward pass, each with its default or else with `NEEDED`."""
    if isinstance(block, gluon.SymbolBlock):
        return {variable.name: NEEDED for variable in block._cached_graph[0]}
    if isinstance(block, gluon.HybridBlock):
        arguments = list(inspect.signature(block.hybrid_forward).parameters.values())[1:]  # no F
    else:
        arguments = list(inspect.signature(block.forward).parameters.values())
    return {
        argument.name: argument.default
        for argument in arguments
        if argument.kind is argument.POSITIONAL_OR_KEYWORD
        and argument.name not in block._reg_params
    }


def input_count(block: gluon.Block) -> int:
    """How many arguments the block has to be given."""
    return sum(default is NEEDED for default in input_names(block).values()) or 1


def graph_pieces(block: gluon.Block, params: dict[str, Any]) -> list[Node]:
    """The outputs of the largest parts of `block` that take symbols, in no particular order."""
    if isinstance(block, gluon.contrib.nn.SparseEmbedding):  # Gluon's one layer that takes none
        weight = Node("null", block.weight.name, is_param=True)
        return [Node("Embedding", block.name, {}, [Node("null", ""), weight])]
    pieces = []
    for child in block._children.values():
        if not child.collect_params().keys():
            continue
        graph = symbolic_graph(child, (), params)
        pieces += graph[0] if graph else graph_pieces(child, params)
    return pieces

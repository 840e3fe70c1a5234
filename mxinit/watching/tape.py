"""Write down one pass of a Gluon loop, so that a replica can run it again as a model and a loss."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet.ndarray import NDArray

from ..arrays import arrays_in, classic, in_this_mode, map_arrays
from ..diagnosis.sample import Sample
from ..graph.nodes import KINDS, Node, to_json
from ..graph.operators import dtype_on
from ..model.gluon import blocks_in
from ..replica.capture import view_again
from ..replica.interception import VIEWS, listening
from ..replica.redirect import op_name

_slots = itertools.count()
_FEW_ENTRIES = 16


@dataclass(eq=False)
class _Entry:
    """An operator, a view, or the call of a block that no other block has called."""

    name: str
    run: Callable[[list[Any]], list[Any]]
    inputs: list[int]
    outputs: list[int]
    block: gluon.Block | None = None
    arguments: Any = None  # of a block, with placeholders for the arrays
    is_activation: bool = False  # or a softmax


class Tape:
    """Arrays are known by slots. Those that come from outside the pass are copied."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._first = next(_slots)
        self._outside: dict[int, Any] = {}
        self._weights: dict[int, NDArray] = {}  # that an operator reads, as a penalty does
        self._alive: WeakValueDictionary[int, Any] = WeakValueDictionary()  # the handles
        self._next_pruning = _FEW_ENTRIES
        #: Whether the loop has drawn a choice from the net's probabilities.
        self.draws_from_an_output = False

    def _slot(self, array: Any, may_be_weight: bool = True) -> int:
        slot = getattr(getattr(array, "handle", None), "slot", -1)
        if slot < self._first:
            slot = next(_slots)
            with listening(None), mx.autograd.pause():
                if may_be_weight and array.grad is not None:
                    self._weights[slot] = array
                else:
                    self._outside[slot] = array.copy()
        return slot

    def _add(
        self, name: str, run: Any, inputs: list[int], handles: Iterable[Any], *block: Any
    ) -> None:
        outputs = []
        for handle in handles:
            handle.slot = next(_slots)
            outputs.append(handle.slot)
            self._alive[handle.slot] = handle
        self._entries.append(_Entry(name, run, inputs, outputs, *block))

    def _prune(self) -> None:
        """Forget what leads to no array that still exists, as MXNet does with its own graph."""
        if len(self._entries) < self._next_pruning:
            return
        self._entries = _leading_to(list(self._alive), self._entries)
        read = {slot for entry in self._entries for slot in entry.inputs}
        self._outside = {slot: x for slot, x in self._outside.items() if slot in read}
        self._weights = {slot: x for slot, x in self._weights.items() if slot in read}
        self._next_pruning = 2 * len(self._entries) + _FEW_ENTRIES

    def operator(self, run: Callable[..., Any], *args: Any) -> Any:
        """Run an operator, and write it down. One that reads only data just makes more of that."""
        op, inputs, keys, values, out, is_np, _ = args
        self._prune()
        slots = [self._slot(x) for x in inputs] if self._depends(inputs) else None
        result = run(*args)
        if slots and arrays_in(result):
            self.draws_from_an_output |= op_name(op).endswith("multinomial")
            again = partial(_operator_again, op, list(keys), list(values), is_np)
            if op_name(op) == "_copyto":  # as `astype` does it, into an array of the new type
                again = partial(_cast_again, arrays_in(result)[0].dtype)
            self._add(op_name(op), again, slots, (x.handle for x in arrays_in(result)))
            node = Node(op_name(op), "", dict(zip(keys, map(str, values))), [Node("null", "")])
            self._entries[-1].is_activation = node.kind in ("activation", "softmax")
        return result

    def _depends(self, inputs: Sequence[NDArray]) -> bool:
        return any(
            getattr(x.handle, "slot", -1) >= self._first or x.grad is not None for x in inputs
        )

    def view(self, make: Callable[..., Any], *args: Any) -> Any:
        """Make a view, and write it down. What is detached counts as data."""
        status, slot = make(*args), getattr(args[0], "slot", -1)
        if slot >= self._first and VIEWS[make.__name__] != "BlockGrad":
            self._add(make.__name__, partial(view_again, make, args[1:-1]), [slot], [args[-1]._obj])
        return status

    def block(self, block: gluon.Block, args: tuple[Any, ...], call: Callable[[], Any]) -> Any:
        """Call a block, and write it down."""
        self._prune()
        slots, form = [self._slot(x, False) for x in arrays_in(args)], _placeholders(args)
        result = call()
        again = lambda inputs: arrays_in(block(*_filled(form, inputs)))  # noqa: E731
        self._add(
            type(block).__name__, again, slots, (x.handle for x in arrays_in(result)), block, form
        )
        return result

    def sample(self, heads: list[NDArray], is_loss: bool) -> Sample | None:
        """The way to `heads`: up to the last layers as a model, and from there as its loss."""
        ends = [self._slot(head) for head in heads]
        needed = _leading_to(ends, self._entries)
        layers = [e for e in needed if e.block is not None and has_parameters(e.block)]
        if not layers:
            return None
        # An activation between the layers and a Loss block is the model's last.
        fed = [e.inputs[0] for e in needed if isinstance(e.block, gluon.loss.Loss)]
        last = [entry for entry in _leading_to(fed, needed) if entry.is_activation]
        body = _leading_to([slot for entry in layers + last for slot in entry.outputs], needed)
        rest = [entry for entry in needed if entry not in set(body)]
        data, labels = (self._outside_of(part) for part in (body, rest))
        if len(body) == 1 and not any(slot in self._weights for slot in body[0].inputs):
            model, made = body[0].block, body[0].outputs
            inputs = _filled(body[0].arguments, [self._outside[slot] for slot in body[0].inputs])
        else:
            read = {*ends, *(slot for entry in rest for slot in entry.inputs)}
            made = [slot for entry in body for slot in entry.outputs if slot in read]
            model = _Replay(body, partial(_replay, body, self._weights, data, made))
            inputs = [self._outside[slot] for slot in data]
        finish = partial(_replay, rest, self._weights, made + labels, ends)
        loss = (lambda *given: finish(*arrays_in(given))) if is_loss else None
        label = [self._outside[slot] for slot in labels] or None
        structure = tuple(entry.name for entry in needed)
        blocks = [entry.block for entry in needed if entry.block is not None]
        is_stock = all(_is_stock(inner) for block in blocks for inner in blocks_in(block))
        runs_user_code = "Custom" in structure or not is_stock
        return Sample(
            model, inputs, label, loss, structure=structure, runs_user_code=runs_user_code
        )

    def _outside_of(self, entries: list[_Entry]) -> list[int]:
        return [slot for entry in entries for slot in entry.inputs if slot in self._outside]


class _Replay(gluon.Block):
    """Blocks that the user's loop calls one after another."""

    is_replay = True

    def __init__(self, entries: list[_Entry], run: Callable[..., Any]) -> None:
        super().__init__(prefix="")
        self._run = lambda *inputs: run(*inputs)  # a copy of this block shares a function
        for block in dict.fromkeys(entry.block for entry in entries if entry.block is not None):
            self.register_child(block, block.name if block.name not in self._children else None)

    def forward(self, *inputs: Any) -> Any:
        return self._run(*inputs)


def has_parameters(block: gluon.Block) -> bool:
    """Whether it or a block inside it has any."""
    return any(child.params.keys() for child in blocks_in(block))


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


def _leading_to(slots: list[int], entries: list[_Entry]) -> list[_Entry]:
    wanted, found = set(slots), []
    for entry in reversed(entries):
        if not wanted.isdisjoint(entry.outputs):
            wanted.update(entry.inputs)
            found.append(entry)
    return found[::-1]


def _replay(
    entries: list[_Entry],
    weights: dict[int, Any],
    given: list[int],
    wanted: list[int],
    *arrays: Any,
) -> list[Any]:
    values = {**weights, **dict(zip(given, arrays))}
    for entry in entries:
        outputs = entry.run([values[slot] for slot in entry.inputs])
        values.update(zip(entry.outputs, map(in_this_mode, outputs)))
    return [values[slot] for slot in wanted]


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

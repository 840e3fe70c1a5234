"""Run a model one operator at a time, on copies of its weights, and build its graph.

Gluon's hooks miss functional operators and everything inside a cached graph. Every imperative
operator, though, goes through one function in `mxnet.ndarray.register`, so a Tracer stands in for
that function while the model runs. Symbols reach the same Tracer through `interpreter`.
"""

from __future__ import annotations

import ctypes
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.base import _LIB, _is_np_op, check_call
from mxnet.ndarray import NDArray, register

from ..errors import MxinitError
from .arrays import classic, in_this_mode, invoke, op_handle, to_mxnet
from .graph import Node

Operator = Callable[[list[NDArray]], list[NDArray]]
# Called for each operator, with its inputs and the means to run it. Returns the outputs.
Visitor = Callable[[Node, list[NDArray], Operator], list[NDArray]]

_one_trace_at_a_time = threading.RLock()


def just_run(node: Node, inputs: list[NDArray], run: Operator) -> list[NDArray]:
    """The visitor that changes nothing."""
    return run(inputs)


class Tracer:
    """One forward pass. `weights` holds the copies that stood in for the parameters."""

    def __init__(self, visit: Visitor, ctx: mx.Context) -> None:
        self.ctx = ctx
        self.weights: dict[str, NDArray] = {}
        self.name_for: Callable[[Node], str] = lambda node: node.op
        self._visit = visit
        self._thread: int | None = None  # whose operators are being traced right now
        self._by_identity: dict[int, tuple[NDArray, Node]] = {}
        self._by_autograd_name: dict[str, Node] = {}
        self._name_counts: Counter[str] = Counter()
        self._noise = np.random.RandomState(0)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Trace this thread's operators, in training mode so that BatchNorm sees the batch."""
        with _one_trace_at_a_time, mx.autograd.record(train_mode=True):
            previous, register._imperative_invoke = register._imperative_invoke, self._intercept
            self._thread = threading.get_ident()
            try:
                yield
            finally:
                register._imperative_invoke = previous

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Leave the operators run inside out of the trace."""
        thread, self._thread = self._thread, None
        try:
            yield
        finally:
            self._thread = thread

    def variable(self, name: str, values: NDArray, is_param: bool = False) -> NDArray:
        """A private dense copy of `values`, entered in the graph as an input or a parameter."""
        with self.aside(), mx.autograd.pause():
            copy = classic(values).copyto(self.ctx)
            copy = copy if copy.stype == "default" else copy.tostype("default")
            if copy.dtype == np.float16 and self.ctx.device_type != "gpu":
                copy = copy.astype("float32")  # MXNet has no float16 layers on the CPU
            copy = in_this_mode(copy)
        # Marked so that autograd knows it; no gradient is computed for it.
        mx.autograd.mark_variables(copy, copy.detach(), "null")
        self._remember(copy, Node("null", name, is_param=is_param, shape=copy.shape), True)
        if is_param:
            self.weights[name] = copy
        return copy

    def call(
        self,
        op: str,
        attrs: dict[str, str],
        inputs: list[NDArray],
        name: str = "",
        run: Operator | None = None,
    ) -> list[NDArray]:
        """Add an operator to the graph, and let the visitor run it."""
        with self.aside():
            node = Node(op, name, attrs, [self.node_of(array) for array in inputs])
            node.name = name or self.name_for(node)
            if node.kind not in ("other", "identity", "reshape"):
                self._name_counts[node.name] += 1
                count = self._name_counts[node.name]
                node.name += f"#{count}" if count > 1 else ""
            outputs = self._visit(node, inputs, run or self._operator(op, attrs))
            node.shape = outputs[0].shape
            for output in outputs:
                self._remember(output, node, bool(inputs) and mx.autograd.is_recording())
            return outputs

    def node_of(self, array: NDArray) -> Node:
        """The node that made `array`. One from outside the trace counts as an input."""
        if id(array) in self._by_identity:
            return self._by_identity[id(array)][1]
        # Reshapes and slices bypass the operator path, but autograd has seen them.
        history = _history(array)
        return self._node_from_history(history) if history is not None else Node("null", "")

    def _node_from_history(self, history: mx.sym.Symbol) -> Node:
        if history.name not in self._by_autograd_name:
            children = history.get_children()
            inputs = [] if children is None else list(map(self._node_from_history, children))
            op = "null" if not inputs else "Reshape" if history.attr("shape") else "view"
            shape = Node(op, "", history.list_attr()).sizes("shape")
            self._by_autograd_name[history.name] = Node(op, "", {}, inputs, shape=shape)
        return self._by_autograd_name[history.name]

    def _remember(self, array: NDArray, node: Node, recorded: bool) -> None:
        self._by_identity[id(array)] = (array, node)  # holding the array keeps its id unique
        history = _history(array) if recorded else None
        if history is not None:
            self._by_autograd_name[history.name] = node

    def _intercept(
        self, handle: int, inputs: Any, keys: Any, values: Any, out: Any, is_np: bool, as_list: bool
    ) -> Any:
        # `x /= 255` is fine on real data, but autograd refuses it on our marked copy.
        in_place = bool(inputs) and out is inputs[0] and mx.autograd.is_recording()
        in_place = in_place and is_recorded(out)
        if threading.get_ident() != self._thread or (out is not None and not in_place):
            return invoke(handle, inputs, keys, values, out, is_np, as_list)
        outputs = self.call(_op_name(handle), dict(zip(keys, map(str, values))), list(inputs))
        outputs = [self._as_class(output, is_np) for output in outputs]
        if in_place:
            out.handle, outputs[0].handle = outputs[0].handle, out.handle
            self._by_identity[id(out)] = (out, self.node_of(outputs[0]))
            return out
        return outputs if as_list or len(outputs) > 1 else outputs[0]

    def _as_class(self, array: NDArray, is_np: bool) -> NDArray:
        converted = array.as_np_ndarray() if is_np else classic(array)
        self._by_identity[id(converted)] = (converted, self.node_of(array))
        return converted

    def _operator(self, op: str, attrs: dict[str, str]) -> Operator:
        if op in _NOISE:
            return lambda inputs: [self._draw(op, attrs, inputs)]
        attrs = without_noise(op, attrs)
        keys, values = list(attrs), list(attrs.values())
        handle, is_np = op_handle(op), _is_np_op(op)
        return lambda inputs: invoke(handle, inputs, keys, values, None, is_np, True)

    def _draw(self, op: str, attrs: dict[str, str], inputs: list[NDArray]) -> NDArray:
        """Noise from a private generator: MXNet's cannot be put back once it has advanced."""
        draw, names = _NOISE[op]
        node = Node(op, "", attrs)
        given = [array.asnumpy() for array in inputs]
        shape = node.sizes("size" if op.startswith("_npi") else "shape")
        if op.endswith("_like"):
            shape = given.pop().shape
        elif op.startswith("_sample"):  # `shape` draws for each of the given parameters
            given, shape = [g[(..., *[None] * len(shape))] for g in given], given[0].shape + shape
        settings = [
            given.pop(0) if given and attrs.get(name, "None") == "None" else node.number(name, i)
            for i, name in enumerate(names)
        ]
        noise = np.asarray(getattr(self._noise, draw)(*settings, size=shape or None))
        dtype = attrs.get("dtype", "None").replace("None", "float32")
        return to_mxnet(noise.astype(dtype), self.ctx)


_NOISE = {
    op: (draw, ("mu", "sigma") if op == "_sample_normal" else names)
    for draw, names in {"normal": ("loc", "scale"), "uniform": ("low", "high")}.items()
    for op in (f"_random_{draw}", f"_random_{draw}_like", f"_sample_{draw}", f"_npi_{draw}")
}


def without_noise(op: str, attrs: dict[str, str]) -> dict[str, str]:
    """Attributes with which dropout draws nothing from MXNet's generator. Refuses RReLU."""
    if attrs.get("act_type") == "rrelu":
        raise MxinitError(
            "MXNet 1.9.1 crashes when it runs act_type='rrelu' in training mode: "
            "use act_type='leaky', with the mean of the two bounds as its slope"
        )
    return {**attrs, "p": "0"} if op in ("Dropout", "RNN") else attrs


def is_recorded(array: NDArray) -> bool:
    """Whether autograd can differentiate `array`."""
    return _history(array) is not None


def _history(array: NDArray) -> mx.sym.Symbol | None:
    try:
        return mx.autograd.get_symbol(array)
    except mx.MXNetError:
        return None


@cache
def _op_name(handle: int) -> str:
    name = ctypes.c_char_p()
    check_call(_LIB.MXSymbolGetAtomicSymbolName(ctypes.c_void_p(handle), ctypes.byref(name)))
    return (name.value or b"").decode()

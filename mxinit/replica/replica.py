"""A private copy of a model, on which everything that mxinit measures is run."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..arrays import (
    allocate,
    arrays_in,
    as_numpy,
    copies_of,
    form_of,
    in_this_mode,
    is_float,
    to_mxnet,
)
from ..errors import MxinitError, cause
from ..graph.activations import mark_activations
from ..graph.graph import Graph
from ..graph.nodes import Node, upstream
from ..graph.operators import computes_in
from ..graph.products import mark_product
from ..model.model import Model
from ..param import ROLE_VALUES, Param, role_from_name
from ..sampling import Distribution
from .batch import Batch
from .capture import Capture, Redirect, Visitor, just_run
from .interception import install_stand_ins, listening, remove_stand_ins


@dataclass(frozen=True)
class Pass:
    """A finished forward pass."""

    result: Any  # as the model returned it
    batch: Batch  # the copy that it ran on
    calls: list[Node]  # in call order
    graph: Graph


class Replica(ABC):
    """Use it as a context manager, inside a function that is `in_worker`.

    `weights` are copied from the model as they are needed. With `improvise`, random ones stand in
    for any that are missing, zero or not finite, so that a model which cannot run still shows its
    graph. `graph` is captured by the first pass, and later passes visit the same nodes.
    """

    may_change_its_batch = True  # in place, as the user's code is free to
    reseeds = True  # before each pass, which takes as long as the pass of a small net

    def __init__(self, model: Model, improvise: bool = False) -> None:
        self.model, self.ctx, self.improvise = model, model.context(), improvise
        self.declared = model.declared()
        self.weights: dict[str, NDArray] = {}
        self._originals: dict[str, NDArray] = {}
        self._names: dict[int, str] = {}  # of the model's own arrays, by the ids of their handles
        self._variables: dict[str, Node] = {}
        self._first: tuple[list[Node], Graph] | None = None
        floats = (p.dtype for p in self.declared.values() if p.dtype.kind == "f")
        self.dtypes = list(dict.fromkeys(map(self.dtype_for, floats))) or [np.dtype("float32")]

    def __enter__(self) -> Replica:
        install_stand_ins(self)
        return self

    def __exit__(self, *_: object) -> None:
        remove_stand_ins(self)
        # Blocks are full of reference cycles, so the arrays would wait for the garbage collector.
        self.weights, self._originals, self._first = {}, {}, None

    @abstractmethod
    def batch(self, data: Sequence[Any], label: Any = None) -> Batch:
        """The user's data and labels as the model takes them."""

    @abstractmethod
    def describe(self, batch: Batch | None = None) -> tuple[dict[str, Param], Graph]:
        """Every parameter with its layer, and the graph that says so, as an export has it."""

    @abstractmethod
    def multipliers(self, name: str) -> tuple[float, float]:
        """The factors on a parameter's rate and on its weight decay."""

    @abstractmethod
    def _run(self, batch: Batch, capture: Capture, own_loss: bool) -> Any:
        """Call the model one operator at a time. Its loss layers count only with `own_loss`."""

    @abstractmethod
    def _run_whole(self, batch: Batch, own_loss: bool, compiled: bool) -> Any:
        """Call the model as training does."""

    def _gradient_stype(self, name: str) -> str:
        return "default"

    def _twin(self, block: Any) -> Any:
        """The block to call in the place of `block`."""
        return block

    @property
    def graph(self) -> Graph:
        """The graph of the first pass."""
        assert self._first
        return self._first[1]

    def dtype_for(self, dtype: Any) -> np.dtype:
        """The dtype in which the replica holds values of `dtype`."""
        dtype = np.dtype(dtype)
        return dtype if computes_in(dtype, self.ctx) else np.dtype("float32")

    def weight(self, name: str, shape: tuple[int, ...]) -> NDArray:
        """The replica's array for a parameter."""
        if name not in self.weights:
            with listening(None), mx.autograd.pause():
                self.load({name: self._start_of(name, shape)})
        return self.weights[name]

    def _start_of(self, name: str, shape: tuple[int, ...] | None) -> NDArray:
        param, own = self.declared[name], self._originals.get(name)
        if not self.improvise:
            if own is None:
                raise MxinitError(self._no_values(param))
            return own
        if own is not None and (not param.trainable or _is_usable(own)):
            return own
        role, shape = role_from_name(name), shape if own is None else own.shape
        assert shape is not None
        values = np.full(shape, ROLE_VALUES.get(role, 1), param.dtype)
        if role == "weight" and param.role != "constant" and param.dtype.kind == "f":
            Distribution(math.prod(shape[1:]) ** -0.5).fill(values, name.encode())
        return to_mxnet(values)

    def _no_values(self, param: Param) -> str:
        return (
            f"{param.path} has no values yet: initialize the model first. "
            "mxinit.initialize(model, init, data) fills only the parameters that have none"
        )

    def load(self, values: dict[str, NDArray]) -> None:
        """Give parameters dense copies of `values`."""
        learning, buffers = [], []
        for name, copy in zip(values, copies_of(list(values.values()), self.ctx)):
            form = shape, dtype, ctx = form_of(copy)
            if dtype != self.dtype_for(self.declared[name].dtype):
                copy = copy.astype(self.dtype_for(self.declared[name].dtype))
                form = form_of(copy)
            copy = self.weights[name] = in_this_mode(copy)
            if name not in self._variables:
                self._variables[name] = Node("null", name, is_param=True, shape=shape)
            copy.handle.source, copy.handle.form = (self._variables[name], 0), form
            if self.declared[name].trainable and is_float(copy):
                stype = self._gradient_stype(name)
                dense = stype == "default"
                learning.append(copy)
                buffers.append(allocate(form) if dense else mx.nd.zeros(shape, ctx, form[1], stype))
        make_variables(learning, buffers)

    @contextmanager
    def holding(self, values: dict[str, NDArray]) -> Iterator[None]:
        """Give some parameters copies of `values` for a while."""
        before, self.weights = self.weights, dict(self.weights)
        try:
            self.load(values)
            yield
        finally:
            self.weights = before

    def _redirect(self) -> Redirect:
        def weight(handle: Any) -> NDArray | None:
            name = self._names.get(id(handle))
            return self.weight(name, self._originals[name].shape) if name else None

        return Redirect(self._twin, weight)

    def run(self, batch: Batch, visit: Visitor = just_run, own_loss: bool = True) -> Pass:
        """One recorded pass in training mode, without dropout, with `visit` around each operator.

        Any noise is the same in every pass.
        """
        wanted = (name for name in self._originals if name not in self.weights)
        self.load({name: self._start_of(name, None) for name in wanted})
        batch = batch.copy()
        for name, array in batch.variables.items():
            node = self._variables.setdefault(name, Node("null", name, shape=array.shape))
            array.handle.source = node, 0
        earlier = self._first[0] if self._first else ()
        capture = Capture(self._redirect(), visit, self.ctx, self._measure, earlier)
        if self.reseeds:
            mx.random.seed(0)
        with _explained(batch), self.ctx, mx.autograd.record(), listening(capture):
            result = self._run(batch, capture, own_loss)
            for array in arrays_in(result):
                array.wait_to_read()
        if not self._first:
            outputs = [capture.source(array) for array in arrays_in(result)]
            self._first = capture.calls, self._graph_of(capture.calls, outputs)
        return Pass(result, batch, capture.calls, self.graph)

    def _measure(self, node: Node, shapes: list[tuple[int, ...]]) -> None:
        mark_product(node, self.declared, self._originals.get, shapes)

    def _graph_of(self, calls: list[Node], outputs: list[tuple[Node, int]]) -> Graph:
        ends = [node for node, _ in outputs]
        flow = [node for node in upstream([*calls, *ends]) if node.carries_data]
        mark_activations(flow, ends, self.weights)
        return Graph(ends, [port for _, port in outputs])

    def forward(self, batch: Batch, own_loss: bool, compiled: bool = True) -> Any:
        """One recorded pass as in training: with dropout, and hybridized if `compiled`."""
        with _explained(batch), self.recording():
            return self._run_whole(batch, own_loss, compiled)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record the user's code, with the replica in the model's place wherever that is used."""
        with self.ctx, mx.autograd.record(), listening(self._redirect()):
            yield


def make_variables(arrays: list[NDArray], buffers: list[NDArray]) -> None:
    """Have the backward pass write the gradient of each array to its buffer."""
    mx.autograd.mark_variables(arrays, buffers)
    for array, buffer in zip(arrays, buffers):
        array.handle.gradient, array.handle.made_here = buffer, True


def _is_usable(array: NDArray) -> bool:
    values = as_numpy(array)
    return bool(values.any() and np.isfinite([values.min(), values.max()]).all())


@contextmanager
def _explained(batch: Batch) -> Iterator[None]:
    try:
        yield
    except MxinitError:
        raise
    except (mx.MXNetError, AssertionError, TypeError, ValueError) as error:
        shapes = ", ".join(str(array.shape) for array in arrays_in(batch.inputs))
        message = f"the model does not run on data of shape {shapes}: {cause(error)}"
        raise MxinitError(message) from error

"""A private copy of a model, on which everything that mxinit measures is run."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..arrays import (
    Form,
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
from ..graph.operators import dtype_on
from ..graph.products import mark_product
from ..model import Model, ModuleModel
from ..param import ROLE_VALUES, role_from_name
from ..sampling import Distribution
from .batch import Batch
from .blocks import BlockCopies
from .capture import Capture, Visitor, just_run
from .copying import LARGE
from .interception import install_stand_ins, listening, remove_stand_ins
from .interpreter import SymbolRunner, trainable
from .reading import read_batch
from .redirect import Redirect


@dataclass(frozen=True)
class Pass:
    """A finished forward pass."""

    result: Any  # as the model returned it
    batch: Batch  # the copy that it ran on
    calls: list[Node]  # in call order
    graph: Graph


class Replica:
    """A private copy of a model. Use it as a context manager, in a function that is `in_worker`.

    `weights` are copied from the model as they are needed. With `improvise`, random ones stand in
    for any that are missing, zero or not finite, so that a model which cannot run still shows its
    graph. `graph` is captured by the first pass, and later passes visit the same nodes.
    With `borrows`, large tables are not copied, and a pass that would write to one raises.
    """

    def __init__(self, model: Model, improvise: bool = False, borrows: bool = False) -> None:
        self.borrows = borrows
        self.model = model
        self.ctx = model.context()
        self.improvise = improvise
        self.declared = model.declared()
        self.originals = model.held()
        self.weights: dict[str, NDArray] = {}
        self.reseeds = True  # before each pass, which takes as long as the pass of a small net
        on_devices = model.device_arrays() if self.originals else {}
        #: The names of the model's own arrays, by the ids of their handles.
        self.names = {id(x.handle): name for name, arrays in on_devices.items() for x in arrays}
        self.blocks = BlockCopies(self)
        self._variables: dict[str, Node] = {}
        self._first: tuple[list[Node], Graph] | None = None
        floats = (
            dtype_on(p.dtype, self.ctx) for p in self.declared.values() if p.dtype.kind == "f"
        )
        self.dtypes = list(dict.fromkeys(floats)) or [np.dtype("float32")]

    def __enter__(self) -> Replica:
        install_stand_ins(self)
        return self

    def __exit__(self, *_: object) -> None:
        remove_stand_ins(self)
        # Blocks are full of reference cycles, so the arrays would wait for the garbage collector.
        self.weights = {}
        self.originals = {}
        self._first = None
        self.blocks.close()

    def batch(self, data: Sequence[Any], label: Any = None) -> Batch:
        """The user's data and labels as the model takes them."""
        return read_batch(self.model, self.dtypes, data, label)

    @cached_property
    def sparse(self) -> set[str]:
        """The parameters whose gradients are row-sparse."""
        return self.model.sparse_gradients()

    @property
    def has_run(self) -> bool:
        """Whether there is a `graph`."""
        return self._first is not None

    @property
    def graph(self) -> Graph:
        """The graph of the first pass."""
        assert self._first
        return self._first[1]

    def weight(self, name: str, shape: tuple[int, ...]) -> NDArray:
        """The replica's array for a parameter."""
        if name not in self.weights:
            with listening(None), mx.autograd.pause():
                self.weights.update(self.copies({name: self._initial_values(name, shape)}))
        return self.weights[name]

    def _initial_values(self, name: str, shape: tuple[int, ...] | None) -> NDArray:
        """The model's own values of a parameter, or improvised ones."""
        param = self.declared[name]
        own = self.originals.get(name)
        if not self.improvise:
            if own is None:
                raise MxinitError(
                    f"{param.path} has no values yet: initialize the model first, or call a "
                    "Module's init_params. mxinit.initialize(model, init, data) fills only the "
                    "parameters that have none"
                )
            return own
        if own is not None and (not param.trainable or _is_usable(own)):
            return own
        role = role_from_name(name)
        if own is not None:
            shape = own.shape
        assert shape is not None
        values = np.full(shape, ROLE_VALUES.get(role, 1), param.dtype)
        if role == "weight" and param.role != "constant" and param.dtype.kind == "f":
            Distribution(math.prod(shape[1:]) ** -0.5).fill(values, name.encode())
        return to_mxnet(values)

    def copies(self, values: dict[str, NDArray]) -> dict[str, NDArray]:
        """Dense copies of `values` that can be the replica's weights."""
        copies = {}
        learning = []
        buffers = []
        made = {name: x.detach() for name, x in values.items() if self.is_borrowed(name)}
        rest = [name for name in values if name not in made]
        made.update(zip(rest, copies_of([values[name] for name in rest], self.ctx)))
        for name in values:
            copy = made[name]
            shape, dtype, ctx = form_of(copy)
            wanted = dtype_on(self.declared[name].dtype, ctx)
            if dtype != wanted:
                copy = copy.astype(wanted)
            form = shape, wanted, ctx
            copy = in_this_mode(copy)
            copies[name] = copy
            if name not in self._variables:
                self._variables[name] = Node("null", name, is_param=True, shape=shape)
            copy.handle.source = self._variables[name], 0
            copy.handle.form = form
            if self.is_borrowed(name):
                copy.handle.is_borrowed = True
            if self.declared[name].trainable and is_float(copy):
                learning.append(copy)
                buffers.append(self._gradient_buffer(name, form))
        make_variables(learning, buffers)
        return copies

    def _gradient_buffer(self, name: str, form: Form) -> NDArray:
        if name not in self.sparse:
            return allocate(form)
        shape, dtype, ctx = form
        return mx.nd.zeros(shape, ctx, dtype, "row_sparse")

    @property
    def has_borrowed(self) -> bool:
        """Whether a weight or another array in use is the model's own, and thus read-only."""
        return self.blocks.large.has_borrowed or any(map(self.is_borrowed, self.weights))

    def is_borrowed(self, name: str) -> bool:
        """Whether a weight shares the model's memory: a step reads only a few of its rows."""
        own = self.originals[name] if self.borrows and name in self.sparse else None
        return own is not None and own.stype == "default" and own.size >= LARGE

    def set_weights(self, values: dict[str, NDArray]) -> None:
        """Take copies of `values` as the weights."""
        self.weights = {}  # frees the old ones first
        self.weights = self.copies(values)

    @contextmanager
    def using(self, weights: dict[str, NDArray]) -> Iterator[None]:
        """Run on other `copies` for a while."""
        before = self.weights
        self.weights = weights
        try:
            yield
        finally:
            self.weights = before

    def redirect(self) -> Redirect:
        """The listener that puts the replica in the place of the model."""

        def weight(handle: Any) -> NDArray | None:
            name = self.names.get(id(handle))
            return self.weight(name, self.originals[name].shape) if name else None

        return Redirect(self.blocks.twin, weight)

    def run(self, batch: Batch, visit: Visitor = just_run, own_loss: bool = True) -> Pass:
        """One recorded pass in training mode, without dropout, with `visit` around each operator.

        Any noise is the same in every pass.
        """
        missing = [name for name in self.originals if name not in self.weights]
        values = {name: self._initial_values(name, None) for name in missing}
        self.weights.update(self.copies(values))
        batch = batch.copy()
        for name, array in batch.variables.items():
            node = self._variables.setdefault(name, Node("null", name, shape=array.shape))
            array.handle.source = node, 0
        earlier = self._first[0] if self._first else ()
        capture = Capture(self.redirect(), visit, self.ctx, self._measure, earlier)
        if self.reseeds:
            mx.random.seed(0)
        with (
            _explained(batch),
            capture.refusing_hooks(),
            self.ctx,
            mx.autograd.record(),
            listening(capture),
        ):
            if isinstance(self.model, ModuleModel):
                result = self._run_module(batch, own_loss, {}, capture)
            else:
                result = self.blocks.for_capture(capture)(*batch.inputs)
            for array in arrays_in(result):
                array.wait_to_read()
        if not self._first:
            outputs = [capture.source(array) for array in arrays_in(result)]
            self._first = capture.calls, self._graph_of(capture.calls, outputs)
        return Pass(result, batch, capture.calls, self.graph)

    def _measure(self, node: Node, shapes: list[tuple[int, ...]]) -> None:
        mark_product(node, self.declared, self.originals.get, shapes)

    def _graph_of(self, calls: list[Node], outputs: list[tuple[Node, int]]) -> Graph:
        nodes = [node for node, _ in outputs]
        flow = [node for node in upstream([*calls, *nodes]) if node.carries_data]
        mark_activations(flow, nodes, self.weights)
        return Graph(nodes, [port for _, port in outputs])

    def training_forward(self, own_loss: bool) -> Callable[[Batch], Any]:
        """The forward function for one training run: recorded, with dropout and its own state."""
        runners: dict[Any, SymbolRunner] = {}
        copier = None if isinstance(self.model, ModuleModel) else self.blocks.for_training()

        def forward(batch: Batch) -> Any:
            with _explained(batch), self.recording():
                if not copier:
                    return self._run_module(batch, own_loss, runners, None)
                self.blocks.copier = copier
                return copier(self.model.source)(*batch.inputs)

        return forward

    def _run_module(
        self,
        batch: Batch,
        own_loss: bool,
        runners: dict[Any, SymbolRunner],
        capture: Capture | None,
    ) -> Any:
        """The outputs of a Module. Its loss layers are skipped unless `own_loss` is set."""
        assert isinstance(self.model, ModuleModel)
        symbol, names, label_names = self.model.symbol(batch.bucket)
        given = dict(zip(names, batch.inputs))
        given.update(self.model.states(batch.bucket, given))
        if batch.bucket not in runners:
            symbol = symbol if own_loss else trainable(symbol, given, self.ctx)
            runners[batch.bucket] = SymbolRunner(
                symbol, self.sparse, self.ctx, batch.bucket is None
            )
        given.update(zip(label_names, arrays_in(batch.label)))
        outputs = runners[batch.bucket](given, self._parameter, capture)
        return outputs[0] if len(outputs) == 1 else outputs

    def _parameter(self, name: str) -> NDArray | None:
        if name in self.weights or name not in self.declared:
            return self.weights.get(name)
        return self.weight(name, self.declared[name].sizes)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record the user's code, with the replica in the model's place wherever that is used."""
        with self.ctx, mx.autograd.record(), listening(self.redirect()):
            yield


def make_variables(arrays: list[NDArray], buffers: list[NDArray]) -> None:
    """Have the backward pass write the gradient of each array to its buffer."""
    mx.autograd.mark_variables(arrays, buffers)
    for array, buffer in zip(arrays, buffers):
        array.handle.gradient = buffer
        array.handle.made_here = True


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

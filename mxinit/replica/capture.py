"""Build the graph of a pass as it runs, with a visitor around each operator."""

from __future__ import annotations

import ctypes
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import mxnet as mx
from mxnet.base import _LIB, NDArrayHandle, check_call
from mxnet.ndarray import NDArray

from ..arrays import arrays_in, form_of, invoke, op_handle
from ..errors import MxinitError, cause
from ..graph.nodes import KINDS, WEIGHTED, Node, Operator
from ..graph.operators import operator
from ..graph.products import may_be_product
from ..worker import check_cancelled
from .interception import VIEWS, listening
from .redirect import Redirect, op_name, require_own

# Called for each operator, with its inputs and a function that runs it. Returns the outputs.
Visitor = Callable[[Node, list[NDArray], Operator], list[NDArray]]


_HOOKS = (
    "The model seems to pass data through a forward hook, and mxinit runs a copy without hooks: "
    "return those features from forward"
)


def just_run(node: Node, inputs: list[NDArray], run: Operator) -> list[NDArray]:
    """The visitor that changes nothing."""
    return run(inputs)


class Capture(Redirect):
    """One forward pass. `calls` has its operators in call order.

    The node of an array is a tag on its handle, so the pass holds no array longer than the model
    does. A pass that repeats the `earlier` calls shows their nodes to the visitor again.
    """

    def __init__(
        self,
        redirect: Redirect,
        visit: Visitor,
        ctx: mx.Context,
        measure: Callable[[Node, list[tuple[int, ...]]], None],
        earlier: Sequence[Node] = (),
    ) -> None:
        super().__init__(redirect._twin, redirect._weight)
        self.calls: list[Node] = []
        self._visit = visit
        self._ctx = ctx
        self._measure = measure
        self._earlier = earlier
        self._is_in_step = True  # with the earlier calls
        self._unused: dict[tuple[str, str | None], deque[Node]] = defaultdict(deque)
        for node in earlier:
            if node.weight:
                self._unused[node.op, node.weight].append(node)
        self._blocks: list[mx.gluon.Block] = []
        self._hooked: set[tuple[int, ...]] = set()  # the shapes that a hook would have seen
        self._outside: dict[int, Node] = {}

    def source(self, array: NDArray, is_data: bool = False) -> tuple[Node, int]:
        """The node that made `array`, and which of its outputs it is.

        An array from outside the pass is a constant, unless a layer reads it as its data.
        """
        if hasattr(array.handle, "source"):
            return array.handle.source
        if id(array.handle) not in self._outside:
            node = Node("null", "", value=array, shape=array.shape)
            node.carries_data = is_data
            self._outside[id(array.handle)] = node
        return self._outside[id(array.handle)], 0

    def call(
        self,
        op: str,
        attrs: dict[str, str],
        inputs: list[NDArray],
        name: str = "",
        run: Operator | None = None,
    ) -> list[NDArray]:
        """Add an operator to the graph, and let the visitor run it."""
        check_cancelled()
        if op == "_contrib_BatchNormWithReLU":  # as its two parts, so that the activation is seen
            normalized = self.call("BatchNorm", attrs, inputs, name)[:1]
            return self.call("relu", {}, normalized, f"{name}_relu" if name else "")
        with listening(None):
            node = self._add(op, attrs, inputs, name)
            node.operator = run or operator(op, attrs, self._ctx)
            outputs = self._visit(node, inputs, node.operator)
            node.shape = form_of(outputs[0])[0]
        for port, output in enumerate(outputs):
            output.handle.source = node, port
        return outputs

    def _add(self, op: str, attrs: dict[str, str], inputs: list[NDArray], name: str) -> Node:
        place = len(self.calls)
        if (
            self._is_in_step
            and place < len(self._earlier)
            and self._repeats(self._earlier[place], op, inputs)
        ):
            node = self._earlier[place]
        else:
            self._is_in_step = False
            node = self._new_node(op, attrs, inputs, name)
            if node.weight:  # a loop may have run another number of times: find the layer
                same = self._unused.get((op, node.weight))
                node = same[0] if same else node
        if self._unused.get((op, node.weight)):
            self._unused[op, node.weight].popleft()
        self.calls.append(node)
        return node

    def _new_node(self, op: str, attrs: dict[str, str], inputs: list[NDArray], name: str) -> Node:
        is_layer = KINDS.get(op) in WEIGHTED
        sources = [self.source(x, is_data=is_layer and i == 0) for i, x in enumerate(inputs)]
        nodes = [source for source, _ in sources]
        ports = [port for _, port in sources]
        node = Node(op, name, attrs, nodes, ports)
        node.recorded = mx.autograd.is_recording()
        node.is_training = mx.autograd.is_training()
        if may_be_product(node):
            with listening(None):
                self._measure(node, [array.shape for array in inputs])
        if not name and self._blocks:
            self._name(node)
        return node

    def _repeats(self, node: Node, op: str, inputs: list[NDArray]) -> bool:
        """Whether this call has the operator and the parameters of the earlier `node`.

        A model that skips layers at random calls the same operator with other weights.
        """
        params = [
            (self.source(x)[0], source) for x, source in zip(inputs, node.inputs) if source.is_param
        ]
        return node.op == op and all(now is source for now, source in params)

    @contextmanager
    def refusing_hooks(self) -> Iterator[None]:
        """Raise if the pass seems to rely on a forward hook, since a copy's hooks do not fire."""
        try:
            yield
        except (LookupError, AttributeError, TypeError, ValueError, AssertionError) as error:
            if self._hooked:
                raise MxinitError(f"{cause(error)}. {_HOOKS}") from error
            raise
        if any(
            len(node.shape) > 1 and node.shape[1:] in self._hooked
            for node in self._outside.values()
        ):
            raise MxinitError(_HOOKS)

    def _name(self, node: Node) -> None:
        block = self._blocks[-1]
        node.scope = next((outer.name for outer in reversed(self._blocks) if outer.name), "")
        if isinstance(block, mx.gluon.rnn.RecurrentCell):
            node.name = (node.weight or "").removesuffix("_weight")
        elif not block._children or node.kind in WEIGHTED:
            node.name = block.name
        node.path = vars(block).get("_mxinit_path")
        if node.path is not None and node.name and node.name != block.name:
            node.path = f"{node.path}.{node.name.removeprefix(block.prefix)}".lstrip(".")

    def on_block(self, call: Callable[..., Any], *args: Any) -> Any:
        """Note the block, which names the operators inside it."""
        self._blocks.append(self._twin(args[0]))
        try:
            result = call(self._blocks[-1], *args[1:])
            if getattr(self._blocks[-1], "_had_hooks", False):
                self._hooked.update(array.shape[1:] for array in arrays_in([args[1:], result]))
            return result
        finally:
            self._blocks.pop()

    def on_operator(self, run: Callable[..., Any], *args: Any) -> Any:
        """Add an imperative operator."""
        handle, inputs, keys, values, out, is_np, as_list = args
        op = op_name(handle)
        attrs = dict(zip(keys, map(str, values)))
        # Autograd refuses `x += y`, so there x takes the place of a new array.
        in_place = bool(inputs) and out is inputs[0] and mx.autograd.is_recording()
        inputs = list(map(self._ours, inputs))
        out = self._ours(out)
        for array in arrays_in(out):
            require_own(array.handle)
        if out is not None and not (in_place and not self.source(out)[0].is_param):
            run(handle, inputs, keys, values, out, is_np, as_list)
            self._add_write(op, attrs, inputs, out)
            return out
        outputs = self.call(op, attrs, inputs)
        if in_place:
            old_handle = out.handle
            out.handle = outputs[0].handle
            outputs[0].handle = old_handle
            return out
        outputs = [x.as_np_ndarray() if is_np else x.as_nd_ndarray() for x in outputs]
        return outputs if as_list or len(outputs) > 1 else outputs[0]

    def _add_write(self, op: str, attrs: dict[str, str], inputs: list[NDArray], out: Any) -> None:
        """Add an operator that has written into `out`, unless that is a parameter."""
        if not inputs or not isinstance(out, NDArray) or self.source(out)[0].is_param:
            return
        node = self._add(op, attrs, inputs, "")
        node.operator = partial(_into_new, op, attrs, out.shape, out.dtype)
        node.shape = out.shape
        node.implicit = True
        self._outside.pop(id(out.handle), None)
        out.handle.source = node, 0

    def on_view(self, make: Callable[..., Any], *args: Any) -> Any:
        """Add a reshape, a slice or a detachment, none of which is an operator to MXNet."""
        handle = self._our_handle(args[0])
        result = args[-1]._obj
        require_own(handle)
        status = make(handle, *args[1:])
        op = VIEWS[make.__name__]
        if not status and hasattr(handle, "source"):
            result.source = handle.source
            if op:
                source, port = handle.source
                node = Node(op, "", {}, [source], [port], implicit=True)
                node.shape = NDArray.shape.fget(SimpleNamespace(handle=result))
                node.operator = partial(view_again, make, args[1:-1])
                result.source = node, 0
        return status


def view_again(make: Any, settings: tuple[Any, ...], inputs: list[NDArray]) -> list[NDArray]:
    """Make the same view of another array, in a way that the current listener sees."""
    handle = NDArrayHandle()
    check_call(getattr(_LIB, make.__name__)(inputs[0].handle, *settings, ctypes.byref(handle)))
    return [NDArray(handle)]


def _into_new(
    op: str, attrs: dict[str, str], shape: tuple[int, ...], dtype: Any, inputs: list[NDArray]
) -> list[NDArray]:
    out = mx.nd.empty(shape, inputs[0].ctx, dtype)
    return [invoke(op_handle(op), inputs, list(attrs), list(attrs.values()), out, False, False)]

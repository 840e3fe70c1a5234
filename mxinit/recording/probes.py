"""Keep the output of each layer of a pass, and the means to get its gradient."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..arrays import Form, alias, allocate, as_numpy, form_of, invoke, op_handle
from ..graph.activations import ARITHMETIC
from ..graph.nodes import WEIGHTED, Node, Operator
from ..replica.replica import make_variables

RECORDED = (*WEIGHTED, "norm", "activation", "pool", "add", "custom", "loop", "softmax")
_DENSE = (NDArray, mx.np.ndarray)
_LARGE = 1 << 20  # values; such a gradient is summarized as it passes, and not kept


class Probes:
    """A visitor that adds a variable of zeros to each output. Its gradient is the output's.

    A large output goes to `on_gradient` instead, during the backward pass.
    """

    def __init__(self) -> None:
        self.outputs: dict[Node, NDArray] = {}
        self.variables: dict[Node, list[NDArray]] = {}
        self.first_inputs: dict[Node, NDArray] = {}
        self.on_gradient: Callable[[Node, np.ndarray], None] = lambda node, values: None
        self._behind_a_layer: set[Node] = set()
        self._zeros: dict[Any, NDArray] = {}

    def __call__(self, node: Node, inputs: list[NDArray], run: Operator) -> list[NDArray]:
        """Run `node`, and probe it if it is recorded."""
        outputs = run(inputs)
        self._note_position(node, inputs)
        if node.op == "Concat":
            # MKLDNN kills the process if it has to split a blocked gradient at an odd channel.
            return [_with_a_plain_gradient(outputs[0])]
        if type(outputs[0]) not in _DENSE:
            return outputs
        if node.kind not in RECORDED and not _may_be_activation(node, outputs):
            return outputs
        probed = outputs if node.op == "RNN" else outputs[:1]
        forms = [form_of(output) for output in probed]
        shape, dtype, _ = forms[0]
        if dtype.kind != "f" or 0 in shape:
            return outputs
        if not node.recorded or not (node.kind in RECORDED or node in self._behind_a_layer):
            self.outputs[node] = alias(outputs[0], forms[0])
        else:
            self._attach(node, outputs, forms)
        return outputs

    def _note_position(self, node: Node, inputs: list[NDArray]) -> None:
        """Note whether `node` comes after a layer, and keep its input if it is a first layer."""
        # Before the first layer, training takes no gradient, and some operators crash if asked.
        is_behind = any(map(self._is_behind_a_layer, node.sources))
        if node.weight or (is_behind and node.kind != "stop"):
            self._behind_a_layer.add(node)
        if node.weight and not is_behind and node.kind != "embedding":
            self.first_inputs[node] = inputs[node.product.data if node.product else 0]

    def _attach(self, node: Node, outputs: list[NDArray], forms: list[Form]) -> None:
        """Replace the first `outputs`, one for each of `forms`, by their probed versions."""
        self.outputs[node] = outputs[0]
        self.variables[node] = []
        for position, form in enumerate(forms):
            if math.prod(form[0]) < _LARGE:
                outputs[position] = self._probed(node, outputs[position], form)
                continue
            # MXNet frees a blocked gradient before a Function reads it.
            tap = _Tap(partial(self._pass_on, node))
            outputs[position] = _with_a_plain_gradient(tap(outputs[position]))
            self.outputs[node] = outputs[0]  # the next layer keeps this copy anyway

    def _pass_on(self, node: Node, gradient: np.ndarray) -> None:
        self.on_gradient(node, gradient)  # which is set only after the forward pass

    def _is_behind_a_layer(self, node: Node) -> bool:
        while node.implicit and node.kind != "stop" and node.sources:
            node = node.sources[0]
        return node in self._behind_a_layer

    def _probed(self, node: Node, output: NDArray, form: Form) -> NDArray:
        shape, dtype, ctx = form
        if (shape, dtype) not in self._zeros:
            self._zeros[shape, dtype] = mx.nd.zeros(shape, ctx, dtype)
        probe = alias(self._zeros[shape, dtype], form)
        make_variables([probe], [allocate(form)])
        self.variables[node].append(probe)
        total = invoke(op_handle("elemwise_add"), [output, probe], (), (), None, False, False)
        total.handle.form = form
        return total


def _with_a_plain_gradient(output: NDArray) -> NDArray:
    """MKLDNN has no operator for this product, so what passes it loses any blocked layout."""
    return output * 1


def _may_be_activation(node: Node, outputs: list[NDArray]) -> bool:
    """Whether `node` may be the last step of an activation, which shows only after the pass."""
    return node.kind in ARITHMETIC and any(s.shape == outputs[0].shape for s in node.sources)


class _Tap(mx.autograd.Function):
    """The identity, which shows its gradient to `see` during the backward pass."""

    def __init__(self, see: Callable[[np.ndarray], None]) -> None:
        super().__init__()
        self._see = see

    def forward(self, values: NDArray) -> NDArray:
        return values.detach()

    def backward(self, gradient: NDArray) -> NDArray:
        with np.errstate(all="ignore"):
            self._see(as_numpy(gradient))
        return gradient

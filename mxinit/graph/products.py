"""Run an operator to learn whether it multiplies data with a weight, and with what fans."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..arrays import as_numpy, classic
from ..errors import MxinitError
from ..param import Param, shape_fans
from .nodes import KINDS, Node, Product, evaluate, upstream
from .operators import operator

_MATRIX_LAYERS = ("dense", "conv", "deconv")


def may_be_product(node: Node) -> bool:
    """Whether `node` reads data and something made of a parameter, and is no layer that we know."""
    if node.kind in _MATRIX_LAYERS and node.weight:
        return False
    unknown = node.op not in KINDS and not node.activation and "oncat" not in node.op
    return (unknown or node.kind in _MATRIX_LAYERS) and 0 < len(node.sources) < len(node.inputs)


def mark_product(
    node: Node,
    params: dict[str, Param],
    held: Callable[[str], NDArray | None],
    shapes: list[tuple[int, ...]] | None = None,
) -> None:
    """Set `node.product`, if it is one. `shapes` are those of its inputs, if it has run.

    `held` gives the values of a parameter, which matter for a mask.
    """
    for position, source in enumerate(node.inputs):
        if source.carries_data:
            continue
        made_of = _params_behind(source, params)
        has_weight = any(param.role != "constant" for param in made_of)
        if not has_weight or not all(param.known for param in made_of):
            continue
        with mx.autograd.pause(), mx.cpu():
            try:
                node.product = _Experiment(node, position, made_of, held).measure(shapes)
            except (mx.MXNetError, MxinitError):
                return
        if node.product and node.kind not in _MATRIX_LAYERS:
            node.kind = "product"
        return


def _params_behind(operand: Node, params: dict[str, Param]) -> list[Param]:
    """The parameters that `operand` is computed from, with any shapes that a pass has shown."""
    used = [node for node in upstream([operand]) if node.is_param]
    return [replace(params[n.name], shape=n.shape or params[n.name].shape) for n in used]


def _factors_among(params: list[Param]) -> list[Param]:
    """The parameters that may be the weight of a product, with the most likely one first."""
    learning = [p for p in params if p.role != "constant" and (p.trainable or p.frozen)]
    ranked = sorted(learning or params, key=lambda p: (not p.trainable, -math.prod(p.sizes)))
    return [param for param in ranked if param.trainable] or ranked[:1]


class _Experiment:
    """Runs `node` on made-up values. The operand is its input at `position`."""

    def __init__(
        self, node: Node, position: int, made_of: list[Param], held: Callable[[str], NDArray | None]
    ) -> None:
        self._node = node
        self._position = position
        self._run = operator(node.op, node.attrs, mx.cpu())
        self._factors = _factors_among(made_of)
        self._weight = self._factors[0]
        self._values: dict[str, np.ndarray] = {}
        stream = np.random.RandomState(0)
        for param in made_of:
            fixed = None if param in self._factors else held(param.name)
            values = stream.uniform(0.5, 1.5, param.sizes) if fixed is None else as_numpy(fixed)
            self._values[param.name] = values.astype("float32")
        for inner in upstream([node.inputs[position]]):
            if inner.op != "null" and not inner.operator:  # a symbol's, which has not run
                inner.operator = operator(inner.op, inner.attrs, mx.cpu())

    def _operand(self, **changed: np.ndarray) -> np.ndarray:
        values = {name: mx.nd.array(x) for name, x in {**self._values, **changed}.items()}
        wanted = self._node.inputs[self._position], self._node.ports[self._position]
        return classic(evaluate([wanted], {}, values)[0]).asnumpy().astype("float32")

    def measure(self, shapes: list[tuple[int, ...]] | None) -> Product | None:
        """The product that the node computes, or None if it is not one."""
        node = self._node
        operand = self._operand()
        data = next(place for place, source in enumerate(node.inputs) if source.carries_data)
        product = self._without_fans(operand, data)
        if "Convolution" in node.op or "Deconvolution" in node.op:  # their fans are in the shape
            fan_in, fan_out = _convolution_fans(node, operand.shape)
            density = _density(operand)
            return replace(product, fans=(fan_in * density, fan_out * density))
        guesses = [shapes] if shapes else self._guesses(operand.shape, data)
        for guess in guesses:
            try:
                counts = self._apply(guess, data, 1, np.ones_like(operand))
                sixfold = self._apply(guess, data, 2, np.full_like(operand, 3))
            except mx.MXNetError:
                continue
            if not (counts.max() > 0 and np.allclose(sixfold, 6 * counts, rtol=1e-3)):
                return None
            return self._with_fans(product, operand, guess, counts)
        return None

    def _without_fans(self, operand: np.ndarray, data: int) -> Product:
        """The product, with the parameters that the operand is proportional to."""
        name = self._weight.name
        scale = next((p.name for p in self._factors if self._doubles([p.name], operand)), None)
        matrices = [p.name for p in self._factors if len(p.sizes) > 1]
        if not scale and len(matrices) > 1 and self._doubles(matrices, operand):
            parts = tuple(other for other in matrices if other != name)
            return Product(name, name, data, self._position, parts)
        return Product(name, scale, data, self._position)

    def _with_fans(
        self,
        product: Product,
        operand: np.ndarray,
        shapes: list[tuple[int, ...]],
        counts: np.ndarray,
    ) -> Product | None:
        """`product` with its fans. `counts` has the number of terms that each output sums."""
        data = product.data
        fan_in = float(counts.max())
        if fan_in == 1 and counts.shape == shapes[data]:  # it scales each value on its own
            return None
        fan_out = fan_in * counts.size / math.prod(shapes[data])
        density = _density(operand)
        is_matrix = self._is_the_weight_matrix(product, operand)
        return replace(
            product,
            fans=(fan_in * density, fan_out * density),
            inputs_first=self._has_inputs_first(shapes, data, fan_in),
            is_plain=is_matrix and fan_in * fan_out == operand.size and data < self._position,
        )

    def _is_the_weight_matrix(self, product: Product, operand: np.ndarray) -> bool:
        """Whether the weight is a matrix, and the operand holds just its values, in any order."""
        name = self._weight.name
        if product.scale != name or product.parts:
            return False
        if len(self._weight.sizes) != 2 or _density(operand) != 1:
            return False
        return np.array_equal(np.sort(operand, None), np.sort(self._values[name], None))

    def _doubles(self, names: list[str], operand: np.ndarray) -> bool:
        """Whether doubling the parameters in `names` doubles the operand."""
        changed = self._operand(**{name: 2 * self._values[name] for name in names})
        return np.allclose(changed, 2 * operand, rtol=1e-2)

    def _apply(
        self, shapes: list[tuple[int, ...]], data: int, value: float, operand: np.ndarray
    ) -> np.ndarray:
        """The node's output for data that is all `value`. Any other input, as a bias, is zero."""
        inputs = [
            mx.nd.full(shape, value if place == data else 0) for place, shape in enumerate(shapes)
        ]
        inputs[self._position] = mx.nd.array(operand)
        return self._run(inputs)[0].asnumpy()

    def _has_inputs_first(self, shapes: list[tuple[int, ...]], data: int, fan_in: float) -> bool:
        """Whether leaving out the weight's first row leaves every output with some input."""
        name = self._weight.name
        if len(self._values[name]) < 2 or fan_in < 2:
            return len(self._values[name]) == fan_in > 1
        cut = self._values[name].copy()
        cut[0] = 0
        mask = np.nan_to_num(self._operand(**{name: cut})) != 0
        full = self._apply(shapes, data, 1, (self._operand() != 0).astype("float32")) != 0
        left = self._apply(shapes, data, 1, mask.astype("float32")) != 0
        return bool(left[full].all())

    def _guesses(self, shape: tuple[int, ...], data: int) -> Iterator[list[tuple[int, ...]]]:
        """Shapes to try for all the node's inputs, for an operand of `shape`."""
        bias = (int(self._node.number("num_hidden", 1)),)
        for option in _data_shapes(shape):
            yield [option if place == data else bias for place in range(len(self._node.inputs))]


def _data_shapes(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Shapes of data that an operand of `shape` may fit. Free axes get a size that it lacks."""
    free = next(size for size in (3, 5, 7, 11, 13, 17) if size not in shape)
    matrices: list[tuple[int, ...]] = [(free, size) for size in shape]
    matrices += [(size, free) for size in shape]
    options = list(matrices)
    options += [(free, free, size) for size in shape]
    options += [(free, size, free) for size in shape]
    options += [(free, free, free, size) for size in shape]
    options += [(free, size, free, free) for size in shape]
    if len(shape) > 2:
        options += [(*shape[:-2], *matrix) for matrix in matrices]
    for leading in ((free,), (free, free)):
        options += [leading + shape[:2], leading + shape[-2:]]
    return options


def _density(operand: np.ndarray) -> float:
    """The share of values that a mask leaves nonzero, or 1 if it leaves none."""
    return float(np.mean(operand != 0)) or 1


def _convolution_fans(node: Node, shape: tuple[int, ...]) -> tuple[float, float]:
    if node.attrs.get("layout", "").endswith("C"):
        shape = (shape[0], shape[-1], *shape[1:-1])
    second, first = shape_fans(shape)
    first /= node.number("num_group", 1) * math.prod(node.sizes("stride"))
    return (first, second) if node.op == "Deconvolution" else (second, first)

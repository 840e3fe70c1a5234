"""From a model and a batch to a short Scheme."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..errors import MxinitError
from ..initializers.base import Initializer
from ..initializers.constant import Constant
from ..initializers.distributions import Normal
from ..initializers.layer_specific import LSTMBias
from ..initializers.orthogonal import Orthogonal
from ..initializers.variance import Kaiming
from ..model import Model, open_model
from ..model.arrays import arrays_in, as_numpy, classic, root_mean_square
from ..model.base import blank, unpack_batch
from ..model.description import Param
from ..model.graph import Node
from ..model.tracing import Operator
from ..schemes.bound import BoundScheme
from ..schemes.rule import Rule
from ..schemes.scheme import Scheme
from .choices import Chooser, scaled
from .structure import Structure, is_recurrent, weight_of

_TOLERATED_DRIFT = 4  # in a layer's RMS, before it gets a gain of its own


def suggest(model: Any, *data: Any) -> Scheme:
    """A Scheme under which `model` should train, from its structure and the scale of `data`.

    The model need not be initialized, and none of its weights changes; deferred shapes become
    known. The scheme fits the model's export too.
    """
    target = open_model(model)
    params = target.describe(data)
    structure = Structure(target.run(data, substitute=blank).outputs)
    for array in arrays_in(unpack_batch(data)):
        if not np.isfinite(as_numpy(array)).all():
            raise MxinitError("the data holds NaN or infinity, so its scale is unknown")
    chooser = Chooser(structure, params)
    draft = _scheme(params, chooser.weights, chooser.gammas)
    factors = _corrections(target, data, draft, structure, chooser)
    weights = {**dict.fromkeys(factors, Orthogonal()), **chooser.weights}
    weights.update({name: scaled(weights[name], factor) for name, factor in factors.items()})
    target.adopt_shapes(params)
    return _scheme(params, weights, chooser.gammas)


def _corrections(
    target: Model, data: Sequence[Any], draft: Scheme, structure: Structure, chooser: Chooser
) -> dict[str, float]:
    """Try `draft` on the data. Returns a factor for each layer whose scale is off.

    That is a first layer, unless the data has unit scale, and any layer after operators whose
    effect the structure does not tell.
    """
    bound, factors = BoundScheme(draft, target, 0, data), {}
    normalized = {weight_of(node) for node in structure.nodes if structure.feeds_norm(node)}
    seen: set[str | None] = {None, *chooser.silenced, *normalized}
    after_a_layer: set[Node] = set()

    def substitute(name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        values = np.zeros(shape, dtype)
        if bound.plan.params[name].role == "constant":
            return target.read(name).asnumpy() if name in target.filled() else values + 1
        bound.fill_parts(values, name)
        return values

    def visit(node: Node, inputs: list[NDArray], run: Operator) -> list[NDArray]:
        name, outputs = weight_of(node), run(inputs)
        first = not any(source in after_a_layer for source in node.sources[:1])
        if name or node.kind == "norm" or any(source in after_a_layer for source in node.sources):
            after_a_layer.add(node)
        if name is None or name in seen or node.kind == "embedding":
            return outputs
        seen.add(name)
        if is_recurrent(node) and not (first and name.endswith("i2h_weight")):
            return outputs
        size = root_mean_square(inputs[0] if first else outputs[0])
        drift = abs(math.log(size)) if 0 < size < math.inf else 0
        if drift < math.log(1.1 if first else _TOLERATED_DRIFT):
            return outputs
        factors[name] = 1 / size if first else 2.0 ** -round(math.log2(size))
        with mx.autograd.pause():
            if node.kind == "rnn":
                return run([classic(inputs[0]) * factors[name], *inputs[1:]])
            classic(inputs[1]).__imul__(factors[name])
        return run(inputs)

    target.run(data, visit, substitute=substitute)
    return factors


def _scheme(
    params: dict[str, Param], weights: dict[str, Initializer], gammas: dict[str, Initializer]
) -> Scheme:
    layers = {name: param.layer for name, param in params.items() if param.layer}
    recurrent = {name for name, layer in layers.items() if layer.kind == "rnn"}
    rules = [
        Rule(init, index=layers[name].index, name=_input_matrices(name))
        for name, init in weights.items()
        if name in recurrent
    ]
    if recurrent:
        rules += [Rule(Orthogonal(), layer="rnn"), Rule(LSTMBias(), layer="rnn", role="bias")]
    plain = {layers[n].index: init for n, init in weights.items() if n not in recurrent}
    rules += _by_index(plain)
    rules += _by_index({layers[n].index: init for n, init in gammas.items()}, role="gamma")
    # A default would lose to the layers' own initializers, which may be the very problem.
    rules += [Rule(Constant(0), role="bias")]
    if any(p.role == "gamma" and p.own_init not in (None, "ones") for p in params.values()):
        rules += [Rule(Constant(1), role="gamma", layer="norm")]
    free = any(param.role == "weight" and not param.layer for param in params.values())
    return Scheme(rules, default=Normal(0.02) if free else Kaiming())


def _input_matrices(name: str) -> str:
    """A glob for the weights through which a recurrent layer reads its input."""
    return "*[lr]0_i2h_weight" if name.endswith("l0_i2h_weight") else "*i2h_weight"


def _by_index(inits: dict[Any, Initializer], role: str | None = None) -> list[Rule]:
    """Few rules that give each index its initializer.

    Every weight has one, so among weights the commonest comes last and takes the rest.
    """
    groups = defaultdict(list)
    for index in sorted(index for index in inits if index is not None):
        groups[inits[index]].append(index)
    rest = max(groups, key=lambda init: len(groups[init])) if groups and not role else None
    rules = [
        Rule(init, role=role, **selector)
        for init, indices in groups.items()
        if init != rest
        for selector in _runs(indices)
    ]
    rules.sort(key=lambda rule: np.min(rule.selectors["index"]))
    if rest:
        first, last = groups[rest][0], groups[rest][-1]
        rules.append(Rule(rest, index=first if first == last else [first, last + 1]))
    return rules


def _runs(indices: list[int]) -> Iterator[dict[str, Any]]:
    """Index selectors for ascending `indices`, one for each evenly spaced run."""
    start = 0
    while start < len(indices):
        first, end = indices[start], start + 1
        step = indices[end] - first if end < len(indices) else 1
        while end < len(indices) and indices[end] - indices[end - 1] == step:
            end += 1
        if end - start == 1 or (end - start == 2 and step > 1):
            yield {"index": first}
            end = start + 1
        else:
            yield {"index": [first, indices[end - 1] + 1], "step": step if step > 1 else None}
        start = end

"""From a model and a batch to a short Scheme."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..initializers.base import Initializer
from ..initializers.constant import Constant
from ..initializers.distributions import Normal
from ..initializers.layer_specific import LSTMBias
from ..initializers.orthogonal import Orthogonal
from ..initializers.variance import Kaiming
from ..model import Model, Replica, in_worker, open_model, replicate
from ..model.arrays import classic, root_mean_square
from ..model.batch import Batch
from ..model.description import Param, input_glob, side_of
from ..model.nodes import Node, Operator
from ..schemes.rule import Rule
from ..schemes.scheme import Scheme
from .choices import Chooser, scaled
from .keeping import keep_rules
from .start import Starter

_TOLERATED_DRIFT = 4  # in a layer's RMS, before it gets a gain of its own


def suggest(model: Any, *data: Any, keep: Sequence[str] | None = None, **task: Any) -> Scheme:
    """A Scheme under which `model` should train, from its structure and the scale of `data`.

    The model need not be initialized, and is not changed. Frozen parameters and a backbone get
    `Keep` rules; the path globs in `keep` replace the guess about the backbone.
    """
    return _suggest(open_model(model), data, keep)


@in_worker
def _suggest(model: Model, data: Sequence[Any], keep: Any) -> Scheme:
    with replicate(model, improvise=True) as replica:
        return suggestion(Starter(replica, replica.batch(data), None, keep))


def suggestion(starter: Starter) -> Scheme:
    """The scheme for a replica."""
    params, kept = starter.params, starter.kept
    chooser = Chooser(starter.graph, params)
    weights = {name: init for name, init in chooser.weights.items() if name not in kept}
    starter.start(starter.values(_scheme(params, weights, chooser.gammas, kept), 0))
    factors = _corrections(starter.replica, starter.batch, chooser, kept)
    weights = {**dict.fromkeys(factors, Orthogonal()), **weights}
    weights.update({name: scaled(weights[name], factor) for name, factor in factors.items()})
    return _scheme(params, weights, chooser.gammas, kept)


def _corrections(
    replica: Replica, batch: Batch, chooser: Chooser, kept: dict[str, str]
) -> dict[str, float]:
    """Try `draft` on the data. Returns a factor for each layer whose scale is off.

    That is a first layer, unless the data has unit scale, and any layer after operators whose
    effect the structure does not tell.
    """
    graph, factors = replica.graph, {}
    normalized = {node.weight for node in graph.flow if graph.feeds_norm(node)}
    seen: set[str | None] = {None, *chooser.silenced, *normalized, *kept}
    after_a_layer: set[Node] = set()

    def visit(node: Node, inputs: list[NDArray], run: Operator) -> list[NDArray]:
        name, outputs = node.weight, run(inputs)
        first = not any(source in after_a_layer for source in node.sources[:1])
        if name or node.kind == "norm" or any(source in after_a_layer for source in node.sources):
            after_a_layer.add(node)
        if name is None or name in seen or node.kind == "embedding":
            return outputs
        seen.add(name)
        if node.is_recurrent and not (first and side_of(name) == "input"):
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

    replica.run(batch, visit)
    return factors


def _scheme(
    params: dict[str, Param],
    weights: dict[str, Initializer],
    gammas: dict[str, Initializer],
    kept: dict[str, str],
) -> Scheme:
    layers = {name: param.layer for name, param in params.items() if param.layer}
    recurrent = {name for name, layer in layers.items() if layer.kind == "rnn"}
    rules = keep_rules(params, kept)
    rules += [
        Rule(init, index=layers[name].index, name=input_glob(name))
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

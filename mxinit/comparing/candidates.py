"""The initializations that `compare` tries, each as a config."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import mxnet as mx

from ..errors import MxinitError, located
from ..initializers.config import as_initializer
from ..initializers.constant import Keep
from ..initializers.distributions import Normal
from ..initializers.orthogonal import Orthogonal
from ..initializers.variance import Kaiming, Xavier
from ..replica.batch import Batch
from ..schemes.bound import BoundScheme
from ..schemes.rule import Rule
from ..schemes.scheme import Scheme
from ..suggesting.choices import Choice, rules_for, scaled
from ..suggesting.context import InitContext
from ..suggesting.keeping import keep_rules, keeps_everything
from ..suggesting.rescaling import LayerCall, scale_of, unit_variance
from ..suggesting.suggestion import suggestion

SUGGESTED = "suggest"  # the name of the candidate that `suggest` makes
AS_IT_IS = "as it is"  # the name of the candidate that keeps the present weights


def given_inits(inits: Any) -> dict[str, mx.init.Initializer] | None:
    """The user's candidates, checked."""
    if inits is None:
        return None
    if not isinstance(inits, Mapping) or not inits:
        raise MxinitError("inits must map names to initializers, as in {'xavier': mxinit.Xavier()}")
    found = {}
    for name, init in inits.items():
        with located(f"inits[{name!r}]"):
            init = as_initializer(init)
        found[str(name)] = init.scheme if isinstance(init, BoundScheme) else init
    return found


def candidates(
    context: InitContext,
    inits: dict[str, mx.init.Initializer] | None,
    spare: list[Batch],
    seed: int,
) -> dict[str, Callable[[], mx.init.Initializer]]:
    """For each candidate's name, a function that makes its config. Kept parameters stay kept."""
    rules = keep_rules(context.params, context.kept, context.has_positions)

    def keeping(init: mx.init.Initializer) -> mx.init.Initializer:
        return Scheme(rules, init) if rules else init

    has_values = all(name in context.held for name in context.replica.weights)
    own: dict[str, Callable[[], mx.init.Initializer]] = {}
    if has_values and not own_candidate(inits or {}):
        own[AS_IT_IS] = partial(Scheme, default=Keep())
    if inits:
        given = {name: partial(keeping, init) for name, init in inits.items()}
        return {**given, **own}
    if own and keeps_everything(context.params, context.kept):
        return own
    rules += _vector_rules(context)
    found: dict[str, Callable[[], mx.init.Initializer]] = {
        SUGGESTED: partial(suggestion, context, spare, seed),
        "Xavier": partial(keeping, Xavier()),
        "Kaiming": partial(keeping, Kaiming()),
        "LSUV": partial(_lsuv, context, rules, seed),
    }
    return {**found, **own}


def _vector_rules(context: InitContext) -> list[Rule]:
    """Rules for the vectors without a role, such as a class token, which have no fans."""
    choices = {}
    for name, param in context.params.items():
        is_vector = param.role == "weight" and len(param.shape or ()) < 2
        if is_vector and not param.own_init and not param.parts and name not in context.kept:
            choices[name] = Choice(Normal(0.02), "")
    return rules_for(context.params, choices, context.has_positions)


def own_candidate(inits: Mapping[str, Any]) -> str | None:
    """The name of the candidate that leaves the weights as they are."""
    for name, init in inits.items():
        if Keep() in (init, getattr(init, "default", None)):
            return name
    return None


def _lsuv(context: InitContext, rules: list[Rule], seed: int) -> Scheme:
    """Orthogonal weights, each with the gain that gives its layer's output a std of 1."""
    params = context.params
    layers = {
        n.weight for n in context.graph.flow if n.weight == scale_of(n) and not n.is_recurrent
    }
    names = [name for name in params if name in layers and name not in context.kept]
    names = [name for name in names if len(params[name].sizes) > 1]

    def scheme(gains: dict[str, float]) -> Scheme:
        choices = {name: Choice(scaled(Orthogonal(), gains.get(name, 1)), "") for name in names}
        return Scheme(rules + rules_for(params, choices, context.has_positions), Orthogonal())

    def decide(call: LayerCall) -> dict[str, float]:
        if call.node.weight not in layers or call.node.weight in context.kept:
            return {}
        _, factors = unit_variance(call, kept=params)  # so that no bias is scaled
        return factors

    context.replica.set_weights(context.values(scheme({}), seed))
    done = context.rescale(decide)
    return scheme({name: layer.factors.get(name, 1) for name, layer in done.items()})

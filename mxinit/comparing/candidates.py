"""The starts that `compare` tries, each as a config."""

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

SUGGESTED, AS_IT_IS = "suggest", "as it is"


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
    """For each name, the means to make its config, which keeps what has to be kept."""
    rules = keep_rules(context.params, context.kept, context.has_positions)

    def keeping(init: mx.init.Initializer) -> mx.init.Initializer:
        return Scheme(rules, init) if rules else init

    has_values = all(name in context.held for name in context.replica.weights)
    own = (
        {AS_IT_IS: partial(Scheme, default=Keep())}
        if has_values and not own_candidate(inits or {})
        else {}
    )
    if inits:
        return {**{name: partial(keeping, init) for name, init in inits.items()}, **own}
    if own and keeps_everything(context.params, context.kept):
        return {**own}
    # The fan-based ones cannot fill a vector, such as a class token, that has no role.
    vectors = {
        name: Choice(Normal(0.02), "")
        for name, p in context.params.items()
        if p.role == "weight" and len(p.shape or ()) < 2 and not (p.own_init or p.parts)
    }
    rules += rules_for(context.params, {n: c for n, c in vectors.items() if n not in context.kept})
    found: dict[str, Callable[[], mx.init.Initializer]] = {
        SUGGESTED: partial(suggestion, context, spare, seed),
        "Xavier": partial(keeping, Xavier()),
        "Kaiming": partial(keeping, Kaiming()),
        "LSUV": partial(_lsuv, context, rules, seed),
    }
    return {**found, **own}


def own_candidate(inits: Mapping[str, Any]) -> str | None:
    """The name of the candidate that leaves the weights as they are."""
    return next(
        (n for n, init in inits.items() if Keep() in (init, getattr(init, "default", None))), None
    )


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

    def decide(reached: LayerCall) -> dict[str, float]:
        return (
            unit_variance(reached, params)[1]
            if reached.node.weight in layers - set(context.kept)
            else {}
        )

    context.replica.restart(context.values(scheme({}), seed))
    done = context.rescale(decide)
    return scheme({name: layer.factors.get(name, 1) for name, layer in done.items()})

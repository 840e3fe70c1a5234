"""Put a config under a script's nets, just before each first trains."""

from __future__ import annotations

from glob import escape
from typing import Any
from weakref import WeakSet

import mxnet as mx
from mxnet import gluon

from ..errors import MxinitError
from ..initializers.constant import Keep
from ..model import GluonModel, Model, open_model
from ..model.origins import Origin
from ..param import Param
from ..replica import describe, open_ready
from ..schemes.initialize import draw
from ..schemes.resolver import Resolver
from ..schemes.rule import Rule, RuleSet
from ..schemes.scheme import Scheme
from ..schemes.sites import holders_of


class Starting:
    """Called with a block and its inputs, or with a Module. It rewrites only what was drawn.

    A script may have several nets, so a rule has to match in just one of them.
    """

    def __init__(self, init: mx.init.Initializer | None) -> None:
        self._init, self._seen = init, WeakSet[Any]()
        self._done: set[Any] = set()  # the Gluon parameters
        #: The parameters that held drawn values, and the others.
        self.drawn, self.kept = set[str](), set[str]()
        self._rules = dict(init.all_rules()) if isinstance(init, RuleSet) else {}
        self._unmatched = {
            n for n, rule in self._rules.items() if rule.name or rule.path or rule.is_positional
        }

    def __call__(self, source: Any, *data: Any) -> None:
        """Give the start to a model that has not been seen yet."""
        if source in self._seen:
            return
        self._seen.add(source)
        if isinstance(source, gluon.Block) and not GluonModel(source).parameters:
            return
        with mx.autograd.pause():
            model = open_ready(source, data)
            origins = model.origins()
            self.kept.update(name for name, origin in origins.items() if origin is not Origin.DRAWN)
            names = origins.keys() - self.kept
            self.drawn.update(names)
            if isinstance(model, GluonModel):
                names = {name for name in names if model.parameters[name] not in self._done}
                self._done.update(model.parameters.values())
            if self._init and names:
                self._rewrite(model, self._described(model, data), names)

    def _described(self, model: Model, data: Any) -> dict[str, Param]:
        """Paths and positions start at the whole net, also if that is never called as a whole."""
        own = describe(model, data)
        if not isinstance(model, GluonModel):
            return own
        holders = {
            b: held
            for b, held in holders_of(model.parameters).items()
            if held > set(model.parameters.values())
        }
        if not holders:
            return own
        whole = describe(open_model(max(holders, key=lambda block: len(holders[block]))))
        return {**whole, **{n: p for n, p in own.items() if not whole[n].layer and p.layer}}

    def _rewrite(self, model: Model, params: dict[str, Param], names: set[str]) -> None:
        resolver = Resolver(self._init, params, model.default_scale)
        pieces = [piece for param in params.values() for piece in param.parts or [param]]
        self._unmatched = {
            n
            for n in self._unmatched
            if not any(self._rules[n].matches(p, resolver.depth) for p in pieces)
        }
        values = draw(resolver, model.values(), len(self._seen), True, names)
        model.write(values, drawn=values)

    def require_matches(self) -> None:
        """Raise for a rule that picks by name, path or position, and has found nothing."""
        if self._init and not self._seen:
            raise MxinitError("the script trains no block and no Module, so it cannot get a start")
        kept = set(map(escape, self.kept))
        unmatched = [n for n in self._unmatched if self._rules[n].name not in kept]
        if unmatched:
            raise MxinitError(f"--init: {min(unmatched)} matches no parameter of the script's nets")


def by_name(scheme: Scheme, params: dict[str, Param]) -> Scheme:
    """The same start with a rule for each parameter's name, which needs no whole model."""
    resolver = Resolver(scheme, params, GluonModel.default_scale)
    chosen = (choice for name in params for choice in resolver.assignments(name))
    ruled = (
        c for c in chosen if c.param.role != "constant" and (c.by_rule or c.origin == "default")
    )
    return Scheme(
        [
            Rule(
                c.init,
                name=escape(c.param.name),
                role=None if isinstance(c.init, Keep) else c.param.role,
            )
            for c in ruled
        ]
    )

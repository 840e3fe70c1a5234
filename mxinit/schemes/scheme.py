"""Ordered rules that are themselves an initializer."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import mxnet as mx
from mxnet.ndarray import NDArray

from ..errors import MxinitError, located
from ..initializers.base import Initializer
from ..initializers.config import as_initializer, checked_keys
from ..model import GluonModel, ModuleModel, open_model
from ..model.arrays import fill_in_place
from ..model.description import Param, role_from_name
from .assignment import Assignment, without_rule
from .bound import BoundScheme
from .rule import Rule, source_of

MAX_RULES = 10_000


class Scheme(Initializer):
    """The first rule that matches a parameter fills it, also over a layer's own initializer.

    `default` acts on the rest as a whole-model initializer does. With none, the rest get what
    MXNet would give them.

    >>> print(Scheme([Rule("zeros", role="gamma")], default="mxinit.lecun").dumps())
    ["mxinit.scheme", {"default": ["mxinit.lecun", {"rnd_type": "gaussian"}], "rules": [
      {"role": "gamma", "init": ["mxinit.constant", {"value": 0.0}]}]}]
    """

    _yields_to_own_init = False
    rules: tuple[Rule, ...]
    default: mx.init.Initializer | None

    def __init__(self, rules: Sequence[Rule | dict[str, Any]] = (), default: Any = None) -> None:
        if not isinstance(rules, (list, tuple)):
            raise MxinitError(f"rules must be a list, not {reprlib.repr(rules)}")
        if len(rules) > MAX_RULES:
            raise MxinitError(f"{len(rules)} rules are more than the limit of {MAX_RULES}")
        with located("default"):
            default = None if default is None else as_initializer(default)
        checked = tuple(_as_rule(number, rule) for number, rule in enumerate(rules, start=1))
        super().__init__(rules=checked, default=default)

    def bind(self, model: Any, seed: int | None = None, *, data: Any = ()) -> BoundScheme:
        """An initializer that knows `model`, for `net.initialize`, `init_params` and `fit`.

        With a `seed`, a parameter's values depend only on it, the parameter's path, its layer
        and its initializer. `data` is needed only for `index` rules on an imperative Block.
        """
        inputs = data if isinstance(data, (list, tuple)) else [data]
        bound = BoundScheme(self, open_model(model), seed, inputs)
        bound.plan.check(bound.plan.params)
        return bound

    def assign(self, param: Param, depth: int, scale: float) -> Assignment:
        """The initializer for `param`, in a model of `depth` weighted layers.

        MXNet's default for that model is U(-scale, scale).
        """
        for number, rule in enumerate(self.rules, start=1):
            if rule.matches(param, depth):
                chosen = Assignment(param, rule.init, _label(number, rule))
                if isinstance(rule.init, Scheme):
                    inner = rule.init.assign(param, depth, scale)
                    chosen = replace(inner, origin=f"{chosen.origin}, {inner.origin}")
                return replace(chosen, by_rule=True, covered=True)
        if isinstance(self.default, Scheme):
            inner = self.default.assign(param, depth, scale)
            return replace(inner, origin=f"default, {inner.origin}") if inner.by_rule else inner
        return without_rule(param, self.default, scale)

    def all_rules(self) -> Iterator[tuple[str, Rule]]:
        """Each rule with its label, those of nested schemes too."""
        for number, rule in enumerate(self.rules, start=1):
            yield _label(number, rule), rule
        for inner in (*(rule.init for rule in self.rules), self.default):
            if isinstance(inner, Scheme):
                yield from ((f"nested {label}", rule) for label, rule in inner.all_rules())

    def _fill_model_param(self, param: Param, arr: NDArray, in_gluon: bool) -> None:
        for label, rule in self.all_rules():
            if {"path", "layer", "index"} & rule.selectors.keys():
                raise MxinitError(
                    f"{label} needs the model, which MXNet does not show to an initializer: "
                    "pass scheme.bind(model), or call mxinit.initialize(model, scheme)"
                )
        scale = (GluonModel if in_gluon else ModuleModel).default_scale
        param = replace(param, own_init=None) if param.own_init is self else param
        assignment = self.assign(param, 0, scale)
        fill_in_place(arr, lambda out: assignment.fill(out, None, self))

    def _fill_array(self, param: Param, arr: NDArray) -> None:
        self._fill_model_param(replace(param, role=role_from_name(param.name)), arr, True)

    def dumps(self) -> str:
        """The config, with a line for each rule."""
        default = self.default.dumps() if self.default else json.dumps(None)
        rules = ",".join(f"\n  {rule.dumps()}" for rule in self.rules)
        return f'["{self.registered_name}", {{"default": {default}, "rules": [{rules}]}}]'

    def __repr__(self) -> str:
        rules = "".join(f"\n    {rule!r}," for rule in self.rules) + "\n" * bool(self.rules)
        return f"Scheme([{rules}], default={source_of(self.default)})"


def _label(number: int, rule: Rule) -> str:
    return f"rule {number} ({rule.describe() or 'all weights'})"


def _as_rule(number: int, rule: Any) -> Rule:
    with located(f"rule {number}"):
        if isinstance(rule, dict):
            return Rule(**checked_keys(rule, Rule))
        if not isinstance(rule, Rule):
            raise MxinitError(f'expected a Rule or {{"init": ...}}, not {reprlib.repr(rule)}')
        return rule

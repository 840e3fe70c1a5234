"""The config of `--init`, and the account of what it has reached in a script."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any

import mxnet as mx

from ..errors import MxinitError
from ..initializers.constant import Keep
from ..initializers.fitted import Fitted, Seeded
from ..initializers.pretrained import Pretrained
from ..model import GluonModel, Model
from ..model.origins import Origin, is_draw
from ..param import RUNNING_ROLES, Param
from ..schemes.loading import OpenFiles
from ..schemes.resolver import ORIGIN_OWN, Assignment, Resolver
from ..schemes.rule import Rule, RuleSet, rules_of
from ..schemes.scheme import Scheme

_INITIALIZED = "initialized"
_LOADED = "kept, as the script loads, sets or computes them"
_OWN = "kept, as their layers have initializers of their own"
_LEFT = "kept, as the config leaves them to the script"
_MAX_NAMES = 4


class InitConfig:
    """Values that were fitted to data go to the first net only, until that takes its first step."""

    def __init__(self, init: mx.init.Initializer) -> None:
        self.init = init
        self.has_trained = False
        self._formulas = _formulas_of(init)
        self._rules = dict(rules_of(init))
        self._unmatched = {
            label: rule
            for label, rule in self._rules.items()
            if rule.is_specific and not isinstance(rule.init, Keep)
        }
        self._receivers: dict[int, Any] = {}  # the parameter that each Fitted has gone to
        self._chosen: dict[str, Assignment] = {}

    @property
    def has_rules(self) -> bool:
        """Whether a parameter's initializer depends on its place in the net."""
        return isinstance(self.init, (RuleSet, Pretrained))

    @property
    def needs_the_whole_net(self) -> bool:
        """Whether it picks by path or by position."""
        return isinstance(self.init, Pretrained) or any(
            rule.path or rule.is_positional for rule in self._rules.values()
        )

    def may_cover(self, params: list[Param]) -> bool:
        """Whether the config may be meant for them, and not just for another net of the script."""
        if not isinstance(self.init, RuleSet) or self.init.default or self.needs_the_whole_net:
            return bool(params)
        rules = self._rules.values()
        return any(rule.layer or rule.may_match(param) for rule in rules for param in params)

    def choose(
        self, params: dict[str, Param], names: list[str], identity: Callable[[str], Any]
    ) -> dict[str, mx.init.Initializer]:
        """The initializer to pass for those `names` that the config does not keep."""
        self.note_matches(params)
        assignments = self._assignments(self.init, params, names)
        fitted = {id(a.init): identity(n) for n, a in assignments.items() if _is_fitted(a.init)}
        is_first = all(self._receivers.setdefault(key, x) is x for key, x in fitted.items())
        init = self.init if is_first and not self.has_trained else self._formulas
        self._chosen.update(assignments)
        return {name: init for name in names if not isinstance(assignments[name].init, Keep)}

    def _assignments(
        self, init: mx.init.Initializer, params: dict[str, Param], names: list[str]
    ) -> dict[str, Assignment]:
        with closing(OpenFiles()) as files:
            resolver = Resolver(init, params, GluonModel.default_scale, files=files)
            return {name: resolver.assignments(name)[0] for name in names}

    def note_matches(self, params: dict[str, Param]) -> None:
        """A script may have several nets, and a rule has to match in just one of them."""
        resolver = Resolver(self.init, params, GluonModel.default_scale)
        self._unmatched = {n: r for n, r in self._unmatched.items() if not resolver.matches(r)}

    @property
    def has_unmatched_rules(self) -> bool:
        """Whether a rule that picks by name, path or position has found nothing so far."""
        return bool(self._unmatched)

    def require_matches(self) -> None:
        """Raise if there is such a rule."""
        for label in self._unmatched:
            raise MxinitError(f"--init: {label} matches no parameter of the script's nets")

    def account(self, model: Model, given: Iterable[str]) -> list[str]:
        """What became of the weights of a model that is about to take its first step.

        The config itself has `given` some their values. Raises if layers have overruled all of it.
        """
        origins = model.origins()
        groups = defaultdict(list)
        for name, param in model.declared().items():
            if name in origins and param.role not in ("constant", *RUNNING_ROLES):
                is_loaded = origins[name] is not Origin.DRAWN and name not in given
                groups[_LOADED if is_loaded else self._fate_of(param)].append(param)
        has_effect = any(
            param.role == "weight" or self._chosen[param.name].by_rule
            for param in groups[_INITIALIZED]
        )
        if groups[_OWN] and not has_effect:
            raise MxinitError(
                f"--init cannot take effect, as {groups[_OWN][0].path} and every other new weight "
                "has an initializer of its own. Only a scheme's rule overrules that"
            )
        return [_line(what, xs) for what, xs in groups.items() if xs or what == _INITIALIZED]

    def _fate_of(self, param: Param) -> str:
        chosen = self._chosen.get(param.name)
        if not chosen or isinstance(chosen.init, Keep):
            return _LEFT
        return _OWN if chosen.origin == ORIGIN_OWN and param.role == "weight" else _INITIALIZED

    def hands_over(self, name: str) -> bool:
        """Whether the config fills a parameter with values that count as loaded."""
        init = self._chosen[name].init if name in self._chosen else Keep()
        return not isinstance(init, Keep) and not is_draw(init)


def _line(what: str, params: list[Param]) -> str:
    paths = [param.path for param in params]
    if len(paths) > _MAX_NAMES:
        paths[_MAX_NAMES - 1 : -1] = ["..."]
    return f"{len(params)} parameters {what}: {', '.join(paths)}".rstrip(": ")


def _is_fitted(init: Any) -> bool:
    return isinstance(init, Fitted)


def _formulas_of(init: mx.init.Initializer) -> mx.init.Initializer:
    """A scheme from `suggest` without its fitted values, and so without its fixed draws."""
    if not (isinstance(init, RuleSet) and any(_is_fitted(rule.init) for rule in init.rules)):
        return init
    if not any(isinstance(x, Seeded) or getattr(x, "formula", None) for x in _parts_of(init)):
        return init  # the user's own arrays
    formulas = [(_formula_of(rule.init), rule) for rule in init.rules]
    rules = [Rule(formula, **rule.selectors) for formula, rule in formulas if formula]
    return Scheme(rules, _formula_of(init.default))


def _parts_of(scheme: RuleSet) -> list[Any]:
    return [scheme.default, *(rule.init for rule in scheme.rules)]


def _formula_of(init: Any) -> Any:
    if isinstance(init, Fitted):
        return init.formula
    return init.init if isinstance(init, Seeded) else init

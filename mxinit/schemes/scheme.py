"""Ordered rules that are themselves an initializer."""

from __future__ import annotations

import json
import reprlib
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ..errors import MxinitError, located
from ..initializers.config import as_initializer, checked_keys
from ..initializers.fitted import Fitted
from ..model import open_model
from .bound import BoundScheme
from .rule import Reason, Rule, RuleSet, source_of

MAX_RULES = 10_000
_MAX_LINES = 36  # of rules, in print


class Scheme(RuleSet):
    """The first rule that matches a parameter fills it, also over a layer's own initializer.

    `default` acts on the rest as a whole-model initializer does. With none, the rest get what
    MXNet would give them.

    >>> print(Scheme([Rule("zeros", role="gamma")], default="mxinit.lecun").dumps())
    ["mxinit.scheme", {"default": ["mxinit.lecun", {"rnd_type": "gaussian"}], "rules": [
      {"role": "gamma", "init": ["mxinit.constant", {"value": 0.0}]}]}]
    """

    notes: tuple[str, ...] = ()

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
        The rules are checked at once.
        """
        inputs = data if isinstance(data, (list, tuple)) else [data]
        return BoundScheme(self, open_model(model), seed, inputs)

    def dumps(self) -> str:
        """The config, with a line for each rule."""
        default = self.default.dumps() if self.default else json.dumps(None)
        rules = ",".join(f"\n  {rule.dumps()}" for rule in self.rules)
        return f'["{self.registered_name}", {{"default": {default}, "rules": [{rules}]}}]'

    def __repr__(self) -> str:
        lines = _rule_lines([rule for rule in self.rules if not isinstance(rule.init, Fitted)])
        lines += _fitted_lines([rule for rule in self.rules if isinstance(rule.init, Fitted)])
        for note in self.notes:
            lines += _comment(note)
        rules = "".join(f"\n    {line}" for line in lines)
        if lines:
            rules += "\n"
        return f"Scheme([{rules}], default={source_of(self.default)})"

    def with_notes(self, notes: Sequence[str]) -> Scheme:
        """The same scheme, printed with remarks. They are no part of its config."""
        noted = Scheme(self.rules, self.default)
        noted.__dict__["notes"] = tuple(notes)
        return noted


def _rule_lines(rules: list[Rule]) -> list[str]:
    """Return the source of each rule under its reason, without the middle if that is too long."""
    lines = []
    for rule in rules:
        lines += _comment(rule.why)
        lines.append(_cut(f"{rule!r},"))
    if len(lines) > _MAX_LINES:
        lines[_MAX_LINES - 4 : -4] = ["# ... dumps() has all the rules ..."]
    return lines


def _fitted_lines(rules: list[Rule]) -> list[str]:
    """Summarize rules with `Fitted` by their reason, since their values tell a reader nothing."""
    layers_by_explanation: dict[str, list[str]] = defaultdict(list)
    for rule in rules:
        reason = Reason.parse(rule.why)
        layers_by_explanation[reason.explanation].append(reason.layers)
    lines = []
    for explanation, layers in layers_by_explanation.items():
        covered = layers[0] if len(layers) == 1 else f"{layers[0]} and {len(layers) - 1} more"
        lines += _comment(str(Reason(covered, explanation)))
        lines.append(f"*{len(layers)} rules with Fitted(...),")
    return lines


def _cut(line: str) -> str:
    """Shorten a line that would fill the screen, such as a bias for 5,000 classes."""
    return line if len(line) <= 200 else f"{line[:100]} ... {line[-60:]}"


def _comment(text: str) -> list[str]:
    return [f"# {line}" for line in textwrap.wrap(" ".join(text.split()), 90)]


def _as_rule(number: int, rule: Any) -> Rule:
    with located(f"rule {number}"):
        if isinstance(rule, dict):
            return Rule(**checked_keys(rule, Rule))
        if not isinstance(rule, Rule):
            raise MxinitError(f'expected a Rule or {{"init": ...}}, not {reprlib.repr(rule)}')
        return rule

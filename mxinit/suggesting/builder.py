"""The scheme under construction, which the recipes fill in one after another."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np

from ..arrays import to_mxnet
from ..graph.nodes import Node
from ..initializers.config import as_initializer
from ..initializers.constant import Constant
from ..initializers.distributions import Normal
from ..initializers.fitted import Fitted, Seeded
from ..initializers.orthogonal import Orthogonal
from ..initializers.variance import Kaiming
from ..param import Param
from ..schemes.rule import Rule
from ..schemes.scheme import Scheme
from .choices import Choice, rules_for, scaled
from .context import InitContext
from .keeping import keep_rules

#: The kinds of node that are skipped in the search for the next layer or activation.
SEE_THROUGH = ("identity", "norm", "pool", "reshape")
ZERO = Constant(0)


def is_recurrent(param: Param) -> bool:
    """Whether the parameter belongs to a recurrent layer or cell."""
    return param.layer is not None and param.layer.kind == "rnn"


class SchemeBuilder:
    """Collects an initializer for each parameter in `choices`, and turns them into a Scheme."""

    def __init__(self, context: InitContext) -> None:
        self.context = context
        self.graph = context.graph
        self.params = context.params
        self.choices: dict[str, Choice] = {}
        self.extra_rules: list[Rule] = []  # they come after the rules for the choices
        self.notes: dict[str, str] = {}  # by subject
        #: The weights whose input has a scale that no recipe expects.
        self.unexplained: list[str] = []
        self.own: list[str] = []  # the parameters that are left to their own initializer on purpose
        #: The RMS that a layer's output is meant to have, where that is not about 1.
        self.sizes: dict[str, float] = {}
        #: The parameters whose scale is deliberate, and is not to be fitted to the data.
        self.settled: set[str] = set(context.kept)
        #: For a parameter that starts at zero, what it gets instead if that blocks its gradient.
        self.fallbacks: dict[str, Choice] = {}
        #: The weights that start small, as their outputs are multiplied with each other.
        self.small: set[str] = set()
        #: The tables that are added to the signal, such as position embeddings.
        self.tables: list[str] = []
        #: The seed of every random draw. It is fixed once layers are fitted to those draws.
        self.seed: int | None = None
        self.is_regression = False  # the loss has its minimum at targets, and not at infinity
        self.stored = 0  # the number of fitted values
        #: For each weight that is not recurrent, the nodes that use it.
        self.calls: dict[str, list[Node]] = defaultdict(list)
        for node in self.graph.flow:
            layer = self.params[node.weight].layer if node.weight else None
            if node.weight and layer and layer.kind != "rnn":
                self.calls[node.weight].append(node)

    def param(self, layer: Node) -> Param:
        """The weight of a layer."""
        return self.params[layer.weight or ""]

    def choose(self, name: str, init: Any, why: str) -> None:
        """Give a parameter an initializer, unless it is kept."""
        product = self.calls[name][0].product if name in self.calls else None
        for part in (name, *(product.parts if product else ())):
            if part not in self.context.kept and self.params[part].role != "constant":
                self.choices[part] = Choice(init, why)

    def values(self, name: str) -> np.ndarray:
        """A copy of what a parameter holds in the replica."""
        return self.context.replica.weights[name].asnumpy()

    def fit(self, name: str, values: np.ndarray, why: str) -> None:
        """Give a parameter these values, also in the replica."""
        replica = self.context.replica
        formula = Orthogonal() if self.params[name].role == "weight" else ZERO
        if name in self.choices:
            formula = self.choices[name].init
        init = Fitted.of(values, formula)
        self.choose(name, init, why)
        self.stored += values.size // 2 if init.pairs else values.size
        replica.weights.update(replica.copies({name: to_mxnet(values)}))

    def scale(self, name: str, factor: float, why: str) -> None:
        """Multiply the initializer that a parameter has been given, and add to the reason."""
        if name in self.choices:
            choice = self.choices[name]
            self.choose(name, scaled(choice.init, factor), f"{choice.why}; {why}")

    def activation_before(self, layer: Node) -> Node | None:
        """The activation whose output a layer reads."""
        before = layer.sources[0].behind(*SEE_THROUGH)
        return before if before.curve else None

    def activation_after(self, layer: Node) -> Node | None:
        """The activation that alone reads a layer's output."""
        after = self.graph.after(layer, *SEE_THROUGH)
        return after if after and after.curve else None

    def unknown(self) -> list[Param]:
        """The weights that no recipe has understood."""
        weights = [p for p in self.params.values() if p.role == "weight" and p.trainable]
        recurrent = {name for name, p in self.params.items() if is_recurrent(p)}
        known = {*self.choices, *self.settled, *recurrent}
        return [param for param in weights if param.name not in known]

    def scheme(self) -> Scheme:
        """The rules so far. The default resets biases and norm layers, and fills the rest."""
        by_position = self.context.has_positions
        rules = keep_rules(self.params, self.context.kept, by_position)
        ordered = {name: self.choices[name] for name in self.params if name in self.choices}
        rules += rules_for(self.params, ordered, by_position)
        rules += self.extra_rules
        has_free_weight = any(not param.layer and not param.own_init for param in self.unknown())
        default: Any = Normal(0.02) if has_free_weight else Kaiming()
        if self.seed is not None:
            rules += rules_for(self.params, self._own_random_choices(), by_position)
            rules = [
                Rule(self._seeded(rule.init), why=rule.why, **rule.selectors) for rule in rules
            ]
            default = self._seeded(default)
        return Scheme(rules, default).with_notes([*self.notes.values()])

    def _own_random_choices(self) -> dict[str, Choice]:
        """The layers' own random initializers that remain in use. Seeding them takes a rule."""
        choices = {}
        for param in self.params.values():
            if not param.own_init or param.name in self.context.kept or param.role == "constant":
                continue
            init = as_initializer(param.own_init)
            if param.name not in self.choices and getattr(init, "random", False):
                choices[param.name] = Choice(init, "")
        return {name: choices[name] for name in sorted(choices)}

    def _seeded(self, init: Any) -> Any:
        by = "position" if self.context.has_positions else "path"
        return Seeded(init, self.seed or 0, by) if getattr(init, "random", False) else init

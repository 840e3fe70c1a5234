"""A suggestion in the making, which the recipes fill in one after another."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from ..graph.nodes import Node
from ..initializers.constant import Constant
from ..initializers.distributions import Normal
from ..initializers.variance import Kaiming
from ..param import Param
from ..schemes.rule import Rule
from ..schemes.scheme import Scheme
from .choices import Choice, rules_for, scaled
from .keeping import keep_rules
from .starter import Starter

#: What a signal passes without losing its kind.
SEE_THROUGH = ("identity", "norm", "pool", "reshape")


class Draft:
    """`choices` has the initializer of each parameter that gets a rule."""

    def __init__(self, starter: Starter) -> None:
        self.starter, self.graph, self.params = starter, starter.graph, starter.params
        self.choices: dict[str, Choice] = {}
        self.extra_rules: list[Rule] = []  # that follow the choices
        self.notes: list[str] = []
        self.own: list[str] = []  # the parameters that are left to their own initializer on purpose
        #: The RMS that a layer's output is meant to have, where that is not about 1.
        self.sizes: dict[str, float] = {}
        #: The parameters whose scale is deliberate, and is not to be fitted to the data.
        self.settled: set[str] = set(starter.kept)
        #: For a parameter that starts at zero, what it gets instead if that blocks its gradient.
        self.fallbacks: dict[str, Choice] = {}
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
            if part not in self.starter.kept and self.params[part].role != "constant":
                self.choices[part] = Choice(init, why)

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
        weights = (p for p in self.params.values() if p.role == "weight" and p.trainable)
        recurrent = {name for name, p in self.params.items() if p.layer and p.layer.kind == "rnn"}
        known = {*self.choices, *self.settled, *recurrent}
        return [param for param in weights if param.name not in known]

    def scheme(self) -> Scheme:
        """The draft as it stands. The default resets biases and norm layers, and fills the rest."""
        rules = keep_rules(self.params, self.starter.kept)
        ordered = {name: self.choices[name] for name in self.params if name in self.choices}
        rules += rules_for(self.params, ordered) + self.extra_rules
        free = any(not param.layer and not param.own_init for param in self.unknown())
        return Scheme(rules, Normal(0.02) if free else Kaiming()).with_notes(self.notes)


ZERO = Constant(0)

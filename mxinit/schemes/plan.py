"""A scheme laid over a model's parameters."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING

from ..errors import MxinitError, nearest
from ..initializers.layer_specific import LSTMBias
from ..model.description import Param
from .assignment import Assignment
from .rule import Rule

if TYPE_CHECKING:
    from .scheme import Scheme


class Plan:
    """`assignments[name]` has one entry, or one for each part of a fused RNN's vector."""

    def __init__(self, scheme: Scheme, params: dict[str, Param], scale: float) -> None:
        self.params = params
        pieces = [piece for param in params.values() for piece in param.parts or [param]]
        indices = [p.layer.index for p in pieces if p.layer and p.layer.index is not None]
        depth = max(indices, default=-1) + 1
        # The parts of a fused RNN are known only once its Module is bound.
        if not any(p.shape is None and p.layer and p.layer.kind == "rnn" for p in pieces):
            for label, rule in scheme.all_rules():
                _require_match(label, rule, pieces, depth)
        chosen = {piece.name: scheme.assign(piece, depth, scale) for piece in pieces}
        self.assignments = {
            name: [_lone_forget_bias(chosen, piece.name) for piece in param.parts or [param]]
            for name, param in params.items()
        }

    def check(self, names: Collection[str]) -> None:
        """Raise for the first of the parameters `names` that cannot take its initializer."""
        for name, assignments in self.assignments.items():
            for assignment in assignments if name in names else ():
                assignment.check()


def _lone_forget_bias(chosen: dict[str, Assignment], name: str) -> Assignment:
    """LSTMBias leaves `h2h_bias` at zero, unless that is the only one of the two it is given."""
    assignment, twin = chosen[name], chosen.get(name.replace("h2h_bias", "i2h_bias"))
    if isinstance(assignment.init, LSTMBias) and twin and not isinstance(twin.init, LSTMBias):
        param = assignment.param
        return replace(assignment, param=replace(param, name=twin.param.name, paths=(param.path,)))
    return assignment


def _require_match(label: str, rule: Rule, params: list[Param], depth: int) -> None:
    if not {"name", "path", "index"} & rule.selectors.keys():
        return
    if any(rule.matches(param, depth) for param in params):
        return
    roles = sorted({param.role for param in params if rule.locates(param, depth)})
    if rule.index is not None and not depth:
        hint = " The order of this model's layers is not known: pass a batch of data."
    elif roles:
        hint = f" It selects only parameters with the role {' or '.join(roles)}."
    elif rule.path or rule.name:
        known = [p.path if rule.path else p.name for p in params]
        glob = rule.path or rule.name or ""
        if glob.endswith(".*"):
            known = [f"{text[: i + 1]}*" for text in known for i, c in enumerate(text) if c == "."]
        hint = nearest(glob, dict.fromkeys(known)) or f" The model has {', '.join(known[:3])}, ..."
    else:
        hint = f" The model has {depth} weighted layers."
    raise MxinitError(f"{label} matches no parameter.{hint}")

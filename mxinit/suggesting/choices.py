"""Turn an initializer for each parameter into a few rules that have the same effect."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from glob import escape
from typing import Any, NamedTuple

from ..initializers.base import Initializer, arguments_of
from ..initializers.gains import gain_value
from ..param import Param
from ..schemes.rule import Rule


@dataclass(frozen=True)
class Choice:
    """An initializer, and the reason for it in words."""

    init: Any
    why: str


class _Group(NamedTuple):
    """The parameters that rules by index can select with the same `layer` and `role`."""

    is_product: bool
    role: str


class _Place(NamedTuple):
    """What a rule by index knows of a parameter."""

    group: _Group
    position: int


def rounded(value: float, digits: int = 3) -> float:
    """`value` to a few digits, for people to read."""
    return float(f"{value:.{digits}g}")


def scaled(init: Initializer, factor: float) -> Initializer:
    """`init` with `factor` times its gain."""
    arguments = arguments_of(init)
    if "init" in arguments:
        return type(init)(**{**arguments, "init": scaled(arguments["init"], factor)})
    key = next(key for key in ("gain", "sigma", "value") if key in arguments)
    if factor == 1:
        return init
    return type(init)(**{**arguments, key: rounded(gain_value(arguments[key]) * factor)})


def rules_for(
    params: dict[str, Param], choices: dict[str, Choice], has_positions: bool = True
) -> list[Rule]:
    """Rules that give each parameter its choice.

    They select by index wherever that is unambiguous, since an index survives an export.
    """
    if not has_positions:
        return _by_path(params, choices)
    params_at = defaultdict(list)
    for param in params.values():
        place = _place(param)
        if place:
            params_at[place].append(param)
    unplaced = {}
    placed: dict[_Group, dict[int, Choice]] = defaultdict(dict)
    for name, choice in choices.items():
        place = _place(params[name])
        if place and all(choices.get(other.name) == choice for other in params_at[place]):
            placed[place.group][place.position] = choice
        else:
            unplaced[name] = choice
    rules = _by_path(params, unplaced)
    for group, chosen in placed.items():
        existing = {at.position: found[0] for at, found in params_at.items() if at.group == group}
        rules += _by_index(group, chosen, existing)
    return rules


def _by_index(group: _Group, chosen: dict[int, Choice], existing: dict[int, Param]) -> list[Rule]:
    """Rules for the `chosen` positions of a group. `existing` has a parameter for every one."""
    rules = []
    for run, choice in _spans(chosen, set(existing)):
        covered = [existing[position] for position in run if chosen.get(position) == choice]
        rule = Rule(
            choice.init,
            layer="product" if group.is_product else None,
            role=None if group.role == "weight" else group.role,
            index=[run.start, run.stop] if len(run) > 1 else run.start,
            step=run.step if run.step > 1 else None,
            why=_reason(covered, choice),
        )
        rules.append(rule)
    return rules


def _by_path(params: dict[str, Param], choices: dict[str, Choice]) -> list[Rule]:
    """Rules by path. They match only its end where that is exact, as an export's names do too."""
    groups = defaultdict(list)
    for name in choices:
        param = params[name]
        ending = param.path.rpartition(".")[2]
        groups[ending, param.role].append(param)
    rules = []
    for (ending, kind), group in groups.items():
        role = None if kind == "weight" else kind
        common = Counter(choices[param.name] for param in group).most_common(1)[0][0]
        shared = [param for param in group if choices[param.name] == common]
        wide = Rule(common.init, path=f"*{escape(ending)}", role=role, why=_reason(shared, common))
        is_exact = sum(wide.matches(param, (0, 0)) for param in params.values()) == len(group)
        for param in group:
            choice = choices[param.name]
            if not is_exact or choice != common:
                why = _reason([param], choice)
                rules.append(Rule(choice.init, path=escape(param.path), role=role, why=why))
        if is_exact:
            rules.append(wide)
    return rules


def _reason(params: list[Param], choice: Choice) -> str:
    """The `why` of a rule: the layers that it covers, and the choice's reason."""
    first = params[0].path
    last = params[-1].path
    covered = f"{len(params)} layers, {first} to {last}" if len(params) > 1 else first
    return f"{covered}: {choice.why}" if choice.why else ""


def _place(param: Param) -> _Place | None:
    if not param.layer:
        return None
    is_product = param.layer.kind == "product"
    position = param.layer.place if is_product else param.layer.index
    return None if position is None else _Place(_Group(is_product, param.role), position)


def _spans(chosen: dict[int, Choice], existing: set[int]) -> list[tuple[range, Choice]]:
    """Ranges of positions with their choices, in the order of their rules.

    The commonest choice gets a single range at the end, if every position in it has a choice.
    """
    positions_of = defaultdict(list)
    for position in sorted(chosen):
        positions_of[chosen[position]].append(position)
    commonest = max(positions_of, key=lambda choice: len(positions_of[choice]))
    span = range(positions_of[commonest][0], positions_of[commonest][-1] + 1)
    takes_the_rest = existing.intersection(span) <= chosen.keys()
    if takes_the_rest:
        del positions_of[commonest]
    spans = []
    for choice, positions in positions_of.items():
        spans += [(run, choice) for run in _runs(positions)]
    spans.sort(key=lambda pair: pair[0].start)
    if takes_the_rest:
        spans.append((span, commonest))
    return spans


def _runs(positions: list[int]) -> Iterator[range]:
    """Ascending `positions` as evenly spaced runs, which may interleave."""
    left = set(positions)
    for first in positions:
        if first in left:
            steps = [later - first for later in sorted(left)[1:9]] or [1]
            run = max((_run_from(first, step, left) for step in steps), key=len)
            if len(run) <= 2 and run.step != 1:
                run = range(first, first + 1)
            left.difference_update(run)
            yield run


def _run_from(first: int, step: int, positions: set[int]) -> range:
    last = first
    while last + step in positions:
        last += step
    return range(first, last + 1, step if last > first else 1)

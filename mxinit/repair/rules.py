"""From an initializer for each parameter to a few rules that give just those."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from glob import escape
from typing import Any

from ..initializers.base import Initializer, arguments_of
from ..initializers.gains import gain_value
from ..model.description import Param
from ..schemes.rule import Rule


@dataclass(frozen=True)
class Choice:
    """An initializer, and the reason for it in words."""

    init: Any
    why: str


def rounded(value: float, digits: int = 3) -> float:
    """`value` to a few digits, for people to read."""
    return float(f"{value:.{digits}g}")


def scaled(init: Initializer, factor: float) -> Initializer:
    """`init` with `factor` times its gain."""
    arguments = arguments_of(init)
    key = next(key for key in ("gain", "sigma", "value") if key in arguments)
    return type(init)(**{**arguments, key: rounded(gain_value(arguments[key]) * factor)})


def rules_for(params: dict[str, Param], choices: dict[str, Choice]) -> list[Rule]:
    """By position wherever that selects the parameter alone, since it survives an export."""
    alike = defaultdict(list)
    for param in params.values():
        alike[_place(param)].append(param)
    rules = []
    by_position: dict[tuple[str, str], dict[int, Choice]] = defaultdict(dict)
    for name, choice in choices.items():
        place = _place(params[name])
        if place and all(choices.get(other.name) == choice for other in alike[place]):
            by_position[place[:2]][place[2]] = choice
        else:
            param = params[name]
            role = None if param.role == "weight" else param.role
            rules.append(Rule(choice.init, path=escape(param.path), role=role, why=choice.why))
    for (selector, role), chosen in by_position.items():
        existing = {place[2] for place in alike if place and place[:2] == (selector, role)}
        rules += _by_position(chosen, selector, None if role == "weight" else role, existing)
    return rules


def _place(param: Param) -> tuple[str, str, int] | None:
    if param.layer and param.layer.index is not None:
        return "index", param.role, param.layer.index
    return None


def _by_position(
    chosen: dict[int, Choice], selector: str, role: str | None, existing: set[int]
) -> list[Rule]:
    """If every position in its span has a choice, the commonest comes last and takes the rest."""
    groups = defaultdict(list)
    for position in sorted(chosen):
        groups[chosen[position]].append(position)
    rest = max(groups, key=lambda choice: len(groups[choice]))
    span = range(groups[rest][0], groups[rest][-1] + 1)
    runs = [
        (run, choice)
        for choice, positions in groups.items()
        if choice != rest or not existing.intersection(span) <= chosen.keys()
        for run in _runs(positions)
    ]
    runs.sort(key=lambda pair: pair[0].start)
    if all(choice != rest for _, choice in runs):
        runs.append((span, rest))
    return [
        Rule(
            choice.init,
            role=role,
            step=run.step if run.step > 1 else None,
            why=choice.why,
            **{selector: [run.start, run.stop] if len(run) > 1 else run.start},
        )
        for run, choice in runs
    ]


def _runs(positions: list[int]) -> Iterator[range]:
    """Ascending `positions` as evenly spaced runs, which may interleave."""
    left = set(positions)
    for first in positions:
        if first in left:
            steps = [later - first for later in sorted(left)[1:9]] or [1]
            run = max((_run_from(first, step, left) for step in steps), key=len)
            run = run if len(run) > 2 or run.step == 1 else range(first, first + 1)
            left.difference_update(run)
            yield run


def _run_from(first: int, step: int, positions: set[int]) -> range:
    last = first
    while last + step in positions:
        last += step
    return range(first, last + 1, step if last > first else 1)

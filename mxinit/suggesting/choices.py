"""From an initializer for each parameter to a few rules that give just those."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from glob import escape
from typing import Any

from ..initializers.base import Initializer, arguments_of
from ..initializers.gains import gain_value
from ..param import Param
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
    if "init" in arguments:
        return type(init)(**{**arguments, "init": scaled(arguments["init"], factor)})
    key = next(key for key in ("gain", "sigma", "value") if key in arguments)
    if factor == 1:
        return init
    return type(init)(**{**arguments, key: rounded(gain_value(arguments[key]) * factor)})


def rules_for(
    params: dict[str, Param], choices: dict[str, Choice], has_positions: bool = True
) -> list[Rule]:
    """By position wherever that selects the parameter alone, since it survives an export."""
    if not has_positions:
        return _by_path(params, choices)
    alike = defaultdict(list)
    for param in params.values():
        alike[_place(param)].append(param)
    unplaced = {}
    by_position: dict[tuple[bool, str], dict[int, Choice]] = defaultdict(dict)
    for name, choice in choices.items():
        place = _place(params[name])
        if place and all(choices.get(other.name) == choice for other in alike[place]):
            by_position[place[:2]][place[2]] = choice
        else:
            unplaced[name] = choice
    rules = _by_path(params, unplaced)
    for (is_product, kind), chosen in by_position.items():
        existing = {
            p[2]: group[0] for p, group in alike.items() if p and p[:2] == (is_product, kind)
        }
        for run, choice in _spans(chosen, set(existing)):
            rules.append(
                Rule(
                    choice.init,
                    layer="product" if is_product else None,
                    role=None if kind == "weight" else kind,
                    index=[run.start, run.stop] if len(run) > 1 else run.start,
                    step=run.step if run.step > 1 else None,
                    why=_said([existing[i] for i in run if chosen.get(i) == choice], choice),
                )
            )
    return rules


def _by_path(params: dict[str, Param], choices: dict[str, Choice]) -> list[Rule]:
    """By the end of the path if that picks no others, since an export's names end the same way."""
    groups = defaultdict(list)
    for name in choices:
        groups[params[name].path.rpartition(".")[2], params[name].role].append(params[name])
    rules = []
    for (ending, kind), group in groups.items():
        role = None if kind == "weight" else kind
        common = Counter(choices[param.name] for param in group).most_common(1)[0][0]
        shared = [param for param in group if choices[param.name] == common]
        wide = Rule(common.init, path=f"*{escape(ending)}", role=role, why=_said(shared, common))
        is_exact = sum(wide.matches(param, (0, 0)) for param in params.values()) == len(group)
        for param in group:
            choice = choices[param.name]
            if not is_exact or choice != common:
                why = _said([param], choice)
                rules.append(Rule(choice.init, path=escape(param.path), role=role, why=why))
        rules += [wide] * is_exact
    return rules


def _said(params: list[Param], choice: Choice) -> str:
    first, last = params[0].path, params[-1].path
    covered = f"{len(params)} layers, {first} to {last}" if len(params) > 1 else first
    return f"{covered}: {choice.why}" if choice.why else ""


def _place(param: Param) -> tuple[bool, str, int] | None:
    if not param.layer:
        return None
    is_product = param.layer.kind == "product"
    position = param.layer.place if is_product else param.layer.index
    return None if position is None else (is_product, param.role, position)


def _spans(chosen: dict[int, Choice], existing: set[int]) -> list[tuple[range, Choice]]:
    """If every position in its span has a choice, the commonest comes last and takes the rest."""
    groups = defaultdict(list)
    for position in sorted(chosen):
        groups[chosen[position]].append(position)
    rest = max(groups, key=lambda choice: len(groups[choice]))
    span = range(groups[rest][0], groups[rest][-1] + 1)
    takes_the_rest = existing.intersection(span) <= chosen.keys()
    runs = [
        (run, choice)
        for choice, positions in groups.items()
        if choice != rest or not takes_the_rest
        for run in _runs(positions)
    ]
    return sorted(runs, key=lambda pair: pair[0].start) + [(span, rest)] * takes_the_rest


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

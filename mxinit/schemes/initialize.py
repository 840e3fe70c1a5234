"""Apply a scheme to a model, all or nothing, and report on it."""

from __future__ import annotations

import textwrap
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from mxnet.ndarray import NDArray

from ..arrays import standard_deviation
from ..errors import MxinitError, integer
from ..initializers.base import Initializer
from ..initializers.config import as_initializer
from ..initializers.constant import Keep
from ..initializers.variance import FanScaled
from ..model import Model, open_model
from ..replica import describe
from .bound import BoundScheme
from .filling import Filler, empty, is_seedable, pieces
from .loading import OpenFiles
from .report import Report
from .resolver import Assignment, Resolver
from .rule import source_of


@dataclass(frozen=True)
class InitializedParam:
    """A row of the report. `rule` is a rule, or default, own, role, mxnet, constant or kept.

    Under `Pretrained` it is loaded, grown, cut or new.
    """

    path: str
    name: str = field(repr=False)
    shape: tuple[int, ...] | None
    rule: str
    initializer: str | None = None
    fan_in: float | None = None
    fan_out: float | None = None
    intended_std: float | None = None
    std: float | None = None
    seeded: bool | None = field(default=None, repr=False)


def initialize(
    model: Any, init: Any, *data: Any, seed: int | None = None, ctx: Any = None, force: bool = False
) -> Report:
    """Initialize `model` from a Scheme, an initializer (as a scheme's default) or their JSON.

    `data` resolves deferred shapes. Without `force`, parameters that hold values are kept. With
    it, those that a rule matches are rewritten, and the others only if the scheme has a default.
    A frozen parameter is rewritten only by a rule that picks it by name or path.
    With `seed`, a parameter's values depend only on it, the path, the layer and the initializer.
    The model gets all the new values, or on any error none.
    """
    init = as_initializer(init)
    if isinstance(init, BoundScheme):
        if seed is None:
            seed = init.seed
        init = init.scheme
    seed = None if seed is None else integer("seed", seed)
    target = open_model(model)
    with closing(OpenFiles()) as files:
        resolver = Resolver(init, describe(target, data), target.default_scale, files=files)
        return _commit(target, resolver, seed, ctx, force)


def _commit(target: Model, resolver: Resolver, seed: int | None, ctx: Any, force: bool) -> Report:
    held = target.values()
    values = draw(resolver, held, seed, force)
    if not values and not (force and _has_keep(resolver)):
        raise MxinitError(f"nothing to write: {_why_nothing(resolver, force)}")
    rows = []
    for name in resolver.params:
        array = values.get(name, held.get(name))
        for assignment, part in pieces(resolver.assignments(name), array):
            is_written = name in values and _rewrites(assignment, name in held)
            rows.append(_row(assignment, part, is_written, seed))
    notes = tuple(_notes(resolver, rows, seed))
    target.write(values, ctx, resolver.draws(values))
    return Report(tuple(rows), notes)


def _has_keep(resolver: Resolver) -> bool:
    """Whether `Keep` is the initializer of some parameter."""
    return any(isinstance(a.init, Keep) for n in resolver.params for a in resolver.assignments(n))


def _notes(resolver: Resolver, rows: list[InitializedParam], seed: int | None) -> Iterator[str]:
    unseeded = [row.path for row in rows if seed is not None and row.seeded is False]
    if unseeded:
        yield f"Unseeded, since their initializer is not mxinit's: {', '.join(unseeded)}"
    for loading in resolver.loadings.values():
        if unused := loading.unused():
            more = f" and {len(unused) - 5} more" if len(unused) > 5 else ""
            yield f"Not used from {loading.init.file}: {', '.join(unused[:5])}{more}"


def draw(
    resolver: Resolver,
    held: dict[str, NDArray],
    seed: int | None,
    force: bool,
    only: Collection[str] = (),
) -> dict[str, NDArray]:
    """Return new CPU arrays for the parameters that are to be written.

    `held` has the model's present values. `only` limits the work to some parameters, and then a
    rule may match nothing.
    """
    if not only:
        resolver.require_matches()
    chosen = {
        name: resolver.assignments(name) for name in resolver.params if not only or name in only
    }
    if not force:
        _refuse_rules_on_initialized(chosen, held)
    names = _names_to_write(chosen, held, force)
    for name in names:
        for assignment in chosen[name]:
            if _rewrites(assignment, name in held):
                assignment.check()
    values: dict[str, NDArray] = {}
    fill = Filler(resolver.init, seed, lambda name: values.get(name, held.get(name)), is_new=True)
    for name in names:
        param = resolver.params[name]
        array = empty(param.sizes, param.dtype)
        assignments = [
            assignment if _rewrites(assignment, name in held) else replace(assignment, init=Keep())
            for assignment in chosen[name]
        ]
        fill(assignments, array, held.get(name))
        values[name] = array
    return values


def _refuse_rules_on_initialized(
    chosen: dict[str, list[Assignment]], held: Collection[str]
) -> None:
    """Raise if a rule would overwrite a parameter that has values."""
    for name, assignments in chosen.items():
        for assignment in assignments:
            if name in held and assignment.by_rule and not assignment.keeps:
                raise MxinitError(
                    f"{assignment.origin} matches {assignment.param.path}, which is already "
                    f"initialized. {_FORCE_OR_KEEP}"
                )


def _names_to_write(
    chosen: dict[str, list[Assignment]], held: Collection[str], force: bool
) -> list[str]:
    """Return the parameters that have no values, and those that `force` rewrites."""
    return [
        name
        for name, assignments in chosen.items()
        if name not in held or (force and any(_rewrites(a, has_values=True) for a in assignments))
    ]


_FORCE_OR_KEEP = (
    "If those values were loaded or trained, put Rule(Keep(), path=...) first to keep them. "
    "force=True overwrites them for good"
)


def _rewrites(assignment: Assignment, has_values: bool) -> bool:
    return not has_values or (assignment.covered and not assignment.keeps)


def _why_nothing(resolver: Resolver, force: bool) -> str:
    assignments = [a for name in resolver.params for a in resolver.assignments(name)]
    if not assignments:
        return "no parameters"
    if force and any(a.covered and a.param.frozen for a in assignments):
        return "the parameters are frozen, so only a rule with their name or path rewrites them"
    if force:
        return "no rule matches and there is no default"
    return f"every parameter is already initialized. {_FORCE_OR_KEEP}"


def _row(
    assignment: Assignment, values: NDArray, written: bool, seed: int | None
) -> InitializedParam:
    param = assignment.param
    init = assignment.init
    where = (param.path, param.name, values.shape)
    std = standard_deviation(values)
    if not written:
        return InitializedParam(*where, "kept", std=std)
    fans: tuple[float | None, float | None] = (None, None)
    if param.role == "weight" and values.ndim > 1:
        fans = init.fans(param) if isinstance(init, FanScaled) else param.fans()
    intended = None
    if isinstance(init, Initializer) and is_seedable(init) and assignment.method == "_init_weight":
        intended = init.std(param)
    return InitializedParam(
        *where,
        assignment.origin,
        textwrap.shorten(source_of(init)[:200], 80, placeholder=" ...)"),
        *fans,
        intended_std=intended,
        std=std,
        seeded=seed is not None and (is_seedable(init) or param.role == "constant"),
    )

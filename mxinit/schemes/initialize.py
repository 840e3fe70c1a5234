"""Apply a scheme to a model, all or nothing, and report on it."""

from __future__ import annotations

import textwrap
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..errors import MxinitError
from ..initializers.base import Initializer
from ..initializers.config import as_initializer
from ..initializers.variance import FanScaled
from ..model import open_model
from .assignment import Assignment
from .bound import BoundScheme
from .plan import Plan
from .report import Report
from .rule import source_of
from .scheme import Scheme


@dataclass(frozen=True)
class InitializedParam:
    """A row of the report. `rule` is a rule, or default, own, role, mxnet, constant or kept."""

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
    With `seed`, a parameter's values depend only on it, the path, the layer and the initializer.
    On any error the model is left as it was.
    """
    init = as_initializer(init)
    if isinstance(init, BoundScheme):
        init, seed = init.scheme, init.seed if seed is None else seed
    scheme = init if isinstance(init, Scheme) else Scheme(default=init)
    target = open_model(model)
    bound, filled = BoundScheme(scheme, target, seed, data), target.filled()
    names = _to_write(bound.plan, filled, force)
    bound.plan.check(names)
    values, rows = {}, []
    for name, param in bound.plan.params.items():
        array = None
        if name in filled and (param.parts or name not in names):
            array = target.read(name).asnumpy()
        if name in names:
            array = values[name] = np.empty(param.sizes, param.dtype) if array is None else array
            bound.fill_parts(array, name, only_covered=name in filled)
        for assignment, part in bound.parts(array, name) if array is not None else ():
            written = name in names and (assignment.covered or name not in filled)
            rows.append(_row(assignment, part, written, seed is not None))
    unseeded = [row.path for row in rows if seed is not None and row.seeded is False]
    notes = (f"Unseeded, since their initializer is not mxinit's: {', '.join(unseeded)}",)
    report = Report(tuple(rows), notes if unseeded else ())
    target.write(values, ctx)
    return report


def _to_write(plan: Plan, filled: Collection[str], force: bool) -> Collection[str]:
    names = set()
    for name, assignments in plan.assignments.items():
        ruled = next((assignment for assignment in assignments if assignment.by_rule), None)
        if name in filled and ruled and not force:
            raise MxinitError(
                f"{ruled.origin} matches {ruled.param.path}, which is already initialized: "
                "pass force=True to overwrite it"
            )
        if name not in filled or (force and any(a.covered for a in assignments)):
            names.add(name)
    if not names:
        reason = "every parameter is already initialized; pass force=True to overwrite them"
        if force or not plan.params:
            reason = "no rule matches and there is no default" if plan.params else "no parameters"
        raise MxinitError(f"nothing to write: {reason}")
    return names


def _row(
    assignment: Assignment, values: np.ndarray, written: bool, seeded: bool
) -> InitializedParam:
    param, init = assignment.param, assignment.init
    where = (param.path, param.name, values.shape)
    std = float(values.std(dtype=np.float64))
    if not written:
        return InitializedParam(*where, "kept", std=std)
    fans: tuple[float | None, float | None] = (None, None)
    if param.role == "weight" and values.ndim > 1:
        fans = init.fans(param) if isinstance(init, FanScaled) else param.fans()
    return InitializedParam(
        *where,
        assignment.origin,
        textwrap.shorten(source_of(init), 80, placeholder=" ...)"),
        *fans,
        intended_std=init.std(param) if isinstance(init, Initializer) else None,
        std=std,
        seeded=seeded and (assignment.seedable or param.role == "constant"),
    )

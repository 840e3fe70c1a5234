"""Where the values of a checkpoint go in a parameter of another shape.

The old units are the leading part of an axis. Behind gates, groups or two directions, the axis has
several equal sections, and they are the leading part of each. All the layers that read or write
the same units have to agree on those sections.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from ..errors import MxinitError
from ..param import Param, Wiring

_LATER_LAYER = re.compile(r"[lr][1-9]\d*_i2h_weight$")  # of a stack of recurrent layers


class Resizing:
    """Copies the arrays of a checkpoint into parameters of another shape.

    `old_shapes` has the shape in the checkpoint, for those of `params` that are in it.
    """

    def __init__(self, params: Mapping[str, Param], old_shapes: Mapping[str, tuple[int, ...]]):
        self._params = [param for name, param in params.items() if name in old_shapes]
        self._old_shapes = old_shapes

    def write(self, old: np.ndarray, out: np.ndarray, param: Param) -> None:
        """Put `old` into `out`, which has the values for new units."""
        sections = self._sections_by_axis(param, out.ndim)
        sources = []
        targets = []
        for old_size, new_size, count in zip(old.shape, out.shape, sections):
            if old_size % count or new_size % count:
                raise MxinitError(
                    f"{param.path} cannot go from {old.shape} to {out.shape}, as an axis has "
                    f"{count} gates or groups"
                )
            kept = np.arange(min(old_size, new_size) // count)
            sources.append((np.arange(count)[:, None] * (old_size // count) + kept).reshape(-1))
            targets.append((np.arange(count)[:, None] * (new_size // count) + kept).reshape(-1))
        if _multiplies_its_inputs(param, out.ndim):
            out[np.ix_(*self._old_units(out.shape, param, targets))] = 0
        out[np.ix_(*targets)] = old[np.ix_(*sources)]

    def _old_units(
        self, shape: tuple[int, ...], weight: Param, targets: list[np.ndarray]
    ) -> list[np.ndarray]:
        """Return, for each axis, the indices of the weights that feed the old output units."""
        outputs, _ = _axes(weight, len(shape))
        places = [np.arange(size) for size in shape]
        places[outputs] = targets[outputs]
        if not self._has_its_old_groups(weight):  # the new groups are all new units
            places[0] = targets[0]
        return places

    def _sections_by_axis(self, param: Param, rank: int) -> list[int]:
        """Return the number of equal sections along each axis of `param`."""
        wiring = param.wiring or Wiring(-1, -2)
        written = self._sections[wiring.writes]
        read = self._sections[wiring.reads]
        sections = [1] * rank
        if param.layer and param.layer.kind == "rnn":
            hidden = max(written // wiring.directions, 1)
            sections[0] = param.gates * hidden
            if rank > 1:
                if param.side != "input":
                    sections[1] = hidden
                elif _LATER_LAYER.search(param.name):
                    sections[1] = written
                else:
                    sections[1] = read
        elif rank == 1:
            sections[0] = written
        elif param.layer and rank:
            outputs, inputs = _axes(param, rank)
            sections[outputs] = written
            sections[inputs] = read
            if _groups(param) > 1:  # the first axis has all groups, and the other just one
                within = inputs or outputs
                has_groups = self._has_its_old_groups(param)
                sections[within] = max(sections[within] // _groups(param), 1) if has_groups else 1
        return sections

    @cached_property
    def _sections(self) -> dict[int, int]:
        """The number of equal sections in each set of units, by the set's number."""
        sections: dict[int, int] = defaultdict(lambda: 1)
        wired = [(p, p.wiring) for p in self._params if p.wiring and p.role == "weight"]
        for param, wiring in wired:
            sections[wiring.writes] = math.lcm(sections[wiring.writes], wiring.directions)
            if self._has_its_old_groups(param):
                for units in (wiring.reads, wiring.writes):
                    sections[units] = math.lcm(sections[units], _groups(param))
        # A layer that has gained groups, as a wider depthwise one has, passes its sections on.
        links = [wiring for param, wiring in wired if not self._has_its_old_groups(param)]
        for wiring in [*links, *reversed(links)] * 2:
            both = math.lcm(sections[wiring.reads], sections[wiring.writes])
            sections[wiring.reads] = sections[wiring.writes] = both
        return sections

    def _has_its_old_groups(self, weight: Param) -> bool:
        """Whether a layer has as many groups as in the checkpoint.

        The file does not store that number, so it is inferred from the neighbouring layers.
        """
        if _groups(weight) == 1 or not weight.wiring:
            return True
        old = self._old_shapes[weight.name]
        outputs, inputs = _axes(weight, len(old))
        units = weight.wiring.writes if outputs else weight.wiring.reads
        per_group = old[inputs or outputs]
        if units in self._old_sizes:
            return self._old_sizes[units] == per_group * _groups(weight)
        return old[0] % _groups(weight) == 0

    @cached_property
    def _old_sizes(self) -> dict[int, int]:
        """The size in the checkpoint of each set of units that fills some parameter's axis."""
        sizes = {}
        for param in self._params:
            old = self._old_shapes[param.name]
            wiring = param.wiring
            if not (wiring and old and param.layer) or param.layer.kind == "rnn":
                continue
            outputs, inputs = _axes(param, len(old))
            if not outputs or _groups(param) == 1:
                sizes[wiring.writes] = old[outputs]
            if len(old) > 2 and (not inputs or _groups(param) == 1):
                sizes[wiring.reads] = old[inputs]
        return sizes


def _groups(param: Param) -> int:
    return param.layer.groups if param.layer else 1


def _axes(param: Param, rank: int) -> tuple[int, int]:
    """Return the output axis and the input axis of a parameter."""
    assert param.layer
    second = rank - 1 if param.layer.channels_last else 1
    if rank > 1 and (param.layer.inputs_first or param.layer.kind == "embedding"):
        return second, 0
    return 0, second


def _multiplies_its_inputs(param: Param, rank: int) -> bool:
    """Whether `param` is a weight that multiplies its inputs.

    An embedding picks a row instead, and a new word needs a row of its own.
    """
    return rank > 1 and param.layer is not None and param.layer.kind not in ("embedding", "norm")

"""What a recording holds."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..graph.nodes import WEIGHTED
from ..tables import Table, find, plain
from .statistics import Histogram

# What tells the steps of an unrolled cell apart: "#2" from us, "t2_" or "_plus2" in a symbol.
_STEP = re.compile(r"#\d+$|(?<![a-z])t\d+_|(?<=_plus)\d+$")
_MIN_STEPS = 4


@dataclass(frozen=True, eq=False)
class LayerStats:
    """One layer's output on one batch. None stands for what could not be measured."""

    name: str
    kind: str  # the layer's kind, or the name of its activation function
    shape: tuple[int, ...]
    mean: float
    std: float
    signal: float | None  # the std across samples: what the output says about the input
    dead: float  # the share of units that are zero on the whole batch
    saturated: float  # the share of values on the flat ends of a bounded activation
    copies: float  # the share of units that have the output and the gradient of another
    grad_std: float | None
    grad_norm: float | None
    histogram: Histogram
    entropy: float | None = None  # of a softmax: 1 is uniform, and 0 is all on one position
    across_positions: float | None = None  # of a sequence: the std across a sample's positions
    inputs: tuple[str, ...] = ()  # the nearest recorded layers that it reads
    feeds_norm: bool = False  # it goes straight into a norm layer, which undoes its scale
    is_hidden: bool = False  # a weighted layer comes after it
    is_rectifier: bool = False  # it is an activation whose units can die
    is_head: bool = False  # it is a weighted layer with no other after it
    alias: str = ""  # the name that MXNet has generated for it, such as dense33


@dataclass(frozen=True)
class ParamStats:
    """One parameter, and its gradient on one batch."""

    path: str  # as in `save_parameters`
    name: str  # as in `collect_params`
    layer: str | None  # the first recorded layer that uses it
    trainable: bool
    mean: float
    std: float
    grad_std: float | None = None
    grad_norm: float | None = None
    update: float | None = None  # in a run: the RMS of the next step, over that of the parameter
    role: str = "weight"


@dataclass(frozen=True)
class InputStats:
    """What a first layer reads. Only a dense layer's features are told apart."""

    layer: str
    rms: float
    ratio: float = 1  # the largest feature's scale over that of the small ones
    largest: int = 0  # which feature that is
    offset: float = 0  # the features' means over their variation


@dataclass(frozen=True, repr=False, eq=False)
class Trace(Table):
    """The statistics of each layer, in call order. `trace[name]` also takes an `alias`."""

    layers: tuple[LayerStats, ...]
    step: int | None = None  # in a run
    notes: tuple[str, ...] = ()  # why something was not measured
    loss: float | None = None  # the mean over the batch
    params: tuple[ParamStats, ...] = ()
    paths: tuple[tuple[str, ...], ...] = ()  # for each output, the layers on the main path to it
    inputs: tuple[InputStats, ...] = ()
    side_path: tuple[str, ...] = ()  # the longest path that joins those, such as an encoder's

    def __getitem__(self, name: str | int) -> LayerStats:
        return self._by_name.get(name) or find(self.layers, "name", name)

    @cached_property
    def _by_name(self) -> dict[str | int, LayerStats]:
        return {getattr(row, key): row for key in ("alias", "name") for row in self.layers}

    def __len__(self) -> int:
        return len(self.layers)

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON. `pandas.DataFrame(trace.to_dict()["layers"])` is the table."""
        return plain(self)

    def _columns(self) -> Sequence[str]:
        return ("name", "kind", "shape", "mean", "std", "signal", "dead", "saturated", "grad_std")

    def _cells(self) -> Sequence[Sequence[Any]]:
        rows = []
        for name, steps in self.folded().items():
            columns = [[getattr(layer, column) for layer in steps] for column in self._columns()]
            means = [None if None in values else float(np.mean(values)) for values in columns[3:]]
            title = f"{name} ({len(steps)} times)" if len(steps) > 1 else name
            rows.append([title, steps[0].kind, steps[0].shape, *means])
        return rows

    def folded(self) -> dict[str, list[LayerStats]]:
        """The layers by name, with the steps of an unrolled cell under one."""
        groups = defaultdict(list)
        for layer in self.layers:
            groups[_STEP.sub("", layer.name), layer.kind].append(layer)
        steps = max((len(g) for g in groups.values() if g[0].kind in WEIGHTED), default=0)
        found: dict[str, list[LayerStats]] = {}
        for layer in self.layers:
            stem = _STEP.sub("", layer.name)
            is_repeated = steps >= _MIN_STEPS and len(groups[stem, layer.kind]) >= steps - 1
            name = _folded_name(stem, layer.kind) if is_repeated else layer.name
            found.setdefault(name, []).append(layer)
        return found

    def _notes(self) -> Sequence[str]:
        loss = [] if self.loss is None else [f"Loss: {self.loss:.4g}"]
        return [*loss, *self.notes]


def _folded_name(stem: str, kind: str) -> str:
    """The row name for all the steps of a layer. It adds the kind where that is not evident."""
    last_word = re.split("[_.]", stem)[-1]
    return stem if kind in WEIGHTED or kind == last_word else f"{stem} {kind}"

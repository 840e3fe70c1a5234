"""What a recording holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..tables import Table, find, plain
from .statistics import Histogram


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
    inputs: tuple[str, ...] = ()  # the nearest recorded layers that it reads
    feeds_norm: bool = False  # it goes straight into a norm layer, which undoes its scale
    is_head: bool = False  # it is a weighted layer with no other after it


@dataclass(frozen=True)
class ParamStats:
    """One parameter, and its gradient on one batch."""

    path: str
    name: str
    layer: str | None  # the first recorded layer that uses it
    trainable: bool
    mean: float
    std: float
    grad_std: float | None = None
    grad_norm: float | None = None


@dataclass(frozen=True, repr=False, eq=False)
class Trace(Table):
    """The statistics of each layer, in call order. `trace[name]` finds one of `layers`."""

    layers: tuple[LayerStats, ...]
    step: int | None = None  # set by an ActivationRecorder
    notes: tuple[str, ...] = ()  # why something was not measured
    loss: float | None = None  # the mean over the batch
    params: tuple[ParamStats, ...] = ()
    paths: tuple[tuple[str, ...], ...] = ()  # for each output, the layers on the main way to it

    def __getitem__(self, name: str | int) -> LayerStats:
        return find(self.layers, "name", name)

    def __len__(self) -> int:
        return len(self.layers)

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON. `pandas.DataFrame(trace.to_dict()["layers"])` is the table."""
        return plain(self)

    def _columns(self) -> Sequence[str]:
        return ("name", "kind", "shape", "mean", "std", "signal", "dead", "saturated", "grad_std")

    def _cells(self) -> Sequence[Sequence[Any]]:
        return [[getattr(layer, column) for column in self._columns()] for layer in self.layers]

    def _notes(self) -> Sequence[str]:
        return self.notes

"""Layers and parameters as plain values, whichever kind of model they were read from."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from .errors import MxinitError

LAYER_KINDS = ("dense", "conv", "deconv", "embedding", "rnn", "norm", "product")

# The roles that a rule can select, with the name endings that stand for each.
ROLE_ENDINGS = {
    "weight": ("weight",),
    "bias": ("bias",),
    "gamma": ("gamma",),
    "beta": ("beta",),
    "running_mean": ("running_mean", "moving_mean"),
    "running_var": ("running_var", "moving_var"),
    "alpha": ("alpha",),
    "min": ("_min",),
    "max": ("_max",),
}

# The roles of a norm layer's running statistics, which no optimizer updates.
RUNNING_ROLES = ("running_mean", "running_var")

# What a whole-model initializer gives the roles other than weight.
ROLE_VALUES = {
    "bias": 0.0,
    "gamma": 1.0,
    "beta": 0.0,
    "running_mean": 0.0,
    "running_var": 1.0,
    "alpha": 0.25,
    "min": 0.0,
    "max": 1.0,
}

_CONSTANT_INIT = re.compile(r"Constant_.*_\d+")  # how a gluon.Constant names its initializer
_INPUT_NAME = re.compile(r"(label\d*|begin_state_\d+)$")
_STATE_NAME = re.compile(r"((^|_)state(_cell)?|_init_[ch])$")
_GATED_NAME = re.compile(r"(lstm|gru)p?\d*_([lr]\d+_)?[ih]2h_(weight|bias)$")
# MXNet's recurrent layers are built of plain products. Only these names tell them apart.
_SIDES = {"input": "i2h", "state": "h2h", "projection": "h2r"}
_RECURRENT_NAME = re.compile(r"(.*)(i2h|h2h|h2r)_(weight|bias)")


def is_fused_rnn(text: str) -> bool:
    """Whether `text` is the JSON of an `mx.init.FusedRNN`."""
    return text.startswith('["fusedrnn"')


def side_of(name: str) -> str | None:
    """Which product of a recurrent layer a name belongs to: "input", "state" or "projection"."""
    named = _RECURRENT_NAME.fullmatch(name)
    return next(side for side, tag in _SIDES.items() if tag == named[2]) if named else None


def on_side(name: str, side: str) -> str:
    """The name of the same parameter in another product of its recurrent layer."""
    return _RECURRENT_NAME.sub(rf"\g<1>{_SIDES[side]}_\3", name)


def input_glob(weight: str) -> str:
    """A glob for the weights through which the recurrent layer of `weight` reads its input."""
    return "*[lr]0_i2h_weight" if weight.endswith("l0_i2h_weight") else "*i2h_weight"


def saved_initializer(attrs: dict[str, str]) -> str | None:
    """A symbol's own initializer. GluonCV stores an object there, which leaves only its repr."""
    text = attrs.get("__init__")
    return None if text is None or text.startswith("<") else text


def role_from_name(name: str, declared: bool = True, own_init: Any = None) -> str:
    """The role that a name stands for. A free name is a weight.

    A Gluon parameter is `declared` on purpose, so there a state can be a learned one. A Module
    takes every variable that it was not told about for a parameter, inputs too.
    """
    if isinstance(own_init, str) and _CONSTANT_INIT.fullmatch(own_init):
        return "constant"
    for role, endings in ROLE_ENDINGS.items():
        if name.endswith(endings) and (role != "alpha" or "prelu" in name):
            return role
    is_input = _INPUT_NAME.search(name) or (not declared and _STATE_NAME.search(name))
    return "input" if is_input and own_init is None else "weight"


@dataclass(frozen=True)
class Layer:
    """What an initializer may know about the layer of a parameter.

    `index` counts the weighted layers in graph order, and is None where that order is unknown.
    A norm layer has the index of the weighted layer that feeds it.
    """

    kind: str
    position: int | None = None  # the index, if it was known when the layer was read
    weight: str = ""  # the name of the weight; a bias finds its fans through it
    weight_shape: tuple[int, ...] = ()
    weight_values: Any = field(default=None, compare=False, repr=False)  # if `needs_weight`
    stride: tuple[int, ...] = ()
    groups: int = 1
    channels_last: bool = False
    inputs_first: bool = False  # the weight is stored as (in, out), as in a deconvolution
    gates: int = 1
    hidden: int = 0  # a recurrent layer's units
    fans: tuple[float, float] | None = None  # of a product, as measured
    made_as: str | None = None  # the kind of the block whose weight a product reads
    place: int | None = None  # of a product among the products; it has no `index`
    find_index: Callable[[], int | None] | None = field(default=None, compare=False, repr=False)

    @property
    def index(self) -> int | None:
        """The position among the weighted layers."""
        return self.find_index() if self.find_index else self.position


_NO_LAYER = Layer("")


@dataclass(frozen=True)
class Wiring:
    """How a layer is connected. `reads` and `writes` number its sets of input and output units."""

    reads: int
    writes: int
    directions: int = 1  # of a recurrent layer, whose outputs stand side by side
    ends_a_branch: bool = False  # a residual one
    feeds_an_activation: bool = False  # before that branch is added


@dataclass(frozen=True)
class Param:
    """One parameter, as an initializer sees it.

    It has a `name`, a `path`, a `shape`, a `dtype`, a `role` such as "weight" or "bias", its
    `layer` if that is known, and `fans()`. In `shape`, 0 is a size that is not known yet.
    """

    name: str
    shape: tuple[int, ...] | None
    dtype: np.dtype
    role: str = "weight"
    paths: tuple[str, ...] = ()  # several if it is shared
    layer: Layer | None = None
    own_init: Any = field(default=None, compare=False)
    trainable: bool = True
    frozen: bool = False  # it could learn, but the user has said that it must not
    parts: tuple[Param, ...] = ()  # the matrices and biases packed into a fused RNN's vector
    twin: int = 0  # how many parameters before it in the graph have the same `position`
    wiring: Wiring | None = field(default=None, compare=False)  # once there is a graph

    def placed(self, role: str, layer: Layer | None) -> Param:
        """This parameter with a role in a layer."""
        held = self.own_init, self.trainable, self.frozen, self.parts, self.twin, self.wiring
        return Param(self.name, self.shape, self.dtype, role, self.paths, layer, *held)

    @property
    def path(self) -> str:
        """The structural path, or the name where there is none."""
        return self.paths[0] if self.paths else self.name

    @property
    def position(self) -> tuple[Any, ...]:
        """The layer's place, the name's ending and the shape, all of which survive an export."""
        place = (self.layer.index, self.layer.place) if self.layer else None
        ending = re.search(r"([lr]\d+_)?([ih]2[hr]_)?[^_.]*$", self.name)
        return place, ending[0] if ending else None, self.shape

    @property
    def side(self) -> str | None:
        """In a recurrent layer, the product that this is for: "input", "state" or "projection"."""
        return side_of(self.name) if not self.layer or self.layer.kind == "rnn" else None

    @property
    def known(self) -> bool:
        """Whether every size in the shape is known."""
        return self.shape is not None and all(self.shape)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape, for code that cannot go on without all of it."""
        if self.shape is None or not self.known:
            raise MxinitError(
                f"the shape of {self.path} is deferred until the first forward pass: "
                "pass a batch of data"
            )
        return self.shape

    @property
    def gates(self) -> int:
        """How many gates are stacked in the rows. Without a layer, Gluon's names tell."""
        if self.layer:
            return self.layer.gates
        named = _GATED_NAME.search(self.name)
        if named:
            return 4 if named[1] == "lstm" else 3
        if self.side == "state" and self.known and len(self.sizes) > 1:
            return {3.0: 3, 4.0: 4}.get(self.sizes[0] / self.sizes[1], 1)
        return 1

    def blocks(self, values: np.ndarray, per_gate: bool = True) -> np.ndarray:
        """A view of a weight as (blocks, outputs, inputs, *kernel): a block per group or gate."""
        layer = self.layer or _NO_LAYER
        count = layer.groups * (self.gates if per_gate else 1)
        if values.shape[0] % count:
            raise MxinitError(f"{self.path} has {values.shape[0]} rows, not {count} equal blocks")
        view = values.reshape(count, -1, *values.shape[1:])
        if layer.channels_last:
            view = np.moveaxis(view, -1, 2)
        return view.swapaxes(1, 2) if layer.inputs_first and view.ndim > 2 else view

    def block_shape(self, per_gate: bool = True) -> tuple[int, ...]:
        """The shape of `blocks`."""
        return self.blocks(_shaped(self.sizes), per_gate).shape

    def fans(self) -> tuple[float, float]:
        """Fan-in and fan-out: the connections into one output and out of one input."""
        return self._fans

    @cached_property
    def _fans(self) -> tuple[float, float]:
        if not self.layer:
            return shape_fans(self.sizes)
        if self.layer.fans:
            return self.layer.fans
        if self.layer.kind == "embedding":
            return 1, self.sizes[1]
        _, outputs, inputs, *kernel = self.block_shape(per_gate=False)
        taps = math.prod(kernel)
        stride = math.prod(self.layer.stride)
        if self.layer.inputs_first:
            return taps * inputs / stride, taps * outputs
        return taps * inputs, taps * outputs / stride


@lru_cache(256)
def _shaped(shape: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(0, shape)


def shape_fans(shape: tuple[int, ...]) -> tuple[float, float]:
    """MXNet's fans: the shape is read as (outputs, inputs, *kernel), whatever the layer."""
    taps = math.prod(shape[2:])
    return shape[1] * taps, shape[0] * taps

"""One line of a scheme: which parameters, and which initializer."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, NamedTuple

import mxnet as mx

from ..errors import MxinitError, choice, integer
from ..initializers.base import Initializer
from ..initializers.config import as_initializer
from ..initializers.constant import Keep
from ..initializers.pretrained import Pretrained
from ..model.origins import is_draw
from ..param import LAYER_KINDS, ROLE_ENDINGS, Param

MAX_GLOB = 1000
_SELECTORS = ("name", "path", "layer", "index", "step", "role")


class Reason(NamedTuple):
    """The two parts of a rule's `why` as `suggest` writes it: "<layers>: <explanation>"."""

    layers: str
    explanation: str

    @classmethod
    def parse(cls, why: str) -> Reason:
        """Split `why` into its parts. The inverse of `str`, if there is an explanation."""
        layers, _, explanation = why.partition(": ")
        return cls(layers, explanation)

    def __str__(self) -> str:
        return f"{self.layers}: {self.explanation}" if self.explanation else ""


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Rule:
    """Give `init` to the parameters for which all the given selectors hold.

    `name` and `path` are globs. `index` is a position among the weighted layers, or
    `[start, stop]` with an optional `step`; with `layer="product"` it counts the products alone.
    Without a `role` a rule is for weights, unless its glob ends in another role.

    >>> Rule("mxinit.kaiming", layer="conv").selectors
    {'layer': 'conv'}
    """

    init: mx.init.Initializer
    name: str | None
    role: str | None
    path: str | None
    layer: str | None
    index: int | tuple[int | None, int | None] | None
    step: int | None
    why: str  # for people; it is printed with the scheme, and is no part of the config

    def __init__(
        self,
        init: Any,
        *,
        name: str | None = None,
        role: str | None = None,
        path: str | None = None,
        layer: str | None = None,
        index: Any = None,
        step: int | None = None,
        why: str = "",
    ) -> None:
        if step is not None and not isinstance(index, (list, tuple)):
            raise MxinitError("step needs an index of the form [start, stop]")
        vars(self).update(
            init=as_initializer(init),
            name=_glob("name", name),
            role=None if role is None else choice("role", role, ROLE_ENDINGS),
            path=_glob("path", path),
            layer=None if layer is None else choice("layer", layer, LAYER_KINDS),
            index=_index(index),
            step=None if step is None else integer("step", step, least=1),
            why=str(why),
        )

    @property
    def selectors(self) -> dict[str, Any]:
        """The selectors that were given."""
        given = {key: getattr(self, key) for key in _SELECTORS if getattr(self, key) is not None}
        return {key: list(v) if isinstance(v, tuple) else v for key, v in given.items()}

    def matches(self, param: Param, depth: tuple[int, int]) -> bool:
        """Whether this rule is for `param`. `depth` counts the model's layers and products."""
        return self._has_role(param.role) and self.locates(param, depth)

    @property
    def is_positional(self) -> bool:
        """Whether the rule depends on the order of the layers."""
        return self.index is not None

    @property
    def is_specific(self) -> bool:
        """Whether it picks by name, path or position, so that it has to match something."""
        return bool(self.name or self.path or self.is_positional)

    def may_match(self, param: Param) -> bool:
        """Whether all the selectors but the position hold."""
        return self._has_role(param.role) and self._fits(param)

    def locates(self, param: Param, depth: tuple[int, int]) -> bool:
        """Whether all the selectors but the role hold."""
        if self.index is not None and not self._has_position(param, depth):
            return False
        return self._fits(param)

    def _has_position(self, param: Param, depth: tuple[int, int]) -> bool:
        if param.layer is None:
            return False
        layers, products = depth
        if self.layer == "product":
            return param.layer.place in self._span(products)
        return param.layer.index in self._span(layers)

    def _fits(self, param: Param) -> bool:
        """Whether the `layer`, `name` and `path` selectors hold."""
        kinds = (param.layer.kind, param.layer.made_as) if param.layer else ()
        if self.layer and self.layer not in kinds:
            return False
        if self.name and not _matches_glob(param.name, self.name):
            return False
        if self.path:
            return any(_matches_glob(path, self.path) for path in param.paths or [param.name])
        return True

    def _has_role(self, role: str) -> bool:
        if self.role:
            return role == self.role
        if isinstance(self.init, (Keep, Pretrained)):
            return role != "input"
        globs = [glob.lower() for glob in (self.name, self.path) if glob]
        return role == "weight" or any(g.endswith(ROLE_ENDINGS.get(role, ())) for g in globs)

    def _span(self, depth: int) -> range:
        if isinstance(self.index, int):
            return range(depth)[self.index :][:1] if self.index >= -depth else range(0)
        start, stop = self.index or (None, None)
        return range(depth)[start : stop : self.step]

    def dumps(self) -> str:
        """The rule as a JSON object."""
        return json.dumps({**self.selectors, "init": json.loads(self.init.dumps())})

    def describe(self) -> str:
        """The selectors, as they are written in Python."""
        return ", ".join(f"{key}={value!r}" for key, value in self.selectors.items())

    def __repr__(self) -> str:
        init = source_of(self.init)
        selectors = self.describe()
        return f"Rule({init}, {selectors})" if selectors else f"Rule({init})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rule) and self.dumps() == other.dumps()

    def __hash__(self) -> int:
        return hash(self.dumps())


#: A rule, after the words by which an error or a report names it.
LabelledRule = tuple[str, Rule]


def source_of(init: mx.init.Initializer | None) -> str:
    """Python text that a Rule or a Scheme reads back as `init`. MXNet's own repr is an address."""
    has_repr = type(init).__repr__ is not object.__repr__
    return repr(init if has_repr or init is None else init.dumps())


def _matches_glob(text: str, glob: str) -> bool:
    return fnmatchcase(text.lower(), glob.lower())


def _glob(what: str, glob: Any) -> str | None:
    if glob is None or (isinstance(glob, str) and 0 < len(glob) <= MAX_GLOB):
        return glob
    raise MxinitError(
        f"{what} must be a glob of 1 to {MAX_GLOB} characters, not {reprlib.repr(glob)}"
    )


def _index(index: Any) -> int | tuple[int | None, ...] | None:
    if not isinstance(index, (list, tuple)):
        return None if index is None else integer("index", index)
    if len(index) != 2:
        raise MxinitError(f"index must be an integer or [start, stop], not {reprlib.repr(index)}")
    return tuple(None if end is None else integer("index", end) for end in index)


class RuleSet(Initializer, register=False):
    """The rules and the default of a Scheme, which is all that it takes to resolve one."""

    rules: tuple[Rule, ...]
    default: mx.init.Initializer | None

    @cached_property
    def is_draw(self) -> bool:  # type: ignore[override]
        """Whether none of its initializers gives learned values."""
        return all(is_draw(init) for init in initializers_in(self) if not isinstance(init, RuleSet))

    @cached_property
    def labels(self) -> list[LabelledRule]:
        """Each rule, with the words by which an error or a report names it."""
        numbered = enumerate(self.rules, start=1)
        return [(f"rule {n} ({rule.describe() or 'all weights'})", rule) for n, rule in numbered]

    def all_rules(self) -> Iterator[LabelledRule]:
        """As `labels`, with those of nested schemes too."""
        yield from self.labels
        for inner in (*(rule.init for rule in self.rules), self.default):
            inner = inner.default if isinstance(inner, Pretrained) else inner
            if isinstance(inner, RuleSet):
                yield from ((f"nested {label}", rule) for label, rule in inner.all_rules())


def initializers_in(init: Any) -> Iterator[Any]:
    """`init`, and all those that its rules and defaults name."""
    if init is not None:
        yield init
    if isinstance(init, RuleSet):
        for rule in init.rules:
            yield from initializers_in(rule.init)
    if isinstance(init, (RuleSet, Pretrained)):
        yield from initializers_in(init.default)


def checkpoints_in(init: Any) -> list[Pretrained]:
    """Return every `Pretrained` that `init` is or contains."""
    return [inner for inner in initializers_in(init) if isinstance(inner, Pretrained)]


def rules_of(init: Any) -> list[LabelledRule]:
    """The labelled rules of a scheme, also of one that is the default of a `Pretrained`."""
    scheme = init.default if isinstance(init, Pretrained) else init
    return list(scheme.all_rules()) if isinstance(scheme, RuleSet) else []

"""The model that MXNet is initializing, described only as far as an initializer asks."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from mxnet import gluon
from mxnet.ndarray import NDArray

from ..arrays import classic
from ..errors import MxinitError
from ..initializers.pretrained import Pretrained
from ..model import GluonModel, ModuleModel
from ..model.gluon import NOTE, blocks_in, declare, drawn_note, values_of
from ..model.stock_layers import stock_layers
from ..param import Param, role_from_name
from ..replica import describe
from .loading import Loading, OpenFiles
from .resolver import Resolver
from .rule import RuleSet, rules_of

#: The blocks that were made, or asked for their parameters, since mxinit was imported.
live_blocks: weakref.WeakValueDictionary[int, gluon.Block] = weakref.WeakValueDictionary()


class InitScope:
    """The state of one initialization, which can last until the first forward pass.

    This base class serves a direct call of an initializer, where there is no model.
    """

    default_scale = ModuleModel.default_scale
    #: Whether paths and positions are known to be relative to the model that the user means.
    is_certain = False

    def __init__(self) -> None:
        self.waiting: dict[str, str] = {}  # for a weight, the bias that is to be filled after it
        self.resolvers: dict[Any, Any] = {}
        self.files = OpenFiles()

    def finish(self) -> None:
        """Let go of the checkpoints, now that every parameter is filled."""
        self.files.close()
        self.resolvers.clear()

    def fit_to(self, init: Any) -> None:
        """Choose the model to which the paths and positions in `init` are relative."""

    def bare(self, name: str, own_init: Any) -> Param:
        """What is known of a parameter without a look at the model."""
        return Param(name, None, np.dtype("float32"), role_from_name(name, False, own_init))

    def described(self, name: str | None, in_order: bool = False) -> dict[str, Param]:
        """The model's parameters, with the layer of `name`, or with those of all."""
        return {}

    @property
    def has_frozen(self) -> bool:
        """Whether any parameter is frozen."""
        return False

    def array(self, name: str) -> NDArray | None:
        """The array of another parameter, if it has one."""
        return None

    def comes_later(self, other: str, name: str) -> bool:
        """Whether `other` is filled after `name`."""
        return self.array(other) is None

    def overwrite(self, name: str, values: NDArray, is_drawn: bool) -> None:
        """Change a parameter that was filled earlier."""
        classic(values).copyto(classic(self.array(name)))


class GluonScope(InitScope):
    """The initialization of `params`, which `root.collect_params()` gave if there is a root."""

    default_scale = GluonModel.default_scale

    def __init__(
        self,
        params: Collection[gluon.Parameter],
        root: gluon.Block | None,
        is_resumed: bool = False,
    ) -> None:
        super().__init__()
        self._is_final = False  # the description will not get better
        self._is_resumed = is_resumed  # at a first pass, by a net that was pickled while it waited
        self.params: dict[str, gluon.Parameter] = {param.name: param for param in params}
        self._root = root
        self._full: dict[str, Param] | None = None
        self._fitted_to: Any = None
        self.first_batch: tuple[Any, ...] = ()  # of an imperative root, once its pass has begun

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the waiting biases, so that a parameter does not take its net along.

        If there are none, the scope unpickles as None, which does not need mxinit.
        """
        if not self.waiting:
            return type(None), ()
        return GluonScope, ((), None, True), {"waiting": self.waiting}

    def __deepcopy__(self, copies: dict[int, Any]) -> GluonScope:
        twin = GluonScope((), copies.get(id(self._root)), is_resumed=True)
        twin.waiting.update(self.waiting)
        return twin

    @property
    def is_waiting(self) -> bool:
        """Whether a parameter still waits for its shape. They are filled from first to last."""
        return any(param._deferred_init for param in reversed(self.params.values()))

    @cached_property
    def models(self) -> list[GluonModel]:
        """The block that was initialized, or else the largest ones that hold the parameters."""
        wanted = set(self.params.values())
        if self._root is not None:
            model = GluonModel(self._root)
            if wanted <= set(model.parameters.values()):
                self.is_certain = True
                return [model]
        holders = holders_of(self.params)
        exact = [block for block, held in holders.items() if held == wanted]
        inner = {id(child) for block in holders for child in block._children.values()}
        largest = [block for block in holders if id(block) not in inner]
        is_exact = len(exact) == 1 and len(wanted) > 1
        self.is_certain = is_exact or (self._is_resumed and len(largest) == 1)
        return list(map(GluonModel, exact if is_exact else largest))

    @cached_property
    def _stock(self) -> tuple[dict[str, Param], set[str]]:
        """The parameters as their blocks describe them, and the names that need the graph."""
        params = {}
        unknown = set()
        for model in reversed(self.models):
            found, rest = stock_layers(model, self._index_of)
            params.update(found)
            unknown |= rest
        return params, unknown

    def _index_of(self, name: str) -> int | None:
        layer = self.described(name, in_order=True)[name].layer
        return layer.index if layer else None

    def fits(self, scheme: RuleSet | Pretrained) -> bool:
        """Whether the checkpoint, or each rule with a path or a position, matches something."""
        if isinstance(scheme, Pretrained):
            return Loading(scheme, self._stock[0], self.files).has_a_match
        rules = [rule for _, rule in rules_of(scheme) if rule.path or rule.is_positional]
        if not rules:
            return True
        in_order = any(rule.is_positional or rule.layer for rule in rules)
        params = self.described(None, in_order=True) if in_order else self._stock[0]
        resolver = Resolver(scheme, params, self.default_scale)
        return self.is_certain and all(map(resolver.matches, rules))

    def fit_to(self, init: Any) -> None:
        """Switch to an enclosing block if `init` fits only that one.

        A scheme for a whole net may be given to one of its blocks, such as a new head.
        """
        if not isinstance(init, (RuleSet, Pretrained)) or init is self._fitted_to or self._is_final:
            return
        self._fitted_to = init
        if self.fits(init):
            return
        for holder in enclosing_blocks(self.params):
            whole = GluonScope(self.params.values(), holder)
            whole.files = self.files
            if whole.fits(init):
                vars(self).pop("_stock", None)
                vars(self).update(models=whole.models, _full=whole._full, _root=holder)
                self.is_certain = True
                return

    def adopt(self, described: dict[str, Param]) -> None:
        """Take a description of the root that was made elsewhere."""
        self._full = described
        self._is_final = True
        self.is_certain = True

    def bare(self, name: str, own_init: Any) -> Param:
        """Describe a parameter from its `gluon.Parameter` alone."""
        return declare(self._parameter(name))

    def described(self, name: str | None, in_order: bool = False) -> dict[str, Param]:
        """Describe the parameters from their blocks' settings, or from the graph if need be."""
        if not self._is_final:
            params, unknown = self._stock
            if name and name not in params and NOTE not in vars(self._parameter(name)):
                raise MxinitError(
                    f"the layer of {name} is unknown, as it was built before mxinit was imported: "
                    "import mxinit first, or call initialize on the layer"
                )
            needs_graph = name in unknown if name else bool(unknown)
            if not in_order and not needs_graph:
                return params
            self._describe(name)
        return self._full or {}

    def _describe(self, name: str | None) -> None:
        """Read the graph: at first, and again once there is a batch or a missing shape."""
        has_new_shape = self._has_new_shape(name)
        if self._full is not None and not self.first_batch and not has_new_shape:
            return
        data = self.first_batch
        self.first_batch = ()
        self._is_final = bool(data)
        described = {}
        for model in reversed(self.models):
            described.update(describe(model, data))
        self._full = described

    def _has_new_shape(self, name: str | None) -> bool:
        """Whether `name` was described without a shape or a layer, and has a shape by now."""
        param = self._full.get(name) if self._full and name else None
        if param is None or param.known:
            return False
        return declare(self._parameter(param.name)).known and not param.layer

    def _parameter(self, name: str) -> gluon.Parameter:
        return self.params.get(name) or next(
            model.parameters[name] for model in self.models if name in model.parameters
        )

    @cached_property
    def has_frozen(self) -> bool:
        """Whether any parameter is frozen."""
        return any(declare(param).frozen for param in self.params.values())

    def array(self, name: str) -> NDArray | None:
        """The array on its first context."""
        return values_of(self._parameter(name))

    def overwrite(self, name: str, values: NDArray, is_drawn: bool) -> None:
        """Copy `values` into the parameter on each context."""
        for array in self._parameter(name)._data:
            classic(values).copyto(classic(array))
        vars(self._parameter(name))[NOTE] = drawn_note(self._parameter(name)) if is_drawn else None


class ModuleScope(InitScope):
    """The initialization of a Module, or of all those in a SequentialModule."""

    is_certain = True

    def __init__(self, modules: list[Any]) -> None:
        super().__init__()
        self.modules = modules

    @cached_property
    def _described(self) -> dict[str, Param]:
        params: dict[str, Param] = {}
        for module in self.modules:
            layers = [param.layer for param in params.values() if param.layer]
            before = 1 + max((x.index for x in layers if x.index is not None), default=-1)
            for name, param in ModuleModel(module).described().items():
                if before and param.layer and param.layer.index is not None:
                    layer = replace(param.layer, position=param.layer.index + before)
                    param = param.placed(param.role, layer)
                params[name] = param
        return params

    @cached_property
    def _declared(self) -> dict[str, Param]:
        return {n: p for module in self.modules for n, p in ModuleModel(module).declared().items()}

    def bare(self, name: str, own_init: Any) -> Param:
        """Describe a parameter from its variable alone."""
        return self._declared[name]

    def described(self, name: str | None, in_order: bool = False) -> dict[str, Param]:
        """Describe all the parameters from the Modules' symbols."""
        return self._described

    @cached_property
    def has_frozen(self) -> bool:
        """Whether any parameter is fixed."""
        return any(param.frozen for param in self._declared.values())

    def array(self, name: str) -> NDArray | None:
        """The host array."""
        found = (ModuleModel(module).bound._arg_params.get(name) for module in self.modules)
        return next((array for array in found if array is not None), None)

    def comes_later(self, other: str, name: str) -> bool:
        """Whether `other` is filled after `name`. A Module fills in alphabetical order."""
        return other > name


@dataclass
class InitCall:
    """The state of one call such as `initialize` or `init_params`, within a scope."""

    scope: InitScope
    names: Collection[str] = ()  # that MXNet is filling right now
    old: Any = dict  # gives the values that they had, by name
    default: Any = None  # in Gluon, the whole-model initializer
    is_ours: bool = False  # one of mxinit's initializers takes part
    kept: set[str] = field(default_factory=set)
    is_drawn: dict[str, bool] = field(default_factory=dict)  # or else the values were given
    rewritten: set[str] = field(default_factory=set)  # by mxinit


class _Present(threading.local):
    init_call: InitCall | None = None
    pattern: Any = None  # by which `mx.init.Mixed` has chosen the initializer
    requires_matches = True  # a config for a whole script has rules for its other nets too


#: What this thread is initializing.
present = _Present()


def holders_of(params: dict[str, gluon.Parameter]) -> dict[gluon.Block, set[gluon.Parameter]]:
    """Map every known block that contains one of `params` to all of its parameters."""
    blocks = _built_blocks()
    holders: dict[gluon.Block, None] = {}  # an ordered set
    found = [block for block in blocks if _owns_any(block, params)]
    while found:  # climb to the parents
        holders.update(dict.fromkeys(found))
        found = [
            block
            for block in blocks
            if block not in holders and not holders.keys().isdisjoint(block._children.values())
        ]
    return {block: _parameters_in(block) for block in holders}


def _built_blocks() -> list[gluon.Block]:
    """Return the live blocks on which `Block.__init__` has finished."""
    alive = [reference() for reference in live_blocks.valuerefs()]
    return [block for block in alive if block is not None and "_forward_pre_hooks" in vars(block)]


def _owns_any(block: gluon.Block, params: dict[str, gluon.Parameter]) -> bool:
    return any(params.get(name) is param for name, param in block.params.items())


def _parameters_in(block: gluon.Block) -> set[gluon.Parameter]:
    return {param for child in blocks_in(block) for param in child.params.values()}


def enclosing_blocks(params: dict[str, gluon.Parameter]) -> list[gluon.Block]:
    """The known blocks that have all of `params` and more, the largest first."""
    wanted = set(params.values())
    holders = {block: held for block, held in holders_of(params).items() if held > wanted}
    return sorted(holders, key=lambda block: -len(holders[block]))

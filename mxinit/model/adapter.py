"""All that mxinit knows about the way MXNet calls an initializer.

MXNet passes a name and an array, and nothing else. The rest is read off the call stack: the
Parameter or Module that is being filled, and the block that `initialize` was called on.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, ClassVar

import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet.ndarray import NDArray

from . import describe
from .arrays import classic
from .description import Param, role_from_name
from .gluon import GluonModel, blocks_in, declare, release_from_kvstore, reset_optimizer, values_of
from .module import ModuleModel

_FRAMES = {
    gluon.Parameter._finish_deferred_init.__code__: "parameter",
    gluon.Parameter.initialize.__code__: "initialize",
    gluon.ParameterDict.initialize.__code__: "dict",
    gluon.Block.initialize.__code__: "block",
    gluon.Block.__call__.__code__: "forward",
    GluonModel.finish_deferred.__code__: "finish",
    mx.mod.Module.init_params.__code__: "module",
    mx.init.Mixed.__call__.__code__: "mixed",
}
_module_sites: weakref.WeakKeyDictionary[Any, Site] = weakref.WeakKeyDictionary()


class Resolved(mx.init.InitDesc):
    """The name of a parameter whose initializer is chosen. It passes through a user's overrides."""

    on_call: Callable[[NDArray], None]
    on_init_weight: Callable[[NDArray], None]


class Adapter(mx.init.Initializer):
    """MXNet enters a whole-model initializer at `__call__`, and a layer's at `_init_weight`."""

    #: The resolver puts itself here, since it is built on the initializers.
    serve: ClassVar[Callable[[Any, Request], None]]

    def __call__(self, desc: str, arr: NDArray) -> None:
        """Fill `arr` as a whole-model initializer."""
        if isinstance(desc, Resolved):
            desc.on_call(arr)
        else:
            self.serve(Request(desc, arr, own=None))

    def _init_weight(self, name: str, arr: NDArray) -> None:
        if isinstance(name, Resolved):
            name.on_init_weight(arr)
        else:
            self.serve(Request(name, arr, own=self))


@dataclass
class Site:
    """One initialization of a model, which can last until its first forward pass.

    There are several `descriptions` if several blocks may be the one that it was called on.
    """

    models: list[GluonModel]
    descriptions: list[dict[str, Param]]
    is_certain: bool = True  # that one of them is that block
    has_run: bool = False  # the descriptions come from a batch
    caller: Any = None
    served: set[str] = field(default_factory=set)
    notes: dict[Any, Any] = field(default_factory=dict)  # for the resolver


class Request:
    """One call of an initializer by MXNet. `own` is that initializer, if it is the layer's own."""

    def __init__(self, desc: str, array: NDArray, own: Any) -> None:
        self.name, self.array, self.is_own = str(desc), array, own is not None
        self._frames = _frames_of(self.name)
        filling = self._frames.get("parameter", {})
        self._parameter: gluon.Parameter | None = filling.get("self")
        self._default = filling.get("default_init")
        self._module = (
            ModuleModel(self._frames["module"]["self"]) if "module" in self._frames else None
        )
        self._own = own or getattr(desc, "attrs", {}).get("__init__") or None
        # Gluon passes the whole-model initializer as the own one of a parameter that has none.
        if self._parameter and self._own is self._default and self._parameter.init is not self._own:
            self._own = None
        self.default_scale = (GluonModel if self._parameter else ModuleModel).default_scale
        if id(array) == id(filling.get("data")):
            array.handle.is_new = True
        self.drops_values = bool(self._frames.get("initialize", {}).get("force_reinit"))

    def param(self, described: dict[str, Param]) -> Param:
        """The parameter as it is now, with what `described` knows of its layer."""
        known = described.get(self.name)
        if known is None and self._parameter:
            known = declare(self._parameter)
        elif known is None:
            role = role_from_name(self.name, False, self._own)
            known = Param(self.name, None, np.dtype(self.array.dtype), role)
        own = self._own or known.own_init
        role = "weight" if own and known.role == "input" else known.role
        shape, dtype = self.array.shape, np.dtype(self.array.dtype)
        if (shape, dtype, role) == (known.shape, known.dtype, known.role) and own is known.own_init:
            return known
        return replace(known, shape=shape, dtype=dtype, role=role, own_init=own)

    @property
    def is_picked(self) -> bool:
        """Whether `mx.init.Mixed` chose us by the end of the name, as `.*bias` does."""
        if "mixed" not in self._frames:
            return False
        stem = self.name.removesuffix(self.name.rpartition("_")[2])
        return not self._frames["mixed"]["prog"].match(stem + "other")

    def site(self) -> Site:
        """The initialization that this call is part of."""
        if self._module:
            site = _module_sites.get(self._module.source)
            if site is None or self.name in site.served:
                site = _module_sites[self._module.source] = Site([], [describe(self._module)])
                site.notes["filled"] = set(self._module.values())
            return site
        if not self._parameter:
            return Site([], [])
        site = vars(self._parameter).get("_mxinit_site")
        caller = self._frames.get("block", {}).get("self")
        if site is None or site.caller is not self._default or self._is_new_call(site, caller):
            site = self._new_site(caller)
        return site

    def _is_new_call(self, site: Site, block: gluon.Block | None) -> bool:
        if block is not None:
            return [model.source for model in site.models] != [block]
        return "dict" in self._frames and site.notes.get("keys") != len(self._among())

    def _among(self) -> list[gluon.Parameter]:
        return list(self._frames["dict"]["self"].values()) if "dict" in self._frames else []

    def _new_site(self, block: gluon.Block | None) -> Site:
        blocks, certain = ([block], True) if block is not None else self._search()
        models = list(map(GluonModel, blocks))
        site = Site(models, list(map(describe, models)), certain, caller=self._default)
        site.notes["keys"] = len(self._among())
        # On the parameters, so that it is there at the first forward pass, of a deep copy too.
        for param in self._among() or [p for m in models for p in m.parameters.values()]:
            waits = self.drops_values or param._data is None
            if waits and (not self.is_own or param.init is not None or not certain):
                vars(param)["_mxinit_site"] = site
        return site

    def _search(self) -> tuple[list[gluon.Block], bool]:
        """The blocks that may have been initialized, if the stack does not show the one."""
        found = _blocks_with(self._parameter)
        if "dict" in self._frames:
            among, prefix = set(self._among()), self._frames["dict"]["self"].prefix
            fitting = {b: held for b, held in found.items() if among <= held}
            fitting = {b: held for b, held in fitting.items() if b.params.prefix == prefix}
            exact = [block for block, held in fitting.items() if held == among]
            if fitting:
                return exact or list(fitting), True
        elif "initialize" not in self._frames:
            # Nothing was filled at once, so all that were initialized with us are still waiting.
            fitting = {b: held for b, held in found.items() if all(map(self._waits_too, held))}
            if fitting:
                return _largest(fitting), True
        return _largest(found), False

    def _waits_too(self, param: gluon.Parameter) -> bool:
        return param is self._parameter or self._default in param._deferred_init[2:3]

    def look_at_batch(self, site: Site) -> None:
        """In a first forward pass, describe the model again, with the data at hand."""
        for place, model in enumerate(site.models) if not site.has_run else ():
            for kind, variables in _known_frames():
                if kind == "forward" and variables["self"] is model.source:
                    site.descriptions[place] = describe(model, variables["args"])
                elif kind == "finish" and variables["self"].source is model.source:
                    site.descriptions[place] = variables["params"]
                else:
                    continue
                site.has_run = True
                break

    def old_values(self, site: Site) -> NDArray | None:
        """The values that the parameter had. Gluon has dropped them by now."""
        if self._module and self.name in site.notes.get("filled", self._module.values()):
            return self._module.device_arrays()[self.name][0]
        return None

    def sibling(self, site: Site, name: str) -> NDArray | None:
        """The array of another parameter, if it has one."""
        if self._module:
            return self._module.source._arg_params.get(name)
        return values_of(site.models[0].parameters[name])

    def comes_later(self, site: Site, name: str) -> bool:
        """Whether another parameter has yet to be filled. A Module goes by the alphabet."""
        return name > self.name if self._module else self.sibling(site, name) is None

    def set_sibling(self, site: Site, name: str, values: NDArray) -> None:
        """Overwrite a parameter that was filled before this one."""
        held = site.models[0].parameters[name]._data if site.models else None
        for array in held or [self.sibling(site, name)]:
            classic(values).copyto(classic(array))

    def finish(self, site: Site, rewritten: bool) -> None:
        """Note that the array is filled, and make the optimizer forget the old values."""
        site.served.add(self.name)
        if self._parameter:
            vars(self._parameter).pop("_mxinit_site", None)
        if rewritten and self._parameter:
            reset_optimizer([self._parameter])
            release_from_kvstore(self._parameter)
        elif rewritten and self._module:
            self._module.reset_optimizer(self.name)


def _known_frames() -> Iterator[tuple[str, dict[str, Any]]]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_code in _FRAMES:
            yield _FRAMES[frame.f_code], frame.f_locals
        frame = frame.f_back


def _frames_of(name: str) -> dict[str, dict[str, Any]]:
    """The variables of the MXNet functions that are filling the parameter `name`."""
    found: dict[str, dict[str, Any]] = {}
    for kind, variables in _known_frames():
        if kind in found or kind in ("forward", "finish"):
            break
        if kind == "parameter" and variables["self"].name != name:
            break
        if kind == "module" and variables.get("name") != name:
            break
        found[kind] = variables
        if kind in ("block", "module"):
            break
    if found.keys().isdisjoint(("parameter", "module")):  # a direct call
        return {kind: found[kind] for kind in found.keys() & {"mixed"}}
    return found


def _blocks_with(param: gluon.Parameter) -> dict[gluon.Block, set[gluon.Parameter]]:
    """Every live block that has `param`, with all its parameters."""
    kinds = {gluon.Block}
    while more := {sub for kind in kinds for sub in kind.__subclasses__()} - kinds:
        kinds |= more
    alive = (item for item in gc.get_objects() if type(item) in kinds)
    blocks = [block for block in alive if "_forward_pre_hooks" in vars(block)]  # fully built
    found = {b: None for b in blocks if b.params._params.get(param.name) is param}
    while parents := [
        b for b in blocks if b not in found and not found.keys().isdisjoint(b._children.values())
    ]:
        found.update(dict.fromkeys(parents))
    return {b: {p for child in blocks_in(b) for p in child.params.values()} for b in found}


def _largest(blocks: dict[gluon.Block, set[gluon.Parameter]]) -> list[gluon.Block]:
    return [b for b, held in blocks.items() if not any(held < other for other in blocks.values())]

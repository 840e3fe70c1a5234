"""`--init`: pass a config in the place of the script's own initializer, wherever it passes that."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

import mxnet as mx
from mxnet import gluon

from ..arrays import request_key
from ..initializers.config import as_initializer
from ..initializers.pretrained import Pretrained
from ..model import GluonModel, Model, open_model
from ..model.gluon import declare
from ..model.origins import Origin, PerParameter, draws_parameter, note_of
from ..param import Param
from ..replica import describe
from ..schemes.bound import BoundScheme
from ..schemes.hooks import collected_from
from ..schemes.initialize import draw
from ..schemes.resolver import Resolver
from ..schemes.rule import RuleSet
from ..schemes.scopes import GluonScope, InitScope, ModuleScope, enclosing_blocks, present
from ..watching.passes import patched
from .init_config import InitConfig

# An attribute of a Parameter, so that a copy of the net has it too: the seed of its late draw.
_WAITING = "_mxinit_waiting"


class InitOverride:
    """What an unknown initializer or an array fills, or the config keeps, stays the script's."""

    def __init__(self, config: InitConfig) -> None:
        self.config = config
        self._call: dict[gluon.Parameter, Any] | None = None  # the initializers of the present one
        self._checked: WeakSet[Any] = WeakSet()  # the blocks in which nothing waits
        self._checksums: dict[str, Any] = {}  # of the values that the config has handed over

    @contextmanager
    def installed(self, guarded: Callable[[Any], Any]) -> Iterator[None]:
        """Stand in MXNet's way for a while. `guarded` wraps what may raise about the config."""
        with ExitStack() as patches:
            for owner, name, wrapper in (
                (gluon.ParameterDict, "initialize", self._initialize_all),
                (gluon.Parameter, "initialize", self._initialize_one),
                (gluon.Parameter, "_finish_deferred_init", self._fill),
                (mx.mod.Module, "init_params", self._init_module),
            ):
                patches.enter_context(patched(owner, name, guarded(wrapper)))
            patches.callback(setattr, type(present), "requires_matches", True)
            type(present).requires_matches = False
            yield

    def _initialize_all(self, stock: Any, params: Any, *args: Any, **kwargs: Any) -> None:
        given = _arguments(stock, params, *args, **kwargs)
        scope = GluonScope(params.values(), collected_from.get(params))
        wanted = {
            n: p.init for n, p in scope.params.items() if p._data is None or given["force_reinit"]
        }
        self._call = self._choose(scope, _drawn_by(given["init"], wanted, scope))
        try:
            stock(params, *args, **kwargs)
        finally:
            self._call = None

    def _initialize_one(self, stock: Any, param: Any, *args: Any, **kwargs: Any) -> None:
        given = _arguments(stock, param, *args, **kwargs)
        chosen = self._call
        if chosen is None:
            scope = GluonScope([param], None)
            is_wanted = param._data is None or given["force_reinit"]
            wanted = {param.name: given["init"] or param.init} if is_wanted else {}
            chosen = self._choose(scope, _drawn_by(given["default_init"], wanted, scope))
        if param not in chosen:
            return stock(param, *args, **kwargs)
        # A constant that is given to one parameter counts as the layer's own initializer.
        own = given["init"] if _is_constant(given["init"]) else None
        return stock(param, own, given["ctx"], chosen[param], given["force_reinit"])

    def _fill(self, stock: Any, param: Any) -> None:
        is_filled_now = param._deferred_init and param._deferred_init[3] is None
        stock(param)
        if is_filled_now:
            self._note({param.name: param._data[0]})

    def _note(self, values: dict[str, Any]) -> None:
        for name in filter(self.config.hands_over, values):
            self._checksums[name] = note_of(values[name], 0)

    def unchanged(self, model: Model) -> set[str]:
        """The parameters that still hold values which the config has handed over."""
        noted = ((name, x) for name, x in model.values().items() if name in self._checksums)
        return {name for name, array in noted if note_of(array, 0) == self._checksums[name]}

    def _choose(self, scope: GluonScope, drawn_names: list[str]) -> dict[gluon.Parameter, Any]:
        """The initializer for those of the `drawn` parameters that get it now."""
        config = self.config
        drawn = [scope.params[name] for name in drawn_names]
        self._checked.clear()
        for param in drawn:
            vars(param).pop(_WAITING, None)
        if not config.may_cover([declare(param) for param in drawn]):
            return {}
        params = {param.name: declare(param) for param in drawn}
        if config.has_rules:
            scope.fit_to(config.init)
            params = scope.described(None, in_order=True)
            fits = scope.fits(config.init)
            scope.finish()
            if config.needs_the_whole_net and not fits:
                seed = int.from_bytes(request_key()(), "little")
                for param in drawn:
                    vars(param)[_WAITING] = seed
                return {}
        names = [param.name for param in drawn if param.name in params]
        inits = config.choose(params, names, scope.params.get)
        return {scope.params[name]: init for name, init in inits.items()}

    def before_pass(self, source: Any, *data: Any) -> None:
        """Draw the parameters that have waited for a pass, which shows the order of the layers."""
        if source in self._checked or not isinstance(source, gluon.Block):
            return
        self._checked.add(source)
        model = GluonModel(source)
        seeds = {
            n: vars(p).pop(_WAITING) for n, p in model.parameters.items() if _WAITING in vars(p)
        }
        if not seeds:
            return
        with mx.autograd.pause():
            params = described_in_the_whole_net(model, data)
            model.finish_deferred({name: params[name] for name in model.parameters})
            origins = model.origins()
            drawn = [name for name in seeds if origins.get(name) is Origin.DRAWN]
            inits = self.config.choose(params, drawn, model.parameters.get)
            for init in {id(init): init for init in inits.values()}.values():
                names = [name for name in inits if inits[name] is init]
                resolver = Resolver(init, params, model.default_scale)
                values = draw(resolver, model.values(), seeds[names[0]], True, names)
                model.write(values, drawn=resolver.draws(values))
                self._note(values)

    def _init_module(self, stock: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        given = _arguments(stock, module, *args, **kwargs)
        own = given["initializer"]
        is_ignored = module.params_initialized and not given["force_init"]
        if own is None or is_ignored or not module.binded:
            stock(module, *args, **kwargs)
            return
        scope = _scope_of(module)
        params = scope.described(None)
        attrs = module.symbol.attr_dict()
        loaded = {*(given["arg_params"] or ()), *(given["aux_params"] or ())}
        names = (name for name in (*module._arg_params, *module._aux_params) if name not in loaded)
        drawn = _drawn_by(own, {name: attrs.get(name, {}).get("__init__") for name in names}, scope)
        inits = {}
        if self.config.may_cover([params[name] for name in drawn]):
            inits = self.config.choose(params, drawn, lambda name: module._arg_params.get(name))
        given["initializer"] = PerParameter(lambda name: inits.get(name, own))
        stock(module, **given)
        self._note({name: x for name, x in module._arg_params.items() if name in inits})


def _scope_of(module: Any) -> ModuleScope:
    """That of the SequentialModule which is initializing it, or else its own."""
    outer = present.init_call.scope if present.init_call else None
    if isinstance(outer, ModuleScope) and module in outer.modules:
        return outer
    return ModuleScope([module])


def _drawn_by(init: Any, own_inits: dict[str, Any], scope: InitScope) -> list[str]:
    """Those of the parameters to which the script's own initializer would give a draw."""
    init = init.scheme if isinstance(init, BoundScheme) else init
    if not isinstance(init, (RuleSet, Pretrained)):
        return [name for name, own in own_inits.items() if draws_parameter(init, name, own)]
    scope.fit_to(init)
    params = scope.described(None, in_order=True)
    drawn = Resolver(init, params, scope.default_scale, files=scope.files).draws(
        own_inits.keys() & params
    )
    scope.finish()
    return [name for name in own_inits if name in drawn]


def described_in_the_whole_net(model: GluonModel, data: Any) -> dict[str, Param]:
    """Paths and positions start at the whole net, also if that is never called as a whole."""
    own = describe(model, data)
    holders = enclosing_blocks(model.parameters)
    if not holders:
        return own
    whole = describe(open_model(holders[0]))
    return {**whole, **{n: p for n, p in own.items() if p.layer and not whole[n].layer}}


def _arguments(method: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    """By name, with the defaults, and without `self`."""
    bound = inspect.signature(method).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(list(bound.arguments.items())[1:])


def _is_constant(init: Any) -> bool:
    return init is not None and not getattr(as_initializer(init), "random", False)

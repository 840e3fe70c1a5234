"""All of mxinit's lasting wrappers around MXNet. They observe, and change no result.

MXNet gives an initializer only a name and an array. These note which model is being initialized,
what its parameters held, and whether their values were drawn or loaded.
"""

from __future__ import annotations

import inspect
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet.gluon.utils import shape_is_known

from ..arrays import allocate, in_this_mode
from ..initializers.base import Initializer, is_builtin
from ..model import GluonModel, ModuleModel
from ..model import gluon as storage
from ..model.gluon import NOTE, SCOPE
from ..model.module import NOTES
from ..model.origins import Note, draws_parameter, note_of
from .scopes import GluonScope, InitCall, ModuleScope, live_blocks, present

Stock = Callable[..., Any]

#: The block whose `collect_params` made each dict.
collected_from: weakref.WeakKeyDictionary[gluon.ParameterDict, gluon.Block]
collected_from = weakref.WeakKeyDictionary()


def install() -> None:
    """Put the wrappers in place."""
    gluon.Block.__new__ = staticmethod(_new_block)  # which copies and pickles go through too
    for owner, name, wrapper in (
        (gluon.Block, "collect_params", _collect_params),
        (gluon.ParameterDict, "initialize", _initialize_all),
        (gluon.Parameter, "__init__", _without_a_draw),
        (gluon.Parameter, "_load_init", _without_a_draw),
        (gluon.Parameter, "initialize", _initialize_one),
        (gluon.Parameter, "_finish_deferred_init", _fill),
        (gluon.Parameter, "cast", _cast),
        (mx.mod.Module, "bind", _bind_module),
        (mx.mod.Module, "init_params", _init_module),
        (mx.mod.Module, "set_params", _set_module),
        (mx.mod.SequentialModule, "init_params", _init_modules),
        (mx.init.Mixed, "__call__", _mixed),
    ):
        setattr(owner, name, wrapped(getattr(owner, name), wrapper))


def wrapped(stock: Stock, wrapper: Stock) -> Stock:
    """Return a replacement for `stock` that calls `wrapper(stock, *args, **kwargs)`."""

    @wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    return call


def _new_block(kind: type, *_: Any, **__: Any) -> gluon.Block:
    block: Any = super(gluon.Block, kind).__new__(kind)  # type: ignore[misc]
    live_blocks[id(block)] = block
    return block


def _collect_params(stock: Stock, block: gluon.Block, *args: Any, **kwargs: Any) -> Any:
    params = stock(block, *args, **kwargs)
    collected_from[params] = block
    live_blocks[id(block)] = block
    return params


def _without_a_draw(stock: Stock, param: gluon.Parameter, *args: Any, **kwargs: Any) -> None:
    """Run `stock`, and record that the parameter does not hold an initializer's values."""
    stock(param, *args, **kwargs)
    vars(param).pop(SCOPE, None)
    vars(param)[NOTE] = None


def _cast(stock: Stock, param: gluon.Parameter, dtype: Any) -> None:
    was_drawn = storage.is_drawn(param)
    stock(param, dtype)
    if was_drawn:
        vars(param)[NOTE] = storage.drawn_note(param)


class _GluonInitCall(InitCall):
    """A Gluon initialization that restores every parameter if an initializer of mxinit fails."""

    scope: GluonScope

    def __enter__(self) -> _GluonInitCall:
        self.before: dict[gluon.Parameter, dict[str, Any]] = {}
        self.filled: dict[gluon.Parameter, Any] = {}  # with the note, if it has been taken
        self._outer = present.init_call
        present.init_call = self
        return self

    def __exit__(self, failure: Any, *_: object) -> None:
        present.init_call = self._outer
        if self.is_ours and (failure or not self.scope.is_waiting):
            self.scope.finish()
        if failure and self.is_ours:
            for param, attributes in self.before.items():
                vars(param).clear()
                vars(param).update(attributes)
            return
        # Only now, so that the engine has had time to fill them.
        for param, note in self.filled.items():
            if param.name in self.rewritten:
                storage.reset_optimizer([param])
                storage.release_from_kvstore(param)
            if param.name in self.kept:
                continue
            if self.is_drawn[param.name]:
                vars(param)[NOTE] = note or storage.drawn_note(param)
            else:
                vars(param)[NOTE] = None


def _initialize_all(stock: Stock, params: gluon.ParameterDict, *args: Any, **kwargs: Any) -> None:
    root = collected_from.get(params)
    with _GluonInitCall(GluonScope(params.values(), root)):
        stock(params, *args, **kwargs)
    if root is None:
        return
    defaults = (param._deferred_init[2] for param in params.values() if param._deferred_init)
    if _may_be_ours(next(defaults, None)) and not GluonModel(root).takes_symbols:
        root._forward_pre_hooks[_see_first_batch.__name__] = _see_first_batch


def _may_be_ours(init: Any) -> bool:
    return isinstance(init, Initializer) or (isinstance(init, str) and "mxinit." in init.lower())


def _see_first_batch(root: gluon.Block, inputs: tuple[Any, ...]) -> None:
    """Hand the first batch to the waiting scopes, and remove this forward hook.

    An imperative block shows the order of its layers only by running on a batch.
    """
    hooks = root._forward_pre_hooks  # which Gluon is going through, so they are replaced
    root._forward_pre_hooks = OrderedDict(h for h in hooks.items() if h[1] is not _see_first_batch)
    for param in GluonModel(root).parameters.values():
        scope = vars(param).get(SCOPE)
        if scope is not None:
            scope.first_batch = inputs


def _init_call_of(param: gluon.Parameter) -> _GluonInitCall | None:
    """Return the running Gluon initialization, if `param` is one of its parameters."""
    init_call = present.init_call
    if isinstance(init_call, _GluonInitCall) and init_call.scope.params.get(param.name) is param:
        return init_call
    return None


def _initialize_one(stock: Stock, param: gluon.Parameter, *args: Any, **kwargs: Any) -> None:
    init_call = _init_call_of(param)
    if init_call is None:
        with _GluonInitCall(GluonScope([param], None)):
            _initialize_one(stock, param, *args, **kwargs)
        return
    init_call.before[param] = dict(vars(param))
    old = {} if param._data is None else {param.name: storage.values_of(param)}
    init_call.old = old.copy
    stock(param, *args, **kwargs)
    if param._deferred_init:
        vars(param)[SCOPE] = init_call.scope
    elif not init_call.is_ours:
        del init_call.before[param]  # stock MXNet frees the old values as it goes


def _fill(stock: Stock, param: gluon.Parameter) -> None:
    """Wrap `_finish_deferred_init`, through which Gluon fills every parameter."""
    if not param._deferred_init:
        return
    init_call = _init_call_of(param)
    if init_call is None:
        scope = vars(param).get(SCOPE) or GluonScope([param], None, is_resumed=True)
        scope.params[param.name] = param
        with _GluonInitCall(scope) as init_call:
            init_call.before[param] = dict(vars(param))
            _fill(stock, param)
        return
    init, _, default, values = param._deferred_init
    init_call.default = default
    init_call.names = (param.name,)
    vars(param).pop(SCOPE, None)
    note = None
    if values is None and is_builtin(type(default)) and _is_plain(param):
        note = _fill_without_zeroing(param, init_call)
    stock(param)
    init_call.filled[param] = note
    if param.name not in init_call.is_drawn:  # mxinit's initializers record this themselves
        is_drawn = values is None and draws_parameter(init_call.default, param.name, init)
        init_call.is_drawn[param.name] = is_drawn


def _fill_without_zeroing(param: gluon.Parameter, init_call: _GluonInitCall) -> Note:
    """Fill a new array for Gluon to adopt, and return its note if that can be taken already.

    mxinit's initializers write every value, so the zeros that Gluon would wait for are of no use.
    """
    init, contexts, _, _ = param._deferred_init
    array = in_this_mode(allocate((param.shape, np.dtype(param.dtype), mx.cpu())))
    param._deferred_init = ()
    with mx.autograd.pause():
        init_call.default(mx.init.InitDesc(param.name, {"__init__": init}), array)
    param._deferred_init = (init, contexts, init_call.default, _Filled(array))
    is_final = not (param._trainer or init_call.scope.waiting)
    return note_of(array, 0) if is_final and init_call.is_drawn.get(param.name) else None


class _Filled:
    """Values for Gluon to copy to each context. For the host, the array itself will do."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def copyto(self, ctx: mx.Context) -> Any:
        return self._array if ctx == mx.cpu() else self._array.copyto(ctx)


def _is_plain(param: gluon.Parameter) -> bool:
    return param._stype == "default" and param.dtype is not None and shape_is_known(param.shape)


@cache
def _signature(stock: Stock) -> inspect.Signature:
    return inspect.signature(stock)


@contextmanager
def _during(init_call: InitCall) -> Iterator[None]:
    outer = present.init_call
    present.init_call = init_call
    try:
        yield
    finally:
        present.init_call = outer


def _bind_module(stock: Stock, module: Any, *args: Any, **kwargs: Any) -> None:
    """Give a Module that shares another's parameters, as a bucket does, their notes too."""
    stock(module, *args, **kwargs)
    shared = _signature(stock).bind(module, *args, **kwargs).arguments.get("shared_module")
    if shared is not None:
        vars(module)[NOTES] = ModuleModel(shared).notes


def _init_modules(stock: Stock, chain: Any, *args: Any, **kwargs: Any) -> None:
    modules = [getattr(module, "_curr_module", module) for module in chain._modules]
    with _during(InitCall(ModuleScope([m for m in modules if isinstance(m, mx.mod.Module)]))):
        stock(chain, *args, **kwargs)


def _init_module(stock: Stock, module: Any, *args: Any, **kwargs: Any) -> None:
    given = _signature(stock).bind(module, *args, **kwargs)
    given.apply_defaults()
    _, init, loaded, loaded_states, _, force, _ = given.args
    if not module.binded or (module.params_initialized and not force):
        stock(module, *args, **kwargs)
        return
    model = ModuleModel(module)
    scope = _scope_of(module)
    init_call = InitCall(scope, {*module._arg_params, *module._aux_params}, cache(model.values))
    try:
        with _during(init_call):
            stock(module, *args, **kwargs)
    except BaseException:
        if init_call.is_ours:  # the devices still have the old values
            module._params_dirty = module.params_initialized
        raise
    finally:
        if module is scope.modules[-1]:
            scope.finish()
    for name in init_call.rewritten:
        model.reset_optimizer(name)
    _note_origins(model, init_call, init, {*(loaded or ()), *(loaded_states or ())})


def _scope_of(module: Any) -> ModuleScope:
    """Return the scope of the SequentialModule that is initializing `module`, or a new one."""
    scope = present.init_call.scope if present.init_call else None
    if isinstance(scope, ModuleScope) and module in scope.modules:
        return scope
    return ModuleScope([module])


def _note_origins(model: ModuleModel, init_call: InitCall, init: Any, loaded: set[str]) -> None:
    """Record which parameters `init_params` has just set, and which of them `init` drew."""
    given_names = loaded.intersection(init_call.names)
    filled = set(init_call.names) - init_call.kept - given_names if init else set()
    attrs = model.source.symbol.attr_dict() if filled else {}
    for name in filled - init_call.is_drawn.keys():
        init_call.is_drawn[name] = draws_parameter(init, name, attrs.get(name, {}).get("__init__"))
    model.note(filled | given_names, {name for name in filled if init_call.is_drawn[name]})


def _set_module(stock: Stock, module: Any, *args: Any, **kwargs: Any) -> None:
    stock(module, *args, **kwargs)
    _, loaded, loaded_states, *_ = _signature(stock).bind(module, *args, **kwargs).args
    ModuleModel(module).notes.update(dict.fromkeys([*(loaded or ()), *(loaded_states or ())]))


def _mixed(stock: Stock, mixed: mx.init.Mixed, name: str, arr: Any) -> None:
    outer = present.pattern
    present.pattern = next((pattern for pattern, _ in mixed.map if pattern.match(name)), None)
    try:
        stock(mixed, name, arr)
    finally:
        present.pattern = outer

"""A Gluon block as a Model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet.ndarray import NDArray

from ..arrays import as_numpy, classic, in_this_mode, stored_as
from ..errors import MxinitError
from ..graph.nodes import Node, variable_attrs
from ..param import RUNNING_ROLES, Param, role_from_name, saved_initializer
from ..worker import in_worker
from .model import Model, forget_state
from .origins import Note, Origin, note_of, origin_of

# The attributes that mxinit sets on a `gluon.Parameter`.
NOTE = "_mxinit_drawn"  # the `Note` of the values that an initializer drew
SCOPE = "_mxinit_site"  # the scope of its deferred initialization


class GluonModel(Model):
    """The Model of a `gluon.Block`, `HybridBlock` or `SymbolBlock`."""

    default_scale = 0.07

    def __init__(self, block: gluon.Block) -> None:
        self.source = block
        self.blocks = blocks_in(block)
        self.parameters: dict[str, gluon.Parameter] = {}
        for child in self.blocks:  # as `collect_params`, which takes quadratic time in the depth
            for name, param in child.params.items():
                if self.parameters.setdefault(name, param) is not param:
                    raise MxinitError(f"the model has two different parameters named {name}")

    def declared(self) -> dict[str, Param]:
        """Every parameter by name. A SymbolBlock's own initializers are in its symbol."""
        saved_attrs: dict[str, dict[str, str]] = {}
        for block in self.blocks:
            if isinstance(block, gluon.SymbolBlock):
                saved_attrs.update(variable_attrs(block._cached_graph[1]))
        paths = self._paths()
        return {
            name: declare(param, tuple(dict.fromkeys(paths[name])), saved_attrs.get(name))
            for name, param in self.parameters.items()
        }

    def _paths(self) -> dict[str, list[str]]:
        """Each parameter's paths, first the one that `save_parameters` writes."""
        paths: dict[str, list[str]] = defaultdict(list)
        if isinstance(self.source, gluon.SymbolBlock):
            paths.update({name: [name] for name in self.parameters})
        for path, param in self.source._collect_params_with_prefix().items():
            paths[param.name].append(path)

        def by_attribute(block: gluon.Block, prefix: str) -> None:
            for key, param in block._reg_params.items():
                paths[param.name].append(prefix + key)
            for key, child in block._children.items():
                by_attribute(child, f"{prefix}{key}.")
            for name in block.params:
                paths[name] = paths[name] or [prefix + name.removeprefix(block.params.prefix)]

        by_attribute(self.source, "")
        return paths

    def values(self) -> dict[str, NDArray]:
        """The arrays on the first context, and those that wait in a deferred `set_data`."""
        found = {name: values_of(param) for name, param in self.parameters.items()}
        return {name: array for name, array in found.items() if array is not None}

    def held(self) -> dict[str, NDArray]:
        """The values, and those of constants that have not been initialized."""
        constants = {
            n: p.value for n, p in self.parameters.items() if isinstance(p, gluon.Constant)
        }
        return {**constants, **self.values()}

    def device_arrays(self) -> dict[str, list[NDArray]]:
        """Each parameter on each context."""
        return {name: param._data or [] for name, param in self.parameters.items()}

    def sparse_gradients(self) -> set[str]:
        """The names of the parameters whose `grad_stype` is row-sparse."""
        return {name for name, p in self.parameters.items() if p._grad_stype == "row_sparse"}

    @property
    def takes_symbols(self) -> bool:
        """Whether no block is imperative, other than a plain sequence of blocks."""
        return all(isinstance(b, (gluon.HybridBlock, gluon.nn.Sequential)) for b in self.blocks)

    def is_deferred(self) -> bool:
        """Whether a parameter waits for its shape."""
        return any(param._deferred_init for param in self.parameters.values())

    def pending_initializer(self, name: str) -> Any:
        """The initializer that a deferred parameter will get, or None."""
        deferred = self.parameters[name]._deferred_init
        return deferred[0] if deferred else None

    def finish_deferred(self, params: dict[str, Param]) -> None:
        """Run the waiting initializers, in this thread so that they draw from its generator."""
        waiting = [
            self.parameters[name]
            for name, param in params.items()
            if param.known and self.parameters[name]._deferred_init
        ]
        with undone_on_failure(waiting):
            for param in waiting:
                param.shape = params[param.name].shape
            for param in waiting:
                param._finish_deferred_init()

    def history(self, name: str) -> tuple[Note, int]:
        """The note of a parameter's draw, and how often its Trainer has updated it."""
        param = self.parameters[name]
        return vars(param).get(NOTE), update_count(param)

    @in_worker
    def write(
        self, values: dict[str, NDArray], ctx: Any = None, drawn: Collection[str] = ()
    ) -> None:
        """Set parameters, on `ctx` or else where they are."""
        targets = [self.parameters[name] for name in values]
        for param in targets:
            _refuse_if_stored_elsewhere(param)
        self._store(targets, values, ctx)
        reset_optimizer(targets)
        for param in targets:
            vars(param).pop(SCOPE, None)
            vars(param)[NOTE] = note_of(values[param.name], 0) if param.name in drawn else None
        for trainer in {param._trainer for param in targets if _is_in_kvstore(param)}:
            _refill_kvstore(trainer, targets)

    def _store(self, targets: list[gluon.Parameter], values: dict[str, NDArray], ctx: Any) -> None:
        """Copy `values` into `targets`. Those that need new arrays go first, as that can fail."""
        wanted = _context_list(ctx)
        usual = wanted or self._contexts()
        arrays = {p: stored_as(classic(values[p.name]), p._stype) for p in targets}
        moved = [p for p in targets if p._data is None or wanted not in (None, p._ctx_list)]
        with undone_on_failure(moved):
            for param in moved:
                contexts = param.list_ctx() if param._deferred_init and not wanted else usual
                _allocate(param, arrays.pop(param), contexts)
        for param, array in arrays.items():
            for copy in param._data:  # `set_data` fails on scalars, and in NumPy mode after a load
                array.copyto(classic(copy))

    def _contexts(self) -> list[mx.Context]:
        placed = (p for p in self.parameters.values() if p._data is not None or p._deferred_init)
        return next((list(param.list_ctx()) for param in placed), [mx.current_context()])

    def context(self) -> mx.Context:
        """The first context of the first parameter that has one."""
        return self._contexts()[0]


def _context_list(ctx: Any) -> list[mx.Context] | None:
    if isinstance(ctx, mx.Context):
        return [ctx]
    return list(ctx) if ctx else ctx


def _allocate(param: gluon.Parameter, array: NDArray, contexts: list[mx.Context]) -> None:
    """Give `param` a new copy of `array` on each context, and wait so that a failure shows."""
    param.shape = array.shape
    param._deferred_init = ()
    param._init_impl(in_this_mode(array), contexts)
    for copy in param._data:
        copy.wait_to_read()


def blocks_in(block: gluon.Block) -> list[gluon.Block]:
    """`block` and all blocks below it, each once, parents first."""
    found = {}
    stack = [block]
    while stack:
        child = stack.pop()
        if id(child) not in found:
            found[id(child)] = child
            stack += reversed(child._children.values())
    return list(found.values())


def declare(
    param: gluon.Parameter, paths: tuple[str, ...] = (), saved: dict[str, str] | None = None
) -> Param:
    """A Gluon parameter as a Param. `saved` has the attributes of its variable in a symbol."""
    own_init = param.init
    shape = param.shape
    lr_mult = param.lr_mult
    if saved:
        own_init = own_init or saved_initializer(saved)
        if shape is None:
            shape = Node("null", "", saved).sizes("__shape__") or None
    if shape:
        shape = tuple(max(size, 0) for size in shape)  # NumPy mode marks an unknown size with -1
    role = role_from_name(param.name, saved is None, own_init)
    trainable = param.grad_req != "null"
    could_learn = param._differentiable and role not in RUNNING_ROLES and role != "constant"
    return Param(
        param.name,
        shape,
        np.dtype(param.dtype or "float32"),
        role,
        paths,
        own_init=own_init,
        trainable=trainable and lr_mult != 0,
        frozen=could_learn and (not trainable or lr_mult == 0),
    )


def values_of(param: gluon.Parameter) -> NDArray | None:
    """The array of a parameter, if it has one."""
    if param._data is None:
        return param._deferred_init[3] if param._deferred_init else None
    if param._stype != "default" and _is_in_kvstore(param):
        return _every_row(param)
    return param._data[0]


def update_count(param: gluon.Parameter) -> int:
    """How often the parameter's Trainer has updated it."""
    trainer = param._trainer
    if not trainer:
        return 0
    counts = trainer.optimizer._all_index_update_counts.values()
    return max((count.get(trainer._param2idx[param.name], 0) for count in counts), default=0)


def drawn_note(param: gluon.Parameter) -> Note:
    """The note for values that an initializer has just drawn."""
    form = param.shape, np.dtype(param.dtype), param._ctx_list[0]
    return note_of(as_numpy(param._data[0], form), update_count(param))


def is_drawn(param: gluon.Parameter) -> bool:
    """Whether the parameter still has the values that an initializer drew."""
    note = vars(param).get(NOTE)
    if not param._data or not note:
        return False
    return origin_of(param._data[0], note, update_count(param)) is Origin.DRAWN


def _every_row(param: gluon.Parameter) -> NDArray:
    """Pull all rows of a sparse parameter from the kvstore, which alone has them."""
    whole = mx.nd.zeros(param.shape, dtype=param.dtype, stype="row_sparse")
    rows = mx.nd.arange(param.shape[0], dtype="int64")
    param._trainer._kvstore.row_sparse_pull(param._trainer._param2idx[param.name], whole, 0, rows)
    return whole


def reset_optimizer(params: Iterable[gluon.Parameter]) -> None:
    """Drop the optimizer state of each parameter from its Trainer."""
    for param in params:
        trainer = param._trainer
        if not trainer:
            continue
        kvstore_updater = getattr(trainer._kvstore, "_updater", None)
        for updater in (*trainer._updaters, kvstore_updater):
            if updater:
                forget_state(updater, trainer._param2idx[param.name])


def release_from_kvstore(param: gluon.Parameter) -> None:
    """Have a local kvstore take the parameter's new values at the next step, as `set_data` does."""
    if _is_in_kvstore(param):
        _refuse_if_stored_elsewhere(param)
        param._trainer._reset_kvstore()


@contextmanager
def undone_on_failure(params: list[gluon.Parameter]) -> Iterator[None]:
    """Give `params` back their arrays and their state, if the block raises."""
    saved = [dict(vars(param)) for param in params]
    try:
        yield
    except BaseException:
        for param, attributes in zip(params, saved):
            vars(param).update(attributes)
        raise


def _is_in_kvstore(param: gluon.Parameter) -> bool:
    trainer = param._trainer
    if not (trainer and trainer._kv_initialized and trainer._update_on_kvstore):
        return False
    return param not in trainer._params_to_init


def _refuse_if_stored_elsewhere(param: gluon.Parameter) -> None:
    trainer = param._trainer
    if _is_in_kvstore(param) and (
        trainer._distributed or not isinstance(trainer._kvstore_params["kvstore"], str)
    ):
        raise MxinitError(
            f"the kvstore already holds {param.name}, and would undo the change at the next "
            "step: initialize before the Trainer's first step"
        )


def _refill_kvstore(trainer: gluon.Trainer, written: list[gluon.Parameter]) -> None:
    """Give the Trainer a new kvstore with the same state, as a local one cannot be overwritten."""
    for param in trainer._params:
        if param._stype != "default" and param not in written:
            for copy in param._data:
                _every_row(param).copyto(copy)
    states = trainer._kvstore._updater.states
    trainer._reset_kvstore()
    trainer._init_kvstore()
    trainer._kvstore._updater.states.update(states)
    trainer._kvstore._updater.states_synced.update(dict.fromkeys(states, False))
    trainer._init_params()

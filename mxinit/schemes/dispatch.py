"""Answer MXNet's call to initialize one parameter: choose its initializer, and fill it."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import mxnet as mx
from mxnet.ndarray import NDArray

from ..arrays import as_numpy, classic, form_of, set_all
from ..errors import MxinitError
from ..initializers.base import Initializer
from ..initializers.config import as_initializer, as_stock_does
from ..initializers.pretrained import Pretrained
from ..model.origins import is_draw
from ..param import RUNNING_ROLES, Param, is_fused_rnn
from .bound import BoundScheme
from .filling import Filler, Resolved, is_same
from .loading import LOADED
from .resolver import ORIGIN_WAITING, Assignment, Resolver
from .rule import LabelledRule, RuleSet, checkpoints_in, rules_of
from .scopes import GluonScope, InitCall, InitScope, present

_BIND = "pass scheme.bind(model), or call mxinit.initialize(model, scheme)"
_NO_MODEL: dict[str, Param] = {}


def serve(init: Initializer, desc: str, array: NDArray, is_own: bool) -> None:
    """Fill `array` on behalf of `init`. `is_own` says that `init` is the layer's initializer."""
    if isinstance(desc, Resolved):
        resume = desc.on_init_weight if is_own else desc.on_call
        resume(array)
        return
    init_call = present.init_call
    if init_call is None or desc not in init_call.names:  # a direct call
        init_call = InitCall(InitScope())
    init_call.is_ours = True
    _Call(init, desc, array, is_own, init_call).run()


class _ResolverKey(NamedTuple):
    """What tells apart the resolvers that a scope caches."""

    is_own: bool
    has_model: bool
    in_order: bool


class _Call:
    """MXNet's request to fill one parameter."""

    def __init__(
        self, init: Initializer, desc: str, array: NDArray, is_own: bool, init_call: InitCall
    ):
        self._entry = init
        self._name = str(desc)
        self._array = array
        self._is_own = is_own
        self._init_call = init_call
        self._scope = init_call.scope
        self._scheme: Any = init
        seed = None
        if isinstance(init, BoundScheme):
            if self._name not in init.names:
                raise MxinitError(f"{desc} is not in the model that the scheme was bound to")
            self._scheme = init.scheme
            self._scope = init.scope or init_call.scope
            seed = init.seed
        self._own = init if is_own else getattr(desc, "attrs", {}).get("__init__") or None
        entered = "_init_weight" if is_own else "__call__"
        is_new = isinstance(init_call.scope, GluonScope)
        self._fill = Filler(init, seed, self._array_of, entered, is_new)

    def run(self) -> None:
        name = self._name
        init_call = self._init_call
        if not self._is_own:
            self._scope.fit_to(self._scheme)
        assignments = self._assignments(name)
        old = init_call.old().get(name) if any(a.keeps for a in assignments) else None
        first = assignments[0]
        is_early = old is None and getattr((first.base or first).init, "needs_weight", False)
        if first.origin == ORIGIN_WAITING or (is_early and self._may_wait(first.param)):
            assert first.param.layer
            self._scope.waiting[first.param.layer.weight] = name
            set_all(self._array, 0)
        else:
            self._fill(assignments, self._array, old)
        self._fill_waiting_bias()
        if old is None:
            init_call.rewritten.add(name)
        else:
            init_call.kept.add(name)
        draws = (a.origin == ORIGIN_WAITING or is_draw(a.init) for a in assignments)
        init_call.is_drawn[name] = all(draws)
        if self._entry._describe:
            text = self._entry._describe(self._array)
            logging.info("Initialized %s as %s: %s", name, first.origin, text)

    def _array_of(self, name: str) -> NDArray | None:
        return self._array if name == self._name else self._scope.array(name)

    def _resolver(self, params: dict[str, Param], in_order: bool = False) -> Resolver:
        whole = None if self._is_own else self._scheme
        key = _ResolverKey(self._is_own, params is not _NO_MODEL, in_order)
        resolver = self._scope.resolvers.get(key)
        if not (resolver and resolver.params is params and is_same(resolver.init, whole)):
            # Under a plain initializer, a layer's stock one goes on drawing from MXNet's stream.
            is_plain = not isinstance(self._scheme, (RuleSet, Pretrained))
            read_own = as_stock_does if is_plain else as_initializer
            files = self._init_call.scope.files
            resolver = Resolver(whole, params, self._scope.default_scale, read_own, files)
            if params and self._scope.is_certain and present.requires_matches:
                resolver.require_matches(positional=resolver.is_ordered)
            self._scope.resolvers[key] = resolver
        return resolver

    def _up_to_date(self, known: Param) -> Param:
        """Return `known` with the shape, dtype and own initializer that MXNet has just passed."""
        own = self._own
        # Gluon passes the whole-model initializer as the own one of a parameter that has none.
        if own is self._init_call.default and known.own_init is not own:
            own = None
        if not own:
            own = known.own_init
        elif self._is_own:
            own = self._scheme
        role = "weight" if own and known.role == "input" else known.role
        shape, dtype, _ = form_of(self._array)
        if (shape, dtype, role) == (known.shape, known.dtype, known.role) and own is known.own_init:
            return known
        return replace(known, shape=shape, dtype=dtype, role=role, own_init=own)

    def _assignments(self, name: str) -> list[Assignment]:
        """Choose the initializers of `name`, which is the requested parameter or its bias."""
        bare = self._scope.bare(name, self._own)
        if name == self._name:
            bare = self._up_to_date(bare)
        resolver = self._resolver(_NO_MODEL)
        sources = resolver.sources_for(bare)
        if not any(isinstance(source, (RuleSet, Pretrained)) for source in sources):
            chosen = resolver.assign(bare, self._is_picked())
            if not self._needs_model(chosen):
                return [chosen]
        return self._assignments_in_model(bare, sources)

    def _assignments_in_model(self, bare: Param, sources: list[Any]) -> list[Assignment]:
        """Choose the initializers of a parameter for which its layer or its position matters."""
        rules = [pair for source in sources for pair in rules_of(source)]
        resolver, param = self._locate(bare, sources, rules)
        if param.parts and not self._is_own:
            return resolver.assignments(bare.name)
        obstacle = self._why_undecided(resolver, param, rules)
        if not obstacle:
            return [resolver.assign(param, self._is_picked())]
        if self._may_wait(param):
            return [Assignment(param, None, ORIGIN_WAITING)]
        raise MxinitError(obstacle)

    def _locate(
        self, bare: Param, sources: list[Any], rules: list[LabelledRule]
    ) -> tuple[Resolver, Param]:
        """Find the parameter in the model, and read the model's graph only if that is needed."""
        in_order = any(rule.is_positional or rule.layer == "product" for _, rule in rules)
        resolver, param = self._read_model(bare, rules, in_order)
        if in_order:
            return resolver, param
        checkpoints = [init for source in sources for init in checkpoints_in(source)]
        if all(resolver.loading(init).status(param) == LOADED for init in checkpoints):
            return resolver, param
        return self._read_model(bare, rules, in_order=True)  # for groups and residual branches

    def _read_model(
        self, bare: Param, rules: list[LabelledRule], in_order: bool
    ) -> tuple[Resolver, Param]:
        """The resolver for the model, and the parameter with its layer."""
        by_layer = any(rule.layer or rule.role for _, rule in rules)
        params = self._scope.described(None if by_layer and not in_order else bare.name, in_order)
        param = params.get(bare.name, bare)
        is_requested = bare.name == self._name
        return self._resolver(params, in_order), self._up_to_date(param) if is_requested else param

    def _needs_model(self, chosen: Assignment) -> bool:
        """Whether the model has anything to add to a choice that was made without it."""
        param = chosen.param
        if param.role in RUNNING_ROLES and self._scope.has_frozen:
            return True
        # A vector with a free name may be a bias, or all the matrices of a fused RNN.
        is_open = param.own_init is None or is_fused_rnn(str(param.own_init))
        is_vector = param.role == "weight" and len(param.shape or ()) == 1
        return getattr(chosen.init, "needs_layer", False) or (is_vector and is_open)

    def _is_picked(self) -> bool:
        """Whether `mx.init.Mixed` chose us by the end of the name, as `.*bias` does."""
        if present.pattern is None:
            return False
        ending = self._name.rpartition("_")[2]
        with_other_ending = self._name.removesuffix(ending) + "other"
        return not present.pattern.match(with_other_ending)

    def _why_undecided(self, resolver: Resolver, param: Param, rules: list[LabelledRule]) -> str:
        """Return an error message if a rule cannot be tested against `param`, or else ""."""
        for label, rule in rules:
            if param.name not in resolver.params or not self._scope.is_certain:
                if rule.path or rule.is_positional or (rule.layer and not resolver.params):
                    return f"{label} needs the model, and no one model holds {param.name}: {_BIND}"
            elif rule.is_positional and not resolver.is_ordered and rule.may_match(param):
                return (
                    f"{label} needs the order of the layers, which this block shows only by "
                    "running: pass scheme.bind(model, data=x), or call "
                    "mxinit.initialize(model, scheme, x)"
                )
        return ""

    def _may_wait(self, param: Param) -> bool:
        """Whether `param` is a bias whose weight we will be asked for later."""
        if param.role != "bias" or not param.layer or not param.layer.weight:
            return False
        if param.name != self._name or self._is_own:
            return False
        return self._scope.comes_later(param.layer.weight, self._name)

    def _fill_waiting_bias(self) -> None:
        """Fill the bias that has waited for this weight, unless the user has set it since."""
        name = self._scope.waiting.pop(self._name, None)
        if not name:
            return
        bias = self._scope.array(name)
        if bias is None or as_numpy(bias).any():
            return
        array = classic(bias).copyto(mx.cpu())
        (chosen,) = self._assignments(name)
        param = replace(chosen.param, shape=array.shape)
        self._fill([replace(chosen, param=param)], array)
        self._scope.overwrite(name, array, is_draw(chosen.init))

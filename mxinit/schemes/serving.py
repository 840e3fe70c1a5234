"""Answer MXNet's call for one parameter: find its model, resolve it, and fill it."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any

import mxnet as mx
from mxnet.ndarray import NDArray

from ..errors import MxinitError
from ..initializers.base import Initializer
from ..initializers.config import as_initializer, as_stock_does
from ..initializers.constant import Keep
from ..model.adapter import Request, Site
from ..model.arrays import as_numpy, classic, set_all
from ..model.description import Param
from .bound import BoundScheme
from .filling import fill, is_same, pieces, with_weight
from .resolver import Assignment, Resolver
from .rule import RuleSet

_BIND = "pass scheme.bind(model), or call mxinit.initialize(model, scheme)"


def serve(init: Initializer, request: Request) -> None:
    """Fill the array of `request` on behalf of `init`."""
    bound = init if isinstance(init, BoundScheme) else None
    if bound:
        site = bound.site_for(request)
    else:
        site = request.site() if init.needs_layer or not request.is_own else Site([], [])
    call = _Call(init, request, site)
    assignments = call.assignments(request.name)
    old = None
    if any(assignment.keeps for assignment in assignments):
        old = bound.held(request) if bound else request.old_values(site)
    if old is not None:
        classic(old).copyto(classic(request.array))
    for assignment, array in pieces(assignments, request.array):
        if old is None or not assignment.keeps:
            call.fill(assignment, array)
    call.fill_waiting_bias()
    request.finish(site, rewritten=old is None)
    if init._describe:
        source = assignments[0].origin
        logging.info(
            "Initialized %s as %s: %s", request.name, source, init._describe(request.array)
        )


class _Call:
    def __init__(self, init: Initializer, request: Request, site: Site) -> None:
        self._entry, self._request, self._site = init, request, site
        self._scheme: Any = init.scheme if isinstance(init, BoundScheme) else init
        self._seed = init.seed if isinstance(init, BoundScheme) else None
        self._rules = list(self._scheme.all_rules()) if isinstance(self._scheme, RuleSet) else []
        self._waiting: dict[str, str] = site.notes.setdefault("waiting", {})

    def _resolvers(self) -> list[Resolver]:
        """One for each block that may be the model, less those that the rules do not fit."""
        site, request = self._site, self._request
        whole, described = None if request.is_own else self._scheme, site.descriptions or [{}]
        earlier = site.notes.get(("resolvers", request.is_own))
        if earlier and earlier[0] is described[0] and is_same(earlier[1][0].init, whole):
            return earlier[1]
        # Under a plain initializer, a layer's stock one goes on drawing from MXNet's own stream.
        read_own = as_initializer if isinstance(self._scheme, RuleSet) else as_stock_does
        fitting, errors = [], []
        for params in described:
            resolver = Resolver(whole, params, request.default_scale, read_own)
            try:
                if params and site.is_certain:
                    resolver.require_matches(positional=resolver.is_ordered)
                fitting.append(resolver)
            except MxinitError as error:
                errors.append(error)
        if not fitting:
            raise errors[0]
        if request.drops_values and not isinstance(self._entry, BoundScheme):
            _refuse_to_keep(self._scheme, self._rules, request.name)
        site.notes["resolvers", request.is_own] = described[0], fitting
        return fitting

    def assignments(self, name: str) -> list[Assignment]:
        """What the parameter `name`, which is the requested one or its bias, is to get."""
        resolvers = self._resolvers()
        param = resolvers[0].params.get(name)
        lacks_order = not resolvers[0].is_ordered and any(r.is_positional for _, r in self._rules)
        if lacks_order or (param and param.role == "weight" and not param.layer):
            self._request.look_at_batch(self._site)
            resolvers = self._resolvers()
        found = [self._assign(resolver, name) for resolver in resolvers]
        if any([a.init for a in other] != [a.init for a in found[0]] for other in found[1:]):
            raise MxinitError(
                f"several blocks hold {name}, and the rules give it another initializer in "
                f"each: {_BIND}"
            )
        return found[0]

    def _assign(self, resolver: Resolver, name: str) -> list[Assignment]:
        request = self._request
        param = request.param(resolver.params) if name == request.name else resolver.params[name]
        if request.is_own and isinstance(self._entry, BoundScheme):
            param = replace(param, own_init=self._scheme)
        if param.parts and not request.is_own:
            return resolver.assignments(name)
        unknown = self._unknown(resolver, param)
        if unknown and self._may_wait(param):
            return [Assignment(param, None, "waiting")]
        if unknown:
            raise MxinitError(unknown)
        return [resolver.assign(param, request.is_picked)]

    def _unknown(self, resolver: Resolver, param: Param) -> str:
        """Why it cannot be said whether some rule is for `param`, or nothing."""
        for label, rule in self._rules:
            if param.name not in resolver.params or not self._site.is_certain:
                if rule.path or rule.is_positional or (rule.layer and not resolver.params):
                    return f"{label} needs the model, and none was found for {param.name}: {_BIND}"
            elif rule.is_positional and not resolver.is_ordered and rule.may_match(param):
                return (
                    f"{label} needs the order of the layers, which this block shows only by "
                    "running: pass scheme.bind(model, data=x), or call "
                    "mxinit.initialize(model, scheme, x)"
                )
        return ""

    def _may_wait(self, param: Param) -> bool:
        """Whether `param` is a bias whose weight we will be asked for later."""
        weight = param.layer.weight if param.layer and param.role == "bias" else None
        return bool(
            weight and not self._request.is_own and self._request.comes_later(self._site, weight)
        )

    def fill(self, assignment: Assignment, array: NDArray) -> None:
        """Fill `array`, or leave it zero until the layer's weight is known."""
        param, request = assignment.param, self._request
        if getattr(assignment.init, "needs_weight", False) and param.layer and param.layer.weight:
            weight = request.sibling(self._site, param.layer.weight)
            if param.layer.weight == request.name:
                weight = request.array
            assignment = with_weight(assignment, weight)
            if param.name == request.name and self._may_wait(param):
                self._waiting[param.layer.weight] = param.name
                if weight is None:
                    assignment = replace(assignment, origin="waiting")
        if assignment.origin == "waiting" and param.layer:
            self._waiting[param.layer.weight] = param.name
            set_all(array, 0)
        else:
            entered = "_init_weight" if request.is_own else "__call__"
            fill(assignment, array, self._seed, self._entry, entered)

    def fill_waiting_bias(self) -> None:
        """Fill the bias that has waited for this weight, unless the user has set it since."""
        name = self._waiting.pop(self._request.name, None)
        held = self._request.sibling(self._site, name) if name else None
        if name and held is not None and (not self._site.models or not as_numpy(held).any()):
            array = classic(held).copyto(mx.cpu())
            (assignment,) = self.assignments(name)
            self.fill(
                replace(assignment, param=replace(assignment.param, shape=array.shape)), array
            )
            self._request.set_sibling(self._site, name, array)


def _refuse_to_keep(scheme: Any, rules: list[Any], name: str) -> None:
    inits = [scheme, getattr(scheme, "default", None), *(rule.init for _, rule in rules)]
    if any(isinstance(init, Keep) for init in inits):
        raise MxinitError(
            f"Keep cannot work under force_reinit, which has dropped the values of {name}: load "
            "them again, and call mxinit.initialize(model, scheme, force=True) or pass "
            "scheme.bind(model)"
        )


Initializer.serve = serve

"""Which initializer each parameter gets, however the initializer came to be called."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import mxnet as mx

from ..errors import MxinitError, located, nearest
from ..initializers.base import Initializer
from ..initializers.config import as_initializer
from ..initializers.constant import Constant, Keep
from ..initializers.distributions import Uniform
from ..initializers.layer_specific import Bilinear, LSTMBias
from ..initializers.pretrained import Pretrained
from ..model.origins import is_draw
from ..param import ROLE_VALUES, Param, on_side
from .loading import CUT, LOADED, NEW, Loaded, Loading, OpenFiles, ends_a_branch
from .rule import Rule, RuleSet, checkpoints_in, rules_of

# The values of `Assignment.origin`, besides a rule's label and a checkpoint's status.
ORIGIN_DEFAULT = "default"  # the whole-model initializer, or a scheme's default
ORIGIN_OWN = "own"  # the layer's own initializer
ORIGIN_ROLE = "role"  # the usual value of its role, such as 0 for a bias
ORIGIN_MXNET = "mxnet"  # what MXNet uses when it is given no initializer
ORIGIN_CONSTANT = "constant"  # the value of a `gluon.Constant`
ORIGIN_WAITING = "waiting"  # not chosen yet: a bias that is filled after its weight

_constant = cache(Constant)


@dataclass
class Assignment:
    """The initializer that was chosen for a parameter, and why.

    `init` is None for a constant whose value only the saved parameters have.
    """

    param: Param
    init: mx.init.Initializer | None
    origin: str  # the rule, or where else the initializer came from
    by_rule: bool = False
    covered: bool = False  # by a rule or by a default, so that `force` rewrites it
    named: bool = False  # by a rule's name or path, which reaches a frozen parameter too
    through: mx.init.Initializer | None = None  # whose `__call__` MXNet would enter
    method: str = "_init_weight"  # of `init`
    base: Assignment | None = None  # for the part of the parameter that a checkpoint lacks

    @property
    def keeps(self) -> bool:
        """Whether values that the parameter holds have to stay, even under `force`."""
        return isinstance(self.init, Keep) or (self.param.frozen and not self.named)

    def check(self) -> None:
        """Raise if the parameter cannot be filled."""
        if self.param.role == "input":
            raise MxinitError(
                f"{self.param.name} is a label or a recurrent state, not a parameter: list it in "
                "the Module's label_names or state_names, or among the SymbolBlock's inputs"
            )
        if self.init is None:
            raise MxinitError(f"{self.param.name} is a constant: load the model's saved parameters")
        if isinstance(self.init, Initializer) and self.method == "_init_weight":
            with self.located():
                self.init.check(self.param)
        if self.base:
            self.base.check()

    def located(self) -> AbstractContextManager[None]:
        """Return a context that names the rule in an error. A checkpoint's errors name its file."""
        return nullcontext() if isinstance(self.init, Loaded) else located(self.origin)


class Resolver:
    """Chooses an initializer for each parameter of a model, given the whole-model one, `init`.

    If `init` is None, and for what a scheme leaves open, MXNet's U(-scale, scale) applies.
    """

    def __init__(
        self,
        init: mx.init.Initializer | None,
        params: dict[str, Param],
        scale: float,
        read_own: Callable[[Any], mx.init.Initializer] = as_initializer,
        files: OpenFiles | None = None,
    ) -> None:
        self._files = files or OpenFiles()
        self.loadings: dict[int, Loading] = {}
        self._read_own = read_own
        self._own_by_text: dict[str, mx.init.Initializer] = {}
        self.init = init
        self.params = params
        self._scale = scale
        self._pieces = {p.name: p for param in params.values() for p in param.parts or [param]}
        layers = [p.layer for p in self._pieces.values() if p.layer]
        indices = {layer.position for layer in layers}
        places = {layer.place for layer in layers}
        self.depth = _count(indices), _count(places)
        self.is_ordered = any(self.depth)

    def assignments(self, name: str) -> list[Assignment]:
        """Return the assignment of a parameter, or one for each part of a fused RNN's vector."""
        param = self.params[name]
        whole = self.assign(param)
        if not param.parts or (isinstance(whole.init, Loaded) and whole.init.status != NEW):
            return [whole]
        return [self.assign(part) for part in param.parts]

    def assign(self, param: Param, picked: bool = False) -> Assignment:
        """Choose the initializer for `param`.

        `picked` says that `mx.init.Mixed` selected `init` for it, which then overrides its role.
        """
        chosen = self._choose(self.init, param)
        if picked and chosen.origin == ORIGIN_ROLE and not isinstance(self.init, RuleSet):
            chosen = replace(chosen, init=self.init, origin=ORIGIN_DEFAULT)
        if isinstance(chosen.init, LSTMBias) and param.side == "state":
            # An LSTM adds its two biases, so the forget bias goes into only one of them.
            twin = self._pieces.get(on_side(param.name, "input"))
            twin_init = self._choose(self.init, twin).init if twin else None
            if isinstance(twin_init, (LSTMBias, mx.init.LSTMBias)):
                return replace(chosen, init=LSTMBias(0))
        return chosen

    def _choose(self, init: mx.init.Initializer | None, param: Param) -> Assignment:
        """A rule comes first, then the layer's own initializer, then the role, then the default."""
        if isinstance(init, Pretrained) and param.role != "input":
            return self._from_checkpoint(init, param)
        if param.role == "constant":
            try:
                return Assignment(param, as_initializer(param.own_init), ORIGIN_CONSTANT)
            except MxinitError:  # an export has only its name
                for source in checkpoints_in(init):
                    if self.loading(source).status(param) == LOADED:
                        return self._from_checkpoint(source, param)
                return Assignment(param, None, ORIGIN_CONSTANT)
        if isinstance(init, RuleSet):
            return self._by_rules(init, param)
        if isinstance(init, Keep):
            return Assignment(param, init, ORIGIN_DEFAULT)
        given = partial(Assignment, param, covered=init is not None, through=_ours(init))
        if param.own_init is not None:
            own = self._own(param)
            if isinstance(own, (RuleSet, Pretrained)):
                return replace(self._choose(own, replace(param, own_init=None)), by_rule=False)
            return given(own, ORIGIN_OWN)
        if _has_role_method(init, param):
            return given(init, ORIGIN_DEFAULT, method=f"_init_{param.role}")
        if param.role in ROLE_VALUES:
            return given(_constant(ROLE_VALUES[param.role]), ORIGIN_ROLE)
        if init is None:
            return given(Uniform(self._scale), ORIGIN_MXNET)
        return given(init, ORIGIN_DEFAULT)

    def loading(self, init: Pretrained) -> Loading:
        """Return the checkpoint of `init`, matched to this model's parameters."""
        if id(init) not in self.loadings:
            self.loadings[id(init)] = Loading(init, self.params, self._files)
        return self.loadings[id(init)]

    def _from_checkpoint(self, init: Pretrained, param: Param) -> Assignment:
        loading = self.loading(init)
        status = loading.status(param)
        loaded = Assignment(param, Loaded(loading, status), status, covered=True)
        if status == NEW and param.role == "constant":
            return self._choose(None, param)
        if status in (LOADED, CUT) or init.default is None:
            return loaded
        default = self._choose(init.default, param)
        if status == NEW and not ends_a_branch(param):
            return replace(default, origin=NEW, covered=True, by_rule=False)
        return replace(loaded, base=default)

    def sources_for(self, param: Param) -> list[Any]:
        """The initializers that have a say in `param`: the whole model's, and its own."""
        has_own = param.own_init is not None and param.role != "constant"
        return [self.init, self._own(param)] if has_own else [self.init]

    def _own(self, param: Param) -> mx.init.Initializer:
        with located(f"the own initializer of {param.path}"):
            if not isinstance(param.own_init, str):
                return self._read_own(param.own_init)
            if param.own_init not in self._own_by_text:
                self._own_by_text[param.own_init] = self._read_own(param.own_init)
            return self._own_by_text[param.own_init]

    def _by_rules(self, scheme: RuleSet, param: Param) -> Assignment:
        for label, rule in scheme.labels:
            if rule.matches(param, self.depth) and not self._spares_upsampling(rule.init, param):
                chosen = Assignment(param, rule.init, label, through=_ours(rule.init))
                if isinstance(rule.init, (RuleSet, Pretrained)):
                    chosen = self._choose(rule.init, param)
                    chosen = replace(chosen, origin=f"{label}, {chosen.origin}")
                named = chosen.named or bool(rule.name or rule.path)
                return replace(chosen, by_rule=True, covered=True, named=named)
        inner = self._choose(scheme.default, param)
        nested = inner.by_rule and isinstance(scheme.default, RuleSet)
        return replace(inner, origin=f"{ORIGIN_DEFAULT}, {inner.origin}") if nested else inner

    def _spares_upsampling(self, init: mx.init.Initializer, param: Param) -> bool:
        """Whether `param` is a bilinear upsampling kernel that `init` leaves alone.

        In PyTorch and Keras upsampling has no weight, so their presets skip it.
        """
        if not (getattr(init, "spares_upsampling", False) and param.own_init):
            return False
        return isinstance(self._own(param), (Bilinear, mx.init.Bilinear))

    def draws(self, names: Iterable[str]) -> set[str]:
        """Return those of `names` whose new values are drawn, and so hold nothing learned."""
        return {name for name in names if all(is_draw(a.init) for a in self.assignments(name))}

    def matches(self, rule: Rule) -> bool:
        """Whether `rule` is for some parameter."""
        return any(rule.matches(param, self.depth) for param in self._pieces.values())

    def require_matches(self, positional: bool = True) -> None:
        """Raise for a rule that picks by name, path or position, and finds nothing."""
        pieces = list(self._pieces.values())
        # The parts of a fused RNN are known only once its Module is bound.
        if any(p.shape is None and p.layer and p.layer.kind == "rnn" for p in pieces):
            return
        for label, rule in rules_of(self.init):
            must_match = positional if rule.is_positional else rule.is_specific
            if must_match and not self.matches(rule):
                hint = _no_match_hint(rule, pieces, self.depth)
                raise MxinitError(f"{label} matches no parameter.{hint}")


def _count(positions: set[int | None]) -> int:
    return max((position for position in positions if position is not None), default=-1) + 1


def _ours(init: mx.init.Initializer | None) -> Initializer | None:
    return init if isinstance(init, Initializer) else None


def _has_role_method(init: mx.init.Initializer | None, param: Param) -> bool:
    """Whether `init` fills this role by a method of its own, such as `_init_bias`."""
    role = param.role
    if init is None or role not in ("bias", "gamma", "beta") or not param.name.endswith(role):
        return False
    method = f"_init_{role}"
    return not _ours(init) or getattr(type(init), method) is not getattr(Initializer, method)


def _no_match_hint(rule: Rule, params: list[Param], depth: tuple[int, int]) -> str:
    """Return a sentence that helps to correct a rule which matches nothing."""
    if rule.is_positional and not any(depth):
        return " The order of this model's layers is not known: pass a batch of data."
    roles = sorted({param.role for param in params if rule.locates(param, depth)})
    if roles:
        return f" It selects only parameters with the role {' or '.join(roles)}."
    if rule.path:
        return _spelling_hint(rule.path, [param.path for param in params])
    if rule.name:
        return _spelling_hint(rule.name, [param.name for param in params])
    layers, products = depth
    if products:
        return f" The model has {layers} weighted layers, and {products} that need layer='product'."
    return f" The model has {layers} weighted layers."


def _spelling_hint(glob: str, known: list[str]) -> str:
    """Return a sentence with the known name or path that is closest to `glob`."""
    if glob.endswith(".*"):  # it is meant for a block, so offer the globs of the blocks
        known = [f"{text[: i + 1]}*" for text in known for i, c in enumerate(text) if c == "."]
    return nearest(glob, dict.fromkeys(known)) or f" The model has {', '.join(known[:3])}, ..."

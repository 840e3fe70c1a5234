"""One parameter with the initializer chosen for it, and how to fill it."""

from __future__ import annotations

from dataclasses import dataclass

import mxnet as mx
import numpy as np

from ..errors import MxinitError, located
from ..initializers.base import Initializer, refuse_input
from ..initializers.config import as_initializer
from ..initializers.constant import Constant
from ..initializers.distributions import Uniform
from ..model.arrays import request_key, to_mxnet
from ..model.description import ROLE_VALUES, Param
from ..sampling import subkey


@dataclass(frozen=True)
class Assignment:
    """`init` is None for a parameter that nothing may fill."""

    param: Param
    init: mx.init.Initializer | None
    origin: str  # the rule, or where else the initializer came from
    by_rule: bool = False
    covered: bool = False  # by a rule or by a default, so that `force` rewrites it

    @property
    def seedable(self) -> bool:
        """Whether a seed decides the values. Other initializers draw as they like."""
        return isinstance(self.init, (Initializer, mx.init.Bilinear, mx.init.LSTMBias))

    def check(self) -> None:
        """Raise if the parameter cannot be filled."""
        if self.param.role == "input":
            refuse_input(self.param)
        if self.init is None:
            raise MxinitError(f"{self.param.name} is a constant: load the model's saved parameters")
        if isinstance(self.init, Initializer):
            with located(self.origin):
                self.init.check(self.param)

    def fill(self, out: np.ndarray, seed: int | None, caller: mx.init.Initializer) -> None:
        """Write the parameter's values into `out`, on behalf of the whole-model `caller`."""
        self.check()
        if not isinstance(self.init, Initializer):
            self._fill_by_foreign(out, caller)
            return
        drawn = seed is None and self.init.random
        key = request_key()() if drawn else subkey(str(seed).encode(), self.param.path)
        with located(self.origin):
            self.init.fill(out, self.param, key)

    def _fill_by_foreign(self, out: np.ndarray, caller: mx.init.Initializer) -> None:
        assert self.init is not None
        as_whole_model = self.origin == "default" and self.param.role != "weight"
        attrs = {} if as_whole_model else {"__init__": self.init}
        array = to_mxnet(np.zeros_like(out))
        self.init(mx.init.InitDesc(self.param.name, attrs, caller), array)
        out[...] = array.asnumpy()


def without_rule(param: Param, default: mx.init.Initializer | None, scale: float) -> Assignment:
    """What `param` gets from a whole-model initializer: `default`, or MXNet's U(-scale, scale)."""
    covered = default is not None and param.role != "constant"
    if param.role == "constant":
        try:
            return Assignment(param, as_initializer(param.own_init), "constant")
        except MxinitError:  # an export has only its name
            return Assignment(param, None, "constant")
    if param.own_init is not None:
        with located(f"the own initializer of {param.path}"):
            return Assignment(param, as_initializer(param.own_init), "own", covered=covered)
    # A user's initializer class may have its own idea of these three.
    foreign = default is not None and not isinstance(default, Initializer)
    overridable = param.role in ("bias", "gamma", "beta") and param.name.endswith(param.role)
    if param.role in ROLE_VALUES and not (foreign and overridable):
        return Assignment(param, Constant(ROLE_VALUES[param.role]), "role", covered=covered)
    if default is None:
        return Assignment(param, Uniform(scale), "mxnet")
    return Assignment(param, default, "default", covered=covered)

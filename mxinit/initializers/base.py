"""The base class: how MXNet calls an initializer, and what makes ours values."""

from __future__ import annotations

import json
import logging
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NoReturn

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..errors import MxinitError
from ..model.arrays import fill_in_place, hand_over, request_key, root_mean_square, set_all
from ..model.description import ROLE_VALUES, Param, role_from_name

_register = mx.registry.get_register_func(mx.init.Initializer, "initializer")
# It calls us with an array of zeros that it has just made, and drops once it has copied it.
_GLUON_ALLOCATION = mx.gluon.Parameter._finish_deferred_init.__code__


class Initializer(mx.init.Initializer):
    """An immutable, registered initializer. Subclasses pass their checked arguments up."""

    registered_name: ClassVar[str]
    #: Whether `fill` uses its key.
    random: ClassVar[bool] = True
    _yields_to_own_init: ClassVar[bool] = True  # a scheme's rules come before it
    _kwargs: dict[str, Any]
    _describe: Callable[[NDArray], str] | None = None

    def __init_subclass__(cls, register: bool = True) -> None:
        if register:
            # The prefix keeps ours from replacing MXNet's `normal`, `xavier` and so on.
            cls.registered_name = f"{cls.__module__.split('.')[0]}.{cls.__name__}".lower()
            _register(cls, cls.registered_name)

    def __init__(self, **arguments: Any) -> None:
        self.__dict__.update(arguments, _kwargs=arguments)

    def check(self, param: Param) -> None:
        """Raise if `param` cannot be filled. Its sizes may still be unknown."""

    def fill(self, out: np.ndarray, param: Param, key: bytes) -> None:
        """Write every value of `out`, which has the shape and dtype of `param`."""
        raise NotImplementedError

    def std(self, param: Param) -> float:
        """The standard deviation that the values of `param` are meant to have."""
        values = np.empty(param.sizes, param.dtype)
        self.fill(values, param, b"")
        return float(values.std(dtype=np.float64))

    def to_stock(self) -> mx.init.Initializer:
        """The `mx.init` object with the same distribution. Raises if MXNet has none."""
        raise MxinitError(f"MXNet has no initializer with the distribution of {self!r}")

    def dumps(self) -> str:
        """Strict JSON, which `mx.init.create` and `mxinit.loads` read back."""
        spec = [self.registered_name, self._kwargs]
        return json.dumps(spec, allow_nan=False, default=lambda value: value.tolist())

    def set_verbosity(
        self, verbose: bool = False, print_func: Callable[[NDArray], str] | None = None
    ) -> Initializer:
        """Log each parameter at INFO level, with `print_func(array)` or else its RMS."""
        self.__dict__["_describe"] = (print_func or _rms_text) if verbose else None
        return self

    def __call__(self, desc: str, arr: NDArray) -> None:
        """Fill `arr` as a whole-model initializer: its own initializer wins, then its role."""
        own_init = getattr(desc, "attrs", {}).get("__init__") or None
        frame = sys._getframe(1)
        caller, fresh = frame.f_locals.get("self"), frame.f_code is _GLUON_ALLOCATION
        in_gluon = isinstance(caller, mx.gluon.Parameter)
        # Gluon passes us as a parameter's own initializer when it has none, so only the calling
        # Parameter can say whether we really are.
        if own_init is self and getattr(caller, "init", None) is not self:
            own_init = None
        # Most of a net's parameters have one of these two, so they take the shortest way.
        if self._yields_to_own_init and fresh and own_init in ("zeros", "ones"):
            if own_init == "ones":
                set_all(arr, 1)
        else:
            role = role_from_name(desc, in_gluon, own_init)
            param = Param(str(desc), arr.shape, np.dtype(arr.dtype), role, own_init=own_init)
            self._fill_model_param(param, arr, in_gluon)
        if self._describe:
            source = own_init or role_from_name(desc, in_gluon)
            logging.info("Initialized %s as %s: %s", desc, source, self._describe(arr))
        elif fresh and own_init in (None, "zeros", "ones"):  # or other code may have kept `arr`
            hand_over(arr)

    def _fill_model_param(self, param: Param, arr: NDArray, in_gluon: bool) -> None:
        if param.own_init is not None:
            desc = mx.init.InitDesc(param.name, global_init=self)
            mx.init.create(param.own_init)._init_weight(desc, arr)
        elif param.role == "weight":
            self._fill_array(param, arr)
        elif param.role == "input":
            refuse_input(param)
        else:
            set_all(arr, ROLE_VALUES[param.role])

    def _init_weight(self, name: str, arr: NDArray) -> None:
        self._fill_array(Param(str(name), arr.shape, np.dtype(arr.dtype)), arr)

    def _fill_array(self, param: Param, arr: NDArray) -> None:
        self.check(param)
        read_key = request_key() if self.random else bytes
        fill_in_place(arr, lambda out: self.fill(out, param, read_key()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.dumps() == other.dumps()

    def __hash__(self) -> int:
        return hash(self.dumps())

    def __repr__(self) -> str:
        plain = json.loads(self.dumps())[1]
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in plain.items())})"

    def __reduce__(self) -> str | tuple[Any, ...]:
        return partial(type(self), **self._kwargs), ()

    def __setattr__(self, name: str, value: Any = None) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is immutable: build a new one")

    __delattr__ = __setattr__


def _rms_text(arr: NDArray) -> str:
    return f"{root_mean_square(arr):.6g}"


def arguments_of(init: mx.init.Initializer) -> dict[str, Any]:
    """The constructor arguments of any initializer. MXNet's own `dumps` can damage them."""
    return dict(init._kwargs)


def refuse_input(param: Param) -> NoReturn:
    """Raise for a label or recurrent state that the model takes for a parameter."""
    raise MxinitError(
        f"{param.name} is a label or a recurrent state, not a parameter: list it in the Module's "
        "label_names or state_names, or among the SymbolBlock's inputs"
    )


def require_float(init: Initializer, param: Param, reach: float = 0) -> None:
    """Raise unless `param` is a float array that can hold values as large as `reach`."""
    if param.dtype.kind != "f":
        raise MxinitError(f"{init!r} needs a float parameter, but {param.path} is {param.dtype}")
    if reach > float(np.finfo(param.dtype).max):
        raise MxinitError(f"{init!r} would overflow {param.path}, which is {param.dtype}")


def require_rank(init: Initializer, param: Param, least: int, what: str) -> None:
    """Raise if `param` has fewer than `least` axes."""
    if param.shape is not None and len(param.shape) < least:
        found = "a vector" if len(param.shape) == 1 else f"{len(param.shape)}-dimensional"
        raise MxinitError(
            f"{init!r} needs {what}, but {param.path} is {found}, of shape {param.shape}"
        )

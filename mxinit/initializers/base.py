"""The base class of the initializers, which are immutable and can be stored as JSON."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, ClassVar

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..arrays import root_mean_square
from ..errors import MxinitError
from ..param import Param

_register = mx.registry.get_register_func(mx.init.Initializer, "initializer")


class Initializer(mx.init.Initializer):
    """The base class of all initializers. Write `fill`, and the rest comes with it.

    A subclass is registered as its top-level module and its name, in lower case. It is immutable,
    and the arguments of its constructor are its JSON and decide its equality.
    """

    registered_name: ClassVar[str]
    #: Whether `fill` uses its key.
    random: ClassVar[bool] = True
    #: Whether `fill` uses `param.layer`, as `param.fans()` does.
    needs_layer: ClassVar[bool] = True
    #: Whether `fill`, for a bias, uses the shape or the values of the layer's weight.
    needs_weight: ClassVar[bool] = False
    _kwargs: dict[str, Any]
    _describe: Callable[[NDArray], str] | None = None

    def __init_subclass__(cls, register: bool = True) -> None:
        package = cls.__module__.split(".")[0]
        if package != "mxinit":
            cls.needs_layer = vars(cls).get("needs_layer", True)
            if "__init__" in vars(cls):
                cls.__init__ = _keeping_arguments(cls.__init__)  # type: ignore[method-assign]
        if register:
            # The prefix keeps ours from replacing MXNet's `normal`, `xavier` and so on.
            cls.registered_name = f"{package}.{cls.__name__}".lower()
            _register(cls, cls.registered_name)

    def __init__(self, **arguments: Any) -> None:
        self.__dict__.update(arguments, _kwargs=arguments)

    def __call__(self, desc: str, arr: NDArray) -> None:
        """Fill `arr`. MXNet enters a whole-model initializer here."""
        _dispatch().serve(self, desc, arr, is_own=False)

    def _init_weight(self, name: str, arr: NDArray) -> None:
        """Fill `arr`. MXNet enters a layer's own initializer here."""
        _dispatch().serve(self, name, arr, is_own=True)

    @property
    def is_draw(self) -> bool:
        """Whether its values hold nothing learned, so that `suggest` may replace them.

        That is not known of your own class, unless it sets `random = True` itself.
        """
        kind = type(self)
        if is_builtin(kind):
            return self.random
        own_classes = (base for base in kind.__mro__ if not is_builtin(base))
        return self.random and any("random" in vars(base) for base in own_classes)

    def check(self, param: Param) -> None:
        """Raise MxinitError if `param` cannot be filled. Its sizes may still be unknown."""

    def fill(self, out: np.ndarray, param: Param, key: bytes) -> None:
        """Write every value of `out`, which has the shape and dtype of `param`.

        Take all randomness from `key`, as `Distribution.fill` does, and seeds will work.
        """
        raise MxinitError(f"{type(self).__name__} has to define fill(self, out, param, key)")

    def std(self, param: Param) -> float | None:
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
        return json.dumps(spec, allow_nan=False, default=_plain)

    def set_verbosity(
        self, verbose: bool = False, print_func: Callable[[NDArray], str] | None = None
    ) -> Initializer:
        """Log each parameter at INFO level, with `print_func(array)` or else its RMS."""
        self.__dict__["_describe"] = (print_func or _rms_text) if verbose else None
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.dumps() == other.dumps()

    def __hash__(self) -> int:
        return hash(self.dumps())

    def __repr__(self) -> str:
        plain = json.loads(self.dumps())[1]
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in plain.items())})"

    def __reduce__(self) -> str | tuple[Any, ...]:
        return partial(type(self), **self._kwargs), ()

    def __setattr__(self, name: str, value: Any = None) -> None:
        if "_building" not in vars(self):
            raise AttributeError(f"{type(self).__name__} is immutable: build a new one")
        self.__dict__[name] = value

    __delattr__ = __setattr__


def is_builtin(kind: type) -> bool:
    """Whether a class is defined by mxinit, and not by MXNet or the user."""
    return kind.__module__.startswith("mxinit.")


@cache
def _dispatch() -> Any:
    from ..schemes import dispatch  # late, since schemes are built on initializers

    return dispatch


def _keeping_arguments(construct: Callable[..., None]) -> Callable[..., None]:
    """Wrap a user's constructor so that it may set attributes, and its arguments are recorded."""

    @wraps(construct)
    def wrapper(self: Initializer, *args: Any, **kwargs: Any) -> None:
        if "_building" in vars(self):  # a subclass is calling up
            construct(self, *args, **kwargs)
            return
        self.__dict__["_building"] = True
        construct(self, *args, **kwargs)
        del self.__dict__["_building"]
        given = inspect.signature(construct).bind(self, *args, **kwargs)
        given.apply_defaults()
        kinds = {name: given.signature.parameters[name].kind for name in given.arguments}
        if inspect.Parameter.VAR_POSITIONAL not in kinds.values():
            named = dict(list(zip(kinds, given.args))[1:])
            self.__dict__["_kwargs"] = {**named, **given.kwargs}

    return wrapper


def _plain(value: Any) -> Any:
    if isinstance(value, mx.init.Initializer):
        return json.loads(value.dumps())
    if not hasattr(value, "tolist"):
        raise MxinitError(f"an initializer's arguments have to fit in JSON, and {value!r} does not")
    return value.tolist()


def _rms_text(arr: NDArray) -> str:
    return f"{root_mean_square(arr):.6g}"


def arguments_of(init: mx.init.Initializer) -> dict[str, Any]:
    """The constructor arguments of any initializer. MXNet's own `dumps` can damage them."""
    return dict(init._kwargs)


def require_float(init: Initializer, param: Param, reach: float = 0) -> None:
    """Raise unless `param` is a float array that can hold values as large as `reach`."""
    if param.dtype.kind != "f":
        raise MxinitError(f"{init!r} needs a float parameter, but {param.path} is {param.dtype}")
    if reach > 65504 and reach > float(np.finfo(param.dtype).max):
        raise MxinitError(f"{init!r} would overflow {param.path}, which is {param.dtype}")


def require_rank(init: Initializer, param: Param, least: int, what: str) -> None:
    """Raise if `param` has fewer than `least` axes."""
    if param.shape is not None and len(param.shape) < least:
        found = "a vector" if len(param.shape) == 1 else f"{len(param.shape)}-dimensional"
        raise MxinitError(
            f"{init!r} needs {what}, but {param.path} is {found}, of shape {param.shape}"
        )

"""Read initializers from JSON: ours, MXNet's and the user's registered ones."""

from __future__ import annotations

import inspect
import json
import os
import re
import reprlib
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import mxnet as mx

from ..errors import MxinitError, cause, choice, located, nearest, number
from .base import Initializer, arguments_of
from .constant import Constant
from .distributions import Normal, Uniform
from .orthogonal import Orthogonal
from .variance import Xavier

MAX_BYTES = 64 << 20
MAX_DEPTH = 64


def _stock_orthogonal(scale: float = 1.414, rand_type: str = "uniform") -> Orthogonal:
    choice("rand_type", rand_type, ("uniform", "normal"))
    return Orthogonal(number("scale", scale), per_gate=False, flat=True)


# MXNet's classes that mean the same as one of ours. Its Bilinear and LSTMBias do not.
_EQUIVALENTS: dict[type, Callable[..., Initializer]] = {
    mx.init.Uniform: Uniform,
    mx.init.Normal: Normal,
    mx.init.Constant: partial(Constant, broadcast=True),
    mx.init.Xavier: Xavier,
    mx.init.Zero: lambda: Constant(0),
    mx.init.One: lambda: Constant(1),
    mx.init.MSRAPrelu: lambda factor_type="avg", slope=0.25: Xavier(
        "gaussian", factor_type, 2 / (1 + number("slope", slope) * slope)
    ),
    mx.init.Orthogonal: _stock_orthogonal,
}


def load(path: str | os.PathLike[str]) -> mx.init.Initializer:
    """Read an initializer or a Scheme from a file in UTF-8, UTF-16 or UTF-32."""
    with located(os.fspath(path)):
        try:
            with open(path, "rb") as file:
                return loads(file.read(MAX_BYTES + 1))
        except OSError as error:
            raise MxinitError(error.strerror) from error


def loads(text: str | bytes) -> mx.init.Initializer:
    """Read a `dumps()` string: ours, or MXNet's in list form, in dict form or as a bare name.

    >>> loads('["normal", {"sigma": 0.5}]')
    Normal(sigma=0.5, mean=0.0)
    """
    if not isinstance(text, (str, bytes)):
        raise MxinitError(f"loads takes JSON text, not {type(text).__name__}")
    return as_initializer(text)


def as_initializer(spec: Any) -> mx.init.Initializer:
    """The initializer that `spec` is or describes; ours, where one of ours means the same."""
    if isinstance(spec, (str, bytes)):
        spec = _parse(spec)
    if type(spec) in _EQUIVALENTS:
        try:
            return _build(type(spec).__name__, arguments_of(spec))
        except MxinitError:  # MXNet takes more than we do, such as an infinite constant
            return spec
    if isinstance(spec, mx.init.Initializer):
        return spec
    if isinstance(spec, str):
        return _build(spec, {})
    if isinstance(spec, (list, tuple)) and len(spec) == 2 and isinstance(spec[1], dict):
        return _build(*spec)
    if isinstance(spec, dict):
        return _from_dict(spec)
    if isinstance(spec, (mx.init.Mixed, mx.init.Load)):
        raise _not_an_initializer(spec, " Use a Scheme in its place.")
    raise _not_an_initializer(spec)


def _from_dict(spec: dict[Any, Any]) -> mx.init.Initializer:
    """Build an initializer from MXNet's dict form, `{"initializer": name, **arguments}`."""
    for key in spec:
        if str(key).lower() == "initializer":
            arguments = dict(spec)
            name = arguments.pop(key)
            return _build(name, arguments)
    if any(str(key).lower() in ("rules", "default") for key in spec):
        raise _not_an_initializer(spec, ' Write a scheme as ["mxinit.scheme", {...}].')
    raise _not_an_initializer(spec)


def _not_an_initializer(spec: Any, hint: str = "") -> MxinitError:
    return MxinitError(
        'expected an initializer, its name, or ["name", {arguments}], '
        f"not {reprlib.repr(spec)}.{hint}"
    )


def as_formula(spec: Any) -> Initializer:
    """As `as_initializer`, but raise unless the result has a `fill` for a wrapper to call."""
    init = as_initializer(spec)
    if not isinstance(init, Initializer) or type(init).fill is Initializer.fill:
        raise MxinitError(f"init must be one of mxinit's formulas, not {init!r}")
    return init


def as_stock_does(spec: Any) -> mx.init.Initializer:
    """As `as_initializer`, but keep MXNet's random initializers, and so their random stream."""
    init = as_initializer(spec)
    if isinstance(init, Initializer) and not init.random:
        return init
    return mx.init.create(spec)


def checked_keys(given: dict[Any, Any], target: Callable[..., Any]) -> dict[str, Any]:
    """`given` as keyword arguments for `target`, whatever the letter case of its keys."""
    signature = inspect.signature(target).parameters.values()
    if any(argument.kind is argument.VAR_KEYWORD for argument in signature):
        return given
    spellings = {argument.name.lower(): argument.name for argument in signature}
    arguments = {spellings[choice("key", key, spellings)]: value for key, value in given.items()}
    if len(arguments) < len(given):
        raise MxinitError(f"a key is given twice, in {reprlib.repr(list(given))}")
    for argument in signature:
        if argument.default is argument.empty and argument.name not in arguments:
            raise MxinitError(f"the key {argument.name!r} is missing")
    return arguments


def registered(name: str) -> type | None:
    """The class that is registered under `name`."""
    return _registry().get(name.lower())


def _registry() -> dict[str, type]:
    return mx.registry.get_registry(mx.init.Initializer)


def _build(name: Any, arguments: dict[Any, Any]) -> mx.init.Initializer:
    if not isinstance(name, str):
        raise MxinitError(f"an initializer's name must be a string, not {reprlib.repr(name)}")
    found = registered(name)
    if found is None:
        ours = f"mxinit.{name.lower()}"
        hint = nearest(ours if registered(ours) else name, _registry())
        raise MxinitError(f"unknown initializer {reprlib.repr(name)}.{hint}")
    make = _EQUIVALENTS.get(found, found)
    with located(name):
        arguments = checked_keys(arguments, found)
        try:
            return make(**arguments)
        except MxinitError:
            raise
        except Exception as error:  # from a constructor that is not ours
            raise MxinitError(f"its arguments were refused: {cause(error)}") from error


def _parse(text: str | bytes) -> Any:
    if len(text) > MAX_BYTES:
        raise MxinitError(f"the config is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        decoded = text.decode(json.detect_encoding(text)) if isinstance(text, bytes) else text
        decoded = decoded.lstrip("\ufeff")
        if re.fullmatch(r"\s*[\w.]+\s*", decoded):
            return decoded.strip()
        spec = json.loads(decoded, object_pairs_hook=_without_repeats)
        _refuse_deep(spec, MAX_DEPTH)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise MxinitError(f"broken JSON at {place}: {error.msg}") from None
    except RecursionError:
        raise MxinitError(f"the config is nested deeper than the limit of {MAX_DEPTH}") from None
    except UnicodeDecodeError as error:
        raise MxinitError(f"the config is not UTF-8 or UTF-16 text: {error}") from None
    except ValueError as error:
        raise MxinitError(f"broken JSON: {error}") from None
    return spec


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {reprlib.repr(key)} is given twice")
    return dict(pairs)


def _refuse_deep(spec: Any, room: int) -> None:
    if isinstance(spec, (list, dict)):
        if not room:
            raise RecursionError
        items = spec.values() if isinstance(spec, dict) else spec
        for item in items:
            if isinstance(item, (list, dict)):
                _refuse_deep(item, room - 1)

"""What `Pretrained` gives each parameter of a model."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from ..checkpoint import Checkpoint
from ..errors import MxinitError
from ..initializers.base import Initializer
from ..initializers.pretrained import Pretrained
from ..param import Param
from .resizing import Resizing

# How a parameter relates to the checkpoint.
LOADED = "loaded"  # the file has it in the same shape
GROWN = "grown"  # it is larger than in the file
CUT = "cut"  # it is smaller than in the file
NEW = "new"  # the file does not have it

_ALMOST_ZERO = 1e-7  # behind an exact zero, a ReLU would pass no gradient
_PASS_DATA = "call mxinit.initialize(model, init, x), as this block shows its graph only by running"


class OpenFiles:
    """The checkpoints that one initialization has read."""

    def __init__(self) -> None:
        self._checkpoints: dict[str, Checkpoint] = {}

    def open(self, init: Pretrained) -> Checkpoint:
        """Return the checkpoint of `init`. Each file is read only once."""
        key = repr((init.file, init.rename))
        if key not in self._checkpoints:
            self._checkpoints[key] = Checkpoint(init.file, init.rename)
        return self._checkpoints[key]

    def close(self) -> None:
        """Free the arrays."""
        while self._checkpoints:
            self._checkpoints.popitem()[1].close()


class Loading:
    """Matches the arrays of a checkpoint to the parameters of a model."""

    def __init__(self, init: Pretrained, params: dict[str, Param], files: OpenFiles) -> None:
        self.init = init
        self.checkpoint = files.open(init)
        self._params = params

    @cached_property
    def has_a_match(self) -> bool:
        """Whether the file has any of the parameters."""
        return any(map(self.checkpoint.names_for, self._params.values()))

    @cached_property
    def resizing(self) -> Resizing:
        """The `Resizing` of the whole model, since neighbouring layers have to agree."""
        old_shapes = {}
        for name, param in self._params.items():
            old = self.checkpoint.array_for(param)
            if old is not None:
                old_shapes[name] = old.shape
        return Resizing(self._params, old_shapes)

    def status(self, param: Param) -> str:
        """Whether a parameter is loaded, grown, cut or new. A deferred size counts as fitting."""
        old = self.checkpoint.array_for(param)
        if old is None:
            if self._params and not self.has_a_match:
                raise MxinitError(
                    f"{self.init.file} has none of this model's parameters, such as {param.path}."
                    f"{self.checkpoint.nearest_name(param)} If the names differ, pass rename="
                )
            return NEW
        shape = old.shape if param.shape is None else param.shape
        sizes = [(new or was, was) for new, was in zip(shape, old.shape)]
        if len(shape) != old.ndim or any(new > was for new, was in sizes):
            return GROWN
        return CUT if any(new < was for new, was in sizes) else LOADED

    def unused(self) -> list[str]:
        """The names in the file that no parameter has."""
        used = {name for p in self._params.values() for name in self.checkpoint.names_for(p)}
        return [name for name in self.checkpoint.names if name not in used]

    def check(self, param: Param, status: str) -> None:
        """Raise if a parameter cannot be filled."""
        file = self.init.file
        old = self.checkpoint.array_for(param)
        if old is None:
            if self.init.default is None:
                raise MxinitError(
                    f"{file} has no {param.path}.{self.checkpoint.nearest_name(param)} "
                    "Pass rename=, or default= for what is new"
                )
            return
        _require_dtype(old, param, file)
        if status == LOADED:
            return
        misfit = f"{file} has {param.path} of shape {old.shape}, but the model needs {param.shape}"
        if old.ndim != len(param.shape or ()) or param.parts:
            raise MxinitError(f"{misfit}, and resize cannot rearrange that")
        if not self.init.may_resize(param):
            raise MxinitError(f"{misfit}. To keep the part that fits, pass resize=True")
        if status == GROWN and self.init.default is None:
            raise MxinitError(f"{misfit}. To resize it, pass default= for the new units")
        if not param.wiring and self._has_sections:
            raise MxinitError(f"{misfit}. To resize it group by group, {_PASS_DATA}")

    @cached_property
    def _has_sections(self) -> bool:
        """Whether resizing needs a graph that the parameters lack."""
        params = self._params.values()
        has_groups = any(param.layer and param.layer.groups > 1 for param in params)
        return has_groups and not any(param.wiring for param in params)


class Loaded(Initializer, register=False):
    """Fills one parameter from a checkpoint. What the file lacks comes from `base`."""

    random = False
    needs_layer = False
    loading: Loading
    status: str
    base: np.ndarray | None
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, loading: Loading, status: str, base: np.ndarray | None = None) -> None:
        super().__init__(loading=loading, status=status, base=base)

    def check(self, param: Param) -> None:
        """Raise if the file's array does not fit."""
        self.loading.check(param, self.status)

    def fill(self, out: np.ndarray, param: Param, key: bytes) -> None:
        """Write the array, whole or resized; or end a new residual branch in zero."""
        old = self.loading.checkpoint.array_for(param)
        if self.status == LOADED:
            out[...] = old
        elif old is None:
            assert param.wiring and self.base is not None
            if param.wiring.feeds_an_activation:
                out[...] = self.base * max(_ALMOST_ZERO, np.finfo(out.dtype).tiny)
            else:
                out[...] = 0
        else:
            out[...] = 0 if self.base is None else self.base
            self.loading.resizing.write(old, out, param)

    def std(self, param: Param) -> None:
        """Return None, as loaded values have no intended std."""

    def __repr__(self) -> str:
        return f"Pretrained({self.loading.init.file!r})"


def ends_a_branch(param: Param) -> bool:
    """Whether `param` is among those that make a residual branch output zero when they are zero."""
    is_at_the_end = param.wiring is not None and param.wiring.ends_a_branch
    return is_at_the_end and param.role in ("weight", "bias", "gamma", "beta")


def _require_dtype(values: np.ndarray, param: Param, file: str) -> None:
    if np.can_cast(values.dtype, param.dtype):
        return
    with np.errstate(all="ignore"):
        stored = values.astype(param.dtype)
    is_float = param.dtype.kind == "f"
    is_lost = np.isfinite(values) & ~np.isfinite(stored) if is_float else stored != values
    if is_lost.any():
        raise MxinitError(
            f"{file} has the value {values[is_lost][0]:g} in {param.path}, which is {param.dtype} "
            "and cannot hold it"
        )

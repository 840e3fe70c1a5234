"""Read a file of weights, and find a parameter's array in it. Nothing is unpickled."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mxnet as mx
import numpy as np

from .arrays import as_numpy
from .errors import MxinitError, cause, nearest
from .param import Param

_SAFETENSORS_TYPES = {
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    **{f"I{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)},
    "U8": "u1",
    "BOOL": "?",
}
_PYTORCH_NAMES = {"gamma": "weight", "beta": "bias", "alpha": "weight"}
# `save_rnn_checkpoint` stores a recurrent matrix gate by gate.
_GATE_NAMES = {4: ("_i", "_f", "_c", "_o"), 3: ("_r", "_z", "_o")}


class Checkpoint:
    """The arrays of a file, under the names that the `rename` patterns leave."""

    def __init__(self, file: str | os.PathLike[str], rename: Mapping[str, str] | None = None):
        self.file = os.fspath(file)
        self._is_pytorch = self.file.lower().endswith(".safetensors")
        self._arrays = self._read()
        self._keys: dict[str, list[str]] = defaultdict(list)  # the file's own, for each name
        for key in self._arrays:
            name = re.sub("^(arg|aux):", "", key)
            for pattern, replacement in (rename or {}).items():
                name = re.sub(pattern, replacement, name)
            self._keys[name].append(key)

    def _read(self) -> dict[str, Any]:
        try:
            with open(self.file, "rb") as file:
                if self._is_pytorch:
                    return _read_safetensors(file.read())
            arrays = mx.nd.load(str(Path(self.file).absolute()))
        except OSError as error:
            raise MxinitError(f"{self.file}: {error.strerror}") from None
        except Exception as error:  # each library has errors of its own
            raise MxinitError(
                f"{self.file} is damaged, or is neither MXNet's parameters nor .safetensors: "
                f"{cause(error)}"
            ) from None
        if not isinstance(arrays, dict):
            raise MxinitError(f"{self.file} holds arrays without names")
        return arrays

    def close(self) -> None:
        """Free the arrays."""
        self._arrays.clear()

    @property
    def names(self) -> list[str]:
        """The names of the arrays, after renaming."""
        return list(self._keys)

    def names_for(self, param: Param) -> list[str]:
        """The names of the arrays that make up a parameter: by its path, or else by its name."""
        for labels in (param.paths, [param.name]):
            found = [
                name for label in labels for name in self._spellings(label) if name in self._keys
            ]
            if found:
                self._require_one_value(found, param)
                return found[:1]
        gates = []
        for part in param.parts or [param]:
            stem, _, role = part.name.replace("parameters.", "").rpartition("_")
            gates += [f"{stem}{gate}_{role}" for gate in _GATE_NAMES.get(part.gates, [""])]
        return gates if all(name in self._keys for name in gates) else []

    def _spellings(self, label: str) -> list[str]:
        ending = re.split("[._]", label)[-1]
        if self._is_pytorch and ending in _PYTORCH_NAMES:
            return [label, label.removesuffix(ending) + _PYTORCH_NAMES[ending]]
        return [label]

    def _require_one_value(self, names: list[str], param: Param) -> None:
        """Raise if `names` stand for more than one array.

        Equal arrays are fine, since a shared parameter is saved under each of its paths.
        """
        first, *others = (key for name in names for key in self._keys[name])
        for key in others:
            is_renamed = any(len(self._keys[name]) > 1 for name in names)
            if is_renamed or not np.array_equal(self._values(first), self._values(key), True):
                raise MxinitError(f"{self.file} has two arrays for {param.path}: {first} and {key}")

    def _values(self, key: str) -> np.ndarray:
        self._arrays[key] = as_numpy(self._arrays[key])  # once, as it takes calls to MXNet
        return self._arrays[key]

    def array_for(self, param: Param) -> np.ndarray | None:
        """A parameter's values in its own layout, if the file has them."""
        arrays = [self._values(self._keys[name][0]) for name in self.names_for(param)]
        if len(arrays) > 1:
            return np.concatenate([x.reshape(-1) if param.parts else x for x in arrays])
        if not arrays:
            return None
        channels_last = param.layer is not None and param.layer.channels_last
        if self._is_pytorch and param.role == "weight" and channels_last:
            return np.moveaxis(arrays[0], 1, -1)
        return arrays[0]

    def nearest_name(self, param: Param) -> str:
        """Return a sentence for an error, with the name in the file that is closest to `param`."""
        hint = nearest(param.path, self._keys) or nearest(param.name, self._keys)
        return hint or f" It has {', '.join(self.names[:3]) or 'no arrays'}."


def _read_safetensors(content: bytes) -> dict[str, np.ndarray]:
    from safetensors import deserialize

    arrays = {}
    for name, tensor in sorted(deserialize(content), key=lambda pair: pair[0]):
        if tensor["dtype"] == "BF16":  # the upper half of a float32, which NumPy does not have
            values = (np.frombuffer(tensor["data"], "<u2").astype("<u4") << 16).view("<f4")
        else:
            values = np.frombuffer(tensor["data"], _SAFETENSORS_TYPES[tensor["dtype"]])
        arrays[name] = values.reshape(tensor["shape"])
    return arrays

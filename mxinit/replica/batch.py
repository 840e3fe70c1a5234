"""The user's data and labels, as private arrays in the form that the model takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..arrays import arrays_in, as_numpy, classic, in_this_mode, map_arrays, to_mxnet
from ..errors import MxinitError

FIRST_INPUT = "<input 0>"  # its name among a batch's `variables`, and in the graph


@dataclass(frozen=True)
class Batch:
    """`inputs` are the model's arguments. A Module's are in the order of its `data_names`."""

    inputs: list[Any]
    label: Any = None
    bucket: Any = None
    sample_axis: int = 0  # of the first input, as far as the data itself says

    @property
    def variables(self) -> dict[str, NDArray]:
        """Every array, under the name that it has in a Graph."""
        named = {}
        for group, nested in (("input", self.inputs), ("label", self.label)):
            for number, array in enumerate(arrays_in(nested)):
                named[f"<{group} {number}>"] = array
        return named

    @property
    def form(self) -> tuple[Any, ...]:
        """The bucket and the shapes. Batches of one form can go through one captured graph."""
        return (self.bucket, *(array.shape for array in self.variables.values()))

    @property
    def size(self) -> int:
        """The number of samples."""
        return int(arrays_in(self.inputs)[0].shape[self.sample_axis])

    @property
    def is_varied(self) -> bool:
        """Whether the samples differ."""
        arrays = arrays_in(self.inputs)
        if any(x.stype != "default" and x.shape[0] > 1 for x in arrays):
            return True
        dense = (np.atleast_1d(as_numpy(x)) for x in arrays if x.stype == "default")
        return any((values != values[0]).any() for values in dense)

    def take(self, rows: np.ndarray) -> Batch:
        """The samples at `rows`. Sparse arrays, and those without a batch axis, stay whole."""

        def taken(array: NDArray) -> NDArray:
            axes = [axis for axis, length in enumerate(array.shape) if length == self.size]
            if not axes or array.stype != "default":
                return array
            axis = self.sample_axis if self.sample_axis in axes else axes[0]
            return to_mxnet(as_numpy(array).take(rows, axis), array.ctx)

        inputs, label = map_arrays(taken, (self.inputs, self.label))
        return Batch(inputs, label, self.bucket, self.sample_axis)

    def copy(self) -> Batch:
        """The batch with arrays of its own, for a pass that may change them in place."""
        inputs, label = map_arrays(lambda array: array.copy(), (self.inputs, self.label))
        return Batch(inputs, label, self.bucket, self.sample_axis)

    def require_finite(self) -> None:
        """Raise if an input holds NaN or infinity."""
        for array in arrays_in(self.inputs):
            if not np.isfinite(as_numpy(array if array.stype == "default" else array.data)).all():
                raise MxinitError("the data holds NaN or infinity, so its scale is unknown")


def entered(data: Any, ctx: mx.Context, dtypes: list[np.dtype]) -> Any:
    """Copies on `ctx` of the arrays in `data`, for a model whose float types are `dtypes`.

    NumPy's arrays, and floats of a type that the model lacks, get its first type, unless that
    would round whole numbers such as token ids.
    """

    def enter(array: Any) -> NDArray:
        if isinstance(array, NDArray):
            dtype = np.dtype(array.dtype)
            if array.stype != "default":
                return array.copyto(ctx)
            if dtype.kind != "f" or dtype in dtypes:
                return in_this_mode(classic(array.detach()).copyto(ctx))
            array = array.asnumpy()
        if array.dtype.kind not in "biuf":
            raise MxinitError(f"the batch holds {array.dtype}, not real numbers")
        return to_mxnet(array.astype(_exact_dtype(array, dtypes[0])), ctx)

    return map_arrays(enter, data)


def _exact_dtype(values: np.ndarray, wanted: np.dtype) -> np.dtype:
    if values.dtype == wanted or (values.dtype.kind == "f" and (values % 1).any()):
        return wanted
    largest = np.abs(values).max(initial=0)
    if values.dtype.kind == "f" and largest > 2**31:  # too large for ids: measurements
        return wanted
    for dtype in (wanted, np.dtype("float32")):
        if largest <= 2 ** (np.finfo(dtype).nmant + 1):
            return dtype
    return np.dtype(float)


def require_data(inputs: Any) -> None:
    """Raise unless `inputs` has arrays, and none of them is empty."""
    arrays = arrays_in(inputs)
    if not arrays or any(0 in array.shape for array in arrays):
        raise MxinitError("pass a batch of data after the model, as NDArrays or NumPy arrays")

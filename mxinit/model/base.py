"""What the rest of mxinit may ask of a model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..errors import MxinitError, cause
from .arrays import arrays_in, map_arrays, to_mxnet
from .description import Param
from .graph import Node
from .tracing import Tracer, Visitor, just_run

# Values to use in place of a parameter's own, given its name, shape and dtype.
Substitute = Callable[[str, tuple[int, ...], np.dtype], np.ndarray]


@dataclass(frozen=True)
class Run:
    """A finished forward pass."""

    result: Any  # as the model returned it
    outputs: list[Node]
    weights: dict[str, NDArray]  # the copies that it ran on
    label: Any  # on the context of the result


class Model(ABC):
    """A Gluon block or a Module."""

    #: MXNet fills weights from U(-scale, scale) if it is given no initializer.
    default_scale: float

    @abstractmethod
    def describe(self, data: Sequence[Any] = ()) -> dict[str, Param]:
        """Every parameter by name. `data` resolves deferred shapes; the model is not changed."""

    @abstractmethod
    def filled(self) -> Collection[str]:
        """The names of the parameters that hold values."""

    @abstractmethod
    def read(self, name: str) -> NDArray:
        """The present values of a parameter."""

    @abstractmethod
    def write(self, values: dict[str, np.ndarray], ctx: Any = None) -> None:
        """Set parameters, all of them or, on any exception, none."""

    def adopt_shapes(self, params: dict[str, Param]) -> None:  # noqa: B027
        """Keep the shapes that `describe` resolved."""

    def before_first_update(self, action: Callable[[], None]) -> None:
        """Call `action` as soon as the weights exist, which may be now."""
        action()

    def run(
        self,
        data: Sequence[Any],
        visit: Visitor = just_run,
        label: Any = None,
        substitute: Substitute | None = None,
        use_loss_layers: bool = True,
    ) -> Run:
        """One forward pass on copies of the weights, with `visit` around each operator."""
        source = data[0] if len(data) == 1 and isinstance(data[0], mx.io.DataBatch) else None
        data = unpack_batch(data)
        if not arrays_in(data) or not all(array.size for array in arrays_in(data)):
            raise MxinitError("pass a batch of data after the model, as NDArrays or NumPy arrays")
        tracer = Tracer(visit, self._context())
        dtype = self._dtype()

        def enter(array: Any) -> NDArray:
            if isinstance(array, np.ndarray):  # NumPy's default dtypes are rarely the model's
                array = to_mxnet(array.astype(dtype))
            return tracer.variable("data", array)

        inputs, label = map_arrays(enter, data), map_arrays(enter, label)
        bucket = source.bucket_key if source else None
        try:
            with tracer.tracing(), tracer.ctx:
                labels = arrays_in(label) if use_loss_layers else []
                result = self._forward(tracer, inputs, labels, substitute, bucket)
            for array in arrays_in(result):
                array.wait_to_read()
        except MxinitError:
            raise
        except (mx.MXNetError, AssertionError, TypeError, ValueError) as error:
            shapes = ", ".join(str(array.shape) for array in arrays_in(data))
            message = f"the model does not run on data of shape {shapes}: {cause(error)}"
            raise MxinitError(message) from error
        outputs = [tracer.node_of(array) for array in arrays_in(result)]
        return Run(result, outputs, tracer.weights, label)

    @abstractmethod
    def _context(self) -> mx.Context:
        """Where the first copy of the weights lives."""

    @abstractmethod
    def _dtype(self) -> np.dtype:
        """The dtype that the model computes in."""

    @abstractmethod
    def _forward(
        self,
        tracer: Tracer,
        inputs: list[Any],
        labels: list[NDArray],
        substitute: Substitute | None,
        bucket: Any,
    ) -> Any:
        """Call the model under `tracer`."""


def unpack_batch(data: Sequence[Any]) -> Sequence[Any]:
    """The model's inputs, whether they came one by one or as an `mx.io.DataBatch`."""
    return data[0].data if len(data) == 1 and isinstance(data[0], mx.io.DataBatch) else data


def blank(name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """The substitute for a pass that is only after the graph."""
    return np.zeros(shape, dtype)

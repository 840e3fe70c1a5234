"""See each backward pass and each update of one thread, in Gluon and in Modules alike."""

from __future__ import annotations

import json
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet.ndarray import NDArray
from mxnet.ndarray.sparse import BaseSparseNDArray

from ..arrays import arrays_in, as_numpy
from ..diagnosis.run import Sample
from ..errors import cause
from ..graph.nodes import from_json, to_json
from ..replica.interception import install_stand_ins, listening, remove_stand_ins
from ..schemes.hooks import wrapped
from ..training.feed import own_batch
from ..training.loss_layers import LossLayer
from ..training.objective import layers_objective
from .tape import Tape, hides_its_loss


@dataclass
class Pass:
    """A forward pass on which `backward` was called. `measure` waits for its mean loss."""

    model: Any = None  # the first block that it called, or the Module
    data: list[Any] = field(default_factory=list)
    labels: list[Any] = field(default_factory=list)  # as far as they are known
    outputs: list[Any] = field(default_factory=list)
    measure: Callable[[], float] = lambda: math.nan
    is_loss: bool = True  # or else that is only some mean of the output
    sample: Sample | None = None


class Observer(Protocol):
    """What `Passes` reports to."""

    def wants_sample(self) -> bool:
        """Whether the next pass is to be kept."""

    def on_backward(self, seen: Pass) -> None:
        """Before the backward pass."""

    def on_update(self, optimizer: Any, params: Any) -> None:
        """At an update of some parameters; before it, if a pass had a sample."""

    def on_prediction(self, model: Any, data: Any) -> None:
        """Before a pass outside training."""


class Passes:
    """Listens to the thread that enters it. `prepare` is called before each training pass."""

    def __init__(self, observer: Observer, prepare: Callable[..., None] | None = None) -> None:
        self._observer, self._prepare = observer, prepare
        self.failure, self._has_sample = "", False
        self._read_outputs: Callable[[], Any] = lambda: None  # of the latest Module
        self._pass, self._tape, self._last_block = Pass(), Tape(), None
        self._is_taping, self._hides_loss = True, dict[int, bool]()
        self._batches: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # of each Module
        self._layers: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # of each Module

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Stand in MXNet's way for a while."""
        self._thread = threading.get_ident()
        with ExitStack() as undo:
            for owner, name, wrapper in (
                (NDArray, "backward", self._array_backward),
                (mx.autograd, "backward", self._backward),
                (gluon.Trainer, "step", self._trainer_update),
                (gluon.Trainer, "update", self._trainer_update),
                (mx.mod.Module, "init_optimizer", self._module_optimizer),
                (mx.mod.Module, "forward", self._module_forward),
                (mx.mod.Module, "backward", self._module_backward),
                (mx.mod.Module, "update", self._module_update),
            ):
                undo.enter_context(patched(owner, name, self._in_our_thread(wrapper)))
            install_stand_ins(self)
            undo.callback(remove_stand_ins, self)
            undo.enter_context(listening(self))
            yield

    def _in_our_thread(self, wrapper: Callable[..., Any]) -> Callable[..., Any]:
        def call(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != self._thread:
                return stock(*args, **kwargs)
            with listening(None):
                return wrapper(stock, *args, **kwargs)

        return call

    def safely(self, action: Callable[..., Any], *args: Any) -> Any:
        """A failure of ours must never stop the training."""
        try:
            return action(*args)
        except Exception as error:
            self.failure = self.failure or f"{type(error).__name__}: {cause(error)}"
            return None

    def on_operator(self, run: Callable[..., Any], *args: Any) -> Any:
        """An operator outside any block."""
        if self._is_taping and mx.autograd.is_recording():
            return self._tape.operator(run, *args)
        return run(*args)

    def on_view(self, make: Callable[..., Any], *args: Any) -> Any:
        """A view outside any block."""
        return self._tape.view(make, *args) if self._is_taping else make(*args)

    def on_compiled(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A cached graph outside any block, whose outputs count as data."""
        return call(*args, **kwargs)

    def on_block(self, call: Callable[..., Any], block: gluon.Block, *args: Any) -> Any:
        """A block that no other block has called."""
        with listening(None):
            if not (mx.autograd.is_recording() and arrays_in(args)):
                self.safely(self._observer.on_prediction, block, args[:1])
                return call(block, *args)
            seen, self._last_block = self._pass, block
            if self._prepare:
                self._prepare(block, *args)
            if seen.model is None:
                seen.model, seen.data = block, arrays_in(args)
            result = (
                self._tape.block(block, args, lambda: call(block, *args))
                if self._is_taping
                else call(block, *args)
            )
            if isinstance(block, gluon.loss.Loss):
                seen.labels = list(args[1:])
            else:
                seen.outputs = result
            return result

    def _array_backward(
        self, stock: Any, head: NDArray, out_grad: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        self.safely(self._finish_pass, [head], out_grad)
        stock(head, out_grad, *args, **kwargs)

    def _backward(
        self, stock: Any, heads: Any, head_grads: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        self.safely(self._finish_pass, arrays_in(heads), head_grads)
        stock(heads, head_grads, *args, **kwargs)

    def _finish_pass(self, heads: list[NDArray], seeds: Any) -> None:
        seen, tape, was_taping = self._pass, self._tape, self._is_taping
        self._pass, self._tape, self._is_taping = Pass(), Tape(), False
        heads = [head for head in heads if head is heads[0] or head.ctx == heads[0].ctx]
        key = id(self._last_block)
        if key not in self._hides_loss:
            self._hides_loss[key] = hides_its_loss(heads[0], self._last_block)
        seen.is_loss = not (self._hides_loss[key] or arrays_in(seeds))
        seen.measure = lambda: sum(mean_of(head) for head in heads)
        seen.sample = tape.sample(heads, seen.is_loss) if was_taping else None
        self._report(seen)

    def _trainer_update(
        self, stock: Any, trainer: gluon.Trainer, *args: Any, **kwargs: Any
    ) -> None:
        self._update(partial(stock, trainer, *args, **kwargs), trainer._optimizer, trainer._params)

    def _update(self, update: Callable[[], None], optimizer: Any, params: Any) -> None:
        """A sample needs the weights as they were. Otherwise, waiting for the loss comes last."""
        has_sample, self._has_sample = self._has_sample, False
        if not has_sample:
            update()
        self.safely(self._observer.on_update, optimizer, params)
        self._is_taping = self._observer.wants_sample()
        if has_sample:
            update()

    def _report(self, seen: Pass) -> None:
        self._has_sample = self._has_sample or bool(seen.sample)
        self._observer.on_backward(seen)
        self._is_taping = self._observer.wants_sample()

    def _module_optimizer(self, stock: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        if self._prepare:  # before a kvstore takes the weights
            self._prepare(module)
        stock(module, *args, **kwargs)

    def _module_forward(
        self, stock: Any, module: Any, data_batch: Any, is_train: Any = None
    ) -> None:
        self.safely(self._read_outputs)  # before this pass writes to the same arrays
        batch = data_batch[0] if isinstance(data_batch, list) else data_batch
        if module.for_training if is_train is None else is_train:
            self._batches[module] = batch
        else:
            self.safely(self._observer.on_prediction, module, batch.data[:1])
        stock(module, data_batch, is_train)

    def _module_backward(self, stock: Any, module: Any, out_grads: Any = None) -> None:
        if module in self._batches:
            self.safely(self._finish_module_pass, module, self._batches.pop(module))
        stock(module, out_grads)

    def _finish_module_pass(self, module: Any, batch: Any) -> None:
        if module not in self._layers:
            self._layers[module] = _loss_layers(module)
        outputs, labels = module.get_outputs(), list(getattr(batch, "label", None) or ())
        layers = self._layers[module]

        @lru_cache(1)
        def measure() -> float:
            values = [
                (layer, as_numpy(outputs[place]), [as_numpy(labels[i]) for i in read])
                for layer, place, read in layers
            ]
            return layers_objective(values, 1).value() if layers else mean_of(outputs[0])

        self._read_outputs = measure
        seen = Pass(module, list(batch.data), labels, outputs, measure, bool(layers))
        if self._is_taping:
            seen.sample = Sample(0, module, [own_batch(batch)], None, None)
        self._report(seen)

    def _module_update(self, stock: Any, module: Any) -> None:
        self._update(partial(stock, module), module._optimizer, ())


@contextmanager
def patched(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Have `wrapper` called, with the stock function first, in the place of `owner.name`."""
    stock = getattr(owner, name)
    setattr(owner, name, wrapped(stock, wrapper))
    try:
        yield
    finally:
        setattr(owner, name, stock)


def mean_of(array: NDArray) -> float:
    """The mean of the stored values, which is not finite if one of them is not."""
    values = as_numpy(array.data if isinstance(array, BaseSparseNDArray) else array).reshape(-1)
    wide = np.promote_types(values.dtype, np.float32)
    return float(np.einsum("i->", values, dtype=wide)) / (values.size or 1)


def _loss_layers(module: Any) -> list[tuple[LossLayer, int, list[int]]]:
    """Each with the place of its output and of its label; none unless all labels go straight in."""
    layers, names = [], list(module.label_names or ())
    for place, node in enumerate(from_json(json.loads(to_json(module.symbol)), ())):
        if node.kind == "loss":
            labels = [label.behind("reshape", "identity").name for label in node.inputs[1:]]
            if not set(labels) <= set(names):
                return []
            layers.append((LossLayer(node), place, list(map(names.index, labels))))
    return layers

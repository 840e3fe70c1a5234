"""See each backward pass and each update of one thread, in Gluon and in Modules alike."""

from __future__ import annotations

import json
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Protocol
from weakref import WeakKeyDictionary, WeakSet

import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet.ndarray import NDArray
from mxnet.ndarray.sparse import BaseSparseNDArray

from ..arrays import arrays_in, as_numpy
from ..diagnosis.sample import Sample
from ..errors import cause
from ..graph.nodes import from_json, to_json
from ..replica.interception import install_stand_ins, listening, remove_stand_ins
from ..schemes.hooks import wrapped
from ..training.batches import own_batch
from ..training.loss_layers import LossLayer
from ..training.objective import layers_objective
from .tape import Tape, has_custom_operator, hides_its_loss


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
    heads: list[Any] = field(default_factory=list)  # that `measure` reads
    devices: int = 1  # of which the sample has the first one's share
    draws_from_its_output: bool = False


class Observer(Protocol):
    """What `Passes` reports to."""

    def wants_sample(self) -> bool:
        """Whether the next pass is to be kept."""

    def on_backward(self, training_pass: Pass) -> None:
        """Before the backward pass."""

    def on_update(self, optimizer: Any, params: Any, loss_scale: float) -> None:
        """After an update of some parameters. AMP multiplies the loss by `loss_scale`."""

    def on_prediction(self, model: Any, data: Any) -> None:
        """Before a pass outside training."""


class Passes:
    """Listens to the thread that enters it."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self.failure = ""
        #: Called with each block that no other has called and its inputs, or with a Module.
        self.before_pass: Callable[..., None] = lambda *_: None
        self.skips_updates = False
        self._known: WeakSet[Any] = WeakSet()  # the models that have had a training pass
        self._unread: list[NDArray] = []  # the losses since the last update
        self._read_outputs: Callable[[], Any] = lambda: None  # of the latest Module
        self._pass = Pass()
        self._tape = Tape()
        self._last_block = None
        self._is_taping = True
        self._hides_loss = dict[int, bool]()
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
                (mx.mod.Module, "forward", self._module_forward),
                (mx.mod.Module, "backward", self._module_backward),
                (mx.mod.Module, "update", self._module_update),
            ):
                undo.enter_context(patched(owner, name, self._in_our_thread(wrapper)))
            undo.callback(lambda: self._tape.close())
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
            self.before_pass(block, *args)
            if not (mx.autograd.is_recording() and arrays_in(args)):
                self.safely(self._observer.on_prediction, block, args[:1])
                return call(block, *args)
            training_pass = self._pass
            self._last_block = block
            if training_pass.model is None:
                training_pass.model = block
                training_pass.data = arrays_in(args)
                self._meet(block)
            result = (
                self._tape.block(block, args, lambda: call(block, *args))
                if self._is_taping
                else call(block, *args)
            )
            if isinstance(block, gluon.loss.Loss):
                training_pass.labels = list(args[1:])
            else:
                training_pass.outputs = result
            return result

    def _meet(self, model: Any) -> None:
        """A net's first pass matters most."""
        if model not in self._known:
            self._known.add(model)
            self._is_taping = True

    def _array_backward(
        self, stock: Any, head: NDArray, out_grad: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        self._before_backward(self._finish_pass, [head], out_grad)
        stock(head, out_grad, *args, **kwargs)

    def _backward(
        self, stock: Any, heads: Any, head_grads: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        self._before_backward(self._finish_pass, arrays_in(heads), head_grads)
        stock(heads, head_grads, *args, **kwargs)

    def _before_backward(self, finish: Callable[..., None], *args: Any) -> None:
        if self._is_taping:
            mx.nd.waitall()  # an error that it raises is the user's, so `safely` must not see it
        self.safely(finish, *args)

    def _finish_pass(self, heads: list[NDArray], seeds: Any) -> None:
        training_pass = self._pass
        tape = self._tape
        was_taping = self._is_taping
        self._pass = Pass()
        self._tape = Tape()
        self._is_taping = False
        training_pass.devices = len({head.ctx for head in heads}) if len(heads) > 1 else 1
        heads = [head for head in heads if head is heads[0] or head.ctx == heads[0].ctx]
        key = id(self._last_block)
        if key not in self._hides_loss:
            self._hides_loss[key] = hides_its_loss(heads[0], self._last_block)
        training_pass.is_loss = not (self._hides_loss[key] or arrays_in(seeds))
        training_pass.heads = heads
        training_pass.measure = lambda: sum(mean_of(head) for head in heads)
        training_pass.draws_from_its_output = tape.draws_from_an_output
        if was_taping and not training_pass.draws_from_its_output:
            training_pass.sample = tape.sample(heads, training_pass.is_loss)
        tape.close()
        self._report(training_pass)

    def _trainer_update(
        self, stock: Any, trainer: gluon.Trainer, *args: Any, **kwargs: Any
    ) -> None:
        # AMP has divided this by its loss scale.
        loss_scale = getattr(trainer, "_amp_original_scale", trainer._scale) / (trainer._scale or 1)
        if not self.skips_updates:
            stock(trainer, *args, **kwargs)
        self._after_update(trainer._optimizer, trainer._params, loss_scale or 1)

    def _after_update(self, optimizer: Any, params: Any, loss_scale: float = 1) -> None:
        unread = self._unread
        self._unread = []
        for loss in unread:
            loss.wait_to_read()  # an error that it raises is the user's
        self.safely(self._observer.on_update, optimizer, params, loss_scale)
        self._is_taping = self._observer.wants_sample()

    def _report(self, training_pass: Pass) -> None:
        self._unread = training_pass.heads
        self._observer.on_backward(training_pass)
        self._is_taping = self._observer.wants_sample()

    def _module_forward(
        self, stock: Any, module: Any, data_batch: Any, is_train: Any = None
    ) -> None:
        self.safely(self._read_outputs)  # before this pass writes to the same arrays
        batch = data_batch[0] if isinstance(data_batch, list) else data_batch
        if module.for_training if is_train is None else is_train:
            self.before_pass(module)
            self._batches[module] = batch
            self._meet(module)
        else:
            self.safely(self._observer.on_prediction, module, batch.data[:1])
        stock(module, data_batch, is_train)

    def _module_backward(self, stock: Any, module: Any, out_grads: Any = None) -> None:
        if module in self._batches:
            self._before_backward(self._finish_module_pass, module, self._batches.pop(module))
        stock(module, out_grads)

    def _finish_module_pass(self, module: Any, batch: Any) -> None:
        if module not in self._layers:
            self._layers[module] = _loss_layers(module), has_custom_operator(module.symbol)
        outputs = module.get_outputs()
        labels = list(getattr(batch, "label", None) or ())
        layers, is_custom = self._layers[module]

        @lru_cache(1)
        def measure() -> float:
            values = [
                (layer, as_numpy(outputs[place]), [as_numpy(labels[i]) for i in read])
                for layer, place, read in layers
            ]
            return layers_objective(values, 1).value() if layers else mean_of(outputs[0])

        self._read_outputs = measure
        training_pass = Pass(module, list(batch.data), labels, outputs, measure, bool(layers))
        training_pass.heads = outputs
        if self._is_taping:
            training_pass.sample = Sample(module, [own_batch(batch)], None, None)
            training_pass.sample.structure = (id(module),)  # each bucket has a Module of its own
            training_pass.sample.runs_user_code = is_custom
        self._report(training_pass)

    def _module_update(self, stock: Any, module: Any) -> None:
        if not self.skips_updates:
            stock(module)
        self._after_update(module._optimizer, ())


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
    layers = []
    names = list(module.label_names or ())
    for place, node in enumerate(from_json(json.loads(to_json(module.symbol)), ())):
        if node.kind == "loss":
            labels = [label.behind("reshape", "identity").name for label in node.inputs[1:]]
            if not set(labels) <= set(names):
                return []
            layers.append((LossLayer(node), place, list(map(names.index, labels))))
    return layers

"""Train a replica, with the step that the user's own loop would take."""

from __future__ import annotations

import mxnet as mx
from mxnet.ndarray import NDArray

from ..arrays import is_float
from ..errors import MxinitError, cause
from ..replica import Replica
from ..replica.batch import Batch
from ..worker import check_cancelled
from .objective import Loss, Objective, gradient_of, objective
from .optimizer import OptimizerSpec
from .updates import Updater


class Training:
    """One training run, from copies of the `initial` values. Runs can share one replica."""

    def __init__(
        self,
        replica: Replica,
        loss: Loss | None,
        initial: dict[str, NDArray],
        optimizer_spec: OptimizerSpec,
        rate: float,
    ) -> None:
        self._replica = replica
        self._loss = loss
        self._optimizer_spec = optimizer_spec
        self.weights = replica.copies(initial)
        self.names = {
            index: name
            for name, index in optimizer_spec.indices.items()
            if name in initial and replica.declared[name].trainable and is_float(self.weights[name])
        }
        if not self.names:
            raise MxinitError("the model has no trainable parameter")
        optimizer = optimizer_spec.optimizer(rate)
        self._rescale = optimizer.rescale_grad
        self._update = Updater(self.weights, self.names, optimizer, optimizer_spec.is_elementwise)
        with replica.using(self.weights):
            self._forward = replica.training_forward(own_loss=loss is None)
        self.gradients: dict[str, NDArray] = {}
        #: The n of `trainer.step(n)` on the first batch.
        self.divisor = 0

    def objective(self, batch: Batch) -> Objective:
        """A forward pass in training mode, on a copy that the user's code is free to change."""
        check_cancelled()
        batch = batch.copy()
        with self._replica.using(self.weights):
            return objective(self._replica, self._forward(batch), batch, self._loss)

    def step(self, batch: Batch) -> float:
        """Take one step. Returns the mean loss on `batch` before it."""
        goal = self.objective(batch)
        divisor = self._optimizer_spec.divisor(goal.count, batch.size)
        self._update.optimizer.rescale_grad = self._rescale / divisor
        self.divisor = self.divisor or divisor
        try:
            mx.autograd.backward(goal.terms)
            found = {index: gradient_of(self.weights[name]) for index, name in self.names.items()}
            reached = {index: grad for index, grad in found.items() if grad is not None}
            self._update(reached)
        except mx.MXNetError as error:
            raise MxinitError(f"the training step failed: {cause(error)}") from error
        self.gradients = {self.names[index]: gradient for index, gradient in reached.items()}
        return goal.value()

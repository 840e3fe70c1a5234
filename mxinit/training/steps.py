"""Train a replica with one of MXNet's optimizers."""

from __future__ import annotations

import mxnet as mx

from ..arrays import is_float
from ..errors import MxinitError, cause
from ..replica.batch import Batch
from ..replica.replica import Replica
from ..worker import check_cancelled
from .objective import Loss, gradient_of, objective
from .updates import Updater


class Training:
    """One run, from the replica's present weights, which it takes over.

    Several runs can take turns on one replica. Each starts with a fresh copy of `optimizer`.
    """

    def __init__(
        self,
        replica: Replica,
        loss: Loss | None,
        optimizer: mx.optimizer.Optimizer,
        compiled: bool = True,
    ) -> None:
        self._replica, self._loss, self._compiled = replica, loss, compiled
        self.weights = replica.weights
        self.names = sorted(  # as a Trainer has them, since Nadam's steps depend on their order
            name
            for name, array in self.weights.items()
            if replica.declared[name].trainable and is_float(array)
        )
        if not self.names:
            raise MxinitError("the model has no trainable parameter")
        self._update = Updater(replica, self.names, optimizer)
        self.optimizer = self._update.optimizer
        self.gradients: dict[str, mx.nd.NDArray] = {}
        self._last: Batch | None = None
        self._unharmed: Batch | None = None  # a batch that recurs, and that a step left as it was

    def step(self, given: Batch) -> float:
        """Take one step. Returns the mean loss on the `given` batch before it."""
        check_cancelled()
        self._replica.weights = self.weights
        is_safe = given is self._unharmed or not (self._loss or self._replica.may_change_its_batch)
        batch = given if is_safe else given.copy()
        result = self._replica.forward(batch, self._loss is None, self._compiled)
        goal = objective(self._replica, result, batch, self._loss)
        self.optimizer.rescale_grad = goal.scale
        try:
            mx.autograd.backward(goal.terms)
            found = (gradient_of(self.weights[name]) for name in self.names)
            reached = {index: grad for index, grad in enumerate(found) if grad is not None}
            self._update(reached)
        except mx.MXNetError as error:
            raise MxinitError(f"the training step failed: {cause(error)}") from error
        self.gradients = {self.names[index]: gradient for index, gradient in reached.items()}
        value = goal.value()
        if given is self._last and not is_safe and batch.equals(given):
            self._unharmed = given
        self._last = given
        return value

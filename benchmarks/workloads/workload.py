"""A net with its data, loss and optimizer, and the plain training loop that judges it."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import mxinit

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon

from .data import TRAIN_SHARE

OPTIMIZERS = {"sgd": {"momentum": 0.9}, "adam": {}}
USUAL_RATES = {"sgd": 0.01, "adam": 0.001}
BATCH = 32


def average(labels):
    return labels.mean(axis=(0, 2, 3) if labels.ndim == 4 else 0)  # a convolution has one bias


def squared_error(labels, held_out):
    return np.mean((held_out - average(labels)) ** 2) / 2


def class_entropy(labels, held_out):
    counts = np.bincount(labels.astype(int).ravel(), minlength=int(held_out.max()) + 1) + 0.5
    return -np.log(counts / counts.sum())[held_out.astype(int)].mean()


def binary_entropy(labels, held_out):
    chance = average(labels).clip(1e-4, 1 - 1e-4)
    return -np.mean(held_out * np.log(chance) + (1 - held_out) * np.log(1 - chance))


def gaussian_entropy(labels, held_out):
    return np.mean(((held_out - labels.mean()) / labels.std()) ** 2) / 2 + np.log(labels.std())


@dataclasses.dataclass(frozen=True)
class Workload:
    """`loss` is None for a model that has its own. `constant` is that of the best fixed output."""

    family: str
    make: Callable[[], Any]
    data: Callable[[], Any]
    loss: Any
    constant: Callable[..., float]
    optimizer: str = "sgd"
    authors: Any = None  # the initializer that such a net usually comes with
    keep: tuple = ()  # the paths of a backbone

    def split(self):
        inputs, labels = self.data()
        cut = int(TRAIN_SHARE * len(inputs))
        end = cut + min(len(inputs) - cut, 1024) // BATCH * BATCH
        return (inputs[:cut], labels[:cut]), (inputs[cut:end], labels[cut:end])

    def constant_loss(self):
        (_, labels), (_, held_out) = self.split()
        return float(self.constant(labels, held_out))

    def batches(self, seed=0, size=BATCH):
        """An endless stream of (data, label), as `compare` takes it."""
        (inputs, labels), stream = self.split()[0], np.random.RandomState(seed)
        while True:
            order = stream.permutation(len(inputs))
            for rows in order[: len(order) // size * size].reshape(-1, size):
                yield self._batch(inputs[rows], labels[rows])

    def epoch(self):
        """Each training sample once, as a DataLoader gives them."""
        return list(itertools.islice(self.batches(), len(self.split()[0][0]) // BATCH))

    def _batch(self, inputs, labels):
        inputs, labels = mx.nd.array(inputs), mx.nd.array(labels)
        returns_its_loss = self.loss is None and self.family != "Module"
        return ((inputs, labels), None) if returns_its_loss else (inputs, labels)

    def task(self, size=128):
        """The arguments and keywords with which `suggest` and `diagnose` see one batch."""
        data, label = next(self.batches(size=size))
        return data if isinstance(data, tuple) else (data,), {"label": label, "loss": self.loss}

    def started(self, start, seed=0):
        """A new model under an initializer, its JSON, or "lsuv"."""
        model, (data, _) = self.make(), self.task()
        kept = [mxinit.Rule(mxinit.Keep(), path=glob) for glob in self.keep]
        init = mxinit.Orthogonal() if start == "lsuv" else start
        if start == "lsuv" and self.family.endswith("Transformer"):
            kept.append(mxinit.Rule(mxinit.Normal(1), name="*positions"))
        mxinit.initialize(model, mxinit.Scheme(kept, init), *data, seed=seed, force=True)
        if start == "lsuv":
            mxinit.calibrate(model, *data, keep=self.keep)
        return model

    def stepper(self, model, rate):
        """A function that takes one step on a batch, and returns its loss and its optimizer."""
        settings = {"learning_rate": rate, **OPTIMIZERS[self.optimizer]}
        if self.family == "Module":
            model.init_optimizer(optimizer=self.optimizer, optimizer_params=settings)

            def step(data, label):
                model.forward_backward(mx.io.DataBatch([data], [label]))
                model.update()
                return self._module_loss(model, label)

            return step, model._optimizer
        model.hybridize(static_alloc=True)
        trainer = gluon.Trainer(model.collect_params(), self.optimizer, settings)

        def step(data, label):
            with autograd.record():
                error = self._errors(model, data, label)
            error.backward()
            trainer.step(error.size)
            return float(error.asnumpy().mean())

        return step, trainer.optimizer

    def _errors(self, model, data, label):
        return model(*data) if self.loss is None else self.loss(model(data), label)

    def _module_loss(self, model, label):
        output, label = model.get_outputs()[0].asnumpy(), label.asnumpy()
        if output.shape == label.shape:
            return float(np.mean((output - label) ** 2) / 2)
        return float(-np.log(output[np.arange(len(label)), label.astype(int)] + 1e-30).mean())

    def held_out_loss(self, model):
        losses = []
        for pair in zip(*(x.reshape(-1, BATCH, *x.shape[1:]) for x in self.split()[1])):
            data, label = self._batch(*pair)
            if self.family == "Module":
                model.forward(mx.io.DataBatch([data], [label]), is_train=False)
                losses.append(self._module_loss(model, label))
            else:
                losses.append(self._errors(model, data, label).asnumpy().mean())
        return float(np.mean(losses))

    def train(self, model, rate, steps=300, seed=0):
        """The held-out loss after `steps`, and the loss at each step."""
        mx.random.seed(seed)
        step, curve = self.stepper(model, rate)[0], []
        with np.errstate(all="ignore"):
            for batch in itertools.islice(self.batches(seed), steps):
                curve.append(step(*batch))
                if not np.isfinite(curve[-1]):
                    return np.inf, curve
            loss = self.held_out_loss(model)
        return loss if np.isfinite(loss) else np.inf, curve

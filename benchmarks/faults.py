"""Faults to plant in a healthy workload. Each returns the kinds that name it, if it applies."""

import dataclasses
from typing import Any

import mxinit

import mxnet as mx
from mxnet import gluon
from mxnet.gluon import nn

from benchmarks.workloads.nets import chain
from benchmarks.workloads.workload import (
    BATCH,
    OPTIMIZERS,
    Workload,
    binary_entropy,
    class_entropy,
    squared_error,
)


@dataclasses.dataclass
class Patient:
    """What `diagnose` is given. `rate` starts as one at which the workload trains."""

    work: Workload
    model: Any
    data: list
    label: Any
    loss: Any
    rate: float

    def diagnosis(self, batches=None):
        settings = {"learning_rate": self.rate, **OPTIMIZERS[self.work.optimizer]}
        task = {"label": self.label, "loss": self.loss}
        optimizer = mx.optimizer.create(self.work.optimizer, **settings)
        if self.work.family == "Module":
            optimizer.rescale_grad = 1 / (len(self.data[0]) if batches is None else BATCH)
        else:
            self.model.hybridize(static_alloc=True)
        if batches is not None:
            return mxinit.diagnose(self.model, batches=batches, loss=self.loss, optimizer=optimizer)
        return mxinit.diagnose(self.model, *self.data, **task, optimizer=optimizer)

    def blocks(self, *kinds):
        found = []
        if isinstance(self.model, gluon.Block):
            self.model.apply(lambda block: isinstance(block, kinds) and found.append(block))
        return found

    @property
    def has_features(self):
        return not self.blocks(nn.Embedding)

    def ends_in(self, function, *tasks):
        if self.work.constant in tasks and isinstance(self.loss, gluon.Block):
            self.model = chain(self.model, nn.HybridLambda(function))
            return True


def cut_graph(case):
    for last in case.blocks(nn.Dense, nn.Conv2D)[-1:] if case.loss else ():
        if case.work.keep and len(case.blocks(nn.Dense)) < 3:
            return None  # a linear probe is meant to be cut off
        last.__class__ = type("Cut", (type(last),), {"hybrid_forward": _cut(type(last))})
        return ["no_gradient"]


def _cut(kind):
    return lambda self, F, x, **own: kind.hybrid_forward(self, F, F.BlockGrad(x), **own)


def all_frozen(case):
    if isinstance(case.model, gluon.Block):
        case.model.collect_params().setattr("grad_req", "null")
        return ["no_gradient"]


def wrong_layout(case):
    for layer in case.blocks(gluon.rnn.LSTM, gluon.rnn.GRU, gluon.rnn.RNN):
        layer._layout = "TNC"
        return ["mixed_samples"]


def softmax_over_the_batch(case):
    return case.ends_in(lambda F, x: F.log_softmax(x, axis=0), class_entropy) and ["mixed_samples"]


def raw_scale(case):
    if case.has_features and not case.blocks(nn.BatchNorm):
        case.data[0] = case.data[0] * 255
        return ["unscaled_input"]


def id_column(case):
    if case.has_features and case.data[0].ndim == 2:
        case.data[0][:, 0] = 1000 * mx.nd.arange(len(case.data[0]))
        return ["unscaled_input"]


def nan_in_the_data(case):
    if case.has_features:
        case.data[0][3] = float("nan")
        return ["non_finite"]


def nan_in_a_checkpoint(case):
    for layer in case.blocks(nn.Dense, nn.Conv2D)[:1]:
        layer.weight.data()[0] = float("nan")
        return ["non_finite"]


def classes_from_one(case):
    if case.work.constant is class_entropy:
        case.label = case.label + 1
        return ["bad_label"]


def signed_tags(case):
    if case.work.constant is binary_entropy:
        case.label = 2 * case.label - 1
        return ["bad_label"]


def nan_label(case):
    if case.label is not None:
        case.label[5] = float("nan")
        return ["bad_label"]


def far_targets(case):
    if case.work.constant is squared_error:
        case.label = case.label + 1000 * case.label.max()
        return ["high_loss"]


def broadcasting_loss(case):
    if case.work.constant is squared_error and case.loss:
        case.label, case.loss = case.label.reshape(-1), lambda y, t: (y.reshape(-1, 1) - t) ** 2
        case.data[0], case.label = case.data[0][:16], case.label[: case.label.size // 8]
        return ["bad_label"]


def softmax_twice(case):
    return case.ends_in(lambda F, x: F.softmax(x), class_entropy) and ["limited_output"]


def sigmoid_twice(case):
    return case.ends_in(lambda F, x: F.sigmoid(x), binary_entropy) and ["limited_output"]


def relu_on_logits(case):
    applies = case.ends_in(lambda F, x: F.relu(x), class_entropy, binary_entropy)
    return applies and ["limited_output"]


def high_rate(case):
    case.rate *= 300
    return ["rate_too_high"]


def low_rate(case):
    case.rate /= 1e5
    return ["rate_too_low"]


FAULTS = {
    "wiring": [cut_graph, all_frozen, wrong_layout, softmax_over_the_batch, nan_in_a_checkpoint],
    "data": [raw_scale, id_column, nan_in_the_data],
    "labels": [classes_from_one, signed_tags, nan_label, far_targets],
    "loss": [broadcasting_loss, softmax_twice, sigmoid_twice, relu_on_logits],
    "rate": [high_rate, low_rate],
}

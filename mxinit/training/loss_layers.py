"""The loss of an operator such as SoftmaxOutput, which gives only the gradient of it."""

from __future__ import annotations

from dataclasses import dataclass

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..arrays import classic
from ..graph.nodes import Node
from ..graph.operators import operator


@dataclass(frozen=True)
class LossLayer:
    """A loss operator with its settings. It can be called like a Gluon loss."""

    node: Node

    def __call__(self, output: NDArray, label: NDArray) -> NDArray:
        """What the operator returns, which is not the loss."""
        label = mx.nd.cast(classic(label), output.dtype)
        return operator(self.node.op, self.node.attrs, output.ctx)([classic(output), label])[0]

    def losses(self, output: np.ndarray, label: np.ndarray | None = None) -> tuple[float, float]:
        """The sum whose gradient MXNet descends, and its ratio to the mean loss."""
        terms, divisor = self._terms(output, label)
        total = self.node.number("grad_scale", 1) * float(terms.sum(dtype=np.float64)) / divisor
        return total, max(terms.size, 1) / divisor

    def _terms(self, output: np.ndarray, label: np.ndarray | None) -> tuple[np.ndarray, float]:
        """The terms of the loss, and the number by which MXNet divides their gradient."""
        node = self.node
        if label is None:  # MakeLoss
            valid = np.count_nonzero(output > node.number("valid_thresh", 0))
            divisors = {"batch": len(output), "valid": max(valid, 1)}
            return output, divisors.get(node.attrs.get("normalization", ""), 1)
        if node.op == "SoftmaxOutput":
            return self._entropies(output, label)
        if node.op == "SVMOutput":
            signs = np.where(np.arange(output.shape[1]) == label.reshape(-1, 1), 1, -1)
            hinge = np.maximum(node.number("margin", 1) - signs * output, 0)
            if not node.flag("use_linear"):
                hinge = hinge**2
            return node.number("regularization_coefficient", 1) * hinge.sum(axis=1), 1
        label = label.reshape(output.shape)
        units = output.size // len(output)
        if node.op == "LogisticRegressionOutput":
            return -label * _log(output) - (1 - label) * _log(1 - output), units
        error = np.abs(output - label)
        if node.op == "MAERegressionOutput":
            return error, units
        return error**2 / 2, units

    def _entropies(self, output: np.ndarray, label: np.ndarray) -> tuple[np.ndarray, float]:
        node = self.node
        is_multi = self.node.flag("multi_output")

        def rows(array: np.ndarray) -> np.ndarray:
            if is_multi:
                return np.moveaxis(array, 1, -1).reshape(-1, array.shape[1])
            if node.flag("preserve_shape"):
                return array.reshape(-1, array.shape[-1])
            return array.reshape(len(array), -1)

        if label.shape == output.shape:  # then MXNet ignores the other settings
            return -(rows(label) * _log(rows(output))).sum(axis=1), 1
        probabilities = rows(output)
        classes = label.reshape(-1).astype(int)
        columns = classes.clip(0, probabilities.shape[1] - 1)
        terms = -_log(probabilities[np.arange(len(classes)), columns])
        alpha = 0 if is_multi else node.number("smooth_alpha", 0)
        if alpha:
            others = (-_log(probabilities).sum(axis=1) - terms) / (probabilities.shape[1] - 1)
            terms = (1 - alpha) * terms + alpha * others
        is_valid = classes != node.number("ignore_label", -1)
        positions = len(classes) // len(output) if is_multi else 1
        divisors = {"batch": len(classes), "valid": max(is_valid.sum(), 1)}
        divisor = divisors.get(node.attrs.get("normalization", ""), positions)
        if node.flag("use_ignore"):
            terms = terms[is_valid]
        return terms, divisor


def _log(probabilities: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probabilities, 1e-30), dtype=np.float64)

"""The model, the data, the labels and the loss that a command's arguments name."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import dataclass
from typing import Any

import numpy as np
from mxnet import gluon

from ..errors import MxinitError
from ..model import open_model
from ..training.loss_layers import LossLayer
from .losses import LOSSES, loss_named
from .reading import (
    exported_params,
    load_batch,
    load_model,
    load_params,
    random_batch,
    rows_that_fit,
)

_FEW = 128  # samples, which are enough to show the shapes


@dataclass(frozen=True)
class SavedModel:
    """`missing` has the paths of the parameters that `--params` did not hold."""

    net: gluon.Block
    data: list[np.ndarray]
    label: np.ndarray | None
    loss: Any
    missing: list[str]

    def batches(self, size: int, seed: int = 0) -> list[tuple[list[np.ndarray], Any]]:
        """The samples in a random order, as pairs of inputs and label."""
        if len({len(array) for array in self.data}) > 1:
            raise MxinitError(
                f"the inputs have {[len(x) for x in self.data]} samples: they must agree"
            )
        order = np.random.RandomState(seed).permutation(len(self.data[0]))
        parts = (order[i : i + size] for i in range(0, max(len(order) - size, 0) + 1, size))
        return [
            ([x[rows] for x in self.data], None if self.label is None else self.label[rows])
            for rows in parts
        ]


def read_saved_model(args: Namespace, most_rows: int) -> SavedModel:
    """Load what `args` names, and check that it fits together. Files give `most_rows` samples."""
    net, inputs, loss_layer = load_model(args.model)
    shapes = getattr(args, "shape", [])
    if not (inputs or args.data or shapes):
        side = 299 if "inception" in args.model.lower() else 224
        shapes = [(8, 3, side, side)]
    if len(args.data or shapes) != (len(inputs) or 1):
        names = ", ".join(node.name for node in inputs) or "data"
        raise MxinitError(f"give --data or --shape once for each input of the model: {names}")
    readers = [*inputs, None]  # a zoo model's one input has no node
    most_rows = min([most_rows, *(rows_that_fit(path) for path in args.data)])
    read = [load_batch(path, readers[i], most_rows) for i, path in enumerate(args.data)]
    data, counts = [rows for rows, _ in read], [count for _, count in read]
    data += [random_batch(shape, readers[i], i) for i, shape in enumerate(shapes)]
    if len(set(counts)) > 1 and max(counts) > most_rows:
        raise MxinitError(f"the inputs have {counts} samples: they must agree")
    if len(data[0]) < 2:
        raise MxinitError("the batch needs at least 2 samples, to tell signal from a constant")

    label, loss = None, args.loss and loss_named(args.loss)
    if args.label:
        label, count = load_batch(args.label, None, most_rows)
        loss, samples = (
            loss or (loss_layer and LossLayer(loss_layer)),
            (counts or [len(data[0])])[0],
        )
        if isinstance(loss, gluon.loss.SoftmaxCELoss) and _is_one_hot(label):
            loss = gluon.loss.SoftmaxCELoss(sparse_label=False)
        if count != samples:
            raise MxinitError(
                f"{args.label} has {count} labels, but the data has {samples} samples"
            )
    if (label is None) != (not loss):
        raise MxinitError(f"--label and --loss go together. The losses are {', '.join(LOSSES)}")
    few = data if len({len(x) for x in data}) > 1 else [x[:_FEW] for x in data]
    missing = load_params(net, args.params, few) if args.params else []
    constants = any(param.role == "constant" for param in open_model(net).declared().values())
    for path in exported_params(args.model)[-1:] if constants and not args.params else ():
        load_params(net, path, few, only_constants=True)  # a symbol has only their names
    return SavedModel(net, data, label, loss or None, missing)


def _is_one_hot(label: np.ndarray) -> bool:
    """Whether each row has a chance for each class. Class numbers hardly add up to 1 everywhere."""
    return label.ndim > 1 and label.shape[-1] > 1 and np.allclose(label.sum(axis=-1), 1, atol=1e-3)

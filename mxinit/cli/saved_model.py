"""The model, the data, the labels and the loss that a command's arguments name."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import dataclass
from typing import Any

import numpy as np
from mxnet import gluon

from ..errors import MxinitError
from ..graph.nodes import Node
from ..model import open_model
from ..training.loss_layers import LossLayer
from ..training.objective import Loss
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
    """A model with its data. `missing` has the paths of the parameters that `--params` lacks."""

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
    shapes = _random_shapes(args, inputs)
    most_rows = min([most_rows, *(rows_that_fit(path) for path in args.data)])
    data, sample_count = _read_data(args, inputs, shapes, most_rows)
    loss = loss_named(args.loss) if args.loss else None
    label = None
    if args.label:
        label, label_count = load_batch(args.label, None, most_rows)
        loss = _loss_for(label, loss, loss_layer)
        if label_count != sample_count:
            raise MxinitError(
                f"{args.label} has {label_count} labels, but the data has {sample_count} samples"
            )
    if (label is None) != (loss is None):
        raise MxinitError(f"--label and --loss go together. The losses are {', '.join(LOSSES)}")
    missing = _load_weights(args, net, data)
    return SavedModel(net, data, label, loss, missing)


def _random_shapes(args: Namespace, inputs: list[Node]) -> list[tuple[int, ...]]:
    """The shapes of the inputs to make up. Raises unless each input has a shape or a file."""
    shapes = getattr(args, "shape", [])
    if not (inputs or args.data or shapes):
        side = 299 if "inception" in args.model.lower() else 224
        shapes = [(8, 3, side, side)]
    if len(args.data or shapes) != (len(inputs) or 1):
        names = ", ".join(node.name for node in inputs) or "data"
        raise MxinitError(f"give --data or --shape once for each input of the model: {names}")
    return shapes


def _read_data(
    args: Namespace, inputs: list[Node], shapes: list[tuple[int, ...]], most_rows: int
) -> tuple[list[np.ndarray], int]:
    """An array for each input, and how many samples the first input has in all."""
    nodes = [*inputs, None]  # a zoo model's one input has no node
    data = []
    counts = []
    for path, node in zip(args.data, nodes):
        rows, count = load_batch(path, node, most_rows)
        data.append(rows)
        counts.append(count)
    data += [random_batch(shape, nodes[i], i) for i, shape in enumerate(shapes)]
    if len(set(counts)) > 1 and max(counts) > most_rows:
        raise MxinitError(f"the inputs have {counts} samples: they must agree")
    if len(data[0]) < 2:
        raise MxinitError("the batch needs at least 2 samples, to tell signal from a constant")
    return data, counts[0] if counts else len(data[0])


def _loss_for(label: np.ndarray, named: Loss | None, loss_layer: Node | None) -> Loss | None:
    """The loss that was `named`, in the form that suits the labels, or else the model's own."""
    if named is None:
        return LossLayer(loss_layer) if loss_layer else None
    if isinstance(named, gluon.loss.SoftmaxCELoss) and _is_one_hot(label):
        return gluon.loss.SoftmaxCELoss(sparse_label=False)
    return named


def _load_weights(args: Namespace, net: gluon.Block, data: list[np.ndarray]) -> list[str]:
    """Load `--params` into `net`, and return the paths of the parameters that the file lacks."""
    if len({len(array) for array in data}) == 1:
        data = [array[:_FEW] for array in data]
    if args.params:
        return load_params(net, args.params, data)
    # A symbol has only the names of its constants. Their values are in the export beside it.
    if any(param.role == "constant" for param in open_model(net).declared().values()):
        exports = exported_params(args.model)
        if exports:
            load_params(net, exports[-1], data, only_constants=True)
    return []


def _is_one_hot(label: np.ndarray) -> bool:
    """Whether each row holds class probabilities. Class numbers rarely sum to 1 in every row."""
    return label.ndim > 1 and label.shape[-1] > 1 and np.allclose(label.sum(axis=-1), 1, atol=1e-3)

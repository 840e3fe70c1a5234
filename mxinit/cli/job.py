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
from .reading import exported_params, load_batch, load_model, load_params, random_batch


@dataclass(frozen=True)
class Job:
    """`missing` has the paths of the parameters that `--params` did not hold."""

    net: gluon.Block
    data: list[np.ndarray]
    label: np.ndarray | None
    loss: Any
    missing: list[str]


def read_job(args: Namespace) -> Job:
    """Load what `args` names, and check that it fits together."""
    net, inputs, loss_layer = load_model(args.model)
    shapes = getattr(args, "shape", [])
    if not (inputs or args.data or shapes):
        side = 299 if "inception" in args.model.lower() else 224
        shapes = [(8, 3, side, side)]
    if len(args.data or shapes) != (len(inputs) or 1):
        names = ", ".join(node.name for node in inputs) or "data"
        raise MxinitError(f"give --data or --shape once for each input of the model: {names}")
    readers = [*inputs, None]  # a zoo model's one input has no node
    data = [load_batch(path, readers[i]) for i, path in enumerate(args.data)]
    data += [random_batch(shape, readers[i], i) for i, shape in enumerate(shapes)]
    if len(data[0]) < 2:
        raise MxinitError("the batch needs at least 2 samples, to tell signal from a constant")

    label, loss = None, args.loss and loss_named(args.loss)
    if args.label:
        label, loss = load_batch(args.label, None), loss or (loss_layer and LossLayer(loss_layer))
        if len(label) != len(data[0]):
            raise MxinitError(
                f"{args.label} has {len(label)} labels, but the data has {len(data[0])} samples"
            )
    if (label is None) != (not loss):
        raise MxinitError(f"--label and --loss go together. The losses are {', '.join(LOSSES)}")
    missing = load_params(net, args.params, data) if args.params else []
    constants = any(param.role == "constant" for param in open_model(net).declared().values())
    for path in exported_params(args.model)[-1:] if constants and not args.params else ():
        load_params(net, path, data, only_constants=True)  # a symbol has only their names
    return Job(net, data, label, loss or None, missing)

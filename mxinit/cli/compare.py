"""`mxinit compare`: race starts and rates on a saved model, and write the winner."""

from __future__ import annotations

import json
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..diagnosis.diagnose import label_fault
from ..errors import MxinitError, integer
from ..initializers.config import load
from ..model import open_model
from ..repair.compare import compare
from .outputs import check_outputs, write_outputs
from .task import Task, read_task


def compare_starts(args: Namespace) -> bool:
    """Print the comparison and write its files. Returns whether anything learns."""
    check_outputs(
        args.plot, args.out, args.model, [args.params, args.label, *args.init, *args.data]
    )
    size = integer("--batch-size", args.batch_size, least=2)
    inits = {str(path): load(path) for path in args.init} or None
    task = read_task(args)
    if len({len(array) for array in task.data}) > 1:
        raise MxinitError(f"the inputs have {[len(x) for x in task.data]} samples: they must agree")
    _require_good_labels(task, size)
    result = compare(
        task.net,
        _batches(task, size, args.seed),
        loss=task.loss,
        inits=inits,
        optimizer=args.optimizer,
        optimizer_params=None if args.momentum is None else {"momentum": args.momentum},
        rates=args.rates,
        steps=args.steps,
        keep=args.keep,
        seed=args.seed,
    )
    config = args.out if result.learns else None
    write_outputs(args.plot, lambda plot: plot.comparison(result), config, result.best.init)
    if args.json:
        print(json.dumps(result.to_dict()))
    else:
        print(f"{result}\nWrote {' and '.join(str(path) for path in (config, args.plot) if path)}.")
    return result.learns


def _require_good_labels(task: Task, size: int) -> None:
    """MXNet would train on a class that the model lacks without a word, and so would each trial."""
    if task.label is not None:
        extremes = [task.label.reshape(len(task.label), -1).max(axis=1).argmax()]
        extremes += [task.label.reshape(len(task.label), -1).min(axis=1).argmin()]
        rows = [*extremes, *range(min(size, len(task.label)))]
        fault = label_fault(
            open_model(task.net), [x[rows] for x in task.data], task.label[rows], task.loss
        )
        if fault:
            raise MxinitError(fault.message)


def _batches(task: Task, size: int, seed: int) -> Iterator[Any]:
    order = np.random.RandomState(seed).permutation(len(task.data[0]))
    for start in range(0, max(len(order) - size, 0) + 1, size):
        rows = order[start : start + size]
        yield [x[rows] for x in task.data], None if task.label is None else task.label[rows]

"""`mxinit compare MODEL`: find the best initializer and learning rate for a saved model."""

from __future__ import annotations

import json
from argparse import Namespace

from ..comparing.compare import compare
from ..diagnosis.diagnose import label_fault
from ..errors import MxinitError, integer
from ..initializers.config import load
from ..model import open_model
from ..suggesting.fitting import MAX_SAMPLES
from .outputs import check_outputs, write_outputs
from .saved_model import SavedModel, read_saved_model


def compare_saved(args: Namespace) -> int:
    """Print the comparison and write its files. Returns the exit code."""
    check_outputs(
        args.plot, args.out, args.model, [args.params, args.label, *args.init, *args.data]
    )
    size = integer("--batch-size", args.batch_size, least=2)
    inits = {str(path): load(path) for path in args.init} or None
    saved = read_saved_model(args, size * args.steps // 4 + MAX_SAMPLES)
    batches = saved.batches(size, args.seed)
    _require_good_labels(saved, size)
    result = compare(
        saved.net,
        batches,
        loss=saved.loss,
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
    return int(not result.learns)


def _require_good_labels(saved: SavedModel, size: int) -> None:
    """Raise for bad labels. MXNet would silently train on a class that the model lacks."""
    if saved.label is None:
        return
    per_sample = saved.label.reshape(len(saved.label), -1)
    highest = per_sample.max(axis=1).argmax()
    lowest = per_sample.min(axis=1).argmin()
    rows = [highest, lowest, *range(min(size, len(saved.label)))]
    data = [array[rows] for array in saved.data]
    if fault := label_fault(open_model(saved.net), data, saved.label[rows], saved.loss):
        raise MxinitError(fault.message)

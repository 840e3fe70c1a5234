"""`mxinit check`: diagnose a saved model, and write the fix."""

from __future__ import annotations

import json
from argparse import Namespace
from dataclasses import replace

import mxnet as mx

from ..diagnosis.diagnose import NEEDS_A_LOSS, NEEDS_AN_OPTIMIZER, diagnose
from ..diagnosis.findings import INITIALIZATION_KINDS, Diagnosis
from ..errors import MxinitError
from ..initializers.config import load
from ..model import open_model
from ..schemes.initialize import initialize
from ..schemes.scheme import Scheme
from ..suggesting.fitting import MOST_SAMPLES
from ..suggesting.suggestion import suggest
from .outputs import check_outputs, write_outputs
from .saved_model import SavedModel, read_saved_model

_BATCH, _BATCH_VALUES = 256, 1 << 21  # the most samples and values that are run at once


def check(args: Namespace) -> int:
    """Print the diagnosis and write the files asked for. Returns the exit code."""
    check_outputs(
        args.plot, args.suggest, args.model, [args.params, args.init, args.label, *args.data]
    )
    scheme = load(args.init) if args.init else None
    whole = read_saved_model(args, MOST_SAMPLES if args.suggest else _BATCH)
    is_split = bool(args.data) and len({len(x) for x in whole.data}) == 1
    rows = max(min(_BATCH, _BATCH_VALUES // whole.data[0][0].size), 8)
    first, label = (
        whole.batches(rows)[0]
        if is_split and len(whole.data[0]) > rows
        else (whole.data, whole.label)
    )
    job = replace(whole, data=first, label=label)
    net, data = job.net, job.data
    if job.missing and not (scheme or args.suggest):
        raise MxinitError(
            f"{args.params} does not hold all of this model's parameters: it lacks "
            f"{len(job.missing)}, such as {job.missing[0]}. Add --suggest FILE to get a start "
            "for those that keeps the rest"
        )

    mx.random.seed(0)
    config = None
    if args.suggest and is_split and len(whole.data[0]) > _BATCH:
        config = suggest(net, batches=whole.batches(min(rows, 32)), loss=job.loss, keep=args.keep)
    elif args.suggest:
        config = suggest(net, *data, label=job.label, loss=job.loss, keep=args.keep)
    loaded = {n: x.copy() for n, x in open_model(net).values().items()} if config and scheme else {}
    if scheme or job.missing or not args.params:
        initialize(net, scheme or Scheme(), *data, seed=0, force=True)
    results = {"as it is": _diagnosis(job)}
    if config:
        open_model(net).write(loaded)
        initialize(net, config, *data, seed=0, force=True)
        results["as suggested"] = _diagnosis(job)
    write_outputs(
        args.plot,
        lambda plot: plot.depth(*results.values(), labels=list(results)),
        args.suggest,
        config,
    )

    before, after = results["as it is"], results.get("as suggested")
    if args.json:
        extra = {"weights": _origin(args, job), "suggested": after.to_dict() if after else None}
        print(json.dumps({**before.to_dict(), **extra, **before.trace.to_dict()}))
        return int(not before.ok)
    shapes = ", ".join(str(x.shape) for x in data)
    source = ", ".join(map(str, args.data)) or f"random, of shape {shapes}"
    print(f"Weights: {_origin(args, job)}\nData: {source}\n\n{before.trace}\n\n{before}")
    if before.findings and not args.data:
        print(
            "The data was made up, and may itself be the cause: a model that was trained, or that "
            "rescales its input, expects other values. Pass a real batch with --data."
        )
    if after:
        print(f"\nWrote {args.suggest}. Apply it with mxinit.initialize. With it:\n{after}")
    elif before.findings and before.findings[0].kind in INITIALIZATION_KINDS:
        print(_offer(job, before, args.keep))
    return int(not before.ok)


def _offer(job: SavedModel, before: Diagnosis, keep: list[str] | None) -> str:
    """The options for a config, if one does remove the first finding. This rewrites the net."""
    for option, kept in (("", keep), (" --keep ''", [])):
        config = suggest(job.net, *job.data, label=job.label, loss=job.loss, keep=kept)
        initialize(job.net, config, *job.data, seed=0, force=True)
        if all(finding.kind != before.findings[0].kind for finding in _diagnosis(job).findings):
            remark = " That drops the loaded weights." if option else ""
            return f"Add --suggest init.json{option} to get a config that removes it.{remark}"
    return "The config of --suggest would not remove it."


def _diagnosis(job: SavedModel) -> Diagnosis:
    """With the command's own arguments in the hints on what was not checked."""
    found = diagnose(job.net, *job.data, label=job.label, loss=job.loss)
    hints = {
        NEEDS_A_LOSS: NEEDS_A_LOSS.replace("label= and loss=", "--label and --loss"),
        NEEDS_AN_OPTIMIZER: "the learning rate, and whether the net learns: run mxinit compare.",
    }
    return replace(found, skipped=tuple(hints.get(check, check) for check in found.skipped))


def _origin(args: Namespace, job: SavedModel) -> str:
    files = " with ".join(str(path) for path in (args.params, args.init) if path)
    gaps = f"; it has no {', '.join(job.missing[:4])}{', ...' * (len(job.missing) > 4)}"
    return (
        files + gaps * bool(job.missing) or "each layer's own initializer, or Gluon's Uniform(0.07)"
    )

"""`mxinit check`: diagnose a saved model, and write the fix."""

from __future__ import annotations

import json
from argparse import Namespace
from dataclasses import replace

import mxnet as mx

from ..diagnosis.diagnose import Hints, diagnose_with_hints
from ..diagnosis.findings import INITIALIZATION_KINDS, Diagnosis
from ..errors import MxinitError
from ..initializers.config import load
from ..model import open_model
from ..schemes.initialize import initialize
from ..schemes.scheme import Scheme
from ..suggesting.fitting import MAX_SAMPLES
from ..suggesting.suggestion import suggest
from .outputs import check_outputs, write_outputs
from .saved_model import SavedModel, read_saved_model

_BATCH = 256  # the most samples that are run at once
_BATCH_VALUES = 1 << 21  # the most input values that are run at once
_HINTS = Hints(without_loss="pass --label and --loss", without_optimizer="run mxinit compare")


def check(args: Namespace) -> int:
    """Print the diagnosis and write the files asked for. Returns the exit code."""
    check_outputs(
        args.plot, args.suggest, args.model, [args.params, args.init, args.label, *args.data]
    )
    scheme = load(args.init) if args.init else None
    whole = read_saved_model(args, MAX_SAMPLES if args.suggest else _BATCH)
    saved = _with_one_batch(args, whole)
    if saved.missing and not (scheme or args.suggest):
        raise MxinitError(
            f"{args.params} does not hold all of this model's parameters: it lacks "
            f"{len(saved.missing)}, such as {saved.missing[0]}. Add --suggest FILE to get an "
            "initialization for those that keeps the rest"
        )

    mx.random.seed(0)
    config = _suggestion(args, whole, saved) if args.suggest else None
    before, after = _before_and_after(args, saved, scheme, config)
    results = {"as it is": before}
    if after:
        results["as suggested"] = after
    write_outputs(
        args.plot,
        lambda plot: plot.depth(*results.values(), labels=list(results)),
        args.suggest,
        config,
    )
    if args.json:
        extra = {"weights": _origin(args, saved), "suggested": after.to_dict() if after else None}
        print(json.dumps({**before.to_dict(), **extra, **before.trace.to_dict()}))
    else:
        _print_text(args, saved, before, after)
    return int(not before.ok)


def _batch_size(whole: SavedModel) -> int:
    return max(min(_BATCH, _BATCH_VALUES // whole.data[0][0].size), 8)


def _can_be_split(args: Namespace, whole: SavedModel) -> bool:
    """Whether the inputs come from files, and all have the same number of samples."""
    return bool(args.data) and len({len(array) for array in whole.data}) == 1


def _with_one_batch(args: Namespace, whole: SavedModel) -> SavedModel:
    """The model with only as many samples as are run at once."""
    size = _batch_size(whole)
    if not _can_be_split(args, whole) or len(whole.data[0]) <= size:
        return whole
    data, label = whole.batches(size)[0]
    return replace(whole, data=data, label=label)


def _suggestion(args: Namespace, whole: SavedModel, saved: SavedModel) -> mx.init.Initializer:
    """`suggest`, fitted to all samples in `whole` if they are many, or else to `saved`'s batch."""
    if _can_be_split(args, whole) and len(whole.data[0]) > _BATCH:
        batches = whole.batches(min(_batch_size(whole), 32))
        return suggest(saved.net, batches=batches, loss=saved.loss, keep=args.keep)
    return suggest(saved.net, *saved.data, label=saved.label, loss=saved.loss, keep=args.keep)


def _before_and_after(
    args: Namespace,
    saved: SavedModel,
    scheme: mx.init.Initializer | None,
    config: mx.init.Initializer | None,
) -> tuple[Diagnosis, Diagnosis | None]:
    """Diagnose the net with the `scheme` of --init, and then with the suggested `config`."""
    loaded = {}
    if config and scheme:  # the scheme overwrites loaded weights that the config may keep
        loaded = {name: array.copy() for name, array in open_model(saved.net).values().items()}
    if scheme or saved.missing or not args.params:
        initialize(saved.net, scheme or Scheme(), *saved.data, seed=0, force=True)
    before = _diagnosis(saved)
    if not config:
        return before, None
    open_model(saved.net).write(loaded)
    initialize(saved.net, config, *saved.data, seed=0, force=True)
    return before, _diagnosis(saved)


def _print_text(
    args: Namespace, saved: SavedModel, before: Diagnosis, after: Diagnosis | None
) -> None:
    shapes = ", ".join(str(array.shape) for array in saved.data)
    source = ", ".join(map(str, args.data)) or f"random, of shape {shapes}"
    print(f"Weights: {_origin(args, saved)}\nData: {source}\n\n{before.trace}\n\n{before}")
    if before.findings and not args.data:
        print(
            "The data was made up, and may itself be the cause: a model that was trained, or that "
            "rescales its input, expects other values. Pass a real batch with --data."
        )
    if after:
        print(f"\nWrote {args.suggest}. Apply it with mxinit.initialize. With it:\n{after}")
    elif before.findings and before.findings[0].kind in INITIALIZATION_KINDS:
        print(_offer(saved, before, args.keep))


def _offer(saved: SavedModel, before: Diagnosis, keep: list[str] | None) -> str:
    """Say whether --suggest would remove the first finding. Trying it overwrites the weights."""
    for option, kept in (("", keep), (" --keep ''", [])):
        config = suggest(saved.net, *saved.data, label=saved.label, loss=saved.loss, keep=kept)
        initialize(saved.net, config, *saved.data, seed=0, force=True)
        if all(finding.kind != before.findings[0].kind for finding in _diagnosis(saved).findings):
            remark = " That drops the loaded weights." if option else ""
            return f"Add --suggest init.json{option} to get a config that removes it.{remark}"
    return "The config of --suggest would not remove it."


def _diagnosis(saved: SavedModel) -> Diagnosis:
    return diagnose_with_hints(
        saved.net, *saved.data, label=saved.label, loss=saved.loss, hints=_HINTS
    )


def _origin(args: Namespace, saved: SavedModel) -> str:
    """Where the weights come from, in words."""
    origin = " with ".join(str(path) for path in (args.params, args.init) if path)
    if saved.missing:
        origin += f"; it has no {', '.join(saved.missing[:4])}"
    if len(saved.missing) > 4:
        origin += ", ..."
    return origin or "each layer's own initializer, or Gluon's Uniform(0.07)"

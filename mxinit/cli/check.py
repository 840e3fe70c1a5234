"""`mxinit check`: diagnose a saved model, and write the fix."""

from __future__ import annotations

import glob
import json
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import mxnet as mx

from ..diagnosis.diagnose import Diagnosis, diagnose
from ..errors import MxinitError
from ..files import replacing
from ..initializers.config import load
from ..model import open_model
from ..repair.suggest import suggest
from ..schemes.initialize import initialize
from ..schemes.scheme import Scheme
from .reading import load_batch, load_model, load_params, random_batch


def check(
    model: str,
    *,
    params: Path | None,
    init: Path | None,
    data: Sequence[Path],
    shapes: Sequence[Sequence[int]],
    plot: Path | None,
    suggestion: Path | None,
    keep: Sequence[str] | None,
    as_json: bool,
) -> bool:
    """Print the diagnosis and write the files asked for. Returns whether the model is healthy."""
    # The weights beside an export count as an input even when they are not loaded.
    prefix = glob.escape(model.removesuffix("-symbol.json"))
    saved = map(Path, glob.glob(f"{prefix}-*.params"))
    _check_outputs([plot, suggestion], [Path(model), params, init, *data, *saved])
    scheme = load(init) if init else None
    net, inputs = load_model(model)
    if not (inputs or data or shapes):
        side = 299 if "inception" in model.lower() else 224
        shapes = [(8, 3, side, side)]
    if len(data or shapes) != (len(inputs) or 1):
        names = ", ".join(node.name for node in inputs) or "data"
        raise MxinitError(f"give --data or --shape once for each input of the model: {names}")
    readers = [*inputs, None]  # a zoo model's one input has no node
    batch = [load_batch(path, readers[i]) for i, path in enumerate(data)]
    batch += [random_batch(shape, readers[i], i) for i, shape in enumerate(shapes)]
    if len(batch[0]) < 2:
        raise MxinitError("the batch needs at least 2 samples, to tell signal from a constant")

    mx.random.seed(0)
    missing = load_params(net, params, batch) if params else []
    if missing and not (scheme or suggestion):
        raise MxinitError(
            f"{params} does not hold all of this model's parameters: it lacks {len(missing)}, such "
            f"as {missing[0]}. Add --suggest FILE to get a start for those that keeps the rest"
        )
    origins = [str(path) for path in (params, init) if path]
    weights = " with ".join(origins) or "each layer's own initializer, or Gluon's Uniform(0.07)"
    weights += f"; it has no {', '.join(missing[:4])}{', ...' * (len(missing) > 4)}" * bool(missing)
    # Before anything fills the gaps, which show what is new and what is the backbone.
    config = suggest(net, *batch, keep=keep) if suggestion else None
    loaded = {n: x.copy() for n, x in open_model(net).values().items()} if config and scheme else {}
    if scheme or missing or not params:
        initialize(net, scheme or Scheme(), *batch, seed=0, force=True)
    results = {"as it is": diagnose(net, *batch)}
    if config:
        open_model(net).write(loaded)
        initialize(net, config, *batch, seed=0, force=True)
        results["as suggested"] = diagnose(net, *batch)

    with ExitStack() as files:
        if suggestion and config:
            scratch = files.enter_context(replacing(suggestion))
            scratch.write_text(config.dumps() + "\n", encoding="utf-8")
        if plot:
            _save_plot(results, files.enter_context(replacing(plot)))

    before, after = results["as it is"], results.get("as suggested")
    if as_json:
        extra = {"weights": weights, "suggested": after.to_dict() if after else None}
        print(json.dumps({**before.to_dict(), **extra, **before.trace.to_dict()}))
        return before.ok
    source = (
        ", ".join(map(str, data)) or f"random, of shape {', '.join(str(x.shape) for x in batch)}"
    )
    print(f"Weights: {weights}\nData: {source}\n\n{before}")
    if after:
        print(f"\nWrote {suggestion}. Apply it with mxinit.initialize. With it:\n{after}")
    elif not before.ok:
        print("Add --suggest init.json to get a config that should fix it.")
    return before.ok


def _check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path | None]) -> None:
    taken = [path for path in inputs if path]
    for path in filter(None, outputs):
        for other in taken:
            linked = path.exists() and other.exists() and path.samefile(other)
            if linked or path.resolve() == other.resolve():
                raise MxinitError(f"writing {path} would overwrite {other}: choose another name")
        if path.is_dir() or not path.resolve().parent.is_dir():
            raise MxinitError(f"cannot write {path}: it is a folder, or its folder does not exist")
        taken.append(path)
    if outputs[0] and outputs[0].suffix.lower() not in (".png", ".svg", ".pdf", ".jpg", ".jpeg"):
        raise MxinitError(f"{outputs[0]}: a plot's name must end in .png, .svg, .pdf or .jpg")


def _save_plot(results: dict[str, Diagnosis], path: Path) -> None:
    from ..plot import depth  # loads matplotlib

    depth(*results.values(), labels=list(results)).savefig(path)

"""What a new start has to leave alone: all that an initializer has not drawn."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from glob import escape
from typing import Any

import numpy as np
from mxnet.ndarray import NDArray

from ..arrays import arrays_in, as_numpy, classic, standard_deviation, to_mxnet
from ..errors import MxinitError, nearest
from ..graph.axes import axes_of
from ..graph.nodes import Node, Operator, upstream
from ..initializers.constant import Keep
from ..model.origins import Origin
from ..param import Param
from ..replica import Replica
from ..replica.batch import Batch
from ..schemes.rule import Rule

#: A net is dead if less than this share of a signal gets through it.
_LEAST_SIGNAL = 1e-4
_REASONS = {Origin.STEPPED: "trained", Origin.GIVEN: "loaded or set"}
ALL_KEPT = (
    "Every weight is kept, as none is newly drawn. For a whole new start, pass keep=[] (--keep '')."
)


def kept_parameters(
    replica: Replica, batch: Batch, params: dict[str, Param], keep: Any
) -> dict[str, str]:
    """The names of the parameters to keep, each with the reason.

    `keep` is a list of path globs, or None to go by where the values came from.
    """
    values = replica.model.values()
    kept = {name: "frozen" for name, param in params.items() if param.frozen and name in values}
    if keep is None:
        return {**_learned(replica, batch, params, values), **kept}
    if isinstance(keep, str):
        keep = [keep]
    if not isinstance(keep, (list, tuple)) or not all(isinstance(glob, str) for glob in keep):
        raise MxinitError(f"keep must be a list of path globs such as 'features.*', not {keep!r}")
    for glob in filter(None, keep):
        rule = Rule(Keep(), path=glob)
        chosen = [p for p in params.values() if rule.locates(p, (0, 0)) and p.role != "constant"]
        if not chosen:
            known = [f"{p.path.rpartition('.')[0]}.*".lstrip(".") for p in params.values()]
            raise MxinitError(f"keep={glob!r} matches no parameter.{nearest(glob, known)}")
        for param in chosen:
            if param.name not in values:
                raise MxinitError(f"{param.path} is to be kept, but has no values: load them first")
            kept.setdefault(param.name, "named in keep")
    return kept


def keeps_everything(params: dict[str, Param], kept: Collection[str]) -> bool:
    """Whether no weight is left for a new start."""
    return bool(kept) and all(name in kept for name, p in params.items() if p.role == "weight")


def _learned(
    replica: Replica, batch: Batch, params: dict[str, Param], values: dict[str, NDArray]
) -> dict[str, str]:
    origins = replica.model.origins()
    layers: dict[Any, list[Param]] = defaultdict(list)
    for name, param in params.items():
        if name in values and param.role not in ("constant", "input"):
            layers[_layer_key(param)].append(param)
    kept: dict[str, Origin] = {}
    for layer in layers.values():
        kept.update(_kept_of(layer, origins))
    could_learn = (n for n in kept if params[n].trainable or params[n].role.startswith("running"))
    diverged = {_layer_key(params[n]) for n in could_learn if not _is_finite(values[n])}
    kept = {name: why for name, why in kept.items() if _layer_key(params[name]) not in diverged}
    # A head that has diverged on its own says nothing against the backbone.
    heads = {_layer_key(params[node.weight]) for node in replica.graph.heads if node.weight}
    is_trained = Origin.STEPPED in kept.values()
    if is_trained and not (diverged <= heads and _passes_a_signal(replica, batch, kept)):
        kept = {name: why for name, why in kept.items() if why is Origin.GIVEN}
    return {name: _REASONS[origin] for name, origin in kept.items()}


def _layer_key(param: Param) -> Any:
    """A weighted layer counts as one with the norm layer that it feeds."""
    if param.layer and param.layer.index is not None:
        return param.layer.index
    if param.layer and param.layer.weight:
        return param.layer.weight
    return re.sub(r"(weight|bias|gamma|beta|(running|moving)_(mean|var))$", "", param.name)


def _kept_of(layer: list[Param], origins: dict[str, Origin]) -> dict[str, Origin]:
    """Running statistics move without any training, so they only go with the rest."""
    statistics = [p for p in layer if p.role.startswith("running")]
    held = [p for p in layer if origins[p.name] is not Origin.DRAWN and p not in statistics]
    if not held:
        return {}
    is_stepped = any(origins[param.name] is Origin.STEPPED for param in held)
    has_weight = any(param.role == "weight" for param in held)
    kept = layer if has_weight else held + statistics
    return {param.name: Origin.STEPPED if is_stepped else Origin.GIVEN for param in kept}


def _is_finite(array: NDArray) -> bool:
    values = as_numpy(array)
    return not values.size or bool(np.isfinite([values.min(), values.max()]).all())


def _passes_a_signal(replica: Replica, batch: Batch, kept: Collection[str]) -> bool:
    """Whether the last kept layers can tell the samples apart. New layers send noise meanwhile."""
    graph = replica.graph
    layers = [node for node in graph.flow if node.weight in kept]
    inner = set(upstream(source for node in layers for source in node.sources))
    ends = {node for node in layers if node not in inner}
    if not ends or not batch.is_varied:
        return True
    axes, signals, stream = axes_of(graph.flow, batch.sample_axis), [], np.random.RandomState(0)

    def visit(node: Node, inputs: list[NDArray], run: Operator) -> list[NDArray]:
        outputs = run(inputs)
        if node in ends:
            read = next(x for x, source in zip(inputs, node.inputs) if source.carries_data)
            signals.append(_signal(read, axes[node.sources[0]][0]))
        if node.weight and node.weight not in kept and node in inner:
            noise = stream.standard_normal(outputs[0].shape).astype(outputs[0].dtype)
            outputs[0] = classic(to_mxnet(noise, replica.ctx))
        return outputs

    real = replica.copies({name: x for name, x in replica.originals.items() if name in kept})
    with replica.using({**replica.weights, **real}):
        replica.run(batch, visit, own_loss=False)
    entering = (_signal(x, batch.sample_axis) for x in arrays_in(batch.inputs))
    least = _LEAST_SIGNAL * min([1.0, *filter(None, entering)])
    return not signals or any(least < signal < np.inf for signal in signals)


def _signal(array: NDArray, axis: int) -> float:
    if array.stype != "default" or array.ndim <= axis or array.shape[axis] < 2:
        return 1.0  # nothing speaks against it
    values = as_numpy(array)
    return standard_deviation(values - values.mean(axis=axis, keepdims=True, dtype=np.float64))


def keep_rules(
    params: dict[str, Param], kept: dict[str, str], has_positions: bool = True
) -> list[Rule]:
    """Few rules that keep just `kept`: by index, which fits an export too, or else by path."""
    others = [p for name, p in params.items() if name not in kept and p.role != "constant"]
    why = f"{len(kept)} parameters keep their values ({', '.join(dict.fromkeys(kept.values()))})"
    indices = {_index(params[name]) for name in kept}
    if kept and has_positions and None not in indices and not indices & set(map(_index, others)):
        first, last = min(indices), max(indices)
        if len(indices) == last - first + 1:
            return [Rule(Keep(), index=first if first == last else [first, last + 1], why=why)]
    taken = [path.lower() for param in others for path in param.paths or [param.name]]
    globs: list[str] = []
    for param in (param for name, param in params.items() if name in kept):
        if not any(fnmatchcase(param.path, glob) for glob in globs):
            globs.append(_widest_glob(param.path, taken))
    return [Rule(Keep(), path=glob, why=why * (glob is globs[0])) for glob in globs]


def _index(param: Param) -> Any:
    return param.layer.index if param.layer else None


def _widest_glob(path: str, taken: Sequence[str]) -> str:
    for mark in re.finditer(r"\." if "." in path else "_", path):
        if not any(other.startswith(path[: mark.end()].lower()) for other in taken):
            return escape(path[: mark.end()]) + "*"
    return escape(path)

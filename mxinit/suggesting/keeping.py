"""Find the parameters that a new initialization must keep: the frozen, loaded and trained."""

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
from ..param import RUNNING_ROLES, Param
from ..replica import Replica
from ..replica.batch import Batch
from ..schemes.rule import Rule

#: A net is dead if less than this share of a signal gets through it.
_MIN_SIGNAL = 1e-4
_REASONS = {Origin.STEPPED: "trained", Origin.GIVEN: "loaded or set"}
ALL_KEPT = (
    "Every weight is kept, as none is newly drawn. "
    "For a whole new initialization, pass keep=[] (--keep '')."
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
    for glob in _checked_globs(keep):
        for param in _matching(glob, params):
            if param.name not in values:
                raise MxinitError(f"{param.path} is to be kept, but has no values: load them first")
            kept.setdefault(param.name, "named in keep")
    return kept


def _checked_globs(keep: Any) -> list[str]:
    """The globs in the user's `keep`, without the empty ones."""
    if isinstance(keep, str):
        keep = [keep]
    if not isinstance(keep, (list, tuple)) or not all(isinstance(glob, str) for glob in keep):
        raise MxinitError(f"keep must be a list of path globs such as 'features.*', not {keep!r}")
    return [glob for glob in keep if glob]


def _matching(glob: str, params: dict[str, Param]) -> list[Param]:
    """The parameters that a glob selects. Raises if there are none."""
    rule = Rule(Keep(), path=glob)
    chosen = [p for p in params.values() if rule.locates(p, (0, 0)) and p.role != "constant"]
    if not chosen:
        known = [f"{p.path.rpartition('.')[0]}.*".lstrip(".") for p in params.values()]
        raise MxinitError(f"keep={glob!r} matches no parameter.{nearest(glob, known)}")
    return chosen


def keeps_everything(params: dict[str, Param], kept: Collection[str]) -> bool:
    """Whether no weight is left to initialize."""
    return bool(kept) and all(name in kept for name, p in params.items() if p.role == "weight")


def _learned(
    replica: Replica, batch: Batch, params: dict[str, Param], values: dict[str, NDArray]
) -> dict[str, str]:
    """The loaded or trained parameters, with the reason, except those that training has ruined."""
    kept = _not_drawn(params, values, replica.model.origins())
    diverged = _diverged_layers([params[name] for name in kept], values)
    kept = {name: why for name, why in kept.items() if _layer_key(params[name]) not in diverged}
    # A head that has diverged on its own says nothing against the backbone.
    heads = {_layer_key(params[node.weight]) for node in replica.graph.heads if node.weight}
    is_trained = Origin.STEPPED in kept.values()
    if is_trained and not (diverged <= heads and _passes_a_signal(replica, batch, kept)):
        kept = {name: why for name, why in kept.items() if why is Origin.GIVEN}
    return {name: _REASONS[origin] for name, origin in kept.items()}


def _not_drawn(
    params: dict[str, Param], values: dict[str, NDArray], origins: dict[str, Origin]
) -> dict[str, Origin]:
    """The parameters whose values no initializer has drawn, decided layer by layer."""
    layers: dict[Any, list[Param]] = defaultdict(list)
    for name, param in params.items():
        if name in values and param.role not in ("constant", "input"):
            layers[_layer_key(param)].append(param)
    kept: dict[str, Origin] = {}
    for layer in layers.values():
        kept.update(_kept_of(layer, origins))
    return kept


def _diverged_layers(params: list[Param], values: dict[str, NDArray]) -> set[Any]:
    """The keys of the layers in which training has left a value that is not finite."""
    updated = [p for p in params if p.trainable or p.role in RUNNING_ROLES]
    return {_layer_key(p) for p in updated if not _is_finite(values[p.name])}


def _layer_key(param: Param) -> Any:
    """A key for the parameter's layer. A norm layer shares that of the layer that feeds it."""
    if param.layer and param.layer.index is not None:
        return param.layer.index
    if param.layer and param.layer.weight:
        return param.layer.weight
    return re.sub(r"(weight|bias|gamma|beta|(running|moving)_(mean|var))$", "", param.name)


def _kept_of(layer: list[Param], origins: dict[str, Origin]) -> dict[str, Origin]:
    """The parameters of one layer that are kept, with their origin.

    Running statistics change without any training, so they are kept only along with others.
    """
    statistics = [p for p in layer if p.role in RUNNING_ROLES]
    held = [p for p in layer if origins[p.name] is not Origin.DRAWN and p not in statistics]
    if not held:
        return {}
    is_stepped = any(origins[param.name] is Origin.STEPPED for param in held)
    has_weight = any(param.role == "weight" for param in held)
    kept = layer if has_weight else held + statistics
    origin = Origin.STEPPED if is_stepped else Origin.GIVEN
    return {param.name: origin for param in kept}


def _is_finite(array: NDArray) -> bool:
    values = as_numpy(array)
    return not values.size or bool(np.isfinite([values.min(), values.max()]).all())


def _passes_a_signal(replica: Replica, batch: Batch, kept: Collection[str]) -> bool:
    """Whether the input of the last kept layers still differs from sample to sample."""
    layers = [node for node in replica.graph.flow if node.weight in kept]
    earlier = set(upstream(source for node in layers for source in node.sources))
    last_layers = set(layers) - earlier
    if not last_layers or not batch.is_varied:
        return True
    signals = _signals_read(replica, batch, kept, last_layers, earlier)
    entering = [_signal(x, batch.sample_axis) for x in arrays_in(batch.inputs)]
    nonzero = [signal for signal in entering if signal]
    least = _MIN_SIGNAL * min([1.0, *nonzero])
    return not signals or any(least < signal < np.inf for signal in signals)


def _signals_read(
    replica: Replica, batch: Batch, kept: Collection[str], layers: set[Node], earlier: set[Node]
) -> list[float]:
    """The signal that each of `layers` reads. The `earlier` layers that are new output noise."""
    axes = axes_of(replica.graph.flow, batch.sample_axis)
    signals = []
    rng = np.random.RandomState(0)

    def visit(node: Node, inputs: list[NDArray], run: Operator) -> list[NDArray]:
        outputs = run(inputs)
        if node in layers:
            read = next(x for x, source in zip(inputs, node.inputs) if source.carries_data)
            signals.append(_signal(read, axes[node.sources[0]][0]))
        if node.weight and node.weight not in kept and node in earlier:
            noise = rng.standard_normal(outputs[0].shape).astype(outputs[0].dtype)
            outputs[0] = classic(to_mxnet(noise, replica.ctx))
        return outputs

    real = replica.copies({name: x for name, x in replica.originals.items() if name in kept})
    with replica.using({**replica.weights, **real}):
        replica.run(batch, visit, own_loss=False)
    return signals


def _signal(array: NDArray, axis: int) -> float:
    """The std of `array` across the samples, which lie along `axis`."""
    if array.stype != "default" or array.ndim <= axis or array.shape[axis] < 2:
        return 1.0  # nothing speaks against it
    values = as_numpy(array)
    return standard_deviation(values - values.mean(axis=axis, keepdims=True, dtype=np.float64))


def keep_rules(
    params: dict[str, Param], kept: dict[str, str], has_positions: bool = True
) -> list[Rule]:
    """A few rules that keep just `kept`: by index, which fits an export too, or else by path."""
    if not kept:
        return []
    chosen = [param for name, param in params.items() if name in kept]
    others = [p for name, p in params.items() if name not in kept and p.role != "constant"]
    reasons = ", ".join(dict.fromkeys(kept.values()))
    why = f"{len(kept)} parameters keep their values ({reasons})"
    index = _index_selector(chosen, others) if has_positions else None
    if index is not None:
        return [Rule(Keep(), index=index, why=why)]
    first, *rest = _globs(chosen, others)
    rules = [Rule(Keep(), path=first, why=why)]
    rules += [Rule(Keep(), path=glob, why="") for glob in rest]
    return rules


def _index_selector(chosen: list[Param], others: list[Param]) -> int | list[int] | None:
    """The `index` of a rule that selects all of `chosen` and none of `others`, if there is one."""
    indices = {_index(param) for param in chosen}
    if None in indices or not indices.isdisjoint(map(_index, others)):
        return None
    first = min(indices)
    last = max(indices)
    if len(indices) != last - first + 1:
        return None
    return first if first == last else [first, last + 1]


def _globs(chosen: list[Param], others: list[Param]) -> list[str]:
    """Path globs that match all of `chosen` and none of `others`."""
    taken = []
    for param in others:
        taken += [path.lower() for path in param.paths or [param.name]]
    globs: list[str] = []
    for param in chosen:
        if not any(fnmatchcase(param.path, glob) for glob in globs):
            globs.append(_widest_glob(param.path, taken))
    return globs


def _index(param: Param) -> Any:
    return param.layer.index if param.layer else None


def _widest_glob(path: str, taken: Sequence[str]) -> str:
    """A glob for the shortest prefix of `path` that none of the `taken` paths has."""
    separator = r"\." if "." in path else "_"
    for match in re.finditer(separator, path):
        prefix = path[: match.end()]
        if not any(other.startswith(prefix.lower()) for other in taken):
            return escape(prefix) + "*"
    return escape(path)

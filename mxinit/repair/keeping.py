"""What a new start has to leave alone: frozen parameters, and a backbone."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from glob import escape
from typing import Any

import numpy as np

from ..errors import MxinitError, nearest
from ..initializers.constant import Keep
from ..model import Model
from ..model.arrays import as_numpy
from ..model.description import ROLE_VALUES, Param
from ..model.graph import Graph
from ..model.nodes import Node, upstream
from ..schemes.fresh import is_fresh
from ..schemes.rule import Rule


def kept_parameters(
    model: Model, params: dict[str, Param], graph: Graph, keep: Any
) -> dict[str, str]:
    """The names of the parameters to keep, each with the reason.

    `keep` is a list of path globs, or None to look for a backbone.
    """
    values = model.values()
    kept = {name: "frozen" for name, param in params.items() if param.frozen and name in values}
    if keep is None:
        return {**dict.fromkeys(_backbone(model, params, graph, values), "backbone"), **kept}
    if isinstance(keep, str):
        keep = [keep]
    if not isinstance(keep, (list, tuple)) or not all(isinstance(glob, str) for glob in keep):
        raise MxinitError(f"keep must be a list of path globs such as 'features.*', not {keep!r}")
    for glob in keep:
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


def _backbone(
    model: Model, params: dict[str, Param], graph: Graph, values: dict[str, Any]
) -> list[str]:
    """The layers that have learned and all that leads to them, if a new layer follows."""
    if not values:
        return []
    layers: dict[Any, list[Param]] = defaultdict(list)
    for param in params.values():
        if param.role not in ("constant", "input"):
            layers[_layer_key(param)].append(param)
    evidence = {key: _has_learned(model, layer, values) for key, layer in layers.items()}
    variables = {node.name: node for node in graph.nodes if node.is_param}

    def nodes(keys: Collection[Any]) -> set[Node]:
        return {variables[p.name] for key in keys for p in layers[key] if p.name in variables}

    def users(starts: set[Node]) -> list[Node]:
        made = starts | graph.downstream(starts).difference(graph.flow)
        return [node for node in graph.flow if not made.isdisjoint(node.inputs)]

    # Values beside a layer that nobody has even initialized were put there on purpose.
    partly_loaded = not model.is_deferred() and any(n not in values for n in variables)
    learned = [k for k, seen in evidence.items() if seen or (seen is None and partly_loaded)]
    new = [
        key
        for key, layer in layers.items()
        if key not in learned and any(p.role == "weight" and not p.frozen for p in layer)
    ]
    after = graph.downstream(nodes(learned))
    if not any(s in after for node in users(nodes(new)) for s in node.sources):
        return []
    before = set(upstream(users(nodes(learned))))
    leading = [k for k, seen in evidence.items() if seen is None and nodes([k]) & before]
    # A norm layer that never ran in training mode shows nothing, though it is part of the rest.
    leading += [k for k in layers if k not in new and nodes([k]) & before]
    return [p.name for key in learned + leading for p in layers[key] if p.name in values]


def _layer_key(param: Param) -> Any:
    """A weighted layer counts as one with the norm layer that it feeds."""
    if param.layer and param.layer.index is not None:
        return param.layer.index
    return re.sub(r"(weight|bias|gamma|beta|(running|moving)_(mean|var))$", "", param.name)


def _has_learned(model: Model, layer: list[Param], values: dict[str, Any]) -> bool | None:
    """True or False, or None for a layer with nothing to tell by but a weight that looks random."""
    if any(param.name not in values for param in layer if param.role == "weight"):
        return False
    held = [(p, as_numpy(values[p.name])) for p in layer if p.name in values]
    if not held or not all(np.isfinite([array.min(), array.max()]).all() for _, array in held):
        return False
    vectors = [(p, array) for p, array in held if p.role in ROLE_VALUES]
    if vectors:
        return not all(_is_as_initialized(param, array) for param, array in vectors)
    shaped = (_has_structure(array) for p, array in held if p.own_init is None)
    return any(model.was_updated(p.name) for p, _ in held) or any(shaped) or None


def _is_as_initialized(param: Param, vector: np.ndarray) -> bool:
    levels = np.unique(vector)
    if len(levels) <= min(2, vector.size // 2) or (levels == ROLE_VALUES[param.role]).all():
        return True  # a forget bias has two levels
    return is_fresh(vector) or (vector.size == 1 and param.own_init not in (None, "zeros", "ones"))


def _has_structure(weight: np.ndarray) -> bool:
    """Whether rows or columns differ more than those of independent draws would."""
    if weight.ndim < 2 or min(len(weight), weight[0].size) < 8:
        return False
    table = weight.reshape(len(weight), -1)[:4096, :4096].astype(np.float64)
    for values in (table, table**2):
        for axis in (0, 1):
            means = values.mean(axis=axis)
            chance = values.var() / values.shape[axis]
            if means.var() > chance * (1.5 + 10 / len(means) ** 0.5) > 0:
                return True
    return False


def keep_rules(params: dict[str, Param], kept: dict[str, str]) -> list[Rule]:
    """Few rules that keep just `kept`: by index, which fits an export too, or else by path."""
    others = [p for name, p in params.items() if name not in kept and p.role != "constant"]
    why = f"{len(kept)} parameters keep their values ({', '.join(dict.fromkeys(kept.values()))})"
    indices = {_index(params[name]) for name in kept}
    if kept and None not in indices and not indices & set(map(_index, others)):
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

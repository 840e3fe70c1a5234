"""The check that a layer's units say different things."""

from __future__ import annotations

import math

from ..recording.record import Recording, outputs_of
from ..recording.statistics import share_of_one_feature
from ..recording.trace import ParamStats
from ..replica import Replica
from ..replica.batch import Batch
from . import thresholds as limit
from .findings import ERROR, WARNING, Finding
from .signal import Route


def one_feature(replica: Replica, batch: Batch, own_loss: bool, seen: Recording) -> Finding | None:
    """Weights that lean one way, so that by the end all units follow a single feature.

    That alone is no fault: the input may have just one, and a trained net may need no more.
    """

    def leans(param: ParamStats) -> bool:
        by_chance = limit.LEAN_BY_CHANCE / math.sqrt(replica.weights[param.name].size)
        is_weight = replica.declared[param.name].role == "weight"
        return is_weight and abs(param.mean) > max(limit.MOST_LEAN, by_chance) * param.std > 0

    leaning = {param.layer: param for param in filter(leans, seen.trace.params)}
    nodes = {name: node for node, name in seen.names.items()}
    suspects = {}
    for route in (Route(names, seen.trace, True) for names in seen.trace.paths):
        first = next((leaning[x.name] for x in route.hidden if x.name in leaning), None)
        if first and route.body:
            suspects[nodes[route.body[-1].name]] = first
    outputs = outputs_of(replica, batch, own_loss, list(suspects)) if suspects else {}
    for end, values in outputs.items():
        param = suspects[end]
        share = share_of_one_feature(values, *seen.axes[end])
        if share > limit.MOST_OF_ONE_FEATURE:
            message = (
                f"{param.path} has a mean of {param.mean:.2g} beside a std of {param.std:.2g}, so "
                f"the units of {param.layer} all compute about the same sum. At {seen.names[end]}, "
                f"one feature makes up {share:.2%} of their variation. Start from weights with "
                "mean 0, such as Kaiming()."
            )
            severity = ERROR if share > limit.HOPELESS_ONE_FEATURE else WARNING
            return Finding("duplicate_units", severity, param.layer or param.path, share, message)
    return None

"""The checks of a run's course: the size of its updates, and what has become of its weights."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from statistics import median

from mxnet import gluon

from ...model.gluon import is_drawn
from ...recording.trace import ParamStats, Trace
from .. import thresholds as limit
from ..findings import ERROR, WARNING, Finding

#: For some steps, the median size of a weight's update, over the size of that weight.
Updates = Sequence[tuple[int, float]]


def large_updates(updates: Updates, layer: str, has_gone_wrong: bool) -> Finding | None:
    """Steps that are far too large; or too large, in a run whose loss or layers have gone wrong."""
    largest = max((size for _, size in updates), default=0)
    if largest <= (limit.MAX_UPDATE if has_gone_wrong else limit.WILD_UPDATE):
        return None
    step = next(step for step, size in updates if size > min(largest / 2, limit.WILD_UPDATE))
    message = (
        f"One step has changed the weights by up to {largest:.2g} of their size, where about "
        f"{limit.HEALTHY_UPDATE:g} is usual. Start again, at a tenth of the learning rate."
    )
    severity = ERROR if has_gone_wrong else WARNING
    return Finding("rate_too_high", severity, layer, largest, message, step)


def small_updates(updates: Updates, layer: str, has_stalled: bool) -> Finding | None:
    """Steps that are far too small; or small, in a run that has had time to learn."""
    largest = max((size for _, size in updates), default=0)
    if len(updates) < 2 or largest > (limit.SLOW_UPDATE if has_stalled else limit.MIN_UPDATE):
        return None
    message = (
        f"A step changes the weights by at most {largest:.2g} of their size, where about "
        f"{limit.HEALTHY_UPDATE:g} is usual. Use about "
        f"{limit.HEALTHY_UPDATE / (largest or 1e-8):.0e} times the learning rate, or check its "
        "schedule and the batch size given to trainer.step."
    )
    severity = WARNING if largest > limit.MIN_UPDATE else ERROR
    return Finding("rate_too_low", severity, layer, largest, message, updates[0][0])


def decayed(before: Trace, after: Trace) -> Finding | None:
    """Weights that have shrunk all over the net. Call this only for a run that does not learn."""
    sizes = {p.name: p.std for p in before.params if p.trainable and p.std and p.role == "weight"}
    shares = [param.std / sizes[param.name] for param in after.params if param.name in sizes]
    if not (shares and 1 - median(shares) > limit.MAX_SHRINKAGE):
        return None
    message = (
        f"The net does not learn, and its weights have shrunk to {median(shares):.2g} of their "
        "size. Weight decay, or a penalty in the loss, outweighs their gradients: lower it."
    )
    layer = after.layers[0].name
    return Finding("no_learning", ERROR, layer, median(shares), message, before.step)


def runaway(first: Trace, last: Trace, updates: Updates) -> Finding | None:
    """A layer whose output has grown without bound, and still does."""
    if not updates or updates[-1][1] <= limit.MAX_UPDATE:
        return None
    for before, now in zip(first.layers, last.layers):
        if now.std > max(limit.HOPELESS_GROWTH, 1000 * before.std):
            message = (
                f"{now.name} has grown from {before.std:.2g} to {now.std:.2g}, and goes on "
                "growing. Check the sign of a custom gradient, or lower the learning rate."
            )
            return Finding("exploding_signal", ERROR, now.name, now.std, message, last.step)
    return None


def idle_weights(first: Trace, last: Trace, updates: Updates) -> Finding | None:
    """Weights that have a gradient, but have not changed between the two traces."""
    weights = [param for param in last.params if param.grad_norm and param.role == "weight"]
    idle = _unchanged(weights, first)
    others_move = any(size > limit.MIN_UPDATE for _, size in updates)
    if len(updates) < 2 or not idle or not (others_move or idle == weights):
        return None
    heads = _of_last_layers(idle, last)
    named = (heads or idle)[0]
    message = (
        f"{named.path} has a gradient, but has not changed since step {first.step}. Check that "
        "the Trainer has it, that trainer.step runs, and that the learning rate is not 0. If it "
        "is meant to stay, grad_req='null' saves the time for its gradient."
    )
    severity = ERROR if idle == weights or heads else WARNING
    layer = named.layer or named.path
    return Finding("no_gradient", severity, layer, len(idle), message, first.step)


def _unchanged(params: list[ParamStats], earlier: Trace) -> list[ParamStats]:
    before = {param.name: (param.mean, param.std) for param in earlier.params}
    return [param for param in params if before.get(param.name) == (param.mean, param.std)]


def _of_last_layers(params: list[ParamStats], trace: Trace) -> list[ParamStats]:
    return [param for param in params if param.layer and trace[param.layer].is_head]


def unregistered_layers(foreign: Collection[gluon.Parameter], step: int | None) -> Finding | None:
    """Layers that get a gradient but no update, because they are not children of the net."""
    has_gradient = (p for p in foreign if p._data and p._data[0]._fresh_grad and not p._trainer)
    names = sorted(param.name for param in has_gradient if is_drawn(param))
    if not names:
        return None
    message = (
        f"{names[-1]} gets a gradient and no update, as the net does not hold its layer as a "
        "child, so that collect_params misses it. Keep layers in an nn.Sequential, and not in a "
        "list or a dict, or call register_child."
    )
    return Finding("no_gradient", ERROR, names[-1], len(names), message, step)

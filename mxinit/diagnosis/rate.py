"""The check of the learning rate."""

from __future__ import annotations

import math

from ..training.trials import Trial, notches
from . import thresholds as limit
from .attempts import learns_in_a_hurry, learns_in_time
from .batch_trials import BatchTrials, is_wild
from .findings import ERROR, WARNING, Finding


def learning_rate(trials: BatchTrials, layer: str) -> Finding | None:
    """A rate at which the loss diverges or stalls, when another one makes it fall."""
    given = trials.given
    drop = (given.losses[0] - given.score()) / (abs(given.losses[0]) or 1)
    is_high = is_wild(given, limit.SMALL_SPIKE)
    # A small step lowers the loss in proportion to the rate, which says how far to go.
    factor = limit.HEALTHY_DROP / max(drop, 1e-7)
    if trials.falls(given) or not (is_high or factor > limit.RATE_TOO_LOW / 2):
        return None
    way, jump = (-1, 2) if is_high else (1, min(round(2 * math.log10(factor)), 10))
    rate = given.rate or 1e-9
    tried: list[Trial] = []
    # A usual rate is seldom far too low, so some steps are saved for the start.
    most = math.inf if is_high or trials.is_slow else 2
    while trials.has_room() and len(tried) < most and not any(map(trials.falls, tried)):
        rate = notches(rate, way * jump)
        tried.append(trials.at(rate))
        way, jump = (-1, 1 + is_high) if tried[-1].diverges else (way, 2)
    working = next(filter(trials.falls, tried), None)
    if not working:
        return None
    if working.rate < given.rate and trials.has_room():  # the first that works is on the edge
        working = min(working, trials.at(notches(working.rate, -2)), key=Trial.score)
    return rate_beside(working, trials, layer)


def rate_beside(working: Trial, trials: BatchTrials, layer: str) -> Finding | None:
    """What is wrong with the given rate, at which the loss did not fall as it does in `working`."""
    given, first = trials.given, trials.given.losses[0]
    remedy = f"At {working.rate:g} it falls to {working.score():.3g}: use about that rate."
    if working.rate < given.rate:
        # A run can outlive a spike.
        is_fatal = is_wild(given) and not learns_in_time(trials, given, limit.LEAST_USE)
        message = (
            f"At a rate of {given.rate:g}, the loss goes from {first:.3g} to "
            f"{given.losses[-1]:.3g} in {len(given.losses)} steps. {remedy}"
        )
        severity = ERROR if is_fatal else WARNING
        return Finding("rate_too_high", severity, layer, working.rate, message)
    factor = working.rate / (given.rate or 1e-30)
    if factor < limit.RATE_TOO_LOW or trials.warm_up:
        return None
    message = (
        f"At a rate of {given.rate:g}, the loss stays at {given.losses[-1]:.3g} for "
        f"{len(given.losses)} steps. {remedy}"
    )
    is_fatal = factor >= limit.RATE_FAR_TOO_LOW
    if is_fatal and not trials.is_slow:  # it may only be on a plateau
        is_fatal = not learns_in_a_hurry(trials, given, limit.NO_USE)
    severity = ERROR if is_fatal else WARNING
    return Finding("rate_too_low", severity, layer, working.rate, message)

"""How the steps of the trials are spent, so that a doubtful start gets a fair chance to learn."""

from __future__ import annotations

from ..training.trials import Trial, notches, set_rate
from . import thresholds as limit
from .batch_trials import BatchTrials, is_wild


def first_that_learns(trials: BatchTrials, least_use: float) -> Trial | None:
    """The given trial or, if its rate keeps it from learning, one at a fairer rate."""
    given = trials.given
    if trials.learns(given, least_use):
        return given
    for rate in _fairer_rates(trials):
        if not trials.has_room():
            return None
        trial = trials.begin(rate, scheduled=False)
        if trials.learns(trial, least_use):
            return trial
        # The steps that are left go to a given run that may yet outlive its spike.
        is_the_best_hope = given.has_exploded or rate >= given.rate
        if is_the_best_hope and not _is_wrecked(trials, trial):
            return trial if learns_in_a_hurry(trials, trial, least_use) else None
        trial.training = None
    trial = second_chance(trials) or given
    return trial if learns_in_a_hurry(trials, trial, least_use) else None


def second_chance(trials: BatchTrials) -> Trial | None:
    """Another trial, if the given one has died. A few unlucky first steps can do that."""
    return trials.on_other_samples() if trials.has_room() and trials.is_dead(trials.given) else None


def _fairer_rates(trials: BatchTrials) -> list[float]:
    given = trials.given
    if not _is_wrecked(trials, given):
        return [max(trials.usual_rate, given.rate)] * trials.is_slow
    first = min(notches(trials.usual_rate, 2), notches(given.rate, -2))
    return [first] + [notches(first, count) for count in (-2, -4, -6)] * given.has_exploded


def _is_wrecked(trials: BatchTrials, trial: Trial) -> bool:
    return trial.has_exploded or (is_wild(trial) and not trials.use(trial) > limit.LEAST_USE)


def learns_in_time(trials: BatchTrials, trial: Trial, least_use: float) -> bool:
    """Go on with `trial` until it learns, diverges, or the budget ends."""
    while not trials.learns(trial, least_use):
        if trial.has_exploded or not trials.has_room():
            return False
        trials.go_on(trial)
    return True


def learns_in_a_hurry(trials: BatchTrials, trial: Trial, least_use: float) -> bool:
    """On a plateau, a higher rate takes the same path in fewer steps."""
    assert trial.training
    optimizer = trial.training.optimizer
    if trials.is_like_a_run and not is_wild(trial) and abs(trials.use(trial)) < limit.PLATEAU_USE:
        hurried = min(limit.HURRY * trial.rate, limit.MOST_HURRIED_RATE)
        set_rate(optimizer, max(hurried, trial.rate))
        while trials.has_room() and not trial.has_exploded and trials.use(trial) < limit.NO_USE:
            trials.go_on(trial)
        set_rate(optimizer, trial.rate)
        if trials.learns(trial, limit.NO_USE):
            trials.off_the_plateau.append(trial)
    return learns_in_time(trials, trial, least_use)

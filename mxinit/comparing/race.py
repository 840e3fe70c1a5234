"""Successive halving over pairs of an initialization and a learning rate (Karnin et al. 2013)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from ..errors import MxinitError, cause
from ..training.trials import FEW_STEPS, Trial, search_rate, shifted_rate
from .comparison import Candidate

#: Each round keeps a third of the pairs.
REDUCTION = 3
#: The learning rates that a search usually tries: three a factor of ten apart, and two between.
RATES_PER_SEARCH = 5
_MIN_MARGIN = 0.01  # of the user's own score


class Runner(Protocol):
    """What trains the trials."""

    def advance(self, trial: Trial, steps: int) -> int:
        """Take a trial on to `steps`, from its `state` or else anew. Returns the steps taken."""

    def round_length(self, steps: int, is_last: bool) -> int:
        """The number of steps near `steps` after which trials can be scored."""


@dataclass(frozen=True)
class Entry:
    """The user's own initialization and learning rate."""

    name: str
    rate: float


def count_rounds(pairs: int) -> int:
    """The number of rounds after which about one of `pairs` is left."""
    return max(round(math.log(pairs, REDUCTION)), 1)


class Race:
    """Each round spends an equal share of the budget, evenly over the pairs that are left.

    Without `rates`, the first round searches for them from `usual_rate`. The user's `own` pair runs
    through all rounds as the reference, and is beaten only by more than the noise.
    """

    def __init__(
        self,
        runner: Runner,
        names: Sequence[str],
        rates: Sequence[float],
        usual_rate: float,
        own: Entry | None,
    ) -> None:
        self.trials: dict[tuple[str, float], Trial] = {}
        #: Why an initialization could not be trained at all.
        self.errors: dict[str, str] = {}
        #: The steps after which each round was scored.
        self.rounds: list[int] = []
        self.used = 0
        self._runner = runner
        self._names = names
        self._rates = rates
        self._usual_rate = usual_rate
        self._own = own
        self._budget = 0

    @property
    def own(self) -> Trial | None:
        """The trial of the user's own pair."""
        return self.trials.get((self._own.name, self._own.rate)) if self._own else None

    def run(self, budget: int) -> Trial | None:
        """The winner, or None if every trial fails."""
        self._budget = budget
        pairs = len(self._names) * (len(self._rates) or RATES_PER_SEARCH)
        rounds = count_rounds(pairs)
        steps = self._runner.round_length(max(budget // rounds // pairs, 1), rounds == 1)
        self._first_round(steps)
        leaders = self._ranked(list(self.trials.values()), steps)
        for rounds_left in range(rounds - 1, 0, -1):
            survivors = leaders[: max(math.ceil(len(leaders) / REDUCTION), 2)]
            if self.own and self.own not in survivors:
                survivors.append(self.own)
            steps = self._next_length(survivors, steps, rounds_left)
            # Trials that still have their state go first, before the runner drops it.
            for trial in sorted(survivors, key=lambda trial: not trial.state):
                self._advance(trial, steps)
            leaders = self._ranked(survivors, steps)
        if self.own in leaders and not self._beats_own(leaders[0], steps):
            return self.own
        return leaders[0] if leaders else None

    def _first_round(self, steps: int) -> None:
        if self._own:
            self._enter(self._own.name, steps, self._own.rate)
        searches = {}
        for name in self._names:
            for rate in self._rates:
                self._enter(name, steps, rate)
            if not self._rates:
                trial_at = partial(self._enter, name, steps)
                searches[name] = search_rate(trial_at, self._usual_rate, steps)
        for name, best in searches.items():
            if best:
                self._enter(name, steps, shifted_rate(best, -1))
                self._enter(name, steps, shifted_rate(best, 1))

    def _next_length(self, survivors: list[Trial], steps: int, rounds_left: int) -> int:
        """The steps that the survivors can reach with the budget of the next round."""
        share = (self._budget - self.used) // rounds_left
        taken = sum(min(len(trial.losses), steps) for trial in survivors if trial.state)
        longer = (share + taken) // max(len(survivors), 1)
        return max(self._runner.round_length(max(longer, steps), rounds_left == 1), steps)

    def _enter(self, name: str, steps: int, rate: float) -> Trial | None:
        """The pair after `steps`, if it can be trained and the budget allows that."""
        trial = self.trials.get((name, rate))
        if trial:
            return trial
        is_new = all(other.name != name for other in self.trials.values())
        if name in self.errors or (self.used + steps > self._budget and not is_new):
            return None
        trial = Trial(name, rate)
        self.trials[name, rate] = trial
        self._advance(trial, steps)
        if trial.error and is_new:
            self.errors[name] = trial.error
            del self.trials[name, rate]
            return None
        return trial

    def _advance(self, trial: Trial, steps: int) -> None:
        if trial.has_ended or len(trial.losses) >= steps:
            return
        try:
            self.used += self._runner.advance(trial, steps)
        except Exception as error:  # the user's initializer, or their script, may raise anything
            trial.error = str(error) if isinstance(error, MxinitError) else cause(error)

    def _ranked(self, trials: list[Trial], steps: int) -> list[Trial]:
        """Note a round of `steps`, and return the trials that have completed it, best first."""
        if steps not in self.rounds:
            self.rounds.append(steps)
        sound = [trial for trial in trials if not trial.error and trial.score(steps) < math.inf]
        return sorted(sound, key=lambda trial: trial.score(steps))

    def _beats_own(self, trial: Trial, steps: int) -> bool:
        """Whether the lead is over two standard errors, on the batches that both have seen."""
        assert self.own
        leads = np.subtract(self.own.unseen(steps), trial.unseen(steps))
        noise = 2 * leads.std() / math.sqrt(len(leads) - 1) if len(leads) > 1 else 0
        drop = abs(self.own.losses[0] - trial.score(steps))  # a loss may have any offset
        margin = _MIN_MARGIN * min(abs(self.own.score(steps)), drop)
        return bool(leads.mean() > max(noise, margin))

    def standing(self, trial: Trial) -> tuple[int, float]:
        """A key that puts first the trials that have come furthest, and of those the best."""
        steps = self._last_round_of(trial)
        score = trial.score(steps) if steps else math.inf
        return -steps, score

    def _last_round_of(self, trial: Trial) -> int:
        return max((steps for steps in self.rounds if trial.score(steps) < math.inf), default=0)

    def rows(self, inits: dict[str, Any], winner: Trial | None) -> list[Candidate]:
        """Each initialization at its best learning rate, best first."""
        best: dict[str, Trial | None] = {}
        for name in inits:
            trials = [t for t in self.trials.values() if t.name == name and self._last_round_of(t)]
            if winner in trials:
                best[name] = winner
            else:
                best[name] = min(trials, key=self.standing, default=None)

        def rank(name: str) -> tuple[Any, ...]:
            """The winner, then the others by standing, then the diverged, then the failed."""
            trial = best[name]
            if not trial:
                return 2, name in self.errors
            group = 0 if trial is winner else 1
            return (group, *self.standing(trial))

        return [self.row(name, inits[name], best[name]) for name in sorted(inits, key=rank)]

    def row(self, name: str, init: Any, trial: Trial | None) -> Candidate:
        """The row of an initialization, for one of its trials."""
        trials = sorted((t for t in self.trials.values() if t.name == name), key=lambda t: t.rate)
        rate = trial.rate if trial else 0
        diverging = (t.rate for t in trials if t.has_blown_up and t.rate > rate)
        common: dict[str, Any] = {
            "diverges_from": next(diverging, None),
            "curves": {t.rate: tuple(t.losses) for t in trials if t.losses},
            "error": self.errors.get(name),
        }
        steps = self._last_round_of(trial) if trial else 0
        if not trial or not steps:
            return Candidate(name, init, **common)
        return Candidate(
            name,
            init,
            rate=trial.rate,
            loss=float(np.mean(trial.latest(steps))),
            steps=steps,
            unseen_loss=trial.score(steps),
            scores={at: trial.score(at) for at in self.rounds if at <= steps},
            **common,
        )

    def notes(self) -> list[str]:
        """What the reader should know about the race."""
        crashes = {f"{t.name} at {t.rate:g}": t.error for t in self.trials.values() if t.error}
        notes = [f"{pair} failed: {error}" for pair, error in list(crashes.items())[:3]]
        if len(self.rounds) > 1 and self.rounds[0] < FEW_STEPS:
            notes.append(
                "Some candidates were dropped after very few steps. Raise steps to be sure."
            )
        return notes

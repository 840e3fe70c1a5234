"""Spend a budget of steps on pairs of a start and a rate, more on those that do well."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ..training.trials import FEW_STEPS, Trial, climb
from .comparison import Candidate

# The first two rounds' shares of the budget, and the third's of what is left for the last two.
_SHARES = (0.24, 0.36, 0.55)
_RATES_PER_START, _STARTS_IN_ROUND_TWO, _PAIRS_IN_ROUND_THREE = 3.6, 3, 3
_EDGE = 0.05  # the handicap of a rate next to one that explodes, as a share of the drop in loss


class Race:
    """Successive halving. Without `rates`, each round also climbs along the rates from `usual`.

    `advance` takes a trial on to a number of steps, from where it is if it has a `state`, and
    otherwise from its start. It says whether the start can be trained, and may lower `longest`.
    The user's `own` pair loses only by more than the noise.
    """

    def __init__(
        self,
        names: Sequence[str],
        rates: Sequence[float],
        usual: float,
        own: tuple[str, float] | None,
        advance: Callable[[Trial, int], bool],
    ) -> None:
        self.trials: dict[tuple[str, float], Trial] = {}
        self._names, self._rates, self._usual, self._own = names, rates, usual, own
        self._run, self.used, self._budget, self.longest = advance, 0, 0, 0

    def run(self, budget: int, longest: int) -> Trial | None:
        """The winner, or None if every trial fails."""
        names, rates, self._budget, self.longest = self._names, self._rates, budget, longest
        pairs = len(names) * (len(rates) or _RATES_PER_START)
        steps = max(int(_SHARES[0] * budget / pairs), 1)
        for name, rate in [*filter(None, [self._own]), *((n, r) for n in names for r in rates)]:
            self._trial(name, steps, rate)
        steps = min(steps, self.longest)
        for name in names if not rates else ():
            climb(partial(self._trial, name, steps), self._usual, 2, steps)
        leaders = self._ranking(steps)

        if rates:
            chosen = leaders[: max(3 * _STARTS_IN_ROUND_TWO, len(leaders) // 3)]
            steps = max(int(_SHARES[1] * budget / max(len(chosen), 3)), steps + 1)
            self._go_on(chosen, leaders, min(steps, self.longest))
        else:
            best = {trial.name: trial for trial in reversed(leaders)}
            order = list(dict.fromkeys(trial.name for trial in leaders))[:_STARTS_IN_ROUND_TWO]
            if names[0] in best and names[0] not in order:  # a careful start may begin slowly
                order[-1] = names[0]
            steps = max(int(_SHARES[1] * budget / (3 * len(order) or 1)), steps + 1)
            self._go_on([], leaders, min(steps, self.longest))
            steps = min(steps, self.longest)
            for name in order:
                climb(partial(self._trial, name, steps), best[name].rate, 1, steps)
        steps = min(steps, self.longest)
        leaders = self._ranking(steps) or leaders

        for count, share in ((_PAIRS_IN_ROUND_THREE, _SHARES[2]), (2, 1)):
            chosen = self._with_own(leaders[:count], leaders)
            restarts = sum(len(trial.losses) for trial in chosen if not trial.state)
            more = int(share * (budget - self.used - restarts) / (len(chosen) or 1))
            if more > 0 and steps < self.longest:
                steps = min(steps + more, self.longest)
                self._go_on(chosen, leaders, steps)
                steps = min(steps, self.longest)
                leaders = self._ranking(steps) + [t for t in leaders if t not in chosen]
        return next((trial for trial in leaders if not trial.has_exploded), None)

    def _with_own(self, chosen: list[Trial], leaders: list[Trial]) -> list[Trial]:
        """The user's pair goes on with the leaders, unless it has less than half of their gain."""
        own = self.trials.get(self._own) if self._own else None
        if own is None or own in chosen or own not in leaders:
            return chosen
        halfway = (own.losses[0] + leaders[0].score()) / 2
        return [*chosen, own] if own.score() < halfway else chosen

    def _go_on(self, chosen: list[Trial], leaders: list[Trial], steps: int) -> None:
        for trial in self._with_own(chosen, leaders):
            self._trial(trial.name, steps, trial.rate)

    def _trial(self, name: str, steps: int, rate: float) -> Trial | None:
        """The pair after `steps`, if the budget allows that."""
        trial, steps = self.trials.get((name, rate)) or Trial(name, rate), min(steps, self.longest)
        if trial.losses and (trial.has_exploded or len(trial.losses) >= steps):
            return trial
        done = len(trial.losses) if trial.state else 0
        if steps - done > self._budget - self.used:
            return None
        self.trials[name, rate] = trial
        if not self._run(trial, steps) or not trial.losses:
            del self.trials[name, rate]
            return None
        self.used += len(trial.losses) - done
        return trial

    def _ranking(self, steps: int) -> list[Trial]:
        """The trials that have had `steps`, best first.

        Among those within the noise of the best, the user's own comes first, then the first start.
        """
        ranked = [trial for trial in self.trials.values() if trial.score(steps) < math.inf]
        if not ranked:
            return []
        least = min(trial.score(steps) for trial in ranked)
        drop = max(min(trial.losses[0] for trial in ranked) - least, 0)
        handicap = _EDGE * min(drop, 4 * abs(least))  # near zero, the drop would dwarf the loss
        ranked.sort(key=lambda t: t.score(steps) + handicap * self._is_on_the_edge(t))
        tied = [t for t in ranked if t is ranked[0] or _is_tied(t, ranked[0], steps, drop)]
        tied = [trial for trial in tied if trial is ranked[0] or not self._is_on_the_edge(trial)]
        winner = min(tied, key=lambda t: ((t.name, t.rate) != self._own, t.name != self._names[0]))
        return [winner, *(trial for trial in ranked if trial is not winner)]

    def _is_on_the_edge(self, trial: Trial) -> bool:
        """Whether the next rate up has exploded. With other draws, this one may explode too."""
        others = (t for t in self.trials.values() if t.name == trial.name and t.has_exploded)
        is_own = (trial.name, trial.rate) == self._own
        return not is_own and any(trial.rate < other.rate < 3.5 * trial.rate for other in others)

    def outlook(self, trial: Trial) -> tuple[bool, int, float]:
        """A key that puts the trials first that are likeliest to go on."""
        return trial.has_exploded, -len(trial.losses), trial.score()

    def rows(
        self, inits: dict[str, object], errors: dict[str, str], winner: Trial | None
    ) -> list[Candidate]:
        """Each start at its best rate, best first."""
        rows = []
        for name, init in inits.items():
            trials = sorted(
                (t for t in self.trials.values() if t.name == name), key=lambda t: t.rate
            )
            sound = (trial for trial in trials if not trial.diverges)
            best = winner if winner in trials else min(sound, key=self.outlook, default=None)
            above = (t.rate for t in trials if t.diverges and t.rate > (best.rate if best else 0))
            rows.append(
                Candidate(
                    name,
                    init,
                    rate=best.rate if best else None,
                    loss=float(np.mean(best.latest())) if best else None,
                    steps=len(best.losses) if best else 0,
                    diverges_from=next(above, None),
                    curves={trial.rate: tuple(trial.losses) for trial in trials},
                    error=errors.get(name),
                    unseen_loss=best.score() if best else None,
                )
            )
        first = winner.name if winner else None
        return sorted(
            rows, key=lambda r: (r.name != first, bool(r.error), -r.steps, r.unseen_loss or 0)
        )

    def notes(self, rows: list[Candidate]) -> list[str]:
        """What the reader should know about the race."""
        is_hasty = any(0 < row.steps < FEW_STEPS for row in rows)
        return (
            ["Some starts were dropped after very few steps. Raise steps to be sure."]
            if is_hasty
            else []
        )


def _is_tied(trial: Trial, best: Trial, steps: int, drop: float) -> bool:
    """Whether the gap is within two standard errors over the batches, which both have seen."""
    gaps = np.subtract(trial.unseen(steps), best.unseen(steps))
    noise = 2 * gaps.std() / math.sqrt(len(gaps) - 1) if len(gaps) > 1 else 0
    return bool(gaps.mean() <= max(noise, 0.01 * min(drop, abs(best.score(steps)))))

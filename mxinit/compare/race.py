"""Spend a budget of steps on pairs of a start and a rate, more on those that do well."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ..training.trials import Trial, notches

# The first two rounds' shares of the budget, and the third's of what is left for the last two.
_SHARES = (0.24, 0.36, 0.55)
_RATES_PER_START, _STARTS_IN_ROUND_TWO, _PAIRS_IN_ROUND_THREE = 3.6, 3, 3
_TIE, _EDGE = 0.02, 0.05  # shares of the drop in loss: a tie, and the handicap of a risky rate

# Runs a trial until it has had a number of steps. Returns whether the budget allowed that.
Advance = Callable[[Trial, int], bool]


class Race:
    """Successive halving. Without `rates`, each round also climbs along the rates."""

    def __init__(
        self, names: Sequence[str], rates: Sequence[float], usual: float, advance: Advance
    ) -> None:
        self.trials: dict[tuple[str, float], Trial] = {}
        self._names, self._rates, self._usual, self._advance = names, rates, usual, advance

    def run(self, budget: int, left: Callable[[], int]) -> Trial | None:
        """The winner, or None if every trial fails."""
        names, rates = self._names, self._rates
        pairs = len(names) * (len(rates) or _RATES_PER_START)
        steps = max(int(_SHARES[0] * budget / pairs), 1)
        for name in names:
            for rate in rates:
                self._score(name, rate, steps)
            if not rates:
                self._climb(name, notches(self._usual, 0), 2, steps)
        leaders = self.ranking(steps)

        if rates:
            chosen = leaders[: max(3 * _STARTS_IN_ROUND_TWO, len(leaders) // 3)]
            steps = max(int(_SHARES[1] * budget / max(len(chosen), 3)), steps + 1)
            for trial in chosen:
                self._advance(trial, steps)
        else:
            best = {trial.name: trial for trial in reversed(leaders)}
            order = list(dict.fromkeys(trial.name for trial in leaders))[:_STARTS_IN_ROUND_TWO]
            if names[0] in best and names[0] not in order:  # a careful start may begin slowly
                order[-1] = names[0]
            steps = max(int(_SHARES[1] * budget / (3 * len(order) or 1)), steps + 1)
            for name in order:
                self._climb(name, best[name].rate, 1, steps)
        leaders = self.ranking(steps) or leaders

        for count, share in ((_PAIRS_IN_ROUND_THREE, _SHARES[2]), (2, 1)):
            if leaders and not rates:  # with more steps, the best rate may have moved to an end
                self._climb(leaders[0].name, leaders[0].rate, 1, steps, skip_known=True)
                leaders = self.ranking(steps) or leaders
            chosen = leaders[:count]
            restarts = sum(len(trial.losses) for trial in chosen if not trial.training)
            more = int(share * (left() - restarts) / (len(chosen) or 1))
            if more > 0:
                steps += more
                for trial in chosen:
                    self._advance(trial, steps)
                leaders = self.ranking(steps) + leaders[count:]
        return next((trial for trial in leaders if not trial.has_exploded), None)

    def _score(self, name: str, rate: float, steps: int) -> float:
        trial = self.trials.setdefault((name, rate), Trial(name, rate))
        if not self._advance(trial, steps) and not trial.losses:
            del self.trials[name, rate]
            return math.nan
        return trial.score(steps)

    def _climb(
        self, name: str, rate: float, stride: int, steps: int, skip_known: bool = False
    ) -> None:
        """Try rates around `rate`, and further out for as long as the loss improves there."""
        scores = {0: self._score(name, rate, steps)}
        for place in (-stride, stride):  # one that has lost in an earlier round is not run again
            if skip_known and (name, notches(rate, place)) in self.trials:
                scores[place] = math.inf
        for _ in range(12):
            if any(map(math.isnan, scores.values())):
                return
            best, low, high = min(scores, key=scores.__getitem__), min(scores), max(scores)
            trial = self.trials[name, notches(rate, best)]
            if trial.diverges or (best == low and best < high):
                place = low - stride
            elif best == high:
                place = high + stride
            else:
                return
            if abs(place) > 20:
                return
            scores[place] = self._score(name, notches(rate, place), steps)

    def ranking(self, steps: int) -> list[Trial]:
        """The trials that have had `steps`, best first.

        Among those as good as the best, the first start comes first, and then the lower rate.
        """
        ranked = [t for t in self.trials.values() if t.losses and t.score(steps) < math.inf]
        if not ranked:
            return []
        drop = max(min(t.losses[0] for t in ranked) - min(t.score(steps) for t in ranked), 0)
        scores = {t: t.score(steps) + _EDGE * drop * self._is_on_the_edge(t) for t in ranked}
        ranked.sort(key=scores.__getitem__)
        tied = [trial for trial in ranked if scores[trial] <= scores[ranked[0]] + _TIE * drop]
        winner = min(tied, key=lambda trial: (trial.name != self._names[0], trial.rate))
        return [winner, *(trial for trial in ranked if trial is not winner)]

    def _is_on_the_edge(self, trial: Trial) -> bool:
        """Whether the next rate up has exploded. With other draws, this one may explode too."""
        return any(
            name == trial.name
            and 1 < rate / trial.rate < 3.5
            and other.losses
            and other.has_exploded
            for (name, rate), other in self.trials.items()
        )

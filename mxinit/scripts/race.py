"""Race initializers and factors on the learning rate, with the user's script as the trial."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from typing import Any

from ..comparing.candidates import AS_IT_IS, SUGGESTED
from ..comparing.comparison import Candidate, Comparison
from ..comparing.race import RATES_PER_SEARCH, REDUCTION, Entry, Race, count_rounds
from ..errors import MxinitError, located
from ..initializers.constant import Keep
from ..initializers.variance import Kaiming, Xavier
from ..progress import progress
from ..schemes.scheme import Scheme
from ..training.baseline import learns
from ..training.trials import Trial
from .trials import Script, TrialResult

#: A candidate has to beat what the script as it stands reaches in this many times the steps.
_HEAD_START = 2
_MIN_NEW_STEPS = 40  # before the samples recur, for the loss on them to tell anything
_OPTIONS = (
    "pass --maximize REGEX or --minimize REGEX, whose group is a validation figure that it prints"
)


@dataclass(frozen=True)
class Figure:
    """A number that the script prints. Times `sign`, less is better."""

    pattern: re.Pattern[str]
    sign: int

    @classmethod
    def of(cls, maximize: str | None, minimize: str | None) -> Figure | None:
        """From the command's options."""
        text = minimize if maximize is None else maximize
        if text is None:
            return None
        try:
            pattern = re.compile(text)
        except re.error as error:
            raise MxinitError(f"{text!r} is not a regular expression: {error}") from None
        if pattern.groups != 1:
            raise MxinitError(f"{text!r} needs one group, around the number, as in 'acc=([\\d.]+)'")
        return cls(pattern, 1 if maximize is None else -1)


class ScriptRace:
    """`inits` race the script's own initializer. By default: `suggest`'s, Xavier and Kaiming.

    A round is scored by the script's `figure` once it has reported that. Until then, and without
    one, it is scored by the loss during the first epoch, where all samples are new.
    """

    def __init__(self, script: Script, inits: dict[str, Any], figure: Figure | None) -> None:
        self._script = script
        self._figure = figure
        self._pattern = figure.pattern if figure else None
        self._named_by_user = list(inits)
        self._inits = inits or {SUGGESTED: None, "Xavier": Xavier(), "Kaiming": Kaiming()}
        self._inits[AS_IT_IS] = Scheme(default=Keep())
        self._results: dict[Trial, TrialResult] = {}
        self._by_training_loss = False
        #: The script's own, if it has one.
        self.learning_rate: float | None = None

    def run(self, budget: int) -> Comparison:
        """The result of about `budget` steps in all."""
        with progress(budget, "compare") as self._bar:
            with located("the script as it stands cannot be compared"):
                self._own = self._run_own(budget)
            self.learning_rate = self._own.learning_rate
            self._by_training_loss = not self._figure and self._own.new_steps < _MIN_NEW_STEPS
            names = list(self._inits)
            if self._by_training_loss and self._own.gain is not None and learns(self._own.gain):
                names = [AS_IT_IS]
                self._refuse_unusable_configs()
            rates = [1.0] if names == [AS_IT_IS] or not self.learning_rate else []
            race = Race(self, names, rates, 1, Entry(AS_IT_IS, 1))
            winner = race.run(max(budget - len(self._own.losses), budget // 2))
        return self._comparison(race, winner, names)

    def _refuse_unusable_configs(self) -> None:
        """Take one step from each of the user's configs, where they will not be raced."""
        for name in self._named_by_user:
            with located(name):
                self._script.trial(self._initializer(name), 1, 1)

    def _run_own(self, budget: int) -> TrialResult:
        """One run serves all rounds. It shows when the script reports, and when samples recur."""
        rounds = count_rounds(len(self._inits) * RATES_PER_SEARCH)
        steps = _HEAD_START * max(budget // rounds // REDUCTION, 2)
        own = self._script.trial(None, 1, steps, self._pattern, None, self._bar.update, True)
        if self._figure and not own.figures and not own.has_ended:
            own = self._script.trial(None, 1, budget, self._pattern, most_figures=1)
        if self._figure and not own.figures:
            hint = "" if own.has_ended else " If it reports later, raise --steps."
            raise MxinitError(
                f"in {len(own.losses)} steps, it printed and logged no number that "
                f"{self._figure.pattern.pattern!r} matches.{hint}"
            )
        if not own.losses:
            raise MxinitError(f"nothing trained. {own.failure}".strip())
        if not self._figure and own.is_loss_unknown:
            raise MxinitError(f"its loss is unknown, so {_OPTIONS}")
        return own

    def round_length(self, steps: int, is_last: bool) -> int:
        """The script's last report within `steps`, or else a part of its first epoch."""
        own = self._own
        steps = min(steps, self._longest_trial)
        if self._by_training_loss:
            return steps
        reports = [step for step, _ in own.figures]
        if reports and steps >= reports[0]:
            return max(step for step in reports if step <= steps)
        has_no_loss = own.is_loss_unknown or own.new_steps < _MIN_NEW_STEPS
        if reports and (is_last or has_no_loss):
            return reports[0]
        return min(steps, self._steps_on_new_samples)

    @property
    def _longest_trial(self) -> int:
        """The script as it stands has to have run for longer, unless it has reached its end."""
        own = self._own
        can_be_scored = self._figure or own.new_steps == len(own.losses)
        if own.has_ended and can_be_scored:
            return len(own.losses)
        return max(len(own.losses) // _HEAD_START, 1)

    @property
    def _steps_on_new_samples(self) -> int:
        """The longest trial that is scored by its loss. `suggest` is fitted to later batches."""
        own = self._own
        if self._by_training_loss or own.new_steps < _MIN_NEW_STEPS:
            return 0
        return min([own.new_steps // _HEAD_START, *(step for step, _ in own.figures[:1])])

    def advance(self, trial: Trial, steps: int) -> int:
        """Run the script anew."""
        self._bar.set_postfix_str(f"{trial.name} at {trial.rate:g}", refresh=False)
        is_own = (trial.name, trial.rate) == (AS_IT_IS, 1)
        result = self._own
        if not is_own:
            reports = self._reports_by(steps) or None
            init = self._initializer(trial.name)
            most_steps = 2 * steps if reports else steps
            result = self._script.trial(
                init, trial.rate, most_steps, self._pattern, reports, self._bar.update
            )
        self._results[trial] = result
        trial.losses = result.losses[:steps]
        if self._reports_by(steps):
            trial.held_out[steps] = [self._score(result, steps)]
        return 0 if is_own else len(result.losses)

    def _initializer(self, name: str) -> Any:
        if self._inits[name] is None:
            self._inits[name] = self._script.suggestion(self._steps_on_new_samples)
        return None if name == AS_IT_IS else self._inits[name]

    def _reports_by(self, steps: int) -> int:
        return sum(step <= steps for step, _ in self._own.figures)

    def _score(self, result: TrialResult, steps: int) -> float:
        """The figure at the report that the script as it stands had made by `steps`."""
        assert self._figure
        reports = self._reports_by(steps)
        if len(result.figures) < reports:
            return math.inf
        return self._figure.sign * result.figures[reports - 1][1]

    def _has_a_lasting_lead(self, winner: Trial, steps: int) -> bool:
        """A higher learning rate often leads only at first."""
        own = self._own
        later = min(_HEAD_START * steps, len(own.losses))
        if self._figure:
            return winner.score(steps) < self._score(own, later)
        later = later if self._by_training_loss else min(later, own.new_steps)
        return winner.score(steps) < Trial("", 1, own.losses).score(later)

    def _comparison(self, race: Race, winner: Trial | None, names: list[str]) -> Comparison:
        own = race.own
        steps = race.rounds[-1]
        notes = [*race.notes(), *self._script.notes()]
        if winner and winner is not own and not self._has_a_lasting_lead(winner, steps):
            lead = f"{winner.name} at {winner.rate:g} times the learning rate led at step {steps}"
            notes.insert(0, f"{lead}, but yours caught up within {_HEAD_START} times the steps.")
            winner = own
        if self._by_training_loss:
            notes.insert(0, self._cannot_tell(is_rescue=len(names) > 1))
        rows = race.rows({name: self._inits[name] for name in names}, winner)
        own_row = race.row(AS_IT_IS, self._inits[AS_IT_IS], own)
        is_at_another_rate = winner is not own and rows[0].name == AS_IT_IS
        rows = [*rows, own_row] if is_at_another_rate else [_or_own(row, own_row) for row in rows]
        return Comparison(
            tuple(self._for_a_script(row) for row in rows),
            learns=winner is not None and self._learns(winner, own),
            steps=race.used + len(self._own.losses),
            notes=tuple(notes),
            measures={at: self._measure(at) for at in race.rounds},
            own=self._for_a_script(own_row),
        )

    def _learns(self, winner: Trial, own: Trial | None) -> bool:
        """Whether its loss is clearly below a constant output's. An unknown one has to do."""
        gain = self._results[winner].gain
        if winner is not own and gain is None:
            init = self._initializer(winner.name)
            steps = len(self._own.losses)
            gain = self._script.trial(init, winner.rate, steps, measures_gain=True).gain
        return gain is None or learns(gain)

    def _cannot_tell(self, is_rescue: bool) -> str:
        own = self._own
        reason = f"The script has new samples for only {own.new_steps} steps"
        if is_rescue:
            return f"{reason}, so this is by training loss. To rank by validation, {_OPTIONS}."
        return (
            f"{reason}, and training loss would reward learning by heart. To compare, {_OPTIONS}."
        )

    def _measure(self, steps: int) -> str:
        if self._reports_by(steps):
            return "figure"
        return "training loss" if self._by_training_loss else "loss"

    def _for_a_script(self, row: Candidate) -> Candidate:
        """With a factor for the learning rate, and figures as the script has printed them."""
        sign = self._figure.sign if self._figure else 1
        scores = {at: x * sign if self._reports_by(at) else x for at, x in row.scores.items()}
        is_unseen = row.steps and self._measure(row.steps) == "loss"
        unseen_loss = row.unseen_loss if is_unseen else None
        return replace(row, rate=None, rate_factor=row.rate, scores=scores, unseen_loss=unseen_loss)


def _or_own(row: Candidate, own: Candidate) -> Candidate:
    return own if row.name == AS_IT_IS else row

"""Race initializers and factors on the learning rate, with the user's script as the trial."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from typing import Any

from ..comparing.candidates import AS_IT_IS, SUGGESTED
from ..comparing.comparison import Comparison
from ..comparing.race import Race
from ..errors import MxinitError
from ..initializers.constant import Keep
from ..initializers.variance import Kaiming, Xavier
from ..schemes.scheme import Scheme
from ..training.baseline import Baseline
from ..training.trials import Trial
from .trials import Script


class ScriptRace:
    """`inits` race the script's own initializer. By default: `suggest`'s, Xavier and Kaiming."""

    def __init__(self, script: Script, inits: dict[str, Any]) -> None:
        self._script = script
        self._inits = inits or {SUGGESTED: None, "Xavier": Xavier(), "Kaiming": Kaiming()}
        self._errors: dict[str, str] = {}
        self._inits[AS_IT_IS] = Scheme(default=Keep())

    def run(self, steps: int) -> Comparison:
        """The result of `steps` in all."""
        race = self._race = Race(list(self._inits), (), 1, (AS_IT_IS, 1), self._advance)
        winner = race.run(steps, max(steps // 4, 1))
        rows = race.rows(self._inits, self._errors, winner)
        rows = [replace(row, rate=None, rate_factor=row.rate, unseen_loss=None) for row in rows]
        first = min(trial.losses[0] for trial in race.trials.values() if trial.name == AS_IT_IS)
        learns = bool(winner and Baseline(first, abs(first) or 1).learns(winner.score()))
        return Comparison(tuple(rows), learns, race.used, tuple(self._script.notes()))

    def _advance(self, trial: Trial, steps: int) -> bool:
        if trial.name in self._errors:
            return False
        trial.losses = []
        try:
            if self._inits[trial.name] is None:
                self._inits[trial.name] = self._script.suggestion()
            init = None if trial.name == AS_IT_IS else self._inits[trial.name]
            with closing(self._script.trial(init, trial.rate)) as messages:  # type: ignore[type-var]
                for message in messages:
                    if message.get("loss") is not None:
                        trial.losses.append(message["loss"])
                        if len(trial.losses) >= max(steps, 4) or trial.has_exploded:
                            return True
            self._race.longest = len(trial.losses)
        except MxinitError as error:
            if (trial.name, trial.rate) == (AS_IT_IS, 1):
                raise MxinitError(f"the script as it stands cannot be compared: {error}") from None
            self._errors[trial.name] = str(error)
            return False
        return bool(trial.losses)

"""Train copies of a model, to find the start and the rate that learn best."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import mxnet as mx

from ..diagnosis.diagnose import Examination
from ..diagnosis.findings import Diagnosis
from ..diagnosis.thresholds import LEAST_USE_IN_A_RUN
from ..errors import MxinitError, cause, integer, number
from ..model import Model, open_model
from ..replica import open_ready, replicate
from ..suggest.keeping import ALL_KEPT, keeps_everything
from ..suggest.starter import Starter
from ..training.feed import Feed
from ..training.objective import Loss, hybridized, require_objective
from ..training.steps import Training
from ..training.trials import FEW_STEPS, Trial, make_optimizer, set_rate, use_of_the_input
from ..worker import in_worker
from .candidates import SUGGESTED, candidates, given_inits
from .comparison import Candidate, Comparison
from .race import Race

_PAUSED_TRIALS = 3  # that keep their weights; any other starts over if it is to go on


def compare(
    model: Any,
    batches: Any,
    *,
    loss: Loss | None = None,
    inits: Mapping[str, Any] | None = None,
    optimizer: str = "sgd",
    optimizer_params: dict[str, Any] | None = None,
    rates: Sequence[float] | None = None,
    steps: int = 1500,
    keep: Sequence[str] | None = None,
    seed: int = 0,
) -> Comparison:
    """Train replicas of `model` from several starts and at several rates, for `steps` in all.

    `batches` is a DataLoader, an `mx.io.DataIter` or any iterable of `(data, label)`. Without a
    `loss`, the model's loss layers or its outputs are the loss. `inits` maps names to initializers
    or their JSON; by default they are `suggest`'s scheme, Xavier, Kaiming, LSUV and the present
    weights. A rate is for the mean of the loss. Without `rates`, the best one is searched for.
    Frozen parameters and a backbone, or else the path globs in `keep`, are kept in every start.
    """
    target, seed = open_model(model), integer("seed", seed, least=0)
    given, template = given_inits(inits), make_optimizer(optimizer, optimizer_params)
    rates = _checked_rates(rates)
    steps = integer("steps", steps, least=len(given or range(5)) * (len(rates) or 4))
    feed = Feed(batches, seed, inputs=target.input_count() if loss is None else 0)
    target = open_ready(model, feed.first[0])
    return _compare(target, feed, loss, keep, given, template, rates, steps, seed)


def _checked_rates(rates: Any) -> list[float]:
    if rates is None:
        return []
    checked = (
        sorted({number("a rate", rate) for rate in rates}) if hasattr(rates, "__iter__") else []
    )
    if not checked or checked[0] <= 0:
        raise MxinitError(f"rates must be a list of numbers above 0, not {rates!r}")
    return checked


@in_worker
def _compare(model: Model, feed: Feed, loss: Any, keep: Any, *settings: Any) -> Comparison:
    with replicate(model, improvise=True) as replica:
        starter = Starter(replica, feed.get(replica, 0), loss, keep)
        require_objective(replica, starter.batch, loss)
        return _Contest(starter, feed, *settings).run()


class _Contest:
    def __init__(
        self,
        starter: Starter,
        feed: Feed,
        given: dict[str, Any] | None,
        optimizer: mx.optimizer.Optimizer,
        rates: list[float],
        steps: int,
        seed: int,
    ) -> None:
        self._starter, self._feed, self._optimizer, self._seed = starter, feed, optimizer, seed
        self._loss, self._budget, self._used = hybridized(starter.loss), steps, 0
        self._inits: dict[str, Any] = {}
        self._errors: dict[str, str] = {}
        for name, make in candidates(starter, given, seed).items():
            try:
                self._inits[name] = make()
            except MxinitError as error:
                self._inits[name], self._errors[name] = None, str(error)
        names = sorted((n for n in self._inits if n not in self._errors), key=SUGGESTED.__ne__)
        self._race = Race(names, rates, optimizer.learning_rate, self._advance)
        self._drawn: tuple[str, Any] = ("", None)
        self._bar: Any = None

    def run(self) -> Comparison:
        from tqdm.auto import tqdm  # slow to import

        with tqdm(total=self._budget, desc="compare", unit="step", leave=False) as self._bar:
            winner = self._race.run(self._budget, lambda: self._budget - self._used)
        if not self._race.trials:
            name, error = next(iter(self._errors.items()))
            raise MxinitError(f"no start could be trained. {name}: {error}")
        rows = [self._row(name, winner) for name in self._inits]
        first = winner.name if winner else None
        rows.sort(key=lambda r: (r.name != first, bool(r.error), -r.steps, r.loss or 0))
        kept = Counter(self._starter.kept.values())
        notes = [f"Kept in every start: {n} parameters ({why})." for why, n in kept.items()]
        if keeps_everything(self._starter.params, self._starter.kept):
            notes.append(ALL_KEPT)
        if any(row.rate and row.steps < FEW_STEPS for row in rows):
            notes.append("Some starts were dropped after very few steps. Raise steps to be sure.")
        learns = bool(winner and self._learns(winner))
        diagnosis = None if learns else self._diagnosis(rows[0].name)
        return Comparison(tuple(rows), learns, self._used, tuple(notes), diagnosis)

    def _batch(self, step: int) -> Any:
        return self._feed.get(self._starter.replica, step)

    def _advance(self, trial: Trial, steps: int) -> bool:
        if trial.name in self._errors:
            return False
        if trial.losses and (trial.has_exploded or len(trial.losses) >= steps):
            return True
        done = len(trial.losses) if trial.training else 0
        if steps - done > self._budget - self._used:
            return False
        self._batch(steps - 1)  # here, so that a fault in the data is not blamed on the start
        self._bar.set_postfix_str(f"{trial.name} at {trial.rate:g}", refresh=False)
        try:
            if not trial.training:
                trial.losses, trial.training = [], self._training(trial)
            mx.random.seed(self._seed + done)
            trial.run(self._batch, steps, self._tick)
        except Exception as error:  # the user's initializer may raise anything
            self._errors[trial.name] = cause(error)
            trial.training = None
            return False
        paused = [other for other in self._race.trials.values() if other.training]
        paused.sort(key=lambda other: (other.has_exploded, -len(other.losses), other.score()))
        for other in paused[_PAUSED_TRIALS:]:
            other.training = None
        return True

    def _start(self, name: str) -> None:
        if self._drawn[0] != name:
            self._drawn = "", None  # frees them before the next are drawn
            self._drawn = name, self._starter.values(self._inits[name], self._seed)
        self._starter.start(self._drawn[1])

    def _training(self, trial: Trial) -> Training:
        self._start(trial.name)
        training = Training(self._starter.replica, self._loss, self._optimizer)
        set_rate(training.optimizer, trial.rate)
        return training

    def _tick(self) -> None:
        self._used += 1
        self._bar.update()

    def _row(self, name: str, winner: Trial | None) -> Candidate:
        trials = [t for t in self._race.trials.values() if t.name == name and t.losses]
        trials.sort(key=lambda trial: trial.rate)
        sound = [trial for trial in trials if not trial.diverges]
        best = min(sound, key=lambda trial: (-len(trial.losses), trial.score()), default=None)
        best = winner if winner in trials else best
        diverging = (t.rate for t in trials if t.diverges and t.rate > (best.rate if best else 0))
        rate, loss, steps = (best.rate, best.score(), len(best.losses)) if best else (None, None, 0)
        limit = next(diverging, None)
        curves = {trial.rate: tuple(trial.losses) for trial in trials}
        return Candidate(
            name, self._inits[name], rate, loss, steps, limit, curves, self._errors.get(name)
        )

    def _learns(self, winner: Trial) -> bool:
        if not winner.training:
            return not winner.diverges
        replica, end = self._starter.replica, len(winner.losses)
        replica.weights = winner.training.weights
        batches = [self._batch(step) for step in range(max(end - 3, 0), end)]
        return use_of_the_input(replica, batches, self._starter.loss) > LEAST_USE_IN_A_RUN

    def _diagnosis(self, name: str) -> Diagnosis:
        self._start(name)
        starter = self._starter
        return Examination(starter.replica, starter.batch, starter.loss, None).diagnosis()

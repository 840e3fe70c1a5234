"""Train copies of a model, to find the start and the rate that learn best."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..diagnosis.examination import Examination
from ..diagnosis.verdict import without_trials
from ..errors import MxinitError, cause, integer, number
from ..model import Model, ModuleModel, open_model
from ..progress import progress
from ..replica import Replica, open_ready
from ..suggesting.context import InitContext
from ..suggesting.fitting import MOST_SAMPLES
from ..suggesting.keeping import ALL_KEPT, keeps_everything
from ..training.feed import Item, read_items
from ..training.objective import Loss, require_objective
from ..training.optimizer import OptimizerSpec
from ..training.task import Task
from ..training.trials import Trial
from ..worker import in_worker
from .candidates import SUGGESTED, candidates, given_inits, own_start
from .comparison import Comparison
from .race import Race

_PAUSED_TRIALS = 4  # that keep their weights; any other starts over if it is to go on


def compare(
    model: Any,
    batches: Any,
    *,
    loss: Loss | None = None,
    inits: Mapping[str, Any] | None = None,
    optimizer: Any = "sgd",
    optimizer_params: dict[str, Any] | None = None,
    rates: Sequence[float] | None = None,
    steps: int = 1500,
    keep: Sequence[str] | None = None,
    seed: int = 0,
) -> Comparison:
    """Train replicas of `model` from several starts and at several rates, for `steps` in all.

    Without a `loss`, the model's loss layers or its outputs are the loss. `inits` maps names to
    initializers or their JSON; by default they are `suggest`'s scheme, Xavier, Kaiming and LSUV.
    The present weights always take part. `optimizer` is a name, an Optimizer or a Trainer. Without
    `rates`, the best one is searched for. What is frozen, loaded or trained, or else the path globs
    in `keep`, is kept in every start.
    """
    target, seed = open_model(model), integer("seed", seed, least=0)
    given, optimizer_spec = given_inits(inits), OptimizerSpec(target, optimizer, optimizer_params)
    rates = _checked_rates(rates)
    pairs = len(given or range(5)) * (len(rates) or 4)
    steps = integer("steps", steps, least=pairs)
    longest = steps // min(pairs, 4)
    items = read_items(target, batches, loss is not None, longest, 0 if given else MOST_SAMPLES)
    target = open_ready(model, items[0][0])
    return _Contest(given, rates, steps, longest, seed).run(
        target, items, loss, optimizer_spec, keep
    )


def _checked_rates(rates: Any) -> list[float]:
    if rates is None:
        return []
    checked = (
        sorted({number("a rate", rate) for rate in rates}) if hasattr(rates, "__iter__") else []
    )
    if not checked or checked[0] <= 0:
        raise MxinitError(f"rates must be a list of numbers above 0, not {rates!r}")
    return checked


class _Contest:
    def __init__(
        self, given: dict[str, Any] | None, rates: list[float], steps: int, longest: int, seed: int
    ) -> None:
        self._given, self._rates, self._steps, self._longest = given, rates, steps, longest
        self._seed = seed
        self._inits: dict[str, Any] = {}
        self._errors: dict[str, str] = {}
        self._drawn: tuple[str, Any] = ("", None)

    @in_worker
    def run(
        self,
        model: Model,
        items: list[Item],
        loss: Loss | None,
        optimizer_spec: OptimizerSpec,
        keep: Any,
    ) -> Comparison:
        with Replica(model, improvise=True) as replica:
            batches = [replica.batch(*items.pop(0)) for _ in range(len(items))]
            self._context = InitContext(replica, batches[0], loss, keep)
            require_objective(replica, batches[0], loss)
            spare = 0 if self._given else MOST_SAMPLES // batches[0].size
            self._task = Task(
                replica, loss, batches, optimizer_spec, self._longest, self._seed, spare
            )
            for name, make in candidates(
                self._context, self._given, self._task.spare, self._seed
            ).items():
                try:
                    self._inits[name] = make()
                except MxinitError as error:
                    self._inits[name], self._errors[name] = None, str(error)
            return self._result(self._winner(optimizer_spec))

    def _winner(self, optimizer_spec: OptimizerSpec) -> Trial | None:
        names = sorted((n for n in self._inits if n not in self._errors), key=SUGGESTED.__ne__)
        rates = self._rates if optimizer_spec.has_rate else self._rates[:1] or [optimizer_spec.rate]
        start = own_start(self._inits)
        is_free = not rates or (optimizer_spec.has_rate and optimizer_spec.is_rate_given)
        own = (start, optimizer_spec.rate if is_free else rates[0]) if start else None
        self._race = Race(names, rates, optimizer_spec.rate, own, self._advance)
        with progress(self._steps, "compare") as self._bar:
            return self._race.run(self._steps, self._longest)

    def _result(self, winner: Trial | None) -> Comparison:
        context, task = self._context, self._task
        if not self._race.trials:
            name, error = next(iter(self._errors.items()))
            raise MxinitError(f"no start could be trained. {name}: {error}")
        rows = self._race.rows(self._inits, self._errors, winner)
        kept = Counter(context.kept.values())
        notes = [f"Kept in every start: {n} parameters ({why})." for why, n in kept.items()]
        notes += self._race.notes(rows)
        if keeps_everything(context.params, context.kept):
            notes.append(ALL_KEPT)
        if winner and not winner.state:
            self._advance(winner, len(winner.losses))
        if not task.optimizer_spec.has_rate:
            rows = [replace(row, rate=None, diverges_from=None) for row in rows]
            notes.append("This optimizer has no learning rate.")
        elif winner and not isinstance(context.replica.model, ModuleModel):
            notes.insert(0, f"The rates are for trainer.step({winner.state.divisor}).")
        learns = bool(winner and task.learns(winner))
        if task.may_be_by_heart:
            notes.append("No samples could be held out, so these are training losses.")
        diagnosis = None
        if not learns:
            context.replica.restart(self._values(rows[0].name))
            diagnosis = without_trials(Examination(context.replica, context.batch, context.loss))
        return Comparison(tuple(rows), learns, self._race.used, tuple(notes), diagnosis)

    def _advance(self, trial: Trial, steps: int) -> bool:
        if trial.name in self._errors:
            return False
        self._bar.set_postfix_str(f"{trial.name} at {trial.rate:g}", refresh=False)
        try:
            if not trial.state:
                self._task.begin(trial, self._values(trial.name))
            self._task.advance(trial, steps, self._bar.update)
        except Exception as error:  # the user's initializer may raise anything
            self._errors[trial.name] = cause(error)
            return False
        paused = sorted((t for t in self._race.trials.values() if t.state), key=self._race.outlook)
        for other in paused[_PAUSED_TRIALS:]:
            other.state = other.state if other is trial else None
        return True

    def _values(self, name: str) -> dict[str, Any]:
        if self._drawn[0] != name:
            self._drawn = "", None  # frees them before the next are drawn
            self._drawn = name, self._context.values(self._inits[name], self._seed)
        return self._drawn[1]

"""Train copies of a model, to find the start and the rate that learn best."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from ..arrays import arrays_in
from ..diagnosis.diagnose import without_training
from ..diagnosis.inspection import Inspection
from ..errors import MxinitError, integer, number
from ..model import Model, open_model
from ..progress import progress
from ..replica import Replica, open_ready
from ..replica.batch import Batch
from ..suggesting.context import InitContext
from ..suggesting.fitting import MOST_SAMPLES
from ..suggesting.keeping import ALL_KEPT, keeps_everything
from ..training.baseline import learns
from ..training.batches import Item, read_items
from ..training.epochs import SeenRows
from ..training.objective import Loss, require_objective
from ..training.optimizer import OptimizerSpec
from ..training.task import Task
from ..training.trials import Trial
from ..worker import in_worker
from .candidates import candidates, given_inits, own_candidate
from .comparison import Comparison
from .race import Entry, Race

_USUAL_CANDIDATES, _LEAST_BATCHES = 5, 4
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
    pairs = (len(given) if given else _USUAL_CANDIDATES) * (len(rates) or 4)
    steps = integer("steps", steps, least=pairs)
    longest = steps // min(pairs, 4)
    items = read_items(target, batches, loss is not None, longest, 0 if given else MOST_SAMPLES)
    target = open_ready(model, items[0][0])
    return _ModelRunner(given, rates, steps, longest, seed).run(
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


def _first_epoch(batches: list[Batch]) -> list[Batch]:
    """An endless stream repeats its samples, and then a later batch is not new to a trial."""
    seen = SeenRows()
    new = list(takewhile(lambda batch: seen.is_new(arrays_in(batch.inputs)), batches))
    return new if len(new) >= _LEAST_BATCHES else batches


class _ModelRunner:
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
            batches = _first_epoch([replica.batch(*items.pop(0)) for _ in range(len(items))])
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
        names = [name for name in self._inits if name not in self._errors]
        rates = self._rates if optimizer_spec.has_rate else self._rates[:1] or [optimizer_spec.rate]
        own_name = own_candidate(self._inits)
        has_own_rate = not rates or (optimizer_spec.has_rate and optimizer_spec.is_rate_given)
        own = (
            Entry(own_name, optimizer_spec.rate if has_own_rate else rates[0]) if own_name else None
        )
        self._race = Race(self, names, rates, optimizer_spec.rate, own)
        self._race.errors.update(self._errors)
        with progress(self._steps, "compare") as self._bar:
            return self._race.run(self._steps)

    def _result(self, winner: Trial | None) -> Comparison:
        context, task, race = self._context, self._task, self._race
        if not race.trials:
            name, error = next(iter(race.errors.items()))
            raise MxinitError(f"no initialization could be trained. {name}: {error}")
        rows = race.rows(self._inits, winner)
        own = race.row(race.own.name, self._inits[race.own.name], race.own) if race.own else None
        if winner and not winner.state:
            self.advance(winner, len(winner.losses))
        if not task.optimizer_spec.has_rate:
            rows = [replace(row, rate=None, diverges_from=None) for row in rows]
            own = replace(own, rate=None) if own else None
        does_learn = winner is not None and learns(task.gain(winner))
        diagnosis = None
        if not does_learn:
            context.replica.restart(self._values(rows[0].name))
            diagnosis = without_training(Inspection(context.replica, context.batch, context.loss))
        measure = "training loss" if task.may_be_by_heart else "unseen loss"
        measures = dict.fromkeys(race.rounds, measure)
        notes = tuple(self._notes(winner))
        return Comparison(tuple(rows), does_learn, race.used, notes, diagnosis, measures, own)

    def _notes(self, winner: Trial | None) -> Iterator[str]:
        context, spec = self._context, self._task.optimizer_spec
        if not spec.has_rate:
            yield "This optimizer has no learning rate."
        elif winner and spec.unit:
            yield spec.unit.format(winner.state.divisor).strip()
        for why, count in Counter(context.kept.values()).items():
            yield f"Kept in every candidate: {count} parameters ({why})."
        if keeps_everything(context.params, context.kept):
            yield ALL_KEPT
        if self._task.may_be_by_heart:
            yield "No samples could be held out, so these are training losses."
        yield from self._race.notes()

    def round_length(self, steps: int, is_last: bool) -> int:
        """Any number of steps for which there are batches."""
        return min(steps, self._longest)

    def advance(self, trial: Trial, steps: int) -> int:
        """Train a trial on. Only the best few of the others keep their weights meanwhile."""
        self._bar.set_postfix_str(f"{trial.name} at {trial.rate:g}", refresh=False)
        if not trial.state:
            self._task.begin(trial, self._values(trial.name))
        before = len(trial.losses)
        self._task.advance(trial, steps, self._bar.update)
        paused = [
            other for other in self._race.trials.values() if other.state and other is not trial
        ]
        paused.sort(key=lambda other: (-len(other.losses), other.score()))
        for other in paused[_PAUSED_TRIALS:]:
            other.state = None
        return len(trial.losses) - before

    def _values(self, name: str) -> dict[str, Any]:
        if self._drawn[0] != name:
            self._drawn = "", None  # frees them before the next are drawn
            self._drawn = name, self._context.values(self._inits[name], self._seed)
        return self._drawn[1]

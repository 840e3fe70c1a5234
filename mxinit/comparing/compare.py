"""Train copies of a model, to find the initialization and the learning rate that learn best."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from itertools import takewhile
from typing import Any

import mxnet as mx

from ..arrays import arrays_in
from ..diagnosis.diagnose import without_training
from ..diagnosis.inspection import Inspection
from ..errors import MxinitError, integer, number
from ..model import Model, open_model
from ..progress import progress
from ..replica import Replica, open_ready
from ..replica.batch import Batch
from ..suggesting.context import InitContext
from ..suggesting.fitting import MAX_SAMPLES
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

_USUAL_CANDIDATES = 5  # the number of initializations if the user names none
_MIN_BATCHES = 4  # a first epoch with fewer is too short to be used alone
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
    """Train replicas of `model` with several initializations and learning rates.

    All trials together take `steps`. Without a `loss`, the model's loss layers or its outputs are
    the loss. `inits` maps names to initializers or their JSON; by default they are `suggest`'s
    scheme, Xavier, Kaiming and LSUV. The present weights always take part. `optimizer` is a name,
    an Optimizer or a Trainer. Without `rates`, the best learning rate is searched for. What is
    frozen, loaded or trained, or else the path globs in `keep`, is kept in every initialization.
    """
    target = open_model(model)
    seed = integer("seed", seed, least=0)
    given = given_inits(inits)
    optimizer_spec = OptimizerSpec(target, optimizer, optimizer_params)
    rates = _checked_rates(rates)
    candidate_count = len(given) if given else _USUAL_CANDIDATES
    pairs = candidate_count * (len(rates) or 4)
    steps = integer("steps", steps, least=pairs)
    longest = steps // min(pairs, 4)
    samples_to_fit = 0 if given else MAX_SAMPLES
    items = read_items(target, batches, loss is not None, longest, samples_to_fit)
    target = open_ready(model, items[0][0])
    runner = _ModelRunner(given, rates, steps, longest, seed)
    has_an_end = isinstance(batches, (Sized, mx.io.DataIter))
    return runner.run(target, items, has_an_end, loss, optimizer_spec, keep)


def _checked_rates(rates: Any) -> list[float]:
    if rates is None:
        return []
    checked = []
    if hasattr(rates, "__iter__"):
        checked = sorted({number("a learning rate", rate) for rate in rates})
    if not checked or checked[0] <= 0:
        raise MxinitError(f"rates must be a list of numbers above 0, not {rates!r}")
    return checked


def _first_epoch(batches: list[Batch], has_an_end: bool) -> list[Batch]:
    """The batches before the samples begin to repeat, as those of an endless stream do.

    In a data set, duplicates are samples like any other. A stream may have drawn them twice.
    """
    seen = SeenRows()
    new = list(takewhile(lambda batch: seen.is_new(arrays_in(batch.inputs)), batches))
    if len(new) < _MIN_BATCHES or (has_an_end and seen.has_duplicates):
        return batches
    return new


class _ModelRunner:
    """Runs a race on a replica of a model, and trains its trials."""

    def __init__(
        self, given: dict[str, Any] | None, rates: list[float], steps: int, longest: int, seed: int
    ) -> None:
        self._given = given
        self._rates = rates
        self._steps = steps
        self._longest = longest
        self._seed = seed
        self._inits: dict[str, Any] = {}
        self._errors: dict[str, str] = {}
        self._drawn: tuple[str, Any] = ("", None)

    @in_worker
    def run(
        self,
        model: Model,
        items: list[Item],
        has_an_end: bool,
        loss: Loss | None,
        optimizer_spec: OptimizerSpec,
        keep: Any,
    ) -> Comparison:
        with Replica(model, improvise=True) as replica:
            batches = [replica.batch(*items.pop(0)) for _ in range(len(items))]
            self._batches_read = len(batches)
            batches = _first_epoch(batches, has_an_end)
            self._batches_used = len(batches)
            self._context = InitContext(replica, batches[0], loss, keep)
            require_objective(replica, batches[0], loss)
            spare = 0 if self._given else MAX_SAMPLES // batches[0].size
            self._task = Task(
                replica, loss, batches, optimizer_spec, self._longest, self._seed, spare
            )
            makers = candidates(self._context, self._given, self._task.spare, self._seed)
            for name, make in makers.items():
                try:
                    self._inits[name] = make()
                except MxinitError as error:
                    self._inits[name] = None
                    self._errors[name] = str(error)
            return self._result(self._winner(optimizer_spec))

    def _winner(self, optimizer_spec: OptimizerSpec) -> Trial | None:
        names = [name for name in self._inits if name not in self._errors]
        rates = self._rates
        if not optimizer_spec.has_rate:  # then one trial for each initialization is enough
            rates = rates[:1] or [optimizer_spec.rate]
        own_name = own_candidate(self._inits)
        has_own_rate = not rates or (optimizer_spec.has_rate and optimizer_spec.is_rate_given)
        own_rate = optimizer_spec.rate if has_own_rate else rates[0]
        own = Entry(own_name, own_rate) if own_name else None
        self._race = Race(self, names, rates, optimizer_spec.rate, own)
        self._race.errors.update(self._errors)
        with progress(self._steps, "compare") as self._progress:
            return self._race.run(self._steps)

    def _result(self, winner: Trial | None) -> Comparison:
        context = self._context
        task = self._task
        race = self._race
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
            context.replica.set_weights(self._values(rows[0].name))
            diagnosis = without_training(Inspection(context.replica, context.batch, context.loss))
        measure = "training loss" if task.may_be_by_heart else "unseen loss"
        measures = dict.fromkeys(race.rounds, measure)
        notes = tuple(self._notes(winner))
        return Comparison(tuple(rows), does_learn, race.used, notes, diagnosis, measures, own)

    def _notes(self, winner: Trial | None) -> Iterator[str]:
        context = self._context
        spec = self._task.optimizer_spec
        if not spec.has_rate:
            yield "This optimizer has no learning rate."
        elif winner and spec.has_divisor:
            yield spec.unit.format(winner.state.divisor).strip()
        for why, count in Counter(context.kept.values()).items():
            yield f"Kept in every candidate: {count} parameters ({why})."
        if keeps_everything(context.params, context.kept):
            yield ALL_KEPT
        if self._batches_used < self._batches_read:
            yield f"The samples recur after {self._batches_used} batches, so only those were used."
        if self._task.may_be_by_heart:
            yield "No samples could be held out, so these are training losses."
        yield from self._race.notes()

    def round_length(self, steps: int, is_last: bool) -> int:
        """`steps`, or the length of the longest trial if that is less."""
        return min(steps, self._longest)

    def advance(self, trial: Trial, steps: int) -> int:
        """Train a trial up to `steps`. Only the best few of the others keep their weights."""
        self._progress.set_postfix_str(f"{trial.name} at {trial.rate:g}", refresh=False)
        if not trial.state:
            self._task.begin(trial, self._values(trial.name))
        before = len(trial.losses)
        self._task.advance(trial, steps, self._progress.update)
        paused = [
            other for other in self._race.trials.values() if other.state and other is not trial
        ]
        paused.sort(key=lambda other: (-len(other.losses), other.score()))
        for other in paused[_PAUSED_TRIALS:]:
            other.state = None
        return len(trial.losses) - before

    def _values(self, name: str) -> dict[str, Any]:
        """The initial parameters of a candidate. Those of the latest one are cached."""
        if self._drawn[0] != name:
            self._drawn = "", None  # frees them before the next are drawn
            self._drawn = name, self._context.values(self._inits[name], self._seed)
        return self._drawn[1]

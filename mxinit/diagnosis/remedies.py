"""Train copies of a net that follow some advice, to see whether it helps."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from mxnet.ndarray import NDArray

from ..errors import MxinitError
from ..replica.batch import Batch
from ..suggesting.context import InitContext
from ..suggesting.keeping import keeps_everything
from ..suggesting.suggestion import suggestion
from ..training.baseline import learns
from ..training.objective import Loss
from ..training.task import Task
from ..training.trials import Trial, search_rate

#: A net with this share of the possible gain cannot do twice as well.
GOOD_GAIN = 0.5
_OWN = "as it is"  # the trial with the net's own weights
_SUGGESTED = "suggest"  # the trial with the weights of `mxinit.suggest`
_NEARLY_AS_GOOD = 0.75  # of the best gain; then the smaller change is preferred


class OutOfTime(Exception):
    """The time for trials is up."""


@dataclass(frozen=True)
class Remedy:
    """A change, and the `loss` and the `gain` of a copy that was trained with it."""

    suggests: bool
    rate_factor: float
    rate: float
    loss: float
    gain: float
    drops_loaded_weights: bool
    needs_its_rate: bool = True  # false if the change of initialization alone was enough


class Remedies:
    """Trains copies of the replica with other initializations and learning rates.

    Trials raise `OutOfTime` after `deadline`, which is a value of `time.monotonic`.
    """

    def __init__(
        self, task: Task, batch: Batch, loss: Loss | None, deadline: float = math.inf
    ) -> None:
        self.task = task
        self.was_cut_short = False
        self._batch = batch
        self._loss = loss
        self._deadline = deadline
        self._weights = task.replica.weights
        self._drops_loaded_weights = False

    @cached_property
    def as_it_is(self) -> Trial:
        """The trial with the net's own weights and learning rate."""
        return self._trial(_OWN, 1, self.task.steps)

    @cached_property
    def own_gain(self) -> float:
        """The gain of the trial `as_it_is`."""
        return self.task.gain(self.as_it_is)

    @cached_property
    def fits_its_one_batch(self) -> bool:
        """Whether there is only one batch and the unchanged net fits it, as any sound net can."""
        return self.task.is_one_batch and learns(self.task.gain(self.as_it_is, on_training=True))

    def find(self, least_gain: float, doubts_initialization: bool) -> Remedy | None:
        """The smallest change that reaches `least_gain`, and nearly as much as any other."""
        found: list[Remedy] = []
        try:
            for remedy in self._tried(doubts_initialization):
                if learns(remedy.gain) and remedy.gain >= least_gain:
                    found.append(remedy)
                if found and found[-1].gain >= GOOD_GAIN:
                    break
        except OutOfTime:
            self.was_cut_short = True
        if not found:
            return None
        best = max(remedy.gain for remedy in found)
        chosen = next(remedy for remedy in found if remedy.gain >= _NEARLY_AS_GOOD * best)
        is_init_enough = chosen.suggests and any(remedy.rate_factor == 1 for remedy in found)
        return replace(chosen, needs_its_rate=not is_init_enough)

    def _tried(self, doubts_initialization: bool) -> Iterator[Remedy]:
        """Train a copy with each change in turn, the most promising change first."""
        changes = [(_SUGGESTED, False), (_OWN, True)]
        if not doubts_initialization:
            changes.reverse()
        for name, is_at_another_rate in [*changes, (_SUGGESTED, True)]:
            if name == _SUGGESTED and self._suggested is None:
                continue
            factor = self._better_factor(name) if is_at_another_rate else 1
            if factor:
                yield self._remedy(name, factor)

    def _better_factor(self, name: str) -> float | None:
        """The best factor on the learning rate, or None if no other learning rate is better."""
        if not self.task.optimizer_spec.has_rate:
            return None
        steps = max(self.task.steps // 4, 1)
        if self.as_it_is.has_blown_up and self.as_it_is.score(steps) < math.inf:
            steps = self.task.steps  # a shorter trial would not show that
        best = search_rate(lambda f: replace(self._trial(name, f, steps), state=None), 1, steps)
        return None if best == 1 else best

    def _remedy(self, name: str, factor: float) -> Remedy:
        task = self.task
        trial = self._trial(name, factor, task.steps)
        on_training = task.is_one_batch and not self.fits_its_one_batch
        return Remedy(
            suggests=name == _SUGGESTED,
            rate_factor=factor,
            rate=trial.rate,
            loss=task.standing(trial, on_training)[1],
            gain=task.gain(trial, on_training),
            drops_loaded_weights=name == _SUGGESTED and self._drops_loaded_weights,
        )

    @cached_property
    def _suggested(self) -> dict[str, NDArray] | None:
        replica = self.task.replica
        self._check_time()
        with suppress(MxinitError), replica.using(dict(self._weights)):
            context = InitContext(replica, self._batch, self._loss, None)
            if keeps_everything(context.params, context.kept):
                self._drops_loaded_weights = True
                context = InitContext(replica, self._batch, self._loss, [])
            return context.values(suggestion(context, self.task.spare), 0)
        return None

    def _trial(self, name: str, factor: float, steps: int) -> Trial:
        values = self._weights if name == _OWN else self._suggested
        assert values is not None
        rate = self.task.optimizer_spec.rate
        trial = Trial(name, rate if factor == 1 else (rate or 1e-8) * factor)
        return self.task.advance(self.task.begin(trial, values), steps, self._check_time)

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise OutOfTime

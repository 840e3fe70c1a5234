"""A replica with its loss, its batches and its optimizer. Weights go in, and a curve comes out."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..graph.axes import axes_of
from ..replica import Replica
from ..replica.batch import Batch
from .baseline import LEAST_GAIN, Baseline, ConstantOutput, of_one_shape
from .loss_probe import LossProbe
from .objective import Loss, hybridized
from .optimizer import OptimizerSpec
from .steps import Training
from .trials import Trial, window

_HELD_OUT_BATCHES, _HELD_OUT_SAMPLES = 12, 128  # it takes as many as meet both
_MOST_JUDGED = 20  # batches
_SMALL_BATCH, _LEAST_TO_SPLIT = 32, 8  # samples


class Task:
    """Trials of up to `steps`. The replica has to have run.

    If the batches last that long with some to `spare`, each is new to a trial. Otherwise the last
    ones are held out, or a quarter of the only one, and the others recur. With `by_heart`, none is
    held out: the batches are all that there is to learn.
    """

    def __init__(
        self,
        replica: Replica,
        loss: Loss | None,
        batches: list[Batch],
        optimizer_spec: OptimizerSpec,
        steps: int,
        seed: int = 0,
        spare: int = 0,
        by_heart: bool = False,
    ) -> None:
        self.replica = replica
        self.loss = hybridized(loss)
        self.optimizer_spec = optimizer_spec
        self.steps = steps
        self._seed = seed
        self.is_one_batch = len(batches) == 1 and not by_heart
        self._training = batches[:steps]
        self._held_out: list[Batch] = []
        #: Batches whose samples no trial is judged on.
        self.spare = batches if by_heart else batches[steps:] or batches[:1]
        if self.is_one_batch:
            self._split(batches[0], steps)
        elif len(batches) < steps + spare and not by_heart:
            wanted = max(_HELD_OUT_BATCHES, _HELD_OUT_SAMPLES // batches[0].size)
            cut = len(batches) - min(math.ceil(len(batches) / 4), wanted)
            self._training = self.spare = batches[:cut]
            self._held_out = batches[cut:]
        #: Whether there are no other samples to judge a trial on than those that it trains on.
        self.may_be_by_heart = by_heart or (self.is_one_batch and not self._held_out)

    def _split(self, batch: Batch, steps: int) -> None:
        """Small batches, repeated to the size of the whole, so that shapes and sums stay."""
        graph, stream = self.replica.graph, np.random.RandomState(self._seed)
        axes = axes_of(graph.flow, batch.sample_axis)
        first = next((axes[node][0] for node in graph.flow if node.name == "<input 0>"), 0)
        batch = replace(batch, sample_axis=first)
        if batch.size < _LEAST_TO_SPLIT or not self._has_samples(batch):
            return
        order = stream.permutation(batch.size)
        held_out, rest = order[: batch.size // 4], order[batch.size // 4 :]
        self._held_out = [batch.take(np.resize(held_out, batch.size))]
        self.spare = [batch.take(np.resize(rest, batch.size))]
        count = min(steps, 64) if len(rest) > _SMALL_BATCH else 1
        draws = (stream.permutation(rest)[:_SMALL_BATCH] for _ in range(count))
        self._training = [batch.take(np.resize(rows, batch.size)) for rows in draws]

    def _has_samples(self, batch: Batch) -> bool:
        """Whether reordering the rows only reorders the outputs. With a graph's nodes it does not."""
        turned = batch.take(np.roll(np.arange(batch.size), 1))
        one, other = (
            LossProbe(self.replica, x, self.loss, self.replica.graph.exits) for x in (batch, turned)
        )
        pairs = ((np.sort(x, None), np.sort(other.now.get(n, x), None)) for n, x in one.now.items())
        return all(np.allclose(x, y, 1e-3, 1e-3 * np.abs(x).max()) for x, y in pairs)

    def begin(self, trial: Trial, start: dict[str, NDArray]) -> Trial:
        """Have `trial` start, or start over, from these values."""
        trial.state = Training(self.replica, self.loss, start, self.optimizer_spec, trial.rate)
        trial.losses = []
        return trial

    def advance(self, trial: Trial, steps: int, tick: Callable[[], object] = lambda: None) -> Trial:
        """Go on until there have been `steps` in all, or the loss is no longer finite."""
        losses = trial.losses
        mx.random.seed(self._seed + len(losses))
        while len(losses) < steps and not trial.has_ended:
            losses.append(trial.state.step(self._training[len(losses) % len(self._training)]))
            tick()
            done = len(losses)  # a net with little data is at its best long before the end
            if self._held_out and (done == steps or (done >= 8 and not done & (done - 1))):
                trial.held_out[done] = [trial.state.objective(x).value() for x in self._held_out]
        return trial

    @cached_property
    def _constant(self) -> ConstantOutput:
        return ConstantOutput(
            self.replica,
            self.spare if self.spare[1:] else [*self.spare, *self._training],
            self.loss,
        )

    def standing(self, trial: Trial, on_training: bool = False) -> tuple[Baseline, float]:
        """The baseline and the trial's loss, on samples that it has not trained on by default."""
        if trial.has_ended:
            return Baseline(0, 1), np.inf
        if self._held_out and not on_training:
            batches, curves = self._held_out, list(trial.held_out.values())
        else:
            steps = range(len(trial.losses))[window(len(trial.losses))]
            batches = [self._training[step % len(self._training)] for step in steps]
            curves = [trial.latest()]
        places, constant = of_one_shape(batches), self._constant
        places = places[:: math.ceil(len(places) / _MOST_JUDGED)]
        with self.replica.using(trial.state.weights):
            baseline = constant.baseline(
                self.replica, [batches[place] for place in places], self.loss
            )
        return baseline, float(np.fmin.reduce(np.array(curves)[:, places].mean(axis=1)))

    def gain(self, trial: Trial, on_training: bool = False) -> float:
        """How far the trial has got below a constant output, unless it has been wrecked since."""
        gain = Baseline.gain(*self.standing(trial, on_training))
        if self._held_out and not on_training and gain > LEAST_GAIN:
            at_the_end = self.gain(trial, on_training=True)
            return gain if at_the_end > LEAST_GAIN else at_the_end
        return gain

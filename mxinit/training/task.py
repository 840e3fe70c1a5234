"""A replica with its loss, its batches and its optimizer, on which trials are trained."""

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
from ..replica.batch import FIRST_INPUT, Batch
from .baseline import MIN_GAIN, Baseline, ConstantOutput, of_one_shape
from .loss_probe import LossProbe
from .objective import Loss, hybridized
from .optimizer import OptimizerSpec
from .steps import Training
from .trials import Trial, window

# If the data allows it, at least so many batches and so many samples are held out.
_HELD_OUT_BATCHES = 12
_HELD_OUT_SAMPLES = 128
_MAX_JUDGED = 20  # batches on which a trial is compared with the baseline
_SMALL_BATCH = 32  # samples in each batch that is drawn from a single large one
_MIN_TO_SPLIT = 8  # samples that a single batch needs for some to be held out


def _is_checkpoint(steps: int) -> bool:
    """Whether `steps` is 8, 16, 32 and so on. With little data, a net is at its best early."""
    return steps >= 8 and math.log2(steps).is_integer()


class Task:
    """Trains and judges trials of up to `steps` steps. The replica must have run once.

    If there are batches for all steps and `spare` more, a trial sees each only once. Otherwise the
    last batches are held out, or a quarter of the only one, and the others are repeated. With
    `by_heart`, nothing is held out: the batches are all that there is to learn.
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
        self.spare = batches
        if not by_heart:
            self.spare = batches[steps:] or batches[:1]
        if self.is_one_batch:
            self._split(batches[0], steps)
        elif len(batches) < steps + spare and not by_heart:
            wanted = max(_HELD_OUT_BATCHES, _HELD_OUT_SAMPLES // batches[0].size)
            cut = len(batches) - min(math.ceil(len(batches) / 4), wanted)
            self._training = batches[:cut]
            self.spare = self._training
            self._held_out = batches[cut:]
        #: Whether there are no other samples to judge a trial on than those that it trains on.
        self.may_be_by_heart = by_heart or (self.is_one_batch and not self._held_out)

    def _split(self, batch: Batch, steps: int) -> None:
        """Split the only batch into held-out samples and small training batches.

        Each part is repeated to the size of the whole, so that shapes and summed losses stay.
        """
        graph = self.replica.graph
        rng = np.random.RandomState(self._seed)
        axes = axes_of(graph.flow, batch.sample_axis)
        sample_axis = next((axes[node][0] for node in graph.flow if node.name == FIRST_INPUT), 0)
        batch = replace(batch, sample_axis=sample_axis)
        if batch.size < _MIN_TO_SPLIT or not self._has_samples(batch):
            return
        order = rng.permutation(batch.size)
        held_out = order[: batch.size // 4]
        rest = order[batch.size // 4 :]
        self._held_out = [batch.take(np.resize(held_out, batch.size))]
        self.spare = [batch.take(np.resize(rest, batch.size))]
        count = min(steps, 64) if len(rest) > _SMALL_BATCH else 1
        draws = (rng.permutation(rest)[:_SMALL_BATCH] for _ in range(count))
        self._training = [batch.take(np.resize(rows, batch.size)) for rows in draws]

    def _has_samples(self, batch: Batch) -> bool:
        """Whether the rows are independent samples, unlike the nodes of a graph network.

        If they are, reordering them only reorders the outputs.
        """
        output_layers = self.replica.graph.output_layers
        rolled = batch.take(np.roll(np.arange(batch.size), 1))
        outputs = LossProbe(self.replica, batch, self.loss, output_layers).now
        rolled_outputs = LossProbe(self.replica, rolled, self.loss, output_layers).now
        for node, output in outputs.items():
            values = np.sort(output, axis=None)
            others = np.sort(rolled_outputs.get(node, output), axis=None)
            if not np.allclose(values, others, rtol=1e-3, atol=1e-3 * np.abs(values).max()):
                return False
        return True

    def begin(self, trial: Trial, initial: dict[str, NDArray]) -> Trial:
        """Set `trial` to step 0, with the `initial` values as its parameters."""
        trial.state = Training(self.replica, self.loss, initial, self.optimizer_spec, trial.rate)
        trial.losses = []
        return trial

    def advance(self, trial: Trial, steps: int, tick: Callable[[], object] = lambda: None) -> Trial:
        """Go on until there have been `steps` in all, or the loss is no longer finite."""
        losses = trial.losses
        mx.random.seed(self._seed + len(losses))
        while len(losses) < steps and not trial.has_ended:
            losses.append(trial.state.step(self._training[len(losses) % len(self._training)]))
            tick()
            done = len(losses)
            if self._held_out and (done == steps or _is_checkpoint(done)):
                trial.held_out[done] = [trial.state.objective(x).value() for x in self._held_out]
        return trial

    @cached_property
    def _constant(self) -> ConstantOutput:
        batches = self.spare if len(self.spare) > 1 else [*self.spare, *self._training]
        return ConstantOutput(self.replica, batches, self.loss)

    def standing(self, trial: Trial, on_training: bool = False) -> tuple[Baseline, float]:
        """The baseline and the trial's loss, on samples that it has not trained on by default."""
        if trial.has_ended:
            return Baseline(0, 1), np.inf
        if self._held_out and not on_training:
            batches = self._held_out
            curves = list(trial.held_out.values())
        else:
            steps = range(len(trial.losses))[window(len(trial.losses))]
            batches = [self._training[step % len(self._training)] for step in steps]
            curves = [trial.latest()]
        indices = of_one_shape(batches)
        constant = self._constant
        indices = indices[:: math.ceil(len(indices) / _MAX_JUDGED)]
        judged = [batches[index] for index in indices]
        with self.replica.using(trial.state.weights):
            baseline = constant.baseline(self.replica, judged, self.loss)
        mean_losses = np.array(curves)[:, indices].mean(axis=1)
        return baseline, float(np.fmin.reduce(mean_losses))

    def gain(self, trial: Trial, on_training: bool = False) -> float:
        """The trial's gain over the baseline, or its final training gain if it has collapsed."""
        baseline, loss = self.standing(trial, on_training)
        gain = baseline.gain(loss)
        if self._held_out and not on_training and gain > MIN_GAIN:
            at_the_end = self.gain(trial, on_training=True)
            return gain if at_the_end > MIN_GAIN else at_the_end
        return gain

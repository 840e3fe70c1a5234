"""Short training runs on a replica, and what their losses say."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..arrays import classic
from ..errors import MxinitError, cause, choice
from ..graph.axes import axes_of
from ..graph.nodes import Node, Operator
from ..replica import Replica
from ..replica.batch import Batch
from ..replica.capture import Visitor, just_run
from .objective import Loss, objective
from .steps import Training

FEW_STEPS = 6  # in fewer, one hard batch looks like divergence


@dataclass(eq=False)
class Trial:
    """One start at one rate. `losses[i]` is the mean loss on batch i, before the step on it."""

    name: str
    rate: float
    losses: list[float] = field(default_factory=list)
    training: Training | None = None  # while it can go on

    @property
    def has_exploded(self) -> bool:
        """Whether the loss is beyond recovery, so that more steps would be wasted."""
        first, last = self.losses[0], self.losses[-1]
        return not math.isfinite(last) or last - first > 1e3 * (abs(first) + 1)

    def score(self, steps: int | None = None) -> float:
        """The mean loss over the last 30% of `steps`."""
        steps = steps or len(self.losses)
        if self.has_exploded or len(self.losses) < steps:
            return math.inf
        return float(np.mean(self.losses[int(0.7 * steps) : steps]))

    @property
    def diverges(self) -> bool:
        """Whether the loss has ended well above where it began."""
        has_risen = self.score() > self.losses[0] + 0.5 * abs(self.losses[0])
        return self.has_exploded or (has_risen and len(self.losses) >= FEW_STEPS)

    def run(self, batches: Callable[[int], Batch], steps: int, tick: Callable[[], Any]) -> None:
        """Go on until there have been `steps` in all, or the loss explodes."""
        assert self.training
        while len(self.losses) < steps and not (self.losses and self.has_exploded):
            self.losses.append(self.training.step(batches(len(self.losses))))
            tick()


def notches(rate: float, count: int) -> float:
    """The rate `count` half decades away, where 1, 3, 10 and so on are half a decade apart."""
    place = round(2 * math.log10(rate)) + count
    return float(f"{3 if place % 2 else 1}e{place // 2}")


def make_optimizer(name: Any, settings: dict[str, Any] | None) -> mx.optimizer.Optimizer:
    """One of MXNet's optimizers, by its name."""
    name = choice("optimizer", name, mx.optimizer.Optimizer.opt_registry)
    try:
        return mx.optimizer.create(name, **(settings or {}))
    except (TypeError, AssertionError) as error:
        raise MxinitError(f"{name} does not take these optimizer_params: {cause(error)}") from None


def set_rate(optimizer: mx.optimizer.Optimizer, rate: float) -> None:
    """Give `optimizer` a rate. A schedule keeps its shape, and peaks at that rate."""
    optimizer.lr, schedule = rate, optimizer.lr_scheduler
    if schedule:
        for key in {"base_lr", "base_lr_orig", "warmup_final_lr"} & vars(schedule).keys():
            setattr(schedule, key, rate)


def mean_loss(
    replica: Replica, batches: Sequence[Batch], loss: Loss | None, visit: Visitor = just_run
) -> float:
    """The loss with the replica's present weights."""
    passes = (replica.run(batch, visit, loss is None) for batch in batches)
    return float(np.mean([objective(replica, p.result, p.batch, loss).value() for p in passes]))


def use_of_the_input(
    replica: Replica, batches: Sequence[Batch], loss: Loss | None, real: float | None = None
) -> float:
    """By what share the loss, which is `real`, rises when each sample gets another one's output.

    A net that has learned only the labels' average scores 0, whatever its loss is.
    """
    axes = axes_of(replica.graph.flow, batches[0].sample_axis)
    # Each by another step, or two towers that are matched with each other would stay matched.
    exits = {node: place for place, node in enumerate(replica.graph.exits)}

    def shifted(node: Node, inputs: list[NDArray], run: Operator) -> list[NDArray]:
        outputs = run(inputs)
        if node in exits:
            axis = axes[node][0]
            count = outputs[0].shape[axis]
            order = np.roll(np.arange(count), 1 + exits[node] % max(count - 1, 1))
            outputs[0] = mx.nd.take(classic(outputs[0]), mx.nd.array(order), axis)
        return outputs

    real = mean_loss(replica, batches, loss) if real is None else real
    confused = mean_loss(replica, batches, loss, shifted)
    return (confused - real) / (abs(confused) or 1) if exits else 1.0

"""The user's optimizer, as their Trainer or Module would set it up for a first step."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import gluon

from ..arrays import as_numpy, to_mxnet
from ..errors import MxinitError, cause, choice
from ..model import GluonModel, Model, ModuleModel

# What MXNet's optimizers gather outside their states, and what it is before the first step.
_UNUSED: dict[str, Any] = {
    "m_schedule": 1.0,
    "cur_lr": None,
    "last_lr": None,
    "cumgrads": {},
    "weight_previous": {},
}
_STEPS_TO_THE_PEAK = 1000  # of a schedule that does not say how long it warms up


class OptimizerSpec:
    """`given` is a name with `settings`, an Optimizer or a Trainer. It is never changed.

    `rate` is its rate, or the peak of its schedule. `indices` are the parameters that it updates,
    under the numbers by which it knows them.
    """

    def __init__(self, model: Model, given: Any, settings: dict[str, Any] | None = None) -> None:
        self._model, self._trainer = model, _trainer_of(given)
        if isinstance(model, ModuleModel):
            names = list(model.device_arrays())
        else:
            names = sorted(model.declared())  # as a Trainer has them; Nadam depends on the order
        self.indices = {name: index for index, name in enumerate(names)}
        optimizer = given.optimizer if isinstance(given, gluon.Trainer) else given
        if not isinstance(optimizer, mx.optimizer.Optimizer):
            optimizer = self._create(optimizer, dict(settings or {}))
        elif settings:
            raise MxinitError("optimizer_params go only with the name of an optimizer")
        self.is_rate_given = not isinstance(given, str) or bool(
            {"learning_rate", "lr_scheduler"} & set(settings or ())
        )
        self._template = _unused(optimizer)
        self._divides = isinstance(model, GluonModel)  # by the n of `trainer.step(n)`
        if self._trainer and isinstance(model, GluonModel):
            # AMP divides `_scale` by a factor that it also puts on the loss.
            scale = getattr(self._trainer, "_amp_original_scale", self._trainer._scale)
            self._template.rescale_grad = scale
            own = model.parameters
            if any(own.get(param.name) is param for param in self._trainer._params):
                self.indices = {n: i for n, i in self.indices.items() if own[n]._trainer}
        self._schedule: Callable[[], Any] = partial(copy.deepcopy, self._template.lr_scheduler)
        schedule = self._schedule()
        steps = sorted({*range(_STEPS_TO_THE_PEAK), getattr(schedule, "warmup_steps", 0)})
        first = self._template.begin_num_update
        self.rate = float(
            max(schedule(first + step) for step in steps) if schedule else optimizer.lr
        )

    def follow(self, rescale_grad: float, rates: Sequence[float], factor: float) -> None:
        """Step as a run did: with its `rescale_grad`, and `factor` times its learning rates.

        `rates` has those of its first steps, unless the optimizer has a schedule.
        """
        self._divides = False
        self._template.rescale_grad = rescale_grad
        schedule = self._template.lr_scheduler
        if schedule:
            self._schedule = lambda: _scaled(copy.deepcopy(schedule), factor)
            self.rate *= factor
        else:
            first = self._template.begin_num_update + 1
            self._schedule = lambda: (
                lambda n: factor * rates[min(max(n - first, 0), len(rates) - 1)]
            )
            self.rate = factor * max(rates[:_STEPS_TO_THE_PEAK])

    @property
    def unit(self) -> str:
        """A sentence on what a learning rate is meant for, with the place for the divisor."""
        return " The learning rates are for trainer.step({})." if self._divides else ""

    def _create(self, name: Any, settings: dict[str, Any]) -> mx.optimizer.Optimizer:
        if not isinstance(name, str):
            raise MxinitError(f"optimizer must be a name, an Optimizer or a Trainer, not {name!r}")
        name = choice("optimizer", name, mx.optimizer.Optimizer.opt_registry)
        settings["lr_scheduler"] = copy.deepcopy(settings.get("lr_scheduler"))  # MXNet writes to it
        if isinstance(self._model, ModuleModel):
            bound = self._model.bound
            settings.setdefault("rescale_grad", 1 / bound._exec_group.batch_size)
            settings.update(sym=bound.symbol, param_idx2name=dict(enumerate(self.indices)))
        try:
            return mx.optimizer.create(name, **settings)
        except (TypeError, AssertionError, AttributeError) as error:
            raise MxinitError(
                f"{name} does not take these optimizer_params: {cause(error)}"
            ) from None

    def optimizer(self, rate: float) -> mx.optimizer.Optimizer:
        """A new optimizer at `rate`. A schedule keeps its shape, and peaks at that rate."""
        made = copy.deepcopy(self._template)
        made.lr = rate
        made.lr_scheduler = self._schedule()
        if made.lr_scheduler and self.rate and rate != self.rate:
            made.lr_scheduler = _scaled(made.lr_scheduler, rate / self.rate)
        if isinstance(self._model, GluonModel):
            made.param_dict = {i: self._model.parameters[n] for n, i in self.indices.items()}
        else:
            made.idx2name = {index: name for name, index in self.indices.items()}
        return made

    def divisor(self, count: int, samples: int) -> int:
        """The n of `trainer.step(n)` for a loss of `count` values; 1 for a Module.

        It is that of the Trainer's last step, unless that was the size of another batch.
        """
        if not self._divides:
            return 1
        if not (self._trainer and self._trainer.optimizer.num_update):
            return count
        used = round(self._trainer._scale / self._trainer.optimizer.rescale_grad)
        return used if used and (used in (1, samples) or count == 1) else count

    @cached_property
    def has_rate(self) -> bool:
        """Whether the rate makes a difference. To AdaDelta it makes none."""
        if "learning_rate" in inspect.signature(type(self._template)).parameters:
            return True
        return bool((self._first_step([(3, 2)], 0.1) != self._first_step([(3, 2)], 0.01)).any())

    @cached_property
    def is_elementwise(self) -> bool:
        """Whether a step on two parameters moves them as it moves both in one vector."""
        if not type(self._template).__module__.startswith("mxnet."):
            return False  # it may treat a parameter by its size, which no small test would show
        try:
            apart, whole = (self._first_step(shapes, 0.1) for shapes in ([(2, 2), (2,)], [(6,)]))
        except AssertionError:  # it takes only matrices
            return False
        return bool(whole.all()) and np.array_equal(apart, whole)

    def _first_step(self, shapes: list[Any], rate: float) -> np.ndarray:
        twin, ends = copy.deepcopy(self._template), np.cumsum(list(map(math.prod, shapes)))
        # Some read the schedule before they count the step, so their first parameter lags.
        twin.lr_scheduler = twin.lr_scheduler and (lambda step: rate / (1 + step))
        twin.lr, twin.lr_mult = rate, {}
        values = np.random.RandomState(0).standard_normal((2, 6)).astype("float32")
        gradients, weights = (
            [to_mxnet(part.reshape(shape)) for part, shape in zip(np.split(row, ends), shapes)]
            for row in values
        )
        mx.optimizer.get_updater(twin)(list(range(len(shapes))), gradients, weights)
        return np.concatenate([as_numpy(weight).reshape(-1) for weight in weights]) - values[1]


def _scaled(schedule: Callable[[int], float], factor: float) -> Callable[[int], float]:
    return lambda step: schedule(step) * factor


def _trainer_of(given: Any) -> gluon.Trainer | None:
    if isinstance(given, gluon.Trainer):
        return given
    trainers = (getattr(p, "_trainer", None) for p in getattr(given, "param_dict", {}).values())
    return next((trainer for trainer in trainers if trainer and trainer.optimizer is given), None)


def _unused(optimizer: mx.optimizer.Optimizer) -> mx.optimizer.Optimizer:
    """A copy that has taken no step, and knows no parameter."""
    twin = copy.deepcopy(optimizer)
    vars(twin).update({key: copy.copy(_UNUSED[key]) for key in _UNUSED.keys() & vars(twin)})
    twin._all_index_update_counts, twin.num_update = {0: {}}, twin.begin_num_update
    twin._index_update_count = twin._all_index_update_counts[0]
    schedule = twin.lr_scheduler
    counting = mx.lr_scheduler.FactorScheduler, mx.lr_scheduler.MultiFactorScheduler
    if isinstance(schedule, counting) and schedule.count:
        schedule.count = schedule.cur_step_ind = 0
        schedule.base_lr = schedule.warmup_final_lr if twin.lr is None else twin.lr
    return twin

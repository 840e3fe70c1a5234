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
    """Makes new optimizers like `given`: a name with `settings`, an Optimizer or a Trainer.

    `given` is never changed. `rate` is its learning rate, or the peak of its schedule. `indices`
    maps the names of the parameters that it updates to the numbers by which it knows them.
    """

    def __init__(self, model: Model, given: Any, settings: dict[str, Any] | None = None) -> None:
        self._model = model
        self._trainer = _trainer_of(given)
        self.indices = _indices(model)
        optimizer = given.optimizer if isinstance(given, gluon.Trainer) else given
        if not isinstance(optimizer, mx.optimizer.Optimizer):
            optimizer = self._create(optimizer, dict(settings or {}))
        elif settings:
            raise MxinitError("optimizer_params go only with the name of an optimizer")
        sets_rate = not {"learning_rate", "lr_scheduler"}.isdisjoint(settings or ())
        self.is_rate_given = sets_rate or not isinstance(given, str)
        self._template = _unused(optimizer)
        #: Whether the gradient is divided by the n of `trainer.step(n)`.
        self.has_divisor = isinstance(model, GluonModel)
        if self._trainer and isinstance(model, GluonModel):
            self._adopt_trainer(self._trainer, model)
        self._schedule: Callable[[], Any] = partial(copy.deepcopy, self._template.lr_scheduler)
        schedule = self._schedule()
        if schedule:
            self.rate = _peak(schedule, self._template.begin_num_update)
        else:
            self.rate = float(optimizer.lr)

    def _adopt_trainer(self, trainer: gluon.Trainer, model: GluonModel) -> None:
        """Take over the Trainer's gradient scale, and update only what a Trainer updates."""
        # AMP divides `_scale` by a factor that it also puts on the loss.
        self._template.rescale_grad = getattr(trainer, "_amp_original_scale", trainer._scale)
        own = model.parameters
        if any(own.get(param.name) is param for param in trainer._params):
            self.indices = {name: i for name, i in self.indices.items() if own[name]._trainer}

    def follow(self, rescale_grad: float, rates: Sequence[float], factor: float) -> None:
        """Step as a run did: with its `rescale_grad`, and `factor` times its learning rates.

        `rates` has those of its first steps, unless the optimizer has a schedule.
        """
        self.has_divisor = False
        self._template.rescale_grad = rescale_grad
        schedule = self._template.lr_scheduler
        if schedule:
            self._schedule = lambda: _scaled(copy.deepcopy(schedule), factor)
            self.rate *= factor
        else:
            first = self._template.begin_num_update + 1

            def replayed(step: int) -> float:
                index = min(max(step - first, 0), len(rates) - 1)
                return factor * rates[index]

            self._schedule = lambda: replayed
            self.rate = factor * max(rates[:_STEPS_TO_THE_PEAK])

    @property
    def unit(self) -> str:
        """A sentence that says which `trainer.step(n)` the learning rates assume, with {} for n."""
        return " The learning rates are for trainer.step({})." if self.has_divisor else ""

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
        """A new optimizer with this learning rate. A schedule is scaled so that it peaks there."""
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
        if not self.has_divisor:
            return 1
        if not (self._trainer and self._trainer.optimizer.num_update):
            return count
        used = round(self._trainer._scale / self._trainer.optimizer.rescale_grad)
        if used and (used in (1, samples) or count == 1):
            return used
        return count

    @cached_property
    def has_rate(self) -> bool:
        """Whether the learning rate makes a difference. To AdaDelta it makes none."""
        if "learning_rate" in inspect.signature(type(self._template)).parameters:
            return True
        return bool((self._first_step([(3, 2)], 0.1) != self._first_step([(3, 2)], 0.01)).any())

    @cached_property
    def is_elementwise(self) -> bool:
        """Whether a step on two parameters moves them as it moves both in one vector."""
        if not type(self._template).__module__.startswith("mxnet."):
            return False  # it may treat a parameter by its size, which no small test would show
        try:
            apart = self._first_step([(2, 2), (2,)], 0.1)
            whole = self._first_step([(6,)], 0.1)
        except AssertionError:  # it takes only matrices
            return False
        return bool(whole.all()) and np.array_equal(apart, whole)

    def _first_step(self, shapes: list[Any], rate: float) -> np.ndarray:
        """The change that a first step makes to six test values, in parameters of `shapes`."""
        twin = copy.deepcopy(self._template)
        # Some read the schedule before they count the step, so their first parameter lags.
        if twin.lr_scheduler:
            twin.lr_scheduler = lambda step: rate / (1 + step)
        twin.lr = rate
        twin.lr_mult = {}
        gradient, before = np.random.RandomState(0).standard_normal((2, 6)).astype("float32")
        gradients = _split(gradient, shapes)
        weights = _split(before, shapes)
        mx.optimizer.get_updater(twin)(list(range(len(shapes))), gradients, weights)
        after = np.concatenate([as_numpy(weight).reshape(-1) for weight in weights])
        return after - before


def _split(vector: np.ndarray, shapes: list[Any]) -> list[mx.nd.NDArray]:
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    return [to_mxnet(part.reshape(shape)) for part, shape in zip(np.split(vector, ends), shapes)]


def _indices(model: Model) -> dict[str, int]:
    """The number by which an optimizer knows each parameter."""
    if isinstance(model, ModuleModel):
        names = list(model.device_arrays())
    else:
        names = sorted(model.declared())  # as a Trainer has them; Nadam depends on the order
    return {name: index for index, name in enumerate(names)}


def _peak(schedule: Callable[[int], float], first_step: int) -> float:
    """The highest learning rate of a schedule, early on or at the end of its warm-up."""
    steps = sorted({*range(_STEPS_TO_THE_PEAK), getattr(schedule, "warmup_steps", 0)})
    return float(max(schedule(first_step + step) for step in steps))


def _scaled(schedule: Callable[[int], float], factor: float) -> Callable[[int], float]:
    return lambda step: schedule(step) * factor


def _trainer_of(given: Any) -> gluon.Trainer | None:
    if isinstance(given, gluon.Trainer):
        return given
    for param in getattr(given, "param_dict", {}).values():
        trainer = getattr(param, "_trainer", None)
        if trainer and trainer.optimizer is given:
            return trainer
    return None


def _unused(optimizer: mx.optimizer.Optimizer) -> mx.optimizer.Optimizer:
    """A copy that has taken no step, and knows no parameter."""
    twin = copy.deepcopy(optimizer)
    for key in _UNUSED.keys() & vars(twin):
        vars(twin)[key] = copy.copy(_UNUSED[key])
    twin._all_index_update_counts = {0: {}}
    twin.num_update = twin.begin_num_update
    twin._index_update_count = twin._all_index_update_counts[0]
    schedule = twin.lr_scheduler
    counting = mx.lr_scheduler.FactorScheduler, mx.lr_scheduler.MultiFactorScheduler
    if isinstance(schedule, counting) and schedule.count:
        schedule.count = 0
        schedule.cur_step_ind = 0
        schedule.base_lr = schedule.warmup_final_lr if twin.lr is None else twin.lr
    return twin

"""What only the real loop shows: its batches, its gradient buffers, and what it predicts on."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from mxnet import gluon
from mxnet.ndarray import NDArray

from ..arrays import evenly_spaced
from ..diagnosis import thresholds as limit
from ..diagnosis.findings import ERROR, WARNING, Finding
from ..diagnosis.sample import Sample
from ..model import GluonModel, open_model

_MAX_BATCHES = 64
_MAX_FEATURES = 256
_MAX_VALUES = 1 << 14


class _Scale(NamedTuple):
    shape: tuple[int, ...]
    mean: float
    std: float


class LoopChecks:
    """Gathers a few numbers from each sample of a run."""

    def __init__(self) -> None:
        self._batches: list[list[tuple[np.ndarray, np.ndarray, int]]] = []
        self._trained_on: list[_Scale] = []
        self._predicted_on: list[_Scale] = []
        self._piled: Counter[bool] = Counter()
        self._predictions = 0
        self._lengths: Counter[int] = Counter()  # of the first axis

    def add_sample(self, sample: Sample) -> None:
        """Note the moments of each feature of the first input and of the first label."""
        data, labels = sample.inputs_and_labels()
        arrays = [x.asnumpy() for x in (*data[:1], *labels[:1]) if _is_dense(x)]
        self._lengths.update(len(array) for array in arrays[:1] if array.ndim)
        model = open_model(sample.model)
        blocks = model.blocks if isinstance(model, GluonModel) else ()
        is_time_major = any(getattr(block, "_layout", "") == "TNC" for block in blocks)
        moments = []
        for values in arrays:
            table = np.moveaxis(np.atleast_1d(values), int(is_time_major and values.ndim > 1), 0)
            table = table.reshape(len(table), -1)
            table = evenly_spaced(table, _MAX_FEATURES).astype(float)
            moments.append((table.mean(axis=0), table.var(axis=0), len(table)))
        self._batches.append(moments)
        self._trained_on += map(_scale, arrays[:1])
        if len(self._batches) == _MAX_BATCHES:
            del self._batches[1::2], self._trained_on[1::2]

    @property
    def has_batches(self) -> bool:
        """Whether the first axis keeps its length. If not, it runs along a single sequence."""
        commonest = max(self._lengths.values(), default=0)
        return 3 * commonest >= 2 * sum(self._lengths.values())

    def add_gradients(self, buffers: list[NDArray]) -> None:
        """Note whether gradients that are added up had been cleared after the last update."""
        if buffers:
            self._piled[any(buffer.asnumpy().any() for buffer in buffers)] += 1

    def add_prediction(self, array: Any) -> None:
        """Note the first input of a pass outside training, unless it is a dummy."""
        self._predictions += 1
        is_power_of_two = self._predictions & (self._predictions - 1) == 0
        if _is_dense(array) and is_power_of_two:
            scale = _scale(array.asnumpy())
            if scale.std > 0:
                self._predicted_on.append(scale)

    def findings(self, layer: str, step: int, has_fixed_data: bool) -> list[Finding]:
        """What the loop shows. The order of data that another net makes is no fault."""
        found = (
            ("ordered_batches", self._order() if has_fixed_data and self.has_batches else None),
            ("piled_gradient", self._pile()),
            ("prediction_differs", self._prediction()),
        )
        return [Finding(kind, WARNING, layer, *said, step) for kind, said in found if said]

    def _order(self) -> tuple[float, str] | None:
        """The variance between batches, over what drawing them at random would give."""
        ratio = 0.0
        for column in zip(*self._batches):
            size = Counter(len(mean) for mean, _, _ in column).most_common(1)[0][0]
            alike = [moments for moments in column if len(moments[0]) == size and moments[2] > 3]
            if len(alike) > 7:
                between = np.var([mean for mean, _, _ in alike], axis=0, ddof=1).sum()
                by_chance = np.mean([variance.sum() / (n - 1) for _, variance, n in alike])
                ratio = max(ratio, between / (by_chance + 1e-3 * between or 1))
        if not ratio > limit.MAX_ORDER:
            return None
        return ratio, (
            f"The batches differ from each other {ratio:.3g} times as much as random ones would, "
            "so each undoes what the last has taught. Shuffle the training data in each epoch."
        )

    def _pile(self) -> tuple[float, str] | None:
        if self._piled[True] < 2 or self._piled[False]:
            return None
        return self._piled[True], (
            "With grad_req='add', the gradients are never cleared, so each update repeats all "
            "those before it. Call zero_grad() on the parameters after each update."
        )

    def _prediction(self) -> tuple[float, str] | None:
        if not self._trained_on:
            return None
        shapes, means, stds = zip(*self._trained_on)
        sizes = {shape[2:] for shape in shapes}
        faults = []
        for shape, mean, std in self._predicted_on:
            distance = max(min(means) - mean, mean - max(means)) / (max(stds) or 1)
            if distance > 1 or not min(stds) / limit.MAX_SCALE < std < max(stds) * limit.MAX_SCALE:
                usual = f"{np.mean(means):.3g} and {np.mean(stds):.3g}"
                faults.append((std, f"a mean of {mean:.3g} and a std of {std:.3g}, but {usual}"))
            elif len(shape) > 3 and len(sizes) == 1 and shape[2:] not in sizes:
                faults.append((shape[-1], f"the size {shape[2:]}, but {shapes[0][2:]}"))
        if 2 * len(faults) <= len(self._predicted_on):
            return None
        return faults[0][0], (
            f"Outside training, the inputs have {faults[0][1]} in it. Prepare both in the same way."
        )


def non_finite(step: int, source: str, value: float) -> Finding:
    """The finding for a step whose `source` has the first value that is not a number."""
    where = {
        "data": "The data or labels of step {} hold NaN or infinity. Drop or fill those values.",
        "layer": "At step {}, NaN or infinity arose in a layer, though the data is finite.",
        "loss": "At step {}, the loss is NaN or infinite, though the net's output is finite. Look "
        "in the loss for a root, a logarithm or a division.",
    }
    return Finding("non_finite", ERROR, source, value, where[source].format(step), step, source)


def added_gradients(model: Any) -> list[NDArray]:
    """The gradient buffers of a block or a Module to which each backward pass adds."""
    if isinstance(model, gluon.Block):
        params = GluonModel(model).parameters.values()
        return [param._grad[0] for param in params if param.grad_req == "add" and param._grad]
    group = model._exec_group
    return [
        x
        for name, x in group.execs[0].grad_dict.items()
        if group.grad_req.get(name) == "add" and x is not None
    ]


def _is_dense(array: Any) -> bool:
    return isinstance(array, NDArray) and array.stype == "default" and array.size > 0


def _scale(values: np.ndarray) -> _Scale:
    some = evenly_spaced(values.reshape(-1), _MAX_VALUES).astype(float)
    return _Scale(values.shape, float(some.mean()), float(some.std()))

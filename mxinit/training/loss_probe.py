"""What the loss makes of the last layers' outputs, whatever the layers before them do."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..arrays import (
    allocate,
    arrays_in,
    as_numpy,
    form_of,
    in_this_mode,
    map_arrays,
    to_mxnet,
)
from ..graph.axes import axes_of
from ..graph.nodes import Node, Operator, evaluate, upstream
from ..replica import Replica
from ..replica.batch import Batch
from ..replica.replica import make_variables
from ..worker import check_cancelled
from .objective import Loss, backward, gradient_of, objective

Values = dict[Node, np.ndarray]


class LossProbe:
    """The part of a replica from `starts` to the loss. `now` has their present outputs.

    Any noise in it is the same each time, so that only a change to those outputs shows.
    """

    def __init__(
        self, replica: Replica, batch: Batch, loss: Loss | None, starts: list[Node]
    ) -> None:
        self._replica, self._loss, graph = replica, loss, replica.graph
        after = graph.downstream(starts)
        before = [n for n in graph.nodes if n.carries_data and n not in after and not n.implicit]
        read = {s for node in upstream(graph.outputs, before) for s in node.inputs}
        wanted = {*starts, *(read | set(graph.outputs)).intersection(before)}
        self._given: dict[Node, list[NDArray]] = {}

        def keep(node: Node, inputs: list[NDArray], run: Operator) -> list[NDArray]:
            outputs = run(inputs)
            if node in wanted:
                self._given[node] = [output.detach() for output in outputs]
            return outputs

        run = replica.run(batch, keep, loss is None)
        self._batch, self._form = batch, map_arrays(lambda _: np.empty(0), run.result)
        self.now = {node: self._given[node][0].asnumpy() for node in starts if node in self._given}
        self.axes = axes_of(graph.flow, batch.sample_axis)
        self._units = {node: self.axes[node][1] % len(node.shape) for node in self.now}
        self._others: list[Batch] = []
        widths = [node.shape[axis] for node, axis in self._units.items()]
        # The classes may be made after the last layers, by a reshape or a product.
        widths += [node.shape[-1] for node in graph.outputs if len(node.shape) > 1]
        self.units = min(widths, default=0)
        self._reseeds = False  # unless it has to: that takes longer than most tails do
        if self.now and replica.reseeds:
            self._reseeds = self.loss(self.now) != self.loss(self.now)

    @property
    def has_one_label(self) -> bool:
        """Whether all samples have the same label."""
        columns = zip(*(arrays_in(batch.label) for batch in (self._batch, *self._others)))
        labels = [np.stack(list(map(as_numpy, column))) for column in columns]
        return bool(labels) and all(label.min() == label.max() for label in labels)

    @contextmanager
    def averaged_with(self, others: list[Batch]) -> Iterator[None]:
        """For a while, `loss` and `gradient` are means over more batches of the same shape."""
        self._others = others
        try:
            yield
        finally:
            self._others = []

    def loss(self, values: Values, labels: dict[int, np.ndarray] | None = None) -> float:
        """The mean loss, if the outputs were `values` and some of the label arrays `labels`."""
        value = self._objective(values, self._with(labels) if labels else self._batch)[0].value()
        value = float(np.mean([value, *(self.loss_on(batch, values) for batch in self._others)]))
        return value if math.isfinite(value) else math.inf

    def loss_on(self, batch: Batch, values: Values) -> float:
        """The mean loss on another batch of the same shape, if the outputs were `values`."""
        return self._objective(values, batch, recompute=True)[0].value()

    def gradient(self, values: Values, other: Batch | None = None) -> tuple[float, Values]:
        """The mean loss at `values`, perhaps on an `other` batch, and its gradient."""
        if self._others and not other:
            each = [self.gradient(values, batch) for batch in (self._batch, *self._others)]
            losses, gradients = zip(*each)
            mean = {node: np.mean([x[node] for x in gradients], axis=0) for node in values}
            return float(np.mean(losses)), mean
        goal, arrays = self._objective(values, other or self._batch, True, bool(other))
        backward(goal.terms)
        found = {node: gradient_of(array) for node, array in arrays.items()}
        value, scale = goal.measure()
        return value, {
            node: np.zeros(node.shape) if slope is None else scale * as_numpy(slope).astype(float)
            for node, slope in found.items()
        }

    def _with(self, labels: dict[int, np.ndarray]) -> Batch:
        places = itertools.count()

        def changed(array: NDArray) -> NDArray:
            values = labels.get(next(places))
            return array if values is None else to_mxnet(values.astype(array.dtype), array.ctx)

        return replace(self._batch, label=map_arrays(changed, self._batch.label))

    def _objective(
        self, values: Values, batch: Batch, differentiable: bool = False, recompute: bool = False
    ) -> Any:
        check_cancelled()
        replica, graph = self._replica, self._replica.graph
        arrays = {n: to_mxnet(x.astype(self.now[n].dtype), replica.ctx) for n, x in values.items()}
        if differentiable:
            make_variables(list(arrays.values()), [allocate(form_of(x)) for x in arrays.values()])
        given = {
            **({} if recompute else self._given),
            **{n: [x, *self._given[n][1:]] for n, x in arrays.items()},
        }
        if self._reseeds:
            mx.random.seed(0)
        variables = {**replica.weights, **batch.variables}
        with replica.ctx, mx.autograd.record():
            outputs = iter(evaluate(list(zip(graph.outputs, graph.ports)), given, variables))
        result = map_arrays(lambda _: in_this_mode(next(outputs)), self._form)
        return objective(replica, result, batch, self._loss), arrays

    def spread_out(self, constants: dict[str, np.ndarray]) -> Values:
        """Outputs that are the same for every sample. `constants` go by the layer's weight."""
        values = {}
        for node, axis in self._units.items():
            shape = [-1 if place == axis else 1 for place in range(len(node.shape))]
            values[node] = np.broadcast_to(constants[node.weight or ""].reshape(shape), node.shape)
        return values

    def best_constant(self, per_unit: bool = True) -> tuple[dict[str, np.ndarray], float]:
        """For each layer the constant output with the least loss, and that loss.

        The units get constants of their own only as far as they differ by more than the noise of
        the batch. So a class that happens to be missing from it does not start at minus infinity.
        """
        names = dict.fromkeys(node.weight or "" for node in self.now)
        # Not from zero itself, where Gluon's sigmoid cross-entropy has a wrong gradient.
        start = {name: np.full(1, 1e-3) for name in names}
        if self.has_one_label:  # as if one more sample had the other
            tables = self._by_unit(self.gradient(self.spread_out(start))[1])
            shared = self._descend(start, {n: 2 * x.mean().reshape(1) for n, x in tables.items()})[
                0
            ]
            return shared, self.loss(self.spread_out(shared))
        shared, value = self._descend(start, {})
        if not per_unit:
            return shared, value
        for name in names:  # back from where the loss is flat, and no gradient would reach it
            while abs(shared[name][0]) > 1:
                nearer = {**shared, name: shared[name] / 2}
                if self.loss(self.spread_out(nearer)) > value + abs(value) / 100:
                    break
                shared = nearer
        start, pulls = dict(shared), {}
        for name, table in self._by_unit(self.gradient(self.spread_out(shared))[1]).items():
            pull, noise = table.sum(axis=1), table.var(axis=1).sum() * table.shape[1]
            pull -= pull.mean()
            if len(table) > 1 and 2 * noise < pull @ pull:
                start[name] = np.repeat(shared[name], len(table))
                pulls[name] = pull * max(noise / (pull @ pull), 1 / table.shape[1] ** 2)
        if not pulls:
            return shared, value
        found = self._descend(start, pulls)[0]
        return found, self.loss(self.spread_out(found))

    def _by_unit(self, slopes: Values) -> dict[str, np.ndarray]:
        tables: dict[str, list[np.ndarray]] = {}
        for node, slope in slopes.items():
            moved = np.moveaxis(slope, self._units[node], 0)
            tables.setdefault(node.weight or "", []).append(moved.reshape(len(moved), -1))
        return {name: np.hstack(parts) for name, parts in tables.items()}

    def _descend(
        self, start: dict[str, np.ndarray], pulls: dict[str, np.ndarray]
    ) -> tuple[dict[str, np.ndarray], float]:
        """Go from `start` to where the gradient is `pulls`, which is zero for a plain minimum."""
        from scipy.optimize import minimize  # slow to import

        ends = np.cumsum([len(constant) for constant in start.values()])
        origin = np.concatenate(list(start.values()))
        pull = np.concatenate([pulls.get(name, 0 * constant) for name, constant in start.items()])
        seen: list[tuple[float, np.ndarray]] = []

        def at(point: np.ndarray) -> tuple[float, np.ndarray]:
            value, slopes = self.gradient(self.spread_out(dict(zip(start, np.split(point, ends)))))
            tables = self._by_unit(slopes)
            slope = np.concatenate([tables[n].reshape(len(start[n]), -1).sum(1) for n in start])
            value -= pull @ (point - origin)
            if not np.isfinite([value, *slope]).all():
                return (2 * abs(seen[0][0]) + 1 if seen else 0), 0 * point
            seen.append((value, point.copy()))
            # What is left of float32's rounding would send a constant that has no effect far away.
            size = sum(np.abs(table).sum() for table in tables.values())
            return value, (slope - pull) * (np.abs(slope - pull).sum() > 1e-4 * size)

        options = {"maxfun": 60, "maxls": 30, "ftol": 1e-6, "gtol": 0}
        minimize(at, origin, jac=True, method="L-BFGS-B", options=options)
        value, best = min(seen, key=lambda pair: pair[0], default=(math.inf, origin))
        return dict(zip(start, np.split(best, ends))), value

    def free_descent(
        self, start: Values, moved: Collection[Node], by_sign: bool = False
    ) -> tuple[Values | None, float]:
        """Move each value of the `moved` outputs downhill. Returns the step and the least loss.

        The step is None if the loss never turns up again, as with classes. For a regression it
        leads to the targets.
        """
        lowest, slopes = self.gradient(start)
        slopes = {node: slopes[node] for node in moved}
        size = math.sqrt(np.mean([np.mean(slope**2) for slope in slopes.values()]))
        if not 0 < size < math.inf:
            return None, lowest
        way = {n: -np.sign(slope) if by_sign else -slope / size for n, slope in slopes.items()}

        def at(power: float) -> float:
            return self.loss({**start, **{n: start[n] + 2.0**power * way[n] for n in way}})

        best, losses = 0.0, {0.0: at(0), 2.0: at(2)}
        stride = 2 if losses[2] < losses[0] < lowest else -2
        while abs(best) < 40:
            losses[best + stride] = losses.get(best + stride) or at(best + stride)
            gain = losses[best] - losses[best + stride]
            if losses[best] < lowest and abs(gain) <= 1e-3 * (lowest - losses[best]):
                return None, min(losses.values())
            if gain <= 0 and (stride > 0 or losses[best] < lowest):
                break
            best += stride
        else:
            return None, -math.inf if stride > 0 else lowest
        losses.update({power: at(power) for power in (best - 1, best + 1)})
        best = min(losses, key=losses.__getitem__)
        return {node: 2.0**best * step for node, step in way.items()}, losses[best]

    def floor(self, start: Values, enough: float) -> float:
        """The least loss that freely chosen outputs reach from `start`, or one below `enough`."""
        lowest = math.inf
        for _ in range(3):
            step, lowest = self.free_descent(start, start, by_sign=True)
            if not step or lowest <= enough:
                break
            start = {node: start[node] + step[node] for node in start}
        return lowest

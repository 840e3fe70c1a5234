"""Evaluate the loss as a function of the last layers' outputs, without the layers before."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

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
from ..graph.graph import Graph
from ..graph.nodes import Node, Operator, evaluate, upstream
from ..replica import Replica
from ..replica.batch import Batch
from ..replica.replica import make_variables
from ..worker import check_cancelled
from .objective import Loss, Objective, backward, gradient_of, objective

#: An array for the output of each of some nodes.
Values = dict[Node, np.ndarray]
#: By the name of a layer's weight, one number for all its units or one for each.
Constants = dict[str, np.ndarray]


def _side_inputs(graph: Graph, sources: list[Node]) -> set[Node]:
    """The nodes that do not depend on `sources`, and that are read after them or are outputs."""
    after = graph.downstream(sources)
    before = [n for n in graph.nodes if n.carries_data and n not in after and not n.implicit]
    read = set(graph.outputs)
    for node in upstream(graph.outputs, before):
        read.update(node.inputs)
    return read.intersection(before)


class LossProbe:
    """Runs the part of a replica from the nodes `sources` to the loss, on outputs chosen for them.

    `now` has their present outputs. Any noise, such as dropout, is the same in each run, so that
    only a change to those outputs shows.
    """

    def __init__(
        self, replica: Replica, batch: Batch, loss: Loss | None, sources: list[Node]
    ) -> None:
        graph = replica.graph
        self._replica = replica
        self._loss = loss
        self._batch = batch
        self._others: list[Batch] = []
        self._given: dict[Node, list[NDArray]] = {}  # the outputs that each run begins with
        wanted = {*sources, *_side_inputs(graph, sources)}

        def keep(node: Node, inputs: list[NDArray], run: Operator) -> list[NDArray]:
            outputs = run(inputs)
            if node in wanted:
                self._given[node] = [output.detach() for output in outputs]
            return outputs

        run = replica.run(batch, keep, loss is None)
        self._form = map_arrays(lambda _: np.empty(0), run.result)
        self.now = {node: self._given[node][0].asnumpy() for node in sources if node in self._given}
        self.axes = axes_of(graph.flow, batch.sample_axis)
        self._unit_axes = {node: self.axes[node][1] % len(node.shape) for node in self.now}
        widths = [node.shape[axis] for node, axis in self._unit_axes.items()]
        # The classes may be made after the last layers, by a reshape or a product.
        widths += [node.shape[-1] for node in graph.outputs if len(node.shape) > 1]
        self.units = min(widths, default=0)
        # Seeding takes longer than most runs of a probe, so it is done only if there is noise.
        self._reseeds = False
        if self.now and replica.reseeds:
            self._reseeds = self.loss(self.now) != self.loss(self.now)

    @property
    def has_one_label(self) -> bool:
        """Whether all samples have the same label."""
        per_batch = [arrays_in(batch.label) for batch in (self._batch, *self._others)]
        labels = [np.stack(list(map(as_numpy, column))) for column in zip(*per_batch)]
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
        """The mean loss if the outputs were `values`. `labels` replaces label arrays, by index."""
        batch = self._with_labels(labels) if labels else self._batch
        losses = [self._objective(values, batch)[0].value()]
        losses += [self.loss_on(other, values) for other in self._others]
        value = float(np.mean(losses))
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
        goal, arrays = self._objective(
            values, other or self._batch, differentiable=True, recompute=bool(other)
        )
        backward(goal.terms)
        found = {node: gradient_of(array) for node, array in arrays.items()}
        value, scale = goal.measure()
        result = {}
        for node, gradient in found.items():
            if gradient is None:
                result[node] = np.zeros(node.shape)
            else:
                result[node] = scale * as_numpy(gradient).astype(float)
        return value, result

    def _with_labels(self, labels: dict[int, np.ndarray]) -> Batch:
        indices = itertools.count()

        def changed(array: NDArray) -> NDArray:
            values = labels.get(next(indices))
            return array if values is None else to_mxnet(values.astype(array.dtype), array.ctx)

        return replace(self._batch, label=map_arrays(changed, self._batch.label))

    def _objective(
        self, values: Values, batch: Batch, differentiable: bool = False, recompute: bool = False
    ) -> tuple[Objective, dict[Node, NDArray]]:
        """The loss at `values`, and those as NDArrays. `recompute` is for another batch."""
        check_cancelled()
        replica = self._replica
        graph = self._replica.graph
        arrays = {n: to_mxnet(x.astype(self.now[n].dtype), replica.ctx) for n, x in values.items()}
        if differentiable:
            make_variables(list(arrays.values()), [allocate(form_of(x)) for x in arrays.values()])
        given = {} if recompute else dict(self._given)
        for node, array in arrays.items():
            given[node] = [array, *self._given[node][1:]]
        if self._reseeds:
            mx.random.seed(0)
        variables = {**replica.weights, **batch.variables}
        with replica.ctx, mx.autograd.record():
            outputs = iter(evaluate(list(zip(graph.outputs, graph.ports)), given, variables))
        result = map_arrays(lambda _: in_this_mode(next(outputs)), self._form)
        return objective(replica, result, batch, self._loss), arrays

    def broadcast(self, constants: Constants) -> Values:
        """Broadcast `constants`, which go by the name of a layer's weight, to whole outputs."""
        values = {}
        for node, axis in self._unit_axes.items():
            shape = [-1 if place == axis else 1 for place in range(len(node.shape))]
            values[node] = np.broadcast_to(constants[node.weight or ""].reshape(shape), node.shape)
        return values

    def best_constant(self, per_unit: bool = True) -> tuple[Constants, float]:
        """For each layer the constant output with the least loss, and that loss.

        The units get constants of their own only as far as they differ by more than the noise of
        the batch. So a class that happens to be missing from it does not start at minus infinity.
        """
        # Not zero itself, where Gluon's sigmoid cross-entropy has a wrong gradient.
        initial = {node.weight or "": np.full(1, 1e-3) for node in self.now}
        if self.has_one_label:  # as if one more sample had the other
            tables = self._gradient_by_unit(initial)
            targets = {name: 2 * table.mean().reshape(1) for name, table in tables.items()}
            shared, _ = self._descend(initial, targets)
            return shared, self.loss(self.broadcast(shared))
        shared, value = self._descend(initial, {})
        if not per_unit:
            return shared, value
        shared = self._off_the_plateau(shared, value)
        initial, targets = self._per_unit_problem(shared)
        if not targets:
            return shared, value
        found, _ = self._descend(initial, targets)
        return found, self.loss(self.broadcast(found))

    def _off_the_plateau(self, shared: Constants, loss: float) -> Constants:
        """Halve large constants while the `loss` hardly rises, as no gradient would reach them."""
        for name in list(shared):
            while abs(shared[name][0]) > 1:
                nearer = {**shared, name: shared[name] / 2}
                if self.loss(self.broadcast(nearer)) > loss + abs(loss) / 100:
                    break
                shared = nearer
        return shared

    def _per_unit_problem(self, shared: Constants) -> tuple[Constants, Constants]:
        """The arguments of `_descend` that give each unit a constant, where the units differ.

        The target gradient is the share of the present one that the batch's noise explains.
        """
        initial = dict(shared)
        targets = {}
        for name, table in self._gradient_by_unit(shared).items():
            gradient = table.sum(axis=1)
            gradient -= gradient.mean()
            signal = gradient @ gradient
            noise = table.var(axis=1).sum() * table.shape[1]
            if len(table) > 1 and 2 * noise < signal:
                initial[name] = np.repeat(shared[name], len(table))
                targets[name] = gradient * max(noise / signal, 1 / table.shape[1] ** 2)
        return initial, targets

    def _gradient_by_unit(self, constants: Constants) -> dict[str, np.ndarray]:
        _, gradients = self.gradient(self.broadcast(constants))
        return self._by_unit(gradients)

    def _by_unit(self, gradients: Values) -> dict[str, np.ndarray]:
        """For each weight, the gradients of its layer's outputs, with one row for each unit."""
        tables: dict[str, list[np.ndarray]] = {}
        for node, gradient in gradients.items():
            moved = np.moveaxis(gradient, self._unit_axes[node], 0)
            tables.setdefault(node.weight or "", []).append(moved.reshape(len(moved), -1))
        return {name: np.hstack(parts) for name, parts in tables.items()}

    def _descend(self, initial: Constants, targets: Constants) -> tuple[Constants, float]:
        """Go from `initial` to where the gradient is `targets`, which are zero by default."""
        from scipy.optimize import minimize  # slow to import

        ends = np.cumsum([len(constant) for constant in initial.values()])
        origin = np.concatenate(list(initial.values()))
        target = np.concatenate([targets.get(name, 0 * x) for name, x in initial.items()])
        seen: list[tuple[float, np.ndarray]] = []

        def as_constants(point: np.ndarray) -> Constants:
            return dict(zip(initial, np.split(point, ends)))

        def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradients = self.gradient(self.broadcast(as_constants(point)))
            tables = self._by_unit(gradients)
            sums = [tables[name].reshape(len(x), -1).sum(1) for name, x in initial.items()]
            gradient = np.concatenate(sums)
            value -= target @ (point - origin)
            if not np.isfinite([value, *gradient]).all():
                penalty = 2 * abs(seen[0][0]) + 1 if seen else 0
                return penalty, 0 * point
            seen.append((value, point.copy()))
            residual = gradient - target
            size = sum(np.abs(table).sum() for table in tables.values())
            if np.abs(residual).sum() > 1e-4 * size:
                return value, residual
            # What is left of float32's rounding would send a constant that has no effect far away.
            return value, 0 * residual

        options = {"maxfun": 60, "maxls": 30, "ftol": 1e-6, "gtol": 0}
        minimize(loss_and_gradient, origin, jac=True, method="L-BFGS-B", options=options)
        value, best = min(seen, key=lambda pair: pair[0], default=(math.inf, origin))
        return as_constants(best), value

    def free_descent(
        self, outputs: Values, moved: Collection[Node], by_sign: bool = False
    ) -> tuple[Values | None, float]:
        """Move each value of the `moved` outputs downhill. Returns the step and the least loss.

        The step is None if the loss never turns up again, as with classes. For a regression it
        leads to the targets.
        """
        initial_loss, gradients = self.gradient(outputs)
        gradients = {node: gradients[node] for node in moved}
        size = math.sqrt(np.mean([np.mean(gradient**2) for gradient in gradients.values()]))
        if not 0 < size < math.inf:
            return None, initial_loss
        if by_sign:
            direction = {node: -np.sign(gradient) for node, gradient in gradients.items()}
        else:
            direction = {node: -gradient / size for node, gradient in gradients.items()}

        def loss_at(power: float) -> float:
            changed = {node: outputs[node] + 2.0**power * x for node, x in direction.items()}
            return self.loss({**outputs, **changed})

        power, lowest = _line_search(loss_at, initial_loss)
        if power is None:
            return None, lowest
        return {node: 2.0**power * x for node, x in direction.items()}, lowest

    def floor(self, outputs: Values, enough: float) -> float:
        """The least loss that a descent from `outputs` reaches. It stops early below `enough`."""
        lowest = math.inf
        for _ in range(3):
            step, lowest = self.free_descent(outputs, outputs, by_sign=True)
            if not step or lowest <= enough:
                break
            outputs = {node: outputs[node] + step[node] for node in outputs}
        return lowest


def _line_search(
    loss_at: Callable[[float], float], initial_loss: float
) -> tuple[float | None, float]:
    """Find the power of 2 that is the best step length. Returns it and the least loss.

    The power is None if the loss has no minimum along the line.
    """
    best = 0.0
    losses = {0.0: loss_at(0), 2.0: loss_at(2)}
    stride = 2 if losses[2] < losses[0] < initial_loss else -2
    while abs(best) < 40:
        losses[best + stride] = losses.get(best + stride) or loss_at(best + stride)
        drop = losses[best] - losses[best + stride]
        has_improved = losses[best] < initial_loss
        if has_improved and abs(drop) <= 1e-3 * (initial_loss - losses[best]):
            return None, min(losses.values())
        if drop <= 0 and (stride > 0 or has_improved):
            for power in (best - 1, best + 1):
                losses[power] = loss_at(power)
            best = min(losses, key=losses.__getitem__)
            return best, losses[best]
        best += stride
    lowest = -math.inf if stride > 0 else initial_loss
    return None, lowest

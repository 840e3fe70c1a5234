"""Measure every layer's output and gradient on one batch."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..arrays import as_numpy, form_of, is_float
from ..errors import MxinitError, cause, integer, number
from ..graph.axes import axes_of
from ..graph.nodes import WEIGHTED, Node, upstream
from ..model import Model
from ..replica import Replica, open_ready
from ..replica.batch import Batch
from ..replica.replica import Pass
from ..threads import in_parallel
from ..training.objective import (
    Loss,
    backward,
    gradient_of,
    has_loss_layers,
    objective,
    returns_its_loss,
)
from ..worker import in_worker
from .features import input_stats
from .outputs import project
from .probes import RECORDED, Probes
from .statistics import Moments, attention_of, histograms, sample, share_of_copies, stacks
from .trace import InputStats, LayerStats, ParamStats, Trace


def record(
    model: Any,
    *data: Any,
    label: Any = None,
    loss: Loss | None = None,
    bins: int = 30,
    limits: tuple[float, float] | None = None,
) -> Trace:
    """Run one batch through a replica of `model`, forward and backward, and summarize each layer.

    Gradients are those of `loss(output, label)`, or else of a fixed random projection of the
    output. Each histogram has `bins` bins, over `limits` or else over the layer's own range.
    BatchNorm uses the batch's statistics, and dropout is off.
    """
    bins = integer("bins", bins, least=1)
    if limits is not None and not number("limits", limits[0]) < number("limits", limits[1]):
        raise MxinitError(f"limits must be (low, high) with low below high, not {limits}")
    return _record(open_ready(model, data), data, label, loss, bins, limits)


@in_worker
def _record(model: Model, data: Sequence[Any], label: Any, *settings: Any) -> Trace:
    with Replica(model, borrows=True) as replica:
        try:
            return Recording(replica, replica.batch(data, label), *settings).trace
        except ValueError:
            # A write to a borrowed array raises a plain ValueError, so try again with full copies.
            if not replica.has_borrowed:
                raise
    with Replica(model) as replica:
        return Recording(replica, replica.batch(data, label), *settings).trace


class Recording:
    """One forward and backward pass. `names` gives the row of `trace` for a node."""

    def __init__(
        self,
        replica: Replica,
        batch: Batch,
        loss: Loss | None,
        bins: int = 30,
        limits: tuple[float, float] | None = None,
    ) -> None:
        self._replica = replica
        self.is_differentiable = True
        self.backward_error = ""
        probes = Probes()
        run = replica.run(batch, probes, own_loss=loss is None)
        self.names = _unique({n: n.label for n in probes.outputs if n.kind in RECORDED})
        if not self.names:
            raise MxinitError("the model called no layer or activation on this data")
        self._flow = [
            node for node in upstream(run.calls) if node.carries_data and node.kind != "inner"
        ]
        self.axes = axes_of(self._flow, batch.sample_axis)
        self._rows: dict[Node, dict[str, Any]] = {}
        self._fingerprints: dict[Node, np.ndarray] = {}
        self._summarize_outputs(probes.outputs, bins, limits)
        inputs = self._summarize_inputs(probes.first_inputs)
        probes.outputs.clear()
        probes.first_inputs.clear()
        self.has_heads = any(node in self.names for node in run.graph.heads)
        params = self._summarize_weights()  # now: the backward pass moves running statistics
        value, failure = self._measure_gradients(run, loss, probes, params)
        paths = [self._names_on(path) for path in run.graph.main_paths]
        self.trace = Trace(
            self._layers(),
            notes=(f"No gradients: {failure}",) if failure else (),
            loss=value,
            params=tuple(ParamStats(**row) for row in params.values()),
            paths=tuple(dict.fromkeys(paths)),
            inputs=inputs,
            side_path=self._names_on(run.graph.side_path),
        )

    def _names_on(self, path: list[Node]) -> tuple[str, ...]:
        return tuple(self.names[node] for node in path if node in self.names)

    def _measure_gradients(
        self, run: Pass, loss: Loss | None, probes: Probes, params: dict[str, dict[str, Any]]
    ) -> tuple[float | None, str]:
        """Add gradient statistics to the rows of the layers and of `params`.

        Returns the loss if there is one, and the reason if there are no gradients.
        """
        probed = []
        variables = []
        for node in self.names:
            for probe in probes.variables.get(node, ()):
                probed.append(node)
                variables.append(probe)
        trainable = [name for name, row in params.items() if row["trainable"]]
        variables += [self._replica.weights[name] for name in trainable]
        probes.on_gradient = self._summarize_large_gradient
        value, gradients, failure = self._backward(run, loss, variables)
        if failure:
            return value, failure
        self._summarize_gradients(list(zip(probed, gradients)))
        for node in self.names.keys() & probes.variables:
            if self._rows[node]["grad_norm"] is None:
                self._rows[node].update(grad_std=0.0, grad_norm=0.0)
        self._summarize_weight_gradients(dict(zip(trainable, gradients[len(probed) :])), params)
        return value, ""

    def _summarize_large_gradient(self, node: Node, gradient: np.ndarray) -> None:
        if node in self.names:
            self._summarize_gradients([(node, gradient)])

    def _summarize_weight_gradients(
        self, gradients: dict[str, np.ndarray], params: dict[str, dict[str, Any]]
    ) -> None:
        for names, stack in stacks(gradients):
            moments = Moments(stack)
            for name, mean, std, norm in zip(names, moments.mean, moments.std, moments.norm):
                # A row-sparse gradient stores only this share of its values. The rest are zero.
                share = stack[0].size / math.prod(form_of(self._replica.weights[name])[0])
                std = math.hypot(std, mean * math.sqrt(1 - share)) * math.sqrt(share)
                params[name].update(grad_std=std, grad_norm=float(norm))

    def _summarize_outputs(
        self, outputs: dict[Node, NDArray], bins: int, limits: tuple[float, float] | None
    ) -> None:
        groups = list(stacks({n: as_numpy(outputs[n]) for n in self.names}, self.axes))

        def summarize(number: int) -> None:
            nodes, stack = groups[number]
            self._summarize_stack(nodes, stack, bins, limits)

        in_parallel(summarize, len(groups))

    def _summarize_stack(
        self, nodes: list[Node], stack: np.ndarray, bins: int, limits: tuple[float, float] | None
    ) -> None:
        """Make the rows of `nodes`, whose outputs are stacked along the first axis."""
        sample_axis, unit_axis = self.axes[nodes[0]]
        moments = Moments(stack, sample_axis, unit_axis)
        sampled = sample(stack)
        columns = {
            "mean": moments.mean.tolist(),
            "std": moments.std.tolist(),
            "signal": moments.signal.tolist() if moments.samples > 1 else [None] * len(nodes),
            "dead": moments.dead.tolist(),
            "saturated": _saturated_shares(nodes, sampled).tolist(),
            "histogram": histograms(sampled, bins, limits),
        }
        for node, fingerprints, *row in zip(nodes, moments.fingerprints(), *columns.values()):
            self._rows[node] = dict(zip(columns, row), grad_std=None, grad_norm=None)
            self._fingerprints[node] = fingerprints
        for node, values in zip(nodes, stack):
            if node.kind == "softmax":
                self._rows[node].update(attention_of(values, _softmax_axis(node)))
            elif values.ndim == 3 and unit_axis in (-1, 2):
                self._rows[node]["across_positions"] = _std_across_positions(values, sample_axis)

    def _summarize_inputs(self, read: dict[Node, NDArray]) -> tuple[InputStats, ...]:
        later = self._replica.graph.downstream(n for n in self._flow if n.weight)
        firsts = {n.weight: n for n in reversed(read) if n in self.names and n not in later}
        stats = []
        for node in reversed(firsts.values()):
            if not node.reads_state:
                features = node.inputs[1].shape[-1] if _reads_features(node) else 0
                stats.append(input_stats(self.names[node], read[node], features))
        return tuple(stats)

    def _owners(self) -> dict[str, str]:
        """For each parameter, the name of the first recorded layer that uses it."""
        owners: dict[str, str] = {}
        for node, name in self.names.items():
            for source in node.inputs:
                if source.is_param:
                    owners.setdefault(source.name, name)
                elif not source.carries_data:
                    for origin in upstream([source]):
                        owners.setdefault(origin.name, name)
        return owners

    def _summarize_weights(self) -> dict[str, dict[str, Any]]:
        owners = self._owners()
        arrays = {n: as_numpy(x) for n, x in self._replica.weights.items() if is_float(x)}
        for name in filter(self._replica.is_borrowed, arrays):
            arrays[name] = sample(arrays[name][None])[0]
        rows: dict[str, dict[str, Any]] = {name: {} for name in arrays}
        for names, stack in stacks(arrays):
            moments = Moments(stack)
            for name, mean, std in zip(names, moments.mean.tolist(), moments.std.tolist()):
                param = self._replica.declared[name]
                rows[name].update(path=param.path, name=name, layer=owners.get(name))
                rows[name].update(trainable=param.trainable, role=param.role, mean=mean, std=std)
        return rows

    def _backward(
        self, run: Pass, loss: Loss | None, variables: list[NDArray]
    ) -> tuple[float | None, list[np.ndarray], str]:
        """The loss if there is one, the gradients, and the reason if there are none."""
        value = None
        head_gradients = None
        if loss is not None or has_loss_layers(self._replica) or returns_its_loss(run.graph):
            goal = objective(self._replica, run.result, run.batch, loss)
            heads = goal.terms
            value = goal.value()
        else:
            heads, head_gradients = project(run.result)
        try:
            self.is_differentiable = backward(heads, head_gradients)
            if not self.is_differentiable:
                return value, [], "no output is differentiable."
            found = [_gradient_values(variable) for variable in variables]
        except mx.MXNetError as error:
            self.backward_error = cause(error)
            return value, [], self.backward_error
        return value, found, ""

    def _summarize_gradients(self, found: list[tuple[Node, np.ndarray]]) -> None:
        # A recurrent layer has a probe on its states too, and may be used through those alone.
        arrays = {place: gradient for place, (_, gradient) in enumerate(found)}
        for places, stack in stacks(arrays, {p: self.axes[found[p][0]] for p in arrays}):
            moments = Moments(stack, *self.axes[found[places[0]][0]])
            results = zip(moments.std.tolist(), moments.norm.tolist(), moments.fingerprints())
            for place, (std, norm, fingerprints) in zip(places, results):
                node = found[place][0]
                if norm < (self._rows[node]["grad_norm"] or 0):
                    continue
                self._rows[node].update(grad_std=std, grad_norm=norm)
                of_output = self._fingerprints[node][:, :2]
                if len(fingerprints) == len(of_output):
                    self._fingerprints[node] = np.hstack([of_output, fingerprints])

    def _nearest_inputs(self) -> dict[Node, tuple[str, ...]]:
        """For each node, the names of the nearest recorded layers that it reads."""
        inputs: dict[Node, tuple[str, ...]] = {}
        for node in self._flow:
            nearest: list[str] = []
            for source in node.sources:
                if source in self.names:
                    nearest.append(self.names[source])
                else:
                    nearest += inputs[source]
            inputs[node] = tuple(dict.fromkeys(nearest))
        return inputs

    def _layers(self) -> tuple[LayerStats, ...]:
        for nodes, stack in stacks(self._fingerprints):
            for node, share in zip(nodes, share_of_copies(stack).tolist()):
                self._rows[node]["copies"] = share
        inputs = self._nearest_inputs()
        graph = self._replica.graph
        aliases = _unique({node: node.alias for node in self.names})
        hidden = set(upstream(source for head in graph.heads for source in head.sources))
        return tuple(
            LayerStats(
                name=name,
                alias=aliases[node],
                kind=node.activation or node.kind,
                shape=node.shape,
                inputs=inputs[node],
                feeds_norm=graph.feeds_norm(node),
                is_hidden=node in hidden,
                is_rectifier=bool(node.curve and node.curve.is_rectifier),
                is_head=node.kind in WEIGHTED and node in graph.heads,
                **self._rows[node],
            )
            for node, name in self.names.items()
        )


def _saturated_shares(nodes: list[Node], rows: np.ndarray) -> np.ndarray:
    """For each node, the share of its row of values that lies where its activation is flat."""
    steep = np.array([n.curve.steep_range if n.curve else (-np.inf, np.inf) for n in nodes])
    steep = steep.astype(rows.dtype)
    if not np.isfinite(steep).any():
        return np.zeros(len(nodes))
    return ((rows < steep[:, :1]) | (rows > steep[:, 1:])).mean(axis=1)


def _std_across_positions(sequences: np.ndarray, sample_axis: int) -> float | None:
    """The std across the positions of a sample. None if any axis has only one entry."""
    if min(sequences.shape) <= 1:
        return None
    return float(sequences.var(axis=1 - sample_axis, dtype=np.float64).mean() ** 0.5)


def _reads_features(node: Node) -> bool:
    return node.op == "FullyConnected" and not node.product


def _softmax_axis(node: Node) -> int:
    return int(node.number("axis", -1 if node.op == "softmax" else 1))


def _unique(labels: dict[Node, str]) -> dict[Node, str]:
    counts: Counter[str] = Counter()
    names = {}
    for node, label in labels.items():
        counts[label] += 1
        names[node] = label + (f"#{counts[label]}" if counts[label] > 1 else "")
    return names


def _gradient_values(variable: NDArray) -> np.ndarray:
    """The gradient of `variable`. If that is row-sparse, only the rows that it stores."""
    gradient = gradient_of(variable)
    if isinstance(gradient, mx.nd.sparse.RowSparseNDArray) and gradient.indices.size:
        return gradient.data.asnumpy()
    return np.zeros(variable.shape, variable.dtype) if gradient is None else as_numpy(gradient)

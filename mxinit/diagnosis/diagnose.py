"""Will this model train? If not: where, why, and what to do."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from mxnet import gluon

from ..errors import integer
from ..model import GluonModel, Model, open_model
from ..recording.record import Recording
from ..recording.trace import Trace
from ..replica import Replica, open_ready
from ..training.baseline import learns
from ..training.batches import Item, one_or_many, read_items
from ..training.objective import Loss
from ..training.optimizer import OptimizerSpec
from ..training.task import Task
from ..worker import in_worker
from .checks import findings_of
from .checks.course import decayed
from .checks.labels import bad_label
from .findings import ERROR, SUSPECTED_KINDS, WARNING, Diagnosis, Finding, ranked
from .inspection import Inspection
from .remedies import Remedies
from .verdict import BY_HEART, Outcome, judge

NEEDS_A_LOSS = "the labels, the starting loss and the last activation: pass label= and loss=."
NEEDS_AN_OPTIMIZER = "the learning rate, and whether the net learns: pass optimizer=, and a loss."


def diagnose(
    model: Any,
    *data: Any,
    label: Any = None,
    loss: Loss | None = None,
    optimizer: Any = None,
    batches: Any = None,
    steps: int = 200,
) -> Diagnosis:
    """Examine a replica of `model`, and name what would keep it from learning.

    With `label` and `loss`, those are checked too. `batches` stands in for `data` and `label`. With
    `optimizer`, a name, an Optimizer or a Trainer, copies train for `steps`. They check the rate,
    and decide whether a doubtful start is an error.
    """
    one_or_many(data, label, batches)
    target, steps = open_model(model), integer("steps", steps, least=1)
    optimizer_spec = None if optimizer is None else OptimizerSpec(target, optimizer)
    items: list[Item] = [(data, label)]
    if batches is not None:
        items = read_items(target, batches, loss is not None, steps if optimizer_spec else 1)
    return _diagnose(open_ready(model, items[0][0]), items, loss, optimizer, optimizer_spec, steps)


@in_worker
def _diagnose(
    model: Model,
    items: list[Item],
    loss: Loss | None,
    optimizer: Any,
    optimizer_spec: OptimizerSpec | None,
    steps: int,
) -> Diagnosis:
    with Replica(model) as replica:
        for name in replica.declared.keys() - optimizer_spec.indices if optimizer_spec else ():
            replica.declared[name] = replace(replica.declared[name], trainable=False)
        batches = [replica.batch(*items.pop(0)) for _ in range(len(items))]
        inspection = Inspection(replica, batches[0], loss)
        static = without_training(inspection)
        if stale := _stale_trainer(model, optimizer, inspection.trace):
            findings = ranked([stale, *static.findings], inspection.trace)
            return _without_trials(replace(static, findings=findings))
        if not optimizer_spec or inspection.trace.loss is None:
            return static
        return _with_trials(inspection, static, Task(replica, loss, batches, optimizer_spec, steps))


def _with_trials(inspection: Inspection, static: Diagnosis, task: Task) -> Diagnosis:
    """The run to judge is that of a copy."""
    skipped = tuple(check for check in static.skipped if check != NEEDS_AN_OPTIMIZER)
    faults = (f for f in static.findings if f.kind not in SUSPECTED_KINDS)
    if any(fault.severity == ERROR for fault in faults) or not inspection.replica.graph.exits:
        return _without_trials(static)
    remedies = Remedies(task, inspection.batch, inspection.loss)
    own = remedies.as_it_is
    outcome = Outcome(inspection.trace, list(static.findings), task.steps, list(skipped))
    outcome.gain = remedies.own_gain
    if not own.has_ended:
        baseline, loss = task.standing(own)
        outcome.summary = (
            f"In {task.steps} steps, the loss on new samples went from {own.losses[0]:.3g} to "
            f"{loss:.3g}; a constant output has {baseline.loss:.3g}."
        )
        if not learns(outcome.gain):
            with task.replica.using(own.state.weights):
                after = Recording(task.replica, inspection.batch, inspection.loss).trace
            outcome.findings += filter(None, [decayed(inspection.trace, after)])
    if task.may_be_by_heart:
        outcome.skipped.append(BY_HEART)
    return judge(outcome, remedies)


def _without_trials(static: Diagnosis) -> Diagnosis:
    skipped = (check for check in static.skipped if check != NEEDS_AN_OPTIMIZER)
    return replace(static, skipped=(*skipped, "the learning rate, as none mends that."))


def without_training(inspection: Inspection) -> Diagnosis:
    """The findings of the checks, as grave as their measurements say."""
    found = ranked(findings_of(inspection), inspection.trace)
    return Diagnosis(found, tuple(inspection.skipped or _not_checked(inspection)), inspection.trace)


def _not_checked(inspection: Inspection) -> Iterator[str]:
    if not any(route.body for route in inspection.paths):
        yield "the signal and the gradient through depth, as there is no hidden layer."
    elif not any(route.body and route.body[-1].grad_norm for route in inspection.paths):
        yield "vanishing and exploding gradients, as none gets past the last layer yet."
    if not inspection.batch.is_varied:
        yield "collapsed outputs: pass a batch of different samples."
    if inspection.trace.loss is None:
        yield NEEDS_A_LOSS
    elif inspection.loss_analysis and inspection.loss_analysis.probe.has_one_label:
        yield "the starting loss and the last activation: all labels are equal."
    yield NEEDS_AN_OPTIMIZER


@in_worker
def label_fault(model: Model, data: Sequence[Any], label: Any, loss: Loss) -> Finding | None:
    """The check of the labels alone, for a model that need not be initialized."""
    with Replica(model, improvise=True) as replica:
        return bad_label(Inspection(replica, replica.batch(data, label), loss))


def _stale_trainer(model: Model, trainer: Any, trace: Trace) -> Finding | None:
    """A Trainer that lacks all the parameters, or a last layer. A backbone may be left out."""
    if not (isinstance(trainer, gluon.Trainer) and isinstance(model, GluonModel)):
        return None
    own = {param for param in model.parameters.values() if param.grad_req != "null"}
    advice = "Make a new Trainer from net.collect_params() after each change to the net."
    if own and own.isdisjoint(trainer._params):
        message = f"The Trainer holds none of this net's trainable parameters. {advice}"
        return Finding("no_gradient", ERROR, trace.layers[0].name, len(own), message)
    missing = {param.name for param in own if param._trainer is None}
    for param in trace.params:
        if param.name in missing and param.layer and trace[param.layer].is_head:
            message = f"No Trainer holds {param.path}, so it will never learn. {advice}"
            return Finding("no_gradient", WARNING, param.layer, len(missing), message)
    return None

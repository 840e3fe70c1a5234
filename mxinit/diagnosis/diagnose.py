"""Will this model train? If not: where, why, and what to do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mxnet import gluon

from ..errors import integer
from ..model import GluonModel, Model, open_model
from ..recording.trace import Trace
from ..replica import Replica, open_ready
from ..training.feed import Item, one_or_many, read_items
from ..training.objective import Loss
from ..training.optimizer import OptimizerSpec
from ..training.task import Task
from ..worker import in_worker
from .checks.labels import bad_label
from .examination import Examination
from .findings import ERROR, WARNING, Diagnosis, Finding, ranked
from .verdict import with_trials, without_trials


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
    result = _diagnose(open_ready(model, items[0][0]), items, loss, optimizer_spec, steps)
    stale = _stale_trainer(target, optimizer, result.trace)
    return (
        replace(result, findings=ranked([stale, *result.findings], result.trace))
        if stale
        else result
    )


@in_worker
def _diagnose(
    model: Model,
    items: list[Item],
    loss: Loss | None,
    optimizer_spec: OptimizerSpec | None,
    steps: int,
) -> Diagnosis:
    with Replica(model) as replica:
        for name in replica.declared.keys() - optimizer_spec.indices if optimizer_spec else ():
            replica.declared[name] = replace(replica.declared[name], trainable=False)
        batches = [replica.batch(*items.pop(0)) for _ in range(len(items))]
        exam = Examination(replica, batches[0], loss)
        if not optimizer_spec or exam.trace.loss is None:
            return without_trials(exam)
        return with_trials(exam, Task(replica, loss, batches, optimizer_spec, steps), steps)


@in_worker
def label_fault(model: Model, data: Sequence[Any], label: Any, loss: Loss) -> Finding | None:
    """The check of the labels alone, for a model that need not be initialized."""
    with Replica(model, improvise=True) as replica:
        return bad_label(Examination(replica, replica.batch(data, label), loss))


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

"""Will this model train? If not: where, why, and what to do."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mxnet import gluon

from ..errors import integer
from ..model import GluonModel, Model, open_model
from ..model.origins import Origin
from ..recording.record import Recording
from ..recording.trace import Trace
from ..replica import Replica, open_ready
from ..training.baseline import learns
from ..training.batches import Item, read_items, require_one_source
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


@dataclass(frozen=True)
class Hints:
    """How the user can enable the checks that were skipped, in the terms of their interface."""

    without_loss: str
    without_optimizer: str


_PYTHON_HINTS = Hints(without_loss="pass label= and loss=", without_optimizer="pass optimizer=")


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
    `optimizer`, a name, an Optimizer or a Trainer, copies train for `steps`. They check the
    learning rate, and decide whether a doubtful initialization is an error.
    """
    require_one_source(data, label, batches)
    target = open_model(model)
    steps = integer("steps", steps, least=1)
    optimizer_spec = None if optimizer is None else OptimizerSpec(target, optimizer)
    items: list[Item] = [(data, label)]
    if batches is not None:
        items = read_items(target, batches, loss is not None, steps if optimizer_spec else 1)
    return _diagnose(open_ready(model, items[0][0]), items, loss, optimizer, optimizer_spec, steps)


def diagnose_with_hints(
    model: Any, *data: Any, label: Any, loss: Loss | None, hints: Hints
) -> Diagnosis:
    """Like `diagnose` without an optimizer, but the skipped checks carry the caller's `hints`."""
    return _diagnose_untrained(open_ready(model, data), (data, label), loss, hints)


@in_worker
def _diagnose_untrained(model: Model, item: Item, loss: Loss | None, hints: Hints) -> Diagnosis:
    with Replica(model) as replica:
        return without_training(Inspection(replica, replica.batch(*item), loss), hints)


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
        if optimizer_spec:
            for name in replica.declared.keys() - optimizer_spec.indices:
                replica.declared[name] = replace(replica.declared[name], trainable=False)
        batches = []
        while items:  # each is released once it is converted, to save memory
            batches.append(replica.batch(*items.pop(0)))
        inspection = Inspection(replica, batches[0], loss)
        if stale := _stale_trainer(model, optimizer, inspection.trace):
            static = _run_checks(inspection)
            findings = ranked([stale, *static.findings], inspection.trace)
            return _without_trials(replace(static, findings=findings))
        if not optimizer_spec or inspection.trace.loss is None:
            return without_training(inspection)
        static = _run_checks(inspection)
        return _with_trials(inspection, static, Task(replica, loss, batches, optimizer_spec, steps))


def _with_trials(inspection: Inspection, static: Diagnosis, task: Task) -> Diagnosis:
    """Train a copy of the net, and grade the `static` findings by how well it learns."""
    faults = (f for f in static.findings if f.kind not in SUSPECTED_KINDS)
    if (
        any(fault.severity == ERROR for fault in faults)
        or not inspection.replica.graph.output_layers
    ):
        return _without_trials(static)
    remedies = Remedies(task, inspection.batch, inspection.loss)
    own = remedies.as_it_is
    outcome = Outcome(inspection.trace, list(static.findings), task.steps, list(static.skipped))
    outcome.gain = remedies.own_gain
    outcome.is_trained = Origin.STEPPED in inspection.replica.model.origins().values()
    if not own.has_ended:
        baseline, loss = task.standing(own)
        outcome.summary = (
            f"In {task.steps} steps, the loss on new samples went from {own.losses[0]:.3g} to "
            f"{loss:.3g}; a constant output has {baseline.loss:.3g}."
        )
        if not learns(outcome.gain):
            with task.replica.using(own.state.weights):
                after = Recording(task.replica, inspection.batch, inspection.loss).trace
            if decay := decayed(inspection.trace, after):
                outcome.findings.append(decay)
    if task.may_be_by_heart:
        outcome.skipped.append(BY_HEART)
    return judge(outcome, remedies)


def _without_trials(static: Diagnosis) -> Diagnosis:
    """The diagnosis of a net with a fault that makes training trials pointless."""
    return replace(static, skipped=(*static.skipped, "the learning rate, as none mends that."))


def without_training(inspection: Inspection, hints: Hints = _PYTHON_HINTS) -> Diagnosis:
    """The diagnosis from the static checks alone, whose measurements decide each severity."""
    static = _run_checks(inspection, hints)
    if inspection.skipped:  # the checks stopped early, and an optimizer would not change that
        return static
    untrained = f"the learning rate, and whether the net learns: {hints.without_optimizer}."
    return replace(static, skipped=(*static.skipped, untrained))


def _run_checks(inspection: Inspection, hints: Hints = _PYTHON_HINTS) -> Diagnosis:
    """Run the static checks. The result's `skipped` does not yet mention training."""
    found = ranked(findings_of(inspection), inspection.trace)
    skipped = inspection.skipped or _not_checked(inspection, hints)
    return Diagnosis(found, tuple(skipped), inspection.trace)


def _not_checked(inspection: Inspection, hints: Hints) -> Iterator[str]:
    if not any(path.body for path in inspection.paths):
        yield "the signal and the gradient through depth, as there is no hidden layer."
    elif not any(path.body and path.body[-1].grad_norm for path in inspection.paths):
        yield "vanishing and exploding gradients, as none gets past the last layer yet."
    if not inspection.batch.is_varied:
        yield "collapsed outputs: pass a batch of different samples."
    if inspection.trace.loss is None:
        yield f"the labels, the initial loss and the last activation: {hints.without_loss}."
    elif inspection.loss_analysis and inspection.loss_analysis.probe.has_one_label:
        yield "the initial loss and the last activation: all labels are equal."


@in_worker
def label_fault(model: Model, data: Sequence[Any], label: Any, loss: Loss) -> Finding | None:
    """The check of the labels alone, for a model that need not be initialized."""
    with Replica(model, improvise=True) as replica:
        return bad_label(Inspection(replica, replica.batch(data, label), loss))


def _stale_trainer(model: Model, trainer: Any, trace: Trace) -> Finding | None:
    """Report a Trainer that lacks all parameters, or a last layer's. It may omit a backbone."""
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

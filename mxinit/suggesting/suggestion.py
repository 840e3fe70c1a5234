"""From a model, a batch and a task to a short Scheme."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..errors import integer
from ..model import Model, open_model
from ..model.origins import is_draw
from ..param import Param
from ..replica import Replica, open_ready
from ..replica.batch import Batch
from ..schemes.scheme import Scheme
from ..training.baseline import of_one_shape
from ..training.batches import Item, read_items, require_one_source
from ..training.objective import Loss
from ..worker import in_worker
from . import recipes, scales
from .builder import SchemeBuilder
from .chains import long_chains
from .context import InitContext
from .fitting import MAX_SAMPLES, fit_to_batches
from .keeping import ALL_KEPT, keeps_everything
from .own_scales import keep_healthy_scales

_MIN_ALIKE = 0.9  # a fit needs this share of the batches to have the same shape
_MAX_LISTED = 8  # parameters in one note
_STEPS = (
    recipes.own_initializers,
    recipes.gains,
    long_chains,
    recipes.embeddings,
    recipes.multiplied_outputs,
    recipes.recurrent_layers,
    scales.wake_zeros,  # for the author's zeros, before ours could block their gradients
    recipes.residual_branches,
    scales.standardize_features,
    scales.wake_zeros,
    scales.scale_to_data,
    scales.scale_to_task,
    keep_healthy_scales,
)


def suggest(
    model: Any,
    *data: Any,
    label: Any = None,
    loss: Loss | None = None,
    keep: Sequence[str] | None = None,
    batches: Any = None,
    seed: int = 0,
) -> Scheme:
    """A Scheme under which `model` should train. Print it to see which layers get what, and why.

    From one batch, it has formulas that suit the model's structure and the data's scale. From
    `batches`, of which it reads 2,048 samples, the layers are fitted to the data, and with a loss
    the last ones to the labels; `seed` gives another draw of that. The model need not be
    initialized, and is not changed. What is frozen, loaded or trained gets `Keep` rules; the path
    globs in `keep` take the place of the last two.
    """
    require_one_source(data, label, batches)
    target = open_model(model)
    items = [(data, label)]
    if batches is not None:
        items = read_items(target, batches, loss is not None, 0, MAX_SAMPLES)
    if _has_deferred_values(target):  # they count as loaded too
        target = open_ready(model, items[0][0])
    return suggest_for(target, items, loss, keep, integer("seed", seed, least=0))


def _has_deferred_values(model: Model) -> bool:
    """Whether a parameter waits for its shape to get given values, and not a random draw."""
    if not model.is_deferred():
        return False
    pending = map(model.pending_initializer, model.declared())
    return any(init and not is_draw(init) for init in pending)


@in_worker
def suggest_for(
    model: Model,
    items: list[Item],
    loss: Loss | None,
    keep: Any,
    seed: int,
    lead: Item | None = None,
) -> Scheme:
    """`suggest`, for batches that have been read. This empties `items`.

    The graph is captured on `lead`, or else on the first batch of the commonest shape.
    """
    with Replica(model, improvise=True) as replica:
        batches = [replica.batch(*items.pop(0)) for _ in range(len(items))]
        first = replica.batch(*lead) if lead else batches[of_one_shape(batches)[0]]
        return suggestion(InitContext(replica, first, loss, keep), batches, seed)


def suggestion(context: InitContext, batches: Sequence[Batch] = (), seed: int = 0) -> Scheme:
    """The scheme for a replica, fitted to those `batches` that have the shape of its own."""
    builder = SchemeBuilder(context)
    for step in _STEPS:
        step(builder)
    usable = _batches_to_fit(batches, context.batch)
    for batch in usable:
        batch.require_finite()
    if len(usable) > 1:
        fit_to_batches(builder, usable, seed)
    own = [builder.params[name] for name in builder.own if name not in builder.choices]
    if own:
        remark = "These keep their own initializer, which looks deliberate"
        builder.notes["own"] = f"{remark}: {_listed(own)}"
    unknown = builder.unknown()
    if unknown:
        remark = "Not understood, so left to their own initializer or the default"
        builder.notes["unknown"] = f"{remark}: {_listed(unknown)}"
    if keeps_everything(context.params, context.kept):
        builder.notes["kept"] = ALL_KEPT
    return builder.scheme()


def _batches_to_fit(batches: Sequence[Batch], lead: Batch) -> list[Batch]:
    """Enough of the batches that have the shape of `lead`, or none if too many have another."""
    alike = [batch for batch in batches if batch.form == lead.form]
    if len(alike) < _MIN_ALIKE * sum(batch.size == lead.size for batch in batches):
        return []  # a fit to one bucket can be far off on the others
    return alike[: max(MAX_SAMPLES // lead.size, 2)]


def _listed(params: list[Param]) -> str:
    paths = ", ".join(param.path for param in params[:_MAX_LISTED])
    if len(params) > _MAX_LISTED:
        return f"{paths} and {len(params) - _MAX_LISTED} more"
    return paths

"""From a model, a batch and a task to a short Scheme."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..model import Model, open_model
from ..replica import Replica
from ..schemes.scheme import Scheme
from ..training.objective import Loss
from ..worker import in_worker
from . import fitting, recipes
from .chains import long_chains
from .draft import Draft
from .keeping import ALL_KEPT, keeps_everything
from .starter import Starter

_STEPS = (
    recipes.own_initializers,
    recipes.gains,
    long_chains,
    recipes.embeddings,
    recipes.recurrent_layers,
    fitting.wake_zeros,  # the author's, before ours could block them
    recipes.residual_branches,
    fitting.standardize_features,
    fitting.wake_zeros,
    fitting.fit_to_data,
    fitting.fit_to_task,
)


def suggest(
    model: Any,
    *data: Any,
    label: Any = None,
    loss: Loss | None = None,
    keep: Sequence[str] | None = None,
) -> Scheme:
    """A Scheme under which `model` should train. Print it to see which layers get what, and why.

    It is fitted to the model's structure and to the scale of `data`. With `loss` and `label`, or a
    Module's loss layer and labels, the output also starts at the best constant. The model need not
    be initialized, and is not changed. What is frozen, loaded or trained gets `Keep` rules;
    the path globs in `keep` take the place of the last two.
    """
    return _suggest(open_model(model), data, label, loss, keep)


@in_worker
def _suggest(model: Model, data: Sequence[Any], label: Any, loss: Loss | None, keep: Any) -> Scheme:
    with Replica(model, improvise=True) as replica:
        return suggestion(Starter(replica, replica.batch(data, label), loss, keep))


def suggestion(starter: Starter) -> Scheme:
    """The scheme for a replica."""
    draft = Draft(starter)
    for step in _STEPS:
        step(draft)
    own = [draft.params[name] for name in draft.own if name not in draft.choices]
    remarks = {
        "These keep their own initializer, which looks deliberate": own,
        "Not understood, so left to their own initializer or the default": draft.unknown(),
    }
    for remark, params in remarks.items():
        if params:
            more = f" and {len(params) - 8} more" * (len(params) > 8)
            draft.notes.append(f"{remark}: {', '.join(p.path for p in params[:8])}{more}")
    if keeps_everything(starter.params, starter.kept):
        draft.notes.append(ALL_KEPT)
    return draft.scheme()

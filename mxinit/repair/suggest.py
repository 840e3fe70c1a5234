"""From a model, a batch and a task to a short Scheme."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..model import Model, in_worker, open_model, replicate
from ..model.objective import Loss
from ..schemes.scheme import Scheme
from .draft import Draft
from .fitting import fit_to_data, fit_to_task, standardize_features, wake_branches
from .recipes import RECIPES
from .start import Starter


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
    be initialized, and is not changed. Frozen parameters and a backbone get `Keep` rules; the path
    globs in `keep` replace the guess about the backbone.
    """
    return _suggest(open_model(model), data, label, loss, keep)


@in_worker
def _suggest(model: Model, data: Sequence[Any], label: Any, loss: Loss | None, keep: Any) -> Scheme:
    with replicate(model, improvise=True) as replica:
        return suggestion(Starter(replica, replica.batch(data, label), loss, keep))


def suggestion(starter: Starter) -> Scheme:
    """The scheme for a replica."""
    draft = Draft(starter)
    for step in (*RECIPES, standardize_features, wake_branches, fit_to_data, fit_to_task):
        step(draft)
    unknown = [param.path for param in draft.unknown()]
    if unknown:
        listed = ", ".join(unknown[:8]) + f" and {len(unknown) - 8} more" * (len(unknown) > 8)
        draft.notes.append(
            f"Not understood, so left to their own initializer or the default: {listed}"
        )
    return draft.scheme()

"""A private copy of a model, for whatever has to be learned by running it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..model import GluonModel, Model, open_model
from ..param import Param
from ..worker import in_worker
from .describing import described
from .replica import Replica

__all__ = ["Replica", "describe", "described", "open_ready"]


def open_ready(model: Any, data: Sequence[Any]) -> Model:
    """Wrap the user's model, and complete a deferred initialization as a pass over `data` would."""
    target = open_model(model)
    if data and target.is_deferred():
        target.finish_deferred(describe(target, data))
    return target


@in_worker
def describe(model: Model, data: Sequence[Any] = ()) -> dict[str, Param]:
    """Every parameter by name, with its layer. `data` resolves deferred shapes."""
    with Replica(model, improvise=True) as replica:
        needs_data = data and isinstance(model, GluonModel)
        return described(replica, replica.batch(data) if needs_data else None)

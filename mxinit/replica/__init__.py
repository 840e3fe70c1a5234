"""A private copy of a model, for whatever has to be learned by running it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..model import GluonModel, Model, ModuleModel, open_model
from ..param import Param
from ..worker import in_worker
from .gluon_replica import GluonReplica
from .module_replica import ModuleReplica
from .replica import Replica

__all__ = ["Replica", "describe", "open_ready", "replicate"]


def open_ready(model: Any, data: Sequence[Any]) -> Model:
    """Wrap the user's model, and complete a deferred initialization as a pass over `data` would."""
    target = open_model(model)
    if data and target.is_deferred():
        target.finish_deferred(describe(target, data))
    return target


def replicate(model: Model, improvise: bool = False) -> Replica:
    """A private copy of `model`."""
    if isinstance(model, GluonModel):
        return GluonReplica(model, improvise)
    assert isinstance(model, ModuleModel)
    return ModuleReplica(model, improvise)


@in_worker
def describe(model: Model, data: Sequence[Any] = ()) -> dict[str, Param]:
    """Every parameter by name, with its layer. `data` resolves deferred shapes."""
    with replicate(model, improvise=True) as replica:
        needs_data = data and isinstance(model, GluonModel)
        return replica.describe(replica.batch(data) if needs_data else None)[0]

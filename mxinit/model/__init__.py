"""One description of a model, and one way to run it, for Gluon blocks and Modules alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mxnet as mx

from ..errors import MxinitError
from .base import Model
from .description import Param
from .gluon import GluonModel
from .gluon_replica import GluonReplica
from .module import ModuleModel
from .module_replica import ModuleReplica
from .replica import Replica
from .worker import in_worker

__all__ = [
    "GluonModel",
    "Model",
    "Replica",
    "describe",
    "in_worker",
    "open_model",
    "open_ready",
    "replicate",
]


def open_model(model: Any) -> Model:
    """Wrap the user's model."""
    if isinstance(model, mx.gluon.Block):
        return GluonModel(model)
    if isinstance(model, (mx.mod.Module, mx.mod.BucketingModule)):
        return ModuleModel(model)
    raise MxinitError(
        f"expected a Gluon block, a Module or a BucketingModule, not {type(model).__name__}"
    )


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

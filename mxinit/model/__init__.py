"""One description of a model, and one way to run it, for Gluon blocks and Modules alike."""

from __future__ import annotations

from typing import Any

import mxnet as mx

from ..errors import MxinitError
from .base import Model
from .gluon import GluonModel
from .module import ModuleModel

__all__ = ["GluonModel", "Model", "ModuleModel", "open_model"]


def open_model(model: Any) -> Model:
    """Wrap the user's model."""
    if isinstance(model, mx.gluon.Block):
        return GluonModel(model)
    if isinstance(model, (mx.mod.Module, mx.mod.BucketingModule)):
        return ModuleModel(model)
    raise MxinitError(
        f"expected a Gluon block, a Module or a BucketingModule, not {type(model).__name__}"
    )

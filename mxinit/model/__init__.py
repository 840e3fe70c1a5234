"""Where a Gluon block or a Module keeps its parameters, and where their values came from."""

from __future__ import annotations

from typing import Any

import mxnet as mx

from ..errors import MxinitError
from .gluon import GluonModel
from .model import Model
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

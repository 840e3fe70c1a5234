"""What the user's Trainer would update."""

from __future__ import annotations

from typing import Any

import mxnet as mx

from ..recording.trace import Trace
from .findings import ERROR, WARNING, Finding


def left_out(model: Any, trainer: Any) -> set[str]:
    """The trainable parameters that no Trainer holds, if `trainer` holds some others."""
    own = _trainable(model, trainer)
    if own.isdisjoint(getattr(trainer, "_params", ())):
        return set()
    return {param.name for param in own if param._trainer is None}


def stale_trainer(model: Any, trainer: Any, missing: set[str], trace: Trace) -> Finding | None:
    """A Trainer that lacks all the parameters, or a last layer. A backbone may be `missing`."""
    own = _trainable(model, trainer)
    advice = "Make a new Trainer from net.collect_params() after each change to the net."
    if own and own.isdisjoint(trainer._params):
        message = f"The Trainer holds none of this net's trainable parameters. {advice}"
        return Finding("no_gradient", ERROR, trace.layers[0].name, len(own), message)
    for param in trace.params:
        if param.name in missing and param.layer and trace[param.layer].is_head:
            message = f"No Trainer holds {param.path}, so it will never learn. {advice}"
            return Finding("no_gradient", WARNING, param.layer, len(missing), message)
    return None


def _trainable(model: Any, trainer: Any) -> set[mx.gluon.Parameter]:
    if not (isinstance(trainer, mx.gluon.Trainer) and isinstance(model, mx.gluon.Block)):
        return set()
    return {param for param in model.collect_params().values() if param.grad_req != "null"}

"""Run one operator, in the way that a replica needs it."""

from __future__ import annotations

import re
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.base import _is_np_op
from mxnet.ndarray import NDArray

from ..arrays import classic, form_of, invoke, op_handle
from ..errors import MxinitError
from .nodes import KINDS, WEIGHTED, Operator

_NO_CHANGE = nullcontext()


def operator(op: str, attrs: dict[str, str], ctx: mx.Context) -> Operator:
    """A function that runs `op` on `ctx` without dropout. A layer computes in its weight's type."""
    attrs = runnable(op, without_dropout(op, attrs), ctx)
    if "ctx" in attrs or op in ("_zeros", "_ones", "_full", "_arange", "_eye"):
        attrs = {**attrs, "ctx": str(ctx)}
    attrs = {key: value for key, value in attrs.items() if not is_annotation(key)}
    keys = list(attrs)
    values = list(attrs.values())
    handle = op_handle(op)
    is_np = _is_np_op(op)
    is_layer = KINDS.get(op) in WEIGHTED and KINDS[op] != "embedding"

    def run(inputs: list[NDArray]) -> list[NDArray]:
        if is_layer:
            dtype = form_of(inputs[1])[1]
            inputs = [
                x if form_of(x)[1] == dtype else mx.nd.cast(classic(x), dtype) for x in inputs
            ]
        with recording_of(op):
            outputs = invoke(handle, inputs, keys, values, None, is_np, True)
        outputs[0].handle.form = outputs[0].shape, np.dtype(outputs[0].dtype), ctx
        return outputs

    return run


def recording_of(op: str) -> AbstractContextManager[Any]:
    """A context that hides the operator `op` from autograd if its gradient is zero.

    MXNet's backward pass crashes where only such zeros reach a residual sum.
    """
    if _has_zero_gradient(op):
        return mx.autograd.pause(mx.autograd.is_training())
    return _NO_CHANGE


@cache
def _has_zero_gradient(op: str) -> bool:
    return bool(re.search(r"BlockGrad|arg(max|min|sort)|_sample_|equal|greater|less|one_hot", op))


def without_dropout(op: str, attrs: dict[str, str]) -> dict[str, str]:
    """`attrs` with a dropout rate of zero."""
    return {**attrs, "p": "0"} if op in ("Dropout", "RNN") else attrs


def runnable(op: str, attrs: dict[str, str], ctx: mx.Context) -> dict[str, str]:
    """Attributes with which `op` can run in training mode on `ctx` alone."""
    if attrs.get("act_type") == "rrelu":
        raise MxinitError(
            "MXNet 1.9.1 crashes when it runs act_type='rrelu' in training mode: "
            "use act_type='leaky', with the mean of the two bounds as its slope"
        )
    if op == "_contrib_SyncBatchNorm":
        # It waits for the other devices, which it finds by a key that lasts for the process.
        return {**attrs, "ndev": "1", "key": attrs["key"] + " replica"}
    if attrs.get("dtype") in ("float16", "bfloat16") and dtype_on("float16", ctx) != "float16":
        return {**attrs, "dtype": "float32"}
    return attrs


def dtype_on(dtype: Any, ctx: mx.Context) -> np.dtype:
    """The dtype in which `ctx` computes with `dtype`. MXNet has no float16 layers on the CPU."""
    dtype = np.dtype(dtype)
    return np.dtype("float32") if dtype.char == "e" and ctx.device_type != "gpu" else dtype


def is_annotation(key: str) -> bool:
    """Whether an attribute in a symbol's JSON is no argument of its operator."""
    return key.startswith("__") or key in ("ctx_group", "lr_mult", "wd_mult", "force_mirroring")

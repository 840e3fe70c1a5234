"""The layers of Gluon's own blocks, read off their settings without running or copying them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from mxnet import gluon
from mxnet.gluon import nn, rnn

from ..param import RUNNING_ROLES, Layer, Param, side_of
from .gluon import GluonModel

# From MXNet 1.8 on, BatchNorm shares a base class with BatchNormReLU.
_BATCH_NORM = getattr(nn.basic_layers, "_BatchNorm", nn.BatchNorm)
_NORMS: Any = (_BATCH_NORM, nn.LayerNorm, nn.InstanceNorm, nn.GroupNorm)
_CELL_GATES = {rnn.RNNCell: 1, rnn.GRUCell: 3, rnn.LSTMCell: 4}
_RECURRENT: Any = (*_CELL_GATES, rnn.rnn_layer._RNNLayer)


def stock_layers(
    model: GluonModel, index_of: Callable[[str], int | None]
) -> tuple[dict[str, Param], set[str]]:
    """Every parameter, and the names of those whose layer only a graph can tell.

    `index_of` is asked for a parameter's position only if somebody reads that.
    """
    params = model.declared()
    found: dict[str, Param] = {}
    shared = set()
    for block in model.blocks:
        if not block._reg_params or not _is_stock(block):
            continue
        for param in _read(block, params):
            if found.setdefault(param.name, param).layer != param.layer:
                shared.add(param.name)
    for name, param in found.items():
        if param.layer:
            object.__setattr__(param.layer, "find_index", partial(index_of, name))
    unknown = {name for name, p in params.items() if name not in found and p.role != "constant"}
    return {**params, **found}, unknown | shared


def _is_stock(block: gluon.Block) -> bool:
    methods = (getattr(type(block), name, block.forward) for name in ("forward", "hybrid_forward"))
    return all(method.__module__.startswith("mxnet.") for method in methods)


def _read(block: Any, params: dict[str, Param]) -> Iterator[Param]:
    """Yield the parameters of one of Gluon's own blocks, with their roles and their layer."""
    own = {key: params[p.name] for key, p in block._reg_params.items() if p.name in params}
    if isinstance(block, _NORMS):
        yield from _read_norm(own)
    elif isinstance(block, nn.PReLU):
        yield replace(own["alpha"], role="alpha")
    elif isinstance(block, _RECURRENT):
        yield from _read_recurrent(block, own)
    elif "weight" in own:
        yield from _read_weighted(block, own)


def _read_norm(own: dict[str, Param]) -> Iterator[Param]:
    for role, param in own.items():  # the statistics of a frozen layer are frozen with it
        frozen = own["beta"].frozen if role in RUNNING_ROLES else param.frozen
        yield replace(param, role=role, layer=Layer("norm"), frozen=frozen)


def _read_recurrent(block: Any, own: dict[str, Param]) -> Iterator[Param]:
    cell_gates = next((n for kind, n in _CELL_GATES.items() if isinstance(block, kind)), 0)
    for key, param in own.items():
        gates = 1 if side_of(key) == "projection" else cell_gates or block._gates
        layer = Layer("rnn", gates=gates, hidden=block._hidden_size)
        yield param.placed(key.rpartition("_")[2], layer)


def _read_weighted(block: gluon.Block, own: dict[str, Param]) -> Iterator[Param]:
    layer = _weighted_layer(block, own["weight"])
    if layer is None:
        return
    for role in ("weight", "bias"):
        if role in own:
            yield own[role].placed(role, layer)


def _weighted_layer(block: gluon.Block, weight: Param) -> Layer | None:
    layer = partial(Layer, weight=weight.name, weight_shape=weight.shape or ())
    if isinstance(block, nn.Dense):
        return layer("dense")
    if isinstance(block, (nn.Embedding, gluon.contrib.nn.SparseEmbedding)):
        return layer("embedding")
    if not isinstance(block, nn.conv_layers._Conv):
        return None
    is_transposed = block._op_name.lower() == "deconvolution"
    settings = block._kwargs
    return layer(
        "deconv" if is_transposed else "conv",
        stride=tuple(settings["stride"]),
        groups=settings["num_group"],
        channels_last=settings["layout"].endswith("C"),
        inputs_first=is_transposed,
    )

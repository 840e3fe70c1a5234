"""Take many batches through a captured graph, from one layer that is to be fitted to the next."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..arrays import as_numpy, classic
from ..graph.nodes import Node, evaluate
from ..replica import Replica
from ..replica.batch import Batch
from ..worker import check_cancelled


class LayerInputs:
    """Gives the input of one layer after another, in call order, for each of many batches.

    A batch is evaluated further only when it is asked for, and holds only what later nodes read.
    So the large maps of early layers, for which a few batches are enough, never add up.
    """

    def __init__(self, replica: Replica, batches: list[Batch]) -> None:
        self._replica = replica
        self.batches = batches
        self._held: list[dict[Node, Any]] = [{} for _ in batches]
        self._places = {node: place for place, node in enumerate(replica.graph.nodes)}
        self._last_read = {
            (source, port): place
            for node, place in self._places.items()
            for source, port in zip(node.inputs, node.ports)
            if source.carries_data
        }

    def inputs(self, layer: Node) -> Iterator[tuple[Batch, NDArray]]:
        """Each batch with the data that `layer` reads, under the present weights."""
        here = self._places[layer]
        position = layer.product.data if layer.product else 0
        live = [
            (node, port)
            for (node, port), last_read in self._last_read.items()
            if self._places[node] < here <= last_read
        ]
        for batch, held in zip(self.batches, self._held):
            check_cancelled()
            with self._replica.ctx, mx.autograd.train_mode():
                values = evaluate(live, held, {**self._replica.weights, **batch.variables})
            held.clear()
            for (node, port), value in zip(live, values):
                held.setdefault(node, {})[port] = value
            yield batch, classic(held[layer.inputs[position]][layer.ports[position]])


def table_of(layer: Node, data: NDArray, width: int, most: int = 0) -> np.ndarray:
    """What each output position of a layer reads, as rows of `width`: all, or `most` at random."""
    values = as_numpy(data)
    if layer.kind == "conv":
        values = _patches(values, layer)
    elif layer.kind == "deconv":
        values = np.moveaxis(values, 1, -1).reshape(-1, width)
    else:
        values = values.reshape(-1, width)
    count = values.size // width
    if 0 < most < count:
        chosen = np.random.default_rng(0).choice(count, most, replace=False)
        row_axes = values.shape[: values.ndim // 2]
        values = values[np.unravel_index(chosen, row_axes)]
    return values.reshape(-1, width).astype(np.float32)


def _patches(maps: np.ndarray, conv: Node) -> np.ndarray:
    """A view as (sample, *position, channel, *kernel). MXNet's im2col fails outside 2-D."""
    kernel = np.array(conv.sizes("kernel"))
    stride = np.array(conv.sizes("stride") or 1)
    dilate = np.array(conv.sizes("dilate") or 1)
    padding = [(n, n) for n in conv.sizes("pad") or np.zeros_like(kernel)]
    maps = np.pad(maps, [(0, 0), (0, 0), *padding])
    positions = (maps.shape[2:] - (kernel - 1) * dilate - 1) // stride + 1
    sample, channel, *along = maps.strides
    shape = (len(maps), *positions, maps.shape[1], *kernel)
    strides = (sample, *(along * stride), channel, *(along * dilate))
    return np.lib.stride_tricks.as_strided(maps, shape, strides)

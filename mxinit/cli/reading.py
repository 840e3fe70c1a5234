"""Load a model and a batch from what a user has on disk, or from the model zoo."""

from __future__ import annotations

import glob
import json
import math
import random
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import gluon

from ..arrays import to_mxnet
from ..checkpoint import Checkpoint
from ..errors import MxinitError, cause, located, nearest
from ..graph.nodes import KINDS, Node, from_json, to_json, upstream, variable_attrs
from ..model import open_model
from ..param import role_from_name
from ..replica import describe

MAX_SYMBOL_BYTES = 256 << 20
MAX_BATCH_VALUES, _MOST_HELD_VALUES = 1 << 28, 1 << 24


def load_model(source: str) -> tuple[gluon.Block, list[Node], Node | None]:
    """The block for a symbol file or a zoo name, and for a file its inputs and its loss layer.

    A symbol that was exported in NumPy mode switches that mode on.
    """
    path = Path(source)
    if not path.exists() and path.suffix != ".json" and path.name == source:
        return _from_zoo(source), [], None
    with located(source):
        graph, loss_layer = _read_graph(path), None
        try:
            if "is_np_shape" in (graph.get("attrs") or {}):
                mx.npx.set_np()
            _refuse_unreadable(graph)
            graph = json.loads(
                to_json(mx.sym.load_json(json.dumps(graph, ensure_ascii=False)))
            )  # upgrades an old one
            # Training operators such as SoftmaxOutput would ask for a label.
            for head in graph["heads"]:
                last = graph["nodes"][head[0]]
                if KINDS.get(last["op"]) == "loss":
                    head[:] = last["inputs"][0]
                    loss_layer = Node(last["op"], last["name"], last.get("attrs", {}))
            inputs = _inputs(upstream(from_json(graph, ())))
            symbol = mx.sym.load_json(json.dumps(graph, ensure_ascii=False))
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about input types that it cannot infer
                block = gluon.SymbolBlock(symbol, [mx.sym.var(node.name) for node in inputs])
        except (mx.MXNetError, AssertionError, LookupError, TypeError) as error:
            raise MxinitError(f"MXNet cannot load this symbol: {cause(error)}") from error
    for name, attrs in variable_attrs(symbol).items():
        if name in block.params and attrs.get("__dtype__") == "1":
            block.params[name].dtype = "float64"
    return block, inputs, loss_layer


def exported_params(source: str) -> list[Path]:
    """The parameter files beside a symbol file."""
    return sorted(
        map(Path, glob.glob(f"{glob.escape(source.removesuffix('-symbol.json'))}-*.params"))
    )


def _from_zoo(name: str) -> gluon.Block:
    try:
        return gluon.model_zoo.vision.get_model(name)
    except ValueError as error:
        hint = nearest(name, str(error).split("\n\t")[1:])
        raise MxinitError(f"{name} is neither a file nor a model in the zoo.{hint}") from None


def _read_graph(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_SYMBOL_BYTES:
        raise MxinitError(f"larger than the limit of {MAX_SYMBOL_BYTES >> 20} MiB for a symbol")
    try:
        graph = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise MxinitError(f"not the JSON of an exported -symbol.json: {cause(error)}") from None
    if not isinstance(graph, dict) or not {"nodes", "heads"} <= graph.keys():
        raise MxinitError("not an exported -symbol.json: it has no nodes and heads")
    return graph


def _refuse_unreadable(graph: dict[str, Any]) -> None:
    """MXNet follows a bad index into a crash, and cannot differentiate its inference operators."""
    nodes = graph["nodes"]
    for node in nodes:
        if re.match(r"_sg_|_FusedOp|_TensorRT|_CachedOp|.*[qQ]uantiz|.*intgemm", node["op"]):
            raise MxinitError(
                f"it is quantized or fused for inference ({node['op']}), and cannot be trained: "
                "give the export that it was made from"
            )
    reads = [(s, place) for place, node in enumerate(nodes) for s in node["inputs"]]
    reads += [(head, len(nodes)) for head in graph["heads"]]
    reads += [([place, 0], len(nodes)) for place in graph.get("arg_nodes", ())]
    if not all(0 <= source[0] < limit and source[1] >= 0 for source, limit in reads):
        raise IndexError("it refers to a node that it does not have")
    later = [source for source, _ in reads if source[1]]
    if later:
        safe = json.loads(json.dumps(graph, ensure_ascii=False))
        for place, node in enumerate(safe["nodes"]):
            node.update(name=str(place), inputs=[[s[0], 0, 0] for s in node["inputs"]])
        safe["heads"] = [[head[0], 0, 0] for head in graph["heads"]]
        counts = Counter(
            out.name
            for out in mx.sym.load_json(json.dumps(safe, ensure_ascii=False)).get_internals()
        )
        for place, output, *_ in later:
            if output >= counts[str(place)]:
                raise IndexError(
                    f"it reads output {output} of {nodes[place]['name']}, which has none"
                )


def _inputs(nodes: list[Node]) -> list[Node]:
    """The variables that are data: `data`, `data0` and so on, then the others in graph order.

    One that an Embedding reads learns its `input_dim`.
    """
    operands = {node.inputs[0] for node in nodes if node.inputs} | {
        source for node in nodes if node.op not in KINDS for source in node.inputs
    }
    variables = [node for node in nodes if node.op == "null"]
    numbered = [node for node in variables if re.fullmatch(r"data\d*", node.name)]
    inputs = sorted(numbered, key=lambda node: (len(node.name), node.name))
    for node in variables:
        role = role_from_name(node.name, declared=False)
        free = role == "weight" and not node.name.endswith("weight") and node in operands
        declared = {"__lr_mult__", "__init__", *["__shape__"] * bool(numbered)} & node.attrs.keys()
        if (free or role == "input") and not declared and node not in numbered:
            inputs.append(node)
    for node in nodes:
        if node.kind == "embedding":
            for source in upstream(node.inputs[:1]):
                source.attrs = {**source.attrs, "input_dim": node.attrs["input_dim"]}
    if not inputs:
        raise MxinitError("the symbol has no input")
    return inputs


def load_params(
    block: gluon.Block, path: Path, batch: Sequence[np.ndarray], only_constants: bool = False
) -> list[str]:
    """Load `block` from `path`. Returns the paths of the parameters that it has no values for.

    A symbol takes the file of `export` or `save_checkpoint`; a zoo model, of `save_parameters`.
    A last layer that was saved at another size counts as missing.
    """
    checkpoint = Checkpoint(path)
    params = describe(open_model(block), batch)
    arrays = {name: checkpoint.array_for(param) for name, param in params.items()}
    found = {
        name: array
        for name, array in arrays.items()
        if array is not None and (params[name].role == "constant" or not only_constants)
    }
    if not found and not only_constants:
        raise MxinitError(
            f"{path} does not hold this model's parameters. A symbol needs the file that was "
            "exported with it"
        )
    misfits = [p for n, p in params.items() if n in found and p.known and found[n].shape != p.shape]
    for param in misfits:
        if not param.layer or found[param.name].shape[1:] != param.sizes[1:]:
            shapes = ", ".join(str(array.shape) for array in batch)
            raise MxinitError(
                f"{path} has {param.path} of shape {found[param.name].shape}, but on data of "
                f"shape {shapes} the model needs {param.shape}"
            )
    resized = {param.layer for param in misfits}
    found = {name: array for name, array in found.items() if params[name].layer not in resized}
    for name, param in block.collect_params().items():
        if name in found:
            param.cast(found[name].dtype)
    open_model(block).write({name: to_mxnet(array) for name, array in found.items()})
    return [param.path for name, param in params.items() if name not in found]


def rows_that_fit(path: Path) -> int:
    """How many rows of a .npy file to hold at most, for their size."""
    try:
        whole = np.lib.format.open_memmap(path, mode="r")
        return max(_MOST_HELD_VALUES // whole[0].size, 32)
    except (ValueError, IndexError, ZeroDivisionError):  # `load_batch` says what is wrong
        return 2


def load_batch(path: Path, like: Node | None, most_rows: int) -> tuple[np.ndarray, int]:
    """At most so many rows of a .npy file, from all over it, and how many it has.

    They depend only on that number, so that labels stay with their data. Nothing is unpickled.
    """
    with located(str(path)):
        try:
            whole = np.lib.format.open_memmap(path, mode="r")
        except ValueError as error:
            raise MxinitError(f"not a .npy file of plain numbers: {cause(error)}") from None
        if whole.dtype.kind not in "biuf":
            raise MxinitError(f"holds {whole.dtype}, not real numbers")
        _check_shape((min(len(whole), 2), *whole.shape[1:]) if whole.shape else ())
        count, row_bytes = len(whole), whole[0].nbytes
        rows = (
            random.Random(0).sample(range(count), most_rows) if count > most_rows else range(count)
        )
        if whole.flags.c_contiguous:  # pages of a memory map would count as ours
            batch = np.empty((len(rows), *whole.shape[1:]), whole.dtype)
            with open(path, "rb", buffering=0) as file:
                for place, row in enumerate(rows):
                    file.seek(whole.offset + row * row_bytes)
                    file.readinto(batch[place : place + 1].data)
        else:
            batch = np.array(whole[list(rows)])
        if not np.isfinite(batch).all():
            raise MxinitError("holds NaN or infinity")
        tokens = _vocabulary(like)
        if tokens and batch.max() >= tokens:  # MXNet would clip them without a word
            raise MxinitError(f"holds token {batch.max()}, but the Embedding has {tokens} rows")
    return batch, count


def random_batch(shape: Sequence[int], like: Node | None, seed: int) -> np.ndarray:
    """Standard normal values, or token numbers for an input that an Embedding reads."""
    _check_shape(shape)
    stream = np.random.RandomState(seed)
    tokens = _vocabulary(like)
    return stream.randint(tokens, size=shape) if tokens else stream.standard_normal(shape)


def _vocabulary(variable: Node | None) -> int:
    return int(variable.number("input_dim", 0)) if variable else 0


def _check_shape(shape: Sequence[int]) -> None:
    if not shape or min(shape) < 1:
        raise MxinitError(f"a batch of shape {tuple(shape)} is empty")
    if math.prod(shape) > MAX_BATCH_VALUES:
        raise MxinitError(f"a batch of shape {tuple(shape)} is over the limit of 2^28 values")

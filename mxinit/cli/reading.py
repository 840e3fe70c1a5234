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
from ..param import Layer, Param, role_from_name
from ..replica import describe

MAX_SYMBOL_BYTES = 256 << 20
MAX_BATCH_VALUES = 1 << 28  # a larger batch is refused
_MAX_HELD_VALUES = 1 << 24  # of a larger file, only some rows are read


def load_model(source: str) -> tuple[gluon.Block, list[Node], Node | None]:
    """The block for a symbol file or a zoo name, and for a file its inputs and its loss layer.

    A symbol that was exported in NumPy mode switches that mode on.
    """
    path = Path(source)
    if not path.exists() and path.suffix != ".json" and path.name == source:
        return _from_zoo(source), [], None
    with located(source):
        graph = _read_graph(path)
        try:
            if "is_np_shape" in (graph.get("attrs") or {}):
                mx.npx.set_np()
            _refuse_inference_operators(graph)
            _refuse_bad_indices(graph)
            graph = json.loads(to_json(_symbol_of(graph)))  # upgrades an old format
            loss_layer = _remove_loss_layers(graph)
            nodes = upstream(from_json(graph, ()))
            inputs = _inputs(nodes)
            _note_vocabularies(nodes)
            symbol = _symbol_of(graph)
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
    prefix = glob.escape(source.removesuffix("-symbol.json"))
    return sorted(map(Path, glob.glob(f"{prefix}-*.params")))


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


def _symbol_of(graph: dict[str, Any]) -> mx.sym.Symbol:
    return mx.sym.load_json(json.dumps(graph, ensure_ascii=False))


def _remove_loss_layers(graph: dict[str, Any]) -> Node | None:
    """Cut off outputs such as SoftmaxOutput, which would ask for a label. Returns the last."""
    loss_layer = None
    for head in graph["heads"]:
        last = graph["nodes"][head[0]]
        if KINDS.get(last["op"]) == "loss":
            head[:] = last["inputs"][0]
            loss_layer = Node(last["op"], last["name"], last.get("attrs", {}))
    return loss_layer


def _refuse_inference_operators(graph: dict[str, Any]) -> None:
    """Raise for a quantized or fused operator, which MXNet cannot differentiate."""
    for node in graph["nodes"]:
        if re.match(r"_sg_|_FusedOp|_TensorRT|_CachedOp|.*[qQ]uantiz|.*intgemm", node["op"]):
            raise MxinitError(
                f"it is quantized or fused for inference ({node['op']}), and cannot be trained: "
                "give the export that it was made from"
            )


def _refuse_bad_indices(graph: dict[str, Any]) -> None:
    """Raise for a reference to a missing node or output, on which MXNet would crash."""
    nodes = graph["nodes"]
    # Each reference is [node, output, ...], and is paired with the bound on its node's index.
    references = [(source, place) for place, node in enumerate(nodes) for source in node["inputs"]]
    references += [(head, len(nodes)) for head in graph["heads"]]
    references += [([place, 0], len(nodes)) for place in graph.get("arg_nodes", ())]
    if not all(0 <= source[0] < limit and source[1] >= 0 for source, limit in references):
        raise IndexError("it refers to a node that it does not have")
    later_outputs = [source for source, _ in references if source[1]]
    if not later_outputs:
        return
    counts = _output_counts(graph)
    for place, output, *_ in later_outputs:
        if output >= counts[str(place)]:
            raise IndexError(f"it reads output {output} of {nodes[place]['name']}, which has none")


def _output_counts(graph: dict[str, Any]) -> Counter[str]:
    """How many outputs each node has, by its index as a string."""
    # A copy that reads only first outputs is safe for MXNet to load.
    safe = json.loads(json.dumps(graph, ensure_ascii=False))
    for place, node in enumerate(safe["nodes"]):
        node.update(name=str(place), inputs=[[source[0], 0, 0] for source in node["inputs"]])
    safe["heads"] = [[head[0], 0, 0] for head in graph["heads"]]
    return Counter(output.name for output in _symbol_of(safe).get_internals())


def _inputs(nodes: list[Node]) -> list[Node]:
    """The variables that are data: `data`, `data0` and so on, then the others in graph order."""
    operands = _operands(nodes)
    variables = [node for node in nodes if node.op == "null"]
    numbered = [node for node in variables if re.fullmatch(r"data\d*", node.name)]
    inputs = sorted(numbered, key=lambda node: (len(node.name), node.name))
    parameter_attrs = {"__lr_mult__", "__init__"}
    if numbered:
        parameter_attrs.add("__shape__")
    for node in variables:
        role = role_from_name(node.name, declared=False)
        is_operand = role == "weight" and not node.name.endswith("weight") and node in operands
        is_parameter = not parameter_attrs.isdisjoint(node.attrs)
        if (is_operand or role == "input") and not is_parameter and node not in numbered:
            inputs.append(node)
    if not inputs:
        raise MxinitError("the symbol has no input")
    return inputs


def _operands(nodes: list[Node]) -> set[Node]:
    """The nodes that are read as data: a layer's first input, or any of another operator's."""
    operands: set[Node] = set()
    for node in nodes:
        operands.update(node.inputs[:1] if node.op in KINDS else node.inputs)
    return operands


def _note_vocabularies(nodes: list[Node]) -> None:
    """Copy each Embedding's `input_dim` to the nodes that feed it, for `_vocabulary` to read."""
    for node in nodes:
        if node.kind == "embedding":
            for source in upstream(node.inputs[:1]):
                source.attrs = {**source.attrs, "input_dim": node.attrs["input_dim"]}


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
    resized = _resized_layers(params, found, path, batch)
    found = {name: array for name, array in found.items() if params[name].layer not in resized}
    _write_with_dtypes(block, found)
    return [param.path for name, param in params.items() if name not in found]


def _resized_layers(
    params: dict[str, Param], saved: dict[str, Any], path: Path, batch: Sequence[np.ndarray]
) -> set[Layer]:
    """The layers that were saved with another number of units. Any other mismatch raises."""
    resized = set()
    for name, param in params.items():
        if name not in saved or not param.known or saved[name].shape == param.shape:
            continue
        if not param.layer or saved[name].shape[1:] != param.sizes[1:]:
            shapes = ", ".join(str(array.shape) for array in batch)
            raise MxinitError(
                f"{path} has {param.path} of shape {saved[name].shape}, but on data of "
                f"shape {shapes} the model needs {param.shape}"
            )
        resized.add(param.layer)
    return resized


def _write_with_dtypes(block: gluon.Block, arrays: dict[str, Any]) -> None:
    for name, param in block.collect_params().items():
        if name in arrays:
            param.cast(arrays[name].dtype)
    open_model(block).write({name: to_mxnet(array) for name, array in arrays.items()})


def rows_that_fit(path: Path) -> int:
    """How many rows of a .npy file fit into the memory that is set aside for a batch."""
    try:
        whole = np.lib.format.open_memmap(path, mode="r")
        return max(_MAX_HELD_VALUES // whole[0].size, 32)
    except (ValueError, IndexError, ZeroDivisionError):  # `load_batch` says what is wrong
        return 2


def load_batch(path: Path, variable: Node | None, most_rows: int) -> tuple[np.ndarray, int]:
    """Read at most `most_rows` random rows of a .npy file. Returns them, and the file's row count.

    The choice of rows depends only on the two counts, so that labels stay with their data. Nothing
    is unpickled. `variable` is the model's input that the rows are for.
    """
    with located(str(path)):
        try:
            whole = np.lib.format.open_memmap(path, mode="r")
        except ValueError as error:
            raise MxinitError(f"not a .npy file of plain numbers: {cause(error)}") from None
        if whole.dtype.kind not in "biuf":
            raise MxinitError(f"holds {whole.dtype}, not real numbers")
        _check_shape((min(len(whole), 2), *whole.shape[1:]) if whole.shape else ())
        count = len(whole)
        row_bytes = whole[0].nbytes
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
        tokens = _vocabulary(variable)
        if tokens and batch.max() >= tokens:  # MXNet would clip them without a word
            raise MxinitError(f"holds token {batch.max()}, but the Embedding has {tokens} rows")
    return batch, count


def random_batch(shape: Sequence[int], variable: Node | None, seed: int) -> np.ndarray:
    """Standard normal values, or token numbers for an input that an Embedding reads."""
    _check_shape(shape)
    stream = np.random.RandomState(seed)
    tokens = _vocabulary(variable)
    return stream.randint(tokens, size=shape) if tokens else stream.standard_normal(shape)


def _vocabulary(variable: Node | None) -> int:
    return int(variable.number("input_dim", 0)) if variable else 0


def _check_shape(shape: Sequence[int]) -> None:
    if not shape or min(shape) < 1:
        raise MxinitError(f"a batch of shape {tuple(shape)} is empty")
    if math.prod(shape) > MAX_BATCH_VALUES:
        raise MxinitError(f"a batch of shape {tuple(shape)} is over the limit of 2^28 values")

"""An operator call as a node, and what each operator means to us."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Operator = Callable[[list[Any]], list[Any]]

WEIGHTED = ("dense", "conv", "deconv", "embedding", "rnn", "product")

_OPERATORS = {
    "dense": "FullyConnected",
    "conv": "Convolution Convolution_v1",
    "deconv": "Deconvolution",
    "embedding": "Embedding _contrib_SparseEmbedding",
    "rnn": "RNN",
    "norm": "BatchNorm BatchNorm_v1 _contrib_SyncBatchNorm _contrib_BatchNormWithReLU "
    "LayerNorm InstanceNorm GroupNorm",
    "pool": "Pooling Pooling_v1 _contrib_AdaptiveAvgPooling2D",
    "add": "elemwise_add broadcast_add add_n _npi_add",
    "multiply": "elemwise_mul broadcast_mul _npi_multiply",
    "scale": "_mul_scalar _div_scalar _npi_multiply_scalar _npi_true_divide_scalar",
    "identity": "Dropout _copy _np_copy Cast amp_cast _copyto",
    "reshape": "Flatten Reshape _np_reshape _npx_reshape squeeze _np_squeeze",
    "softmax": "softmax SoftmaxActivation",
    "stop": "BlockGrad",
    "loop": "_foreach _while_loop _cond",
    # These compute their own gradient from a label, and ignore the one that they are given.
    "loss": "SoftmaxOutput LinearRegressionOutput LogisticRegressionOutput MAERegressionOutput "
    "SVMOutput MakeLoss make_loss",
}
KINDS = {op: kind for kind, ops in _OPERATORS.items() for op in ops.split()}
_PLAIN_ACTIVATION = re.compile(r"(?:_np[ix]_)?(relu|sigmoid|tanh|softsign|hard_sigmoid)")
_ACT_TYPES = {"leaky": "leaky_relu", "rrelu": "leaky_relu", "softrelu": "softplus"}


@dataclass(frozen=True)
class Product:
    """The measured properties of an operator that multiplies data with a function of weights."""

    weight: str
    scale: str | None  # the parameter that the output is proportional to, as g in weight norm
    data: int  # the position of the data among the operator's inputs
    operand: int  # the position of what it is multiplied with
    parts: tuple[str, ...] = ()  # more weights in the same operand, as attention packs its three
    fans: tuple[float, float] = (1, 1)
    inputs_first: bool = False
    is_plain: bool = False  # it is a dense layer in all but name


@dataclass(eq=False, repr=False)
class Node:
    """An operator call, or with `op` "null" a variable: a parameter or an input."""

    op: str
    name: str
    attrs: dict[str, str] = field(default_factory=dict)
    inputs: list[Node] = field(default_factory=list)
    ports: list[int] = field(default_factory=list)  # which output of each input
    is_param: bool = False
    # The rest is known once the node has run.
    shape: tuple[int, ...] = ()  # of the first output
    operator: Operator | None = None
    value: Any = None  # of a variable that came from outside the pass
    implicit: bool = False  # a view or a write in place, which no visitor sees
    recorded: bool = True  # by autograd
    is_training: bool = True
    product: Product | None = None
    curve: Any = None  # of an activation
    scope: str = ""  # the name of the block around it
    path: str | None = None  # the attributes that lead to it, if the user has named any
    # A Graph sets these on the products inside a recurrent cell.
    cell: str | None = None
    reads_state: bool = False

    def __post_init__(self) -> None:
        #: The inputs that depend on the data.
        self.sources: list[Node] = [node for node in self.inputs if node.carries_data]
        self.carries_data: bool = not self.is_param if self.op == "null" else bool(self.sources)
        self.activation = self._activation() if self.inputs else None
        self.kind = self._kind()

    @property
    def label(self) -> str:
        """What to call this node in a table."""
        if self.path is None:
            return self.alias
        if self.name and self.path and not self.name.endswith(f"_{self.activation}"):
            return self.path  # the node is the block itself, and not its activation
        return f"{self.path}.{self.activation or self.kind}".lstrip(".")

    @property
    def alias(self) -> str:
        """The name that MXNet has generated for it, such as dense33."""
        return self.name or f"{self.scope}_{self.activation or self.kind}".lstrip("_")

    @property
    def weight(self) -> str | None:
        """The name of a weighted layer's weight; for a fused RNN, of its first one."""
        if self.product:
            return self.product.weight
        weights = self.params_at(1) if self.kind in WEIGHTED else []
        return weights[0].name if weights else None

    @property
    def bias(self) -> str | None:
        """The name of the bias that a weighted layer's own operator adds."""
        position = self.product.operand + 1 if self.product else 2
        biases = self.params_at(position) if self.weight and self.kind != "rnn" else []
        return biases[0].name if biases else None

    @property
    def normalizes(self) -> bool:
        """Whether this undoes the scale of its input. BatchNorm with fixed statistics does not."""
        fixed = "BatchNorm" in self.op and (self.flag("use_global_stats") or not self.is_training)
        return self.kind == "norm" and not fixed

    @property
    def is_recurrent(self) -> bool:
        """Whether this is a fused RNN, or one of the products inside a cell."""
        return self.kind == "rnn" or self.cell is not None

    def _activation(self) -> str | None:
        """MXNet's name for the activation, if this is one. `mark_activations` finds the others."""
        if self.op in ("Activation", "LeakyReLU"):
            act_type = self.attrs.get("act_type", "leaky")
            return _ACT_TYPES.get(act_type, act_type)
        plain = _PLAIN_ACTIVATION.fullmatch(self.op)
        return plain[1] if plain else None

    def _kind(self) -> str:
        """A layer kind, another key of the operator table, "activation", "custom" or "other"."""
        if not self.carries_data:
            return "other"
        if self.activation:
            return "activation"
        if self.op in ("dot", "_np_dot") and self.inputs[1].is_param:
            return "dense"
        kind = KINDS.get(self.op, "other")
        if kind in ("add", "multiply", "other") and len(self.sources) < 2:
            return "custom" if any(node.is_param for node in self.inputs) else "other"
        return kind

    def behind(self, *kinds: str) -> Node:
        """This node or, if it is of one of `kinds`, the first one upstream that is not."""
        node = self
        while node.inputs and KINDS.get(node.op) in kinds and not node.activation:
            node = node.inputs[0]
        return node

    def params_at(self, position: int) -> list[Node]:
        """The parameters that are this input, through casts and a fused RNN's packing."""
        if position >= len(self.inputs):
            return []
        node = self.inputs[position].behind("identity")
        if node.op.endswith("rnn_param_concat"):
            packed = [part.behind("identity", "reshape") for part in node.inputs]
            return [part for part in packed if part.is_param]
        return [node] if node.is_param else []

    def number(self, attr: str, default: float) -> float:
        """A numeric attribute."""
        text = self.attrs.get(attr, "None")
        return default if text == "None" else float(text)

    def sizes(self, attr: str) -> tuple[int, ...]:
        """An attribute that is a tuple of integers."""
        return tuple(map(int, re.findall(r"-?\d+", self.attrs.get(attr, ""))))

    def flag(self, attr: str, default: bool = False) -> bool:
        """A boolean attribute."""
        return self.attrs.get(attr, str(default)).lower() in ("true", "1")


def upstream(outputs: Iterable[Node], given: Iterable[Node] = ()) -> list[Node]:
    """What `outputs` need beyond the `given` nodes: inputs first, in the order of an export."""
    order: list[Node] = []
    seen = set(given)
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:
        node, ready = stack.pop()
        if ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack += [(node, True), *((source, False) for source in reversed(node.inputs))]
    return order


def to_json(symbol: Any) -> str:
    """A symbol's JSON. By default MXNet strips AMP's casts from a copy, and leaks that copy."""
    return symbol.tojson(remove_amp_cast=False)


def variable_attrs(symbol: Any) -> dict[str, dict[str, str]]:
    """The attributes of each variable. MXNet's `attr_dict` fails on a name with a dollar sign."""
    variables = (node for node in json.loads(to_json(symbol))["nodes"] if node["op"] == "null")
    return {node["name"]: node["attrs"] for node in variables if node.get("attrs")}


def from_json(graph: dict[str, Any], params: Collection[str]) -> list[Node]:
    """The outputs of a symbol's JSON. The bodies of control-flow operators become their inputs."""
    nodes: list[Node] = []
    for entry in graph["nodes"]:
        inputs = [nodes[source[0]] for source in entry["inputs"]]
        inputs += [head for body in entry.get("subgraphs", ()) for head in from_json(body, params)]
        is_param = entry["op"] == "null" and entry["name"] in params
        ports = [source[1] for source in entry["inputs"]]
        attrs = entry.get("attrs", {})
        nodes.append(Node(entry["op"], entry["name"], attrs, inputs, ports, is_param))
    return [nodes[head[0]] for head in graph["heads"]]


def evaluate(
    wanted: Sequence[tuple[Node, int]], given: Mapping[Node, Any], variables: Mapping[str, Any]
) -> list[Any]:
    """Run the part of a graph that lies between the `given` outputs and the `wanted` ones.

    This is the one interpreter: of a captured pass, of a symbol, and of a watched loop.
    """
    order = upstream((node for node, _ in wanted), given)
    last_reader = {source: node for node in order for source in node.inputs}
    for node, _ in wanted:
        last_reader.pop(node, None)
    values = dict(given)
    for node in order:
        if node.operator:
            inputs = [values[source][port] for source, port in zip(node.inputs, node.ports)]
            values[node] = node.operator(inputs)
        else:
            values[node] = [variables[node.name] if node.value is None else node.value]
        for source in node.inputs:
            if last_reader.get(source) is node:
                values.pop(source, None)
    return [values[node][port] for node, port in wanted]

"""The multilayer perceptron that the experiments use."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mxnet.gluon import HybridBlock, nn

from .errors import MxinitError, choice, integer

_ACTIVATIONS = ("relu", "sigmoid", "tanh", "softrelu", "softsign", "linear")


class MLP(HybridBlock):
    """Dense layers of the widths in `hidden`, each followed by `activation`.

    `outputs` adds a linear last layer. `activation` is one that `nn.Activation` takes, or None
    for a linear net. Further keywords, such as `prefix`, go to `HybridBlock`.
    """

    def __init__(
        self,
        hidden: Sequence[int],
        outputs: int | None = None,
        activation: str | None = "relu",
        *,
        use_bias: bool = True,
        dtype: str = "float32",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not hasattr(hidden, "__len__") or not (len(hidden) or outputs):
            raise MxinitError(f"hidden must be a list of layer widths, not {hidden!r}")
        name = choice("activation", activation or "linear", _ACTIVATIONS)

        def dense(width: int, activation_name: str) -> nn.Dense:
            units = integer("a layer's width", width, least=1)
            act_type = None if activation_name == "linear" else activation_name
            return nn.Dense(units, act_type, use_bias, dtype=dtype)

        with self.name_scope():
            self.hidden = nn.HybridSequential(prefix="")
            self.hidden.add(*(dense(width, name) for width in hidden))
            self.output: Any = None if outputs is None else dense(outputs, "linear")

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        """The last layer's output."""
        x = self.hidden(x)
        return x if self.output is None else self.output(x)

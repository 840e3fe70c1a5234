"""The loss that is reported for a loss layer is the one whose gradient MXNet descends."""

from mxinit.graph.nodes import Node
from mxinit.training.loss_layers import LossLayer

import mxnet as mx
import numpy as np
import pytest

SOFTMAX = [
    ((6, 4), (6,), {}),
    ((6, 4), (6,), {"smooth_alpha": 0.2, "normalization": "batch"}),
    ((6, 4), (6,), {"use_ignore": True, "ignore_label": 1, "normalization": "valid"}),
    ((6, 4), (6, 4), {"normalization": "batch"}),
    ((6, 3, 4), (6, 3, 4), {"preserve_shape": True}),
    ((6, 3, 4), (6, 3), {"preserve_shape": True, "normalization": "batch"}),
    *(
        ((6, 4, 3), (6, 3), {"multi_output": True, "normalization": n})
        for n in ("null", "batch", "valid")
    ),
]
CASES = [
    *(("SoftmaxOutput", shape, label, {"grad_scale": 3, **rest}) for shape, label, rest in SOFTMAX),
    *(
        (f"{kind}RegressionOutput", (6, 4), (6, 4), {"grad_scale": 3})
        for kind in ("Linear", "Logistic", "MAE")
    ),
    ("SVMOutput", (6, 4), (6,), {"regularization_coefficient": 2}),
    ("SVMOutput", (6, 4), (6,), {"use_linear": True, "margin": 2}),
]


@pytest.mark.parametrize(("op", "shape", "label_shape", "settings"), CASES)
def test_the_slope_of_the_loss_is_the_operators_gradient(op, shape, label_shape, settings):
    layer = LossLayer(Node(op, "", {key: str(value) for key, value in settings.items()}))
    scores, way = mx.nd.random.randn(*shape), mx.nd.random.randn(*shape)
    label = mx.nd.array(np.random.randint(4, size=label_shape))
    label = label.softmax() if shape == label_shape else label
    scores.attach_grad()
    with mx.autograd.record():
        output = layer(scores, label)
    output.backward()
    up, down = (
        layer.losses(layer(scores + e * way, label).asnumpy(), label.asnumpy())[0]
        for e in (1e-3, -1e-3)
    )
    assert (up - down) / 2e-3 == pytest.approx(
        (scores.grad * way).sum().asscalar(), rel=0.01, abs=1e-3
    )

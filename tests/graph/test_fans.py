"""True fans, by the variance that real layers pass forward and backward."""

import mxinit
from mxinit import VarianceScaling

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn

from tests.helpers import bound, export, imported, randn

LAYERS = {
    "dense": (lambda: nn.Dense(300), (64, 40)),
    "conv1d": (lambda: nn.Conv1D(48, 5), (4, 16, 300)),
    "conv2d": (lambda: nn.Conv2D(16, (3, 2)), (2, 48, 50, 50)),
    "conv3d": (lambda: nn.Conv3D(24, (3, 1, 1)), (2, 8, 60, 6, 6)),
    "strided": (lambda: nn.Conv2D(32, 4, 2), (2, 16, 80, 80)),
    "grouped": (lambda: nn.Conv2D(96, 3, groups=4), (2, 32, 50, 50)),
    "depthwise": (lambda: nn.Conv2D(128, 3, groups=128), (2, 128, 50, 50)),
    "deconv1d": (lambda: nn.Conv1DTranspose(8, 6, 3), (4, 64, 200)),
    "deconv2d": (lambda: nn.Conv2DTranspose(8, 3), (2, 64, 50, 50)),
    "deconv3d": (lambda: nn.Conv3DTranspose(8, 2, 2), (2, 32, 5, 5, 5)),
    "deconv-all": (lambda: nn.Conv2DTranspose(24, 4, 2, groups=2, in_channels=64), (2, 64, 40, 40)),
}
if mx.__version__ < "1.9":  # which cannot make that layer
    del LAYERS["deconv3d"]


def variances(layer, x):
    x.attach_grad()
    with mx.autograd.record():
        y = layer(x)
    y.backward(randn(*y.shape))
    return {"in": y.asnumpy().var(), "out": x.grad.asnumpy().var()}


@pytest.mark.parametrize("factor", ["in", "out"])
@pytest.mark.parametrize("kind", LAYERS)
def test_the_layer_keeps_the_variance(kind, factor):
    make, shape = LAYERS[kind]
    layer, x = make(), randn(*shape)
    layer.initialize(mxinit.Scheme(default=VarianceScaling(factor_type=factor)).bind(layer))
    assert variances(layer, x)[factor] == pytest.approx(1, rel=0.15)


@pytest.mark.parametrize("factor", ["in", "out"])
@pytest.mark.parametrize("make", [nn.Conv2D, nn.Conv2DTranspose])
def test_channels_last(make, factor):
    layer = make(8, 3, layout="NHWC")
    mxinit.initialize(layer, VarianceScaling(factor_type=factor), randn(2, 50, 50, 64))
    # MXNet runs this layout only on a GPU, so the weight goes into its channels-first twin.
    twin = make(8, 3, in_channels=64)
    twin.initialize(mxinit.Constant(layer.weight.data().transpose((0, 3, 1, 2))))
    assert variances(twin, randn(2, 64, 50, 50))[factor] == pytest.approx(1, rel=0.15)


@pytest.mark.parametrize("vocabulary", [20, 5000])
def test_an_embedding_does_not_depend_on_its_vocabulary(vocabulary):
    layer = nn.Embedding(vocabulary, 100)
    mxinit.initialize(layer, mxinit.LeCun())
    assert layer(mx.nd.arange(20)).asnumpy().var() == pytest.approx(1, rel=0.15)


@pytest.mark.parametrize("factor", ["in", "out"])
@pytest.mark.parametrize("fused", [False, True])
def test_a_recurrent_layer_keeps_a_small_variance(fused, factor):
    layer = gluon.rnn.RNN(200, activation="tanh") if fused else gluon.rnn.RNNCell(200)
    step = layer if fused else lambda x: layer(x[0], layer.begin_state(64))[0]
    layer.initialize(mxinit.Scheme(default=VarianceScaling(factor_type=factor)).bind(layer))
    expected = {"in": 1e-4, "out": 1}[factor]
    assert variances(step, randn(1, 64, 30) / 100)[factor] == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("kind", LAYERS)
def test_a_symbol_has_the_fans_of_its_block(kind, tmp_path):
    make, shape = LAYERS[kind]
    layer, x = make(), randn(*shape)
    expected = mxinit.initialize(layer, mxinit.LeCun(), x)[0]
    symbol_file, _ = export(layer, x, tmp_path)
    for model in (imported(symbol_file), bound(mx.sym.load(symbol_file), shape)):
        row = mxinit.initialize(model, mxinit.LeCun(), x)[0]
        assert (row.fan_in, row.fan_out) == (expected.fan_in, expected.fan_out)


def assert_orthogonal(blocks):
    for block in blocks:
        values = np.linalg.svd(block.reshape(len(block), -1), compute_uv=False)
        np.testing.assert_allclose(values, 1, rtol=1e-5)


@pytest.mark.parametrize(
    ("make", "gates"),
    [
        (lambda: gluon.rnn.LSTM(12, 2, bidirectional=True, input_size=7, prefix="a_"), 4),
        (lambda: gluon.rnn.LSTM(12, projection_size=5, input_size=7, prefix="a_"), 4),
        (lambda: gluon.rnn.GRUCell(12, input_size=7, prefix="a_"), 3),
        (lambda: gluon.contrib.rnn.LSTMPCell(12, 5, input_size=7, prefix="a_"), 4),
        (lambda: gluon.contrib.rnn.Conv1DLSTMCell((3, 8), 6, 3, 3, 1, prefix="a_"), 4),
    ],
)
def test_gates_come_from_the_layer_and_not_from_its_name(make, gates):
    layer = make()
    mxinit.initialize(layer, mxinit.Orthogonal())
    for name, param in layer.collect_params(".*weight").items():
        assert_orthogonal(np.split(param.data().asnumpy(), 1 if "h2r" in name else gates))


def test_the_flat_vector_of_a_symbolic_rnn():
    cell = mx.rnn.FusedRNNCell(6, 2, bidirectional=True, forget_bias=2, prefix="a_")
    module = bound(cell.unroll(3, mx.sym.var("data"), merge_outputs=True)[0], (2, 3, 5))
    mxinit.initialize(module, mxinit.Orthogonal())
    head = mxinit.Rule(mxinit.Orthogonal(), name="*l1_h2h_weight")
    mxinit.initialize(module, mxinit.Scheme([head]), force=True)
    parts = {k: v.asnumpy() for k, v in cell.unpack_weights(module.get_params()[0]).items()}
    assert_orthogonal(value for name, value in parts.items() if name.endswith("weight"))
    assert {n: v.mean() for n, v in parts.items() if n.startswith("a_r1_i2h") and "bias" in n} == {
        f"a_r1_i2h_{gate}_bias": 2 * (gate == "f") for gate in "ifco"
    }


def test_groups_reach_the_structured_initializers():
    layer, x = nn.Conv2D(8, 3, padding=1, groups=4), randn(2, 8, 5, 5)
    mxinit.initialize(layer, mxinit.Identity(), x)
    np.testing.assert_allclose(layer(x).asnumpy(), x.asnumpy(), rtol=1e-6)
    mxinit.initialize(layer, mxinit.Orthogonal(), force=True)
    assert_orthogonal(np.split(layer.weight.data().asnumpy(), 4))


def test_a_matrix_in_a_dot_product_is_inputs_first():
    module = bound(mx.sym.dot(mx.sym.var("data"), mx.sym.var("w", shape=(20, 70))))
    row = mxinit.initialize(module, mxinit.LeCun())["w"]
    assert (row.fan_in, row.fan_out) == (20, 70)

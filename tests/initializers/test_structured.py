"""Each structured initializer's defining property, through a real layer."""

import mxinit
from mxinit import MxinitError

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn
from scipy import stats

from tests.helpers import filled, randn, sequence


def singular_values(matrix):
    return np.linalg.svd(matrix.reshape(len(matrix), -1), compute_uv=False)


def lengths(batch):
    return np.linalg.norm(batch.asnumpy().reshape(len(batch), -1), axis=1)


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (70, 70), (40, 130), (130, 4, 3, 3)])
@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-5), ("float64", 1e-13)])
def test_orthogonal_has_equal_singular_values(shape, dtype, error):
    values = singular_values(filled(mxinit.Orthogonal(2), shape, dtype))
    np.testing.assert_allclose(values, 2, rtol=error)


def test_orthogonal_is_uniform_over_the_group():
    layer = nn.Conv1D(4500, 1, groups=1500, in_channels=4500)
    layer.initialize(mxinit.Orthogonal())
    draws = layer.weight.data().asnumpy().reshape(1500, 3, 3)
    for entry in draws.reshape(-1, 9).T:  # a coordinate of a point on the sphere is uniform
        assert stats.kstest(entry, stats.uniform(-1, 2).cdf).pvalue > 1e-3
    assert np.linalg.det(draws).mean() == pytest.approx(0, abs=0.1)


@pytest.mark.parametrize(("make", "gates"), [(gluon.rnn.LSTM, 4), (gluon.rnn.GRU, 3)])
def test_orthogonal_goes_gate_by_gate(make, gates):
    layer = make(16, input_size=10)
    layer.initialize(mxinit.Orthogonal())
    for weight in (layer.l0_i2h_weight, layer.l0_h2h_weight):
        for gate in np.split(weight.data().asnumpy(), gates):
            np.testing.assert_allclose(singular_values(gate), 1, rtol=1e-5)
    layer.initialize(mxinit.Orthogonal(per_gate=False), force_reinit=True)
    np.testing.assert_allclose(singular_values(layer.l0_h2h_weight.data().asnumpy()), 1, rtol=1e-5)


@pytest.mark.parametrize(
    ("layer", "init", "shape"),
    [
        (lambda: nn.Dense(30), mxinit.Orthogonal(), (5, 12)),
        (lambda: nn.Conv2D(12, 3, padding=1), mxinit.DeltaOrthogonal(), (5, 8, 6, 6)),
        (lambda: nn.Conv1D(8, 5, padding=2), mxinit.DeltaOrthogonal(), (5, 8, 9)),
    ],
)
def test_the_layer_keeps_lengths(layer, init, shape):
    net, x = layer(), randn(*shape)
    net.initialize(init)
    np.testing.assert_allclose(lengths(net(x)), lengths(x), rtol=1e-5)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(lambda: nn.Dense(6), (2, 6)), (lambda: nn.Conv3D(4, 3, padding=1), (2, 4, 3, 5, 4))],
)
def test_identity_passes_the_input_on(layer, shape):
    net, x = layer(), randn(*shape)
    net.initialize(mxinit.Identity(2))
    np.testing.assert_allclose(net(x).asnumpy(), 2 * x.asnumpy(), rtol=1e-6)


@pytest.mark.parametrize("width", [16, 17])
@pytest.mark.parametrize("convolve", [False, True])
def test_a_deep_mirrored_relu_net_is_linear_and_keeps_lengths(width, convolve):
    def layer(units, activation, init):
        settings = {"activation": activation, "weight_initializer": init}
        return (
            nn.Conv1D(units, 3, padding=1, **settings) if convolve else nn.Dense(units, **settings)
        )

    net = sequence(
        layer(width, "relu", mxinit.Mirrored(inputs=False)),
        *(layer(width, "relu", mxinit.Mirrored()) for _ in range(30)),
        layer(8, None, mxinit.Mirrored(outputs=False)),
    )
    net.initialize()
    a, b = (randn(4, 8, 5) if convolve else randn(4, 8) for _ in range(2))
    np.testing.assert_allclose(net(a - b).asnumpy(), (net(a) - net(b)).asnumpy(), atol=1e-4)
    np.testing.assert_allclose(lengths(net(a)), lengths(a), rtol=1e-4)


def test_mirrored_needs_a_pair():
    with pytest.raises(MxinitError, match="at least 2 units"):
        filled(mxinit.Mirrored(), (1, 4))


def test_sparse_lets_each_input_reach_a_fixed_number_of_outputs():
    layer = nn.Dense(100)
    layer.initialize(mxinit.Sparse(0.07, sigma=2))
    reached = layer(mx.nd.eye(60)).asnumpy()
    assert ((reached == 0).sum(axis=1) == 7).all()
    assert (reached == 0).any(axis=0).mean() > 0.9
    assert reached[reached != 0].std() == pytest.approx(2, rel=0.03)


@pytest.mark.parametrize("groups", [1, 3])
def test_bilinear_keeps_channels_apart(groups):
    layer = nn.Conv2DTranspose(3, 4, strides=2, padding=1, groups=groups, in_channels=3)
    layer.initialize(mxinit.Bilinear())
    x = mx.nd.ones((1, 3, 4, 4)) * mx.nd.array([1, 10, 100]).reshape(1, 3, 1, 1)
    np.testing.assert_allclose(layer(x).asnumpy()[0, :, 3, 4], [1, 10, 100])


@pytest.mark.parametrize("factor", [2, 3, 4])
def test_bilinear_interpolates_a_ramp(factor):
    layer = nn.Conv1DTranspose(1, 2 * factor - factor % 2, factor, factor // 2, in_channels=1)
    layer.initialize(mxinit.Bilinear())
    output = layer(mx.nd.arange(6).reshape(1, 1, 6)).asnumpy().ravel()
    expected = (np.arange(6 * factor) + 0.5) / factor - 0.5
    np.testing.assert_allclose(output[factor:-factor], expected[factor:-factor], atol=1e-5)


@pytest.mark.parametrize("sides", [("i2h",), ("h2h",), ("i2h", "h2h")])
def test_lstm_bias_sets_how_much_the_cell_remembers(sides):
    own = {f"{side}_bias_initializer": mxinit.LSTMBias(2) for side in sides}
    cell = gluon.rnn.LSTMCell(5, input_size=3, **own)
    cell.initialize(mxinit.Constant(0))
    _, (_, memory) = cell(randn(1, 3), [mx.nd.zeros((1, 5)), mx.nd.ones((1, 5))])
    np.testing.assert_allclose(memory.asnumpy(), 1 / (1 + np.exp(-2)), rtol=1e-6)

import mxinit
from mxinit import MLP, initialize, suggest

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn

from benchmarks.workloads import on_digits
from benchmarks.workloads.nets import dense, residual
from tests import nets
from tests.helpers import export, imported, randn, same, sequence, weights


def applied(net, x):
    """The name of the initializer that each weight gets, in order."""
    scheme = suggest(net, x)
    assert scheme.default is not None and len(scheme.rules) <= 12
    report = initialize(net, mxinit.loads(scheme.dumps()), seed=0, force=True)
    return [row.initializer.split("(")[0] for row in report.rows if row.fan_in]


def conv(channels=8, activation="relu", **settings):
    return nn.Conv2D(channels, 3, padding=1, activation=activation, **settings)


def deep(activation, depth=40):
    return sequence(*(sequence(nn.Dense(32), activation()) for _ in range(depth)), nn.Dense(4))


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: MLP([32] * 100, 4), "Mirrored"),
        (lambda: MLP([33, 17, 65] * 10, 3), "Mirrored"),
        (lambda: MLP([32] * 100, 4, "tanh"), "Orthogonal"),
        (lambda: MLP([32] * 30, 4, "sigmoid"), "Mirrored"),
        (lambda: MLP([32] * 30, 4, "softsign"), "Orthogonal"),
        (lambda: MLP([32] * 30, 4, None), "Orthogonal"),
        (lambda: MLP([32] * 2, 4), "Kaiming"),
        (lambda: deep(nn.Swish), "Mirrored"),
        (lambda: deep(nn.GELU), "Mirrored"),
        (lambda: deep(nn.PReLU), "Mirrored"),
        (lambda: deep(lambda: nn.LeakyReLU(0.3)), "Mirrored"),
        (lambda: deep(nn.ELU), "Orthogonal"),
        (lambda: deep(nn.SELU), "Orthogonal"),
        (lambda: deep(lambda: nn.HybridLambda("relu")), "Mirrored"),
        (lambda: deep(lambda: nn.HybridLambda(lambda F, x: F.sin(x) / 3)), "Orthogonal"),
        (lambda: nets.Reuse(rounds=30), "Mirrored"),
    ],
)
def test_dense_chains(make, expected):
    net, x = make(), randn(64, 20)
    scheme = suggest(net, x)
    report = initialize(net, scheme, seed=0)
    assert {row.initializer.split("(")[0] for row in report.rows if row.fan_in} == {expected}
    assert 0.1 < net(x).asnumpy().std(axis=0).mean() < 10


def test_a_mirrored_chain_is_linear_through_pooling_flattening_and_odd_widths():
    net = sequence(*(conv(7) for _ in range(4)), nn.AvgPool2D(), *(conv() for _ in range(4)))
    net.add(nn.Flatten(), nn.Dropout(0.1), nn.Dense(31, "relu"), nn.Dense(5))
    a, b = randn(16, 3, 8, 8), randn(16, 3, 8, 8)
    assert set(applied(net, a)) == {"Mirrored"}
    np.testing.assert_allclose(net(a + b).asnumpy(), (net(a) + net(b)).asnumpy(), atol=1e-4)


def test_deep_tanh_convolutions_are_delta_orthogonal():
    net = sequence(*(conv(activation="tanh") for _ in range(20)), nn.Dense(4))
    assert set(applied(net, randn(16, 3, 8, 8))[1:-1]) == {"DeltaOrthogonal"}


def test_concatenation_pooling_and_groups():
    fork = gluon.contrib.nn.HybridConcurrent(axis=1)
    fork.add(conv(6), sequence(conv(), conv(10, groups=2)))
    net = sequence(conv(), nn.MaxPool2D(), fork, conv(), nn.GlobalAvgPool2D(), nn.Dense(4))
    assert set(applied(net, randn(16, 3, 8, 8))) == {"Kaiming"}


@pytest.mark.parametrize(
    "ending", [lambda: [], lambda: [nn.BatchNorm()], lambda: [nn.LayerNorm(), nn.Dropout(0.1)]]
)
def test_residual_blocks_start_as_the_identity(ending):
    net = sequence(
        *(nets.Residual(nn.Dense(16, "relu"), nn.Dense(20), *ending()) for _ in range(50))
    )
    x = randn(32, 20)
    applied(net, x)
    assert np.array_equal(net(x).asnumpy(), x.asnumpy())


@pytest.mark.parametrize(("blocks", "gamma"), [(4, 0.25), (20, 0)])
def test_branches_start_smaller_the_more_there_are(blocks, gamma):
    body = (nets.Residual(conv(), conv(activation=None), nn.BatchNorm()) for _ in range(blocks))
    net = sequence(conv(), *body, nn.GlobalAvgPool2D(), nn.Dense(4))
    applied(net, randn(16, 3, 4, 4))
    assert {v.mean() for path, v in weights(net).items() if "gamma" in path} == {gamma}


def test_a_deep_decoder_reaches_every_pixel():
    def upsample():
        return nn.Conv2DTranspose(8, 4, 2, 1, activation="relu")

    net, x = (
        sequence(upsample(), *(conv() for _ in range(6)), upsample(), conv()),
        randn(16, 8, 2, 2),
    )
    assert "Mirrored" in applied(net, x)
    assert net(x).asnumpy().any(axis=(0, 1)).all()


def test_a_branch_that_ends_in_relu_still_gets_a_gradient():
    net, x = sequence(*(nets.Residual(nn.Dense(20, "relu")) for _ in range(30))), randn(32, 20)
    applied(net, x)
    with mx.autograd.record():
        output = net(x)
    output.backward()
    assert output.asnumpy().std() < 1.5 and net[9].branch[0].weight.grad().asnumpy().any()


@pytest.mark.parametrize("scale", [1e-4, 1, 255])
@pytest.mark.parametrize("depth", [2, 20])
def test_the_first_layer_is_scaled_to_the_data(scale, depth):
    net, x = MLP([64] * depth, 4), randn(128, 20) * scale
    applied(net, x)
    assert 0.9 < mxinit.record(net, x)[0].std < 1.6


def test_a_recurrent_net_gets_orthogonal_gates_scaled_input_and_a_forget_bias():
    net, x = sequence(gluon.rnn.LSTM(12, 2, "NTC"), nn.Dense(3)), randn(16, 5, 8) * 100
    applied(net, x)
    lstm = net[0]
    for weight, size in (
        (lstm.l0_i2h_weight, 0.01),
        (lstm.l1_i2h_weight, 1),
        (lstm.l0_h2h_weight, 1),
    ):
        for gate in np.split(weight.data().asnumpy(), 4):
            np.testing.assert_allclose(np.linalg.svd(gate, compute_uv=False), size, rtol=0.05)
    assert lstm.l0_i2h_bias.data().asnumpy().sum() == 12


def test_it_overrides_a_layers_own_bad_initializers():
    bad = {"weight_initializer": "zeros", "bias_initializer": mxinit.Constant(-9)}
    net = sequence(
        nn.Dense(16, "relu", **bad), nn.BatchNorm(gamma_initializer="zeros"), nn.Dense(4)
    )
    assert applied(net, randn(32, 8)) == ["Kaiming", "Kaiming"]


def test_changes_no_weight_and_fits_the_export(tmp_path, array):
    net, x = (
        sequence(*(conv() for _ in range(7)), nn.BatchNorm(), nn.Dense(4)),
        array(np.random.randn(8, 3, 4, 4)),
    )
    net.initialize()
    block = imported(*export(net, x, tmp_path))
    before, scheme = weights(net), suggest(net, x)
    assert same(weights(net), before)
    assert suggest(block, x, keep=[]) == scheme
    initialize(block, scheme, force=True)
    assert 0.1 < block(x).asnumpy().std() < 10


def test_data_that_is_not_finite_is_refused():
    with pytest.raises(mxinit.MxinitError, match="NaN or infinity"):
        suggest(MLP([4], 2), np.full((2, 2), np.nan))


@pytest.mark.parametrize("make", [lambda: dense(100, 10), lambda: residual(50, 10)])
def test_a_very_deep_net_learns_the_digits(make):
    work = on_digits("plain", make)
    assert work.train(work.started(suggest(make(), *work.task()[0])), 0.001, 200)[0] < 0.5

import mxinit
from mxinit import Constant, Rule, Scheme, calibrate, initialize, record

import numpy as np
import pytest
from mxnet.gluon import nn

from tests import nets
from tests.helpers import bound, randn, same, sequence, small_cnn, small_symbol, weights


def output_stds(model, x):
    kinds = ("dense", "conv", "deconv", "embedding")
    return [layer.std for layer in record(model, x).layers if layer.kind in kinds]


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: mxinit.MLP([32] * 100, 4), (64, 20)),
        (small_cnn, (16, 3, 6, 6)),
        (nets.dcgan_generator, (8, 10, 1, 1)),
        (lambda: bound(small_symbol()), (32, 20)),
    ],
)
@pytest.mark.parametrize("bias", [0, 0.3, 5])
def test_every_layer_ends_at_unit_std(make, shape, bias):
    model, x = make(), randn(*shape) * 50
    initialize(model, Scheme([Rule(mxinit.Normal(bias), role="bias")], mxinit.Normal()), x, seed=0)
    report = calibrate(model, x)
    np.testing.assert_allclose(output_stds(model, x), 1, rtol=0.01)
    np.testing.assert_allclose([row.std for row in report.rows], 1, rtol=0.01)


def test_only_rescales_weights(array):
    net, x = small_cnn(), array(np.random.randn(16, 3, 6, 6))
    initialize(net, Scheme([Rule(Constant(0.1), role="bias")]), x)
    before = weights(net)
    scales = {row.path: row.scale for row in calibrate(net, x).rows}
    for path, values in weights(net).items():
        np.testing.assert_allclose(values, before[path] * scales.get(path, 1), rtol=1e-6)


def test_a_shared_weight_is_set_by_its_first_use():
    net, x = nets.Reuse(), randn(32, 8)
    net.initialize()
    assert calibrate(net, x)["again.weight"].status.startswith("shared")
    stds = output_stds(net, x)
    np.testing.assert_allclose([stds[0], stds[1], stds[-1]], 1, rtol=0.01)


def test_frozen_and_dead_layers_are_reported_and_left():
    net, x = sequence(*(nn.Dense(8) for _ in range(4))), randn(16, 8)
    initialize(net, Scheme([Rule(Constant(0), index=2)]), x)
    net[0].weight.grad_req = "null"
    before = weights(net)
    report = calibrate(net, x)
    assert [row.status.split(":")[0] for row in report.rows] == [
        "frozen",
        "calibrated",
        "dead",
        "dead",
    ]
    assert same({**weights(net), "1.weight": before["1.weight"]}, before)


def test_a_recurrent_layer_is_reported_and_left():
    net, x = nets.LanguageModel(), nets.tokens()
    net.initialize()
    statuses = {row.path: row.status for row in calibrate(net, x).rows}
    assert list(statuses)[-1] == "output.weight"
    assert statuses.pop("embed.weight") == statuses.pop("output.weight") == "calibrated"
    assert len(statuses) == 4 and all(s.startswith("recurrent") for s in statuses.values())


def test_an_overflow_changes_nothing():
    net, x = mxinit.MLP([4], 4, dtype="float16"), randn(8, 4) * 1e-7
    initialize(net, mxinit.Kaiming(), x)
    before = weights(net)
    with pytest.raises(mxinit.MxinitError, match="would overflow"):
        calibrate(net, x)
    assert same(weights(net), before)

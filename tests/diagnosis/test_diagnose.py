import json

import mxinit
from mxinit import MLP, Constant, Rule, Scheme, diagnose, initialize

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision

from tests.helpers import randn, sequence
from tests.nets import Residual

X = np.random.RandomState(0).randn(64, 32)


def on(index, init, role=None):
    return Scheme([Rule(init, index=index, role=role)], mxinit.Kaiming())


def diagnosis(activation, depth, init, x=X):
    net = MLP([48] * depth, 10, activation, prefix="n_")
    initialize(net, init, x, seed=0)
    return diagnose(net, x)


@pytest.mark.parametrize(
    ("activation", "depth", "init", "expected"),
    [
        (
            "relu",
            30,
            mx.init.Uniform(),
            {"vanishing_signal": "dense3", "vanishing_gradient": "dense25_relu"},
        ),
        (
            "relu",
            12,
            mxinit.Normal(1),
            {"exploding_signal": "dense2", "exploding_gradient": "dense8_relu"},
        ),
        (
            "relu",
            6,
            on(3, mxinit.Normal(1e-5)),
            {"vanishing_signal": "dense3", "vanishing_gradient": "dense2_relu"},
        ),
        ("tanh", 3, on(1, mxinit.Normal(3)), {"saturated": "dense1_tanh"}),
        ("relu", 4, on(2, Constant(-20), "bias"), {"dead_units": "dense2_relu"}),
        (
            "sigmoid",
            4,
            mxinit.Xavier(),
            {"collapsed": "dense3_sigmoid", "vanishing_gradient": "dense0"},
        ),
        ("tanh", 2, Constant(0.02), {"duplicate_units": "dense0"}),
        ("relu", 2, Constant(0), {"duplicate_units": "dense0", "dead_units": "dense0_relu"}),
        ("relu", 30, mxinit.Normal(100), {"exploding_signal": "dense0", "non_finite": "dense14"}),
    ],
)
def test_names_the_fault_and_its_first_layer(activation, depth, init, expected):
    result = diagnosis(activation, depth, init)
    assert not result.ok
    assert {
        finding.kind: result.trace[finding.layer].alias[2:] for finding in result.findings
    } == expected
    assert all(finding.layer in finding.message for finding in result.findings)


def test_a_finding_gives_the_number_from_the_trace():
    result = diagnosis("relu", 30, mx.init.Uniform())
    finding = result.findings[0]
    assert finding.value == result.trace[finding.layer].signal
    assert f"{finding.value:.2g}" in finding.message and "suggest" in finding.message


def test_unscaled_data_is_named():
    finding = diagnosis("relu", 2, mxinit.Kaiming(), X * 255).findings[0]
    assert finding.layer == "hidden.0" and "Scale the data" in finding.message


@pytest.mark.parametrize("name", ["resnet18_v1", "resnet18_v2", "resnet50_v1", "mobilenet0.25"])
def test_healthy_zoo_models_raise_no_alarm(name):
    net, x = vision.get_model(name), randn(8, 3, 64, 64)
    initialize(net, mxinit.Kaiming(), x, seed=0)
    assert diagnose(net, x).findings == ()


def test_a_deep_batchnorm_net_gets_a_warning_at_most():
    net = sequence(
        *(sequence(nn.Dense(48), nn.BatchNorm(), nn.Activation("relu")) for _ in range(50))
    )
    initialize(net, mxinit.Kaiming(), X, seed=0)
    result = diagnose(net, X)
    assert result.ok and [f.severity for f in result.findings] == ["warning"]


def test_zeros_that_train_are_not_faults():
    head = diagnosis("relu", 3, on(-1, Constant(0)))
    assert head.findings == () and "none gets past the last layer" in head.skipped[0]
    assert diagnosis("relu", 0, Constant(0)).findings == ()
    net = sequence(nn.Dense(32), Residual(nn.Dense(32, "relu"), nn.Dense(32)), nn.Dense(2))
    initialize(net, on(2, Constant(0)), X)
    assert diagnose(net, X).findings == ()


@pytest.mark.parametrize("x", [X[:1], np.ones((8, 32))])
def test_a_batch_without_variety_skips_a_check_and_still_finds_the_rest(x):
    healthy = diagnosis("relu", 3, mxinit.Kaiming(), x)
    assert healthy.ok and "different samples" in str(healthy)
    assert not diagnosis("relu", 30, mx.init.Uniform(), x).ok


def test_a_gradient_that_is_not_finite():
    net = MLP([8], 2)
    initialize(net, mxinit.Kaiming(), X)
    (finding,) = diagnose(net, X, loss=lambda out: mx.nd.sqrt(out * 0)).findings
    assert finding.kind == "non_finite" and "gradient" in finding.message


def test_each_output_is_checked():
    class Fork(gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.good, self.bad = MLP([32] * 9, 2), MLP([32] * 4, 2, prefix="bad_")

        def hybrid_forward(self, F, x):
            return self.good(x), self.bad(x)

    net = Fork()
    initialize(net, Scheme([Rule(mxinit.Normal(0.01), path="bad.*")], mxinit.Kaiming()), X)
    assert {finding.layer[:4] for finding in diagnose(net, X).findings} == {"bad."}


def test_a_large_early_head_is_not_an_exploding_gradient():
    class Detector(gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.stem, self.fine = nn.Dense(32, "relu"), nn.Dense(40_000)
            self.coarse = MLP([32, 32], 1)

        def hybrid_forward(self, F, x):
            features = self.stem(x)
            return F.concat(self.fine(features), self.coarse(features))

    net = Detector()
    initialize(net, mxinit.Kaiming(), X, seed=0)
    assert diagnose(net, X).findings == ()


def test_prints_and_serializes():
    result = diagnosis("relu", 30, mxinit.Normal(100))
    data = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert data["ok"] is False and data["findings"][1]["kind"] == "non_finite" and data["skipped"]
    assert "non_finite" in str(result) and "<td>non_finite" in result._repr_html_()

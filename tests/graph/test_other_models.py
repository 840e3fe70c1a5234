"""Models as other people write them, and what is particular to each."""

import mxinit
from mxinit import Constant, Rule, Scheme, diagnose, initialize, record, suggest

import mxnet as mx
import numpy as np
import pytest

from tests import nets
from tests.helpers import export, imported, randn


@pytest.mark.parametrize("name", nets.QUICK_MODELS)
def test_the_whole_story(name):
    make, data = nets.QUICK_MODELS[name]
    model, x = make(), data()
    initialize(model, Constant(0), x)
    assert not diagnose(model, x).ok
    initialize(model, suggest(model, x), seed=0, force=True)
    trace = record(model, x)
    assert 0.01 < trace.layers[-1].signal < 10
    assert min(param.std for param in trace.params if param.name.endswith("weight")) > 0
    assert all(p.grad_norm > 0 for p in trace.params if p.name.endswith("weight"))


@pytest.mark.parametrize("as_export", [False, True])
def test_an_unrolled_cell_prints_as_a_few_rows(as_export, tmp_path):
    net, x = nets.Unrolled(mx.gluon.rnn.LSTMCell(8), 35), randn(4, 35, 3)
    net.initialize()
    trace = record(imported(*export(net, x, tmp_path)) if as_export else net, x)
    assert len(trace.layers) > 300 and len(str(trace).splitlines()) < 16
    assert len(trace.paths[0]) < 10  # it does not go back in time


def test_a_tied_weight_is_one_parameter_under_both_paths():
    net = nets.Transformer()
    report = initialize(net, Scheme([Rule(Constant(2), path="output.weight")]), nets.tokens())
    assert report["embed.weight"].rule.startswith("rule 1")
    assert "output.weight" not in [row.path for row in report.rows]


def test_a_bucketing_module_at_another_length():
    module, short = nets.bucketing_module(), nets.tokens(length=3)
    initialize(module, mxinit.Kaiming(), seed=0)
    shapes = {"provide_data": [("data", short.shape)], "provide_label": [("softmax_label", (16,))]}
    batch = mx.io.DataBatch([short], [mx.nd.zeros(16)], bucket_key=3, **shapes)
    assert record(module, batch)[0].shape == (16, 3, 16)
    module.forward(batch)
    module.switch_bucket(6, None)
    assert len(record(module, short).layers) == len(record(module, batch).layers)
    initialize(module, Scheme([Rule(Constant(0), index=-1)]), force=True)
    module.forward(batch)
    np.testing.assert_allclose(module.get_outputs()[0].asnumpy(), 0.2)


def test_control_flow_in_an_export(tmp_path):
    net, x = nets.ControlFlow(), nets.sequences()
    expected = initialize(net, mxinit.LeCun(), x)
    block = imported(*export(net, x, tmp_path))
    trace = record(block, x)
    assert [layer.kind for layer in trace.layers] == ["dense", "loop", "dense"]
    for statistic in ("std", "grad_std"):
        assert getattr(trace[0], statistic) == pytest.approx(
            getattr(record(net, x)[0], statistic), rel=1e-4
        )
    report = initialize(block, suggest(block, x, keep=[]), force=True)
    assert {r.name: r.fan_in for r in report.rows} == {r.name: r.fan_in for r in expected.rows}


def test_a_frozen_backbone_under_pause_has_rows_but_no_gradient():
    class Probe(mx.gluon.Block):
        def __init__(self):
            super().__init__()
            self.backbone, self.head = mxinit.MLP([16, 16]), mxinit.MLP([16], 2)

        def forward(self, x):
            with mx.autograd.pause():
                features = self.backbone(x)
            return self.head(features)

    net, x = Probe(), randn(32, 8)
    initialize(net, mxinit.Kaiming(), x)
    assert [layer.grad_std is None for layer in record(net, x).layers] == [True] * 4 + [False] * 3
    assert diagnose(net, x).ok

import copy

import mxinit
from mxinit import Constant, MxinitError, Rule, Scheme

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn

from tests import nets
from tests.helpers import (
    bound,
    export,
    imported,
    randn,
    same,
    sequence,
    small_cnn,
    small_symbol,
    weights,
)

CONFIG = """["mxinit.scheme", {"default": ["constant", {"value": 1}], "rules": [
  {"index": -1, "init": ["mxinit.constant", {"value": 2}]},
  {"layer": "conv", "init": ["mxinit.constant", {"value": 3}]},
  {"role": "bias", "init": ["constant", {"value": 0.25}]}]}]"""


def means(model):
    return {name: float(values.mean()) for name, values in weights(model).items()}


def chosen(net, rule, *data):
    """The paths that a rule, given as its selectors, fills."""
    report = mxinit.initialize(net, Scheme([Rule(Constant(7), **rule)]), *data)
    return [row.path for row in report.rows if row.rule.startswith("rule 1")]


def test_one_config_through_every_door(tmp_path):
    (tmp_path / "init.json").write_text(CONFIG)
    scheme, x = mxinit.load(tmp_path / "init.json"), randn(4, 3, 6, 6)
    net = small_cnn()
    net.initialize(scheme.bind(net))
    symbol_file, _ = export(net, x, tmp_path)
    expected = {name: param.data().asnumpy() for name, param in net.collect_params().items()}
    assert [means(net)[k] for k in ("0.weight", "4.weight", "5.weight", "5.bias")] == [
        3,
        1,
        2,
        0.25,
    ]

    first, second = (bound(mx.sym.load(symbol_file), x.shape) for _ in range(2))
    first.init_params(scheme.bind(first))
    mxinit.initialize(second, CONFIG)
    assert same(weights(first), expected) and same(weights(second), expected)

    block = imported(symbol_file)
    block.initialize(scheme.bind(block))
    block(x)
    assert same({n: p.data().asnumpy() for n, p in block.collect_params().items()}, expected)


def test_fit_takes_a_scheme_that_was_bound_before_the_module():
    module = mx.mod.Module(small_symbol())
    scheme = Scheme([Rule(Constant(2), index=-1)], mxinit.Kaiming()).bind(module, seed=1)
    data = mx.io.NDArrayIter(np.random.randn(8, 20), np.zeros(8), 8)
    module.fit(data, num_epoch=1, initializer=scheme, optimizer_params={"learning_rate": 0})
    assert means(module)["fc2_weight"] == 2
    assert weights(module)["fc1_weight"].std() == pytest.approx(0.1**0.5, rel=0.1)


def test_names_and_roles_need_no_binding_and_reach_biases():
    scheme = Scheme([Rule(mx.init.Constant(0.3), name="*bias")], default=Constant(1))
    module, layer = bound(small_symbol()), nn.Dense(2, in_units=2)
    module.init_params(scheme)
    layer.initialize(mx.init.create(scheme.dumps()))
    assert [means(module)["fc1_bias"], means(layer)["bias"]] == pytest.approx([0.3, 0.3])
    assert means(module)["fc1_weight"] == means(module)["bn_gamma"] == means(layer)["weight"] == 1


@pytest.mark.parametrize("bind", [False, True])
def test_without_a_default_the_rest_get_what_mxnet_gives(bind):
    layer, module = nn.Dense(99, in_units=99), bound(small_symbol())
    layer.initialize(Scheme().bind(layer) if bind else Scheme())
    module.init_params(Scheme().bind(module) if bind else Scheme())
    assert weights(layer)["weight"].max() == pytest.approx(0.07, rel=0.01)
    assert weights(module)["fc1_weight"].max() == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize(
    ("rule", "paths"),
    [
        ({}, ["0.weight", "4.weight", "5.weight"]),
        ({"path": "4.*"}, ["4.weight"]),
        ({"path": "4.BIAS"}, ["4.bias"]),
        ({"name": "conv*_weight"}, ["0.weight"]),
        ({"name": "*running_var"}, ["1.running_var"]),
        ({"layer": "dense", "role": "bias"}, ["4.bias", "5.bias"]),
        ({"layer": "norm", "role": "gamma", "index": 0}, ["1.gamma"]),
        ({"layer": "rnn"}, []),
        ({"index": -2}, ["4.weight"]),
        ({"index": [1, None]}, ["4.weight", "5.weight"]),
        ({"index": [0, -1], "layer": "dense"}, ["4.weight"]),
        ({"index": [0, 3], "step": 2}, ["0.weight", "5.weight"]),
    ],
)
def test_selectors(rule, paths, array):
    assert chosen(small_cnn(), rule, array(np.ones((2, 3, 6, 6)))) == paths


def test_index_is_call_order_in_an_imperative_block():
    assert chosen(nets.Reuse(), {"index": 0}, randn(2, 4)) == ["first.weight"]
    assert chosen(nets.LanguageModel(), {"index": -1}, nets.tokens()) == ["output.weight"]
    with pytest.raises(MxinitError, match="order of this model's layers is not known"):
        mxinit.loads(CONFIG).bind(nets.Reuse())
    net = nets.Reuse()
    net.initialize(mxinit.loads(CONFIG).bind(net, data=randn(2, 4)))
    net(randn(2, 4))
    assert means(net)["last.weight"] == 2


def test_index_survives_export_in_a_branching_net(tmp_path):
    net, x = gluon.model_zoo.vision.resnet18_v1(), randn(1, 3, 32, 32)
    scheme = Scheme([Rule(Constant(index), index=index) for index in range(21)])
    rules = {row.name: row.rule for row in mxinit.initialize(net, scheme, x).rows if row.fan_in}
    again = mxinit.initialize(imported(export(net, x, tmp_path)[0]), scheme, x)
    assert {row.name: row.rule for row in again.rows if row.fan_in} == rules


def test_a_rule_beats_the_layers_own_initializer_and_the_default_does_not():
    net = sequence(*(nn.Dense(2, in_units=2, weight_initializer="ones") for _ in range(2)))
    net.initialize(Scheme([Rule(Constant(5), index=0)], Constant(9)).bind(net))
    assert (means(net)["0.weight"], means(net)["1.weight"]) == (5, 1)


def test_a_scheme_as_the_default_of_another():
    scheme = Scheme([Rule(Constant(9), index=0)], default=mxinit.loads(CONFIG))
    net = small_cnn()
    mxinit.initialize(net, mxinit.loads(scheme.dumps()), randn(2, 3, 6, 6))
    assert [means(net)[f"{i}.weight"] for i in (0, 4, 5)] == [9, 1, 2]


class Masked(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.mask = self.params.get_constant("mask_weight", [[1, 0]])
        self.dense = nn.Dense(2, in_units=2)

    def hybrid_forward(self, F, x, mask):
        return F.broadcast_mul(self.dense(x), mask)


def test_a_gluon_constant_is_never_written(tmp_path):
    scheme = Scheme([Rule(Constant(5), name="*")], Constant(5))
    for apply in (
        lambda net: net.initialize(scheme),
        lambda net: net.initialize(scheme.bind(net)),
        lambda net: [mxinit.initialize(net, scheme, force=True) for _ in range(2)],
    ):
        net = Masked()
        apply(net)
        assert net(mx.nd.ones((1, 2))).asnumpy().tolist() == [[10, 0]]
    block = imported(*export(net, randn(1, 2), tmp_path))
    mxinit.initialize(block, Scheme([Rule(Constant(1))], Constant(1)), force=True)
    assert block(mx.nd.ones((1, 2))).asnumpy().tolist() == [[2, 0]]


@pytest.mark.parametrize("rule", [{"role": "bias"}, {"name": "*i2h_bias"}, {"name": "*h2h_bias"}])
def test_the_two_lstm_biases_add_up_to_the_forget_bias(rule):
    layer = gluon.rnn.LSTM(2, input_size=3)
    mxinit.initialize(layer, Scheme([Rule(mxinit.LSTMBias(3), **rule)]))
    total = layer.l0_i2h_bias.data() + layer.l0_h2h_bias.data()
    assert total.asnumpy().tolist() == [0, 0, 3, 3, 0, 0, 0, 0]


def test_a_net_with_a_pending_bound_scheme_can_be_copied():
    net = sequence(nn.Dense(3))
    net.initialize(Scheme(default=mxinit.Normal()).bind(net, seed=1))
    twin, x = copy.deepcopy(net), randn(1, 4)
    assert np.array_equal(twin(x).asnumpy(), net(x).asnumpy())


def test_a_bound_scheme_refuses_another_model():
    scheme = Scheme().bind(nn.Dense(2, in_units=2))
    with pytest.raises(MxinitError, match="not in the model that the scheme was bound to"):
        nn.Dense(2, in_units=2).initialize(scheme)

"""Initializers go wherever MXNet's do, and respect roles."""

import mxinit
from mxinit import Constant, MxinitError

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn

from tests.helpers import bound, export, imported, python, randn, small_cnn, small_symbol, weights

ROLES = {"weight": 0.5, "bias": 0, "gamma": 1, "beta": 0, "mean": 0, "var": 1}


def assert_roles(values):
    for name, array in values.items():
        (expected,) = [value for role, value in ROLES.items() if name.endswith(role)]
        assert (array == expected).all(), name


@pytest.mark.parametrize("hybridize", [False, True])
def test_gluon_with_deferred_shapes_and_two_contexts(hybridize, array):
    net = small_cnn()
    net.initialize(Constant(0.5), ctx=[mx.cpu(0), mx.cpu(1)])
    net.hybridize(hybridize)
    net(array(np.ones((2, 3, 6, 6))))
    assert_roles(weights(net))
    assert (net[0].weight.data(mx.cpu(1)).asnumpy() == 0.5).all()


def test_values_do_not_depend_on_the_context():
    def draw(ctx):
        mx.random.seed(3)
        layer = nn.Dense(4, in_units=4)
        with ctx:
            layer.initialize(mxinit.Normal(), ctx)
        return layer.weight.data().asnumpy()

    assert np.array_equal(draw(mx.cpu(0)), draw(mx.cpu(2)))


def test_force_reinit_and_a_direct_call_reach_a_convolution_that_has_run():
    layer, x = nn.Conv2D(16, 3), mx.nd.ones((1, 16, 3, 3))
    layer.initialize(mxinit.Xavier())
    layer.hybridize(static_alloc=True)
    layer(x).wait_to_read()
    layer.initialize(Constant(0.5), force_reinit=True)
    assert (layer(x).asnumpy() == 72).all()
    kernel = np.random.randn(16, 16, 3, 3)
    Constant(kernel)(mx.init.InitDesc("conv_weight"), layer.weight.data())
    np.testing.assert_allclose(layer(x).asnumpy().ravel(), kernel.sum((1, 2, 3)), atol=1e-4)


@pytest.mark.parametrize("whole_model", [mx.init.Xavier(), mxinit.Xavier()])
def test_a_layers_own_initializer_wins(whole_model):
    layer = nn.Dense(3, weight_initializer=Constant(2), bias_initializer=Constant(0.3))
    layer.initialize(whole_model)
    np.testing.assert_allclose(layer(mx.nd.ones((1, 2))).asnumpy(), 4.3)


def test_one_object_as_the_bias_initializer_and_the_whole_model_one():
    init = Constant(0.5)
    layer = nn.Dense(3, in_units=2, bias_initializer=init)
    layer.initialize(init)
    assert (layer.bias.data().asnumpy() == 0.5).all()


def test_by_registered_name():
    layer = nn.Dense(200, in_units=50, weight_initializer="mxinit.kaiming")
    layer.initialize("mxinit.normal")
    assert layer.weight.data().asnumpy().std() == pytest.approx(0.2, rel=0.03)


def test_module_init_params_and_fit():
    module = bound(small_symbol())
    module.init_params(Constant(0.5))
    assert_roles(weights(module))
    data = mx.io.NDArrayIter(np.random.randn(8, 20), np.zeros(8), 8)
    module = mx.mod.Module(small_symbol())
    module.fit(data, num_epoch=1, initializer=Constant(0.5), optimizer_params={"learning_rate": 0})
    assert (weights(module)["fc1_weight"] == 0.5).all()


def test_symbol_variables_with_free_names_and_with_their_own_initializer():
    own = mx.sym.var("own_bias", shape=(8, 20), init=Constant(3))
    free = [mx.sym.var(name, shape=(8, 20)) for name in ("gate", "w_softmax")]
    module = bound(mx.sym.add_n(mx.sym.var("data"), own, *free))
    module.init_params(Constant(0.5))
    assert {k: v.mean() for k, v in weights(module).items()} == {
        "own_bias": 3,
        "gate": 0.5,
        "w_softmax": 0.5,
    }


@pytest.mark.parametrize("name", ["softmax_label", "lstm_state", "lstm_state_cell", "l0_init_h"])
def test_an_input_that_was_bound_as_a_parameter_raises(name):
    module = mx.mod.Module(mx.sym.var("data") + mx.sym.var(name), label_names=[])
    module.bind([("data", (2, 2))])
    with pytest.raises(MxinitError, match=f"{name} is a label or a recurrent state"):
        module.init_params(mxinit.Normal())


def test_inside_mixed():
    module = bound(small_symbol())
    module.init_params(mx.init.Mixed(["fc1.*", ".*"], [Constant(2), Constant(3)]))
    values = weights(module)
    assert [values[k].mean() for k in ("fc1_weight", "fc2_weight", "bn_moving_var")] == [2, 3, 1]


def test_a_symbolic_fused_rnn_cell():
    output, _ = mx.rnn.FusedRNNCell(50, prefix="lstm_").unroll(
        3, mx.sym.var("data"), merge_outputs=True
    )
    module = bound(output, (2, 3, 50))
    module.init_params(mxinit.Normal(0.5))
    assert weights(module)["lstm_parameters"][:20_000].std() == pytest.approx(0.5, rel=0.03)


def test_a_symbol_block_gets_the_roles_that_stock_mxnet_misses(tmp_path):
    net, x = small_cnn(), randn(2, 3, 6, 6)
    net.initialize()
    block = imported(export(net, x, tmp_path)[0])
    block.initialize(Constant(0.5))
    assert np.isfinite(block(x).asnumpy()).all()
    assert_roles(weights(block))


def test_an_export_predicts_without_mxinit(tmp_path):
    layer = nn.Dense(1, weight_initializer=Constant([[1, 2]]))
    layer.initialize()
    files = export(layer, randn(1, 2), tmp_path)
    code = f"""
import numpy; vars(numpy).setdefault("bool", bool)
import mxnet as mx
net = mx.gluon.SymbolBlock.imports({files[0]!r}, "data", {files[1]!r})
print(net(mx.nd.ones((1, 2))).asnumpy().item())
"""
    assert python("-c", code) == "3.0\n"


def test_a_gluon_constant_keeps_its_value():
    constant = gluon.Constant("mask", [1, 2])
    constant.initialize(default_init=Constant(9))
    assert constant.data().asnumpy().tolist() == [1, 2]

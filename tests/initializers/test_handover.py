"""A Gluon parameter takes the array that mxinit filled, and is no different for that."""

import mxinit
from mxinit import Constant
from mxinit.model.arrays import as_numpy

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn

from tests.helpers import same, small_cnn, weights


def test_the_parameter_is_the_memory_that_was_filled(array):
    written = []

    class Watched(Constant, register=False):
        def fill(self, out, param, key):
            written.append(out)
            super().fill(out, param, key)

    weight = gluon.Parameter("weight", shape=(3, 4))
    weight.initialize(default_init=Watched(2))
    assert np.shares_memory(written[0], as_numpy(weight.data()))
    assert type(weight.data()) is type(array([0]))


@pytest.mark.parametrize("ids", [(0, 1), (1, 0), (1, 2), (0, 0)])
def test_each_context_gets_an_array_of_its_own(ids, array):
    layer, contexts = nn.Dense(2, in_units=3), [mx.cpu(number) for number in ids]
    layer.initialize(Constant(2), ctx=contexts)
    for param, value in ((layer.weight, 2), (layer.bias, 0)):
        first, second = param.list_data()
        first += 1
        assert [first.ctx, second.ctx] == contexts
        assert (first.asnumpy() == value + 1).all() and (second.asnumpy() == value).all()


@pytest.mark.parametrize("hybridize", [False, True])
def test_training_goes_as_from_copied_weights(hybridize, array):
    x, ours, stock = array(np.random.randn(4, 3, 6, 6)), small_cnn(), small_cnn()
    ours.initialize(mxinit.Kaiming())
    stock.initialize()
    ours(x), stock(x)
    start = weights(ours)
    for path, param in stock._collect_params_with_prefix().items():
        param.set_data(array(start[path]))
    for net in (ours, stock):
        mx.random.seed(0)
        net.hybridize(hybridize)
        trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
        for _ in range(3):
            with mx.autograd.record():
                loss = (net(x) ** 2).sum()
            loss.backward()
            trainer.step(4)
    assert same(weights(ours), weights(stock)) and not same(weights(ours), start)


def test_an_array_that_other_code_has_kept_is_left_to_it():
    kept = []

    class Keeping(mx.init.Initializer):
        def _init_weight(self, name, arr):
            kept.append(arr)

    own = nn.Dense(2, in_units=3, weight_initializer=Keeping())
    own.initialize(Constant(1))
    logged = nn.Dense(2, in_units=3)
    logged.initialize(Constant(0).set_verbosity(True, kept.append))
    for param in (own.weight, logged.weight, logged.bias):
        param.set_data(mx.nd.ones(param.shape))
    assert len(kept) == 3 and not any(values.asnumpy().any() for values in kept)


def test_a_parameter_subclass_can_refill_its_live_array():
    class Resettable(gluon.Parameter):
        def reset(self, init):
            init(mx.init.InitDesc(self.name, {"__init__": self.init}), self.data())

    bias = Resettable("bias", shape=(3,), init="zeros")
    bias.initialize(mx.init.One())
    bias.reset(Constant(2))
    assert not bias.data().asnumpy().any()
    assert bias.data().copyto(mx.cpu()) is not bias.data()


def test_a_sparse_parameter_stays_sparse():
    weight = gluon.Parameter("weight", shape=(3, 4), stype="row_sparse")
    weight.initialize(default_init=Constant(2))
    gluon.Trainer([weight], "sgd")
    values = weight.row_sparse_data(mx.nd.arange(3))
    assert values.stype == "row_sparse" and (values.asnumpy() == 2).all()

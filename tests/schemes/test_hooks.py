"""An initializer gives the same weights however MXNet comes to call it."""

import copy
import gc
import pickle
import threading

import mxinit
from mxinit import Constant, Keep, MxinitError, Rule, Scheme

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn

from tests import nets
from tests.helpers import bound, python, randn, same, sequence, small_symbol, weights

SHAPE = (2, 32, 4, 4)


def decoder(known, **settings):
    first = nn.Conv2DTranspose(8, 4, 2, in_channels=32 * known, **settings)
    return sequence(first, nn.Dense(3, in_units=800 * known, use_bias=settings.get("use_bias", 1)))


def by_block(init, known, hybrid=False, **settings):
    net = decoder(known, **settings)
    net.initialize(init)
    net.hybridize(hybrid)
    return net


def by_dict(init, known, **settings):
    net = decoder(known, **settings)
    net.collect_params().initialize(init)
    return net


def by_initialize(init, **settings):
    net = decoder(False, **settings)
    mxinit.initialize(net, init, randn(*SHAPE))
    return net


def by_fit(init, **settings):
    output = decoder(False, **settings)(mx.sym.var("data"))
    module = mx.mod.Module(mx.sym.SoftmaxOutput(output, name="softmax"))
    data = mx.io.NDArrayIter(np.ones(SHAPE), np.zeros(2), 2)
    initializer = mx.init.create(init)
    module.fit(data, num_epoch=1, initializer=initializer, optimizer_params={"learning_rate": 0})
    return module


ROUTES = {
    "known": lambda init, **s: by_block(init, True, **s),
    "deferred": lambda init, **s: by_block(init, False, **s),
    "hybridized": lambda init, **s: by_block(init, False, True, **s),
    "copied": lambda init, **s: copy.deepcopy(by_block(init, False, **s)),
    "pickled": lambda init, **s: pickle.loads(pickle.dumps(by_block(init, False, **s))),
    "dict": lambda init, **s: by_dict(init, True, **s),
    "deferred dict": lambda init, **s: by_dict(init, False, **s),
    "initialize": by_initialize,
    "fit": by_fit,
}
routes = pytest.mark.parametrize("route", ROUTES)


def values(route, init, **settings):
    """The two weights and then the biases."""
    model = ROUTES[route](init, **settings)
    if route != "fit":
        model(randn(*SHAPE))
    return sorted(weights(model).values(), key=lambda array: (-array.ndim, -array.size))


@routes
@pytest.mark.parametrize("as_own", [False, True])
def test_true_fans(route, as_own):
    own = {"weight_initializer": mxinit.Kaiming()} if as_own else {}
    kernel = values(route, mx.init.Xavier() if as_own else mxinit.Kaiming(), **own)[0]
    assert kernel.var() == pytest.approx(2 / (32 * 16 / 4), rel=0.1)


@routes
@pytest.mark.parametrize("use_bias", [True, False])
def test_a_saved_config_as_text(route, use_bias):
    rules = [Rule(Constant(3), layer="deconv"), Rule(Constant(4), index=-1)]
    kernel, matrix, *_ = values(route, Scheme(rules).dumps(), use_bias=use_bias)
    assert (kernel == 3).all() and (matrix == 4).all()


@routes
def test_a_bias_that_depends_on_its_weight(route):
    bias = values(route, mxinit.presets.pytorch())[3]
    assert 0 < np.abs(bias).max() <= 800**-0.5


class Shifted(mxinit.Constant):
    def __init__(self, shift):
        super().__init__(1)
        self.shift = shift

    def __call__(self, desc, arr):
        super().__call__(desc, arr)
        arr *= 2

    def _init_weight(self, name, arr):
        super()._init_weight(name, arr)
        arr += self.shift


@routes
def test_each_override_of_a_subclass_runs_once(route):
    arrays = values(route, Shifted(4).dumps(), bias_initializer=Shifted(2))
    assert [array.mean() for array in arrays] == [10, 10, 6, 0]


@pytest.mark.parametrize("route", ["known", "initialize"])
def test_stock_initializers_keep_their_meaning(route):
    init = mxinit.loads(mx.init.Orthogonal(1).dumps())
    rows = values(route, init)[0].reshape(32, -1)
    np.testing.assert_allclose(rows @ rows.T, np.eye(32), atol=1e-5)
    own = mx.init.Constant(np.arange(4.0))
    kernel = values(route, Scheme(default=init), weight_initializer=own)[0]
    assert (kernel == np.arange(4)).all()


@pytest.mark.parametrize("use_bias", [True, False])
def test_paths_start_at_the_block_that_was_initialized(use_bias):
    body, head = decoder(False, use_bias=use_bias), nn.Dense(2)
    body.initialize(Scheme([Rule(Constant(5), path="1.weight"), Rule(Constant(6), index=0)]))
    head.initialize(Constant(7))
    net = sequence(sequence(nn.Activation("relu"), body), head) if use_bias else None
    net(randn(*SHAPE)) if net else body[:1](randn(*SHAPE))
    assert (body[0].weight.data().asnumpy() == 6).all()
    assert not net or [weights(net)[k].mean() for k in ("0.1.1.weight", "1.weight")] == [5, 7]


def test_an_imperative_block_shows_its_order_at_its_first_pass():
    net = nets.Reuse()
    net.initialize(Scheme([Rule(Constant(2), index=-1), Rule(Constant(3), index=0, role="bias")]))
    net(randn(2, 4))
    assert [weights(net)[k].mean() for k in ("last.weight", "first.bias", "last.bias")] == [2, 3, 0]


def test_what_is_really_ambiguous_says_to_bind():
    scheme = Scheme([Rule(Constant(2), index=0)])
    with pytest.raises(MxinitError, match="needs the model.*scheme.bind"):
        gluon.Parameter("weight", shape=(2, 2)).initialize(scheme)
    sized = nets.Reuse()
    mxinit.initialize(sized, Constant(1), randn(2, 4))
    with pytest.raises(MxinitError, match="order of the layers.*data=x"):
        copy.deepcopy(sized).initialize(scheme, force_reinit=True)
    shared, one, other = (nn.Dense(2, use_bias=False) for _ in range(3))
    first, second = sequence(shared, one), sequence(other, shared)
    params = first.collect_params()
    params.update(second.collect_params())
    params.initialize(scheme)
    with pytest.raises(MxinitError, match="no one model holds.*scheme.bind"):
        first(randn(2, 2))


def test_keep_under_mxnets_own_force():
    scheme = Scheme([Rule(Keep(), index=0)], Constant(2))
    net, module = by_initialize(Constant(1)), bound(small_symbol())
    for value, keeping in ((1, scheme.bind(net)), (3, scheme), (1, scheme.dumps())):
        net[0].weight.set_data(net[0].weight.data() * 0 + value)
        net.initialize(keeping, force_reinit=True)
        assert [weights(net)[k].mean() for k in ("0.weight", "1.weight")] == [value, 2]

    with pytest.raises(MxinitError, match="has no values: load them first"):
        module.init_params(scheme)
    module.init_params(mxinit.Normal())
    before = weights(module)
    module.init_params(scheme, force_init=True)
    assert same(weights(module), {**before, "fc2_weight": np.full((4, 64), 2)})


@pytest.mark.parametrize(("pattern", "bias"), [(".*", 0), ("fc2.*", 0), (".*(bias|weight)", 5)])
def test_mixed_picks_a_bias_by_a_pattern_that_names_it(pattern, bias):
    module = bound(small_symbol())
    module.init_params(mx.init.Mixed([pattern, ".*"], [Constant(5), Constant(1)]))
    assert weights(module)["fc2_bias"].mean() == bias


@pytest.mark.parametrize("kind", [gluon.rnn.RNN, gluon.rnn.GRU, gluon.rnn.GRUCell])
def test_a_layer_without_a_forget_gate_gets_zeros(kind):
    layer = kind(8, input_size=3, prefix="a_", i2h_bias_initializer=mxinit.LSTMBias())
    layer.initialize()
    assert not any(p.data().asnumpy().any() for p in layer.collect_params(".*bias").values())


def test_force_reinit_resets_the_optimizer():
    layer = nn.Dense(2, in_units=2)
    layer.initialize()
    trainer = gluon.Trainer(layer.collect_params(), "adam")
    for scale in (np.nan, 1):
        layer.initialize(mxinit.Kaiming(), force_reinit=True)
        with mx.autograd.record():
            output = layer(randn(2, 2) * scale)
        output.backward()
        trainer.step(2)
    assert np.isfinite(weights(layer)["weight"]).all()


class Unrunnable(gluon.Block):
    def __init__(self):
        super().__init__()
        self.up, self.norm = (
            nn.Conv2DTranspose(8, 4, 2, in_channels=32),
            nn.BatchNorm(in_channels=8),
        )
        self.cell = gluon.rnn.LSTMCell(4, input_size=4)

    def forward(self, x):
        raise SystemExit("it was run")


@pytest.mark.parametrize("each", [False, True])
def test_ordinary_layers_get_their_fans_without_a_thread_a_pass_or_the_heap(each):
    net, started = Unrunnable(), []
    gc.freeze()  # hides the blocks from any scan
    threading.setprofile(lambda *_: started.append(1))
    try:
        for param in net.collect_params().values() if each else [net]:
            param.initialize(**{"default_init" if each else "init": mxinit.Kaiming()})
    finally:
        gc.unfreeze()
        threading.setprofile(None)
    assert weights(net)["up.weight"].var() == pytest.approx(2 / 128, rel=0.1) and not started


def test_a_users_initializer_still_learns_the_index():
    class ByDepth(mxinit.Initializer, register=False):
        def fill(self, out, param, key):
            out[...] = param.layer.index

    net = decoder(True)
    net.initialize(ByDepth())
    assert [weights(net)[k].mean() for k in ("0.weight", "1.weight")] == [0, 1]


def test_a_block_may_hold_a_long_chain_of_objects():
    net = link = decoder(False)
    for _ in range(3000):
        link.next = link = type("Link", (), {})()
    net.initialize(Scheme([Rule(Constant(2), index=-1)]))
    net(randn(*SHAPE))
    assert (weights(net)["1.weight"] == 2).all()


@pytest.mark.parametrize("kind", ["block", "module"])
def test_an_error_leaves_every_parameter_as_it_was(kind):
    bad = Scheme([Rule(Constant([1, 2, 3, 4, 5]), index=-1)], Constant(2))
    model = by_initialize(mxinit.Normal()) if kind == "block" else bound(small_symbol())
    if kind == "module":
        model.init_params()
    before = weights(model)
    with pytest.raises(MxinitError, match="does not fit"):
        if kind == "module":
            model.init_params(bad, force_init=True)
        model.initialize(bad, force_reinit=True)
    assert same(weights(model), before)


def test_a_deferred_initialization_that_fails_goes_on_waiting():
    layer = nn.Dense(2)
    layer.initialize(Constant(np.ones((2, 3))))
    with pytest.raises(MxinitError, match="does not fit"):
        layer(randn(1, 4))
    assert layer.weight._deferred_init


@pytest.mark.parametrize("route", ["block", "initialize"])
def test_a_row_sparse_weight_of_zeros_stores_every_row(route):
    table = gluon.contrib.nn.SparseEmbedding(10, 2)
    table.initialize(Constant(0)) if route == "block" else mxinit.initialize(table, Constant(0))
    assert table.weight._data[0].indices.size == 10


def test_rules_span_a_sequential_module():
    chain = mx.mod.SequentialModule()
    for name in "ab":
        layer = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=4, name=name)
        chain.add(mx.mod.Module(layer, label_names=[]), auto_wiring=True)
    chain.bind([("data", (2, 3))])
    chain.init_params(Scheme([Rule(Constant(2), name="a_weight"), Rule(Constant(3), index=1)]))
    assert [weights(chain)[k].mean() for k in ("a_weight", "b_weight")] == [2, 3]


def test_stock_results_are_the_same_bit_for_bit_and_older_blocks_are_safe():
    code = """
import numpy; vars(numpy).setdefault("bool", bool)
import mxnet as mx
def make():
    mx.random.seed(0)
    net = mx.gluon.nn.HybridSequential()
    net.add(mx.gluon.nn.Conv2DTranspose(8, 4, 2, use_bias=False), mx.gluon.nn.Dense(3))
    net.initialize(mx.init.Xavier())
    return net, net(mx.nd.random.randn(2, 32, 4, 4)).asnumpy().tobytes()
old, output = make()
import mxinit, pytest
assert make()[1] == output
with pytest.raises(mxinit.MxinitError, match="before mxinit was imported"):
    old[0].weight.initialize(mxinit.Kaiming(), force_reinit=True)
report = mxinit.calibrate(old, mx.nd.random.randn(2, 32, 4, 4))
old.initialize(mxinit.Kaiming(), force_reinit=True)
print([row.status for row in report.rows], round(old[0].weight.data().asnumpy().var() * 64))
"""
    assert python("-c", code) == "['loaded or set', 'loaded or set'] 1\n"

import json

import mxinit
from mxinit import Constant, MxinitError, Rule, Scheme, initialize

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision

from tests import nets
from tests.helpers import (
    ROOT,
    bound,
    python,
    randn,
    same,
    sequence,
    small_cnn,
    small_symbol,
    weights,
)

X = np.random.RandomState(0).randn(4, 3, 6, 6)


@mx.init.register
class Users(mx.init.Initializer):
    """A user's own initializer. It raises for the parameter of a given size."""

    def __init__(self, fail_at=None):
        super().__init__(fail_at=fail_at)

    def _init_weight(self, name, arr):
        if arr.size == self._kwargs["fail_at"]:
            raise KeyboardInterrupt
        arr[:] = 4

    def _init_bias(self, name, arr):
        arr[:] = 5


@pytest.mark.parametrize(
    ("make", "data"),
    [
        (vision.resnet18_v1, lambda: randn(1, 3, 32, 32)),
        (vision.mobilenet1_0, lambda: randn(1, 3, 32, 32)),
        (vision.vgg11, lambda: randn(1, 3, 32, 32)),
        (nets.dcgan_generator, lambda: randn(2, 50, 1, 1)),
        (nets.LanguageModel, nets.tokens),
    ],
)
def test_one_config_for_five_models(make, data):
    net, x = make(), data()
    report = initialize(net, mxinit.load(ROOT / "examples" / "init.json"), x, seed=0)
    values = weights(net)
    assert {row.path for row in report.rows} == set(values)
    for row in report.rows:
        assert row.std == pytest.approx(values[row.path].std(dtype=float))
        assert row.std == pytest.approx(row.intended_std, rel=4 / values[row.path].size ** 0.5)
        if row.fan_in:
            assert row.rule.startswith("rule")  # over VGG's own initializers too
    assert np.isfinite(net(x).asnumpy()).all()


def seeded(seed=7, extra=False):
    net = small_cnn()
    if extra:
        net.add(nn.Dense(9))
    initialize(net, mx.init.Xavier(), X, seed=seed)
    return weights(net)


def test_a_seed_fixes_the_weights(tmp_path):
    first, longer = seeded(), seeded(extra=True)
    assert same(first, seeded()) and same(first, {path: longer[path] for path in first})
    assert not same(first, seeded(8))
    code = "from tests.schemes.test_initialize import *; np.savez('w', **seeded())"
    python("-c", code, cwd=tmp_path)
    assert same(first, dict(np.load(tmp_path / "w.npz")))


def test_a_seed_outlasts_deferred_shapes_and_unrelated_draws():
    net = small_cnn()
    net.initialize(Scheme(default=mxinit.Xavier()).bind(net, seed=7))
    mx.nd.random.uniform(shape=9)
    net(mx.nd.array(X))
    assert same(weights(net), seeded())


def test_a_seed_draws_nothing_from_mxnet_and_equal_layers_differ():
    mx.random.seed(0)
    expected = mx.nd.random.uniform().asscalar()
    mx.random.seed(0)
    net = sequence(*(nn.Dense(4, in_units=4) for _ in range(2)))
    initialize(net, mxinit.Normal(), seed=0)
    assert mx.nd.random.uniform().asscalar() == expected
    assert not np.array_equal(weights(net)["0.weight"], weights(net)["1.weight"])


def test_a_users_initializer_works_and_is_marked_unseeded():
    module = bound(small_symbol())
    report = initialize(module, '["mxinit.scheme", {"default": "users"}]', seed=0)
    assert [weights(module)[k].mean() for k in ("fc1_weight", "fc1_bias", "bn_moving_var")] == [
        4,
        5,
        1,
    ]
    assert report["fc1_weight"].seeded is False and report["bn_moving_var"].seeded is True
    assert "Unseeded" in str(report)


def state(net):
    params = net.collect_params().values()
    return [(p.shape, p._deferred_init, p._data and p._data[0].asnumpy().tobytes()) for p in params]


def net_in(condition):
    net = small_cnn()
    if condition != "new":
        net.initialize()
    if condition == "filled":
        net(mx.nd.array(X))
    return net


@pytest.mark.parametrize("condition", ["new", "deferred", "filled"])
def test_an_interrupted_initializer_changes_nothing(condition):
    net = net_in(condition)
    before = state(net)
    with pytest.raises(KeyboardInterrupt):
        initialize(net, Users(fail_at=4 * 16), X, force=True)
    assert state(net) == before


@pytest.mark.parametrize("force", [False, True])
def test_a_new_gluon_head_leaves_the_backbone_alone(force):
    contexts = [mx.cpu(1), mx.cpu(2)]
    net = small_cnn()
    initialize(net, mxinit.Kaiming(), X, ctx=contexts)
    net[1].running_var.set_data(mx.nd.full(8, 3))
    before = weights(net)
    net.add(nn.Dense(2))
    report = initialize(net, Scheme([Rule(Constant(2), path="6.*")]), X, force=force)
    assert same(before, {path: weights(net)[path] for path in before})
    assert (net[6].weight.data(mx.cpu(2)).asnumpy() == 2).all()
    assert net[6].weight.list_ctx() == contexts and report["0.weight"].rule == "kept"


@pytest.mark.parametrize("force", [False, True])
def test_a_new_module_head_leaves_the_backbone_alone(force):
    source, module = bound(small_symbol()), bound(small_symbol())
    source.init_params(mxinit.Normal(1))
    args, states = source.get_params()
    module.set_params({k: v for k, v in args.items() if "fc2" not in k}, states, allow_missing=True)
    initialize(module, Scheme([Rule(Constant(2), name="fc2*")]), force=force)
    assert same(weights(module), {**weights(source), "fc2_weight": np.full((4, 64), 2)})


def test_overwriting_takes_force():
    net = net_in("filled")
    before = weights(net)
    with pytest.raises(MxinitError, match=r"rule 1 \(index=-1\) matches 5.weight.*force=True"):
        initialize(net, Scheme([Rule(Constant(1), index=-1)]))
    with pytest.raises(MxinitError, match="nothing to write.*force=True"):
        initialize(net, mxinit.Kaiming())
    assert same(weights(net), before)


def test_a_modules_deliberate_zeros_count_as_initialized():
    module = bound(small_symbol())
    initialize(module, Scheme([Rule(Constant(0), index=-1)], mxinit.Kaiming()))
    with pytest.raises(MxinitError, match="nothing to write"):
        initialize(module, mxinit.Kaiming())


@pytest.mark.parametrize("contexts", [[mx.cpu()], [mx.cpu(0), mx.cpu(1)]])
def test_force_takes_effect_in_a_net_that_is_training(contexts):
    net, x = sequence(nn.Conv2D(16, 3)), mx.nd.ones((1, 16, 3, 3))
    net.initialize(ctx=contexts)
    net.hybridize(static_alloc=True)
    trainer = gluon.Trainer(
        net.collect_params(), "sgd", {"learning_rate": 0}, update_on_kvstore=len(contexts) > 1
    )

    def step():
        with mx.autograd.record():
            outputs = [net(x.as_in_context(ctx)) for ctx in contexts]
        mx.autograd.backward(outputs)
        trainer.step(1)

    step()
    initialize(net, Constant(0.5), force=True)
    step()
    assert all((net(x.as_in_context(ctx)).asnumpy() == 72).all() for ctx in contexts)


def test_a_module_whose_kvstore_holds_the_weights_is_refused():
    module = bound(small_symbol(), context=[mx.cpu(0), mx.cpu(1)])
    module.init_params()
    module.init_optimizer("local")
    with pytest.raises(MxinitError, match="kvstore already holds"):
        initialize(module, Constant(1), force=True)


def test_a_row_sparse_embedding():
    layer = gluon.contrib.nn.SparseEmbedding(30, 4)
    initialize(layer, Constant(1))
    gluon.Trainer(layer.collect_params(), "sgd")
    assert (layer(mx.nd.array([3])).asnumpy() == 1).all()
    initialize(layer, Constant(2), force=True)
    assert (layer(mx.nd.array([7])).asnumpy() == 2).all()
    assert mxinit.record(layer, mx.nd.array([1, 29]))[0].mean == 2


def test_a_scalar_parameter_is_rewritten(numpy_mode):
    block = gluon.Block()
    block.gate = block.params.get("gate", shape=())
    for value in (1, 2):
        initialize(block, Constant(value), force=True)
    assert block.gate.data().item() == 2


def test_deferred_shapes_need_data():
    with pytest.raises(MxinitError, match="0.weight is deferred.*pass a batch"):
        initialize(small_cnn(), mxinit.Kaiming())


def test_the_report_as_data_and_as_text():
    report = initialize(nn.Conv2D(6, (2, 2), 2, in_channels=5), mxinit.Kaiming())
    row = json.loads(json.dumps(report.to_dict()))["rows"][0]
    assert (row["shape"], row["fan_in"], row["fan_out"]) == ([6, 5, 2, 2], 20, 6)
    assert row["intended_std"] == pytest.approx(0.1**0.5)
    assert "Kaiming(" in str(report) and "<table>" in report._repr_html_()

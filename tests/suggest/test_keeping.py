"""A new start never destroys what was learned."""

import copy

import mxinit
from mxinit import Constant, Keep, MxinitError, Rule, Scheme, calibrate, initialize, suggest

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn

from tests.helpers import bound, randn, same, sequence, small_cnn, small_symbol, weights

X = np.random.RandomState(0).randn(16, 3, 6, 6).astype("float32")


def fix(net, x=X, **settings):
    scheme = suggest(net, x, **settings)
    initialize(net, mxinit.loads(scheme.dumps()), x, seed=1, force=True)
    return scheme


def train(net, x=X):
    initialize(net, mxinit.Xavier(), x, seed=0)
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
    for _ in range(3):
        with mx.autograd.record():
            error = (net(mx.nd.array(x)) - 1).square()
        error.backward()
        trainer.step(error.size)
    return net


def loaded_body(tmp_path):
    def make():
        bare = nn.Conv2D(4, 3, use_bias=False)
        return sequence(bare, nn.BatchNorm(), nn.Activation("relu"), nn.Dense(8, use_bias=False))

    body = sequence(make(), nn.Dense(8, "relu"))
    train(sequence(make(), nn.Dense(8, "relu"))).save_parameters(str(tmp_path / "body"))
    body.load_parameters(str(tmp_path / "body"))
    return body


@pytest.mark.parametrize("state", ["none", "deferred", "values"])
@pytest.mark.parametrize("repair", [fix, calibrate])
def test_a_backbone_is_kept_and_the_head_is_new(state, repair, tmp_path):
    body, head = loaded_body(tmp_path), nn.Dense(3, in_units=8 * (state == "values"))
    if state != "none" or repair is calibrate:
        head.initialize(mxinit.Normal(1e-4))
    before = weights(body)
    said = repair(sequence(body, head), X)
    assert same(weights(body), before) and weights(head)["weight"].std() > 0.01
    assert "Keep" in repr(said) or "loaded" in str(said)


def test_keep_overrules_where_values_came_from(tmp_path):
    net = sequence(loaded_body(tmp_path), nn.Dense(3))
    first, second = weights(net[0][0]), weights(net[0][1])
    fix(net, keep=["0.0.*"])
    assert same(weights(net[0][0]), first) and not same(weights(net[0][1]), second)
    fix(net, keep=[])
    assert not same(weights(net[0][0]), first)
    with pytest.raises(MxinitError, match="keep='body.*' matches no parameter"):
        suggest(net, X, keep=["body.*"])


def reloaded(net, make, tmp_path):
    net.save_parameters(str(tmp_path / "net"))
    twin = make()
    twin.load_parameters(str(tmp_path / "net"))
    return twin


def bare(depth=3):
    return sequence(*(nn.Dense(8, "relu", use_bias=False) for _ in range(depth)))


@pytest.mark.parametrize("make", [small_cnn, bare])
@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_net_that_has_learned_is_kept_whole_and_the_scheme_says_so(make, is_loaded, tmp_path):
    net = reloaded(train(make()), make, tmp_path) if is_loaded else train(make())
    before = weights(net)
    assert "keep=[]" in repr(fix(net)) and "keep=[]" in str(calibrate(net, X))
    assert same(weights(net), before)


def test_new_layers_on_both_sides_of_a_backbone_are_new_whatever_they_hold(tmp_path):
    body = reloaded(train(bare(), X[:, 0, 0]), bare, tmp_path)
    stem, head = nn.Dense(6, in_units=108), nn.Dense(2, in_units=8, bias_initializer="normal")
    stem.initialize("zeros")
    head.initialize(mx.init.Normal(1e-4))
    before = weights(body)
    fix(sequence(stem, body, head))
    assert same(weights(body), before)
    assert min(weights(layer)["weight"].std() for layer in (stem, head)) > 0.01


@pytest.mark.parametrize("history", ["backward", "cast", "copied", "redrawn"])
def test_a_net_that_never_learned_gets_a_whole_new_start(history):
    net = train(small_cnn()) if history == "redrawn" else small_cnn()
    net.initialize(force_reinit=True)
    with mx.autograd.record():
        output = net(mx.nd.array(X))
    output.backward()  # which moves the running statistics
    if history == "cast":
        net = sequence(net, bare())
        initialize(net, mxinit.Xavier(), X)
        net.cast("float64")
    net = copy.deepcopy(net) if history == "copied" else net
    assert "Keep" not in repr(suggest(net, X))


@pytest.mark.parametrize("scale", [1, 1e-7])
def test_what_was_loaded_is_kept_however_untrained_or_faint_it_looks(scale, tmp_path):
    net = small_cnn()
    initialize(net, mxinit.Normal(scale), X)
    net = reloaded(net, small_cnn, tmp_path)
    before = weights(net)
    fix(net)
    assert same(weights(net), before)


class Vectors(mx.init.Initializer):
    def _init_weight(self, name, array):
        array[:] = mx.nd.arange(array.size).reshape(array.shape).sin()


@pytest.mark.parametrize("make", [Vectors, lambda: mx.init.Constant(randn(64, 20))])
def test_what_an_unknown_initializer_or_an_array_filled_is_kept(make):
    x, net, module = randn(8, 20), sequence(nn.Dense(64), nn.Dense(4)), bound(small_symbol())
    net[0].initialize(make())
    net[1].initialize()
    net(x)
    module.init_params(mx.init.Mixed(["fc1_weight", ".*"], [make(), mx.init.Xavier()]))
    for model, paths in (net, ["0.weight", "1.weight"]), (module, ["fc1_weight", "fc2_weight"]):
        report = initialize(model, suggest(model, x), force=True)
        assert [report[path].rule == "kept" for path in paths] == [True, False]


@pytest.mark.parametrize("fault", ["faded", "nan"])
def test_a_dead_net_gets_a_whole_new_start(fault):
    net = train(sequence(*(nn.Dense(8, "relu") for _ in range(4)), nn.Dense(2)))
    weight = net[1].weight
    weight.set_data(weight.data() * (1e-7 if fault == "faded" else np.nan))
    assert "Keep" not in repr(suggest(net, X))


def test_a_blank_batch_does_not_make_a_net_dead():
    assert "keep=[]" in repr(suggest(train(small_cnn()), 0 * X))


@pytest.mark.parametrize("route", ["drawn", "arg_params", "Load", "fit"])
def test_a_module_knows_what_it_was_given(route):
    module, x = bound(small_symbol()), randn(8, 20)
    given = {"fc1_weight": randn(64, 20)}
    if route == "fit":
        module.fit(
            mx.io.NDArrayIter(x, np.arange(8) % 4, 8), num_epoch=2, initializer=mx.init.Xavier()
        )
    elif route == "Load":
        module.init_params(mx.init.Load(given, mx.init.Xavier()))
    else:
        module.init_params(arg_params=given if route != "drawn" else None, allow_missing=True)
    report = initialize(module, suggest(module, x), force=True)
    kept = [report[name].rule == "kept" for name in ("fc1_weight", "fc2_weight")]
    assert kept == [route != "drawn", route == "fit"]


@pytest.mark.parametrize("route", ["drawn", "set_data", "one row", "Constant"])
def test_word_vectors_are_kept_however_they_were_set(route):
    net, ids = sequence(nn.Embedding(300, 20), nn.Dense(2)), np.arange(32).reshape(8, 4)
    net[0].initialize(mx.init.Constant(randn(300, 20)) if route == "Constant" else "uniform")
    if route == "set_data":
        net[0].weight.set_data(randn(300, 20))
    elif route == "one row":
        net[0].weight.data()[7] = 1
    assert ("Keep" in repr(suggest(net, ids))) == (route != "drawn")


@pytest.mark.parametrize("freeze", [("grad_req", "null"), ("lr_mult", 0)])
def test_frozen_layers_and_their_statistics_yield_only_to_a_name(freeze):
    net = train(small_cnn())
    net[:2].collect_params().setattr(*freeze)
    before = weights(net[:2])
    everything = Scheme([Rule(Constant(2), index=0)], Constant(2))
    for rewrite in (
        lambda: initialize(net, everything, force=True),
        lambda: net.initialize(everything.bind(net), force_reinit=True),
        lambda: net.initialize(mxinit.Xavier(), force_reinit=True),
        lambda: fix(net, keep=[]),
        lambda: calibrate(net, X),
    ):
        rewrite()
        assert same(weights(net[:2]), before)
    initialize(net, Scheme([Rule(Constant(2), path="0.weight")]), force=True)
    assert (weights(net)["0.weight"] == 2).all()


def test_a_modules_fixed_parameters_and_its_loaded_backbone():
    module, x = bound(small_symbol(), fixed_param_names=["fc1_weight"]), randn(8, 20)
    module.init_params(mxinit.Normal())
    before = weights(module)["fc1_weight"]
    fix(module, x)
    assert np.array_equal(weights(module)["fc1_weight"], before)

    learned = [{k: v + randn(*v.shape).abs() for k, v in d.items()} for d in module.get_params()]
    body = {name: array for name, array in learned[0].items() if "fc2" not in name}
    module = bound(small_symbol())
    module.set_params(body, learned[1], allow_missing=True)
    before = weights(module)
    fix(module, x)
    changed = [k for k, array in weights(module).items() if not np.array_equal(array, before[k])]
    assert changed == ["fc2_weight"]


def test_keep_needs_values_and_covers_every_role():
    scheme, net = Scheme([Rule(Keep(), path="1.*")], Constant(3)), small_cnn()
    with pytest.raises(MxinitError, match="1.gamma is to be kept, but has no values: load them"):
        initialize(net, scheme, X)
    before = weights(train(net)[1])
    assert initialize(net, scheme, force=True)["1.running_var"].rule == "kept"
    assert same(weights(net[1]), before)


def test_a_batch_with_nan_stops_calibrate_before_it_writes():
    net = train(small_cnn())
    before = weights(net)
    with pytest.raises(MxinitError, match="NaN or infinity"):
        calibrate(net, np.where(X > 3, np.nan, X))
    assert same(weights(net), before)

"""Looking at a model never changes it, and a write is whole or absent."""

import collections
import itertools
import sys
import threading

import mxinit
from mxinit import Constant, MxinitError, initialize, record
from mxinit.model import open_model
from mxinit.replica import Replica
from mxinit.worker import in_worker

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from mxnet.gluon import nn

from tests.helpers import bound, randn, same, sequence, small_cnn, small_symbol, weights

CE = gluon.loss.SoftmaxCELoss()
LOOKS = [mxinit.record, mxinit.diagnose, mxinit.suggest]


def ready(net, x, **settings):
    initialize(net, mxinit.Kaiming(), x, seed=0, **settings)
    return net


def attributes(net):
    blocks = []
    net.apply(blocks.append)
    items = [*blocks, *net.collect_params().values()]
    return [{key: id(value) for key, value in vars(item).items()} for item in items]


@pytest.mark.parametrize("look", LOOKS)
def test_in_the_middle_of_a_pass_the_model_is_as_it_was(look):
    seen = []

    def peek(h):
        seen.append((attributes(net), weights(net)))
        return h

    net, x = nn.Sequential(), randn(4, 3, 6, 6)
    net.add(small_cnn(), nn.Lambda(peek), nn.Dense(2))
    net.initialize(Constant(0))
    net[0].hybridize()
    seen.append(None)
    net[2](net[0](x))
    before = attributes(net), weights(net)
    look(net, x)
    assert len(seen) > 1
    assert all(now[0] == before[0] and same(now[1], before[1]) for now in seen[1:])


def test_suggest_sets_no_shape_and_still_spares_initialize_a_batch():
    net = small_cnn()
    before = attributes(net)
    scheme = mxinit.suggest(net, randn(4, 3, 6, 6))
    assert attributes(net) == before
    assert initialize(net, scheme)["4.weight"].shape == (16, 128)


def test_a_loss_reaches_the_replica_and_no_array_of_the_users():
    x, y = randn(8, 3, 6, 6), mx.nd.zeros(8)
    net, critic = ready(small_cnn(), x), ready(sequence(nn.Dense(3), nn.BatchNorm()), randn(8, 4))
    critic.hybridize()
    factor, l2 = mx.nd.ones(1), gluon.loss.L2Loss()
    l2.hybridize()
    factor.attach_grad()
    held = [factor.grad, net[0].weight.grad(), net[5].weight.grad(), critic[0].weight.grad()]
    for gradient in held:
        gradient[:] = 7

    def loss(out, label):
        last = net[5].weight.data()
        penalty = 1e4 * net[0].weight.data().reshape(-1).sum() + l2(last, last * 0).sum()
        return CE(out, label) * factor + critic(net(x) + out).square().sum() + penalty

    before = [attributes(net), attributes(critic)], weights(net), weights(critic)
    trace = record(net, x, label=y, loss=loss)
    assert all((gradient.asnumpy() == 7).all() for gradient in held)
    assert [attributes(net), attributes(critic)] == before[0]
    assert same(weights(net), before[1]) and same(weights(critic), before[2])
    assert trace.params[0].grad_norm == pytest.approx(8e4 * 216**0.5, rel=0.01)


class Hoarder(gluon.Block):
    def __init__(self, file):
        super().__init__()
        self.layer, self.lock, self.file = nn.Dense(4), threading.Lock(), file
        self.nested = {"calls": [], "lock": threading.RLock(), "total": mx.nd.zeros(1)}
        self.counts, self.run = np.zeros(1), self.count

    def count(self):
        self.counts += 1

    def forward(self, x):
        with self.lock, autograd.pause():
            self.nested["calls"].append(1)
            self.nested["total"] += 1
            self.run()
        return self.layer(x + mx.nd.random.gamma(shape=x.shape))


@pytest.mark.parametrize("look", LOOKS)
def test_python_state_and_the_generator_stay_beside_a_lock_and_a_file(look, tmp_path):
    with open(tmp_path / "log", "w") as file:
        net, x = ready(Hoarder(file), randn(8, 5)), randn(8, 5)
        mx.random.seed(3)
        expected = mx.nd.random.normal().asscalar()
        mx.random.seed(3)
        look(net, x)
    assert mx.nd.random.normal().asscalar() == expected
    assert not (net.nested["calls"] or net.nested["total"].asscalar() or net.counts[0])


def interruptions(make, action):
    """Models on which `action` got a Ctrl-C, at each of its lines in turn."""
    places = {}

    def run(at):
        def trace(frame, event, _):
            if not frame.f_globals.get("__name__", "").startswith("mxinit"):
                return None
            if places.setdefault((frame.f_code, frame.f_lineno), len(places)) == at:
                raise KeyboardInterrupt
            return trace

        model, previous = make(), sys.gettrace()
        sys.settrace(trace)
        try:
            action(model)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(previous)
        return model

    run(None)
    assert len(places) > 50
    return map(run, range(0, len(places), 3))


def two_layers():
    net = sequence(nn.Dense(3, in_units=2), nn.Dense(2, in_units=3))
    net.initialize(Constant(1))
    return net


def one_layer_module():
    module = bound(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2), (2, 2))
    module.init_params(Constant(1))
    return module


@pytest.mark.parametrize("make", [two_layers, one_layer_module])
def test_ctrl_c_leaves_all_the_old_values_or_all_the_new(make):
    scheme = mxinit.Scheme([mxinit.Rule(Constant(3)), mxinit.Rule(Constant(3), role="bias")])
    models = interruptions(make, lambda model: initialize(model, scheme, force=True))
    ends = {frozenset(float(v.mean()) for v in weights(model).values()) for model in models}
    assert ends == {frozenset({0, 1}), frozenset({3})}


def test_ctrl_c_in_a_deferred_initialization_loses_nothing():
    def make():
        net = sequence(nn.Dense(3), nn.Dense(1))
        net.initialize(Constant(1))
        return net

    x = mx.nd.ones((1, 2))
    nets = interruptions(make, lambda net: record(net, x))
    assert {net(x).asnumpy().item() for net in nets} == {6}


@pytest.mark.parametrize("look", [*LOOKS, mxinit.calibrate])
def test_a_model_on_another_context_with_recurrent_states(look):
    layers = gluon.rnn.LSTM(5, dtype="float64"), nn.Dense(3, flatten=False, dtype="float64")
    net, x = sequence(*layers), np.random.randn(6, 4, 3)
    ready(net, x, ctx=mx.cpu(1))
    assert look(net, x) is not None
    assert net[1].weight.data().context == mx.cpu(1)


def test_a_symbols_default_states_follow_its_context_and_dtype():
    outputs, _ = mx.rnn.GRUCell(4).unroll(3, mx.sym.var("data"), merge_outputs=True)
    module = mx.mod.Module(outputs, label_names=None, context=mx.cpu(1))
    module.bind([mx.io.DataDesc("data", (2, 3, 5))])
    module.init_params(mxinit.Kaiming())
    contexts = set()

    @in_worker
    def run():
        with Replica(open_model(module)) as replica:
            visit = lambda node, xs, run: contexts.update(x.context for x in xs) or run(xs)  # noqa: E731
            replica.run(replica.batch([np.ones((7, 3, 5))]), visit)

    run()
    assert contexts == {mx.cpu(1)}


def test_time_major_data_has_its_samples_on_the_second_axis():
    net = sequence(nn.Embedding(50, 8), gluon.rnn.GRU(8), nn.Dense(3, flatten=False))
    alike = np.tile(np.arange(9)[:, None], (1, 4))  # four copies of one sequence
    trace = record(ready(net, alike), alike)
    assert [layer.signal < 1e-6 < layer.std for layer in trace.layers] == [True] * 3


def test_a_namedtuple_a_sparse_batch_and_ids_beyond_float32():
    Pair = collections.namedtuple("Pair", "ids counts")

    class Reader(gluon.Block):
        def __init__(self):
            super().__init__()
            self.table, self.dense = nn.Embedding(2**24 + 2, 1), nn.Dense(1)

        def forward(self, pair):
            return self.table(pair.ids).reshape(-1, 1) + self.dense(pair.counts)

    net, pair = Reader(), Pair(np.full(3, 2**24 + 1), mx.nd.eye(3).tostype("csr"))
    initialize(net, Constant(2), pair)
    net.table.weight.data()[2**24 + 1] = 5
    assert [layer.mean for layer in record(net, pair).layers] == [5, 2, 7]


def two_input_module():
    user, item = (mx.sym.FullyConnected(mx.sym.var(n), num_hidden=1, name=n + "_fc") for n in "ui")
    heads = [mx.sym.LinearRegressionOutput(h, mx.sym.var(n)) for h, n in ((user, "z"), (item, "a"))]
    module = mx.mod.Module(mx.sym.Group(heads), ["u", "i"], ["z", "a"])
    data = {"u": np.ones((4, 1)), "i": np.full((4, 1), 100)}
    batches = mx.io.NDArrayIter(data, {"z": np.ones((4, 1)), "a": np.full((4, 1), 98)}, 4)
    module.bind(batches.provide_data, batches.provide_label)
    module.init_params(Constant(1))
    return module, data, next(batches)


def test_a_modules_inputs_and_labels_go_by_name():
    module, data, batch = two_input_module()
    for given in ([batch], [data], [data["u"], data["i"]]):
        assert [layer.mean for layer in record(module, *given).layers] == [1, 100]
    assert record(module, batch).loss == 2
    with pytest.raises(MxinitError, match=r"inputs are \['u', 'i'\], not \['u', 'x'\]"):
        record(module, {"u": data["u"], "x": data["i"]})


def test_a_trace_has_the_topology_the_loss_and_the_parameters():
    from tests.nets import Residual

    x, y = randn(8, 4), mx.nd.zeros(8)
    net = ready(sequence(nn.Dense(4, prefix="a_"), Residual(nn.Dense(4, prefix="b_"))), x)
    with autograd.record():
        error = CE(net(x), y)
    error.backward()
    trace = record(net, x, label=y, loss=CE)
    assert trace[2].inputs == ("a", "1.branch.0") and trace.paths == (("a", trace[2].name),)
    assert trace.loss == pytest.approx(error.mean().asscalar())
    for row, param in zip(trace.params, net.collect_params().values()):
        expected = param.data().asnumpy().std(), param.grad().asnumpy().std()
        assert (row.std, row.grad_std) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "dtype", "on_kvstore"),
    list(itertools.product(["sgd", "adam"], ["float32", "float16"], [False, True])),
)
def test_a_rewrite_resets_the_optimizer_for_that_parameter_alone(name, dtype, on_kvstore):
    def run(steps_before, rewrite):
        net = gluon.Block()
        net.a, net.b = (net.params.get(n, shape=(2, 2), dtype=dtype) for n in "ab")
        contexts = [mx.cpu(0), mx.cpu(1)]
        net.initialize(Constant(1), contexts)
        settings = {"learning_rate": 0.1, "multi_precision": True}
        settings.update({"momentum": 0.9} if name == "sgd" else {})
        trainer = gluon.Trainer(net.collect_params(), name, settings, update_on_kvstore=on_kvstore)
        for step in range(steps_before + 2):
            if rewrite and step == steps_before:
                initialize(net, mxinit.Scheme([mxinit.Rule(Constant(3), path="a")]), force=True)
            with autograd.record():
                errors = [net.a.data(c).square() + net.b.data(c).square() for c in contexts]
            autograd.backward(errors)
            trainer.step(1)
        return weights(net)

    assert np.array_equal(run(3, True)["a"], run(0, True)["a"])
    assert np.array_equal(run(3, True)["b"], run(3, False)["b"])


def test_a_rewrite_resets_a_modules_momentum():
    module = bound(small_symbol())
    module.init_params(mxinit.Kaiming())
    module.init_optimizer(optimizer_params={"momentum": 0.9})
    for scale in (np.nan, 1):
        initialize(module, mxinit.Kaiming(), force=True)
        module.forward_backward(mx.io.DataBatch([randn(8, 20) * scale], [mx.nd.zeros(8)]))
        module.update()
    assert all(np.isfinite(array).all() for array in weights(module).values())

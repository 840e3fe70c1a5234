"""With batches, the start is fitted to the data, and is still a config."""

import itertools

import mxinit
from mxinit import Fitted, MxinitError, initialize, suggest

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn

from benchmarks.workloads import WORKLOADS
from benchmarks.workloads.nets import chain, dense
from tests.helpers import export, imported, randn, same, weights

CE = gluon.loss.SoftmaxCELoss()
DIGITS = WORKLOADS["20 ReLU layers"]


def fitted_paths(net, scheme, *data):
    report = initialize(net, scheme, *data, force=True)
    return {row.path for row in report.rows if (row.initializer or "").startswith("Fitted")}


def test_it_learns_sooner_than_the_formula():
    (x,), task = DIGITS.task()
    losses = []
    for given in ({"batches": DIGITS.epoch(), "loss": CE}, task):
        net = dense(3, 10)
        initialize(net, suggest(net, *[x] * ("label" in given), **given), x, seed=0)
        losses.append(DIGITS.train(net, 0.01, 40)[0])
    assert losses[0] < 0.7 * losses[1]


def test_a_layers_units_are_centred_uncorrelated_and_paired():
    mixing = np.eye(8) + 0.5
    x = (np.random.randn(40, 50, 8) @ mixing + 5).astype("float32")
    net = dense(1, 2, width=16)
    assert fitted_paths(net, suggest(net, batches=list(x)), x[0]) == {"0.weight", "0.bias"}
    sums = x.reshape(-1, 8) @ weights(net)["0.weight"].T + weights(net)["0.bias"]
    np.testing.assert_allclose(sums[:, :8], -sums[:, 8:], atol=1e-4)
    assert np.abs(sums.mean(axis=0)).max() < 0.1
    assert np.abs(np.corrcoef(sums[:, :8].T) - np.eye(8)).max() < 0.3


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv1D(6, 3, 2, dilation=2), (4, 12)),
        (lambda: nn.Conv2D(8, 3, groups=4, padding=1), (4, 5, 5)),
        (lambda: nn.Conv3D(4, 2), (2, 3, 3, 3)),
        (lambda: nn.Conv2DTranspose(4, 2, 2), (6, 3, 3)),
        (lambda: nn.Dense(6, flatten=False), (5, 7)),
        (lambda: gluon.rnn.GRU(5, layout="NTC"), (4, 6)),
    ],
)
def test_layers_of_every_kind(layer, shape, array):
    x = np.random.randn(12, 32, *shape).cumsum(axis=2)
    net = chain(layer(), nn.Activation("relu"), nn.Dense(3))
    scheme = suggest(net, batches=[array(part) for part in x])
    assert any(path.startswith("0.") for path in fitted_paths(net, scheme, array(x[0])))
    assert 0.1 < net[0](array(x[0])).asnumpy().std() < 3


@pytest.mark.parametrize(
    "name", ["LSTM, 1 layer", "post-norm, 4 layers", "Module, classes", "linear head", "forecaster"]
)
def test_the_start_beats_a_constant_before_any_step_whatever_the_draw(name):
    work = WORKLOADS[name]
    model = work.make()
    scheme = suggest(model, batches=work.batches(), loss=work.loss)
    initialize(model, mxinit.loads(scheme.dumps()), *work.task()[0], seed=5, force=True)
    assert work.held_out_loss(model) < work.constant_loss()
    assert len(str(scheme).splitlines()) < 45


def test_the_config_is_the_same_start_on_every_route_and_a_seed_gives_another(tmp_path):
    def make():
        return chain(nn.Embedding(9, 6), nn.Dense(8, "relu"), nn.Dense(3))

    ids = mx.nd.array(np.random.randint(9, size=(20, 32, 2)))
    task = {"batches": [(x, x[:, 0] % 3) for x in ids], "loss": CE}
    one, other, text = make(), make(), suggest(make(), **task).dumps()
    initialize(one, text, ids[0], seed=1)
    other.initialize(text)
    block = imported(export(other, ids[0], tmp_path)[0])
    initialize(block, text, ids[0])
    assert same(weights(one), weights(other))
    np.testing.assert_allclose(block(ids[0]).asnumpy(), one(ids[0]).asnumpy(), atol=1e-5)
    assert suggest(make(), **task).dumps() == text != suggest(make(), seed=1, **task).dumps()


def test_few_samples_and_deep_chains_keep_their_formulas():
    wide, deep = dense(1, 2, width=512), dense(40, 10)
    assert not fitted_paths(
        wide, suggest(wide, batches=[randn(4, 300), randn(4, 300)]), randn(4, 300)
    )
    assert "mxinit.fitted" not in suggest(deep, batches=DIGITS.epoch(), loss=CE).dumps()


def test_it_reads_at_most_2048_samples():
    read = itertools.count()
    suggest(dense(1, 2), batches=(randn(50, 4) for _ in read))
    assert next(read) == 40


def test_bad_values_are_refused():
    with pytest.raises(MxinitError, match="finite numbers of shape"):
        Fitted([2, 3], Fitted.of([1, 2]).values)
    with pytest.raises(MxinitError, match="do not fit"):
        nn.Dense(2, in_units=3).initialize(Fitted.of(np.eye(2)))


def test_a_cell_is_scaled_to_all_its_steps():
    class Reader(gluon.Block):
        def __init__(self):
            super().__init__()
            self.cell, self.head = gluon.rnn.LSTMCell(8), nn.Dense(2)

        def forward(self, x):
            return self.head(self.cell.unroll(6, x, merge_outputs=False)[0][-1])

    net, x = Reader(), randn(32, 6, 8)
    x[:, 0] *= 1e-3
    initialize(net, suggest(net, x), x)
    assert weights(net)["cell.i2h_weight"].std() == pytest.approx(8**-0.5, rel=0.3)


def test_counts_start_at_their_mean():
    x, counts, net = randn(256, 20), mx.nd.random.poisson(40, shape=(256, 1)), dense(1, 1)
    initialize(net, suggest(net, x, label=counts, loss=gluon.loss.PoissonNLLLoss()), x, seed=3)
    assert net(x).exp().mean().asscalar() == pytest.approx(40, rel=0.25)


def test_towers_that_multiply_start_with_vectors_of_unit_length():
    class Towers(gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.left, self.right = (chain(nn.Embedding(50, 16), nn.Dense(16)) for _ in range(2))

        def hybrid_forward(self, F, a, b):
            return (self.left(a) * self.right(b)).sum(axis=1)

    net, ids = Towers(), mx.nd.arange(50)
    initialize(net, suggest(net, ids, ids), ids, ids)
    assert net(ids, ids).asnumpy().std() < 0.5


def test_an_activation_is_seen_whole_inside_a_formula_and_a_fused_operator():
    mish = nn.HybridLambda(lambda F, h: h * F.tanh(F.Activation(h, "softrelu")))
    fused = [nn.BatchNormReLU()] if hasattr(nn, "BatchNormReLU") else []  # from MXNet 1.8 on
    net, x = chain(nn.Conv2D(4, 1), mish, *fused, nn.Dense(2)), randn(8, 2, 3, 3)
    net.initialize()
    kinds = [layer.kind for layer in mxinit.record(net, x).layers]
    assert kinds == ["conv", "mish", *["norm", "relu"] * len(fused), "dense"]


def test_a_fit_is_not_made_on_one_of_several_buckets():
    def batches(*lengths):
        return [(mx.nd.random.randn(32, n, 6), mx.nd.arange(32) % 2) for n in lengths * 8]

    net = nn.Dense(8, "relu", flatten=False)
    model = nn.Sequential()
    model.add(net, nn.Lambda(lambda h: h.mean(axis=1)), nn.Dense(2))
    task = {"loss": gluon.loss.SoftmaxCELoss()}
    assert "fitted" in suggest(model, batches=batches(3), **task).dumps()
    assert "fitted" not in suggest(model, batches=batches(3, 5), **task).dumps()


class Packed(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Dense(8, flatten=False), nn.Dense(2)
        self.q, self.k, self.v = (self.params.get(f"{n}_weight", shape=(8, 8)) for n in "qkv")
        self.a, self.b = (self.params.get(f"{n}_weight", shape=(1, 5, 8)) for n in "ab")

    def hybrid_forward(self, F, x, q, k, v, a, b):
        hidden = F.broadcast_mul(F.broadcast_add(self.first(x), a), b)
        packed = F.concat(q, k, v, dim=0)
        return self.head(
            F.FullyConnected(hidden, packed, num_hidden=24, no_bias=True, flatten=False)
        )


@pytest.mark.parametrize("is_suggested", [False, True])
def test_no_two_parameters_get_the_same_draw_and_an_export_gets_the_same(is_suggested, tmp_path):
    net, xs = Packed(), [randn(32, 5, 6) for _ in range(20)]
    init = mxinit.Seeded(mxinit.Normal(), by="position")
    if is_suggested:
        init = suggest(net, batches=[(x, x[:, 0, 0] > 0) for x in xs], loss=CE)
    net.initialize(init.dumps())
    block = imported(*export(net, xs[0], tmp_path))
    assert len({weights(net)[name].tobytes() for name in "qkvab"}) == 5
    if not is_suggested:
        initialize(block, init, xs[0], force=True)
        np.testing.assert_array_equal(block(xs[0]).asnumpy(), net(xs[0]).asnumpy())


def test_stored_text_keeps_its_draws():
    net = Packed()
    initialize(net, '["mxinit.seeded", {"init": "mxinit.normal", "seed": 0}]', randn(2, 5, 6))
    assert (weights(net)["q"] == weights(net)["k"]).all()


@pytest.mark.parametrize(("own", "expected"), [(None, 0.02), (0.05, 0.05), (1, 0.1)])
def test_an_embedding_with_rare_rows_starts_small_and_no_layer_makes_up_for_it(own, expected):
    net = chain(nn.Embedding(3000, 16), nn.Dense(32, "relu"), nn.Dense(2))
    if own:
        net.initialize(mx.init.Normal(own))
    ids = mx.nd.array(np.random.randint(3000, size=(20, 32, 4)))
    initialize(net, suggest(net, batches=[(x, x[:, 0] % 2) for x in ids], loss=CE), force=True)
    assert weights(net)["0.weight"].std() == pytest.approx(expected, rel=0.05)
    assert max(weights(net)[f"{i}.weight"].std() for i in (1, 2)) < 0.4


@pytest.mark.parametrize(("depth", "is_kept"), [(2, True), (12, False)])
def test_a_regression_keeps_the_users_scales_while_the_signal_is_healthy(depth, is_kept):
    net, x = dense(depth, 1), randn(128, 64)
    net.initialize(mx.init.Normal(0.08))
    initialize(net, suggest(net, x, label=x[:, :1], loss=gluon.loss.L2Loss()), force=True)
    assert (weights(net)["1.weight"].std() == pytest.approx(0.08, rel=0.1)) == is_kept


class Imperative(gluon.Block):
    def __init__(self):
        super().__init__()
        self.output, self.body = nn.Dense(3, in_units=8), nn.Dense(8, "tanh", in_units=8)

    def forward(self, x):
        return self.output(self.body(x))


class Hybrid(nn.HybridSequential):
    def __init__(self):
        super().__init__()
        self.body, self.output = nn.Dense(8, "tanh", in_units=8), nn.Dense(3, in_units=8)


@pytest.mark.parametrize("make", [Imperative, Hybrid])
@pytest.mark.parametrize("is_for_the_head", [False, True])
def test_the_config_goes_where_the_users_initializer_was(make, is_for_the_head):
    def model():
        net = make()
        if is_for_the_head:
            net.body.initialize(mx.init.Constant(mx.nd.eye(8)))
        return net

    x, net, expected = randn(20, 32, 8), model(), model()
    text = suggest(
        model(), batches=[(part, part[:, :3].argmax(axis=1)) for part in x], loss=CE
    ).dumps()
    (net.output if is_for_the_head else net).initialize(mxinit.loads(text))
    initialize(expected, text, x[0])
    assert same(weights(net), weights(expected))


def test_the_signal_of_a_deep_fit_does_not_fade_so_the_head_need_not_grow():
    net, x = dense(15, 4), randn(64, 32, 64)
    scheme = suggest(net, batches=[(part, part[:, :4].argmax(axis=1)) for part in x], loss=CE)
    initialize(net, scheme, x[0])
    assert net[:15](x[0]).asnumpy().std() > 0.1 and weights(net)["15.weight"].std() < 1

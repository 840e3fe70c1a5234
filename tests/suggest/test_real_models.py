"""`suggest` on what is not a chain of stock layers, and on the task. Training is the judge."""

import json

import mxinit
from mxinit import Constant, Rule, Scheme, initialize, record, suggest

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn

from benchmarks.workloads import WORKLOADS, on_digits
from benchmarks.workloads.nets import Residual, Transformer, chain, dense
from tests.helpers import export, imported, randn, weights
from tests.nets import Unrolled

MASK = np.random.RandomState(0).rand(64, 64) < 0.25


class Product(nn.HybridBlock):
    def __init__(self, product, shape=(64, 64)):
        super().__init__()
        self.product, self.w = product, self.params.get("w", shape=shape)
        self.g = self.params.get("g", shape=(shape[0], 1)) if product is weight_norm else None
        self.mask = self.params.get_constant("mask", MASK) if product is masked else None

    def hybrid_forward(self, F, h, **own):
        return F.relu(self.product(F, h, **own))


def masked(F, h, w, mask):
    return F.FullyConnected(h, w * mask, num_hidden=64, no_bias=True)


def weight_norm(F, h, w, g):
    return F.dot(h, F.broadcast_mul(F.L2Normalization(w), g), transpose_b=True)


def fixed(net, *data, **task):
    scheme = suggest(net, *data, **task)
    initialize(net, mxinit.loads(scheme.dumps()), *data, seed=0, force=True)
    return scheme


def held_out_loss(make, rate=0.003):
    work, net = on_digits("plain", make), make()
    assert len(fixed(net, *work.task()[0]).rules) <= 6
    return work.train(net, rate, 150)[0]


@pytest.mark.parametrize(
    "product",
    [
        masked,
        weight_norm,
        lambda F, h, w: F.linalg.gemm2(h, w),
        lambda F, h, w: F.transpose(F.dot(w, F.transpose(h))),
        lambda F, h, w: F.dot(h, w * 0.01),
    ],
)
def test_any_product_with_a_weight_is_a_layer(product):
    net, x = chain(nn.Flatten(), *(Product(product) for _ in range(8)), nn.Dense(10)), randn(99, 64)
    fixed(net, x)
    assert 0.2 < net(x).asnumpy().std() < 4
    mxinit.calibrate(net, x)
    layers = [layer for layer in record(net, x).layers if layer.kind in ("dense", "product")]
    assert [layer.std for layer in layers] == pytest.approx([1] * 9, rel=0.01)


def test_masked_layers_learn():
    make = lambda: chain(nn.Flatten(), *(Product(masked) for _ in range(8)), nn.Dense(10))  # noqa: E731
    assert held_out_loss(make, 0.01) < 0.8


@pytest.mark.parametrize(
    ("product", "shape", "fans"),
    [
        (lambda F, h, w: F.np.matmul(h, w), (20, 6), (20, 6)),
        (lambda F, h, w: F.np.einsum("bti,oi->bto", h, w), (6, 20), (20, 6)),
        (lambda F, h, w: F.np.einsum("bti,ihk->bthk", h, w), (20, 2, 4), (20, 8)),
        (lambda F, h, w: F.np.tensordot(h, w, 1), (20, 6), (20, 6)),
    ],
)
@pytest.mark.parametrize("with_data", [False, True])
def test_fans_are_measured(product, shape, fans, with_data, numpy_mode):
    class Layer(nn.HybridBlock):
        def __init__(self):
            super().__init__()
            self.w = self.params.get("w", shape=shape)

        def hybrid_forward(self, F, h, w):
            return product(F, h, w)

    row = initialize(Layer(), mxinit.LeCun(), *[np.ones((4, 5, 20))] * with_data)[0]
    assert (row.fan_in, row.fan_out) == fans


def test_products_do_not_shift_the_index_of_a_stored_config():
    net = chain(nn.Dense(64), Product(masked), Product(lambda F, h, w: F.linalg.gemm2(h, w)))
    net.add(nn.BatchNorm(), nn.Dense(2))
    rules = [Rule(Constant(1), index=1), Rule(Constant(2), layer="product", index=1)]
    report = initialize(net, Scheme([*rules, Rule(Constant(3), layer="dense")]), randn(2, 4))
    chosen = [(row.path, row.rule[:6]) for row in report.rows if row.rule.startswith("rule")]
    assert chosen == [("0.weight", "rule 3"), ("2.w", "rule 2"), ("4.weight", "rule 1")]


FORMULAS = {
    "gelu": lambda F, h: 0.5 * h * (1 + F.tanh(0.79788 * (h + 0.044715 * h**3))),
    "hard_swish": lambda F, h: h * F.clip(h + 3, 0, 6) / 6,
    "relu": lambda F, h: F.maximum(h, F.zeros_like(h)),
    "formula": lambda F, h: 1.7159 * F.sin(F.arctan(h)),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_any_elementwise_formula_is_an_activation(name):
    def make():
        hidden = (chain(nn.Dense(64), nn.HybridLambda(FORMULAS[name])) for _ in range(25))
        return chain(*hidden, nn.Dense(10))

    assert held_out_loss(make) < 0.5
    net = make()[:1]
    net.initialize()
    assert [(x.kind, x.grad_std > 0) for x in record(net, randn(4, 3)).layers] == [
        ("dense", True),
        (name, True),
    ]


def test_attention_has_an_entropy():
    net, tokens = Transformer(1, True), np.arange(32).reshape(4, 8) % 10
    entropies = []
    for sigma in (1e-3, 3):
        initialize(net, mxinit.Normal(sigma), tokens, force=True)
        entropies += [x.entropy for x in record(net, tokens).layers if x.kind == "softmax"]
    assert entropies == pytest.approx([1, 0], abs=0.1)


def test_fixed_statistics_do_not_normalize():
    net, x = (
        chain(nn.Dense(64), nn.BatchNorm(use_global_stats=True), nn.Dense(2)),
        randn(64, 9) * 99,
    )
    fixed(net, x)
    assert net[:2](x).asnumpy().std() == pytest.approx(1, rel=0.2)


@pytest.mark.skipif(not hasattr(nn, "BatchNormReLU"), reason="needs MXNet 1.8")
def test_every_branch_wakes_and_deliberate_zeros_inside_one_stay():
    def branch():
        deformed = gluon.contrib.cnn.DeformableConvolution(4, (3, 3), padding=(1, 1))
        return chain(deformed, nn.BatchNormReLU(), kind=Residual)

    net, x = chain(*(branch() for _ in range(12)), nn.Dense(2)), randn(4, 4, 5, 5)
    fixed(net, x)
    assert all(p.grad_norm for p in record(net, x).params if p.path.endswith("gamma"))
    assert not any(values.any() for path, values in weights(net).items() if "offset" in path)


def test_deliberate_own_initializers_stay_and_the_unknown_is_named():
    class Gate(nn.HybridBlock):
        def __init__(self):
            super().__init__()
            self.knob = self.params.get("knob", shape=(1,), init=mx.init.Uniform(0.3))

        def hybrid_forward(self, F, h, knob):
            return F.broadcast_add(h, F.sin(knob))

    up = nn.Conv2DTranspose(2, 4, 2, 1, weight_initializer=mxinit.Bilinear())
    net = chain(nn.Conv2D(2, 1), up, Gate(), nn.Dense(3, bias_initializer=Constant(-4.6)))
    said = " ".join(str(fixed(net, randn(8, 2, 3, 3))).split())
    assert (weights(net)["3.bias"] == np.float32(-4.6)).all()
    assert weights(net)["1.weight"].max() == 0.5625
    assert "default: 2.knob" in said and "0.weight: " in said
    fixed(net, randn(8, 2, 3, 3), label=randn(8, 3) + 90, loss=gluon.loss.L2Loss())
    assert weights(net)["3.bias"] == pytest.approx(90, abs=1)


def test_an_unrolled_cell_is_recurrent_and_no_table():
    net, x = Unrolled(gluon.rnn.LSTMCell(8), 4), randn(16, 4, 3)
    fixed(net, x)
    mxinit.calibrate(net, x)
    gate = weights(net)["cell.h2h_weight"][:8]
    np.testing.assert_allclose(gate @ gate.T, np.eye(8), atol=1e-5)


def test_a_batch_without_a_positive_is_no_proof_that_there_are_none():
    net, task = dense(1, 1), {"label": np.zeros(64), "loss": gluon.loss.SigmoidBCELoss()}
    fixed(net, randn(64, 5), **task)
    assert weights(net)["1.bias"] == pytest.approx(-np.log(64), abs=0.3)
    initialize(net, mxinit.Xavier(), force=True)
    assert mxinit.diagnose(net, randn(64, 5), **task).findings == ()


def test_no_gain_papers_over_a_lost_signal():
    net, x = chain(nn.Dense(8), nn.HybridLambda(lambda F, h: h * 1e-8), nn.Dense(2)), randn(9, 4)
    assert "signal is lost before 2.weight" in str(fixed(net, x))
    assert weights(net)["2.weight"].std() < 1


@pytest.mark.parametrize("tied", [False, True])
def test_a_table_matches_the_embedding_that_it_is_added_to(tied, tmp_path):
    class Tokens(nn.HybridBlock):
        def __init__(self):
            super().__init__()
            self.words, self.places = nn.Embedding(50, 64), self.params.get("places", shape=(9, 64))
            self.out = nn.Dense(50, flatten=False, params=self.words.params if tied else None)

        def hybrid_forward(self, F, ids, places):
            return self.out(F.broadcast_add(self.words(ids) * 4, F.expand_dims(places, 0)))

    net, ids = Tokens(), mx.nd.arange(45).reshape(5, 9)
    scheme = fixed(net, ids)
    assert weights(net)["places"].std() == pytest.approx(
        4 * weights(net)["words.weight"].std(), 0.1
    )
    report = initialize(imported(export(net, ids, tmp_path)[0]), scheme, ids)
    assert all(row.rule.startswith("rule") for row in report.rows if len(row.shape) > 1)


@pytest.mark.parametrize(
    ("loss", "label", "best"),
    [
        (gluon.loss.L2Loss(), lambda r: r.randn(400, 2) * 50 + [2e5, -900], [2e5, -900]),
        (gluon.loss.L1Loss(), lambda r: r.lognormal(4, 1, (400, 2)), [55, 55]),
        (gluon.loss.PoissonNLLLoss(), lambda r: r.poisson(20, (400, 2)), [3, 3]),
        (gluon.loss.SigmoidBCELoss(), lambda r: r.rand(400, 2) < 0.05, [-2.94, -2.94]),
    ],
)
def test_the_output_starts_at_the_best_constant(loss, label, best):
    net = dense(1, 2)
    fixed(net, randn(400, 5), label=label(np.random.RandomState(0)), loss=loss)
    assert weights(net)["1.bias"] == pytest.approx(best, rel=0.1)


def test_a_class_that_the_batch_lacks_is_not_ruled_out():
    net, label = dense(1, 10), np.arange(200) % 3 * (np.arange(200) % 2)
    fixed(net, randn(200, 5), label=label, loss=gluon.loss.SoftmaxCELoss())
    bias = weights(net)["1.bias"]
    assert bias[0] - bias[1] == pytest.approx(np.log(4), abs=0.2) and np.ptp(bias) < 9


@pytest.mark.parametrize("name", ["prices, Adam", "Module, impedance"])
def test_a_regression_in_real_units_learns(name):
    work = WORKLOADS[name]
    model, (data, task) = work.make(), work.task()
    scheme = fixed(model, *data, **task)
    assert len(scheme.dumps()) < 1200 and json.loads(scheme.dumps())
    assert work.train(model, 0.001)[0] < 0.1 * work.constant_loss()


@pytest.mark.parametrize("route", ["known", "deferred", "module"])
def test_standardized_centres_each_feature_on_every_route(route):
    x = randn(500, 3) * mx.nd.array([0.01, 1, 99]) + 30
    init = mxinit.Standardized(mxinit.Orthogonal(), 30, [0.01, 1, 99])
    scheme, layer = (
        Scheme([Rule(init), Rule(init, role="bias")]),
        nn.Dense(3, in_units=3 * (route == "known")),
    )
    if route == "module":
        module = mx.mod.Module(layer(mx.sym.var("data")), label_names=None)
        module.bind([("data", x.shape)])
        module.init_params(scheme)
        output = module.predict(x).asnumpy()
    else:
        layer.initialize(scheme)
        output = layer(x).asnumpy()
    np.testing.assert_allclose([output.mean(axis=0), output.std(axis=0) - 1], 0, atol=0.15)


def test_an_initializer_that_a_symbol_holds_only_as_a_repr_is_no_own_initializer():
    data = mx.sym.var("data")
    out = mx.sym.FullyConnected(data, num_hidden=64, name="fc", attr={"__init__": mx.init.Xavier()})
    net, x = gluon.SymbolBlock(out, data), randn(32, 64)
    for init in (mxinit.Kaiming(gain=1), suggest(net, x)):
        initialize(net, init, x, seed=0, force=True)
        assert net.params["fc_weight"].data().asnumpy().std() == pytest.approx(1 / 8, rel=0.1)


@pytest.mark.parametrize("scale", [0.01, 0.3, 1, 3])
def test_a_loop_that_runs_as_often_as_the_values_say(scale):
    class Doubling(gluon.Block):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Dense(8), nn.Dense(2)

        def forward(self, x):
            h = self.first(x)
            while h.abs().mean().asscalar() < 4:
                h = h * 2
            return self.last(h)

    net, x, y = Doubling(), randn(64, 16) * scale, randn(64, 2) + 50
    initialize(net, suggest(net, x, label=y, loss=gluon.loss.L2Loss()), x, seed=0)
    assert net.last.bias.data().asnumpy() == pytest.approx(50, abs=1)

import json

import mxinit
from mxinit import MxinitError, record

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn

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


def column(trace, statistic):
    return [getattr(layer, statistic) for layer in trace.layers]


def ready(net, init=None):
    net.initialize(init or mxinit.Kaiming())
    return net


def test_statistics_and_gradients_are_those_of_numpy(array):
    net = ready(mxinit.MLP([7], 3, "tanh"), mxinit.Normal(1))
    x, y = np.random.randn(50, 5), np.random.randn(50, 3)
    trace = record(net, array(x), label=array(y), loss=lambda out, y: ((out - y) ** 2).sum() / 2)
    first, second = (weights(net)[k] for k in ("hidden.0.weight", "output.weight"))
    z = x @ first.T
    values = [z, np.tanh(z), np.tanh(z) @ second.T]
    upper = (values[2] - y) @ second
    gradients = [upper * (1 - values[1] ** 2), upper, values[2] - y]
    assert column(trace, "kind") == ["dense", "tanh", "dense"]
    for layer, value, gradient in zip(trace.layers, values, gradients):
        expected = [value.mean(), value.std(), value.var(axis=0).mean() ** 0.5, gradient.std()]
        measured = [layer.mean, layer.std, layer.signal, layer.grad_std]
        np.testing.assert_allclose(measured, expected, rtol=1e-4)
        assert np.array_equal(layer.histogram.counts, np.histogram(value, 30)[0])
    assert trace[1].saturated == np.mean(np.abs(values[1]) > 0.98)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_scales_whose_squares_leave_float32(scale):
    x = np.random.randn(40, 6)
    trace = record(ready(nn.Dense(6), mxinit.Identity(scale)), x)
    assert trace[0].std == pytest.approx(x.std() * scale, rel=1e-4, abs=0)


def test_a_dead_unit_of_a_convolution_is_a_channel():
    bias = mxinit.Constant([-99, 0, 0, 0])
    net = ready(nn.Conv2D(4, 3, activation="relu", bias_initializer=bias))
    assert column(record(net, randn(5, 2, 6, 6)), "dead") == [0, 0.25]


def test_every_form_of_a_net_gives_the_same_trace(tmp_path):
    net, x = ready(small_cnn()), randn(8, 3, 6, 6)
    traces = [record(net, x)]
    files = export(net, x, tmp_path)
    module = mx.mod.Module.load(str(tmp_path / "net"), 0, label_names=[])
    module.bind([("data", (2, 3, 6, 6))], for_training=False)
    traces += [
        record(model, x) for model in (net, imported(*files), module, sequence(imported(*files)))
    ]
    assert column(traces[0], "kind") == ["conv", "norm", "relu", "dense", "tanh", "dense"]
    assert traces[0][1].std == pytest.approx(1, abs=0.01)  # the batch's statistics
    for trace in traces[1:]:
        assert column(trace, "name") == column(traces[0], "name")
        for statistic in ("std", "grad_std"):
            np.testing.assert_allclose(
                column(trace, statistic), column(traces[0], statistic), rtol=1e-4
            )


def test_large_layers_and_weights_that_inference_has_rearranged():
    net = ready(sequence(nn.Conv2D(16, 1, activation="relu"), nn.Conv2DTranspose(16, 1)))
    x = randn(4, 8, 128, 128)
    out = net(x).asnumpy()
    trace = record(net, x, loss=lambda out: out.square() / 2)
    assert (trace[2].std, trace[2].grad_std) == pytest.approx((out.std(), out.std()), rel=1e-3)
    assert trace[0].grad_std > 0


def test_resnet18_shows_its_functional_relus_too():
    net = ready(gluon.model_zoo.vision.resnet18_v1())
    net.hybridize(static_alloc=True, static_shape=True)
    x = randn(4, 3, 32, 32)
    net(x)
    trace = record(net, x)
    assert column(trace, "kind").count("relu") == 17
    assert len(set(column(trace, "name"))) == len(trace.layers)
    assert min(column(trace, "grad_std")) > 0


class TwoByTwo(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.right, self.left = nn.Dense(5), nn.Dense(3)

    def hybrid_forward(self, F, a, b):
        return self.left(a), [F.sigmoid(self.right(b))]


def test_several_inputs_and_outputs_in_call_order():
    trace = record(ready(TwoByTwo()), randn(6, 2), randn(6, 4))
    assert column(trace, "shape") == [(6, 3), (6, 5), (6, 5)]
    assert min(column(trace, "grad_std")) > 0


def test_an_lstm_that_is_used_through_its_final_state():
    class Last(gluon.Block):
        def __init__(self):
            super().__init__()
            self.lstm = gluon.rnn.LSTM(6, 2, layout="NTC", dropout=0.5)

        def forward(self, x):
            return self.lstm(x, self.lstm.begin_state(len(x)))[1][0]

    (layer,) = record(ready(Last()), randn(4, 9, 3)).layers
    assert (layer.kind, layer.shape) == ("rnn", (9, 4, 6))
    assert layer.grad_std > 0.5


def test_a_module_uses_its_loss_layer_when_given_a_label():
    module, x, y = bound(small_symbol()), randn(8, 20), mx.nd.zeros(8)
    module.init_params(mxinit.Constant(0))
    assert record(module, x, label=y)["fc2"].grad_std == pytest.approx(
        np.std([-0.75, 0.25, 0.25, 0.25])
    )
    assert record(module, x)["fc2"].grad_std == pytest.approx(1, abs=0.3)


class Restless(gluon.Block):
    """Draws noise, changes its input in place, and keeps state."""

    def __init__(self):
        super().__init__()
        self.body, self.calls = small_cnn(), 0
        self.seen = self.params.get("seen", shape=(1,), init="zeros", grad_req="null")

    def forward(self, x):
        self.calls += 1
        x /= 2
        with mx.autograd.pause():
            self.seen.set_data(self.seen.data() + 1)
        noise = mx.nd.random.normal(shape=x.shape) + mx.nd.random.uniform(x * 0, x * 0 + 1)
        return self.body(x + noise)


def test_leaves_the_model_the_data_and_the_generator_as_they_were():
    net, x, hooked = ready(Restless()), mx.nd.ones((4, 3, 6, 6)), []
    with mx.autograd.record():
        net(x.copy()).backward()
    mx.nd.waitall()  # MXNet 1.7 does not wait for running statistics
    net.register_forward_hook(lambda *args: hooked.append(args))
    before, gradient = weights(net), net.body[0].weight.grad().asnumpy()
    mx.random.seed(5)
    expected = mx.nd.random.uniform().asscalar()
    mx.random.seed(5)
    assert record(net, x)[0].signal > 0.5
    assert mx.nd.random.uniform().asscalar() == expected
    assert same(weights(net), before) and net.calls == 1 and not hooked
    assert np.array_equal(net.body[0].weight.grad().asnumpy(), gradient)
    assert (x.asnumpy() == 1).all()


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_other_dtypes(dtype):
    net = ready(mxinit.MLP([50], dtype=dtype))
    assert record(net, np.random.randn(99, 40))[0].std == pytest.approx(2**0.5, rel=0.1)
    assert net.hidden[0].weight.data().dtype == np.dtype(dtype)


def test_one_sample_has_no_signal():
    assert column(record(ready(mxinit.MLP([4])), randn(1, 3)), "signal") == [None, None]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: record(nn.Dense(2), randn(2, 2)), "initialize the model first"),
        (lambda: record(ready(nn.Dense(2))), "pass a batch"),
        (lambda: record(ready(nn.Dense(2)), np.zeros((0, 3))), "pass a batch"),
        (lambda: record(ready(nn.Dense(2, in_units=3)), randn(2, 4)), r"data of shape \(2, 4\)"),
        (lambda: record(ready(nn.Conv2D(2, 3)), randn(2, 4)), r"data of shape \(2, 4\)"),
        (lambda: record(nn.Flatten(), randn(2, 2)), "called no layer"),
        (lambda: record(small_symbol(), randn(2, 2)), "not Symbol"),
        (lambda: record(mx.mod.Module(small_symbol()), randn(2, 2)), "not bound"),
        (lambda: record(bound(small_symbol()), randn(2, 20)), "init_params"),
        (
            lambda: record(ready(nn.Dense(2)), randn(2, 2), loss=gluon.loss.L2Loss()),
            "without a label",
        ),
    ],
)
def test_never_comes_back_empty(call, message):
    with pytest.raises(MxinitError, match=message):
        call()


def test_rrelu_is_refused_before_it_crashes_mxnet():
    def rrelu(F, x):
        return F.LeakyReLU(x, act_type="rrelu")[0]

    module = bound(rrelu(mx.sym, mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2)))
    module.init_params()
    for model in (module, ready(sequence(nn.Dense(2), nn.HybridLambda(rrelu)))):
        with pytest.raises(MxinitError, match="'rrelu' in training mode"):
            record(model, randn(8, 20))


def test_prints_and_serializes_with_names_as_text():
    trace = record(ready(nn.Dense(2, prefix="<b>_")), np.full((3, 2), np.nan))
    assert "<b>" in str(trace)
    assert "&lt;b&gt;" in trace._repr_html_() and "<b>" not in trace._repr_html_()
    assert json.loads(json.dumps(trace.to_dict(), allow_nan=False))["layers"][0]["std"] is None


def test_a_large_gradient_in_a_blocked_layout_is_the_true_one():
    net, x = nn.HybridSequential(), mx.nd.random.normal(shape=(12, 16, 224, 224))
    net.add(nn.Conv2D(16, 1), nn.Conv2D(16, 3, padding=1), nn.Conv2D(16, 1), nn.GlobalAvgPool2D())
    net.initialize(mxinit.Kaiming())
    trace = record(net, x, loss=lambda out: out.square().mean())
    hidden = net[0](x)
    hidden.attach_grad()
    with mx.autograd.record():
        error = net[3](net[2](net[1](hidden))).square().mean()
    error.backward()
    expected = hidden.grad.asnumpy().std(dtype=float)
    assert trace.layers[0].grad_std == pytest.approx(expected, rel=1e-3, abs=0)


def test_layers_have_the_names_that_the_user_wrote():
    class Layer(gluon.Block):
        def __init__(self):
            super().__init__()
            self.query, self.cell = nn.Dense(4, "relu", flatten=False), gluon.rnn.RNNCell(4)

        def forward(self, x):
            return mx.nd.tanh(self.cell.unroll(1, self.query(x), merge_outputs=True)[0] * 3)

    net = gluon.nn.Sequential()
    net.encoder = nn.Sequential()
    net.encoder.add(Layer(), Layer())
    net.initialize()
    trace = mxinit.record(net, mx.nd.random.randn(8, 1, 4))
    names = [layer.name for layer in trace.layers]
    assert names[:3] == ["encoder.0.query", "encoder.0.query.relu", "encoder.0.cell.i2h"]
    assert names[-1] == "encoder.1.tanh"
    assert trace[net.encoder[1].query.name] is trace["encoder.1.query"]


@pytest.mark.parametrize("writes", [None, "operator", "view", "set_data", "attribute"])
def test_a_large_table_is_left_alone_and_its_sparse_gradient_is_exact(writes):
    class Net(gluon.Block):
        def __init__(self):
            super().__init__()
            self.words, self.counts = nn.Embedding(40_000, 8, sparse_grad=True), np.zeros(300_000)

        def forward(self, x):
            with mx.autograd.pause():
                table = self.words.weight.data()
                if writes == "operator":
                    table *= 1.5
                elif writes == "view":
                    table[0][:] = 0
                elif writes == "set_data":
                    self.words.weight.set_data(table * 2)
                elif writes == "attribute":
                    self.counts[0] += 1
            return self.words(x)

    net = Net()
    net.initialize()
    before = net.words.weight.data().asnumpy()
    (param,) = mxinit.record(net, mx.nd.array([3, 9, 9]), loss=lambda out: out.sum(axis=1)).params
    assert (net.words.weight.data().asnumpy() == before).all() and not net.counts.any()
    gradient = np.zeros_like(before, float)
    gradient[[3, 9]] = [[1], [2]]
    assert param.grad_std == pytest.approx(gradient.std())
    assert param.grad_norm == pytest.approx(np.linalg.norm(gradient))

import mxinit
from mxinit import presets

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn
from scipy import stats

from tests.helpers import bound, randn, sequence, weights

# A Gluon layer, its twin in torch.nn, an input shape, and the f of U(±1/√f).
TWINS = {
    "dense": (lambda: nn.Dense(400), lambda t: t.Linear(30, 400), (2, 30), 30),
    "conv": (
        lambda: nn.Conv2D(400, 3, 2, groups=2),
        lambda t: t.Conv2d(8, 400, 3, 2, groups=2),
        (1, 8, 5, 5),
        36,
    ),
    "deconv": (
        lambda: nn.Conv1DTranspose(400, 4, 2),
        lambda t: t.ConvTranspose1d(8, 400, 4, 2),
        (1, 8, 5),
        1600,
    ),
    "lstm": (
        lambda: gluon.rnn.LSTM(100, 2, bidirectional=True),
        lambda t: t.LSTM(7, 100, 2, bidirectional=True),
        (2, 1, 7),
        100,
    ),
    "gru": (lambda: gluon.rnn.GRU(100), lambda t: t.GRU(7, 100), (2, 1, 7), 100),
    "embedding": (lambda: nn.Embedding(50, 40), lambda t: t.Embedding(50, 40), (2,), None),
    "norm": (nn.BatchNorm, lambda t: t.BatchNorm1d(5), (2, 5), None),
    "prelu": (nn.PReLU, lambda t: t.PReLU(), (2, 5), None),
}


@pytest.mark.parametrize("kind", TWINS)
def test_pytorch_preset_against_real_pytorch(kind):
    torch = pytest.importorskip("torch")
    make, make_twin, shape, _ = TWINS[kind]
    torch.manual_seed(0)
    layer, twin = make(), make_twin(torch.nn)
    mxinit.initialize(layer, presets.pytorch(), randn(*shape), seed=0)
    theirs = [v.numpy() for k, v in twin.state_dict().items() if "num_batches" not in k]
    ours = [param.data().asnumpy() for param in layer.collect_params().values()]
    assert [a.shape for a in ours] == [b.shape for b in theirs]
    for a, b in zip(ours, theirs):
        assert stats.ks_2samp(a.ravel(), b.ravel()).pvalue > 1e-3
        assert np.abs(a).max() == pytest.approx(
            np.abs(b).max(), rel=0.3 if kind == "embedding" else 0.03
        )


@pytest.mark.parametrize("hybridize", [False, True])
@pytest.mark.parametrize("kind", ["dense", "conv", "deconv", "lstm"])
def test_pytorch_bounds_hold_with_deferred_shapes(kind, hybridize):
    make, _, shape, fan = TWINS[kind]
    net, x = sequence(make()), randn(*shape)
    net.initialize(presets.pytorch().bind(net, seed=0))
    net.hybridize(hybridize)
    first = net(x).asnumpy()
    for values in weights(net).values():
        assert 0.97 < np.abs(values).max() * fan**0.5 <= 1
    twin = sequence(make())
    mxinit.initialize(twin, presets.pytorch(), x, seed=0)
    np.testing.assert_allclose(first, twin(x).asnumpy(), atol=1e-6)


KERAS_TWINS = {
    "dense": (lambda: nn.Dense(400), lambda k: k.Dense(400), (2, 30)),
    "conv": (lambda: nn.Conv1D(90, 3, 2), lambda k: k.Conv1D(90, 3, 2), (1, 8, 8)),
    "grouped": (lambda: nn.Conv1D(90, 3, groups=2), lambda k: k.Conv1D(90, 3, groups=2), (1, 8, 8)),
    "depthwise": (
        lambda: nn.Conv2D(128, 3, groups=64),
        lambda k: k.DepthwiseConv2D(3, depth_multiplier=2),
        (1, 64, 4, 64),
    ),
    "deconv": (lambda: nn.Conv1DTranspose(90, 4, 2), lambda k: k.Conv1DTranspose(90, 4), (1, 8, 8)),
    "lstm": (lambda: gluon.rnn.LSTM(50), lambda k: k.LSTM(50), (2, 1, 7)),
    "gru": (lambda: gluon.rnn.GRU(50), lambda k: k.GRU(50), (2, 1, 7)),
    "embedding": (lambda: nn.Embedding(50, 40), lambda k: k.Embedding(50, 40), (2,)),
    "norm": (nn.BatchNorm, lambda k: k.BatchNormalization(), (2, 5)),
}


@pytest.mark.parametrize("kind", KERAS_TWINS)
def test_keras_preset_against_real_keras(kind, monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    keras = pytest.importorskip("keras")
    make, make_twin, shape = KERAS_TWINS[kind]
    keras.utils.set_random_seed(0)
    layer, twin = make(), make_twin(keras.layers)
    twin.build(shape)
    mxinit.initialize(layer, presets.keras(), randn(*shape), seed=0)
    ours = [param.data().asnumpy() for param in layer.collect_params().values()]
    for a, b in zip(ours, twin.get_weights()):
        assert stats.ks_2samp(a.ravel(), b.ravel()).pvalue > 1e-3
        assert a.std() == pytest.approx(b.std(), rel=0.06)


def test_the_presets_on_a_dot_weight_and_a_sparse_embedding():
    module = bound(mx.sym.dot(mx.sym.var("data"), mx.sym.var("w", shape=(20, 400))))
    module.init_params(presets.pytorch())
    assert weights(module)["w"].max() == pytest.approx(20**-0.5, rel=0.01)
    for preset, std in ((presets.pytorch(), 1), (presets.keras(), 0.05 / 3**0.5)):
        layer = gluon.contrib.nn.SparseEmbedding(90, 40)
        layer.initialize(preset)
        gluon.Trainer(layer.collect_params(), "sgd")
        assert layer(mx.nd.arange(90)).asnumpy().std() == pytest.approx(std, rel=0.05)


def test_keras_preset():
    net = sequence(
        nn.Embedding(99, 30), gluon.rnn.LSTM(20), gluon.rnn.GRU(6), nn.Conv1D(50, 2, 2), nn.Dense(7)
    )
    mxinit.initialize(net, presets.keras(), np.zeros((2, 40)))
    values = weights(net)
    bounds = {
        "0.weight": 0.05,
        "1._unfused.0.i2h_weight": (6 / (30 + 80)) ** 0.5,
        "3.weight": (6 / (2 * 40 + 2 * 50)) ** 0.5,
        "4.weight": (6 / (150 + 7)) ** 0.5,
    }
    for path, limit in bounds.items():
        assert 0.98 * limit < np.abs(values[path]).max() <= limit
    recurrent = values["1._unfused.0.h2h_weight"]
    np.testing.assert_allclose(recurrent.T @ recurrent, np.eye(20), atol=1e-5)
    assert values["1._unfused.0.i2h_bias"].tolist() == [0] * 20 + [1] * 20 + [0] * 40
    assert sum(array.sum() for path, array in values.items() if "bias" in path) == 20


@pytest.mark.parametrize("preset", [mxinit.presets.pytorch, mxinit.presets.keras])
def test_an_upsampling_kernel_stays_bilinear(preset):
    settings = {"scale": 2, "sample_type": "bilinear", "num_filter": 3, "num_args": 2}
    up = mx.sym.UpSampling(mx.sym.var("data"), mx.sym.var("up_weight"), **settings)
    module, ones = mx.mod.Module(up, label_names=[]), mx.nd.ones((1, 3, 4, 4))
    module.bind([("data", ones.shape)])
    module.init_params(preset())
    module.forward(mx.io.DataBatch([ones]), is_train=False)
    layer = mx.gluon.nn.Conv2DTranspose(
        3, 4, 2, 1, groups=3, use_bias=False, weight_initializer="bilinear"
    )
    layer.initialize(preset())
    for output in (module.get_outputs()[0], layer(ones)):
        np.testing.assert_allclose(output.asnumpy()[..., 1:-1, 1:-1], 1, atol=1e-5)

"""A net starts from a checkpoint, also if it has changed since."""

import gc
from pathlib import Path

import mxinit
from mxinit import Constant, Kaiming, MxinitError, Normal, Pretrained, Rule, Scheme, initialize
from mxinit.checkpoint import Checkpoint

import mxnet as mx
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from mxnet import gluon
from mxnet.gluon import nn
from safetensors.numpy import save_file

from benchmarks.workloads.nets import Residual, chain
from tests.helpers import bound, export, randn, same, small_cnn, small_symbol, weights

X = np.random.RandomState(0).randn(8, 3, 6, 6).astype("float32")
# Every role gets values that its default would not have.
RANDOM = Scheme(
    [
        *(Rule(Normal(0.3), role=role) for role in ("bias", "beta", "running_mean")),
        *(Rule(mxinit.Uniform.between(0.5, 1.5), role=role) for role in ("gamma", "running_var")),
    ],
    mxinit.LeCun(),
)
LARGER = Pretrained("old.params", default=mxinit.LeCun(), resize=True)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(net, x=X, file="old.params"):
    initialize(net, RANDOM, x)
    net.save_parameters(file)
    return net


@pytest.mark.parametrize("route", ["initialize", "net", "text", "rule", "bound", "block"])
def test_every_route_loads_every_role_and_holds_no_file_afterwards(route, array):
    old, net, init = saved(small_cnn(), array(X)), small_cnn(), Pretrained(Path("old.params"))
    gc.collect()
    gc.disable()
    if route == "initialize":
        assert {row.rule for row in initialize(net, init, array(X)).rows} == {"loaded"}
    elif route == "block":
        for block in net:
            block.initialize(init)
    else:
        scheme = Scheme([Rule(init, path="*")])
        routes = {"net": init, "text": init.dumps(), "rule": scheme, "bound": scheme.bind(net)}
        net.initialize(routes[route])
    net(array(X))
    held = [x for x in gc.get_objects() if type(x) is Checkpoint and x._arrays]
    gc.enable()
    assert same(weights(net), weights(old)) and not held


def test_the_file_is_read_once_though_shapes_are_deferred():
    old, net = saved(small_cnn()), small_cnn()
    net.initialize(Pretrained("old.params"))
    Path("old.params").unlink()
    net(mx.nd.array(X))
    assert same(weights(net), weights(old))


def test_a_module_fits_from_its_checkpoint_and_an_export_goes_by_name(tmp_path):
    old = bound(small_symbol())
    old.init_params(RANDOM)
    old.save_checkpoint("old", 0)
    module, data = mx.mod.Module(small_symbol()), mx.io.NDArrayIter(randn(8, 20), np.zeros(8), 8)
    module.fit(data, num_epoch=0, initializer=Pretrained("old-0000.params"))
    assert same(weights(module), weights(old))

    net, twin = (mxinit.MLP([4], 2, prefix="net_") for _ in range(2))
    initialize(twin, Pretrained(export(saved(net), mx.nd.array(X), tmp_path)[1]), X)
    assert same(weights(twin), weights(net))


def test_a_fused_recurrent_vector_is_loaded_whole():
    def module():
        cell = mx.rnn.FusedRNNCell(4, prefix="rnn_")
        return bound(
            cell.unroll(3, mx.sym.var("data"), layout="TNC", merge_outputs=True)[0], (3, 2, 5)
        )

    old, new = module(), module()
    old.init_params(mx.init.Normal(1))
    old.save_params("old.params")
    new.init_params(Pretrained("old.params"))
    assert same(weights(new), weights(old))


def test_pytorchs_names_and_types():
    arrays = {"fc.weight": np.ones((4, 6), "float16"), "bn.weight": np.full(4, 2.0)}
    arrays.update({f"bn.{key}": np.full(4, 3.0) for key in ("bias", "running_mean", "running_var")})
    save_file({**arrays, "bn.num_batches_tracked": np.array(7)}, "model.safetensors")
    net = chain(nn.Dense(4, use_bias=False), nn.BatchNorm())
    report = initialize(
        net, Pretrained("model.safetensors", rename={"fc": "0", "bn": "1"}), randn(2, 6)
    )
    assert [x.mean() for x in weights(net).values()] == [1, 2, 3, 3, 3]
    assert "1.num_batches_tracked" in str(report)


def test_bfloat16():
    header = b'{"weight":{"dtype":"BF16","shape":[1,2],"data_offsets":[0,4]}}'
    Path("a.safetensors").write_bytes(
        len(header).to_bytes(8, "little") + header + b"\xc0\x3f\x00\xc0"
    )
    layer = nn.Dense(1, use_bias=False, in_units=2)
    layer.initialize(Pretrained("a.safetensors"))
    assert weights(layer)["weight"].tolist() == [[1.5, -2]]


def test_the_report_and_what_suggest_keeps():
    saved(chain(nn.Dense(6, "relu"), nn.Dense(6, "relu"), nn.Dense(4)))
    net = chain(nn.Dense(6, "relu"), nn.Dense(8, "relu"), nn.Dense(3), nn.Dense(2))
    report = initialize(net, LARGER, X)
    assert [report[f"{i}.bias"].rule for i in range(4)] == ["loaded", "grown", "cut", "new"]
    net = chain(nn.Dense(6, "relu"), nn.Dense(8, "relu"), nn.Dense(3), nn.Dense(2))
    net.initialize(LARGER)
    report = initialize(net, mxinit.suggest(net, X), force=True)
    assert [report[f"{i}.weight"].rule == "kept" for i in range(4)] == [True, True, True, False]


@pytest.mark.parametrize(
    ("hidden", "make", "message"),
    [
        ([4], lambda: Pretrained("absent.params"), "absent.params: No such file"),
        ([4], lambda: Pretrained("cut.params"), "cut.params is damaged"),
        ([4], lambda: Pretrained("cut.safetensors"), "cut.safetensors is damaged"),
        ([4], lambda: Pretrained("other.params", Kaiming()), "other.params has none of.*body.0"),
        ([4, 4], lambda: Pretrained("old.params"), "old.params has no hidden.1.*'hidden.0"),
        ([6], lambda: Pretrained("old.params", Kaiming()), "hidden.0.weight of shape.*resize"),
        ([6], lambda: Pretrained("old.params", Kaiming(), resize=["output.*"]), "hidden.0.*resize"),
        ([6], lambda: Pretrained("old.params", resize=True), "pass default="),
        ([4], lambda: Pretrained("old.params", rename={"output": "hidden.0"}), "two arrays for"),
        (
            [4],
            lambda: Pretrained("huge.params"),
            "huge.params has the value 1e\\+300 in output.bias",
        ),
        ([4], lambda: Pretrained("old.params", rename={"(": ""}), "rename has"),
    ],
)
@pytest.mark.parametrize("route", ["initialize", "net"])
def test_bad_input_changes_nothing(hidden, make, message, route):
    saved(mxinit.MLP([4], 2))
    arrays = mx.nd.load("old.params")
    mx.nd.save(
        "other.params", {k.replace("hidden", "body"): arrays[k] for k in arrays if "hid" in k}
    )
    mx.nd.save("huge.params", {**arrays, "output.bias": mx.nd.array([1e300, 0], dtype="float64")})
    for name in ("cut.params", "cut.safetensors"):
        Path(name).write_bytes(Path("old.params").read_bytes()[:200])
    net = mxinit.MLP(hidden, 2)
    initialize(net, Constant(1), X)
    before = weights(net)
    with pytest.raises(MxinitError, match=message):
        if route == "net":
            net.initialize(make(), force_reinit=True)
        initialize(net, make(), force=True)
    assert same(weights(net), before)


def convolutional(kind, inputs, width, groups):
    if kind == "depthwise":
        return chain(nn.Conv2D(width, 1), nn.Conv2D(width, 3, padding=1, groups=width))
    if kind == "transposed":
        # From 8 channels on, MXNet 1.7's own MKLDNN kernel adds the bias wrongly.
        settings = {"groups": groups, "use_bias": not mx.__version__.startswith("1.7")}
        return nn.Conv2DTranspose(width, 3, padding=1, in_channels=inputs, **settings)
    if kind == "residual":
        branch = nn.Conv2D(2 * width, 1, groups=groups), nn.Activation("tanh"), nn.Conv2D(width, 1)
        return chain(nn.Conv2D(width, 1), chain(*branch, nn.BatchNorm(), kind=Residual))
    norm = [nn.BatchNorm()] if kind == "normalized" else []
    return chain(nn.Conv2D(width, 3, padding=1, groups=groups, use_bias=not norm), *norm)


def assert_starts_as_the_old_function_and_all_of_it_learns(old, new, x, route):
    expected = saved(old, x)(x).asnumpy()
    if route == "net":
        new.initialize(LARGER)
    else:
        initialize(new, LARGER, x)
    np.testing.assert_allclose(new(x).asnumpy()[..., : expected.shape[-1]], expected, atol=1e-4)
    before = weights(new)
    trainer = gluon.Trainer(new.collect_params(), "adam", {"learning_rate": 0.01})
    for _ in range(2 * len(before)):  # each layer of zeros wakes the one before it
        with mx.autograd.record():
            output = new(x)
            loss = (output - randn(*output.shape)).square()
        loss.backward()
        trainer.step(1)
        moved = {path: array != before[path] for path, array in weights(new).items()}
        if isinstance(new[0], nn.Embedding):
            moved["0.weight"] = moved["0.weight"][: int(x.max().asscalar()) + 1]  # the words in use
        if all(moved[path].mean() > 0.99 for path in moved if path.endswith("weight")):
            return
    raise AssertionError({path: array.mean() for path, array in moved.items()})


def layers_of(*kinds):
    layer = st.tuples(
        st.sampled_from(kinds), st.integers(1, 2), st.integers(0, 2), st.integers(1, 2)
    )
    return st.lists(layer, min_size=1, max_size=3)


PROPERTY = settings(
    max_examples=30, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
ROUTES = st.sampled_from(["net", "initialize"])


@PROPERTY
@given(layers_of("plain", "normalized", "transposed", "depthwise", "residual"), ROUTES)
def test_a_wider_convolutional_net(layers, route):
    def make(grows):
        width = 4 + 4 * grows
        blocks = [nn.Conv2D(width, 1)]
        for kind, size, growth, groups in layers:
            inputs, width = width, 4 * (size + growth * grows)
            blocks += [convolutional(kind, inputs, width, groups), nn.Activation("tanh")]
        return chain(*blocks, nn.Dense(2 + grows))

    assert_starts_as_the_old_function_and_all_of_it_learns(
        make(0), make(1), randn(4, 3, 4, 4), route
    )


@PROPERTY
@given(layers_of("dense", "LSTM", "GRU", "RNN"), ROUTES)
def test_a_wider_sequence_model_with_more_words(layers, route):
    def make(grows):
        blocks = [nn.Embedding(6 + 2 * grows, 4 + 3 * grows)]
        for kind, size, growth, depth in layers:
            width = 2 * size + 3 * growth * grows
            if kind == "dense":
                blocks.append(nn.Dense(width, "tanh", flatten=False))
            else:
                extra = {"activation": "tanh"} if kind == "RNN" else {}
                recurrent = getattr(gluon.rnn, kind)
                blocks.append(
                    recurrent(width, depth, layout="NTC", bidirectional=size == 2, **extra)
                )
        return chain(*blocks, nn.Dense(2 + grows, flatten=False))

    old, new, x = make(0), make(1), mx.nd.arange(24).reshape(6, 4) % 6
    assert_starts_as_the_old_function_and_all_of_it_learns(old, new, x, route)


@pytest.mark.parametrize("route", ["net", "initialize"])
@pytest.mark.parametrize(
    "ending", [list, lambda: [nn.BatchNorm()], lambda: [nn.Activation("relu")]]
)
def test_a_deeper_residual_net(ending, route):
    def make(depth, width):
        blocks = (
            chain(nn.Dense(8, "tanh"), nn.Dense(width), *ending(), kind=Residual)
            for _ in range(depth)
        )
        return chain(nn.Dense(width), chain(*blocks), nn.Dense(2))

    assert_starts_as_the_old_function_and_all_of_it_learns(
        make(1, 4), make(3, 6), randn(64, 5), route
    )

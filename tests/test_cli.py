import json
import pickle

import mxinit
from mxinit import cli

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn

from benchmarks.workloads import data, on_digits
from benchmarks.workloads.nets import chain
from tests import nets
from tests.helpers import bound, export, imported, python, small_cnn, small_symbol
from tests.schemes.test_scheme import Masked

MODEL, PARAMS = "net-symbol.json", "net-0000.params"
BATCH = data.digits()[0][:200]
LABELLED = ("--data", "batch.npy", "--label", "labels.npy", "--loss", "softmax_ce")


def held_out_loss(net, rate=0.001):
    return on_digits("plain", None).train(net, rate, 200)[0]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Run the command in a folder that holds an exported 30-layer net and a batch."""
    monkeypatch.chdir(tmp_path)
    net = mxinit.MLP([64] * 30, 10)
    net.initialize()
    export(net, mx.nd.array(BATCH), tmp_path)
    np.save("batch.npy", BATCH)
    np.save("labels.npy", data.digits()[1][:200])

    def command(*arguments, name="check"):
        try:
            code = cli.main([name, *arguments])
        except SystemExit as stop:
            code = stop.code
        return (code, *capsys.readouterr())

    yield command
    mx.npx.reset_np()


def test_explains_a_30_layer_net_and_writes_the_config_that_trains_it(run, tmp_path):
    code, out, _ = run(MODEL, "--data", "batch.npy", "--suggest", "init.json", "--plot", "a.png")
    assert code == 1 and "vanishing_signal" in out
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert run(MODEL, "--data", "batch.npy", "--init", "init.json")[0] == 0
    assert held_out_loss(imported(MODEL, PARAMS)) > 2.2
    for net in (imported(MODEL), mxinit.MLP([64] * 30, 10)):
        mxinit.initialize(net, mxinit.load("init.json"), BATCH, seed=0)
        assert held_out_loss(net) < 0.4


def test_compare_writes_a_config_that_trains_and_its_plot(run, tmp_path):
    settings = ("--momentum", "0.9", "--steps", "1000", "--json")
    code, out, _ = run(MODEL, *LABELLED, *settings, name="compare")
    best, net = json.loads(out)["rows"][0], imported(MODEL)
    assert code == 0 and (tmp_path / "comparison.png").read_bytes().startswith(b"\x89PNG")
    mxinit.initialize(net, mxinit.load("best-init.json"), BATCH)
    assert held_out_loss(net, best["rate"]) < 0.6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (LABELLED[:4], "--label and --loss go together"),
        ((*LABELLED[:5], "l3"), "unknown loss 'l3'"),
        ((*LABELLED[:5], "L2Loss"), "the loss failed"),
        ((*LABELLED, "--label", "few.npy"), "3 labels, but the data has 200"),
        ((*LABELLED, "--out", "labels.npy"), "would overwrite"),
        ((*LABELLED, "--rates", "fast"), "not a list"),
        ((*LABELLED, "--optimizer", "adm"), "Did you mean 'adam'"),
    ],
)
def test_compare_names_bad_input(run, arguments, message):
    np.save("few.npy", np.zeros(3))
    code, out, error = run(MODEL, *arguments, name="compare")
    assert (code, out, error.count("\n")) == (2, "", 1) and message in error


def test_json_and_saved_parameters(run):
    code, out, _ = run(MODEL, "--params", "net-0000.params", "--data", "batch.npy", "--json")
    result = json.loads(out)
    expected = mxinit.record(imported(MODEL, "net-0000.params"), BATCH)
    assert (code, result["ok"]) == (1, False)
    assert [layer["std"] for layer in result["layers"]] == [layer.std for layer in expected.layers]


def test_a_zoo_model(run, tmp_path):
    (tmp_path / "init.json").write_text("mxinit.kaiming")
    assert run("ResNet18_v1", "--shape", "4x3x32x32", "--init", "init.json")[0] == 0


@pytest.mark.parametrize("use_ignore", [True, False])
def test_a_label_that_the_loss_layer_ignores_is_no_fault(run, use_ignore):
    scores = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=10)
    mx.sym.SoftmaxOutput(scores, use_ignore=use_ignore).save("own-symbol.json")
    np.save("labels.npy", data.digits()[1][:200] - 1)
    code, out, _ = run("own-symbol.json", *LABELLED[:4])
    assert (code == 0, "bad_label" not in out) == (use_ignore, use_ignore)


def test_a_module_checkpoint_with_a_loss_layer(run):
    small_symbol().save("fit-symbol.json")
    assert run("fit-symbol.json", "--shape", "(16, 20)")[0] == 0


def test_tokens_for_an_embedding(run, tmp_path):
    net = nets.Transformer()
    mxinit.initialize(net, mxinit.Normal(0.1), nets.tokens())
    export(net, nets.tokens(), tmp_path)
    code, out, _ = run(MODEL, "--shape", "16,6", "--params", "net-0000.params", "--json")
    assert code == 0 and json.loads(out)["layers"][0]["signal"] > 0.08
    np.save("batch.npy", np.full((4, 6), 50))
    assert "holds token 50" in run(MODEL, "--data", "batch.npy")[2]


def test_a_saved_backbone_with_a_config_for_the_head(run, tmp_path):
    saved = mx.nd.load("net-0000.params")
    mx.nd.save("body.params", {k: v for k, v in saved.items() if "dense30" not in k})
    (tmp_path / "head.json").write_text(mxinit.Scheme([mxinit.Rule("ones", index=-1)]).dumps())
    arguments = (MODEL, "--data", "batch.npy", "--params", "body.params", "--json")
    assert "it lacks 2" in run(*arguments)[2]
    first = json.loads(run(*arguments, "--init", "head.json")[1])["layers"][0]
    assert first["std"] == mxinit.record(imported(MODEL, "net-0000.params"), BATCH)[0].std


@pytest.mark.parametrize("head", [None, 7])
def test_suggest_keeps_a_checkpoint_that_lacks_the_head_or_has_another(run, head):
    saved = {k: v + mx.nd.random.normal(0, 0.17, v.shape) for k, v in mx.nd.load(PARAMS).items()}
    body = {name: array for name, array in saved.items() if "dense30" not in name}
    other = {k: v[:head] for k, v in saved.items() if head and k not in body}
    mx.nd.save("body.params", {**body, **other})
    out = run(MODEL, "--data", "batch.npy", "--params", "body.params", "--suggest", "a")[1]
    assert "it has no" in out
    net = imported(MODEL, PARAMS)
    report = mxinit.initialize(net, mxinit.load("a"), BATCH, force=True)
    assert {row.name for row in report.rows if row.rule == "kept"} == {k[4:] for k in body}


@pytest.mark.parametrize("names", [("left", "right"), ("data", "meta")])
def test_several_inputs(run, names):
    a, b = (mx.sym.FullyConnected(mx.sym.var(name), num_hidden=8) for name in names)
    mx.sym.FullyConnected(a + b, num_hidden=2).save("two.json")
    assert ", ".join(names) in run("two.json", "--shape", "8,4")[2]
    assert run("two.json", "--shape", "8,4", "--shape", "8,5")[0] == 0


@pytest.mark.parametrize("form", ["numpy mode", "float64", "lstm"])
def test_other_exports(run, tmp_path, form):
    x = mx.nd.array(BATCH, dtype="float64" if form == "float64" else "float32")
    if form == "numpy mode":
        mx.npx.set_np()
        net, x = small_cnn(), x.as_np_ndarray()
    elif form == "float64":
        net = mxinit.MLP([16], 4, dtype="float64")
    else:
        net, x = chain(gluon.rnn.LSTM(32, layout="NTC"), gluon.nn.Dense(4)), x[:, 0]
    net.initialize()
    export(net, x, tmp_path)
    np.save("batch.npy", x.asnumpy())
    mx.npx.reset_np()
    for extra in ([], ["--params", "net-0000.params"]):
        code, _, error = run(MODEL, "--data", "batch.npy", "--suggest", "fix.json", *extra)
        assert (code, error) == (0, "")


def test_exports_in_half_precision_and_with_constants(run, tmp_path):
    net = chain(nn.HybridLambda(lambda F, x: F.cast(x, "float16")), nn.Dense(3, dtype="float16"))
    net.infer_shape(mx.nd.ones((2, 5)))
    net.initialize()
    net._cached_graph[1].save("half-symbol.json")
    mx.nd.save("half.params", {f"arg:{k}": p.data() for k, p in net.collect_params().items()})
    assert run("half-symbol.json", "--shape", "8,5", "--params", "half.params")[::2] == (0, "")
    amp = mx.sym.FullyConnected(mx.sym.amp_cast(mx.sym.var("data"), "float16"), num_hidden=3)
    mx.sym.amp_cast(amp, "float32").save("amp-symbol.json", remove_amp_cast=False)
    assert run("amp-symbol.json", "--shape", "8,5", "--suggest", "fix.json")[::2] == (0, "")
    masked = Masked()
    masked.initialize()
    export(masked, mx.nd.ones((2, 2)), tmp_path)
    layers = json.loads(run(MODEL, "--shape", "8,2", "--json")[1])["layers"]
    assert layers[-1]["dead"] == 0.5


@pytest.mark.parametrize("kind", [mx.rnn.FusedRNNCell, mx.rnn.LSTMCell, mx.rnn.GRUCell])
def test_a_recurrent_checkpoint_that_was_saved_gate_by_gate(run, kind):
    cell = kind(6)
    symbol = cell.unroll(3, mx.sym.var("data"), merge_outputs=True)[0]
    module = bound(symbol, (8, 3, 5))
    module.init_params(mxinit.Normal(0.5))
    mx.rnn.save_rnn_checkpoint(cell, "rnn", 0, symbol, *module.get_params())
    np.save("batch.npy", np.random.randn(8, 3, 5))
    out = run("rnn-symbol.json", "--data", "batch.npy", "--params", "rnn-0000.params", "--json")[1]
    expected = mxinit.record(module, np.load("batch.npy"))[-1].std
    assert json.loads(out)["layers"][-1]["std"] == pytest.approx(expected)


def test_old_json_is_upgraded_and_what_cannot_run_is_refused(run, tmp_path):
    def checked(text):
        (tmp_path / "m.json").write_text(text)
        return run("m.json", "--shape", "16,20")

    text = small_symbol().tojson()
    old = json.loads(text.replace('"attrs": {\n', '"attr": {\n'))
    assert checked(json.dumps({**old, "attrs": {"mxnet_version": ["int", 1100]}}))[0] == 0
    graph = json.loads(text)
    graph["nodes"][-1]["inputs"][0][1] = 7
    assert "output 7 of fc2" in checked(json.dumps(graph))[2]
    assert (
        "quantized or fused"
        in checked(text.replace("FullyConnected", "_sg_mkldnn_fully_connected"))[2]
    )


def test_check_shows_the_layers_and_says_when_made_up_data_may_be_the_cause(run):
    out = run(MODEL, "--shape", "8,64")[1]
    assert "dense29_relu" in out and "made up" in out and "--label and --loss" in out
    np.save("labels.npy", np.arange(200) % 10 + 1)
    code, out, _ = run(MODEL, *LABELLED)
    assert code == 1 and "bad_label" in out and "--suggest" not in out
    assert "no unit for class 10" in run(MODEL, *LABELLED, name="compare")[2]


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing-symbol.json", "--shape", "2,2"], "No such file"),
        (["resnet18", "--shape", "2,2"], "Did you mean 'resnet18_v"),
        (["net-0000.params", "--shape", "2,2"], "not the JSON of an exported"),
        (["list.json", "--shape", "2,2"], "no nodes and heads"),
        (["empty.json", "--shape", "2,2"], "cannot load this symbol"),
        ([MODEL], "give --data or --shape"),
        ([MODEL, "--shape", "two"], "not a shape"),
        ([MODEL, "--shape", "1,64"], "at least 2 samples"),
        ([MODEL, "--shape", "99999,99999"], "over the limit"),
        ([MODEL, "--shape", "4,9", "--params", "net-0000.params"], "data of shape (4, 9)"),
        ([MODEL, "--shape", "4,9", "--params", "batch.npy"], "is neither MXNet's parameters"),
        ([MODEL, "--shape", "4,9", "--params", "other.params"], "does not hold this model's"),
        ([MODEL, "--shape", "4,9", "--init", "list.json"], "list.json: expected an initializer"),
        ([MODEL, "--data", "objects.npy"], "not a .npy file of plain numbers"),
        ([MODEL, "--data", "pickled.npy"], "not a .npy file of plain numbers"),
        ([MODEL, "--data", "nan.npy"], "NaN or infinity"),
        ([MODEL, "--data", "batch.npy", "--suggest", f"./{MODEL}"], "would overwrite"),
        ([MODEL, "--data", "batch.npy", "--suggest", "link.json"], "would overwrite"),
        ([MODEL, "--data", "batch.npy", "--suggest", "net-0000.params"], "would overwrite"),
        ([MODEL, "--data", "batch.npy", "--plot", "a.txt"], "must end in .png"),
        ([MODEL, "--data", "batch.npy", "--plot", "nowhere/a.png"], "folder does not exist"),
    ],
)
def test_bad_input_is_one_line_and_changes_no_file(run, tmp_path, arguments, message):
    (tmp_path / "list.json").write_text("[]")
    (tmp_path / "empty.json").write_text('{"nodes": [], "heads": [[0, 0, 0]], "attrs": null}')
    (tmp_path / "pickled.npy").write_bytes(pickle.dumps(Trap()))
    (tmp_path / "link.json").symlink_to("batch.npy")
    np.save("objects.npy", np.array([Trap()]))
    np.save("nan.npy", np.full((2, 2), np.nan))
    mx.nd.save("other.params", {"other_weight": mx.nd.ones((2, 2))})
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    code, out, error = run(*arguments)
    assert (code, out, error.count("\n")) == (2, "", 1) and message in error
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_an_interrupt_leaves_no_half_written_file(run, tmp_path, monkeypatch):
    def half_save(figure, path):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(mxinit.plot.Figure, "savefig", half_save)
    (tmp_path / "a.png").write_bytes(b"earlier")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert run(MODEL, "--data", "batch.npy", "--plot", "a.png", "--suggest", "b.json")[0] == 130
    assert cli.main(["reproduce", "--out", ".", "variance"]) == 130
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_version():
    assert python("-m", "mxinit", "--version") == f"mxinit {mxinit.__version__}\n"

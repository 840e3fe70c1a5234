import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import mxinit
from mxinit.cli import main
from mxinit.watching.racing import Process

import mxnet as mx
import pytest

HEAD = """
import os, random, shutil, sys, time
import mxinit
import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
mx.random.seed(0), np.random.seed(0), random.seed(0)
x = np.random.RandomState(0).randn(2048, 8).astype("float32")
y = (x[:, 0] + x[:, 1] > 0).astype("float32")
"""
GLUON = """
net = gluon.nn.HybridSequential(prefix="net_")
with net.name_scope():
    net.add(*[gluon.nn.Dense(16, "relu") for _ in range(4)], gluon.nn.Dense(2))
net.initialize(mx.init.Normal(0.01))
# before
trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1, "momentum": 0.9})
for step in range(128):
    trainer.set_learning_rate(0.03)
    rows = slice(step % 64 * 32, step % 64 * 32 + 32)
    with autograd.record():
        loss = gluon.loss.SoftmaxCELoss()(net(mx.nd.array(x[rows])), mx.nd.array(y[rows]))
    loss.backward()
    trainer.step(32)
    # during
net.save_parameters("net.params")
print("done", *sys.argv[1:])
"""
MODULE = """
out = mx.sym.var("data")
for i in range(4):
    out = mx.sym.relu(mx.sym.FullyConnected(out, num_hidden=16, name=f"fc{i}"))
out = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(out, num_hidden=2, name="head"), name="softmax")
options = {"learning_rate": 0.03, "momentum": 0.9}
mx.mod.Module(out).fit(mx.io.NDArrayIter(x, y, 32), num_epoch=2, optimizer_params=options)
"""
GAN = """
maker, judge = gluon.nn.Dense(8), gluon.nn.Dense(1)
maker.initialize(), judge.initialize()
trainers = [gluon.Trainer(net.collect_params(), "sgd") for net in (judge, maker)]
for step in range(128):
    for trainer, sign in zip(trainers, (1, -1)):
        with autograd.record():
            fake = maker(mx.nd.random.randn(32, 4))
            real = judge(mx.nd.array(x[step * 16 : step * 16 + 16])).mean()
            loss = sign * (judge(fake.detach() if sign > 0 else fake).mean() - real)
        loss.backward()
        trainer.step(32)
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(mxinit.__file__).parent.parent))
    Path("kaiming.json").write_text(mxinit.Kaiming().dumps())


def script(body=GLUON, before="", during=""):
    Path("train.py").write_text(HEAD + body.replace("# before", before).replace("# during", during))
    return "train.py"


def weights():
    return {name: x.asnumpy() for name, x in mx.nd.load("net.params").items()}


def test_the_verdict_goes_to_standard_error_and_the_files(capsys):
    words = ["--json", "out.json", "--plot", "out.png", "--tensorboard", "board"]
    assert main(["run", *words, script(), "--steps", "é"]) == 1
    said = capsys.readouterr()
    assert said.out == "done --steps é\n" and "vanishing_signal" in said.err
    verdict = json.loads(Path("out.json").read_text())
    assert not verdict["ok"] and verdict["findings"][0]["kind"] == "vanishing_signal"
    assert Path("out.png").stat().st_size > 10_000 and list(Path("board").glob("events*"))


@pytest.mark.parametrize("body", [GLUON, MODULE], ids=["gluon", "module"])
@pytest.mark.parametrize("init", ["kaiming.json", "suggest"])
def test_a_start_makes_it_learn(body, init, capsys):
    assert main(["run", "--init", init, script(body)]) == 0
    assert float(capsys.readouterr().err.split(" to ")[-1].split(";")[0]) < 0.45


@pytest.mark.parametrize("init", ["kaiming.json", "suggest"])
def test_a_start_keeps_what_the_script_loads(init):
    loaded = mx.nd.random.randn(16, 8)
    mx.nd.save("first.params", {"0.weight": loaded})
    words = [script(before="net.load_parameters('first.params', allow_missing=True)")]
    main(["run", "--init", init, "--rate-factor", "0", *words])
    assert (weights()["0.weight"] == loaded.asnumpy()).all()
    assert weights()["2.weight"].std() > 0.1


def test_the_factor_reaches_a_rate_that_is_set_later():
    main(["run", "--init", "kaiming.json", "--rate-factor", "0.5", script()])
    halved = weights()
    main(["run", "--init", "kaiming.json", script(GLUON.replace("0.03", "0.015"))])
    assert all((x == halved[name]).all() for name, x in weights().items())


def test_steps_cut_it_short(capsys):
    main(["run", "--steps", "5", script(during="print(step)")])
    assert capsys.readouterr().out.split() == list("01234")


@pytest.mark.parametrize(
    ("during", "code"),
    [("1 / (9 - step)", 1), ("sys.exit(7)", 7), ("raise KeyboardInterrupt", 130)],
)
def test_the_exit_code_is_the_scripts_and_the_verdict_still_comes(during, code, capsys):
    assert main(["run", "--init", "kaiming.json", script(during=during)]) == code
    assert "mxinit: train.py" in capsys.readouterr().err


def test_a_rule_that_matches_nothing_stops_it(capsys):
    scheme = mxinit.Scheme([mxinit.Rule(mxinit.Kaiming(), name="typo*")], default=mxinit.Kaiming())
    Path("typo.json").write_text(scheme.dumps())
    assert main(["run", "--init", "typo.json", script()]) == 2
    assert "matches no parameter" in capsys.readouterr().err and not Path("net.params").exists()


def test_a_gan_gets_no_error_and_no_ranking(capsys):
    assert main(["run", script(GAN)]) == 0
    assert main(["compare", "train.py"]) == 2
    assert "cannot rank" in capsys.readouterr().err


def test_compare_prints_a_command_that_trains(capsys):
    words = ["--init", "kaiming.json", "--steps", "500", "--json", script()]
    assert main(["compare", *words]) == 0
    result = json.loads(capsys.readouterr().out)
    assert [row["name"] for row in result["rows"]] == ["kaiming.json", "as it is"]
    assert not Path("net.params").exists()
    assert main(result["command"].split()[1:]) == 0


def test_a_trial_touches_none_of_the_users_files():
    Path("logs").mkdir()
    for name in ("net.params", "logs/old.txt", "log.txt", "best.txt"):
        Path(name).write_text("mine")
    before = """
open("log.txt", "a").write("more"); assert open("log.txt").read() == "minemore"
shutil.rmtree("logs"); os.makedirs("new/deep"); os.replace("log.txt", "best.txt")
np.save("array.npy", x); os.remove("net.params"); os.system("rm best.txt")
net(mx.nd.array(x)); net.save_parameters("new/a.params"); net.load_parameters("new/a.params")
"""
    words = [script(before=before)]
    files = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    process = Process(words, None, 1)
    try:
        process.order(1000)
        while "loss" in (message := process.read(60)):
            pass
    finally:
        process.close()
    assert message == {"code": 0, "failure": ""}
    assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == files


@pytest.mark.parametrize(
    ("during", "words"), [("os.abort()", "crashed"), ("time.sleep(99)", "hangs")]
)
def test_a_trial_that_crashes_or_hangs_says_so(during, words):
    process = Process([script(during=during)], None, 1)
    try:
        process.order(5)
        assert "loss" in process.read(60)
        with pytest.raises(mxinit.MxinitError, match=words):
            process.read(3)
    finally:
        process.close()


def test_ctrl_c_leaves_no_process():
    os.mkfifo("pids")
    pipe = os.open("pids", os.O_RDWR)
    during = f"open('/proc/{os.getpid()}/fd/{pipe}', 'w').write(str(os.getpid())); time.sleep(99)"
    command = subprocess.Popen(
        [sys.executable, "-m", "mxinit", "compare", script(during=during)],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's & ignores it
    )
    trial = int(os.read(pipe, 99))
    command.send_signal(signal.SIGINT)
    assert command.wait(30) == 130
    time.sleep(0.1)
    assert not Path(f"/proc/{trial}").exists()


def test_suggest_under_buckets():
    body = """
cell = mx.rnn.RNNCell(8)
def symbol(length):
    words = mx.sym.Embedding(mx.sym.var("data"), input_dim=9, output_dim=4, name="words")
    out = cell.unroll(length, words, merge_outputs=True)[0]
    out = mx.sym.FullyConnected(out.reshape((-1, 8)), num_hidden=9, name="head")
    label = mx.sym.var("softmax_label").reshape((-1,))
    return mx.sym.SoftmaxOutput(out, label), ["data"], ["softmax_label"]
texts = [list(range(1, 4 + i % 2 * 3)) for i in range(640)]
batches = mx.rnn.BucketSentenceIter(texts, 16, buckets=[3, 6], invalid_label=0)
mx.mod.BucketingModule(symbol, 6).fit(batches, num_epoch=1)
"""
    assert main(["run", "--init", "suggest", script(body)]) == 0

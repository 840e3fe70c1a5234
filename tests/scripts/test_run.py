import json
import subprocess
import sys
from pathlib import Path

import mxinit
from mxinit.cli import main
from mxinit.scripts import trials
from mxinit.scripts.process import Isolation

import mxnet as mx
import pytest

from tests.helpers import python
from tests.scripts.scripts import GAN, GLUON, MODULE, script, weights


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


def test_the_remedy_is_a_line_to_type(capsys):
    main(["run", "--json", "out.json", script()])
    line = capsys.readouterr().err.splitlines()[-1].strip()
    assert line in json.loads(Path("out.json").read_text())["findings"][0]["message"]
    assert main(line.split()[1:]) == 0


def test_a_trial_that_crashes_says_so(capsys):
    assert main(["compare", script(during="os.abort()")]) == 2
    assert "it crashed" in capsys.readouterr().err


def test_a_trial_that_hangs_says_so(monkeypatch):
    monkeypatch.setattr(trials, "_MIN_PATIENCE", 0)
    monkeypatch.setattr(trials, "_PATIENCE", 2)
    hanging = trials.Script([script(during="time.sleep(999)")], Isolation.choose())
    assert hanging.trial(None, 1, 0).losses == []
    with pytest.raises(mxinit.MxinitError, match="hangs"):
        hanging.trial(None, 1, 5)


def test_it_runs_as_under_python():
    Path("folder").mkdir()
    Path("folder/a.py").write_text("""
import atexit, pickle, sys
class State: pass
atexit.register(lambda: print(pickle.dumps(State()), sys.argv, sys.path[0]))
sys.excepthook = lambda kind, error, frames: print("hook", error, frames.tb_lineno)
print(__file__, __name__, __spec__, __package__)
raise ValueError("mine")
""")
    plain, watched = (
        subprocess.run([sys.executable, *words, "folder/a.py", "-x"], capture_output=True)
        for words in ([], ["-m", "mxinit", "run"])
    )
    assert b"hook mine" in plain.stdout
    assert (watched.stdout, watched.returncode) == (plain.stdout, plain.returncode)


def test_nothing_is_added_to_the_scripts_log():
    before = """
import logging
logging.basicConfig(level=logging.DEBUG, filename="log.txt"); logging.info("mine")
sys.stderr = open("errors.txt", "w")
"""
    python(
        "-m", "mxinit", "run", "--init", "kaiming.json", "--plot", "a.png", script(before=before)
    )
    assert Path("log.txt").read_text() == "INFO:root:mine\n"
    assert Path("errors.txt").read_text() == ""


BY_HAND = "[p.set_data(p.data() - 0.001 * p.grad()) for p in net.collect_params().values()]"


@pytest.mark.parametrize(
    "body",
    [
        GLUON.replace("trainer.step(32)", BY_HAND),
        GLUON.replace('"sgd"', '"adadelta"').replace(', "momentum": 0.9', ""),
    ],
    ids=["by hand", "adadelta"],
)
def test_a_factor_that_reaches_no_update_is_refused_at_once(body, capsys):
    assert main(["run", "--rate-factor", "3", script(body, during="print(step)")]) == 2
    said = capsys.readouterr()
    assert "--rate-factor cannot take effect" in said.err and len(said.out.split()) <= 1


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

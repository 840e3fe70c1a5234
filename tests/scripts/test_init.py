"""`--init CONFIG` is the same as passing CONFIG where the script initializes."""

from pathlib import Path

import mxinit
from mxinit import Constant, Kaiming, Keep, Normal, Rule, Scheme
from mxinit.cli import main

import mxnet as mx
import numpy as np
import pytest

from tests.helpers import same
from tests.scripts.scripts import GLUON, MODULE, script, weights

OWN = "mx.init.Normal(0.01)"
SAVED_MODULE = MODULE.replace("mx.mod.Module(out).fit(", "module = mx.mod.Module(out)\nmodule.fit(")
SAVED_MODULE = SAVED_MODULE.replace("num_epoch=2", f"num_epoch=2, initializer={OWN}")
SAVED_MODULE += "module.save_params('net.params')\n"
SCHEME = Scheme([Rule(Normal(0.3), index=-1), Rule(Constant(0.1), role="bias")], Kaiming())
IMPERATIVE = """
class Net(gluon.Block):
    def __init__(self):
        super().__init__()
        self.head, self.body = gluon.nn.Dense(2, in_units=16), gluon.nn.Dense(16, in_units=8)
    def forward(self, x):
        return self.head(self.body(x).relu())
net = Net()
""" + GLUON[GLUON.index("net.initialize") :]


def run(init, path, *options):
    Path("init.json").write_text(init.dumps())
    return main(["run", "--init", "init.json", *options, path])


@pytest.mark.parametrize("body", [GLUON, SAVED_MODULE], ids=["gluon", "module"])
@pytest.mark.parametrize("init", [Kaiming(), SCHEME], ids=["plain", "scheme"])
def test_it_equals_the_edited_script_and_follows_the_seed(body, init):
    run(init, script(body))
    overridden = weights()
    main(["run", script(body.replace(OWN, "mxinit.load('init.json')"))])
    assert same(weights(), overridden)
    run(init, script("mx.random.seed(1)" + body))
    assert not same(weights(), overridden)


def test_an_index_rule_on_an_imperative_block_waits_for_the_first_pass_also_in_a_copy(capsys):
    before = "import copy; twin = copy.deepcopy(net); first = mx.nd.array(x)\n"
    before += "print((net(first) - twin(first)).abs().max().asscalar())"
    scheme = Scheme([Rule(Constant(2), index=-1)], Kaiming())
    run(scheme, script(IMPERATIVE, before), "--rate-factor", "0")
    assert (weights()["head.weight"] == 2).all() and weights()["body.weight"].std() > 0.2
    assert capsys.readouterr().out.split()[0] == "0.0"


def test_a_net_that_is_initialized_block_by_block():
    body = GLUON.replace(f"net.initialize({OWN})", "[layer.initialize() for layer in net]")
    run(Scheme([Rule(Constant(2), index=3)], Kaiming()), script(body), "--rate-factor", "0")
    assert [(weights()[f"{i}.weight"] == 2).all() for i in range(5)] == [0, 0, 0, 1, 0]


def test_what_the_config_keeps_is_the_scripts_in_each_fold():
    before = f"net(mx.nd.array(x)); net.initialize({OWN}, force_reinit=True)"
    run(Scheme([Rule(Keep(), index=1)], Kaiming()), script(before=before), "--rate-factor", "0")
    assert weights()["1.weight"].std() < 0.02 < 0.2 < weights()["2.weight"].std()


def test_it_says_what_it_initialized_and_what_it_kept(capsys):
    before = "net[0].initialize(mx.init.Constant(mx.nd.array(x[:16])), force_reinit=True)"
    run(Kaiming(), script(before=before), "--rate-factor", "0")
    said = capsys.readouterr().err
    assert "9 parameters initialized" in said
    assert "1 parameters kept, as the script loads, sets or computes them: 0.weight" in said
    assert weights()["0.weight"].std() > 0.9


def test_a_config_that_every_layer_overrules_is_refused(capsys):
    body = GLUON.replace("Dense(", "Dense(weight_initializer='xavier', units=")
    assert run(Kaiming(), script(body.replace('"relu"', 'activation="relu"'))) == 2
    assert "cannot take effect" in capsys.readouterr().err and not Path("net.params").exists()


def test_values_that_were_fitted_go_to_the_first_fold_only_and_can_be_saved(capsys):
    fold = "for fold in range(3):" + GLUON.replace("\n", "\n    ").replace(
        "range(128)", "range(64)"
    )
    before = "print((net(mx.nd.array(x)).argmax(1).asnumpy() == y).mean(), end='#')"
    fold = fold.replace('print("done", *sys.argv[1:])', "")
    assert main(["run", "--init", "suggest", "--out", "saved.json", script(fold, before)]) == 0
    accuracies = np.array(capsys.readouterr().out.split("#")[:-1], float)
    assert accuracies[0] > 0.9 > 0.8 > accuracies[1:].mean()
    assert isinstance(mxinit.load("saved.json"), Scheme)


@pytest.mark.parametrize("body", [GLUON, SAVED_MODULE], ids=["gluon", "module"])
def test_a_checkpoint_is_a_config_too(body, capsys):
    run(Kaiming(), script(body))
    trained = weights()
    Path("net.params").rename("old.params")
    run(mxinit.Pretrained("old.params"), "train.py", "--rate-factor", "0")
    assert same(weights(), trained) and "kept" not in capsys.readouterr().err
    assert run(mxinit.Pretrained("absent.params"), "train.py") == 2


def test_what_the_script_loads_through_pretrained_is_kept():
    mx.nd.save("old.params", {"0.weight": mx.nd.ones((16, 8))})
    body = GLUON.replace(OWN, f"mxinit.Pretrained('old.params', default={OWN})")
    run(Kaiming(), script(body), "--rate-factor", "0")
    assert (weights()["0.weight"] == 1).all() and weights()["2.weight"].std() > 0.2

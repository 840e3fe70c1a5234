"""`mxinit compare SCRIPT.py` ranks by samples that a trial has not trained on."""

import json
from pathlib import Path

from mxinit import Kaiming, Rule, Scheme
from mxinit.cli import main

import pytest

from tests.scripts.scripts import GLUON, script

# Where it has no learning rate, only the initializers race, which takes few processes.
QUICK = GLUON.replace('"sgd", {"learning_rate": 1, "momentum": 0.9}', '"adadelta"')
VALIDATION = (
    "step % 16 == 15 and print('acc', (net(mx.nd.array(x)).argmax(1).asnumpy() == y).mean())"
)
SHORT_EPOCHS = "step % 64", "step % 8"


def compare(capsys, *words):
    code = main(["compare", "--init", "kaiming.json", "--json", *words])
    return code, json.loads(capsys.readouterr().out)


def test_it_prints_a_command_that_trains_and_runs_one_copy_at_a_time(capsys):
    lock = "import fcntl; held = open(__file__); fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)"
    code, result = compare(capsys, "--steps", "500", script(before=lock))
    assert code == 0 and not any(row["error"] for row in result["rows"])
    assert [row["name"] for row in result["rows"]] == ["kaiming.json", "as it is"]
    assert not Path("net.params").exists()
    assert main(result["command"].split()[1:]) == 0


def test_by_the_scripts_own_figure_it_begins_with_the_margin_and_ends_with_the_edit(capsys):
    path = script(QUICK.replace("Normal(0.01)", "Zero()"), during=VALIDATION)
    assert main(["compare", "--init", "kaiming.json", "--maximize", r"acc ([\d.]+)", path]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("Best: kaiming.json") and "its figure is 0.9" in lines[0]
    assert "yours is 0.4" in lines[0] or "yours is 0.5" in lines[0]
    assert "mxinit.load('best-init.json')" in lines[-1]


def test_a_figure_may_be_in_a_log_file_and_less_may_be_better(capsys):
    before = "import logging; logging.basicConfig(filename='log.txt', level=logging.INFO)"
    during = VALIDATION.replace("print('acc',", "logging.info('acc %s',")
    path = script(QUICK.replace("Normal(0.01)", "Zero()"), before, during)
    result = compare(capsys, "--minimize", r"acc ([\d.]+)", path)[1]
    assert result["best"] == "as it is"


def test_with_short_epochs_it_does_not_reward_learning_by_heart(capsys):
    healthy = GLUON.replace(*SHORT_EPOCHS).replace("mx.init.Normal(0.01)", "mxinit.Kaiming()")
    code, result = compare(capsys, script(healthy))
    assert code == 0 and result["command"] == "mxinit run train.py"
    assert result["result"].startswith("Keep yours") and "--maximize" in result["notes"][0]


def test_a_config_that_cannot_take_effect_is_refused_also_where_nothing_is_raced(capsys):
    healthy = GLUON.replace(*SHORT_EPOCHS).replace("mx.init.Normal(0.01)", "mxinit.Kaiming()")
    Path("typo.json").write_text(Scheme([Rule(Kaiming(), name="none")]).dumps())
    assert main(["compare", "--init", "typo.json", script(healthy)]) == 2
    assert "matches no parameter" in capsys.readouterr().err


def test_training_loss_may_rescue_a_script_that_does_not_learn(capsys):
    result = compare(
        capsys, script(QUICK.replace(*SHORT_EPOCHS).replace("Normal(0.01)", "Zero()"))
    )[1]
    assert result["best"] == "kaiming.json" and "by training loss" in result["notes"][0]


def test_a_crash_is_called_a_crash(capsys):
    during = "assert net[0].weight.data().asnumpy().std() < 0.3, 'too large'"
    result = compare(capsys, "--steps", "60", script(QUICK, during=during))[1]
    assert "it crashed: AssertionError: too large" in result["rows"][1]["error"]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("acc", "needs one group"), ("(", "not a regular"), ("f1 (.*)", "no number")],
)
def test_a_pattern_that_cannot_work_is_refused(pattern, message, capsys):
    assert main(["compare", "--maximize", pattern, script()]) == 2
    assert message in capsys.readouterr().err


def test_the_help_leads_with_scripts(capsys):
    with pytest.raises(SystemExit):
        main(["compare", "--help"])
    assert "SCRIPT.py" in capsys.readouterr().out.partition("\n\n")[0]

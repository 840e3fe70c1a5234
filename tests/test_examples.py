"""The examples, and the code in the README and the docs, run as they are written."""

import os
import re
import runpy
import shlex

from mxinit import cli

import pytest

from tests.helpers import ROOT, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PRINTS = {
    "deep_net.py": "Best: suggest",
    "gluon_net.py": "conv",
    "module_fit.py": "fc2",
    "configs.py": "Rewritten: ['output.weight']",
    "record_training.py": "relu",
    "train.py": "accuracy: 0.2",
}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_example_has_a_test():
    assert {p.name for p in (ROOT / "examples").glob("*.py")} == {
        *PRINTS,
        "cluster.py",
        "from_pytorch.py",  # it downloads, so `make sweep` runs it
    }


@pytest.mark.parametrize("name", PRINTS)
def test_example(name, capsys):
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert PRINTS[name] in capsys.readouterr().out


@pytest.mark.parametrize("api", ["gluon", "module"])
def test_workers_in_a_real_cluster_agree_and_a_late_initialize_is_refused(api):
    output = python(ROOT / "examples" / "cluster.py", api)
    start, end = (
        re.findall(rf"worker \d {w} (\w+)", output) for w in ("starts from", "has stepped to")
    )
    assert len(start) == len(end) == 2
    assert start[0] == start[1] != end[0] == end[1]
    assert len(re.findall("refused: .*kvstore already holds", output)) == 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_and_the_links_of_a_page(page):
    text, variables = page.read_text(encoding="utf-8"), {}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.S | re.M):
        if language == "python":
            exec(compile(code, str(page), "exec"), variables)
        elif language == "json":
            variables["mxinit"].loads(code)
        for command in re.findall(r"^mxinit (.*)", code, re.M) if language == "sh" else ():
            words = shlex.split(command.replace("examples/", f"{ROOT}/examples/"), comments=True)
            if words[0] == "compare" and words[1].endswith(".py"):
                continue  # slow, and tested in test_scripts.py
            is_dead = words[0] != "compare" and "--init" not in words
            assert cli.main(words) == (cli.FAILING if is_dead else cli.OK)
    links = re.findall(r"\]\(([^):#]+)[)#]", text)
    assert [link for link in links if not os.path.exists(page.parent / link)] == []

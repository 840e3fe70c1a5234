from pathlib import Path

import mxinit

import pytest


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(mxinit.__file__).parent.parent))
    Path("kaiming.json").write_text(mxinit.Kaiming().dumps())

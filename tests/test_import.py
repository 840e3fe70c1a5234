import sys

from mxinit._compat import explain_clash, explain_load_failure

import pytest

from tests.helpers import python


def test_import_is_silent_light_and_replaces_nothing():
    code = """
import sys, warnings
warnings.filterwarnings("error", message=".*registered with name")
import mxinit, mxnet as mx
assert type(mx.init.create("normal")) is mx.init.Normal
assert type(mx.init.create("mxinit.normal")) is mxinit.Normal
print(sorted({"matplotlib", "tabulate"} & set(sys.modules)))
"""
    assert python("-c", code) == "[]\n"


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="there mxinit has to come first")
def test_mxnet_may_be_imported_first():
    assert python("-c", "import mxnet, mxinit; print(mxinit.gain('linear'))") == "1.0\n"


def test_a_missing_system_library_is_named():
    loader = OSError("libgomp.so.1: cannot open shared object file: No such file or directory")
    message = explain_load_failure(loader)
    assert "system library libgomp.so.1" in message
    assert "apt-get install libgomp1" in message


def test_builds_that_overwrote_each_other_are_named(tmp_path):
    for name in ("mxnet", "mxnet-1.9.1.dist-info", "mxnet_model_server-1.0.dist-info"):
        (tmp_path / name).mkdir()
    assert "mxnet has lost its files" in explain_clash(tmp_path)
    (tmp_path / "mxnet" / "__init__.py").touch()
    assert explain_clash(tmp_path) == ""
    (tmp_path / "mxnet_cu112-1.9.1.dist-info").mkdir()
    assert "pip uninstall mxnet mxnet-cu112" in explain_clash(tmp_path)

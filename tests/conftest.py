import os
import sys

import mxinit  # noqa: F401  (before mxnet, for Python 3.12)

import mxnet as mx
import numpy as np
import pytest

os.environ["MXNET_SUBGRAPH_VERBOSE"] = "0"


@pytest.fixture(autouse=True)
def seeded():
    seed = int(os.environ.get("TEST_SEED", 0))  # another one shows a test that rests on luck
    mx.random.seed(seed)
    np.random.seed(seed)


@pytest.fixture(autouse=True)
def main_module_restored(monkeypatch):
    """A script that `mxinit run` has run stays the main module."""
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def numpy_mode():
    mx.npx.set_np()
    yield
    mx.npx.reset_np()


@pytest.fixture(params=["classic", "numpy"])
def array(request):
    """The array constructor of each of MXNet's two modes, with that mode switched on."""
    if request.param == "classic":
        return mx.nd.array
    request.getfixturevalue("numpy_mode")
    return lambda values: mx.np.array(values, dtype="float32")

import os

import mxinit  # noqa: F401  (before mxnet, for Python 3.12)

import mxnet as mx
import numpy as np
import pytest

os.environ["MXNET_SUBGRAPH_VERBOSE"] = "0"


@pytest.fixture(autouse=True)
def seeded():
    mx.random.seed(0)
    np.random.seed(0)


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

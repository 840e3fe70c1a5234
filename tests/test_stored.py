"""What users have stored keeps its meaning. Entries of stored.json are added, never changed.

Each holds a `dumps()` string, and values that it gave a convolution's weight under seed 1.
"""

import json

import mxinit

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon

from tests.helpers import ROOT, filled

STORED = json.loads((ROOT / "tests" / "stored.json").read_text())


def seeded_values(text):
    """Some values from each sampling block of a layer that suits the initializer."""
    init = mxinit.loads(text)
    layer = gluon.nn.Conv1D(400, 3, in_channels=300)
    if isinstance(init, mxinit.LSTMBias):
        layer, init = (
            gluon.rnn.LSTMCell(1, input_size=1),
            mxinit.Scheme([mxinit.Rule(init, role="bias")]),
        )
    elif isinstance(init, (mxinit.Sparse, mxinit.Constant, mxinit.Fitted)):
        layer = gluon.nn.Dense(2, in_units=2)
    elif isinstance(init, mxinit.Keep):  # it needs values to keep
        layer.initialize(mxinit.Constant(7))
        init = mxinit.Scheme([mxinit.Rule("zeros", role="bias")], init)
    elif isinstance(init, mxinit.Pretrained):
        layer = gluon.nn.Dense(2, in_units=2)
        mx.nd.save(init.file, {"old.weight": mx.nd.array([[2, 3]]), "old.bias": mx.nd.array([4])})
    mxinit.initialize(layer, init, seed=1, force=isinstance(init, mxinit.Scheme))
    values = np.concatenate([p.data().asnumpy().ravel() for p in layer.collect_params().values()])
    values = values[values != 0]
    return values[np.linspace(0, len(values) - 1, 5).astype(int)]


def test_every_class_is_stored():
    ours = {
        name for name in mx.registry.get_registry(mx.init.Initializer) if name.startswith("mxinit.")
    }
    assert {json.loads(entry["dumps"])[0] for entry in STORED} == ours


@pytest.mark.parametrize("entry", STORED, ids=lambda entry: entry["dumps"][2:40])
def test_a_stored_string_opens_whole_and_its_seed_gives_the_same_values(
    entry, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for init in (mxinit.loads(entry["dumps"]), mx.init.create(entry["dumps"])):
        assert json.loads(init.dumps()) == json.loads(entry["dumps"])
    np.testing.assert_allclose(seeded_values(entry["dumps"]), entry["values"], rtol=1e-4, atol=1e-6)


def test_mx_random_seed_keeps_its_meaning():
    pinned = [-0.11240557596017813, -0.6101838803067701, 1.4044337846321442]
    mx.random.seed(1)
    np.testing.assert_allclose(filled(mxinit.Normal(1), (3,), "float64"), pinned, rtol=1e-12)

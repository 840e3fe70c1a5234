"""What holds for every registered initializer."""

import copy
import json
import logging
import pickle
import re

import mxinit

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon

from tests.helpers import ROOT, filled, python

PAGE = (ROOT / "docs" / "writing-an-initializer.md").read_text(encoding="utf-8")
exec(re.search(r"^class SmallInit.*?\n\n\n", PAGE, re.S | re.M)[0])
SmallInit = globals()["SmallInit"]
MATRIX, KERNEL = (12, 30), (6, 4, 3, 3)
CASES = [
    (SmallInit(0.3), KERNEL),
    (mxinit.Uniform(0.3, mean=1), MATRIX),
    (mxinit.Normal(np.float32(0.1)), MATRIX),
    (mxinit.Constant(0.25), MATRIX),
    (mxinit.Constant(np.arange(360.0).reshape(MATRIX)), MATRIX),
    (mxinit.Xavier("gaussian", "out", 2), KERNEL),
    (mxinit.VarianceScaling(2, "truncated", "avg"), KERNEL),
    (mxinit.Glorot(gain="tanh"), KERNEL),
    (mxinit.Kaiming(), MATRIX),
    (mxinit.LeCun("uniform"), MATRIX),
    (mxinit.TruncatedNormal(0.5, mean=-1, cut=0.5), MATRIX),
    (mxinit.Orthogonal(2), KERNEL),
    (mxinit.DeltaOrthogonal(), KERNEL),
    (mxinit.Identity(3), MATRIX),
    (mxinit.Mirrored(inputs=False), MATRIX),
    (mxinit.Sparse(0.5, 1), MATRIX),
    (mxinit.Bilinear(), KERNEL),
    (mxinit.Standardized(mxinit.LeCun(), 1, list(range(1, 31))), MATRIX),
    (mxinit.Fitted.of(np.arange(360.0).reshape(MATRIX)), MATRIX),
    (mxinit.Seeded(mxinit.Kaiming(), 4), KERNEL),
    (mxinit.LSTMBias(2), (16,)),
    (mxinit.PyTorchDefault(), KERNEL),
    (mxinit.KerasDefault(), KERNEL),
    (mxinit.Scheme([mxinit.Rule(mxinit.Normal(), name="layer*")], mxinit.Xavier()), MATRIX),
]
every = pytest.mark.parametrize(("init", "shape"), CASES, ids=[type(c[0]).__name__ for c in CASES])


def test_the_cases_cover_the_registry():
    registry = mx.registry.get_registry(mx.init.Initializer)
    ours = {cls for name, cls in registry.items() if name.startswith("mxinit.")}
    assert ours == {type(init) for init, _ in CASES[1:]} | {mxinit.Keep, mxinit.Pretrained}
    assert all(issubclass(cls, mxinit.Initializer) for cls in ours)


@every
def test_is_a_value(init, shape):
    text = init.dumps()
    twins = [
        mx.init.create(text),
        mxinit.loads(text),
        eval(repr(init), {**vars(mxinit), "SmallInit": SmallInit}),
        pickle.loads(pickle.dumps(init)),
        copy.deepcopy(init),
    ]
    assert all(twin == init and hash(twin) == hash(init) for twin in twins)
    assert init.dumps() == text
    package = "tests" if isinstance(init, SmallInit) else "mxinit"
    name = json.loads(text, parse_constant=pytest.fail)[0]
    assert name == f"{package}.{type(init).__name__.lower()}"
    assert sum(init == other for other, _ in CASES) == 1
    with pytest.raises(AttributeError):
        init.sigma = 1


@every
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_keeps_the_dtype_in_both_modes(init, shape, dtype, array):
    values = filled(init, shape, dtype)
    assert values.dtype == dtype
    assert np.isfinite(values).all() and values.any()


@every
def test_follows_the_seed_and_overwrites_everything(init, shape):
    def draw(seed, garbage):
        mx.random.seed(seed)
        target = mx.nd.full(shape, garbage)
        init(mx.init.InitDesc("layer_weight"), target)
        return target.asnumpy()

    assert np.array_equal(draw(1, 7), draw(1, np.nan))
    assert np.array_equal(draw(1, 7), draw(2, 7)) == (not init.random)


@every
def test_fills_a_row_sparse_parameter_like_a_dense_one(init, shape):
    mx.random.seed(0)
    dense = filled(init, shape)
    mx.random.seed(0)
    param = gluon.Parameter("layer_weight", shape=shape, stype="row_sparse", init=init)
    param.initialize()
    gluon.Trainer([param], "sgd")
    assert np.array_equal(param.row_sparse_data(mx.nd.arange(shape[0])).asnumpy(), dense)


@every
def test_logs_when_verbose(init, shape, caplog, array):
    talkative = copy.deepcopy(init)
    params = gluon.ParameterDict()
    params.get("layer_weight", shape=shape, dtype="float16")
    with caplog.at_level(logging.INFO):
        params.initialize(talkative, verbose=True)
    assert "Initialized layer_weight" in caplog.text
    assert pickle.loads(pickle.dumps(talkative)) == init


@pytest.mark.parametrize(("init", "shape"), [c for c in CASES if "Constant" not in repr(c[0])])
def test_refuses_an_integer_parameter(init, shape):
    with pytest.raises(mxinit.MxinitError, match="needs a float parameter"):
        filled(init, shape, "int32")


def test_gives_the_same_values_in_a_second_process(tmp_path):
    (tmp_path / "cases.pickle").write_bytes(pickle.dumps([(i.dumps(), s) for i, s in CASES]))
    code = """
import pickle, mxinit, mxnet as mx
from tests.initializers.test_contract import filled
mx.random.seed(0)
cases = pickle.load(open("cases.pickle", "rb"))
pickle.dump([filled(mx.init.create(t), s) for t, s in cases], open("values.pickle", "wb"))
"""
    python("-c", code, cwd=tmp_path, OMP_NUM_THREADS="1")
    mx.random.seed(0)
    for (init, shape), theirs in zip(
        CASES, pickle.loads((tmp_path / "values.pickle").read_bytes())
    ):
        np.testing.assert_allclose(filled(init, shape), theirs, atol=1e-6)

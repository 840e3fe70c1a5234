import math

import mxinit
from mxinit import MxinitError

import mxnet as mx
import numpy as np
import pytest
from scipy import stats

from tests.helpers import filled

SHAPE = (20, 300, 3, 5)  # lopsided, so that swapped fans fail
FAN_IN, FAN_OUT = 4500, 300
AVERAGE = (FAN_IN + FAN_OUT) / 2


def uniform(bound, mean=0):
    return stats.uniform(mean - bound, 2 * bound)


def gaussian(variance):
    return stats.norm(0, math.sqrt(variance))


def truncated(variance):
    return stats.truncnorm(-2, 2, 0, math.sqrt(variance) / 0.87962566103423978)


THEORY = [
    (mxinit.Uniform(), uniform(0.07)),
    (mxinit.Uniform.between(2, 5), uniform(1.5, 3.5)),
    (mxinit.Normal(), stats.norm(0, 0.01)),
    (mxinit.Normal(2, mean=-1), stats.norm(-1, 2)),
    (mxinit.TruncatedNormal(0.5, mean=1), stats.truncnorm(-2, 2, 1, 0.5)),
    (mxinit.TruncatedNormal(1, cut=0.9), stats.truncnorm(-0.9, 0.9)),
    (mxinit.Xavier(), uniform(math.sqrt(3 / AVERAGE))),
    (mxinit.Xavier("gaussian"), gaussian(3 / AVERAGE)),
    (mxinit.Xavier("uniform", "in", 2), uniform(math.sqrt(2 / FAN_IN))),
    (mxinit.Xavier("gaussian", "out", 1), gaussian(1 / FAN_OUT)),
    (mxinit.VarianceScaling(), gaussian(1 / FAN_IN)),
    (mxinit.VarianceScaling(2, "uniform", "out"), uniform(math.sqrt(6 / FAN_OUT))),
    (mxinit.VarianceScaling(3, "truncated", "avg"), truncated(3 / AVERAGE)),
    (mxinit.Glorot(), uniform(math.sqrt(6 / (FAN_IN + FAN_OUT)))),
    (mxinit.Glorot("gaussian", "tanh"), gaussian(25 / 9 / AVERAGE)),
    (mxinit.Kaiming(), gaussian(2 / FAN_IN)),
    (mxinit.Kaiming("uniform", "out", 3), uniform(math.sqrt(27 / FAN_OUT))),
    (mxinit.LeCun(), gaussian(1 / FAN_IN)),
]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("init", "expected"), THEORY, ids=[repr(i) for i, _ in THEORY])
def test_matches_theory(init, expected, dtype):
    values = filled(init, SHAPE, dtype).ravel()
    assert stats.kstest(values, expected.cdf).pvalue > 1e-3
    assert values.std() == pytest.approx(expected.std(), rel=0.01)


@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        (mxinit.Uniform(), mx.init.Uniform()),
        (mxinit.Normal(), mx.init.Normal()),
        (mxinit.Xavier(), mx.init.Xavier()),
        (mxinit.Xavier("gaussian", "in", 2), mx.init.Xavier("gaussian", "in", 2)),
        (mxinit.Xavier(factor_type="out"), mx.init.Xavier(factor_type="out")),
        (mxinit.Kaiming(), mx.init.MSRAPrelu("in", 0)),
        (mxinit.Glorot(gain=2), mx.init.Xavier(magnitude=12)),
        (mxinit.loads(mx.init.MSRAPrelu().dumps()), mx.init.MSRAPrelu()),
    ],
    ids=lambda init: type(init).__name__,
)
def test_matches_stock_mxnet_and_converts_to_it(ours, stock):
    theirs = filled(stock, SHAPE).ravel()
    assert stats.ks_2samp(filled(ours, SHAPE).ravel(), theirs).pvalue > 1e-3
    assert type(ours.to_stock()).__module__ == "mxnet.initializer"
    assert stats.ks_2samp(filled(ours.to_stock(), SHAPE).ravel(), theirs).pvalue > 1e-3


@pytest.mark.parametrize(
    "init", [mxinit.Normal(mean=1), mxinit.Uniform.between(0, 1), mxinit.LeCun("truncated")]
)
def test_to_stock_raises_where_mxnet_has_nothing(init):
    with pytest.raises(MxinitError, match="MXNet has no initializer"):
        init.to_stock()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: mxinit.Uniform(-1), "scale must be at least 0"),
        (lambda: mxinit.Uniform.between(1, 0), "high must be at least 1"),
        (lambda: mxinit.Normal(math.nan), "sigma must be finite"),
        (lambda: mxinit.Normal(np.float32("inf")), "sigma must be finite"),
        (lambda: mxinit.Normal(10**400), "sigma must be finite"),
        (lambda: mxinit.Normal("0.1"), "sigma must be a number"),
        (lambda: mxinit.Normal(True), "sigma must be a number"),
        (lambda: mxinit.Xavier("gauss"), "Did you mean 'gaussian'"),
        (lambda: mxinit.Xavier(magnitude=math.inf), "magnitude must be finite"),
        (lambda: mxinit.Kaiming(gain="rellu"), "Did you mean 'relu'"),
        (lambda: mxinit.TruncatedNormal(cut=0), "cut must be above 0"),
        (lambda: mxinit.Sparse(1.5), "between 0 and 1"),
        (lambda: mxinit.Mirrored(inputs="false"), "inputs must be true or false"),
        (lambda: mxinit.gain("tanh", 0.1), "tanh has no slope"),
    ],
)
def test_the_constructor_refuses(build, message):
    with pytest.raises(MxinitError, match=message):
        build()


def test_refuses_what_the_parameter_cannot_take():
    with pytest.raises(MxinitError, match="overflow layer_weight, which is float16"):
        filled(mxinit.Normal(3e4), (4, 4), "float16")
    with pytest.raises(MxinitError, match="layer_weight is a vector"):
        filled(mxinit.Xavier(), (4,))


def test_gains():
    names = ("linear", "sigmoid", "tanh", "relu", "selu")
    assert [mxinit.gain(name) for name in names] == [1, 1, 5 / 3, math.sqrt(2), 0.75]
    assert mxinit.gain("leaky_relu", 0.2) == pytest.approx(math.sqrt(2 / 1.04))


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("elu", mx.gluon.nn.ELU()),
        ("gelu", mx.gluon.nn.GELU()),
        ("swish", mx.gluon.nn.Swish()),
        ("softrelu", mx.gluon.nn.Activation("softrelu")),
        ("softsign", mx.gluon.nn.Activation("softsign")),
    ],
)
def test_a_computed_gain_restores_the_second_moment(name, layer):
    quantiles = mx.nd.array(stats.norm.ppf((np.arange(100_000) + 0.5) / 100_000))
    power = np.mean((mxinit.gain(name) * layer(quantiles).asnumpy()) ** 2)
    assert power == pytest.approx(1, abs=0.002)

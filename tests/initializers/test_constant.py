import mxinit
from mxinit import Constant, MxinitError

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

from tests.helpers import filled, randn, sequence


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    "form", [np.array, lambda a: mx.nd.array(a, dtype=a.dtype), np.ndarray.tolist]
)
def test_an_array_is_exact_to_the_bit_through_text(dtype, form):
    values = np.random.randn(3, 4).astype(dtype)
    values[0, :2] = -0.0, np.nextafter(0, 1, dtype=dtype)
    init = Constant(form(values))
    for twin in (init, mx.init.create(init.dumps()), mxinit.loads(init.dumps())):
        assert filled(twin, (3, 4), dtype).tobytes() == values.tobytes()
    assert np.array_equal(filled(init.to_stock(), (3, 4), dtype), values)


def test_a_huge_integer_is_exact():
    init = mxinit.loads(Constant([2**62 + 1]).dumps())
    assert filled(init, (1,), "int64")[0] == 2**62 + 1


def test_keeps_its_own_copy():
    values = np.ones((2, 2))
    init = Constant(values)
    values[:] = 5
    assert (filled(init, (2, 2)) == 1).all()
    with pytest.raises(ValueError, match="read-only"):
        init.value[0, 0] = 2


def test_two_hybridized_layers_share_an_array():
    init = Constant(mx.nd.array(2 * np.eye(3)))
    net = sequence(*(nn.Dense(3, weight_initializer=init) for _ in range(2)))
    net.initialize()
    net.hybridize()
    x = randn(2, 3)
    assert np.array_equal(net(x).asnumpy(), 4 * x.asnumpy())


def test_is_never_broadcast():
    with pytest.raises(MxinitError, match=r"\(4,\) does not fit layer_weight, of shape \(3, 4\)"):
        filled(Constant([1, 2, 3, 4]), (3, 4))


@pytest.mark.parametrize("value", [None, np.inf, [1, np.nan], [[1, 2], [3]], [], "1", True, {}, 1j])
def test_refuses(value):
    with pytest.raises(MxinitError, match="value must be"):
        Constant(value)


@pytest.mark.parametrize(("value", "dtype"), [(1e6, "float16"), (0.5, "int32"), (300, "int8")])
def test_refuses_a_dtype_that_would_change_the_value(value, dtype):
    with pytest.raises(MxinitError, match="cannot hold"):
        filled(Constant(value), (2,), dtype)

import threading

import mxinit
from mxinit.sampling import BLOCK, Distribution

import mxnet as mx
import numpy as np
import pytest

from benchmarks import quality
from tests.helpers import filled, python

WEIGHT = mx.init.InitDesc("layer_weight")
LARGE = (3 * BLOCK + 5,)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", quality.SAMPLERS)
def test_moments_tails_and_correlations(name, dtype):
    scores = quality.scores(name, 2_000_001, dtype)
    assert {label: z for label, z in scores.items() if not abs(z) < quality.LIMIT} == {}


@pytest.mark.parametrize("name", quality.SAMPLERS)
def test_values_do_not_depend_on_the_thread_count(name, monkeypatch):
    draws = []
    for threads in ("1", "2", "7"):
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        mx.random.seed(0)
        draws.append(filled(quality.SAMPLERS[name][0], LARGE).tobytes())
    assert len(set(draws)) == 1


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    ("init", "low", "high"),
    [
        (mxinit.Uniform(0.07), -0.07, 0.07),
        (mxinit.Uniform.between(1000.0001, 1001.3), 1000.0001, 1001.3),
        (mxinit.TruncatedNormal(0.035), -0.07, 0.07),
    ],
)
def test_bounds_hold_after_rounding(init, low, high, dtype):
    values = filled(init, LARGE, dtype).astype(float)
    assert low <= values.min() < low + (high - low) * 0.4
    assert high - (high - low) * 0.4 < values.max() <= high


@pytest.mark.parametrize("name", quality.SAMPLERS)
def test_float64_uses_all_its_bits(name):
    lowest = filled(quality.SAMPLERS[name][0], (100_000,), "float64").view(np.uint64) & 0xFF
    assert np.bincount(lowest.astype(int), minlength=256).min() > 200


def test_a_fill_waits_for_pending_engine_work():
    slow = mx.nd.ones((700, 700))
    for _ in range(10):
        target = mx.nd.dot(slow, slow)
        copy = target + 0  # a pending read
        mxinit.Uniform(1)(WEIGHT, target)
        assert np.abs(target.asnumpy()).max() <= 1 and (copy.asnumpy() == 700).all()


def test_python_threads_fill_at_once():
    def seeded(seed):
        out = np.empty(LARGE, "float32")
        Distribution(1).fill(out, b"%d" % seed)
        return out

    results, arrays = {}, [mx.nd.zeros(LARGE) for _ in range(6)]

    def work(number):
        mx.random.seed(number)  # MXNet keeps a generator for each thread
        mxinit.Normal(number + 1)(WEIGHT, arrays[number])
        results[number] = seeded(number)

    threads = [threading.Thread(target=work, args=(number,)) for number in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(np.array_equal(results[number], seeded(number)) for number in range(6))
    values = [array.asnumpy() / (number + 1) for number, array in enumerate(arrays)]
    np.testing.assert_allclose(np.cov(values), np.eye(6), atol=0.01)


def test_fills_after_a_fork_and_at_exit():
    code = """
import atexit, os, mxinit, mxnet as mx
def fill(when):
    array = mx.nd.zeros((1000, 1000))
    mxinit.Normal(2)(mx.init.InitDesc("weight"), array)
    print(when, round(float(array.asnumpy().std()), 1), flush=True)
fill("parent")
if not os.fork():
    fill("child")
    os._exit(0)
os.wait()
atexit.register(fill, "exit")
"""
    assert python("-c", code) == "parent 2.0\nchild 2.0\nexit 2.0\n"

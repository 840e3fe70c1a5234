import pickle
import sys

import mxinit

import numpy as np
import pytest

from tests.helpers import python


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat_over_1000_calls():
    code = """
import mxinit, mxnet as mx
from mxnet.gluon import nn
resident = lambda: int(open("/proc/self/statm").read().split()[1]) * 4096 / 2**20
net = nn.HybridSequential()
net.add(nn.Dense(128), nn.BatchNorm(), nn.Activation("relu"))
x = mx.nd.random.normal(shape=(64, 128))
initialize = lambda: mxinit.initialize(net, "mxinit.kaiming", x, force=True)
for call in (initialize, lambda: mxinit.record(net, x)):
    for number in range(1100):
        call()
        if number == 100:
            start = resident()
    print(resident() - start)
"""
    # Keeping one weight, or one activation, from each call would add 32 MB or more.
    assert max(map(float, python("-c", code).split())) < 8


def test_a_trace_does_not_grow_with_the_batch():
    net = mxinit.MLP([64, 64])
    net.initialize()
    small, large = (len(pickle.dumps(mxinit.record(net, np.ones((n, 8))))) for n in (4, 4000))
    assert large < 1.05 * small < 10_000

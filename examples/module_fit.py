"""Initialize a Module, and record it while `fit` runs."""

import mxinit  # before mxnet, which Python 3.12 needs

import mxnet as mx
import numpy as np

hidden = mx.sym.relu(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=64, name="fc1"))
net = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(hidden, num_hidden=2, name="fc2"), name="softmax")
x = np.random.RandomState(0).randn(500, 20)

module = mx.mod.Module(net)
recorder = mxinit.ActivationRecorder(module, every=10)
module.fit(
    mx.io.NDArrayIter(x, x[:, 0] > 0, batch_size=50),
    initializer=mxinit.Xavier(factor_type="in"),
    batch_end_callback=recorder,
    num_epoch=3,
)
print(recorder.traces[-1])

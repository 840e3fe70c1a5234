"""An ordinary training script that does not learn. Try `mxinit run` and `mxinit compare` on it."""

import mxinit  # noqa: F401  (only for Python 3.12, where it has to come before mxnet)

import mxnet as mx
from mxnet import autograd, gluon

x = mx.nd.random.normal(shape=(6400, 20))
y = x[:, :5].argmax(axis=1)
net, loss = gluon.nn.HybridSequential(), gluon.loss.SoftmaxCELoss()
net.add(*(gluon.nn.Dense(32, "relu") for _ in range(10)), gluon.nn.Dense(5))
net.initialize()
net.hybridize()

trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.01, "momentum": 0.9})
for start in range(0, len(x), 32):
    with autograd.record():
        error = loss(net(x[start : start + 32]), y[start : start + 32])
    error.backward()
    trainer.step(32)
print(f"accuracy: {(net(x).argmax(axis=1) == y).mean().asscalar():.2f}")

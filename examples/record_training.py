"""Record a net while it trains, and draw training.png."""

import mxinit  # before mxnet, which Python 3.12 needs

import mxnet as mx
from mxnet import autograd, gluon

net = mxinit.MLP([64, 64, 64], 1)
net.initialize(mxinit.Xavier())
trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.05, "momentum": 0.9})
loss = gluon.loss.L2Loss()
recorder = mxinit.ActivationRecorder(net, every=20)

for _ in range(400):
    x = mx.nd.random.normal(shape=(64, 8))
    y = mx.nd.sin(x).sum(axis=1)
    recorder.observe(x, label=y, loss=loss)
    with autograd.record():
        error = loss(net(x), y)
    error.backward()
    trainer.step(64)

print(recorder.traces[-1])
mxinit.plot.training(recorder).savefig("training.png")

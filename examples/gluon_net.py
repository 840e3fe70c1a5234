"""mxinit's initializers go wherever mx.init's do."""

import mxinit  # before mxnet, which Python 3.12 needs

import mxnet as mx
from mxnet.gluon import nn

net = nn.HybridSequential()
net.add(
    nn.Conv2D(32, 3, activation="relu"),
    nn.Dense(128, activation="relu"),
    nn.Dense(10, weight_initializer=mxinit.Normal(0.01)),  # a layer's own initializer wins
)
net.initialize(mxinit.Kaiming())
net.hybridize()

print(mxinit.record(net, mx.nd.random.normal(shape=(16, 3, 12, 12))))

"""Training scripts as users write them."""

from pathlib import Path

import mxnet as mx

HEAD = """
import os, random, shutil, sys, time
import mxinit
import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
mx.random.seed(0), np.random.seed(0), random.seed(0)
x = np.random.RandomState(0).randn(2048, 8).astype("float32")
y = (x[:, 0] + x[:, 1] > 0).astype("float32")
"""
GLUON = """
net = gluon.nn.HybridSequential(prefix="net_")
with net.name_scope():
    net.add(*[gluon.nn.Dense(16, "relu") for _ in range(4)], gluon.nn.Dense(2))
net.initialize(mx.init.Normal(0.01))
# before
trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1, "momentum": 0.9})
for step in range(128):
    trainer.set_learning_rate(0.03)
    rows = slice(step % 64 * 32, step % 64 * 32 + 32)
    with autograd.record():
        loss = gluon.loss.SoftmaxCELoss()(net(mx.nd.array(x[rows])), mx.nd.array(y[rows]))
    loss.backward()
    trainer.step(32)
    # during
net.save_parameters("net.params")
print("done", *sys.argv[1:])
"""
MODULE = """
out = mx.sym.var("data")
for i in range(4):
    out = mx.sym.relu(mx.sym.FullyConnected(out, num_hidden=16, name=f"fc{i}"))
out = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(out, num_hidden=2, name="head"), name="softmax")
options = {"learning_rate": 0.03, "momentum": 0.9}
mx.mod.Module(out).fit(mx.io.NDArrayIter(x, y, 32), num_epoch=2, optimizer_params=options)
"""
GAN = """
maker, judge = gluon.nn.Dense(8), gluon.nn.Dense(1)
maker.initialize(), judge.initialize()
trainers = [gluon.Trainer(net.collect_params(), "sgd") for net in (judge, maker)]
for step in range(128):
    for trainer, sign in zip(trainers, (1, -1)):
        with autograd.record():
            fake = maker(mx.nd.random.randn(32, 4))
            real = judge(mx.nd.array(x[step * 16 : step * 16 + 16])).mean()
            loss = sign * (judge(fake.detach() if sign > 0 else fake).mean() - real)
        loss.backward()
        trainer.step(32)
"""


def script(body=GLUON, before="", during=""):
    Path("train.py").write_text(HEAD + body.replace("# before", before).replace("# during", during))
    return "train.py"


def weights():
    return {name: x.asnumpy() for name, x in mx.nd.load("net.params").items()}

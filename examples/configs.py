"""One config file for a whole model, then a new head that leaves the rest alone."""

from pathlib import Path

import mxinit  # before mxnet, which Python 3.12 needs

import mxnet as mx
from mxnet.gluon.model_zoo import vision

net, x = vision.resnet18_v1(classes=10), mx.nd.zeros((1, 3, 32, 32))
config = mxinit.load(Path(__file__).with_name("init.json"))
print(mxinit.initialize(net, config, x, seed=0))

head = mxinit.Scheme([mxinit.Rule(mxinit.Constant(0), path="output.*")])
report = mxinit.initialize(net, head, force=True)
print("Rewritten:", [row.path for row in report.rows if row.rule != "kept"])

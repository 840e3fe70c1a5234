import os
import subprocess
import sys
import warnings
from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet.gluon import nn

ROOT = Path(__file__).parent.parent


def randn(*shape):
    return mx.nd.array(np.random.randn(*shape))


def filled(init, shape, dtype="float32", name="layer_weight"):
    """What `init` gives a Gluon parameter as its own initializer."""
    param = gluon.Parameter(name, shape=shape, dtype=dtype, init=init)
    param.initialize()
    return param.data().asnumpy()


def weights(model):
    """Every parameter of a block by path, or of a Module by name."""
    if isinstance(model, gluon.Block):
        return {
            k: p.list_data()[0].asnumpy() for k, p in model._collect_params_with_prefix().items()
        }
    return {k: v.asnumpy() for group in model.get_params() for k, v in group.items()}


def same(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[k], second[k]) for k in first)


def sequence(*layers):
    net = nn.HybridSequential()
    net.add(*layers)
    return net


def small_cnn():
    return sequence(
        nn.Conv2D(8, 3),
        nn.BatchNorm(),
        nn.Activation("relu"),
        nn.Dropout(0.3),
        nn.Dense(16, activation="tanh"),
        nn.Dense(4),
    )


def small_symbol():
    x = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=64, name="fc1")
    x = mx.sym.Dropout(mx.sym.relu(mx.sym.BatchNorm(x, name="bn"), name="relu"), p=0.3)
    return mx.sym.SoftmaxOutput(mx.sym.FullyConnected(x, num_hidden=4, name="fc2"), name="softmax")


def bound(symbol, shape=(8, 20), **settings):
    labels = [("softmax_label", shape[:1])] if "softmax_label" in symbol.list_arguments() else []
    module = mx.mod.Module(symbol, label_names=[name for name, _ in labels], **settings)
    module.bind([("data", shape)], labels or None)
    return module


def export(net, x, folder):
    """The symbol file and the parameter file of `net`."""
    net.hybridize()
    net(x)
    net.export(str(folder / "net"))
    return str(folder / "net-symbol.json"), str(folder / "net-0000.params")


def imported(symbol_file, params_file=None):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return gluon.SymbolBlock.imports(symbol_file, "data", params_file)


def python(*arguments, cwd=None, **env):
    """What a second Python process prints. It has to exit cleanly."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=300,
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": str(ROOT), **env},
    )
    assert done.returncode == 0, done.stderr
    return done.stdout

"""Start every worker of a dist_sync job from the same weights.

MXNet copies the first worker's weights to the others only at the first step, so in Gluon the
first gradient comes from each worker's own. With `seed=`, those are the same from the start.

`python examples/cluster.py [gluon|module]` starts a scheduler, a server and two workers here.
"""

import hashlib
import os
import socket
import subprocess
import sys

import mxinit  # in the scheduler and the server, importing MXNet runs them

import mxnet as mx
from mxnet import autograd, gluon


def show(store, what, arrays):
    digest = hashlib.sha256(b"".join(array.asnumpy().tobytes() for array in arrays)).hexdigest()
    sys.stdout.write(f"worker {store.rank} {what} {digest[:12]}\n")


def try_again(store, model):
    try:
        mxinit.initialize(model, mxinit.Constant(1), force=True)
    except mxinit.MxinitError as error:
        sys.stdout.write(f"worker {store.rank} refused: {error}\n")


def work():
    store = mx.kv.create("dist_sync")
    mx.random.seed(store.rank)  # each worker has its own data and its own dropout
    x, y = mx.nd.random.normal(shape=(8, 20)), mx.nd.zeros(8)
    net = mxinit.MLP([32], 4)

    if sys.argv[1] == "gluon":
        model = net
        mxinit.initialize(net, mxinit.Kaiming(), x, seed=0)
        arrays = [param.data() for param in net.collect_params().values()]
        show(store, "starts from", arrays)
        trainer = gluon.Trainer(net.collect_params(), "sgd", kvstore=store, update_on_kvstore=True)
        with autograd.record():
            loss = gluon.loss.SoftmaxCrossEntropyLoss()(net(x), y)
        loss.backward()
        trainer.step(8)
    else:
        model = mx.mod.Module(mx.sym.SoftmaxOutput(net(mx.sym.var("data")), name="softmax"))
        model.bind([("data", x.shape)], [("softmax_label", y.shape)])
        mxinit.initialize(model, mxinit.Kaiming(), seed=0)
        show(store, "starts from", model.get_params()[0].values())
        model.init_optimizer(store)
        model.forward_backward(mx.io.DataBatch([x], [y]))
        model.update()
        arrays = model.get_params()[0].values()

    try_again(store, model)  # too late: the server has the weights now
    show(store, "has stepped to", arrays)


def launch(api):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    cluster = {
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_NODE_HOST": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": str(port),
        "DMLC_NUM_SERVER": "1",
        "DMLC_NUM_WORKER": "2",
    }
    processes = [
        subprocess.Popen(
            [sys.executable, __file__, api], env={**os.environ, **cluster, "DMLC_ROLE": role}
        )
        for role in ("worker", "worker", "server", "scheduler")
    ]
    try:
        return max(abs(process.wait(timeout=90)) for process in processes[:2])
    finally:
        for process in processes:
            process.kill()
            process.wait()


if __name__ == "__main__":
    if "DMLC_ROLE" in os.environ:
        work()
    else:
        sys.exit(launch(sys.argv[1] if sys.argv[1:] else "gluon"))

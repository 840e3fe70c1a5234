"""A replica trains as the user's own loop would."""

import mxinit
from mxinit.model import open_model
from mxinit.replica import Replica
from mxinit.training.objective import hybridized
from mxinit.training.steps import Training
from mxinit.worker import in_worker

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from mxnet.gluon import nn

from benchmarks.workloads import WORKLOADS
from tests.helpers import bound, randn, sequence, small_symbol

CE = gluon.loss.SoftmaxCELoss()


def ready(net, x, **settings):
    mxinit.initialize(net, mxinit.Kaiming(), x, seed=0, **settings)
    return net


@in_worker
def trained(model, data, label, loss, steps, name="sgd", **settings):
    with Replica(open_model(model)) as replica:
        batch = replica.batch(data, label)
        replica.run(batch, own_loss=loss is None)
        run = Training(replica, loss, mx.optimizer.create(name, **settings))
        return [run.step(batch) for _ in range(steps)]


@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_a_replica_trains_as_the_original_does(name, array):
    x, y = array(np.random.randn(8, 3, 6, 6)), array(np.arange(8) % 4)
    net = ready(sequence(nn.Conv2DTranspose(2, 2), nn.BatchNorm(), nn.Dense(4)), x)
    net[2].weight.lr_mult, net[0].bias.grad_req = 0.5, "null"
    losses = trained(net, [x], y, CE, 5, name, learning_rate=0.01, wd=0.1)
    trainer = gluon.Trainer(net.collect_params(), name, {"learning_rate": 0.01, "wd": 0.1})
    for expected in losses:
        with autograd.record():
            error = CE(net(x), y)
        error.backward()
        trainer.step(8)
        assert error.asnumpy().mean() == pytest.approx(expected, rel=1e-3)


def test_a_modules_replica_trains_as_fit_does():
    logits = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=4)
    module, y = bound(mx.sym.SoftmaxOutput(logits, name="softmax")), np.arange(8) % 4
    batch = mx.io.DataBatch([randn(8, 20)], [mx.nd.array(y)])
    module.init_params(mxinit.Kaiming())
    losses = trained(module, [batch], None, None, 4, learning_rate=0.3)
    module.init_optimizer(optimizer_params={"learning_rate": 0.3})
    for expected in losses:
        module.forward_backward(batch)
        module.update()
        chances = module.get_outputs()[0].asnumpy()[np.arange(8), y]
        assert -np.log(chances).mean() == pytest.approx(expected, rel=1e-4)


def test_a_replica_trains_with_real_dropout():
    module, batch = bound(small_symbol()), mx.io.DataBatch([randn(8, 20)], [mx.nd.zeros(8)])
    module.init_params(mxinit.Kaiming())
    assert len(set(trained(module, [batch], None, None, 3, learning_rate=0))) == 3


def test_sync_batch_norm_runs_on_its_own():
    net = sequence(nn.Conv2D(4, 1), gluon.contrib.nn.SyncBatchNorm(num_devices=2))
    x = randn(8, 2, 3, 3) * 9
    ready(net, x, ctx=[mx.cpu(0), mx.cpu(1)])
    assert mxinit.record(net, x)[1].std == pytest.approx(1, abs=0.01)
    assert np.isfinite(trained(net, [x], None, lambda out: out.square(), 2)).all()


class Detour(nn.Block):
    """A batch with a negative first value skips the middle layer."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Dense(5, "tanh", in_units=3), nn.Dense(4, in_units=5)
        self.middle = nn.Dense(5, "tanh", in_units=5)

    def forward(self, x):
        hidden = self.first(x)
        return self.last(hidden if x.asnumpy()[0, 0] < 0 else self.middle(hidden))


# Langevin noise is not the Trainer's, and the last one takes no bias.
OPTIMIZERS = sorted(set(mx.optimizer.Optimizer.opt_registry) - {"sgld", "groupadagrad"})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_takes_a_trainers_steps_also_when_one_skips_a_layer(name, array):
    inputs, y = np.abs(np.random.randn(7, 8, 3)), array(np.arange(8) % 4)
    inputs[3, 0, 0] = -1
    net, settings = ready(Detour(), array(inputs[0])), {"learning_rate": 0.05, "wd": 0.01}
    if name in ("sgd", "nag", "lars", "signum"):
        settings["momentum"] = 0.9

    @in_worker
    def on_a_replica():
        with Replica(open_model(net)) as replica:
            batches = [replica.batch([x], y) for x in inputs]
            replica.run(batches[0])
            run = Training(replica, CE, mx.optimizer.create(name, **settings))
            return list(map(run.step, batches))

    losses, trainer = on_a_replica(), gluon.Trainer(net.collect_params(), name, settings)
    for x, expected in zip(inputs, losses):
        with autograd.record():
            error = CE(net(array(x)), y)
        error.backward()
        trainer.step(8, ignore_stale_grad=True)
        assert error.asnumpy().mean() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["Module, classes", "3 ReLU layers"])
def test_trials_that_take_turns_go_as_each_would_alone(name):
    work, inits = WORKLOADS[name], {"kaiming": mxinit.Kaiming(), "xavier": mxinit.Xavier()}
    settings = {"optimizer_params": {"momentum": 0.9}, "rates": [0.003, 0.01], "steps": 80}
    with mx.name.NameManager():  # a Module's values follow from its parameters' names
        model = work.make()
    result = mxinit.compare(model, work.batches(), loss=work.loss, inits=inits, **settings)
    for row in result.rows:
        assert len(row.curves) == 2
        for rate, curve in row.curves.items():
            with mx.name.NameManager():
                alone = work.train(work.started(row.init), rate, len(curve))[1]
            assert curve == pytest.approx(alone, rel=1e-3)


@pytest.mark.parametrize("kind", ["L2Loss", "SigmoidBCELoss", "PoissonNLLLoss", "SDMLLoss"])
def test_a_hybridized_loss_is_the_same_loss_and_leaves_the_users_alone(kind):
    loss, output, label = getattr(gluon.loss, kind)(), randn(6, 3), randn(6, 3).abs()
    found = hybridized(loss)(output, label)
    assert found.asnumpy() == pytest.approx(loss(output, label).asnumpy(), rel=1e-5)
    assert not loss._active


@pytest.mark.parametrize(
    "on_data, on_label",
    [
        (lambda x: x.__itruediv__(2), lambda y: y),
        (lambda x: x, lambda y: y.__isub__(1)),
        (lambda x: mx.nd.clip(x, -99, 99, out=x), lambda y: y),
    ],
    ids=["data", "label", "to no effect"],
)
def test_a_change_in_place_does_not_add_up_over_steps_on_one_batch(on_data, on_label):
    def losses(own):
        net = nn.Sequential()
        net.add(nn.Lambda(lambda x: on_data(own(x))), nn.Dense(4))
        ready(net, x.copy())
        return trained(net, [x], y, lambda out, y: CE(out, on_label(own(y))), 6, learning_rate=0.1)

    x, y = randn(8, 5), mx.nd.arange(8) % 4 + 1
    assert losses(lambda array: array) == pytest.approx(losses(lambda array: array.copy()))

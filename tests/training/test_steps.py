"""A replica trains as the user's own loop would."""

import mxinit
from mxinit.arrays import as_numpy
from mxinit.model import open_model
from mxinit.replica import Replica
from mxinit.training.objective import hybridized
from mxinit.training.optimizer import OptimizerSpec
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
        optimizer_spec = OptimizerSpec(replica.model, name, settings)
        run = Training(replica, loss, replica.weights, optimizer_spec, optimizer_spec.rate)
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


def trial(model, batches, loss, optimizer, settings=None):
    """The curve of `compare` for the model as it is, at the optimizer's own rate."""
    rate = OptimizerSpec(open_model(model), optimizer, settings).rate
    task = {"loss": loss, "optimizer": optimizer, "optimizer_params": settings, "rates": [rate]}
    inits = {"own": mxinit.Keep()}
    curve = mxinit.compare(model, batches, inits=inits, steps=len(batches), **task).best.curves[
        rate
    ]
    assert len(curve) == len(batches)
    return curve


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
def test_pooled_weights_take_the_same_steps_also_when_one_skips_a_layer(name, array):
    inputs, y = np.abs(np.random.randn(7, 8, 3)), array(np.arange(8) % 4)
    inputs[3, 0, 0] = -1
    net, settings = ready(Detour(), array(inputs[0])), {"learning_rate": 0.05, "wd": 0.01}
    if name in ("sgd", "nag", "lars", "signum"):
        settings["momentum"] = 0.9

    trainer = gluon.Trainer(net.collect_params(), name, settings)
    losses = trial(net, [(array(x), y) for x in inputs], CE, trainer)
    for x, expected in zip(inputs, losses):
        with autograd.record():
            error = CE(net(array(x)), y)
        error.backward()
        trainer.step(8, ignore_stale_grad=True)
        assert error.asnumpy().mean() == pytest.approx(expected, rel=1e-4)


SCHEDULES = {
    "none": lambda: None,
    "used": lambda: mx.lr_scheduler.MultiFactorScheduler([2, 4], 0.3),
    "warm-up": lambda: mx.lr_scheduler.CosineScheduler(8, 0.02, warmup_steps=3),
    "function": lambda: lambda step: 0.03 / (1 + step),
}
SPARSE = ("sgd", "adam", "adagrad", "ftrl")


def user(kind, name, schedule):
    """A model, its loss, its optimizer, and a function that takes one of its own steps."""
    table = nn.Embedding(40, 4, sparse_grad=name in SPARSE, prefix="e_")
    net = sequence(table, nn.Dense(5, "tanh", prefix="a_"), nn.Dense(4, prefix="b_"))
    ready(net, mx.nd.zeros((8, 3)))
    optimizer = mx.optimizer.create(name, learning_rate=0.02, rescale_grad=0.3)
    optimizer.wd = 0 if name == "adagrad" else 0.01  # whose sparse step has no decay
    optimizer.lr_scheduler = SCHEDULES[schedule]()
    if schedule == "used":
        optimizer.lr_scheduler.base_lr = 0.02
    if kind == "Trainer":
        net[1].weight.lr_mult, net[2].weight.wd_mult = 0.5, 3
        trainer = gluon.Trainer(net.collect_params(), optimizer)

        def step(x, y):
            with autograd.record():
                error = CE(net(x), y)
            error.backward()
            trainer.step(8)
            return error.mean().asscalar()

        return net, CE, trainer, step
    module = bound(mx.sym.SoftmaxOutput(net(mx.sym.var("data")), name="softmax"), (8, 3))
    mxinit.initialize(module, mxinit.Kaiming(), seed=0)
    optimizer.set_lr_mult({"a_weight": 0.5})
    optimizer.set_wd_mult({"b_weight": 3})

    def step(x, y):
        module.init_optimizer(None, optimizer)
        module.forward_backward(mx.io.DataBatch([x], [y]))
        module.update()
        return -module.get_outputs()[0].pick(y).log().mean().asscalar()

    return module, None, optimizer, step


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("kind", ["Trainer", "Module"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_trial_is_the_users_step(name, kind, schedule):
    ids = mx.nd.array(np.random.randint(40, size=(6, 8, 3)))
    batches = [(x, x[:, 0] % 4) for x in ids]
    model, loss, optimizer, step = user(kind, name, schedule)
    real = [step(*batch) for batch in batches]
    if schedule == "used":
        mxinit.initialize(model, mxinit.Kaiming(), seed=0, force=True)
    else:
        model, loss, optimizer, _ = user(kind, name, schedule)
    assert trial(model, batches, loss, optimizer) == pytest.approx(real, rel=2e-4)


def test_a_named_optimizer_is_set_up_as_fit_would():
    module = bound(
        mx.sym.SoftmaxOutput(
            mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=4), name="softmax"
        )
    )
    module.init_params(
        mxinit.Scheme([mxinit.Rule(mxinit.Normal(1), role="bias")], mxinit.Kaiming())
    )
    batch, settings = (
        mx.io.DataBatch([randn(8, 20)], [mx.nd.arange(8) % 4]),
        {"wd": 1, "learning_rate": 0.1},
    )
    losses = trial(module, [batch] * 4, None, "sgd", settings)
    module.init_optimizer(optimizer_params=settings)
    for expected in losses:
        module.forward_backward(batch)
        module.update()
        chances = module.get_outputs()[0].pick(batch.label[0])
        assert -chances.log().mean().asscalar() == pytest.approx(expected, rel=1e-4)


def test_each_trial_has_python_state_of_its_own_which_is_not_frozen():
    class Gate(nn.HybridBlock):
        steps = 0

        def hybrid_forward(self, F, x):
            self.steps += 1
            return x * (self.steps > 2)

    net = ready(sequence(nn.Dense(4), Gate()), randn(8, 3))
    batches = [(randn(8, 3), mx.nd.arange(8) % 4) for _ in range(12)]
    result = mxinit.compare(
        net, batches, loss=CE, inits={"own": mxinit.Keep()}, rates=[0.1, 0.2], steps=12
    )
    for curve in result.best.curves.values():
        assert curve[:2] == pytest.approx([1.3863] * 2, 1e-4) and abs(curve[2] - 1.3863) > 0.01


def test_pooled_weights_are_aligned():
    @in_worker
    def addresses():
        with Replica(open_model(net)) as replica:
            replica.run(replica.batch([randn(2, 3)]))
            run = Training(replica, CE, replica.weights, OptimizerSpec(replica.model, "sgd"), 0.1)
            return [as_numpy(array).ctypes.data for array in run.weights.values()]

    net = ready(mxinit.MLP([5, 3], 7), randn(2, 3))
    assert not any(address % 16 for address in addresses())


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


def test_a_schedule_whose_count_is_its_length_keeps_its_shape():
    class WarmUp(mx.lr_scheduler.LRScheduler):
        def __init__(self):
            super().__init__()
            self.count = 100

        def __call__(self, step):
            return min(step, self.count) / 100

    given = mx.optimizer.SGD(lr_scheduler=WarmUp())
    spec = OptimizerSpec(open_model(gluon.nn.Dense(2)), given)
    assert spec.optimizer(spec.rate).lr_scheduler(50) == 0.5

import gc
import threading

import mxinit
from mxinit import plot

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from mxnet.gluon import nn
from mxnet.gluon.contrib import estimator

RANDOM = np.random.RandomState(0)
Y = RANDOM.randint(0, 4, 1024).astype("float32")
X = (RANDOM.randn(4, 12)[Y.astype(int)] * 0.7 + RANDOM.randn(1024, 12)).astype("float32")
LOSS = gluon.loss.SoftmaxCrossEntropyLoss


def network(*middle, ctx=None):
    net = nn.HybridSequential()
    net.add(nn.Dense(24, "relu", in_units=12), *middle, nn.Dense(4, in_units=24))
    net.initialize(mx.init.Xavier(), ctx=ctx)
    return net


def train(net, x=X, y=Y, steps=160, rate=0.1, array=mx.nd.array, loss=None, after=None):
    trainer, loss = (
        gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": rate}),
        loss or LOSS(),
    )
    losses = []
    for step in range(steps):
        rows = slice(step * 32 % len(x), step * 32 % len(x) + 32)
        with autograd.record():
            value = loss(net(array(x[rows])), array(y[rows]))
        value.backward()
        trainer.step(32)
        losses.append(value.asnumpy().mean())
        if after:
            after()
    return losses


def kinds(watch):
    assert not watch.failure
    return [finding.kind for finding in watch.diagnose().findings]


def symbol():
    hidden = mx.sym.relu(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=24, name="hidden"))
    return mx.sym.FullyConnected(mx.sym.Dropout(hidden, p=0.1), num_hidden=4, name="head")


def fit(module):
    mx.random.seed(1)
    options = {"initializer": mx.init.Xavier(), "optimizer_params": {"learning_rate": 0.1}}
    module.fit(mx.io.NDArrayIter(X, Y, 32), num_epoch=4, **options)
    return [x.asnumpy() for x in module.get_params()[0].values()]


@pytest.mark.parametrize("hybridized", [False, True])
@pytest.mark.parametrize("every", [None, 7])
def test_training_is_bit_identical_and_the_loss_is_the_loops_own(array, hybridized, every):
    def run():
        mx.random.seed(1)
        net = network(nn.BatchNorm(in_channels=24), nn.Dropout(0.2))
        net.hybridize(hybridized)
        losses = train(net, steps=40, array=array)
        return losses, [p.data().asnumpy() for p in net.collect_params().values()]

    losses, weights = run()
    with mxinit.watch(every) as watch:
        watched_losses, watched_weights = run()
    assert watched_losses == losses
    assert all((a == b).all() for a, b in zip(weights, watched_weights))
    assert watch.losses[1] == pytest.approx(losses, rel=1e-5)
    assert kinds(watch) == []
    if every:
        assert [trace.step for trace in watch.traces] == [0, 7, 14, 21, 28, 35, 39]


@pytest.mark.parametrize("contexts", [1, 2])
def test_a_module_is_bit_identical(contexts):
    def module():
        ctx = [mx.cpu(i) for i in range(contexts)]
        return mx.mod.Module(mx.sym.SoftmaxOutput(symbol(), name="softmax"), context=ctx)

    weights = fit(module())
    with mxinit.watch(every=10) as watch:
        assert all((a == b).all() for a, b in zip(weights, fit(module())))
    assert kinds(watch) == []
    assert watch.losses[1][0] == pytest.approx(np.log(4), abs=0.5)
    assert "constant output" in watch.diagnose().summary


def test_the_output_of_a_custom_loss_is_not_taken_for_the_loss():
    class Softmax(mx.operator.CustomOp):
        def forward(self, is_train, req, in_data, out_data, aux):
            self.assign(out_data[0], req[0], in_data[0].softmax())

        def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
            self.assign(in_grad[0], req[0], out_data[0] - in_data[1].one_hot(4))

    @mx.operator.register("watched_softmax")
    class Properties(mx.operator.CustomOpProp):
        def __init__(self):
            super().__init__(need_top_grad=False)

        def list_arguments(self):
            return ["data", "label"]

        def infer_shape(self, shapes):
            return [shapes[0], shapes[0][:1]], shapes[:1], []

        def create_operator(self, *_):
            return Softmax()

    with mxinit.watch() as watch:
        fit(mx.mod.Module(mx.sym.Custom(symbol(), name="softmax", op_type="watched_softmax")))
    assert kinds(watch) == [] and watch.losses == ([], [])
    assert "loss is unknown" in str(watch.diagnose())


def test_a_chain_of_modules_has_the_loss_of_the_last():
    chain = mx.mod.SequentialModule().add(mx.mod.Module(symbol(), label_names=[]))
    last = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=4, name="last")
    last = mx.mod.Module(mx.sym.SoftmaxOutput(last, name="softmax"))
    with mxinit.watch() as watch:
        fit(chain.add(last, take_labels=True, auto_wiring=True))
    assert kinds(watch) == [] and watch.losses[1][0] > 1.1


def test_the_estimator():
    net, loader = network(), gluon.data.DataLoader(gluon.data.ArrayDataset(X, Y), 32)
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
    with mxinit.watch() as watch:
        estimator.Estimator(net, LOSS(), trainer=trainer, context=mx.cpu()).fit(loader, epochs=3)
    assert kinds(watch) == [] and len(watch.losses[0]) == 96


def test_two_contexts_with_a_backward_pass_each():
    contexts = [mx.cpu(0), mx.cpu(1)]
    net = network(ctx=contexts)
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
    with mxinit.watch() as watch:
        for rows in np.arange(3072).reshape(-1, 32) % 1024:
            parts = (gluon.utils.split_and_load(values[rows], contexts) for values in (X, Y))
            with autograd.record():
                losses = [LOSS()(net(x), y) for x, y in zip(*parts)]
            for loss in losses:
                loss.backward()
            trainer.step(32)
    assert kinds(watch) == [] and len(watch.losses[0]) == 96


def test_blocks_that_are_never_called_as_a_whole():
    net = network()

    class InPieces:
        collect_params = net.collect_params

        def __call__(self, x):
            return net[1](net[0](x).reshape(32, 24))

    with mxinit.watch() as watch:
        train(InPieces())
    assert kinds(watch) == []
    assert [layer.kind for layer in watch.traces[-1].layers] == ["dense", "relu", "dense"]


def test_nothing_stays_patched_also_after_an_error():
    def functions():
        owners = (mx.nd.NDArray, gluon.Trainer, gluon.Block, mx.mod.Module, autograd)
        return [dict(vars(owner)) for owner in owners]

    before = functions()
    with pytest.raises(ZeroDivisionError), mxinit.watch():
        train(network(), steps=3, after=lambda: 1 / 0)
    assert functions() == before


def test_a_failure_of_ours_does_not_stop_the_training():
    class Full:
        def __getattr__(self, name):
            return lambda *args, **kwargs: 1 / 0

    with mxinit.watch(every=2, writer=Full()) as watch:
        assert len(train(network(), steps=10)) == 10
    assert "ZeroDivisionError" in str(watch.diagnose())


def test_nothing_trained_in_this_thread():
    with mxinit.watch() as watch:
        thread = threading.Thread(target=train, args=(network(),), kwargs={"steps": 2})
        thread.start()
        thread.join()
    assert "Nothing trained" in str(watch.diagnose())


def test_sorted_batches_are_blamed_and_not_the_rate():
    order = np.argsort(Y, kind="stable")
    with mxinit.watch() as watch:
        train(network(), X[order], Y[order], rate=2)
    assert kinds(watch)[0] == "ordered_batches"


@pytest.mark.parametrize("is_cleared", [False, True])
def test_piled_gradients(is_cleared):
    net = network()
    net.collect_params().setattr("grad_req", "add")
    with mxinit.watch() as watch:
        train(net, after=net.collect_params().zero_grad if is_cleared else None)
    assert kinds(watch)[:1] == ([] if is_cleared else ["piled_gradient"])


@pytest.mark.parametrize("is_measured", [False, True])
def test_fixed_statistics(is_measured):
    net = network(nn.BatchNorm(use_global_stats=True, in_channels=24))
    if is_measured:
        net[1].running_var.set_data(mx.nd.random.uniform(500, 1000, 24))
    with mxinit.watch() as watch:
        train(net, X * 40, rate=0.01)
    assert ("fixed_statistics" in kinds(watch)) != is_measured


@pytest.mark.parametrize("scale", [255, 1])
def test_prediction_on_another_scale(scale):
    net = network()
    with mxinit.watch() as watch:
        train(net)
        net(mx.nd.array(X[:100] * scale))
    assert kinds(watch) == ["prediction_differs"] * (scale > 1) and watch.diagnose().ok


def test_nan_in_the_data_is_found_at_its_step_and_the_rate_is_not_blamed():
    x = X.copy()
    x[5 * 32 + 3, 2] = np.nan
    with mxinit.watch() as watch:
        train(network(), x)
    first = watch.diagnose().findings[0]
    assert (first.kind, first.source, first.step, first.severity) == (
        "non_finite",
        "data",
        5,
        "error",
    )
    assert "rate_too_high" not in kinds(watch)


def test_nan_in_the_loss():
    with mxinit.watch() as watch:
        train(network(), loss=lambda output, _: output.log().mean(axis=1), steps=5)
    assert [f.source for f in watch.diagnose().findings if f.kind == "non_finite"] == ["loss"]


@pytest.mark.parametrize(("rate", "kind"), [(300, "rate_too_high"), (1e-8, "rate_too_low")])
def test_the_rate_is_blamed_where_it_is_the_cause(rate, kind):
    with mxinit.watch() as watch:
        train(network(), rate=rate)
    assert kinds(watch)[0] == kind


def test_a_dead_start_is_blamed():
    net = network()
    net.initialize(mx.init.Zero(), force_reinit=True)
    with mxinit.watch() as watch:
        train(net)
    assert kinds(watch)[0] == "duplicate_units" and not watch.diagnose().ok


def test_the_plot_has_the_loss_of_every_step():
    with mxinit.watch(every=10) as watch:
        losses = train(network(), steps=30)
    assert plot.training(watch).axes[0].lines[0].get_ydata() == pytest.approx(losses, rel=1e-5)


def test_a_new_trainer_goes_on_with_the_run():
    net = network()
    with mxinit.watch() as watch:
        train(net, steps=120)
        train(net, steps=20, rate=1000)
    first = watch.diagnose().findings[0]
    assert first.kind == "rate_too_high" and 120 <= first.step < 125


def test_a_second_softmax_in_the_loop():
    with mxinit.watch() as watch:
        train(network(), loss=lambda output, label: LOSS()(mx.nd.softmax(output), label))
    assert kinds(watch) == ["limited_output"]


def test_one_nan_label_is_seen_though_the_loss_hides_it():
    with mxinit.watch() as watch:
        train(network(), y=np.where(np.arange(len(Y)) == 29 * 32, np.nan, Y))
    assert [(f.kind, f.step) for f in watch.diagnose().findings] == [("non_finite", 29)]


@pytest.mark.parametrize("every", [None, 1])
def test_no_code_of_the_users_runs_more_often_while_they_train(every):
    def run():
        mx.random.seed(1)
        stream, calls = np.random.RandomState(0), []

        class Centred(gluon.Block):
            centre = 0

            def forward(self, output, label):
                calls.append(1)
                self.centre = 0.9 * self.centre + 0.1 * output.detach().mean(axis=0)
                return LOSS()(output - self.centre, label)

        net = nn.Sequential()
        net.add(nn.Lambda(lambda x: x + mx.nd.array(stream.randn(*x.shape))), network())
        return train(net, steps=20, loss=Centred()), len(calls)

    expected = run()
    with mxinit.watch(every) as watch:
        assert run() == expected
    assert kinds(watch) == [] and len(watch.traces) >= (20 if every else 2)


def test_memory_is_bounded_where_backward_is_never_called():
    def arrays():
        return sum(isinstance(item, mx.nd.NDArray) for item in gc.get_objects())

    net, before = network(), arrays()
    with mxinit.watch():
        for _ in range(300):
            with autograd.record():
                loss = net(mx.nd.array(X)).square()
            autograd.grad(loss, [net[0].weight.data()])
        assert arrays() - before < 60

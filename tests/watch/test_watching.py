import gc
import inspect
import signal
import threading
import time

import mxinit
from mxinit import plot

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from mxnet.gluon import nn
from mxnet.gluon.contrib import estimator

from benchmarks.outcomes import suggestion
from benchmarks.workloads import WORKLOADS
from tests.helpers import python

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
    findings = watch.diagnose().findings
    assert not watch.failure
    return [finding.kind for finding in findings]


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


def deep(depth=12):
    net = nn.HybridSequential()
    net.add(*(nn.Dense(24, "relu") for _ in range(depth)), nn.Dense(4))
    net.initialize()
    return net


def test_a_remedy_has_been_tried_and_cures_the_real_loop():
    with mxinit.watch() as watch:
        train(deep(), rate=0.03, loss=lambda output, y: LOSS()(output.astype("float32"), y))
    first = watch.diagnose().findings[0]
    assert (first.kind, first.severity) == ("vanishing_signal", "error")
    assert first.remedy["init"] == "suggest" and "got to a loss of" in first.message
    net, batches = deep(), list(zip(X.reshape(32, 32, 12), Y.reshape(32, 32)))
    net.initialize(mxinit.suggest(net, batches=batches, loss=LOSS()), force_reinit=True)
    assert np.mean(train(net, rate=0.03 * first.remedy["rate_factor"])[-20:]) < 0.7


def test_a_run_that_learns_slowly_gets_a_warning_with_a_remedy():
    with mxinit.watch() as watch:
        train(network(), rate=0.004, steps=200)
    result = watch.diagnose()
    assert result.ok and result.findings[0].kind in ("rate_too_low", "slow_learning")
    assert result.findings[0].remedy


def test_a_run_with_half_of_the_possible_gain_needs_no_trial():
    calls = []

    class Counting(gluon.Block):
        def forward(self, output, label):
            calls.append(1)
            return LOSS()(output, label)

    with mxinit.watch() as watch:
        train(network(), steps=600, loss=Counting())
    assert kinds(watch) == [] and len(calls) < 2 * 600


def test_ctrl_c_skips_the_trials(request):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))

    class Interrupting(gluon.Block):
        def forward(self, output, label):
            if "Remedies" in {
                type(x.frame.f_locals.get("self")).__name__ for x in inspect.stack(0)
            }:
                signal.raise_signal(signal.SIGINT)
                time.sleep(0.2)
            return LOSS()(output, label)

    with mxinit.watch() as watch:
        train(deep(), loss=Interrupting())
    first = watch.diagnose().findings[0]
    assert first.kind == "vanishing_signal" and not first.remedy and "untried" in first.message


def test_a_failure_of_ours_comes_first():
    class Full:
        def __getattr__(self, name):
            return lambda *args, **kwargs: 1 / 0

    with mxinit.watch(every=2, writer=Full()) as watch:
        train(network(), steps=10)
    text = str(watch.diagnose())
    assert text.startswith("mxinit failed") and "Nothing found" not in text


def test_a_policy_gradient_is_not_judged_and_the_verdict_says_so():
    net = network()
    trainer = gluon.Trainer(net.collect_params(), "sgd")
    with mxinit.watch() as watch:
        for _ in range(10):
            moves = [net(mx.nd.array(row[None])).argmax(axis=1) for row in X[:4]]
            with autograd.record():
                loss = LOSS()(net(mx.nd.array(X[:4])), mx.nd.concat(*moves, dim=0)) * mx.nd.array(
                    Y[:4] - 1
                )
            loss.backward()
            trainer.step(4)
    assert kinds(watch) == [] and str(watch.diagnose()).startswith("mxinit cannot follow")


def test_a_constant_outputs_loss_at_a_batch_size_of_one():
    x, y = mx.nd.array([[0, 0], [0, 1], [1, 0], [1, 1]]), mx.nd.array([0, 1, 1, 0])
    net = nn.Dense(1)
    net.initialize()
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.01})
    with mxinit.watch() as watch:
        for row in np.arange(400) % 4:
            with autograd.record():
                loss = gluon.loss.L2Loss()(net(x[row : row + 1]), y[row : row + 1])
            loss.backward()
            trainer.step(1)
    constant = float(watch.diagnose().summary.rpartition(" ")[2].rstrip("."))
    assert constant == pytest.approx(0.125, abs=0.005)


def test_long_accumulation_is_counted_in_updates():
    net = network()
    net.collect_params().setattr("grad_req", "add")
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.5})
    with mxinit.watch() as watch:
        for rows in np.arange(5 * 50 * 4).reshape(5, 50, 4):
            for part in rows:
                with autograd.record():
                    loss = LOSS()(net(mx.nd.array(X[part])), mx.nd.array(Y[part]))
                loss.backward()
            trainer.step(200)
            net.collect_params().zero_grad()
    assert len(watch.losses[0]) == 5 and "piled_gradient" not in kinds(watch)


def test_the_updates_of_a_transposed_convolution_are_measured_as_they_are():
    x, net = mx.nd.random.randn(4, 1, 8, 8), nn.HybridSequential()
    net.add(nn.Conv2D(16, 4, 2, 1, activation="relu"), nn.Conv2DTranspose(2, 4, 2, 1))
    net.initialize(mx.init.Xavier())
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1e-7})
    with mxinit.watch(every=1) as watch:
        for _ in range(40):
            with autograd.record():
                loss = LOSS(axis=1)(net(x), (x > 0)[:, 0])
            loss.backward()
            trainer.step(4)
    assert (
        0 < max(p.update or 0 for t in watch.traces for p in t.params if p.role == "weight") < 1e-6
    )


def test_a_layer_in_a_list_is_named():
    class Listed(gluon.Block):
        def __init__(self):
            super().__init__()
            self.layers, self.head = [nn.Dense(24, "relu", prefix="listed_")], nn.Dense(4)

        def forward(self, x):
            return self.head(self.layers[0](x))

    net = Listed()
    net.initialize()
    net.layers[0].initialize()
    with mxinit.watch() as watch:
        train(net)
    first = watch.diagnose().findings[0]
    assert first.kind == "no_gradient" and "listed_weight" in first.message


def test_amps_loss_scale_is_not_taken_for_the_loss():
    code = """
import mxinit, mxnet as mx
from mxnet.contrib import amp
amp.init(target_precision_ops=[])
net, x = mxinit.MLP([16], 2), mx.nd.random.randn(200, 32, 8)
net.initialize(mxinit.Kaiming())
trainer = mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1e-5})
amp.init_trainer(trainer)
with mxinit.watch() as watch:
    for part in x:
        with mx.autograd.record():
            loss = mx.gluon.loss.SoftmaxCELoss()(net(part), part[:, 0] > 0)
            with amp.scale_loss(loss, trainer) as scaled:
                mx.autograd.backward(scaled)
        trainer.step(32)
print(watch.losses[1][0], watch.diagnose().findings[0].remedy["rate_factor"])
"""
    loss, factor = map(float, python("-c", code).split())
    assert 0.3 < loss < 2 and 1e3 <= factor <= 1e5


@pytest.mark.parametrize("kind", ["sparse", "cross-entropy", "smooth L1"])
def test_a_module_with_sparse_gradients_or_a_hand_written_loss_is_healthy(kind):
    ids, label = np.arange(2000) % 50, mx.sym.var("label")
    targets = np.random.RandomState(0).uniform(0.1, 0.9, (50, 1))[ids]
    table = mx.sym.var("table_weight", stype="row_sparse" if kind == "sparse" else "default")
    settings = {"input_dim": 50, "output_dim": 8, "sparse_grad": kind == "sparse"}
    out = mx.sym.FullyConnected(
        mx.sym.Embedding(mx.sym.var("data"), table, **settings), num_hidden=1
    )
    p = mx.sym.sigmoid(out)
    ends = {
        "sparse": mx.sym.LinearRegressionOutput(out, label),
        "cross-entropy": mx.sym.MakeLoss(-label * mx.sym.log(p) - (1 - label) * mx.sym.log(1 - p)),
        "smooth L1": mx.sym.MakeLoss(mx.sym.smooth_l1(out - label, scalar=1)),
    }
    data = mx.io.NDArrayIter(
        ids, targets - 0.5 * (kind == "smooth L1"), 40, True, label_name="label"
    )
    options = {"optimizer": "adam", "optimizer_params": {"learning_rate": 0.02}}
    with mxinit.watch() as watch:
        module = mx.mod.Module(ends[kind], label_names=["label"])
        module.fit(
            data, eval_metric="loss", num_epoch=4, initializer=mx.init.Normal(0.3), **options
        )
    assert kinds(watch) == []


def test_sparse_data_and_weights_get_a_tried_remedy():
    data, weight = (
        mx.sym.var("data", stype="csr"),
        mx.sym.var("w_weight", shape=(12, 4), stype="row_sparse"),
    )
    module = mx.mod.Module(mx.sym.SoftmaxOutput(mx.sym.sparse.dot(data, weight), name="softmax"))
    batches = mx.io.NDArrayIter(mx.nd.array(X).tostype("csr"), Y, 32, last_batch_handle="discard")
    with mxinit.watch() as watch:
        module.fit(batches, num_epoch=4, optimizer_params={"learning_rate": 1e-5})
    assert (
        kinds(watch)[0] in ("rate_too_low", "no_learning") and watch.diagnose().findings[0].remedy
    )


def test_a_remedy_is_tried_on_all_batches_where_rows_recur_by_chance():
    work = WORKLOADS["MaskNet, adam"]  # 5,760 samples, of 576 possible pairs of ids
    with mxinit.watch() as run:
        work.train(work.started(mxinit.Xavier()), 1e-5, 300)
    remedy = run.diagnose().findings[0].remedy
    init = suggestion("MaskNet, adam") if remedy["init"] else mxinit.Xavier()
    assert work.train(work.started(init), 1e-5 * remedy["rate_factor"], 300)[0] < 0.35

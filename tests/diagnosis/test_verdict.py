"""The checks name causes, and training grades them."""

import dataclasses

import mxinit
from mxinit import Kaiming, MxinitError, diagnose

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

from benchmarks.workloads import WORKLOADS
from benchmarks.workloads.nets import chain, dense
from benchmarks.workloads.workload import OPTIMIZERS
from tests.diagnosis.test_causes import CE, X, Y, assert_learns, judged


@pytest.mark.parametrize(
    ("name", "init", "optimizer", "rate", "kind"),
    [
        ("4 sigmoid layers", mxinit.Xavier(), "sgd", 0.03, "collapsed"),
        ("4 sigmoid layers", mxinit.Xavier(), "adam", 0.01, None),
        ("20 ReLU layers", mxinit.Uniform(), "sgd", 0.01, "vanishing_signal"),
        ("3 ReLU layers", Kaiming(), "sgd", 3, "rate_too_high"),
        ("3 ReLU layers", Kaiming(), "adam", 1e-8, "rate_too_low"),
        ("3 ReLU layers", Kaiming(), "sgd", 0.01, None),
    ],
)
def test_an_error_means_that_it_does_not_train(name, init, optimizer, rate, kind):
    work = dataclasses.replace(WORKLOADS[name], optimizer=optimizer)
    stepper = mx.optimizer.create(optimizer, learning_rate=rate, **OPTIMIZERS[optimizer])
    result = diagnose(work.started(init), batches=work.epoch(), loss=CE, optimizer=stepper)
    assert [f.kind for f in result.findings if f.severity == "error"][:1] == [kind] * bool(kind)
    assert (work.train(work.started(init), rate, 200)[0] > 0.9 * work.constant_loss()) == bool(kind)
    if not kind:
        assert_learns(result)


@pytest.mark.parametrize("init", [Kaiming(), mxinit.Normal(1e-4)])
def test_where_no_start_learns_nothing_is_an_error(init):
    net, x = dense(3, 4), np.random.randn(40, 32, 20)
    mxinit.initialize(net, init, x[0], seed=0)
    batches = list(zip(x, np.random.randint(4, size=(40, 32))))
    result = diagnose(net, batches=batches, loss=CE, optimizer="adam", steps=100)
    assert result.ok and len(result.findings) >= 1


def test_a_clean_verdict_says_how_far_the_loss_fell_and_a_rate_says_for_which_step():
    assert "a constant output has 2.3" in str(judged(dense(1, 10), optimizer="adam"))
    result = judged(dense(1, 10), optimizer=mx.optimizer.SGD(learning_rate=1e-8))
    assert "trainer.step(128)" in result.findings[0].message


def test_an_initialization_that_has_to_change_is_named_before_the_learning_rate():
    optimizer = mx.optimizer.SGD(learning_rate=100)
    work = WORKLOADS["20 ReLU layers"]
    net = work.started(mxinit.Normal(1))
    first, second = diagnose(net, batches=work.epoch(), loss=CE, optimizer=optimizer).findings[:2]
    assert (first.kind, second.kind) == ("exploding_signal", "rate_too_high")
    assert first.remedy == second.remedy and first.remedy["init"] == "suggest"


def test_an_optimizer_without_a_rate_gets_no_advice_about_one():
    result = judged(dense(30, 10), init=mxinit.Uniform(), optimizer="adadelta")
    assert not result.ok and not any("rate" in finding.kind for finding in result.findings)


def test_the_data_is_given_once():
    with pytest.raises(MxinitError, match="not both"):
        judged(dense(1, 10), batches=[(X, Y)])


class Hooked(nn.Block):
    def __init__(self, reads):
        super().__init__()
        self.body, self.head, self.taken, self.reads = nn.Dense(8), nn.Dense(10), {}, reads
        self.body.register_forward_hook(lambda _, __, output: self.taken.update(mid=output))

    def forward(self, x):
        hidden = self.body(x)
        return self.head(self.taken["mid"] if self.reads else hidden)


@pytest.mark.parametrize("has_run", [False, True])
def test_data_that_passes_through_a_hook_is_refused(has_run):
    net = Hooked(False)
    assert_learns(judged(net, optimizer="adam"))
    if has_run:
        net(mx.nd.array(X))
    net.reads = True
    with pytest.raises(MxinitError, match="through a forward hook"):
        diagnose(net, X)


def test_layers_that_are_skipped_at_random_are_not_taken_for_each_other():
    class Skipping(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = x + layer(x) if np.random.rand() < 0.6 else x
            return x

    net = nn.Sequential()
    net.add(chain(*(nn.Dense(64, "relu", in_units=64) for _ in range(5)), kind=Skipping))
    net.add(nn.Dense(10, in_units=64))
    net.initialize(mxinit.LeCun())
    for _ in range(4):
        assert_learns(diagnose(net, X, label=Y, loss=CE, optimizer="adam", steps=50))


def diagnosed_and_trained(work, init, rate):
    """The diagnosis with the workload's optimizer, and what is left of a constant's loss."""
    (x,), task = work.task()
    settings = {"learning_rate": rate, **OPTIMIZERS[work.optimizer]}
    optimizer = mx.optimizer.create(work.optimizer, **settings)
    left = work.train(work.started(init), rate)[0] / work.constant_loss()
    return diagnose(work.started(init), x, **task, optimizer=optimizer), left


def test_a_weight_behind_a_threshold_that_training_soon_crosses_is_not_idle():
    result, left = diagnosed_and_trained(WORKLOADS["sparse coding, sgd"], mxinit.Normal(0.003), 0.1)
    assert left < 0.5
    assert_learns(result)


@pytest.mark.parametrize("cut", ["stop_gradient", "sign", "round"])
def test_a_cut_graph_is_an_error_even_if_the_last_layer_learns(cut):
    net = chain(nn.Dense(64), nn.HybridLambda(cut), nn.Dense(10))
    result = judged(net, optimizer=mx.optimizer.Adam(0.01))
    assert not result.ok and result.findings[0].kind == "no_gradient"


def test_a_loss_with_a_large_constant_part_is_not_taken_for_a_standstill():
    result = judged(dense(1, 10), loss=lambda y, t: CE(y, t) + 200, optimizer=mx.optimizer.Adam())
    assert_learns(result)


@pytest.mark.parametrize("seed", range(4))
def test_a_task_with_little_to_learn_is_no_error(seed):
    stream = np.random.RandomState(seed)
    x = stream.randn(4096, 4)
    label = x[:, 0] + 10 * stream.randn(4096) > 0
    assert judged(dense(1, 2, width=8), x, 1.0 * label, optimizer=mx.optimizer.SGD()).ok


def test_a_trainer_of_another_net_is_named():
    net, other = dense(1, 10), dense(1, 10)
    for model in (net, other):
        mxinit.initialize(model, Kaiming(), X, seed=0)
    for params, kinds in [(other, ["no_gradient"]), (net, []), (net[1], [])]:
        trainer = mx.gluon.Trainer(params.collect_params(), "adam")
        found = diagnose(net, X, label=Y, loss=CE, optimizer=trainer).findings
        assert [finding.kind for finding in found] == kinds


@pytest.mark.parametrize(("backbone", "severity"), [("null", "error"), ("write", "warning")])
def test_a_last_layer_that_was_replaced_after_the_trainer_was_made(backbone, severity):
    old = chain(nn.Dense(32, "relu"), nn.Dense(5))
    net = chain(old[0], nn.Dense(10))
    for model in (old, net):
        mxinit.initialize(model, Kaiming(), X, seed=0)
    old[0].collect_params().setattr("grad_req", backbone)
    trainer = mx.gluon.Trainer(old.collect_params(), "adam")
    (finding,) = diagnose(net, X, label=Y, loss=CE, optimizer=trainer).findings
    assert (finding.kind, finding.severity) == ("no_gradient", severity)
    mx.gluon.Trainer(net[1].collect_params(), "adam")
    assert diagnose(net, X, label=Y, loss=CE, optimizer=trainer).ok == (backbone == "write")


def test_a_trial_leaves_out_what_the_trainer_does():
    def verdict(part):
        net = dense(3, 10)
        mxinit.initialize(net, mxinit.Normal(0.003), X, seed=0)
        trainer = mx.gluon.Trainer(net[part].collect_params(), "adam", {"learning_rate": 0.003})
        return diagnose(net, X, label=Y, loss=CE, optimizer=trainer).ok

    assert verdict(slice(None)) and not verdict(-1)

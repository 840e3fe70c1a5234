"""With an optimizer, training decides whether a doubtful start is an error."""

import dataclasses
import itertools

import mxinit
from mxinit import Kaiming, diagnose
from mxinit.diagnosis.diagnose import Examination
from mxinit.model import open_model
from mxinit.replica import Replica
from mxinit.training.trials import mean_loss
from mxinit.worker import in_worker

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

from benchmarks.verdicts import POOR_STARTS
from benchmarks.workloads import WORKLOADS
from benchmarks.workloads.nets import chain, conv, dense
from benchmarks.workloads.workload import OPTIMIZERS
from tests.diagnosis.test_causes import CE, X, Y, judged, noisy_loss


def diagnosed_and_trained(work, init, rate):
    """The diagnosis with the workload's optimizer, and what is left of a constant's loss."""
    (x,), task = work.task()
    settings = {"learning_rate": rate, **OPTIMIZERS[work.optimizer]}
    optimizer = mx.optimizer.create(work.optimizer, **settings)
    left = work.train(work.started(init), rate)[0] / work.constant_loss()
    return diagnose(work.started(init), x, **task, optimizer=optimizer), left


@pytest.mark.parametrize(
    ("name", "init"),
    [
        ("4 sigmoid layers", mxinit.Xavier()),  # by its statistics alone, an error
        ("LSTM, 2 layers", mxinit.Uniform(0.1)),  # by them, a warning
    ],
)
@pytest.mark.parametrize(("optimizer", "rate"), [("sgd", 0.1), ("adam", 0.01)])
def test_a_weak_start_is_an_error_only_if_it_stops_this_optimizer(name, init, optimizer, rate):
    work = dataclasses.replace(WORKLOADS[name], optimizer=optimizer)
    result, left = diagnosed_and_trained(work, init, rate)
    assert result.findings and result.ok == (optimizer == "adam")
    assert left < 0.9 if result.ok else left > 0.98


@pytest.mark.parametrize(
    "init",
    [
        mxinit.Scheme([mxinit.Rule(mxinit.Constant(-3), role="bias")], mxinit.Uniform()),
        mxinit.Normal(1),
    ],
    ids=["how frequent each letter is", "a little of one batch"],
)
def test_a_start_is_not_cleared_by_learning(init):
    result, left = diagnosed_and_trained(WORKLOADS["GRU, 3 layers"], init, 0.001)
    assert left > 0.98 and not result.ok


@pytest.mark.parametrize(
    ("name", "rate", "trains"),
    [
        ("Siamese, sgd", 0.003, False),  # by its statistics alone, a warning
        ("deep sets", 3e-5, True),  # by them, an error
        ("12 tanh layers", 0.001, False),
        ("Module, classes", 1e-6, False),
    ],
)
def test_large_weights_are_judged_on_samples_that_the_trial_held_out(name, rate, trains):
    result, left = diagnosed_and_trained(WORKLOADS[name], mxinit.Normal(1), rate)
    assert result.findings and result.ok == trains
    assert left < 0.4 if trains else left > 0.9


@pytest.mark.parametrize("size", [16, 128])
def test_large_weights_are_not_cleared_if_no_samples_can_be_held_out(size):
    """One batch is too small. In the other, it is not clear which label is whose."""
    label = Y[:size] if size == 16 else Y.reshape(2, 64)
    result = judged(
        dense(5, 10),
        X[:size],
        label,
        lambda output, label: CE(output, label.reshape(-1)),
        mxinit.Normal(1),
        optimizer=mx.optimizer.Adam(0.01),
    )
    assert not result.ok and result.findings[0].kind == "exploding_signal"


@pytest.mark.parametrize("name", ["deep and cross, adam", "DeepFM, adam"])
def test_a_dead_branch_beside_a_working_one_is_a_warning(name):
    dead = mxinit.Scheme([mxinit.Rule(mxinit.Constant(-3), role="bias")], mxinit.Uniform())
    result, left = diagnosed_and_trained(WORKLOADS[name], dead, 0.01)
    assert left < 0.6 and result.ok and result.findings[0].kind == "dead_units"


@pytest.mark.parametrize(("init", "trains"), [(mxinit.Normal(0.003), False), (Kaiming(), True)])
def test_a_start_that_looks_sound_and_collapses_in_training_is_an_error(init, trains):
    work = WORKLOADS["GroupNorm, sgd"]
    (x,), task = work.task()
    assert not diagnose(work.started(init), x, **task).findings
    result, left = diagnosed_and_trained(work, init, 0.01)
    assert [finding.kind for finding in result.findings] == ["collapsed"] * (not trains)
    assert left < 0.3 if trains else left > 0.98


@pytest.mark.parametrize(
    ("rate", "most"), [(0.07, 0.3), (0.04, 0.7)], ids=["within the trial", "just as it ends"]
)
def test_a_warning_stays_one_if_the_net_begins_to_learn(rate, most):
    work = dataclasses.replace(WORKLOADS["LeNet"], optimizer="sgd")
    result, left = diagnosed_and_trained(work, mxinit.Uniform(), rate)
    assert left < most and result.ok and result.findings[0].kind == "vanishing_signal"


@pytest.mark.parametrize(
    ("name", "init", "trains"),
    [
        ("pyramid, adam", mxinit.Normal(0.003), True),
        ("Inception, adam", mxinit.Uniform(), True),
        ("capsules, adam", mxinit.Normal(0.003), False),
    ],
    ids=["many labels", "a weak signal", "few labels and a faint signal"],
)
def test_a_late_take_off_under_adam_counts_unless_noise_would_drown_it(name, init, trains):
    result, left = diagnosed_and_trained(WORKLOADS[name], init, 0.001)
    assert result.findings[0].kind == "vanishing_signal" and result.ok == trains
    assert left < 0.5 if trains else left > 0.98


@pytest.mark.parametrize(
    ("name", "start", "rate"),
    [
        ("distillation, sgd", "positive", 0.03),
        ("Perceiver, sgd", "positive", 0.1),
        ("atrous pyramid, adam", "tiny", 0.001),
        ("deconvolutions, adam", "tiny", 0.01),
        ("Perceiver, adam", "negative biases", 0.001),
    ],
    ids=[
        "takes off late under SGD",
        "explodes after it took off",
        "is slow to learn the labels' mean",
        "is far below a constant's loss",
        "does well on held-out samples",
    ],
)
def test_a_slow_start_that_trains_is_a_warning(name, start, rate):
    result, left = diagnosed_and_trained(WORKLOADS[name], POOR_STARTS[start], rate)
    assert left < 0.85 and result.ok and result.findings


def test_a_weight_behind_a_threshold_that_training_soon_crosses_is_not_idle():
    result, left = diagnosed_and_trained(WORKLOADS["sparse coding, sgd"], mxinit.Normal(0.003), 0.1)
    assert left < 0.5 and result.ok


@pytest.mark.parametrize("cut", ["stop_gradient", "sign", "round"])
def test_a_cut_graph_is_an_error_even_if_the_last_layer_learns(cut):
    net = chain(nn.Dense(64), nn.HybridLambda(cut), nn.Dense(10))
    result = judged(net, optimizer=mx.optimizer.Adam(0.01))
    assert not result.ok and result.findings[0].kind == "no_gradient"


@pytest.mark.parametrize(
    ("name", "init", "rate", "trains"),
    [
        ("cross stage, sgd", mxinit.Normal(1), 0.01, False),
        ("back projection, adam", mxinit.Xavier(), 0.001, True),
    ],
)
def test_a_small_gain_clears_a_high_loss_only_if_the_units_live(name, init, rate, trains):
    result, left = diagnosed_and_trained(WORKLOADS[name], init, rate)
    assert result.findings[0].kind == "high_loss" and result.ok == trains
    assert left < 0.5 if trains else left > 0.98


def test_a_use_that_creeps_up_over_the_whole_trial_is_no_take_off():
    work = WORKLOADS["upscaling, adam"]
    result, left = diagnosed_and_trained(work, mxinit.Uniform.between(0, 0.1), 0.001)
    assert left > 0.98 and not result.ok


def test_a_net_that_dies_by_chance_in_one_trial_gets_a_warning():
    work = WORKLOADS["8 convolutions"]
    result, left = diagnosed_and_trained(work, work.authors, 0.01)
    assert left < 0.3 and result.ok and "either way" in result.findings[0].message


def test_zero_layers_that_wake_up_in_turn_are_not_said_to_get_no_gradient():
    def make():
        return chain(*(conv(4, "softrelu") for _ in range(3)), conv(1, None))

    work = dataclasses.replace(WORKLOADS["U-Net, denoising"], make=make)
    result, left = diagnosed_and_trained(work, mxinit.Constant(0), 0.01)
    assert left < 0.3 and result.ok and result.findings[0].kind == "duplicate_units"


def test_a_loss_with_a_large_constant_part_is_not_taken_for_a_standstill():
    result = judged(dense(1, 10), loss=lambda y, t: CE(y, t) + 200, optimizer=mx.optimizer.Adam())
    assert result.ok


def test_a_cleared_start_still_gets_its_rate_checked():
    work = WORKLOADS["U-Net, denoising"]
    result = diagnosed_and_trained(work, Kaiming(), 1e-9)[0]
    assert "rate_too_low" in [finding.kind for finding in result.findings]


@pytest.mark.parametrize("name", ["bilinear pooling, sgd", "concatenated ReLU, sgd"])
@pytest.mark.parametrize(("init", "trains"), [(mxinit.Uniform(), False), (Kaiming(), True)])
def test_a_net_that_does_not_learn_is_an_error_even_if_no_layer_stands_out(name, init, trains):
    result, left = diagnosed_and_trained(WORKLOADS[name], init, 0.01)
    assert [finding.kind for finding in result.findings] == ["no_learning"] * (not trains)
    assert left < 0.3 if trains else left > 0.98


@pytest.mark.parametrize("seed", range(4))
def test_a_task_with_little_to_learn_is_no_error(seed):
    stream = np.random.RandomState(seed)
    x = stream.randn(4096, 4)
    label = x[:, 0] + 10 * stream.randn(4096) > 0
    assert judged(dense(1, 2, width=8), x, 1.0 * label, optimizer=mx.optimizer.SGD()).ok


def test_two_towers_that_are_matched_with_each_other_are_seen_to_learn():
    class Towers(mx.gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.top, self.bottom = dense(3, 16), dense(3, 16)

        def hybrid_forward(self, F, x):
            top, bottom = F.split(x, 2, axis=1)
            return self.top(top), self.bottom(bottom)

    def matching(outputs, label):
        return CE(mx.nd.dot(*outputs, transpose_b=True), label)

    settings = {"init": mxinit.Normal(0.02), "optimizer": mx.optimizer.Adam(0.003)}
    result = judged(Towers(), X[:32], np.arange(32), matching, **settings)
    assert result.ok and "Still, it learned" in result.findings[0].message


@pytest.mark.parametrize("size", [64, 96, 128])
def test_noise_in_the_loss_is_not_taken_for_a_use_of_the_input(size):
    work = WORKLOADS["bilinear pooling, sgd"]
    (x,), task = work.task(size)
    task.update(loss=noisy_loss, optimizer=mx.optimizer.SGD(momentum=0.9))
    assert diagnose(work.started(mxinit.Uniform()), x, **task).findings[0].kind == "no_learning"


def test_a_start_that_hides_the_noise_leaves_it_seeded_for_the_next_start():
    net = chain(nn.HybridLambda(lambda F, x: x + F.random.normal_like(x)), nn.Dense(10))
    mxinit.initialize(net, mxinit.Constant(0), X)

    @in_worker
    def losses():
        with Replica(open_model(net)) as replica:
            batch = replica.batch([X], Y)
            Examination(replica, batch, CE, None)
            replica.load({net[1].weight.name: mx.nd.random.normal(shape=net[1].weight.shape)})
            return {mean_loss(replica, [batch], CE) for _ in range(3)}

    assert len(losses()) == 1


def test_a_dead_net_is_not_cleared_by_learning_a_single_sample():
    settings = {"init": mxinit.Uniform(), "optimizer": mx.optimizer.Adam(0.01)}
    result = judged(dense(30, 10), X[:1], Y[:1], **settings)
    assert not result.ok and any("32 different samples" in check for check in result.skipped)


@pytest.mark.parametrize(("warm_up", "is_unchecked"), [(10, False), (200, True)])
def test_a_peak_rate_that_the_trial_does_not_reach_is_said_to_be_unchecked(warm_up, is_unchecked):
    schedule = mx.lr_scheduler.CosineScheduler(2000, base_lr=0.01, warmup_steps=warm_up)
    optimizer = mx.optimizer.Adam(0.01, lr_scheduler=schedule)
    skipped = judged(dense(2, 10), optimizer=optimizer).skipped
    assert any("peak" in check for check in skipped) == is_unchecked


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


@pytest.mark.parametrize("rate", [1e-3, 1e-2])
def test_ratings_that_a_product_of_embeddings_has_yet_to_reach_are_no_error(rate):
    stream = np.random.RandomState(0)
    ids, tastes = stream.randint(0, 200, (128, 2)), stream.normal(0, 0.3, (200, 3))
    ratings = 3.5 + tastes[ids].prod(axis=1).sum(axis=1)
    product = nn.HybridLambda(lambda F, x: F.sum(F.prod(x, axis=1), axis=1))
    net, loss = chain(nn.Embedding(200, 16), product), mx.gluon.loss.L2Loss()
    net.initialize()
    optimizer = mx.optimizer.Adam(rate)
    result = diagnose(net, ids, label=ratings, loss=loss, optimizer=optimizer)
    assert result.ok and "Subtract the labels' mean" in result.findings[0].message
    assert diagnose(net, ids, label=ratings - 3.5, loss=loss, optimizer=optimizer).findings == ()


def test_a_plateau_at_a_usual_rate_is_not_taken_for_too_low_a_rate():
    result, left = diagnosed_and_trained(WORKLOADS["pointer, sgd"], mxinit.Uniform(), 0.01)
    assert left < 0.2 and result.ok


def test_a_plateau_that_sgd_leaves_only_after_100_steps_is_no_error():
    work = WORKLOADS["ShuffleNet, sgd"]
    result, left = diagnosed_and_trained(work, mxinit.Normal(0.003), 0.01)
    assert left < 0.2 and result.ok and result.findings[0].kind == "vanishing_signal"


def test_a_spike_that_the_run_outlives_is_a_warning():
    work = WORKLOADS["DenseNet, BatchNorm"]
    result, left = diagnosed_and_trained(work, mxinit.Uniform.between(0, 0.1), 0.01)
    assert left < 0.3 and result.ok and result.findings[0].kind == "rate_too_high"


def test_a_diagnosis_takes_no_more_than_100_steps():
    class Counting(mx.optimizer.SGD):
        steps = itertools.count()

        def update_multi_precision(self, *args):
            next(self.steps)  # the net's four parameters come in one call
            super().update_multi_precision(*args)

    for init, rate in [(mxinit.Normal(1e-5), 0.01), (Kaiming(), 1e-20), (Kaiming(), 1e4)]:
        before = next(Counting.steps)
        judged(dense(1, 10), init=init, optimizer=Counting(learning_rate=rate))
        assert 20 < next(Counting.steps) - before - 1 <= 100

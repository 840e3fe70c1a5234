"""A recorder judges a real run."""

import itertools

import mxinit
from mxinit import ActivationRecorder, Kaiming

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn

from benchmarks.workloads import WORKLOADS, data, on_digits
from benchmarks.workloads.nets import chain, dense
from tests.diagnosis.test_causes import CE, X, assert_learns

IMAGES, LABELS = data.digits()[0].reshape(-1, 64), data.digits()[1]


def run(rates, poisoned=None, name="3 ReLU layers", **settings):
    """A recorder that has watched a run with these rates, step by step."""
    work = WORKLOADS[name]
    model = work.started(Kaiming())
    recorder, (step, optimizer) = ActivationRecorder(model, **settings), work.stepper(model, 0.01)
    for number, (rate, (x, y)) in enumerate(zip(rates, work.batches())):
        optimizer.set_learning_rate(rate)
        x = x * np.nan if number == poisoned else x
        recorder.observe(x, label=y, loss=work.loss)
        step(x, y)
    return recorder


@pytest.mark.parametrize("name", ["3 ReLU layers", "Module, classes"])
def test_a_run_is_judged_from_the_step_at_which_it_goes_wrong(name):
    assert run([0.01] * 100, name=name, every=5).diagnose().findings == ()
    first = run([0.01] * 60 + [3] * 30, name=name, every=5).diagnose().findings[0]
    assert first.kind == "rate_too_high" and 60 <= first.step <= 70
    assert run([1e-9] * 30, name=name, every=5).diagnose().findings[0].kind == "rate_too_low"


@pytest.mark.parametrize("rate", [1e-5, 1e-3])
def test_the_noise_of_a_converged_run_is_no_finding(rate):
    work = on_digits("plain", lambda: dense(1, 10), "adam")
    net = work.started(Kaiming())
    work.train(net, 0.01)
    recorder, step = ActivationRecorder(net, every=4), work.stepper(net, rate)[0]
    for number, (x, y) in zip(range(100), work.batches(1)):
        recorder.observe(x, label=y, loss=CE)
        step(x, y)
        assert number % 4 or recorder.diagnose().findings == ()


def test_the_first_nan_of_a_run_has_its_step_and_its_layer():
    recorder = run([0.01] * 12, poisoned=7)
    (finding,) = recorder.diagnose().findings
    assert (finding.kind, finding.step) == ("non_finite", 7) and "The data" in finding.message
    assert finding.layer == recorder.traces[0][0].name


def test_an_update_is_the_real_step_over_the_weights_size():
    param = run([0.01] * 2).traces[0].params[0]
    expected = 0.01 / 32 * param.grad_std / param.std
    assert param.update == pytest.approx(expected, rel=0.02)


def verdicts(part=slice(None), label=LABELS, loss=CE, init=None, name="sgd", **settings):
    """What a recorder says after every tenth of 150 steps, in which the Trainer has `part`."""
    net, stream, said = dense(2, 10), np.random.RandomState(0), []
    mxinit.initialize(net, init or Kaiming(), X, seed=0)
    trainer = gluon.Trainer(net[part].collect_params(), name, {"learning_rate": 0.1, **settings})
    recorder = ActivationRecorder(net, every=5)
    for step, rows in enumerate(stream.randint(len(IMAGES), size=(150, 32))):
        x, y = mx.nd.array(IMAGES[rows]), mx.nd.array(label[rows])
        recorder.observe(x, label=y, loss=loss)
        with mx.autograd.record():
            error = loss(net(x), y)
        error.backward()
        trainer.step(32)
        said += [recorder.diagnose()] * (step % 10 == 9)
    return said


SHUFFLED = np.random.RandomState(0).permutation(LABELS)
ZERO_HEAD = mxinit.Scheme([mxinit.Rule(mxinit.Constant(0), path="2.*")], Kaiming())


@pytest.mark.parametrize(
    ("settings", "kind", "words"),
    [
        ({"label": SHUFFLED}, "no_learning", "labels belong"),
        ({"learning_rate": 1e-4}, "rate_too_low", "times the learning rate"),
        ({"name": "adam", "learning_rate": 1e-6}, "rate_too_low", "times the learning rate"),
        ({"wd": 0.5}, "no_learning", "Weight decay"),
        ({"part": slice(2), "init": ZERO_HEAD}, "no_gradient", "2.weight has a gradient"),
    ],
)
def test_a_run_that_stays_at_chance_does_not_pass(settings, kind, words):
    first = verdicts(**settings)[-1].findings[0]
    assert first.kind == kind and words in first.message


@pytest.mark.parametrize("settings", [{}, {"wd": 0.005}, {"name": "adam", "learning_rate": 1e-3}])
def test_a_healthy_run_has_no_finding_at_any_time(settings):
    said = verdicts(**settings)
    assert not any(verdict.findings for verdict in said) and said[-1].skipped == ()


def test_without_a_loss_small_steps_and_shrunk_weights_may_be_the_end_of_a_good_run():
    net = chain(nn.Dense(64), nn.BatchNorm(), nn.Activation("relu"), nn.Dense(10))
    mxinit.initialize(net, mxinit.Normal(1), X, seed=0)
    recorder = ActivationRecorder(net, every=10)
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"wd": 0.02})
    for step in range(200):
        trainer.set_learning_rate(0.5 if step < 150 else 1e-4)
        recorder.observe(X)
        with mx.autograd.record():
            error = CE(net(mx.nd.array(X)), mx.nd.array(LABELS[:128]))
        error.backward()
        trainer.step(128)
    assert error.mean().asscalar() < 0.3 and recorder.diagnose().findings == ()


def test_a_run_that_is_too_short_to_tell_says_so():
    early = verdicts(label=SHUFFLED)[2]
    assert early.findings == () and "whether the net learns" in early.skipped[0]


def test_a_backbone_that_the_trainer_lacks_is_named_but_is_no_error():
    said = verdicts(part=2)
    assert all(verdict.ok for verdict in said)
    assert_learns(said[-1])
    assert "0.weight has a gradient, but has not changed" in said[-1].findings[0].message


def test_hard_batches_are_not_blamed_on_the_rate():
    def weighted(output, label):
        return CE(output, label) * (1 + 100 * (label == 9))

    label = np.where(np.random.RandomState(0).rand(len(LABELS)) < 0.005, 9, LABELS % 9)
    said = verdicts(label=label, loss=weighted, name="adam", learning_rate=0.001)
    assert all(verdict.ok for verdict in said)
    assert_learns(said[-1])


def test_a_long_run_keeps_a_bounded_number_of_traces_that_span_it():
    steps = [t.step for t in run(itertools.repeat(0.01, 100), max_traces=10).traces]
    assert len(steps) <= 10 and (steps[0], steps[-1]) == (0, 99) and max(np.diff(steps)) <= 32


def test_tensorboard_reads_what_the_recorder_wrote(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboardX import SummaryWriter

    with SummaryWriter(str(tmp_path)) as writer:
        traces = run([0.01] * 5, every=2, writer=writer).traces
    events, layer = EventAccumulator(str(tmp_path), {"histograms": 0}).Reload(), traces[1][0]
    assert [(e.step, e.value) for e in events.Scalars("loss")] == [
        (trace.step, pytest.approx(trace.loss)) for trace in traces
    ]
    assert events.Scalars("update/0.weight")[1].value == pytest.approx(traces[1].params[0].update)
    histogram = events.Histograms(f"values/{layer.name}")[1].histogram_value
    assert histogram.bucket == layer.histogram.counts.tolist()

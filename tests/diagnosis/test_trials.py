"""With an optimizer, training decides whether a doubtful start is an error."""

import dataclasses
import itertools

import mxinit
from mxinit import Kaiming, diagnose

import mxnet as mx
import pytest

from benchmarks.workloads import WORKLOADS
from benchmarks.workloads.nets import dense
from benchmarks.workloads.workload import OPTIMIZERS
from tests.diagnosis.test_causes import judged


def diagnosed_and_trained(work, init, rate):
    """The diagnosis with the workload's optimizer, and what is left of a constant's loss."""
    (x,), task = work.task()
    optimizer = mx.optimizer.create(work.optimizer, **OPTIMIZERS[work.optimizer])
    left = work.train(work.started(init), rate)[0] / work.constant_loss()
    return diagnose(work.started(init), x, **task, optimizer=optimizer), left


@pytest.mark.parametrize(
    ("name", "init"),
    [
        ("4 sigmoid layers", mxinit.Xavier()),  # by its statistics alone, an error
        ("LSTM, 2 layers", mxinit.Uniform(0.1)),  # by them, a warning
    ],
)
@pytest.mark.parametrize(("optimizer", "rate"), [("sgd", 0.3), ("adam", 0.01)])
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
    ids=["how frequent each letter is", "one batch by heart"],
)
def test_a_start_is_not_cleared_by_learning(init):
    result, left = diagnosed_and_trained(WORKLOADS["GRU, 3 layers"], init, 0.01)
    assert left > 0.98 and not result.ok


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

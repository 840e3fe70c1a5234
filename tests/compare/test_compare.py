import itertools
import json
import os
import signal
import threading

import mxinit
from mxinit import MxinitError, compare

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn

from benchmarks.workloads import WORKLOADS, data
from benchmarks.workloads.nets import chain, dense
from tests.helpers import same, weights

CE, L2 = gluon.loss.SoftmaxCELoss(), gluon.loss.L2Loss()
X, Y = (array[:640] for array in data.digits())
PAIRS = list(zip(X.reshape(20, 32, 64), Y.reshape(20, 32)))
TWO = {"xavier": mxinit.Xavier(), "zeros": "zeros"}


def test_the_choice_trains_a_deep_net_that_does_not_learn_as_it_is():
    work = WORKLOADS["20 ReLU layers"]
    net = work.started(mxinit.Uniform())
    before = weights(net)
    result = compare(net, work.batches(), loss=CE, optimizer_params={"momentum": 0.9}, steps=600)
    assert same(weights(net), before) and result.learns and result.steps <= 600
    assert {row.name for row in result.rows} == {"suggest", "Xavier", "Kaiming", "LSUV", "as it is"}
    assert result["as it is"].loss > 2.2
    mxinit.initialize(net, result.best.init, force=True)
    assert work.train(net, result.best.rate, 300)[0] < 0.5


def test_a_seed_repeats_it_and_the_users_generators_stay():
    def run(seed):
        net = chain(nn.Dense(16, "relu"), nn.Dropout(0.5), nn.Dense(10))
        return compare(net, PAIRS, loss=CE, inits=TWO, steps=60, seed=seed).to_dict()

    np.random.seed(0), mx.random.seed(0)
    expected = np.random.rand(), mx.nd.random.normal().asscalar()
    np.random.seed(0), mx.random.seed(0)
    first = run(1)
    assert (np.random.rand(), mx.nd.random.normal().asscalar()) == expected
    assert first == run(1) != run(2)
    json.dumps(first, allow_nan=False)


def test_a_trial_is_what_a_trainer_does_from_that_start():
    net, settings = dense(1, 10), {"wd": 0.01}
    result = compare(
        net,
        PAIRS,
        loss=CE,
        inits=TWO,
        rates=[0.01],
        steps=40,
        optimizer="adam",
        optimizer_params=settings,
    )
    mxinit.initialize(net, result.best.init, seed=0, force=True)
    trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.01, **settings})
    for expected, (x, y) in zip(result.best.curves[0.01], PAIRS):
        with mx.autograd.record():
            error = CE(net(mx.nd.array(x)), mx.nd.array(y))
        error.backward()
        trainer.step(32)
        assert error.mean().asscalar() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("scale", "low", "high"), [(1e6, 0, 1e-5), (1e-5, 1e3, 1e6)])
def test_the_search_goes_past_the_usual_rates(scale, low, high):
    result = compare(
        dense(1, 10), PAIRS, loss=lambda *both: scale * CE(*both), inits=TWO, steps=400
    )
    assert result.learns and low < result.best.rate < high


def test_diverging_and_failing_candidates_are_rows():
    inits = {"<b>": mxinit.Xavier(), "wild": mxinit.Normal(1e18), "unfit": mxinit.Bilinear()}
    result = compare(dense(2, 10), PAIRS, loss=CE, inits=inits, rates=[0.1, 1e4], steps=200)
    assert (result.best.name, result.best.rate, result.best.diverges_from) == ("<b>", 0.1, 1e4)
    assert result["wild"].rate is None and "convolution kernel" in result["unfit"].error
    assert "diverged" in str(result) and "<b>" not in result._repr_html_()
    curves, rates = mxinit.plot.comparison(result).axes
    assert rates.get_xscale() == "log" and len(curves.get_legend().texts) == 2


def test_a_rate_that_explodes_with_some_draws_loses_to_one_almost_as_good():
    work = WORKLOADS["localizer, sgd"]
    settings = {"loss": work.loss, "optimizer_params": {"momentum": 0.9}}
    best = compare(work.make(), work.batches(), **settings).best
    for seed in range(5, 9):
        loss = work.train(work.started(best.init, seed), best.rate, 150, seed)[0]
        assert loss < work.constant_loss() / 5


@pytest.mark.parametrize("names", [("twin", "suggest"), ("suggest", "twin")])
def test_no_candidate_is_favoured(names):
    inits = dict.fromkeys(names, mxinit.Xavier())
    result = compare(dense(1, 10), PAIRS, loss=CE, inits=inits, rates=[0.1], steps=40)
    assert result.best.name == names[0]


def test_an_initializer_keeps_its_colour_from_plot_to_plot():
    def colors(inits):
        result = compare(dense(1, 10), PAIRS, loss=CE, inits=inits, rates=[0.1], steps=60)
        lines = mxinit.plot.comparison(result).axes[0].lines
        return {row.name: line.get_color() for row, line in zip(result.rows, lines)}

    one, other = colors(TWO), colors({"xavier": "zeros", "zeros": mxinit.Xavier()})
    assert one == other and list(one) != list(other)


def test_if_nothing_learns_it_says_why():
    result = compare(dense(30, 10), PAIRS, loss=CE, inits={"small": mxinit.Uniform()}, steps=60)
    assert (
        not result.learns and "Nothing learns" in str(result) and "vanishing_signal" in str(result)
    )


def test_it_reads_in_the_callers_thread_and_only_what_a_trial_can_need():
    threads = []
    endless = (threads.append(threading.get_ident()) or pair for pair in itertools.cycle(PAIRS))
    compare(dense(1, 10), endless, loss=CE, inits=TWO, steps=100)
    assert threads == [threading.get_ident()] * 25


def test_an_iterator_is_left_ready_for_fit():
    batches = mx.io.ResizeIter(mx.io.NDArrayIter(X, Y, 32), 5)
    compare(dense(1, 10), batches, loss=CE, inits=TWO, steps=100)
    assert len(list(batches)) == 5


def test_learning_by_heart_does_not_win():
    noise = [(x, np.random.randint(10, size=32)) for x, _ in PAIRS[:4]]
    result = compare(
        dense(1, 10, width=256),
        noise,
        loss=CE,
        optimizer="adam",
        inits=TWO,
        rates=[1e-4, 0.01],
        steps=600,
    )
    assert not result.learns and result.best.unseen_loss < 2.4


def test_a_list_of_several_epochs_is_cut_after_the_first():
    noise = gluon.data.ArrayDataset(X[:256], np.random.randint(10, size=256))
    epochs = [pair for _ in range(40) for pair in gluon.data.DataLoader(noise, 32, shuffle=True)]
    settings = {"loss": CE, "optimizer": "adam", "inits": TWO, "rates": [1e-4, 0.01]}
    result = compare(dense(1, 10, width=256), epochs, steps=600, **settings)
    assert not result.learns and "recur after 8 batches" in str(result)


def test_rows_that_recur_by_chance_are_no_second_epoch():
    work = WORKLOADS["MaskNet, adam"]  # 5,760 samples, of 576 possible pairs of ids
    settings = {"optimizer": "adam", "inits": TWO, "rates": [0.01]}
    result = compare(work.make(), work.epoch(), loss=work.loss, steps=1200, **settings)
    assert result.learns and result.best.unseen_loss < 0.5


def test_the_users_own_pair_takes_part_and_wins_a_tie():
    net = dense(1, 10)
    mxinit.initialize(net, mxinit.Xavier(), X, seed=0)
    trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.0099})
    result = compare(net, PAIRS, loss=CE, optimizer=trainer, inits=TWO, rates=[0.01], steps=120)
    assert (result.best.name, result.best.rate) == ("as it is", 0.0099)
    assert "trainer.step(32)" in str(result)


def test_batches_by_name_and_an_optimizer_without_a_rate():
    named = [{"x": x, "label": y, "id": "text"} for x, y in PAIRS]
    result = compare(dense(1, 10), named, loss=CE, inits=TWO, optimizer="adadelta", steps=200)
    assert result.learns and result.best.rate is None and len(result.best.curves) == 1


@pytest.mark.parametrize("name", ["Module, classes", "forecaster", "deep head"])
def test_a_module_a_net_with_its_own_loss_and_a_backbone(name):
    work = WORKLOADS[name]
    model, batches = work.make(), work.batches()
    if work.family == "Module":
        batches = mx.io.NDArrayIter(work.data()[0], {"label": work.data()[1]}, 32)
    result = compare(model, batches, loss=work.loss, optimizer="adam", steps=400)
    assert result.learns and result.best.loss < 0.9 * work.constant_loss()
    for row in result.rows:
        report = mxinit.initialize(model, row.init, force=True)
        assert not work.keep or report["0.2.weight"].rule == "kept"


def test_the_present_weights_can_win_and_be_applied():
    work = WORKLOADS["3 ReLU layers"]
    net = work.started(mxinit.Kaiming())
    work.train(net, 0.03)
    before, result = weights(net), compare(net, work.batches(), loss=CE, steps=200)
    mxinit.initialize(net, result.best.init, force=True)
    assert result.best.name == "as it is" and same(weights(net), before)


def test_ctrl_c_stops_it_within_a_step_or_two(request):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))
    calls = itertools.count()

    def loss(output, label):
        if next(calls) == 30:
            os.kill(os.getpid(), signal.SIGINT)
            os.sched_yield()
        return CE(output, label)

    with pytest.raises(KeyboardInterrupt):
        compare(dense(8, 10, width=512), PAIRS, loss=loss, inits=TWO)
    assert next(calls) <= 34


@pytest.mark.parametrize(
    ("batches", "settings", "message"),
    [
        ([], {}, "batches is empty"),
        (5, {}, "must yield"),
        (PAIRS, {"loss": None}, "pass loss="),
        (PAIRS, {"loss": L2}, "the loss failed"),
        (PAIRS, {"optimizer": "adm"}, "Did you mean 'adam'"),
        (PAIRS, {"optimizer_params": {"moment": 1}}, "does not take these"),
        (PAIRS, {"rates": [0.1, 0]}, "above 0"),
        (PAIRS, {"steps": 3}, "steps must be at least"),
        (PAIRS, {"inits": {"a": "kaiming"}}, r"inits\['a'\]: unknown initializer"),
    ],
)
def test_bad_input(batches, settings, message):
    with pytest.raises(MxinitError, match=message):
        compare(dense(1, 10), batches, **{"loss": CE, **settings})

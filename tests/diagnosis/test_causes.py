"""Each cause is named first, and its healthy twin raises nothing."""

import mxinit
from mxinit import Kaiming, diagnose

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn

from benchmarks.workloads import WORKLOADS, data, on_digits
from benchmarks.workloads.nets import Residual, Transformer, chain, dense, language_model
from tests.helpers import same, weights

X, Y = data.digits()[0][:128].reshape(128, 64), data.digits()[1][:128]
CE, L2, BCE = gluon.loss.SoftmaxCELoss(), gluon.loss.L2Loss(), gluon.loss.SigmoidBCELoss()
ODD, ONE = Y % 2, Y.reshape(-1, 1) / 9


def then(function, outputs=10):
    return chain(dense(2, outputs), nn.HybridLambda(function))


def between(function):
    return chain(nn.Dense(32, "relu"), nn.HybridLambda(function), nn.Dense(10))


def branch(*inits):
    layers = (nn.Dense(64, "tanh", weight_initializer=init) for init in inits)
    return chain(nn.Dense(64), chain(*layers, kind=Residual), nn.Dense(10))


def recurrent(layout):
    return chain(gluon.rnn.LSTM(16, layout=layout), nn.Dense(10))


def assert_learns(result):
    """The verdict of a net that was seen to learn. `ok` alone also holds for one that is stuck."""
    assert result.ok and "a constant output has" in result.summary
    assert not {"no_learning", "slow_learning"} & {finding.kind for finding in result.findings}
    assert not any(text.startswith("whether the net learns, as") for text in result.skipped)


def judged(net, x=X, label=Y, loss=CE, init=None, **settings):
    mxinit.initialize(net, init or Kaiming(), x, seed=0)
    return diagnose(net, x, label=label, loss=loss, **settings)


def with_id_column(scale):
    return judged(dense(1, 10), np.column_stack([np.arange(128) * scale, X]))


def sgd(rate):
    return judged(dense(2, 10), optimizer=mx.optimizer.SGD(learning_rate=rate, momentum=0.9))


def with_variance(value):
    net = chain(nn.Dense(8), nn.BatchNorm(), nn.Dense(10))
    judged(net)
    net[1].running_var.set_data(mx.nd.full(8, value))
    return diagnose(net, X)


def transformer(init):
    net, (tokens, reverse) = Transformer(12, False), (x[:64] for x in data.reversal())
    return judged(net, tokens, reverse, init=init or mxinit.suggest(net, tokens))


def per_position(pieces, loss=CE):
    """A time-major net with an output for each position, on whichever layout the data has."""
    first, outputs = (nn.Embedding(27, 16), 27) if loss is CE else (nn.Dense(8, flatten=False), 1)
    return judged(chain(first, gluon.rnn.LSTM(16), nn.Dense(outputs, flatten=False)), *pieces, loss)


def letters(function):
    net = chain(language_model(gluon.rnn.GRU, 1), nn.HybridLambda(function))
    return judged(net, *TEXT, init=mxinit.suggest(net[0], TEXT[0], label=TEXT[1], loss=CE))


def with_noise(F, x):
    return x + F.random.normal_like(x) / 10


def noisy_loss(output, label):
    return CE(with_noise(mx.nd, output), label)


def subtraction(label):
    return judged(dense(1, 1), label=label, loss=lambda y, t: (y - t).square().mean())


def logistic_module(label):
    score = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=1)
    module = mx.mod.Module(mx.sym.LogisticRegressionOutput(score, name="softmax"))
    module.bind([("data", X.shape)], [("softmax_label", Y.shape)])
    return judged(module, label=label, loss=None)


SEQUENCES = X.reshape(128, 8, 8)
TEXT = [part[:128] for part in data.text()]
WAVES = [data.waves()[0][:16, shift : shift + 20, None] - 5 for shift in (0, 1)]
# The kind, and then the fault and its healthy twin.
PAIRS = [
    ("no_gradient", lambda cut: judged(between(lambda F, h: F.BlockGrad(h) if cut else h)), 1, 0),
    ("no_gradient", lambda first: judged(branch(first, "zeros")), "zeros", None),
    ("high_loss", lambda shift: judged(dense(1, 1), label=ONE + shift, loss=L2), 1e5, 0),
    ("limited_output", lambda f: judged(then(f)), lambda F, h: F.softmax(h), lambda F, h: h / 2),
    ("limited_output", lambda f: judged(then(f)), lambda F, h: F.relu(h), lambda F, h: h * 1),
    ("limited_output", letters, lambda F, h: F.relu(h), lambda F, h: h * 1),
    (
        "limited_output",
        lambda loss: judged(then("sigmoid", 1), label=ODD, loss=loss),
        BCE,
        gluon.loss.SigmoidBCELoss(from_sigmoid=True),
    ),
    (
        "limited_output",
        lambda loss: judged(then("softmax"), loss=loss),
        CE,
        lambda chances, y: -mx.nd.pick(chances, y).log(),
    ),
    ("bad_label", lambda y: judged(dense(1, 10), label=y), Y + 1, Y),
    ("bad_label", lambda y: judged(dense(1, 10), label=y), Y / 9, Y // 2),
    ("bad_label", lambda y: judged(dense(1, 10), label=y), np.where(Y == 3, np.nan, Y), Y),
    ("bad_label", lambda y: judged(dense(1, 1), label=y, loss=BCE), 2 * ODD - 1, ODD),
    ("bad_label", lambda y: judged(then("sigmoid", 1), label=y, loss=L2), 9 * ONE, ONE),
    (
        "bad_label",
        lambda loss: judged(dense(1, 10), label=Y - 1, loss=loss),
        CE,
        lambda out, y: CE(out, y) * (y >= 0),
    ),
    ("bad_label", lambda y: judged(dense(1, 10), label=y, loss=noisy_loss), Y + 1, Y),
    ("bad_label", lambda y: judged(then(with_noise), label=y), Y + 1, Y),
    (
        "bad_label",
        lambda y: judged(dense(1, 1), label=y, loss=gluon.loss.HingeLoss()),
        ODD,
        2 * ODD - 1,
    ),
    ("bad_label", lambda units: judged(dense(1, units), label=ODD), 1, 2),
    ("bad_label", logistic_module, Y % 4, ODD),
    ("bad_label", subtraction, ONE.ravel(), ONE),
    (
        "unscaled_input",
        lambda f: judged(chain(nn.HybridLambda(f), dense(1, 10)), 255 * X),
        lambda F, h: h * 1,
        lambda F, h: h / 255,
    ),
    ("unscaled_input", lambda x: judged(dense(1, 10), x, None, None), 0 * X, X[[0] * 128]),
    ("unscaled_input", lambda y: judged(dense(1, 10), X[[0] * 128], y), Y, Y[[0] * 128]),
    ("unscaled_input", with_id_column, 100, 0.01),
    ("mixed_samples", lambda layout: judged(recurrent(layout), SEQUENCES), "TNC", "NTC"),
    ("mixed_samples", per_position, TEXT, [part.T for part in TEXT]),
    ("mixed_samples", lambda x: per_position(x, L2), WAVES, [x.swapaxes(0, 1) for x in WAVES]),
    (
        "mixed_samples",
        lambda layer: judged(chain(nn.Dense(8), layer, nn.Dense(10))),
        nn.HybridLambda(lambda F, h: F.softmax(h, axis=0) * 99),
        nn.BatchNorm(),
    ),
    ("collapsed", lambda units: judged(then("softmax", units), label=None, loss=None), 1, 2),
    ("collapsed", transformer, mxinit.Normal(0.3), None),
    (
        "duplicate_units",
        lambda low: judged(dense(3, 10), init=mxinit.Uniform.between(low, 0.1)),
        0,
        -0.1,
    ),
    ("non_finite", with_variance, np.nan, 1),
    ("rate_too_high", sgd, 3, 0.01),
    ("rate_too_low", sgd, 1e-7, 0.003),
]


@pytest.mark.parametrize(("kind", "judge", "fault", "twin"), PAIRS, ids=[pair[0] for pair in PAIRS])
def test_the_cause_comes_first_and_its_twin_is_healthy(kind, judge, fault, twin):
    if (kind, str(fault)) == ("bad_label", "1") and mx.__version__ < "1.8":
        kind = "no_gradient"  # there a softmax of one unit does not read its label at all
    assert [finding.kind for finding in judge(fault).findings[:1]] == [kind]
    assert judge(twin).findings == ()


def test_a_cut_behind_a_residual_sum_on_which_mxnet_itself_crashes():
    net = chain(branch(None, None)[:2], nn.HybridLambda("stop_gradient"), nn.Dense(10))
    assert judged(net).findings[0].kind == "no_gradient"


@pytest.mark.parametrize(
    ("net", "loss"),
    [
        (lambda: chain(dense(1, 1), nn.LayerNorm()), L2),
        (lambda: dense(1, 1), lambda y, t: 0 * L2(y, t)),
    ],
)
def test_a_loss_that_ignores_the_last_layer_is_not_taken_for_a_cut_before_it(net, loss):
    (finding,) = judged(net(), label=ONE, loss=loss).findings
    assert finding.kind == "no_gradient" and "None gets to the last layer" in finding.message


@pytest.mark.parametrize("scale", [1e-4, 3e-5, 1e-5, 3e-6])
def test_tiny_targets_are_not_taken_for_a_broadcast(scale):
    for seed in range(5):
        label = scale * np.random.RandomState(seed).rand(128)
        found = judged(dense(1, 1), label=label, loss=L2).findings
        assert "bad_label" not in [finding.kind for finding in found]


def test_a_loss_that_compares_the_samples_has_something_to_learn():
    def ranking(scores, label):
        is_higher = label.reshape(-1, 1) > label.reshape(1, -1)
        return (is_higher * (1 - (scores - scores.T).square()).relu()).mean(axis=1)

    assert_learns(judged(dense(1, 1), loss=ranking, optimizer="adam"))


def test_time_major_data_is_not_mixed():
    net = chain(gluon.rnn.GRU(8), nn.Dense(10, flatten=False))
    assert judged(net, SEQUENCES.swapaxes(0, 1), np.tile(Y, (8, 1))).findings == ()


@pytest.mark.parametrize("rate", [3, 1e-7])
def test_the_rate_that_a_finding_names_trains(rate):
    work = on_digits("plain", lambda: dense(2, 10))
    assert work.train(work.started(Kaiming()), sgd(rate).findings[0].value, 150)[0] < 1


def test_units_that_a_rate_has_killed_blame_the_rate_and_leave_the_trainer():
    work = on_digits("plain", lambda: dense(2, 10))
    net = work.started(Kaiming())
    work.train(net, 2, 30)
    trainer = net[0].weight._trainer
    before = weights(net), trainer.optimizer.num_update
    result = diagnose(net, X, label=Y, loss=CE, optimizer=trainer)
    assert result.findings[0].kind == "rate_too_high"
    assert same(weights(net), before[0]) and trainer.optimizer.num_update == before[1]


def test_the_verdict_says_which_argument_would_check_more():
    said = " ".join(judged(dense(1, 10), label=None, loss=None).skipped)
    assert "label=" in said and "optimizer=" in said
    assert sgd(0.01).skipped == ()


def test_a_net_that_returns_its_loss_is_followed_to_its_last_layer():
    work = WORKLOADS["forecaster"]
    assert not diagnose(work.started(mxinit.Normal(1e-3)), *work.task()[0]).ok


def test_a_model_with_randomness_of_its_own_does_not_mix_samples():
    net = nn.Sequential()
    net.add(nn.Dense(8), nn.Lambda(lambda h: h * np.random.uniform(1, 2)), nn.Dense(10))
    assert judged(net).findings == ()


def test_a_scale_that_the_model_gives_to_scaled_data_is_not_blamed_on_the_data():
    net = chain(nn.HybridLambda(lambda F, x: x * 255), dense(2, 10))
    mxinit.initialize(net, mxinit.suggest(net, X), X, seed=0)
    assert diagnose(net, X).findings == ()


def test_the_rate_of_a_schedule_is_checked():
    def scheduled(rate):
        schedule = mx.lr_scheduler.FactorScheduler(1000, base_lr=rate)
        return judged(dense(2, 10), optimizer=mx.optimizer.SGD(lr_scheduler=schedule, momentum=0.9))

    assert scheduled(3).findings[0].kind == "rate_too_high" and scheduled(0.01).findings == ()


def test_units_that_follow_one_feature_are_no_fault_if_the_data_has_only_one():
    line = np.linspace(-1, 1, 128).reshape(-1, 1)
    assert judged(dense(2, 1, "tanh"), line, None, None).findings == ()


def test_a_class_too_many_is_found_where_the_last_layer_is_wider_than_the_output():
    def pooled():
        return then(lambda F, x: F.sum(F.reshape(x, (0, 10, 4)), axis=2), 40)

    assert judged(pooled(), label=Y + 1).findings[0].kind == "bad_label"
    assert_learns(judged(pooled(), optimizer="adam"))


def test_far_labels_are_named_before_the_uneven_gradient_that_they_cause():
    work = WORKLOADS["dueling, sgd"]
    (x,), task = work.task()
    net = work.started(mxinit.suggest(work.make(), x, **task))
    found = diagnose(net, x, label=task["label"] + 2000, loss=task["loss"]).findings
    assert [finding.kind for finding in found] == ["high_loss", "exploding_gradient"]


@pytest.mark.parametrize(("decay", "kinds"), [(0.5, ["no_learning"]), (0.005, [])])
def test_weight_decay_that_outweighs_the_gradient_is_named(decay, kinds):
    optimizer = mx.optimizer.SGD(learning_rate=0.05, momentum=0.9, wd=decay)
    found = judged(dense(2, 10), optimizer=optimizer).findings
    assert [finding.kind for finding in found if "Weight decay" in finding.message] == kinds
    assert len(found) == len(kinds)

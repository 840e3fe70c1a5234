import logging

import mxinit
from mxinit import ActivationRecorder

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon.contrib.estimator import Estimator

from tests.helpers import same, sequence, small_cnn, small_symbol, weights

LOSS = gluon.loss.SoftmaxCrossEntropyLoss()
STREAM = np.random.RandomState(0)
IMAGES = STREAM.randn(48, 3, 6, 6).astype("float32")
LABELS = STREAM.randint(4, size=48).astype("float32")


def gluon_loop(net, recorder, shape=IMAGES.shape):
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
    for batch in mx.io.NDArrayIter(IMAGES.reshape(shape), LABELS, 8):
        (x,), (y,) = batch.data, batch.label
        if recorder:
            recorder.observe(x, label=y, loss=LOSS)
        with mx.autograd.record():
            loss = LOSS(net(x), y)
        loss.backward()
        trainer.step(8)


def estimator(net, recorder):
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
    fitter = Estimator(net, LOSS, trainer=trainer, context=mx.cpu())
    fitter.logger.setLevel(logging.ERROR)
    data = gluon.data.DataLoader(gluon.data.ArrayDataset(IMAGES, LABELS), 8)
    fitter.fit(data, epochs=1, event_handlers=[recorder.handler()] if recorder else None)


def module_fit(module, recorder):
    data = mx.io.NDArrayIter(IMAGES, LABELS, 8)
    module.fit(data, num_epoch=1, initializer=mxinit.Kaiming(), batch_end_callback=recorder)


def block(net, **hybrid):
    net.initialize(mxinit.Kaiming())
    net.hybridize(**hybrid)
    return net


def recurrent():
    return block(sequence(gluon.rnn.LSTM(5, 2, "NTC", dropout=0.5), gluon.nn.Dense(4)))


@pytest.mark.parametrize(
    ("build", "train"),
    [
        (lambda: block(small_cnn(), active=False), gluon_loop),
        (lambda: block(small_cnn(), static_alloc=True), gluon_loop),
        (recurrent, lambda net, recorder: gluon_loop(net, recorder, (48, 9, 12))),
        (lambda: block(small_cnn()), estimator),
        (lambda: mx.mod.Module(small_symbol()), module_fit),
    ],
    ids=["imperative", "hybridized", "lstm", "estimator", "module"],
)
def test_training_is_bit_identical_with_the_recorder(build, train):
    results = []
    for recording in (False, True):
        mx.random.seed(1)
        model = build()
        recorder = ActivationRecorder(model, every=2) if recording else None
        train(model, recorder)
        results.append(weights(model))
    assert same(*results)
    assert [trace.step for trace in recorder.traces] == [0, 2, 4]
    assert all(layer.grad_std > 0 for trace in recorder.traces for layer in trace.layers)


def test_the_first_trace_shows_deferred_weights_before_any_update():
    net = block(sequence(gluon.nn.Dense(4, weight_initializer=mxinit.Constant(0))))
    recorder = ActivationRecorder(net)
    gluon_loop(net, recorder)
    assert recorder.traces[0][0].std == 0 < recorder.traces[1][0].std


def test_an_observation_needs_no_training_step():
    recorder = ActivationRecorder(block(small_cnn()))
    recorder.observe(IMAGES)
    assert len(recorder.traces[0].layers) == 6


def test_every_must_be_a_positive_integer():
    with pytest.raises(mxinit.MxinitError, match="every must be at least 1"):
        ActivationRecorder(small_cnn(), every=0)


def test_a_failure_warns_and_never_stops_the_training():
    recorder = ActivationRecorder(block(small_cnn()))
    recorder.observe(IMAGES)
    with pytest.warns(UserWarning, match="could not record step 1"):
        recorder.observe(IMAGES[:, :1])
    assert len(recorder.traces) == 1 and "could not be recorded" in str(recorder.diagnose())

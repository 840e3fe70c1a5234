"""Small GluonNLP and GluonTS models, trained from their own initializers and from `suggest`."""

import itertools
import warnings
from functools import partial

import mxinit

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon

from benchmarks.outcomes import saved
from benchmarks.workloads import WORKLOADS, data

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import gluonnlp as nlp
    from gluonts.dataset.common import ListDataset
    from gluonts.mx import DeepAREstimator, SimpleFeedForwardEstimator, Trainer

STEPS, RATES = 300, (1e-3, 3e-3, 1e-2)
CLASSES = gluon.loss.SoftmaxCELoss()


def reversals():
    return WORKLOADS["post-norm, 4 layers"].batches()


def bert():
    encoder = nlp.model.BERTEncoder(num_layers=3, units=32, hidden_size=64, max_length=8)
    net = nlp.model.BERTModel(encoder, 10, 2, 32, 32, use_pooler=False, use_classifier=False)
    rest = mx.nd.zeros((32, 8)), mx.nd.full(32, 8), mx.nd.arange(8).tile((32, 1))
    batches = (((x, *rest), y) for x, y in reversals())
    return net, batches, lambda out, y: CLASSES(out[-1], y), mx.init.Normal(0.02)


def translator():
    words = nlp.Vocab(nlp.data.count_tokens(list("abcdef")))
    parts = nlp.model.transformer.get_transformer_encoder_decoder(2, 4, True, 32, 64)
    net = nlp.model.translation.NMTModel(
        words, words, *parts, 32, embed_initializer=None, share_embed=True, tie_weights=True
    )
    lengths = mx.nd.full(32, 8), mx.nd.full(32, 7)
    batches = (((x, y[:, :-1], *lengths), y[:, 1:]) for x, y in reversals())
    return net, batches, lambda out, y: CLASSES(out[0], y), mx.init.Xavier(magnitude=3)


def series():
    return ListDataset([{"start": "2020-01-01", "target": x} for x in data.waves()[0][:2000]], "H")


def forecaster(make):
    np.random.seed(0)
    estimator = make(prediction_length=4, context_length=12)
    transformed = estimator.create_transformation().apply(series())
    loader = estimator.create_training_data_loader(list(transformed))
    net = estimator.create_training_network()
    names = [n for n in net.hybrid_forward.__code__.co_varnames if n in next(iter(loader))]
    batches = ((tuple(batch[name] for name in names), None) for batch in loader)
    return net, batches, lambda out: out[0] if isinstance(out, (list, tuple)) else out, "xavier"


MODELS = {
    "GluonNLP BERT": bert,
    "GluonNLP Transformer": translator,
    "GluonTS DeepAR": partial(forecaster, partial(DeepAREstimator, "H", lags_seq=[1, 2, 3])),
    "GluonTS SimpleFeedForward": partial(forecaster, SimpleFeedForwardEstimator),
}


def trained(name, config, rate, seed):
    """The mean loss on the last 50 batches, each of which is new to the net."""
    net, batches, loss, own = MODELS[name]()
    mx.random.seed(seed)
    net.initialize(own)
    first = next(batches)[0]
    net(*first)
    if config:
        mxinit.initialize(net, config, *first, seed=seed, force=True)
    net.hybridize(static_alloc=True)
    trainer, losses = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": rate}), []
    for inputs, label in itertools.islice(batches, STEPS):
        with autograd.record():
            error = loss(net(*inputs)) if label is None else loss(net(*inputs), label)
        error.backward()
        trainer.step(error.size)
        losses.append(float(error.asnumpy().mean()))
    return float(np.nan_to_num(np.mean(losses[-50:]), nan=np.inf))


def judge(name):
    """The loss from the library's initializer and from `suggest`, each at its best rate."""
    net, batches, loss, _ = MODELS[name]()
    inputs, label = next(batches)
    suggested = mxinit.suggest(net, *inputs, label=label, loss=loss).dumps()
    return [
        min(
            np.mean([saved([name, *run], partial(trained, name, *run)) for run in runs])
            for runs in ([(config, rate, seed) for seed in (0, 1)] for rate in RATES)
        )
        for config in (None, suggested)
    ]


def forecast_error_with_a_config():
    """GluonTS builds its net itself, and takes nothing but `init=`."""
    waves = [np.sin(np.arange(200) / 4 + shift) + 2 for shift in range(20)]
    dataset = ListDataset([{"start": "2020-01-01", "target": values} for values in waves], "H")
    rules = [mxinit.Rule(mxinit.Orthogonal(2), index=0), mxinit.Rule("zeros", index=-1)]

    def train(rate):
        mx.random.seed(0)
        np.random.seed(0)
        config = mxinit.Scheme(rules, mxinit.Kaiming()).dumps()
        trainer = Trainer(init=config, epochs=4, num_batches_per_epoch=50, learning_rate=rate)
        return SimpleFeedForwardEstimator(8, trainer=trainer, sampling=False).train_model(dataset)

    first = train(1e-9).trained_net.mlp[0].weight.data().asnumpy()
    np.testing.assert_allclose(np.linalg.svd(first, compute_uv=False), 2, rtol=1e-3)
    forecast = next(iter(train(1e-2).predictor.predict(dataset))).mean
    return np.abs(forecast - np.sin(np.arange(200, 208) / 4) - 2).mean()

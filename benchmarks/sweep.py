"""Run initialize, record, diagnose and suggest over other people's models.

Arguments select models by a part of their name. Exits with 1 if a call fails, or if a model is
flagged under its suggestion.
"""

import sys
import traceback
import warnings
from functools import partial

import mxinit

import mxnet as mx
import numpy as np
from gluonts.dataset.common import ListDataset
from gluonts.mx import SimpleFeedForwardEstimator, Trainer
from mxnet.gluon.model_zoo import vision

ZOO = [
    *("alexnet", "densenet121", "inceptionv3", "mobilenet1.0", "mobilenetv2_1.0"),
    *("resnet18_v1", "resnet50_v1", "resnet152_v1", "resnet18_v2", "resnet50_v2"),
    *("squeezenet1.0", "squeezenet1.1", "vgg11", "vgg16_bn"),
]
GLUONCV = {
    "ssd_300_vgg16_atrous_voc": 300,
    "ssd_512_mobilenet1.0_voc": 512,
    "fcn_resnet50_voc": 480,
}


def images(side, batch=4):
    return mx.nd.random.normal(shape=(batch, 3, side, side))


def models():
    for name in ZOO:
        yield (
            name,
            partial(vision.get_model, name),
            partial(images, 299 if "incep" in name else 224),
        )
    sys.modules["torch"] = None  # GluonCV refuses to load if it finds PyTorch 2
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from gluoncv.model_zoo import get_model
    for name, side in GLUONCV.items():
        yield name, partial(get_model, name, pretrained_base=False), partial(images, side, 2)


def gluonts_with_a_config():
    """GluonTS builds its net itself, and takes nothing but `init=`."""
    series = [np.sin(np.arange(200) / 4 + shift) + 2 for shift in range(20)]
    data = ListDataset([{"start": "2020-01-01", "target": values} for values in series], "H")
    rules = [mxinit.Rule(mxinit.Orthogonal(2), index=0), mxinit.Rule("zeros", index=-1)]
    config = mxinit.Scheme(rules, mxinit.Kaiming()).dumps()
    for rate in (1e-9, 1e-2):
        trainer = Trainer(init=config, epochs=2, num_batches_per_epoch=50, learning_rate=rate)
        estimator = SimpleFeedForwardEstimator(8, trainer=trainer, sampling=False)
        trained = estimator.train_model(data)
        forecast = next(iter(trained.predictor.predict(data))).mean
        error = np.abs(forecast - np.sin(np.arange(200, 208) / 4) - 2).mean()
        if rate < 1e-6:
            first = trained.trained_net.mlp[0].weight.data().asnumpy()
            np.testing.assert_allclose(np.linalg.svd(first, compute_uv=False), 2, rtol=1e-3)
    print(f"\nGluonTS with Trainer(init=config): the forecast is off by {error:.2f} of 1")
    return error < 0.2


def verdict(model, x):
    findings = mxinit.diagnose(model, x).findings
    return ", ".join(f"{found.severity}: {found.kind}" for found in findings) or "healthy"


def main():
    failed = False
    print(
        "| Model | Layers recorded | Under Kaiming | Rules | As suggested |\n|---|---|---|---|---|"
    )
    for name, make, data in models():
        if sys.argv[1:] and not any(wanted in name for wanted in sys.argv[1:]):
            continue
        mx.random.seed(0)
        try:
            model, x = make(), data()
            kaiming = mxinit.Scheme([mxinit.Rule(mxinit.Kaiming())], mxinit.Kaiming())
            mxinit.initialize(model, kaiming, x, seed=0, force=True)
            layers, before = len(mxinit.record(model, x).layers), verdict(model, x)
            scheme = mxinit.suggest(model, x)
            mxinit.initialize(model, scheme, seed=0, force=True)
            after = verdict(model, x)
            print(f"| {name} | {layers} | {before} | {len(scheme.rules)} | {after} |", flush=True)
            failed |= after != "healthy"
        except Exception:
            print(f"| {name} | failed |", flush=True)
            traceback.print_exc()
            failed = True
    return int(failed or not gluonts_with_a_config())


if __name__ == "__main__":
    sys.exit(main())

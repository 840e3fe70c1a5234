"""Run initialize, record, diagnose and suggest over other people's models.

Arguments select models by a part of their name. Exits with 1 if a call fails, if a model is
flagged under its suggestion, or if one of a library trains worse from it than from its own start.
"""

import sys
import traceback
import warnings
from functools import partial

import mxinit

import mxnet as mx
from mxnet.gluon.model_zoo import vision

from benchmarks import libraries

LEVEL = 0.03  # losses closer than this, in nats, differ by the noise between seeds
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


def verdict(model, x):
    findings = mxinit.diagnose(model, x).findings
    return ", ".join(f"{found.severity}: {found.kind}" for found in findings) or "healthy"


def main():
    failed = False
    print(
        "| Model | Layers recorded | Under Kaiming | Rules | As suggested |\n|---|---|---|---|---|"
    )
    for name, make, data in models():
        if not is_wanted(name):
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
    return int(failed or not trains_the_libraries())


def trains_the_libraries():
    passed = True
    print("\n| Model | Loss from its own initializer | From suggest |\n|---|---|---|")
    for name in filter(is_wanted, libraries.MODELS):
        own, suggested = libraries.judge(name)
        print(f"| {name} | {own:.3f} | {suggested:.3f} |", flush=True)
        passed &= suggested < own + LEVEL
    error = libraries.forecast_error_with_a_config()
    print(f"\nGluonTS with Trainer(init=config): a wave of height 1 is missed by {error:.2f}")
    return passed and error < 0.2


def is_wanted(name):
    return not sys.argv[1:] or any(wanted in name for wanted in sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())

"""Small training tasks. What happens when they are trained is the judge of all of mxinit's advice.

Nothing is tuned on the families in SET_ASIDE. Their results are reported apart.
"""

from functools import cache, partial

import mxinit

import mxnet as mx
from mxnet import gluon
from mxnet.gluon import nn

from . import (
    classifiers,
    data,
    forecasting,
    nets,
    pixels,
    recommenders,
    recurrent,
    sequences,
    sets,
    tables,
)
from .losses import CLASSES, OWN, TAGS, VALUES
from .nets import chain, conv, dense, normalized
from .workload import (
    BATCH,
    Workload,
    binary_entropy,
    class_entropy,
    squared_error,
)

FAN_OUT, SMALL = mxinit.Kaiming(factor_type="out"), mxinit.Normal(0.02)


def on_digits(family, make, optimizer="sgd", authors=None):
    return Workload(family, make, data.digits, *CLASSES, optimizer, authors)


def transformer(depth, pre_norm):
    family = f"{'pre' if pre_norm else 'post'}-norm Transformer"
    make = partial(nets.Transformer, depth, pre_norm)
    return Workload(family, make, data.reversal, *CLASSES, "adam", SMALL)


def language_model(family, depth, optimizer):
    make = partial(nets.language_model, getattr(gluon.rnn, family), depth)
    return Workload(family, make, data.text, *CLASSES, optimizer, mxinit.Uniform(0.1))


def vae(depth, activation, optimizer):
    make = partial(nets.VAE, depth, activation)
    return Workload("VAE", make, data.pixels, nets.vae_loss, binary_entropy, optimizer)


def recommender(is_product, optimizer):
    make = partial(recommenders.Recommender, is_product)
    return Workload("recommender", make, data.likes, *TAGS, optimizer, mxinit.Normal(0.01))


def body():
    return chain(normalized(conv(activation=None)), nn.MaxPool2D(), nn.Dense(32, "relu"))


@cache
def pretrained():
    """The weights of a body that has learned the digits 0 to 4."""
    make = lambda: chain(body(), nn.Dense(5))  # noqa: E731
    source = Workload("", make, partial(data.some_digits, 0), *CLASSES)
    net = source.started(mxinit.Kaiming())
    source.train(net, 0.01, 150)
    return [param.data() for param in net[0].collect_params().values()]


def with_a_new_head(head):
    net = chain(body(), head())
    for param, values in zip(net[0].collect_params().values(), pretrained()):
        param.shape = values.shape
        param.initialize("zeros")
        param.set_data(values)
    return net


def fine_tuning(head, optimizer):
    make, digits = partial(with_a_new_head, head), partial(data.some_digits, 5)
    return Workload("fine-tuning", make, digits, *CLASSES, optimizer, keep=("0.*",))


def classifying_module():
    with mx.name.NameManager():  # a Module's seeded start depends on its layers' names
        return nets.module(dense(8, 6), (BATCH, 20), mx.sym.SoftmaxOutput, (BATCH,))


def regressing_module():
    with mx.name.NameManager():
        return nets.module(dense(3, 1), (BATCH, 4), mx.sym.LinearRegressionOutput, (BATCH, 1))


def batchnorm_mlp(depth=8):
    return chain(*(normalized(nn.Dense(64)) for _ in range(depth)), nn.Dense(6))


def convolutions(depth=8):
    return chain(*(conv() for _ in range(depth)), nn.Dense(10))


WORKLOADS = {
    "3 ReLU layers": Workload("plain", partial(dense, 3, 6), data.clusters, *CLASSES),
    "20 ReLU layers": on_digits("plain", partial(dense, 20, 10)),
    "12 tanh layers": Workload(
        "plain", partial(dense, 12, 6, "tanh"), data.clusters, *CLASSES, "adam"
    ),
    "4 sigmoid layers": on_digits("plain", partial(dense, 4, 10, "sigmoid")),
    "12 residual blocks": Workload(
        "residual", partial(nets.residual, 12, 6, 32), data.clusters, *CLASSES
    ),
    "LeNet": on_digits("convolutional", nets.lenet, "adam"),
    "8 convolutions": on_digits("convolutional", convolutions, authors=FAN_OUT),
    "8 BatchNorm layers": Workload("BatchNorm", batchnorm_mlp, data.clusters, *CLASSES),
    "BatchNorm ResNet": on_digits("BatchNorm", partial(nets.resnet, 2), authors=FAN_OUT),
    "LSTM, 1 layer": language_model("LSTM", 1, "sgd"),
    "LSTM, 2 layers": language_model("LSTM", 2, "adam"),
    "post-norm, 4 layers": transformer(4, False),
    "post-norm, 12 layers": transformer(12, False),
    "prices, Adam": Workload("regression", partial(dense, 2, 1), data.prices, *VALUES, "adam"),
    "impedance, SGD": Workload("regression", partial(dense, 2, 1), data.impedance, *VALUES),
    "rare tags": Workload("rare positives", partial(dense, 3, 20), data.rare_tags, *TAGS, "adam"),
    "raw pixels": Workload("raw pixels", partial(dense, 3, 10), data.raw_digits, *CLASSES),
    "forecaster": Workload("own loss", nets.Forecaster, data.waves, *OWN, "adam"),
    "U-Net, segmenting": Workload("U-Net", partial(nets.UNet, False), data.ink, *TAGS),
    "U-Net, denoising": Workload(
        "U-Net", partial(nets.UNet, True), data.photo_patches, *VALUES, "adam", FAN_OUT
    ),
    "VAE, ReLU": vae(2, "relu", "adam"),
    "VAE, tanh": vae(4, "tanh", "sgd"),
    "GRU, 1 layer": language_model("GRU", 1, "sgd"),
    "GRU, 3 layers": language_model("GRU", 3, "adam"),
    "pre-norm, 4 layers": transformer(4, True),
    "pre-norm, 24 layers": transformer(24, True),
    "linear head": fine_tuning(partial(nn.Dense, 5), "sgd"),
    "deep head": fine_tuning(partial(dense, 3, 5), "adam"),
    "Module, classes": Workload("Module", classifying_module, data.clusters, None, class_entropy),
    "Module, impedance": Workload(
        "Module", regressing_module, data.impedance, None, squared_error, "adam"
    ),
    "DenseNet, BatchNorm": on_digits(
        "DenseNet", partial(classifiers.densenet, 4, True), "sgd", FAN_OUT
    ),
    "DenseNet, no norm": on_digits("DenseNet", partial(classifiers.densenet, 6, False), "adam"),
    "MobileNet, BatchNorm": on_digits(
        "MobileNet", partial(classifiers.mobilenet, 3, True), "adam", FAN_OUT
    ),
    "MobileNet, swish": on_digits("MobileNet", partial(classifiers.mobilenet, 2, False)),
    "mixer, 2 blocks": on_digits("mixer", partial(sequences.mixer, 2), "sgd", SMALL),
    "mixer, 4 blocks": on_digits("mixer", partial(sequences.mixer, 4), "adam", SMALL),
    "WaveNet": Workload("dilated", sequences.wavenet, data.text, *CLASSES, "adam"),
    "temporal convolutions": Workload(
        "dilated", forecasting.temporal_convolutions, data.waves, *VALUES
    ),
    "factorization": recommender(True, "adam"),
    "neural recommender": recommender(False, "sgd"),
    "highway, 6 layers": Workload(
        "highway", partial(tables.highway, 6, 6, "relu"), data.clusters, *CLASSES
    ),
    "highway, 10 layers": on_digits("highway", partial(tables.highway, 10, 10, "tanh"), "adam"),
    "deep sets": Workload("sets and graphs", sets.deep_sets, data.point_clouds, *CLASSES),
    "graph convolutions": on_digits("sets and graphs", partial(sets.graph_network, 4), "adam"),
    "Elman, ReLU": on_digits("Elman", partial(recurrent.elman, 2, "relu", False), "adam"),
    "Elman, both ways": on_digits("Elman", partial(recurrent.elman, 1, "tanh", True)),
}

# For each family: its data, its loss, its net, and that net's arguments under SGD and under Adam.
WORKLOADS.update(
    (f"{family}, {optimizer}", Workload(family, partial(make, *size), samples, *task, optimizer))
    for subject in (
        classifiers,
        pixels,
        sequences,
        recurrent,
        forecasting,
        recommenders,
        sets,
        tables,
    )
    for family, (samples, task, make, *sizes) in subject.FAMILIES.items()
    for optimizer, size in zip(("sgd", "adam"), sizes)
)

SET_ASIDE = (
    "all-convolutional",
    "factorized kernels",
    "pre-activation",
    "VoVNet",
    "StarNet",
    "non-local",
    "Conformer",
    "Synthesizer",
    "retention",
    "token shift",
    "pooled words",
    "projected LSTM",
    "GIN",
    "equivariant sets",
    "gated residual",
    "feature tokens",
    "Mish",
    "input skips",
    "snake",
    "N-HiTS",
    "reversible scaling",
    "median forecaster",
    "gated convolutions",
    "pyramid pooling",
    "CoordConv",
    "adapters",
    "comparing",
    "MaskNet",
    "label smoothing",
)

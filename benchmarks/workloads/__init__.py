"""Small training tasks. What happens when they are trained is the judge of all of mxinit's advice.

`suggest` and `compare` are not tuned on the families in SET_ASIDE, nor `diagnose` on those in
SET_ASIDE_FROM_ALL. Their results are reported apart.
"""

from functools import cache, partial

import mxinit

import mxnet as mx
from mxnet import gluon
from mxnet.gluon import nn

from . import data, group_c, group_d, group_e, group_f, group_g, group_h, group_i, nets
from .nets import chain, conv, dense, normalized
from .workload import (
    BATCH,
    Workload,
    binary_entropy,
    class_entropy,
    gaussian_entropy,
    squared_error,
)

CLASSES = gluon.loss.SoftmaxCELoss(), class_entropy
TAGS = gluon.loss.SigmoidBCELoss(), binary_entropy
VALUES = gluon.loss.L2Loss(), squared_error
OWN = None, gaussian_entropy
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
    make = partial(group_c.Recommender, is_product)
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
        "DenseNet", partial(group_c.densenet, 4, True), "sgd", FAN_OUT
    ),
    "DenseNet, no norm": on_digits("DenseNet", partial(group_c.densenet, 6, False), "adam"),
    "MobileNet, BatchNorm": on_digits(
        "MobileNet", partial(group_c.mobilenet, 3, True), "adam", FAN_OUT
    ),
    "MobileNet, swish": on_digits("MobileNet", partial(group_c.mobilenet, 2, False)),
    "mixer, 2 blocks": on_digits("mixer", partial(group_c.mixer, 2), "sgd", SMALL),
    "mixer, 4 blocks": on_digits("mixer", partial(group_c.mixer, 4), "adam", SMALL),
    "WaveNet": Workload("dilated", group_c.wavenet, data.text, *CLASSES, "adam"),
    "temporal convolutions": Workload(
        "dilated", group_c.temporal_convolutions, data.waves, *VALUES
    ),
    "factorization": recommender(True, "adam"),
    "neural recommender": recommender(False, "sgd"),
    "highway, 6 layers": Workload(
        "highway", partial(group_c.highway, 6, 6, "relu"), data.clusters, *CLASSES
    ),
    "highway, 10 layers": on_digits("highway", partial(group_c.highway, 10, 10, "tanh"), "adam"),
    "deep sets": Workload("sets and graphs", group_c.deep_sets, data.point_clouds, *CLASSES),
    "graph convolutions": on_digits("sets and graphs", partial(group_c.graph_network, 4), "adam"),
    "Elman, ReLU": on_digits("Elman", partial(group_c.elman, 2, "relu", False), "adam"),
    "Elman, both ways": on_digits("Elman", partial(group_c.elman, 1, "tanh", True)),
}

# For each family: its data, its loss, its net, and that net's arguments under SGD and under Adam.
_D = {
    "SqueezeNet": (data.digits, CLASSES, group_d.squeezenet, (2,), (3,)),
    "maxout": (data.clusters, CLASSES, group_d.maxout, (3, 6), (7, 6)),
    "Siamese": (
        data.digit_pairs,
        TAGS,
        group_d.Siamese,
        (group_d.dense_tower,),
        (group_d.convolutional_tower,),
    ),
    "experts": (data.clusters, CLASSES, group_d.mixture, (1, 6), (2, 6)),
    "deep and cross": (data.digits, CLASSES, group_d.deep_and_cross, (2, 10), (4, 10)),
    "upscaling": (data.sharp_digits, VALUES, group_d.upscaler, (2, "tanh"), (4, "relu")),
    "GroupNorm": (
        data.digits,
        CLASSES,
        group_d.normalized_by_sample,
        (3, nn.GroupNorm),
        (5, nn.GroupNorm),
    ),
    "text convolutions": (data.real_text, TAGS, group_d.text_convolutions, (1,), (2,)),
    "sine": (data.terrain, VALUES, group_d.sine_network, (2,), (4,)),
    "convolutional-recurrent": (
        data.digits,
        CLASSES,
        group_d.convolutions_then,
        ("GRU",),
        ("LSTM",),
    ),
    "N-BEATS": (data.waves, VALUES, group_d.Stacks, (2, 2), (3, 3)),
    "localizer": (data.placed_digits, VALUES, group_d.localizer, (1,), (3,)),
}
_E = {
    "ShuffleNet": (data.digits, CLASSES, group_e.shufflenet, (1,), (3,)),
    "ConvNeXt": (data.digits, CLASSES, group_e.convnext, (2,), (3,)),
    "gated linear units": (data.clusters, CLASSES, group_e.gated_linear_units, (2,), (5,)),
    "attention pooling": (data.point_clouds, CLASSES, group_e.attention_pooling, (2,), (3,)),
    "encoder-decoder": (
        data.centred_waves,
        VALUES,
        group_e.encoder_and_decoder,
        ("GRU",),
        ("LSTM",),
    ),
    "bag of words": (data.topics, CLASSES, group_e.bag_of_words, (1,), (3,)),
    "mixture density": (data.two_branches, OWN, group_e.MixtureDensity, (2, "tanh"), (3, "relu")),
    "FiLM": (data.clusters, CLASSES, group_e.Modulated, (2,), (4,)),
    "neural ODE": (data.clusters, CLASSES, group_e.Flow, (4, "tanh"), (6, "relu")),
    "capsules": (data.digits, CLASSES, group_e.capsules, (1,), (2,)),
    "cosine": (data.digits, CLASSES, group_e.cosine_classifier, (2,), (4,)),
    "grid detector": (data.marked_cells, TAGS, group_e.grid_detector, (1,), (3,)),
    "deconvolutions": (data.sharp_digits, VALUES, group_e.deconvolutions, (True,), (False,)),
    "InstanceNorm": (data.ink, TAGS, group_e.instance_norm, (2,), (3,)),
    "FractalNet": (data.digits, CLASSES, group_e.fractalnet, (2,), (3,)),
    "bilinear pooling": (data.digits, CLASSES, group_e.bilinear_pooling, (1,), (2,)),
    "quasi-recurrent": (data.digits, CLASSES, group_e.quasi_recurrent, (1,), (2,)),
    "additive": (data.summed_curves, VALUES, group_e.additive_model, (2,), (3,)),
}
COUNTS = group_f.poisson_loss, group_f.poisson_constant
_F = {
    "DeepFM": (data.likes, TAGS, group_f.deep_fm, (1,), (3,)),
    "ResNeXt": (data.digits, CLASSES, group_f.resnext, (2, True), (3, False)),
    "ViT": (data.digits, CLASSES, group_f.vision_transformer, (1,), (2,)),
    "spatial attention": (data.digits, CLASSES, group_f.spatial_attention, (1,), (2,)),
    "Gaussian units": (data.terrain, VALUES, group_f.gaussian_units, (1,), (3,)),
    "pyramid": (data.ink, TAGS, group_f.pyramid, (1,), (2,)),
    "dueling": (data.centred_waves, VALUES, group_f.dueling, (1,), (3,)),
    "memory": (data.clusters, CLASSES, group_f.memory_network, (2,), (3,)),
    "hypernetwork": (data.clusters, CLASSES, group_f.hypernetwork, (1,), (3,)),
    "soft forest": (data.digits, CLASSES, group_f.soft_forest, (1,), (2,)),
    "reversible": (data.clusters, CLASSES, group_f.reversible, (4,), (8,)),
    "volumes": (data.digits, CLASSES, group_f.volumes, (1,), (2,)),
    "minimal gated": (data.digits, CLASSES, group_f.minimal_gated, (4,), (8,)),
    "Fourier features": (data.terrain, VALUES, group_f.fourier_features, (2,), (4,)),
    "low rank": (data.digits, CLASSES, group_f.low_rank, (2,), (3,)),
    "pointer": (data.largest_token, CLASSES, group_f.pointer, (1,), (3,)),
    "TabNet": (data.clusters, CLASSES, group_f.tabnet, (2,), (3,)),
    "AlexNet": (data.digits, CLASSES, group_f.alexnet, (1,), (2,)),
    "concatenated ReLU": (data.clusters, CLASSES, group_f.concatenated_relu, (3,), (6,)),
    "counts": (data.counts, COUNTS, group_f.count_model, (2,), (4,)),
}
PINBALL = group_g.pinball_loss, group_g.pinball_constant
CHANCES = group_g.cross_entropy_with_chances, group_g.chances_constant
MARGINS = gluon.loss.SquaredHingeLoss(), group_g.hinge_constant
_G = {
    "GhostNet": (data.digits, CLASSES, group_g.ghostnet, (1,), (2,)),
    "RepVGG": (data.digits, CLASSES, group_g.repvgg, (1,), (2,)),
    "PoolFormer": (data.digits, CLASSES, group_g.poolformer, (1,), (2,)),
    "gMLP": (data.digits, CLASSES, group_g.gmlp, (1,), (2,)),
    "linear attention": (data.digits, CLASSES, group_g.linear_attention, (1,), (2,)),
    "Perceiver": (data.topics, CLASSES, group_g.perceiver, (1,), (2,)),
    "network in network": (data.digits, CLASSES, group_g.network_in_network, (1,), (2,)),
    "atrous pyramid": (data.ink, TAGS, group_g.atrous_pyramid, (1,), (2,)),
    "hourglass": (data.ink, TAGS, group_g.hourglass, (1,), (2,)),
    "noise subtraction": (data.photo_patches, VALUES, group_g.noise_subtraction, (2,), (3,)),
    "IndRNN": (data.digits, CLASSES, group_g.independent_recurrence, (1,), (2,)),
    "trend and season": (data.centred_waves, VALUES, group_g.trend_and_season, (1,), (3,)),
    "quantiles": (data.centred_waves, PINBALL, group_g.quantile_forecaster, (2,), (4,)),
    "wide and deep": (data.clusters, CLASSES, group_g.wide_and_deep, (2,), (5,)),
    "AutoInt": (data.likes, TAGS, group_g.autoint, (1,), (2,)),
    "relation network": (data.point_clouds, CLASSES, group_g.relation_network, (2,), (3,)),
    "Kolmogorov-Arnold": (data.terrain, VALUES, group_g.kolmogorov_arnold, (1,), (2,)),
    "polynomial": (data.clusters, CLASSES, group_g.Polynomial, (2,), (4,)),
    "state space": (data.text, CLASSES, group_g.state_space, (1,), (2,)),
    "spatial warping": (data.digits, CLASSES, group_g.spatial_warping, (1,), (3,)),
    "Res2Net": (data.digits, CLASSES, group_g.res2net, (1,), (2,)),
    "selective kernels": (data.digits, CLASSES, group_g.selective_kernels, (1,), (2,)),
    "ordinal": (data.ranks, TAGS, group_g.ordinal, (2,), (4,)),
    "distillation": (data.teacher_chances, CHANCES, group_g.student, (2,), (4,)),
    "deep SVM": (data.signed_parity, MARGINS, group_g.deep_svm, (2,), (5,)),
    "DeepONet": (data.terrain, VALUES, group_g.deeponet, (1,), (3,)),
    "Darknet": (data.placed_digits, VALUES, group_g.darknet, (1,), (2,)),
    "Xception": (data.digits, CLASSES, group_g.xception, (1,), (2,)),
}
HUBER = gluon.loss.HuberLoss(), group_h.huber_constant
FOCAL = group_h.focal_loss, group_h.focal_constant
_H = {
    "Inception": (data.digits, CLASSES, group_h.inception, (1,), (2,)),
    "cross stage": (data.digits, CLASSES, group_h.cross_stage, (1,), (2,)),
    "ConvMixer": (data.digits, CLASSES, group_h.convmixer, (1,), (2,)),
    "channel attention": (data.digits, CLASSES, group_h.channel_attention, (1,), (2,)),
    "shift": (data.digits, CLASSES, group_h.shift_net, (1,), (3,)),
    "ResMLP": (data.digits, CLASSES, group_h.resmlp, (1,), (2,)),
    "FNet": (data.digits, CLASSES, group_h.fnet, (1,), (2,)),
    "attention-free": (data.topics, CLASSES, group_h.attention_free, (1,), (2,)),
    "RMSNorm": (data.clusters, CLASSES, group_h.rms_norm, (1,), (3,)),
    "self-normalizing": (data.clusters, CLASSES, group_h.self_normalizing, (3,), (6,)),
    "dropout": (data.digits, CLASSES, group_h.with_dropout, (2,), (4,)),
    "patch forecaster": (data.centred_waves, VALUES, group_h.patch_forecaster, (1,), (2,)),
    "dense encoder": (data.centred_waves, VALUES, group_h.dense_encoder, (1,), (2,)),
    "robust regression": (data.summed_curves, HUBER, group_h.robust_regression, (2,), (4,)),
    "dot interactions": (data.likes, TAGS, group_h.dot_interactions, (1,), (2,)),
    "letter window": (data.text, CLASSES, group_h.window_model, (1,), (2,)),
    "attentive GRU": (data.digits, CLASSES, group_h.attentive_recurrence, (1,), (2,)),
    "graph attention": (data.digits, CLASSES, group_h.graph_attention, (1,), (2,)),
    "PointNet": (data.point_clouds, CLASSES, group_h.pointnet, (1,), (2,)),
    "VLAD": (data.point_clouds, CLASSES, group_h.vlad, (1,), (2,)),
    "autoencoder": (data.pixels, TAGS, group_h.autoencoder, (1,), (2,)),
    "sparse coding": (data.clusters, CLASSES, group_h.sparse_coding, (2,), (4,)),
    "soft argmax": (data.placed_digits, VALUES, group_h.soft_argmax, (1,), (2,)),
    "LinkNet": (data.ink, TAGS, group_h.linknet, (1,), (2,)),
    "back projection": (data.photo_patches, VALUES, group_h.back_projection, (1,), (2,)),
    "focal tagger": (data.rare_tags, FOCAL, group_h.tagger, (1,), (3,)),
    "ensemble": (data.digits, CLASSES, group_h.ensemble, (1,), (3,)),
    "filter network": (data.terrain, VALUES, group_h.filter_network, (1,), (3,)),
    "two towers": (data.digit_pairs, TAGS, group_h.two_towers, (1,), (2,)),
}
MEDIANS = gluon.loss.L1Loss(), group_i.absolute_constant
SMOOTHED = group_i.smoothed_entropy, group_i.smoothed_constant
_I = {
    "all-convolutional": (data.digits, CLASSES, group_i.all_convolutional, (1,), (2,)),
    "factorized kernels": (data.digits, CLASSES, group_i.factorized_kernels, (1,), (2,)),
    "pre-activation": (data.digits, CLASSES, group_i.preactivation, (1,), (2,)),
    "VoVNet": (data.digits, CLASSES, group_i.one_shot_aggregation, (1,), (2,)),
    "StarNet": (data.digits, CLASSES, group_i.star_blocks, (1,), (2,)),
    "non-local": (data.digits, CLASSES, group_i.non_local, (1,), (2,)),
    "Conformer": (data.digits, CLASSES, group_i.conformer, (1,), (2,)),
    "Synthesizer": (data.digits, CLASSES, group_i.synthesizer, (1,), (2,)),
    "retention": (data.text, CLASSES, group_i.retention, (1,), (2,)),
    "token shift": (data.text, CLASSES, group_i.token_shift, (1,), (2,)),
    "pooled words": (data.topics, CLASSES, group_i.pooled_words, (1,), (3,)),
    "projected LSTM": (data.digits, CLASSES, group_i.projected_lstm, (1,), (2,)),
    "GIN": (data.digits, CLASSES, group_i.graph_isomorphism, (1,), (2,)),
    "equivariant sets": (data.point_clouds, CLASSES, group_i.equivariant_sets, (1,), (3,)),
    "gated residual": (data.clusters, CLASSES, group_i.gated_residual, (1,), (3,)),
    "feature tokens": (data.clusters, CLASSES, group_i.feature_tokens, (1,), (2,)),
    "Mish": (data.clusters, CLASSES, group_i.mish, (3,), (5,)),
    "input skips": (data.terrain, VALUES, group_i.input_skips, (1,), (4,)),
    "snake": (data.summed_curves, VALUES, group_i.snake, (2,), (3,)),
    "N-HiTS": (data.centred_waves, VALUES, group_i.multi_rate, (1,), (3,)),
    "reversible scaling": (data.centred_waves, VALUES, group_i.reversible_scaling, (2,), (4,)),
    "median forecaster": (data.centred_waves, MEDIANS, group_i.strided_forecaster, (2,), (3,)),
    "gated convolutions": (data.photo_patches, VALUES, group_i.gated_convolutions, (1,), (2,)),
    "pyramid pooling": (data.ink, TAGS, group_i.pyramid_pooling, (1,), (2,)),
    "CoordConv": (data.placed_digits, VALUES, group_i.coordinate_channels, (1,), (2,)),
    "adapters": (data.digits, CLASSES, group_i.bottleneck_adapters, (2,), (3,)),
    "comparing": (data.digit_pairs, TAGS, group_i.comparing, (1,), (3,)),
    "MaskNet": (data.likes, TAGS, group_i.feature_masks, (1,), (2,)),
    "label smoothing": (data.digits, SMOOTHED, group_i.two_halves, (1,), (2,)),
}
WORKLOADS.update(
    (f"{family}, {optimizer}", Workload(family, partial(make, *size), samples, *task, optimizer))
    for family, (samples, task, make, *sizes) in {**_D, **_E, **_F, **_G, **_H, **_I}.items()
    for optimizer, size in zip(("sgd", "adam"), sizes)
)

SET_ASIDE_FROM_ALL = tuple(_I)
FOR_DIAGNOSE_ONLY = (*_E, *_F, *_G, *_H, *_I)
SET_ASIDE_FIRST = ("U-Net", "VAE", "GRU", "pre-norm Transformer", "fine-tuning", "Module")
SET_ASIDE = (
    *SET_ASIDE_FIRST,
    *("DenseNet", "MobileNet", "mixer", "dilated", "recommender", "highway", "sets and graphs"),
    *("Elman", *_D),
)

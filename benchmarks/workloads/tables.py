"""Dense nets on flat features."""

import mxinit  # noqa: F401  (before mxnet, for Python 3.12)

from mxnet.gluon import nn

from . import data
from .losses import (
    CHANCES,
    CLASSES,
    COUNTS,
    FOCAL,
    HUBER,
    MARGINS,
    OWN,
    SMOOTHED,
    TAGS,
    VALUES,
)
from .nets import (
    Attention,
    Growing,
    Joined,
    Residual,
    apply,
    chain,
    conv,
    dense,
    normalized,
    part,
    per_position,
    product,
    repeated,
    reshaped,
    rows_as_tokens,
    side_by_side,
    summed,
    swapped,
)


class Highway(nn.HybridBlock):
    def __init__(self, width, activation):
        super().__init__()
        self.change, self.gate = nn.Dense(width, activation), nn.Dense(width, "sigmoid")

    def hybrid_forward(self, F, x):
        gate = self.gate(x)
        return gate * self.change(x) + (1 - gate) * x


def highway(depth, outputs, activation, width=32):
    layers = (Highway(width, activation) for _ in range(depth))
    return chain(nn.Dense(width, activation), *layers, nn.Dense(outputs))


def maxout(depth, outputs):
    def layer():
        return chain(nn.Dense(64), apply(lambda F, x: F.max(F.reshape(x, (0, 32, 2)), axis=2)))

    return chain(*(layer() for _ in range(depth)), nn.Dense(outputs))


class Siamese(nn.HybridBlock):
    """One tower reads both images of a pair."""

    def __init__(self, tower):
        super().__init__()
        self.tower, self.score = tower(), nn.Dense(1)

    def hybrid_forward(self, F, pairs):
        left, right = F.split(pairs, 2, axis=1)
        return self.score(F.abs(self.tower(left) - self.tower(right)))


def dense_tower():
    return dense(2, 16)


def convolutional_tower():
    return chain(conv(), nn.MaxPool2D(), nn.Dense(24, "tanh"))


class Experts(nn.HybridBlock):
    def __init__(self, depth, count=3, width=24):
        super().__init__()
        self.gate, self.count = nn.Dense(count), count
        self.experts = side_by_side(*(dense(depth, width, width=width) for _ in range(count)))

    def hybrid_forward(self, F, x):
        answers = F.reshape(self.experts(x), (0, self.count, -1))
        return F.sum(F.broadcast_mul(answers, F.expand_dims(F.softmax(self.gate(x)), 2)), axis=1)


def mixture(depth, outputs):
    return chain(Experts(depth), nn.Activation("relu"), nn.Dense(outputs))


class Cross(nn.HybridBlock):
    """Each layer multiplies by the first one's output once more."""

    def __init__(self, depth, width=24):
        super().__init__()
        self.first, self.layers = nn.Dense(width), chain(*(nn.Dense(width) for _ in range(depth)))

    def hybrid_forward(self, F, x):
        x = start = self.first(x)
        for layer in self.layers:
            x = x + start * layer(x)
        return x


def deep_and_cross(depth, outputs):
    return chain(side_by_side(Cross(depth), dense(1, 16)), nn.Dense(outputs))


def sine_network(depth):
    return chain(*(chain(nn.Dense(48), apply("sin")) for _ in range(depth)), nn.Dense(1))


def gated_linear_units(depth):
    def gate(F, x):
        value, opening = F.split(x, 2, axis=1)
        return value * F.sigmoid(opening)

    return chain(*(chain(nn.Dense(96), apply(gate)) for _ in range(depth)), nn.Dense(6))


class MixtureDensity(nn.HybridBlock):
    """Returns its own loss: the negative log-likelihood of three Gaussians, less its constant."""

    def __init__(self, depth, activation):
        super().__init__()
        self.body = dense(depth, 9, activation, 32)

    def hybrid_forward(self, F, x, target):
        logits, means, log_spreads = F.split(self.body(x), 3, axis=1)
        distances = F.broadcast_sub(means, target) * F.exp(-log_spreads)
        parts = F.log_softmax(logits) - distances**2 / 2 - log_spreads
        return F.max(F.log_softmax(parts), axis=1) - F.max(parts, axis=1)


class Modulated(nn.HybridBlock):
    """As in FiLM, half of the features scale and shift what each layer makes of the others."""

    def __init__(self, depth, width=32):
        super().__init__()
        self.layers = chain(*(nn.Dense(width) for _ in range(depth)))
        self.controls = chain(*(nn.Dense(2 * width) for _ in range(depth)))
        self.last = nn.Dense(6)

    def hybrid_forward(self, F, features):
        x, condition = F.split(features, 2, axis=1)
        for layer, control in zip(self.layers, self.controls):
            scale, shift = F.split(control(condition), 2, axis=1)
            x = F.relu((1 + scale) * layer(x) + shift)
        return self.last(x)


class Flow(nn.HybridBlock):
    """Euler steps along one field, as in a neural ODE."""

    def __init__(self, steps, activation, width=24):
        super().__init__()
        self.first, self.last, self.steps = nn.Dense(width), nn.Dense(6), steps
        self.field = dense(1, width, activation, 48)

    def hybrid_forward(self, F, x):
        x = self.first(x)
        for _ in range(self.steps):
            x = x + 0.5 * self.field(x)
        return self.last(x)


def cosine_classifier(depth):
    unit = apply(lambda F, x: 8 * F.L2Normalization(x))
    return chain(*dense(depth, 24), unit, nn.Dense(10, use_bias=False))


def fractal(order):
    """The mean of one layer and of two smaller fractals in a row."""
    if not order:
        return nn.Dense(32, "relu")
    paths = side_by_side(fractal(0), chain(fractal(order - 1), fractal(order - 1)))
    return chain(paths, apply(lambda F, x: F.mean(F.reshape(x, (0, 2, -1)), axis=1)))


def fractalnet(order):
    return chain(fractal(order), nn.Dense(10))


def additive_model(depth):
    """Each of two features has a net of its own, and their outputs are summed."""
    layers = (nn.Conv1D(48, 1, groups=2, activation="softrelu") for _ in range(depth))
    total = apply(lambda F, x: F.sum(x, axis=1))
    return chain(reshaped(0, 0, 1), *layers, nn.Conv1D(2, 1, groups=2), total)


def gaussian_units(depth):
    bump = (chain(nn.Dense(48), apply(lambda F, x: F.exp(-(x**2)))) for _ in range(depth))
    return chain(*bump, nn.Dense(1))


def memory_network(hops):
    def hop():
        return chain(nn.Dense(16, use_bias=False), apply("softmax"), nn.Dense(24), kind=Residual)

    return chain(nn.Dense(24), *(hop() for _ in range(hops)), *dense(1, 6, width=32))


def hypernetwork(depth):
    """One net makes the weights with which the features of another are read."""

    def join(F, _, features, weights):
        return F.sum(F.broadcast_mul(F.reshape(weights, (0, 6, 8)), F.expand_dims(features, 1)), 2)

    return Joined(join, nn.Dense(8, "tanh"), dense(depth, 48, width=32))


def soft_forest(depth):
    """Each of twelve trees has three soft splits, and so eight leaves."""

    def leaves(F, x):
        chances = F.ones_like(F.slice_axis(x, axis=2, begin=0, end=1))
        for split in F.split(x, 3, axis=2):
            chances = F.concat(*(F.broadcast_mul(chances, p) for p in (split, 1 - split)), dim=2)
        return chances

    splits = nn.Dense(36, "sigmoid"), reshaped(0, 12, 3), apply(leaves)
    return chain(*dense(depth, 1, width=32)[:-1], *splits, nn.Dense(10))


def reversible(depth):
    def coupling():
        half = apply(lambda F, x: F.slice_axis(x, axis=1, begin=0, end=10))

        def join(F, x, shift):
            first, second = F.split(x, 2, axis=1)
            return F.concat(second + shift, first)

        return Joined(join, chain(half, dense(1, 10, width=32)))

    return chain(*(coupling() for _ in range(depth)), nn.Dense(6))


def fourier_features(depth):
    def waves(F, x):
        return F.concat(*(wave(x * k) for k in (0.5, 1, 2) for wave in (F.sin, F.cos)))

    return chain(apply(waves), *dense(depth, 1, width=48))


def low_rank(depth):
    pairs = (chain(nn.Dense(12, use_bias=False), nn.Dense(64, "relu")) for _ in range(depth))
    return chain(*pairs, nn.Dense(10))


def tabnet(steps):
    """Each step masks the features, and the steps' decisions are summed."""

    def step():
        mask = chain(nn.Dense(20), apply("softmax"))
        masked = Joined(lambda F, x, mask: 20 * x * mask, mask)
        return chain(masked, normalized(nn.Dense(32)))

    total = Joined(lambda F, _, *decisions: F.add_n(*decisions), *(step() for _ in range(steps)))
    return chain(total, nn.Dense(6))


def concatenated_relu(depth):
    both = (apply(lambda F, x: F.relu(F.concat(x, -x))) for _ in range(depth))
    return chain(*(chain(nn.Dense(24), signs) for signs in both), nn.Dense(6))


def count_model(depth):
    """The logarithm of a Poisson rate, from parallel layers of several widths."""
    layers = (side_by_side(*(nn.Dense(8 * n, "softsign") for n in (1, 3))) for _ in range(depth))
    return chain(*layers, nn.Dense(1))


def linear_attention(depth):
    def join(F, x, queries, keys, values):
        summary = F.batch_dot(keys, values, transpose_a=True)
        weight = F.sum(F.broadcast_mul(queries, F.sum(keys, 1, True)), 2, True)
        return x + F.broadcast_div(F.batch_dot(queries, summary), weight + 1e-3)

    def block():
        return Joined(join, *(per_position(8, "softrelu") for _ in range(2)), per_position(16))

    return chain(rows_as_tokens(), repeated(depth, block), *dense(1, 10, width=32))


def wide_and_deep(depth):
    return summed(nn.Dense(6), dense(depth, 6, width=48))


def kolmogorov_arnold(depth):
    """Each edge is a learned curve: a sum of five fixed bumps."""

    def bumps(F, x):
        return F.concat(*(F.exp(-((x - centre) ** 2)) for centre in range(-2, 3)))

    layers = repeated(depth, lambda: chain(apply(bumps), nn.Dense(12)))
    return chain(layers, apply(bumps), nn.Dense(1))


class Polynomial(nn.HybridBlock):
    """Each layer multiplies the state by a new linear map of the input."""

    def __init__(self, degree):
        super().__init__()
        self.maps, self.last = repeated(degree, lambda: nn.Dense(48)), nn.Dense(6)

    def hybrid_forward(self, F, x):
        state, *factors = (layer(x) for layer in self.maps)
        for factor in factors:
            state = state + state * factor / 2
        return self.last(state)


def spatial_warping(depth):
    def warp(F, image, change):
        unmoved = F.reshape(F.eye(2, 3), (1, 6))
        grid = F.GridGenerator(F.broadcast_add(change / 10, unmoved), "affine", (8, 8))
        return F.BilinearSampler(image, grid)

    return chain(Joined(warp, dense(1, 6, "tanh", 16)), *dense(depth, 10, width=48))


def ordinal(depth):
    """One score against fixed thresholds."""
    ranks = apply(lambda F, x: F.broadcast_sub(x, F.reshape(2 * F.arange(-2, 3), (1, 5))))
    return chain(*dense(depth, 1, width=48), ranks)


def student(depth):
    return chain(*dense(depth, 6, "softrelu", 48), apply("log_softmax"))


def deep_svm(depth):
    return chain(repeated(depth, lambda: chain(nn.Dense(48), nn.PReLU())), nn.Dense(1))


def deeponet(depth):
    """The product of a net for each of the two inputs."""

    def net(column):
        own = apply(lambda F, x: F.slice_axis(x, axis=1, begin=column, end=column + 1))
        return chain(own, dense(depth, 12, "tanh", 32))

    return Joined(lambda F, _, branch, trunk: F.mean(branch * trunk, 1, True), net(0), net(1))


def resmlp(depth):
    def block():
        across = chain(swapped(1, 2), per_position(8), swapped(1, 2), kind=Residual)
        return chain(across, chain(per_position(32), nn.GELU(), per_position(16), kind=Residual))

    return chain(rows_as_tokens(), repeated(depth, block), nn.Dense(10))


def rms_norm(depth):
    def unit_rms(F, x):
        return F.broadcast_mul(x, F.rsqrt(F.mean(x**2, 1, True) + 1e-6))

    def block():
        gated = product(chain(nn.Dense(48), nn.Swish()), nn.Dense(48))
        return chain(apply(unit_rms), gated, nn.Dense(32), kind=Residual)

    return chain(nn.Dense(32), repeated(depth, block), apply(unit_rms), nn.Dense(6))


def self_normalizing(depth):
    return chain(repeated(depth, lambda: chain(nn.Dense(48), nn.SELU())), nn.Dense(6))


def with_dropout(depth):
    return chain(
        repeated(depth, lambda: chain(nn.Dense(64, "relu"), nn.Dropout(0.3))), nn.Dense(10)
    )


def robust_regression(depth):
    return dense(depth, 1, "softsign", 48)


def autoencoder(depth):
    return chain(dense(depth, 8, "softrelu", 32), dense(depth, 64, width=32))


class Shrinkage(nn.HybridBlock):
    """Unrolled sparse coding: the same two maps and a soft threshold, several times."""

    def __init__(self, rounds):
        super().__init__()
        self.rounds, self.drive, self.mutual = rounds, nn.Dense(48), nn.Dense(48)

    def hybrid_forward(self, F, x):
        drive = code = self.drive(x)
        for _ in range(self.rounds):
            code = drive + self.mutual(F.relu(code - 0.1) - F.relu(-code - 0.1)) / 2
        return code


def sparse_coding(rounds):
    return chain(Shrinkage(rounds), nn.Activation("relu"), nn.Dense(6))


def tagger(depth):
    layers = repeated(depth, lambda: chain(nn.Dense(16, "relu"), kind=Growing))
    return chain(nn.Dense(32, "tanh"), layers, nn.Dense(20))


def ensemble(depth):
    members = (dense(depth, 10, width=16) for _ in range(3))
    return chain(summed(*members), apply(lambda F, x: x / 3))


def filter_network(depth):
    """A product of sines of the coordinates, with a linear map between any two."""

    def wave():
        return chain(nn.Dense(32), apply("sin"))

    net = wave()
    for _ in range(depth):
        net = product(chain(net, nn.Dense(32)), wave())
    return chain(net, nn.Dense(1))


def two_towers(depth):
    """Each of two digits has its own encoder."""
    towers = (chain(part(1, n, n + 1), dense(depth, 16, width=32)) for n in range(2))
    return chain(product(*towers), nn.Dense(1))


def synthesizer(depth):
    """Each token says where it attends, without looking at the others."""

    def block():
        scores = chain(per_position(16, "relu"), per_position(8), apply("softmax"))
        return Joined(lambda F, x, p, values: x + F.batch_dot(p, values), scores, per_position(16))

    return chain(rows_as_tokens(), repeated(depth, block), nn.Dense(10))


def gated_residual(depth):
    """The block of a temporal fusion Transformer."""

    def block():
        gated = product(nn.Dense(32, "sigmoid"), nn.Dense(32))
        return chain(chain(nn.Dense(32), nn.ELU(), gated, kind=Residual), nn.LayerNorm())

    return chain(nn.Dense(32), repeated(depth, block), nn.Dense(6))


def feature_tokens(depth):
    tokens = chain(reshaped(0, 5, 4), swapped(1, 2), nn.Conv1D(64, 5, groups=4), reshaped(0, 4, 16))
    layers = repeated(depth, lambda: chain(Attention(16), kind=Residual))
    return chain(tokens, layers, dense(1, 6, width=32))


def mish(depth):
    bend = lambda F, x: x * F.tanh(F.Activation(x, "softrelu"))  # noqa: E731
    return chain(repeated(depth, lambda: chain(nn.Dense(48), apply(bend))), nn.Dense(6))


def input_skips(depth):
    """As in a NeRF, every layer sees the coordinates again."""
    net = nn.Dense(40, "relu")
    for _ in range(depth):
        net = chain(Joined(lambda F, x, hidden: F.concat(x, hidden), net), nn.Dense(40, "relu"))
    return chain(net, nn.Dense(1))


def snake(depth):
    bend = lambda F, x: x + F.sin(x) ** 2  # noqa: E731
    return chain(repeated(depth, lambda: chain(nn.Dense(32), apply(bend))), nn.Dense(1))


def bottleneck_adapters(depth):
    adapter = lambda: chain(nn.Dense(8, "relu"), nn.Dense(48), kind=Residual)  # noqa: E731
    layers = repeated(depth, lambda: chain(nn.Dense(48, "tanh"), adapter()))
    return chain(layers, nn.Dense(10))


def comparing(depth):
    """One net reads the difference and the product of two digits."""

    def contrast(F, x):
        left, right = F.split(x, 2, axis=1)
        return F.concat(F.abs(left - right), left * right)

    return chain(apply(contrast), normalized(nn.Dense(32)), dense(depth, 1, width=32))


def two_halves(depth):
    halves = (chain(part(2, n, n + 4), dense(depth, 16, width=24)) for n in (0, 4))
    return chain(side_by_side(*halves), nn.Activation("relu"), nn.Dense(10))


FAMILIES = {
    "maxout": (data.clusters, CLASSES, maxout, (3, 6), (7, 6)),
    "Siamese": (data.digit_pairs, TAGS, Siamese, (dense_tower,), (convolutional_tower,)),
    "experts": (data.clusters, CLASSES, mixture, (1, 6), (2, 6)),
    "deep and cross": (data.digits, CLASSES, deep_and_cross, (2, 10), (4, 10)),
    "sine": (data.terrain, VALUES, sine_network, (2,), (4,)),
    "gated linear units": (data.clusters, CLASSES, gated_linear_units, (2,), (5,)),
    "mixture density": (data.two_branches, OWN, MixtureDensity, (2, "tanh"), (3, "relu")),
    "FiLM": (data.clusters, CLASSES, Modulated, (2,), (4,)),
    "neural ODE": (data.clusters, CLASSES, Flow, (4, "tanh"), (6, "relu")),
    "cosine": (data.digits, CLASSES, cosine_classifier, (2,), (4,)),
    "FractalNet": (data.digits, CLASSES, fractalnet, (2,), (3,)),
    "additive": (data.summed_curves, VALUES, additive_model, (2,), (3,)),
    "Gaussian units": (data.terrain, VALUES, gaussian_units, (1,), (3,)),
    "memory": (data.clusters, CLASSES, memory_network, (2,), (3,)),
    "hypernetwork": (data.clusters, CLASSES, hypernetwork, (1,), (3,)),
    "soft forest": (data.digits, CLASSES, soft_forest, (1,), (2,)),
    "reversible": (data.clusters, CLASSES, reversible, (4,), (8,)),
    "Fourier features": (data.terrain, VALUES, fourier_features, (2,), (4,)),
    "low rank": (data.digits, CLASSES, low_rank, (2,), (3,)),
    "TabNet": (data.clusters, CLASSES, tabnet, (2,), (3,)),
    "concatenated ReLU": (data.clusters, CLASSES, concatenated_relu, (3,), (6,)),
    "counts": (data.counts, COUNTS, count_model, (2,), (4,)),
    "linear attention": (data.digits, CLASSES, linear_attention, (1,), (2,)),
    "wide and deep": (data.clusters, CLASSES, wide_and_deep, (2,), (5,)),
    "Kolmogorov-Arnold": (data.terrain, VALUES, kolmogorov_arnold, (1,), (2,)),
    "polynomial": (data.clusters, CLASSES, Polynomial, (2,), (4,)),
    "spatial warping": (data.digits, CLASSES, spatial_warping, (1,), (3,)),
    "ordinal": (data.ranks, TAGS, ordinal, (2,), (4,)),
    "distillation": (data.teacher_chances, CHANCES, student, (2,), (4,)),
    "deep SVM": (data.signed_parity, MARGINS, deep_svm, (2,), (5,)),
    "DeepONet": (data.terrain, VALUES, deeponet, (1,), (3,)),
    "ResMLP": (data.digits, CLASSES, resmlp, (1,), (2,)),
    "RMSNorm": (data.clusters, CLASSES, rms_norm, (1,), (3,)),
    "self-normalizing": (data.clusters, CLASSES, self_normalizing, (3,), (6,)),
    "dropout": (data.digits, CLASSES, with_dropout, (2,), (4,)),
    "robust regression": (data.summed_curves, HUBER, robust_regression, (2,), (4,)),
    "autoencoder": (data.pixels, TAGS, autoencoder, (1,), (2,)),
    "sparse coding": (data.clusters, CLASSES, sparse_coding, (2,), (4,)),
    "focal tagger": (data.rare_tags, FOCAL, tagger, (1,), (3,)),
    "ensemble": (data.digits, CLASSES, ensemble, (1,), (3,)),
    "filter network": (data.terrain, VALUES, filter_network, (1,), (3,)),
    "two towers": (data.digit_pairs, TAGS, two_towers, (1,), (2,)),
    "Synthesizer": (data.digits, CLASSES, synthesizer, (1,), (2,)),
    "gated residual": (data.clusters, CLASSES, gated_residual, (1,), (3,)),
    "feature tokens": (data.clusters, CLASSES, feature_tokens, (1,), (2,)),
    "Mish": (data.clusters, CLASSES, mish, (3,), (5,)),
    "input skips": (data.terrain, VALUES, input_skips, (1,), (4,)),
    "snake": (data.summed_curves, VALUES, snake, (2,), (3,)),
    "adapters": (data.digits, CLASSES, bottleneck_adapters, (2,), (3,)),
    "comparing": (data.digit_pairs, TAGS, comparing, (1,), (3,)),
    "label smoothing": (data.digits, SMOOTHED, two_halves, (1,), (2,)),
}

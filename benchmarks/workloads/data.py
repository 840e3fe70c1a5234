"""Data that needs no download. Each function returns (inputs, labels), already shuffled."""

import itertools
import string
from functools import cache
from pathlib import Path

import numpy as np
import sklearn.datasets

TRAIN_SHARE = 0.72
LETTERS = " " + string.ascii_lowercase


def shuffled(inputs, labels):
    order = np.random.RandomState(0).permutation(len(inputs))
    return inputs[order].astype("float32"), labels[order].astype("float32")


@cache
def digits():
    """The UCI handwritten digits of Alpaydin and Kaynak, as scikit-learn ships them, in [0, 1]."""
    images, labels = sklearn.datasets.load_digits(return_X_y=True)
    return shuffled(images.reshape(-1, 1, 8, 8) / 16, labels)


def raw_digits():
    return digits()[0] * 255, digits()[1]


def some_digits(first):
    """Five of the ten classes."""
    chosen = (digits()[1] - first) // 5 == 0
    return digits()[0][chosen], digits()[1][chosen] - first


def ink():
    """Noisy digits, and for each pixel whether it is inked."""
    noise = np.random.RandomState(0).randn(*digits()[0].shape).astype("float32")
    return digits()[0] + 0.3 * noise, (digits()[0] > 0.5).astype("float32")


def pixels():
    flat = digits()[0].reshape(-1, 64)
    return flat, flat


@cache
def photo_patches():
    """Grey patches of scikit-learn's two sample photographs, noisy and clean."""
    stream = np.random.RandomState(0)
    photos = np.mean(sklearn.datasets.load_sample_images().images, axis=3) / 255
    corners = zip(*(stream.randint(size, size=6000) for size in (2, 410, 620)))
    clean = np.array([photos[n, None, y : y + 16 : 2, x : x + 16 : 2] for n, y, x in corners])
    return shuffled(clean + 0.2 * stream.randn(*clean.shape), clean)


@cache
def text(length=12):
    """Pieces of the English descriptions of scikit-learn's data sets, and each next letter."""
    pages = sorted((Path(sklearn.datasets.__file__).parent / "descr").glob("*.rst"))
    prose = " ".join(page.read_text(encoding="utf-8") for page in pages).lower()
    words = "".join(c if c in LETTERS else " " for c in prose).split()
    ids = np.array([LETTERS.index(c) for c in " ".join(words)])
    pieces = ids[: len(ids) // (length + 1) * (length + 1)].reshape(-1, length + 1)
    return shuffled(pieces[:, :-1], pieces[:, 1:])


@cache
def reversal():
    """Eight random tokens, and the same ones backward: only positions tell which goes where."""
    tokens = np.random.RandomState(0).randint(10, size=(12000, 8))
    return shuffled(tokens, tokens[:, ::-1])


@cache
def impedance():
    """Friedman's second problem: an impedance in ohms, from four features in their own units."""
    features, ohms = sklearn.datasets.make_friedman2(6000, noise=10, random_state=0)
    return shuffled(features, ohms[:, None])


@cache
def prices():
    """A price near 500, from uncentred features with spreads from 0.3 to 30."""
    stream = np.random.RandomState(0)
    unit = stream.rand(6000, 8)
    price = 300 + 300 * unit[:, 0] + 150 * np.sin(4 * unit[:, 1]) * unit[:, 4] + 60 * unit[:, 2]
    features = unit * [1, 10, 100, 5, 1, 20, 2, 50] + 30
    return shuffled(features, price[:, None] + 5 * stream.randn(6000, 1))


@cache
def clusters():
    """Six classes of three clusters each, in 20 standardized features."""
    features, labels = sklearn.datasets.make_classification(
        8000, 20, n_informative=10, n_classes=6, n_clusters_per_class=3, class_sep=2, random_state=0
    )
    return shuffled(features / features.std(axis=0), labels)


@cache
def rare_tags():
    """Twenty tags, each on 2% of the samples."""
    stream = np.random.RandomState(0)
    features = stream.randn(12000, 16)
    scores = np.tanh(features @ stream.randn(16, 12) / 4) @ stream.randn(12, 20)
    return shuffled(features, scores > np.quantile(scores, 0.98, axis=0))


@cache
def waves():
    """24 steps of two mixed waves with noise, and the next four."""
    stream, time = np.random.RandomState(0), np.arange(28)
    periods, phases = stream.uniform(4, 14, (2, 8000, 1)), stream.uniform(0, 7, (2, 8000, 1))
    series = 5 + np.sin(6.28 * time / periods + phases).sum(axis=0) + 0.1 * stream.randn(8000, 28)
    return shuffled(series[:, :24], series[:, 24:])


@cache
def likes():
    """Pairs of one of 24 users and one of 24 items, and whether the user likes it."""
    stream = np.random.RandomState(0)
    users, items = stream.randn(2, 24, 2)
    pairs = stream.randint(24, size=(8000, 2))
    affinity = (users[pairs[:, 0]] * items[pairs[:, 1]]).sum(axis=1, keepdims=True)
    return shuffled(pairs, affinity + 0.1 * stream.randn(8000, 1) > 0)


@cache
def point_clouds():
    """Twelve points in the plane, and along which of four directions they are stretched."""
    stream = np.random.RandomState(0)
    classes = stream.randint(4, size=8000)
    points = stream.randn(8000, 12, 2) @ [1.5, 0.4j] * np.exp(1j * np.pi * classes[:, None] / 4)
    return shuffled(np.stack([points.real, points.imag], axis=2), classes)


@cache
def digit_pairs():
    """Two digits, and whether they are the same one, as half of them are."""
    (images, classes), stream = digits(), np.random.RandomState(0)
    by_class = np.argsort(classes, kind="stable")
    places = stream.randint(len(images) - 40, size=6000)
    others = np.where(stream.rand(6000) < 0.5, places + stream.randint(1, 40, 6000), places[::-1])
    left, right = by_class[places], by_class[others]
    return shuffled(
        np.hstack([images[left], images[right]]), (classes[left] == classes[right])[:, None]
    )


def sharp_digits():
    return digits()[0], digits()[0]


@cache
def real_text():
    """Pieces of text, half of them with their letters shuffled, and which are the real ones."""
    pieces, stream = text()[0], np.random.RandomState(0)
    is_real = stream.rand(len(pieces), 1) < 0.5
    return shuffled(np.where(is_real, pieces, [stream.permutation(x) for x in pieces]), is_real)


@cache
def terrain():
    """Points in the plane, and the height of a few waves there."""
    points = np.random.RandomState(0).randn(6000, 2)
    return shuffled(points, np.sin(points @ [[2, 1], [0.5, -1.5]] + [0, 1]).sum(axis=1)[:, None])


@cache
def placed_digits():
    """A small digit somewhere on a noisy canvas, and where it is."""
    stream = np.random.RandomState(0)
    corners, canvases = stream.randint(9, size=(4000, 2)), 0.1 * stream.randn(4000, 1, 12, 12)
    for canvas, (y, x), image in zip(canvases, corners, itertools.cycle(digits()[0])):
        canvas[:, y : y + 4, x : x + 4] += image[:, ::2, ::2]
    return shuffled(canvases, corners / 4 - 1)


def marked_cells():
    """The same canvases, and in which cell of a 3 by 3 grid the digit lies."""
    canvases, places = placed_digits()
    cells = np.round((places + 1) * 4) // 3 @ [3, 1]
    return canvases, np.eye(9, dtype="float32")[cells.astype(int)].reshape(-1, 1, 3, 3)


def centred_waves():
    return waves()[0], waves()[1] - 5


@cache
def topics():
    """Sixteen words out of 100, and which of five topics they were drawn from."""
    stream = np.random.RandomState(0)
    chances, classes = stream.dirichlet(np.ones(100), 5), stream.randint(5, size=6000)
    return shuffled(np.array([stream.choice(100, 16, p=chances[c]) for c in classes]), classes)


@cache
def two_branches():
    """A value that follows one of two curves, by chance."""
    stream = np.random.RandomState(0)
    x, side = stream.randn(6000, 2), stream.choice([-0.7, 0.7], (6000, 1))
    return shuffled(x, np.sin(1.5 * x[:, :1]) + side * x[:, 1:] + 0.15 * stream.randn(6000, 1))


@cache
def summed_curves():
    """Two features, and the sum of a curve in each."""
    x = np.random.RandomState(0).randn(6000, 2)
    return shuffled(x, np.sin(2 * x[:, :1]) + np.abs(x[:, 1:]))


@cache
def largest_token():
    """Six different tokens, and where the largest is."""
    tokens = np.random.RandomState(0).rand(6000, 20).argsort(axis=1)[:, :6]
    return shuffled(tokens, tokens.argmax(axis=1))


@cache
def counts():
    """Four features, and a count whose rate depends on three."""
    stream = np.random.RandomState(0)
    x = stream.randn(6000, 4)
    return shuffled(x, stream.poisson(np.exp(np.tanh(x[:, :1] * x[:, 1:2]) + x[:, 2:3] / 2)))


def ranks():
    """The terrain's points, and for each of five heights whether the point lies above it."""
    points, heights = terrain()
    return points, (heights > np.linspace(-1.2, 1.2, 5)).astype("float32")


@cache
def teacher_chances():
    """Eight features, and the chances of six classes that a random net gives them."""
    stream = np.random.RandomState(0)
    x = stream.randn(6000, 8)
    odds = np.exp(np.tanh(x @ stream.randn(8, 12) / 2) @ stream.randn(12, 6))
    return shuffled(x, odds / odds.sum(axis=1, keepdims=True))


def signed_parity():
    """The digits, and +1 for an odd one or -1 for an even one."""
    return digits()[0], 2 * (digits()[1][:, None] % 2) - 1

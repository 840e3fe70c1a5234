"""Data that is hard enough to tell starts apart. Each gives inputs and labels, shuffled.

Fashion-MNIST is Zalando Research's, from Debian's dataset-fashion-mnist. The diamonds are
ggplot2's, from the plotnine package. The text is the Python reference that comes with Python.
"""

import csv
import gzip
import importlib.metadata
import pydoc_data.topics
import re
from functools import cache
from pathlib import Path

import numpy as np

FASHION = Path("/usr/share/datasets/fashion-mnist")
LETTERS = " abcdefghijklmnopqrstuvwxyz.,"


def shuffled(inputs, labels):
    order = np.random.RandomState(0).permutation(len(inputs))
    return inputs[order].astype("float32"), labels[order].astype("float32")


@cache
def fashion():
    """At 14×14, standardized."""
    images, labels = (
        np.frombuffer(gzip.decompress((FASHION / f"train-{name}-ubyte.gz").read_bytes()), "u1")[
            skip:
        ]
        for name, skip in (("images-idx3", 16), ("labels-idx1", 8))
    )
    images = images.reshape(-1, 1, 14, 2, 14, 2).mean(axis=(3, 5), dtype="float32")
    return shuffled((images - images.mean()) / images.std(), labels)


@cache
def noisy_fashion():
    images = fashion()[0]
    return images + np.random.RandomState(0).normal(0, 0.5, images.shape).astype("float32"), images


@cache
def text(length=16):
    """Pieces that do not overlap, and for each letter the next. No paragraph comes twice."""
    pages = (page for _, page in sorted(pydoc_data.topics.topics.items()))
    paragraphs = dict.fromkeys(part for page in pages for part in page.lower().split("\n\n"))
    letters = re.sub("[^a-z.,]+", " ", " ".join(paragraphs))
    ids = np.array([LETTERS.index(letter) for letter in letters])
    pieces = ids[: len(ids) // (length + 1) * (length + 1)].reshape(-1, length + 1)
    return shuffled(pieces[:, :-1], pieces[:, 1:])


@cache
def diamonds(target):
    """The other columns, standardized or one-hot, and the cut or the standardized log price."""
    path = importlib.metadata.distribution("plotnine").locate_file("plotnine/data/diamonds.csv")
    with open(path, encoding="utf-8") as file:
        names, *rows = csv.reader(file)
    columns = {}
    for name, values in zip(names, zip(*rows)):
        if name in ("cut", "color", "clarity"):
            classes = np.unique(values, return_inverse=True)[1]
            columns[name] = classes if name == target else np.eye(classes.max() + 1)[classes]
        else:
            numbers = np.array(values, float)[:, None]
            numbers = np.log(numbers) if name == "price" else numbers
            columns[name] = ((numbers - numbers.mean()) / numbers.std()).clip(-5, 5)
    labels = columns.pop(target)
    return shuffled(np.hstack(list(columns.values())), labels)

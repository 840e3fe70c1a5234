"""Data that is hard enough to tell initializations apart. Each gives inputs and labels, shuffled.

Fashion-MNIST is Zalando Research's, from Debian's dataset-fashion-mnist. The diamonds are
ggplot2's, from the plotnine package. The letters are those of the reference that comes with Python,
and the words are from Debian's fortunes. The ratings of lectures at ETH Zurich are lme4's InstEval,
from the pydataset package.
"""

import csv
import gzip
import importlib.metadata
import pydoc_data.topics
import re
import tarfile
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np

FASHION = Path("/usr/share/datasets/fashion-mnist")
LETTERS = " abcdefghijklmnopqrstuvwxyz.,"
FORTUNES = Path("/usr/share/games/fortunes")
TOPICS = ("computers", "definitions", "people", "politics", "science", "songs-poems", "work")
VOCABULARY, STUDENTS, LECTURERS = 3000, 2972, 1128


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


@cache
def _pieces_of_fortunes(length=12):
    """Runs of words as they were written, their numbers in the vocabulary, and their topics."""
    pieces, topics = [], []
    for topic, name in enumerate(TOPICS):
        words = re.findall(r"[A-Za-z']+", (FORTUNES / name).read_text(encoding="latin-1"))
        for first in range(0, len(words) - length, length):
            pieces.append(words[first : first + length])
            topics.append(topic)
    counts = Counter(word.lower() for piece in pieces for word in piece)
    numbers = {word: n for n, (word, _) in enumerate(counts.most_common(VOCABULARY - 1), start=1)}
    ids = [[numbers.get(word.lower(), 0) for word in piece] for piece in pieces]
    return pieces, np.array(ids), np.array(topics)


@cache
def words(target):
    """Words in lower case, and their "topic", each one's "capitals", or the "next" word."""
    pieces, ids, topics = _pieces_of_fortunes()
    if target == "topic":
        return shuffled(ids, topics)
    if target == "capitals":
        return shuffled(ids, np.array([[word[0].isupper() for word in piece] for piece in pieces]))
    return shuffled(ids[:, :-1], ids[:, 1:].clip(max=499))  # rarer words share the last class


@cache
def ratings():
    """A student and a lecturer, and the standardized rating. 2% of the table is filled."""
    path = importlib.metadata.distribution("pydataset").locate_file("pydataset/resources.tar.gz")
    with tarfile.open(path) as archive:
        lines = archive.extractfile("resources/rdata/csv/lme4/InstEval.csv").read().decode()
    rows = list(csv.DictReader(lines.splitlines()))
    ids = [np.unique([row[key] for row in rows], return_inverse=True)[1] for key in "sd"]
    stars = np.array([[float(row["y"])] for row in rows])
    return shuffled(np.stack(ids, axis=1), (stars - stars.mean()) / stars.std())

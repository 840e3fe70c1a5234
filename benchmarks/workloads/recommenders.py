"""Recommenders."""

import mxinit  # noqa: F401  (before mxnet, for Python 3.12)

from mxnet.gluon import nn

from . import data
from .losses import (
    TAGS,
)
from .nets import (
    Attention,
    Joined,
    Residual,
    apply,
    chain,
    dense,
    repeated,
)


def distinct_ids():
    """Numbers the items after the 24 users, so that one embedding serves both."""
    return apply(lambda F, x: F.broadcast_add(x, F.reshape(24 * F.arange(2), (1, 2))))


class Recommender(nn.HybridBlock):
    """Scores a user and an item from the product of their vectors, or else from both."""

    def __init__(self, is_product):
        super().__init__()
        self.users, self.items = nn.Embedding(24, 8), nn.Embedding(24, 8)
        self.score, self.is_product = dense(0 if is_product else 3, 1), is_product

    def hybrid_forward(self, F, pairs):
        users, items = F.split(pairs, 2, axis=1, squeeze_axis=True)
        users, items = self.users(users), self.items(items)
        return self.score(users * items if self.is_product else F.concat(users, items))


def deep_fm(depth):
    """A factorization machine and a deep net share the embeddings."""

    def join(F, vectors, deep):
        return deep + F.sum(F.sum(vectors, axis=1) ** 2 - F.sum(vectors**2, axis=1), 1, True) / 2

    return chain(distinct_ids(), nn.Embedding(48, 6), Joined(join, dense(depth, 1, width=32)))


def autoint(depth):
    """The embeddings of a user and an item attend to each other."""
    layers = repeated(depth, lambda: chain(Attention(16), kind=Residual))
    return chain(distinct_ids(), nn.Embedding(48, 16), layers, *dense(1, 1, width=32))


def dot_interactions(depth):
    """As in DLRM, a dense net reads the embeddings and all their dot products."""
    dots = apply(lambda F, x: F.flatten(F.concat(x, F.batch_dot(x, x, transpose_b=True), dim=2)))
    return chain(distinct_ids(), nn.Embedding(48, 8), dots, *dense(depth, 1, width=32))


def feature_masks(depth):
    """As in a MaskNet, the embeddings are scaled by a mask that is made from them."""
    masked = Joined(lambda F, x, mask: x * (1 + mask), dense(1, 16, width=24))
    return chain(
        distinct_ids(), nn.Embedding(48, 8), nn.Flatten(), masked, dense(depth, 1, width=32)
    )


FAMILIES = {
    "DeepFM": (data.likes, TAGS, deep_fm, (1,), (3,)),
    "AutoInt": (data.likes, TAGS, autoint, (1,), (2,)),
    "dot interactions": (data.likes, TAGS, dot_interactions, (1,), (2,)),
    "MaskNet": (data.likes, TAGS, feature_masks, (1,), (2,)),
}

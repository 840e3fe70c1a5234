"""Configs that initialize a whole model, rule by rule."""

from . import serving  # noqa: F401  (it gives the initializers their resolver)

"""Configs that initialize a whole model, rule by rule."""

from . import hooks

hooks.install()

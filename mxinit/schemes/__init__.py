"""Configs that initialize a whole model, rule by rule."""

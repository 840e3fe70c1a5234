"""Measurements of a replica: one pass with its statistics, and short training trials."""

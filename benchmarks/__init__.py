"""Measurements. Each module runs with `python -m benchmarks.NAME` from the checkout."""

"""Interleaved timing, so that a slow moment of the machine hits every contestant."""

import statistics
import time

import mxinit  # noqa: F401  (before mxnet, for Python 3.12)

import mxnet as mx


def seconds(work):
    start = time.perf_counter()
    work()
    mx.nd.waitall()
    return time.perf_counter() - start


def medians(contestants, rounds):
    """The median seconds of each callable, over `rounds` rounds after one to warm up."""
    times = {name: [] for name in contestants}
    for _ in range(rounds + 1):
        for name, work in contestants.items():
            time.sleep(0.05)  # lets the last contestant's worker threads stop spinning
            times[name].append(seconds(work))
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def ms(seconds):
    return f"{seconds * 1000:,.0f} ms" if seconds >= 0.1 else f"{seconds * 1000:.3g} ms"

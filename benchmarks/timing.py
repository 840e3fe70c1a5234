"""Interleaved timing, so that a slow moment of the machine hits every contestant."""

import os
import signal
import statistics
import subprocess
import sys
import time
from contextlib import suppress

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


def in_turns(programs, turn=0.25):
    """The seconds that each Python program takes, from when it has stopped itself with SIGSTOP.

    They run in short turns, as the machine's speed drifts by 10% from one minute to the next.
    """
    processes = [subprocess.Popen([sys.executable, "-c", code]) for code in programs]
    took = dict.fromkeys(processes, 0.0)
    try:
        for process in processes:
            os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        while running := [process for process in processes if process.poll() is None]:
            for process in running:
                began = time.perf_counter()
                process.send_signal(signal.SIGCONT)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(turn)
                process.send_signal(signal.SIGSTOP)
                took[process] += time.perf_counter() - began
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes)
    return list(took.values())

"""Spreading NumPy work, which releases the GIL, over the cores."""

from __future__ import annotations

import concurrent.futures
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import numpy as np


def thread_count() -> int:
    """The threads that one call may use: OMP_NUM_THREADS, or else the cores we may run on."""
    wanted = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if wanted.isdecimal() and int(wanted) > 0:
        return int(wanted)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def in_parallel(work: Callable[[int], None], count: int) -> None:
    """Call `work` on 0 ... count - 1, in any order.

    The caller works too, and never waits for a helper to begin, so it finishes without any.
    """
    if count == 1:
        work(0)
        return
    pending = iter(range(count))
    failures: list[BaseException] = []

    def drain(busy: threading.Lock) -> None:
        with busy, np.errstate(all="ignore"):  # the caller's setting holds in its own thread only
            try:
                for number in pending:
                    if failures:
                        return
                    work(number)
            except BaseException as failure:
                failures.append(failure)

    threads = thread_count()
    locks = [threading.Lock() for _ in range(min(threads, count) or 1)]
    with suppress(RuntimeError):  # at interpreter exit, the pool takes no more work
        for lock in locks[1:]:
            _helpers(threads - 1).submit(drain, lock)
    drain(locks[0])
    for lock in locks:
        with lock:  # a helper that has not begun yet will find nothing to do
            pass
    if failures:
        raise failures[0]


@cache
def _helpers(count: int) -> concurrent.futures.Executor:
    return concurrent.futures.ThreadPoolExecutor(count, "mxinit")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.cache_clear)  # the threads stay in the parent

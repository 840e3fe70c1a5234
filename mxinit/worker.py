"""Run a job in a helper thread while the caller waits.

MXNet keeps its random generator, autograd flags and name counters for each thread, so a job leaves
the caller's alone. And Python raises KeyboardInterrupt in the main thread only, so Ctrl-C cannot
tear a job apart: the job stops at its next `check_cancelled`, or else it finishes.
"""

from __future__ import annotations

import concurrent.futures
import logging
import os
import random
import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast

import mxnet as mx
import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])

_job = threading.local()


class Cancelled(BaseException):
    """Unwinds a job whose caller was interrupted."""


def in_worker(function: Function) -> Function:
    """Make `function` run in a helper thread, in the caller's context and array mode."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if hasattr(_job, "cancelled"):
            return function(*args, **kwargs)
        cancelled = threading.Event()
        running = threading.Lock()
        ctx = mx.Context(mx.current_context())
        is_np_shape = mx.util.is_np_shape()
        is_np_array = mx.util.is_np_array()

        def job() -> Any:
            _job.cancelled = cancelled
            with running, ctx, mx.util.np_shape(is_np_shape), mx.util.np_array(is_np_array):
                check_cancelled()
                # Overflow is something that we measure, not something to warn of.
                with mx.name.NameManager(), mx.AttrScope(), np.errstate(all="ignore"):
                    return _with_generators_restored(function, *args, **kwargs)

        try:
            future = _workers().submit(job)
            while not concurrent.futures.wait([future], timeout=0.05).done:
                pass  # an endless wait would not see every kind of interrupt
            return future.result()
        finally:
            cancelled.set()
            with running:  # wait until the job has stopped
                pass

    return cast(Function, call)


def _with_generators_restored(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`, and then restore NumPy's and Python's global random generators.

    All threads share them, and a `forward` may use them.
    """
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    try:
        return function(*args, **kwargs)
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def _is_users_record(record: logging.LogRecord) -> bool:
    """A logging filter that drops what is logged inside a job.

    A copied scheduler, for example, would log each change of its learning rate.
    """
    return not hasattr(_job, "cancelled")


def check_cancelled() -> None:
    """Stop the present job if its caller was interrupted."""
    if _job.cancelled.is_set():
        raise Cancelled


@cache
def _workers() -> concurrent.futures.Executor:
    return concurrent.futures.ThreadPoolExecutor(32, "mxinit-replica")


logging.getLogger().addFilter(_is_users_record)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_workers.cache_clear)  # the threads stay in the parent

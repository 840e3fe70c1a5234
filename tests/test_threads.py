import threading

from mxinit.threads import in_parallel

import pytest

from tests.helpers import python


@pytest.mark.parametrize("threads", [1, 5, 3])
def test_omp_num_threads_is_honoured(threads, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
    seen, everyone = set(), threading.Barrier(threads, timeout=20)
    in_parallel(lambda _: (seen.add(threading.get_ident()), everyone.wait()), 4 * threads)
    assert len(seen) == threads


def test_callers_share_the_helpers(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    before, both = threading.active_count(), threading.Barrier(2, timeout=20)

    def while_the_helper_is_busy(_):
        both.wait()
        for _ in range(20):
            in_parallel(lambda _: None, 2)
        both.wait()

    in_parallel(while_the_helper_is_busy, 2)
    assert threading.active_count() <= before + 1


def test_a_failure_in_any_thread_is_raised():
    with pytest.raises(ZeroDivisionError):
        in_parallel(lambda number: 1 / (number - 5), 9)


def test_a_forked_child_has_helpers_of_its_own():
    code = """
import os, threading
from mxinit.threads import in_parallel
os.environ["OMP_NUM_THREADS"] = "2"
def meet(where):
    both = threading.Barrier(2, timeout=20)
    in_parallel(lambda _: both.wait(), 2)
    print(where, flush=True)
meet("parent")
if not os.fork():
    meet("child")
    os._exit(0)
os.wait()
"""
    assert python("-c", code) == "parent\nchild\n"

"""Running part of a test in a child process whose processor time and memory are capped.

The caps count processor seconds, not the clock, so a busy machine fails no test.
"""

import faulthandler
import multiprocessing
import resource
import signal
import sys
import traceback
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch


def capped(work, *, seconds=60, megabytes=2000):
    """What `work()` returns. It is forked, so it may be a closure, such as a hypothesis test that takes no arguments.

    The test fails if it raises, crashes, takes more than `seconds`, or asks for `megabytes` beyond what it starts with.
    """
    if sys.platform != "linux":
        pytest.skip("needs Linux, to cap a process's memory")
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_in_child, args=(work, seconds, megabytes, sender))
    child.start()
    sender.close()
    try:
        # A child that waits for ever uses no processor time.
        failure, value = receiver.recv() if receiver.poll(60 + 30 * seconds) else ("The child stopped working.", None)
    except EOFError:
        child.join()
        failure = f"The child ended with status {child.exitcode}. Past its {seconds} s that is {-signal.SIGKILL}."
    finally:
        child.kill()
        child.join()
    if failure:
        pytest.fail(failure, pytrace=False)
    return value


@contextmanager
def one_case(seconds=5):
    """Around each input inside `capped`, so that hypothesis names the input that is slow or wants too much memory.

    Put it inside the `try` or `suppress` that accepts a `fedkeel.Error`: it fails one that a refused allocation caused.
    """
    earlier = signal.signal(signal.SIGPROF, lambda *_: pytest.fail(f"One input took over {seconds} s."))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    except Exception as failure:
        if any(isinstance(cause, MemoryError) or "can't allocate memory" in str(cause) for cause in _causes(failure)):
            pytest.fail(f"One input asked for more memory than the cap: {failure}")
        raise
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, earlier)


def _causes(failure):
    while failure is not None:
        yield failure
        failure = failure.__cause__ or failure.__context__


def _in_child(work, seconds, megabytes, sender):
    # The parent's OpenMP threads are not forked, and an operation that counted on them would wait for ever.
    torch.set_num_threads(1)
    data_pages = int(Path("/proc/self/statm").read_text().split()[5])
    most_bytes = data_pages * resource.getpagesize() + (megabytes << 20)
    resource.setrlimit(resource.RLIMIT_DATA, (most_bytes, most_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The first limit prints where the child is, and the second kills it.
    faulthandler.register(signal.SIGXCPU, file=sys.__stderr__)
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 1))
    try:
        sender.send((None, work()))
    except BaseException:
        sender.send((traceback.format_exc(), None))

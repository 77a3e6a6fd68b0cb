"""Forking a process that uses PyTorch: when that is safe, and what the child has to put right first."""

import ctypes
import gc
import os
import signal
import stat
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from fedkeel.core import streams
from fedkeel.core.workers import THREAD_NAME, threads_with_a_pool

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def can_fork() -> bool:
    """On macOS the system's libraries break in a fork. A debugger or a coverage tool would lose sight of the code."""
    return sys.platform == "linux" and not torch.cuda.is_initialized() and sys.gettrace() is None


def others_are_busy() -> bool:
    """Whether another thread may hold a lock, which in a fork nobody would ever release."""
    if threads_with_a_pool() - {threading.get_ident()}:
        return True
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and not thread.name.startswith(THREAD_NAME):
            with suppress(OSError):
                if Path(f"/proc/self/task/{thread.native_id}/stat").read_text().rpartition(") ")[2].startswith("R"):
                    return True
    return False


def fork(main: Callable[[], None]) -> int:
    """Run `main` in a child, which the system kills when this thread ends in any way. Returns its process id."""
    parent = os.getpid()
    # The caller's handlers must never run in the child.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        # Python warns of any fork beside other threads, however idle.
        with streams.one_at_a_time, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if child:
            return child
        _settle(parent)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        main()
        os._exit(0)
    finally:
        if os.getpid() != parent:
            os._exit(1)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _settle(parent: int) -> None:
    # A collection would write to every page of objects, and so copy it, and would run the parent's finalisers.
    gc.freeze()
    libc = ctypes.CDLL(None)
    if libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)) or os.getppid() != parent:
        os._exit(1)
    # A terminal or a job scheduler signals the whole group, and the parent answers for all.
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if number in (signal.SIGINT, signal.SIGTERM) or callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL if number == signal.SIGCHLD else signal.SIG_IGN)
    _open_files_again()
    # Memory that is given back after each step has to be faulted in again, page by page, in the next.
    if hasattr(libc, "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
    torch.set_grad_enabled(False)


def _open_files_again() -> None:
    """A fork shares its parent's place in each file that it reads, and its locks, such as that of the run folder."""
    for entry in Path("/proc/self/fdinfo").iterdir():
        with suppress(OSError):
            number = int(entry.name)
            fields = dict(line.partition(":")[::2] for line in entry.read_text().splitlines())
            mode = int(fields["flags"], 8) & os.O_ACCMODE
            if stat.S_ISREG(os.fstat(number).st_mode) and (mode == os.O_RDONLY or "lock" in fields):
                own = os.open(f"/proc/self/fd/{number}", mode)
                os.lseek(own, int(fields["pos"]), os.SEEK_SET)
                os.dup2(own, number, inheritable=False)
                os.close(own)


def try_pytorch() -> None:
    """It fails or hangs if a fork cannot train, as after a backward pass on a machine that has a GPU."""
    with streams.global_streams(0), torch.enable_grad():
        images = torch.rand(2, 1, 4, 4, requires_grad=True)
        features = torch.conv2d(images, images.detach()).flatten(1)
        (features @ features).sum().backward()

"""Many independent jobs over the cores, one process to a job. A worker imports this before it imports torch."""

import os
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from pathlib import Path
from pickle import PicklingError
from typing import TYPE_CHECKING, TypeVar

import joblib

from fedkeel.errors import Error

if TYPE_CHECKING:
    from fedkeel.factory.reuse import KeptRows

Out = TypeVar("Out")

_SECONDS_BETWEEN_LOOKS = 0.2
_rows_by_study: dict[str, "KeptRows"] = {}


def _start_worker(parent: int, folder: Path, cores: int) -> None:
    def follow_parent() -> None:
        # An orphan would keep its run folder locked against the command that comes to resume it.
        while os.getppid() == parent:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        os._exit(1)

    # Ctrl-C reaches every process of the terminal, and the parent answers it for all.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.chdir(folder)
    # Each run would otherwise take as many workers as the caller's own setting allows the whole study.
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(cores)
    threading.Thread(target=follow_parent, daemon=True).start()


def in_worker(study: str, number: int, job: Callable[[], Out]) -> tuple[int, Out]:
    from fedkeel.factory.reuse import KeptRows

    # Workers outlive a study, and the files may have changed before the next one.
    if study not in _rows_by_study:
        _rows_by_study.clear()
    with _rows_by_study.setdefault(study, KeptRows()).in_use():
        return number, job()


@dataclass(frozen=True)
class Workers:
    """One study's share of the machine. A count of 1 means this process."""

    count: int
    _study: str = field(default_factory=lambda: uuid.uuid4().hex)

    def run(self, jobs: Sequence[Callable[[], Out]]) -> Iterator[tuple[int, Out]]:
        """Each job's position and result, as it ends."""
        if self.count == 1 or len(jobs) <= 1:
            yield from enumerate(job() for job in jobs)
            return
        import torch

        pool = joblib.Parallel(
            self.count,
            backend="loky",
            return_as="generator_unordered",
            batch_size=1,
            max_nbytes=None,
            initializer=_start_worker,
            initargs=(os.getpid(), Path.cwd(), max(1, torch.get_num_threads() // self.count)),
        )
        try:
            yield from pool(joblib.delayed(in_worker)(self._study, *numbered) for numbered in enumerate(jobs))
        except PicklingError:
            raise Error("The model, rows or functions cannot be copied to other processes. Set workers=1.") from None
        except BrokenProcessPool:
            raise Error(
                "A worker process died, most likely for lack of memory. Try fewer with --workers; "
                "what was written to a folder is kept."
            ) from None

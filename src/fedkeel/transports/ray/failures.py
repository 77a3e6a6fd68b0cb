"""Which of Ray's failures are worth another try, and one line for each of the others."""

from collections.abc import Iterator
from contextlib import contextmanager

from ray.exceptions import (
    ObjectLostError,
    ObjectStoreFullError,
    OutOfDiskError,
    OutOfMemoryError,
    RayActorError,
    RayError,
    RayTaskError,
)

from fedkeel.errors import Error

LOSSES = (RayActorError, ObjectLostError, OutOfMemoryError)
MOST_LOSSES = 3
"""Work that takes this many actors down with it is the cause, and not the victim."""


def as_error(failure: BaseException) -> BaseException:
    """Our own error as it was raised on the other side, or else one line on what Ray reports."""
    if not isinstance(failure, RayError):
        return failure
    cause = failure.cause if isinstance(failure, RayTaskError) else failure
    if isinstance(cause, Error):
        return cause
    if isinstance(cause, ObjectStoreFullError | OutOfDiskError):
        disk = ", and so is the disk that it spills to" if isinstance(cause, OutOfDiskError) else ""
        return Error(
            f"Ray's object store is full{disk}. It has to hold all clients' rows and a round's messages. "
            "Give it more (ray start --object-store-memory), point RAY_TMPDIR at a disk with room, or lower "
            "engine.workers; what was written to a folder is kept."
        )
    lines = str(cause).strip().splitlines()
    return Error(f"Ray failed with {type(cause).__name__}: {lines[-1] if lines else ''}")


@contextmanager
def in_one_line() -> Iterator[None]:
    """Any call that stores an object can fail, and that includes starting a task with large arguments."""
    try:
        yield
    except RayError as failure:
        raise as_error(failure) from None


def too_many_losses(failure: BaseException) -> Error:
    missing = [line for line in str(failure).splitlines() if line.startswith(("ModuleNotFoundError", "ImportError"))]
    if missing:
        return Error(f"Every Ray node needs fedkeel and what it depends on, and one has {missing[-1]}")
    return Error(
        f"The same work ended {MOST_LOSSES} Ray workers, most likely for lack of memory ({type(failure).__name__}). "
        "Try fewer workers; what was written to a folder is kept."
    )

"""What fedkeel raises and warns of."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_OUT_OF_MEMORY = "can't allocate memory", "out of memory"


class Error(Exception):
    """A problem that the user can put right. Its message says what and where."""


class ExperimentError(Error):
    """A setting is unknown, impossible, or at odds with another."""


class DataError(Error):
    """The data is missing or malformed."""


class ModelError(Error):
    """The model or the loss does not fit the data, or the user's own code failed."""


class RunFolderError(Error):
    """A run folder is taken, damaged or cannot be written."""


class SiteError(Error):
    """Too few sites answered, or they cannot be brought to agree."""


class RunWarning(UserWarning):
    """Something went wrong in a run that still returns a result."""


def describe_failure(failure: BaseException) -> str:
    """One line for an exception, with the last place in the user's own code that it passed through."""
    package = Path(__file__).parent
    own_frames = [
        frame
        for frame in traceback.extract_tb(failure.__traceback__)
        if not Path(frame.filename).is_relative_to(package)
        and Path(frame.filename).is_file()
        and not {"site-packages", "dist-packages"} & set(Path(frame.filename).parts)
        and not Path(frame.filename).is_relative_to(Path(traceback.__file__).parent)
    ]
    place = f" ({own_frames[-1].filename}, line {own_frames[-1].lineno})" if own_frames else ""
    first_line = str(failure).strip().partition("\n")[0]
    return f"{type(failure).__name__}: {first_line}{place}"


@contextmanager
def blame(kind: type[Error], what: str, spare: type[Exception] = Error) -> Iterator[None]:
    """Turn any exception from code that the user supplied into a `kind` that starts with `what`.

    Our own errors pass through, and so do those of the class `spare`.
    """
    try:
        yield
    except (Error, spare):
        raise
    except Exception as failure:
        if isinstance(failure, MemoryError) or any(words in str(failure) for words in _OUT_OF_MEMORY):
            remedy = "Use a smaller model, batch or cohort, or fewer engine.workers."
            raise Error(f"The process ran out of memory ({describe_failure(failure)}). {remedy}") from failure
        raise kind(f"{what}: {describe_failure(failure)}") from failure

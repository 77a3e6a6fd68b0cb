"""What a worker prints, warns of and logs, kept so that the run's own process can do it.

A notebook's output, `redirect_stdout`, `catch_warnings` and a logger's handlers all work only there.
"""

import io
import logging
import sys
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

Output = list[Callable[[], object]]

_replaced: list[Any] = []
_unlisted: dict[str, Any] = {}
"""Stands in for a module that is not in `sys.modules`, to remember which warnings have been shown."""


def _write(stream: str, text: str) -> None:
    print(text, end="", file=getattr(sys, stream))


def _warn(text: str, category: type[Warning], file: str, line: int, module: str) -> None:
    registry = getattr(sys.modules.get(module), "__dict__", _unlisted).setdefault("__warningregistry__", {})
    warnings.warn_explicit(text, category, file, line, module, registry)


def _log(fields: dict[str, Any]) -> None:
    logging.getLogger(fields["name"]).callHandlers(logging.makeLogRecord(fields))


class _Stream(io.TextIOBase):
    def __init__(self, name: str, output: Output) -> None:
        self._name = name
        self._output = output

    def write(self, text: str) -> int:
        self._output.append(partial(_write, self._name, text))
        return len(text)


def capture() -> Output:
    """From now on, this process adds to the list what would have been its output."""
    output: Output = []

    def show(message: Warning | str, category: type[Warning], file: str, line: int, *_: Any) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_filename == file)
        module = next((frame.f_globals.get("__name__", file) for frame in frames), file)
        output.append(partial(_warn, str(message), category, file, line, module))

    def call_handlers(logger: logging.Logger, record: logging.LogRecord) -> None:
        failure = record.exc_info and logging.Formatter().formatException(record.exc_info)
        formatted = {"msg": record.getMessage(), "args": None, "exc_info": None, "exc_text": failure}
        output.append(partial(_log, vars(record) | formatted))

    # The streams that are replaced must not be freed, or they would write what the parent has yet to write.
    _replaced.extend([sys.stdout, sys.stderr])
    sys.stdout, sys.stderr = _Stream("stdout", output), _Stream("stderr", output)
    warnings.showwarning = show  # type: ignore[assignment]
    logging.Logger.callHandlers = call_handlers  # type: ignore[method-assign, assignment]
    return output

"""The server's side of training on real devices. An app's own back end carries the bytes, and does the logging in."""

import atexit
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, Self

from torch import nn

from fedkeel.config.choices import GIVEN
from fedkeel.config.engine import Connection
from fedkeel.config.experiment import Experiment
from fedkeel.config.tables import Tables, flatten, read_tables, with_values
from fedkeel.core.options import OptionError
from fedkeel.errors import Error, RunWarning, describe_failure
from fedkeel.runner import run_and_report
from fedkeel.runs.result import Result
from fedkeel.runs.run import Run
from fedkeel.transports.fleet.settings import HOW_TO_SERVE, FleetSettings
from fedkeel.transports.fleet.transport import serve
from fedkeel.transports.fleet.visits import Receipt

__all__ = ["Receipt", "Server"]

_LONGEST_ID = 128


class Server:
    """An experiment's rounds, for [devices that call your back end](device-server.md).

    It returns once the first round is open, and runs the rounds on a thread of its own. Any thread may call its
    methods, and only `wait` and `close` wait for a round. Leaving a `with` block closes it.

    Args:
        experiment: As for `fedkeel.run`. Its `[data]` are the server's own rows, and `clients.per_round` is required.
        out: A run folder to write. Without it nothing is written.
        resume: Continue the run in `out`, if there is one.
        log_to: As for `fedkeel.fit`.

    Attributes:
        plan: The model's layers and frozen weights, which a device needs once.
        preprocessing: What devices have to apply to their rows, as in an export's `preprocessing.json`, or None.
        largest_reply: In bytes. A back end need read no more of a body.
    """

    plan: bytes
    preprocessing: bytes | None
    largest_reply: int

    def __init__(
        self,
        experiment: str | PathLike[str] | Mapping[str, Any],
        out: str | PathLike[str] | None = None,
        resume: bool = False,
        *,
        log_to: str | Sequence[str] = (),
    ) -> None:
        if not isinstance(out, str | PathLike | None):
            raise Error(f"out should be a path, not a {type(out).__name__}.")
        tables = _for_a_fleet(experiment)
        self._has_begun = threading.Event()
        self._is_closing = False
        self._result: Result | None = None
        self._failure: BaseException | None = None
        self._has_warned = False
        folder = None if out is None else Path(out)
        # A daemon, so that a program can end without closing it. But Python aborts if one is in PyTorch by then.
        self._thread = threading.Thread(target=self._serve, args=(tables, folder, resume, log_to), daemon=True)
        self._thread.start()
        atexit.register(self._end)
        try:
            self._has_begun.wait()
            if self._failure is not None:
                raise self._failure
        except BaseException:
            self._end()
            raise

    def _end(self) -> None:
        self._is_closing = True
        if hasattr(self, "_dispatcher"):
            self._dispatcher.shut()
        self._thread.join()
        atexit.unregister(self._end)

    def _serve(self, tables: Tables, out: Path | None, resume: bool, log_to: str | Sequence[str]) -> None:
        try:
            self._result = run_and_report(tables, out, resume, None, False, log_to, self._connect, self._opened)
        except BaseException as failure:
            self._failure = failure
        finally:
            self._has_begun.set()

    @contextmanager
    def _connect(self, experiment: Experiment, folder: object) -> Iterator[Connection]:
        with serve(experiment, self._has_begun.set) as (setup, transport):
            self.plan = transport.exchange.plan.content
            fitted = setup.predictor.preprocessing if setup.predictor else None
            self.preprocessing = None if fitted is None else fitted.model_dump_json(indent=1).encode()
            self.largest_reply = transport.exchange.plan.largest_reply
            self._dispatcher = transport.dispatcher
            if self._is_closing:
                transport.dispatcher.shut()
            try:
                yield setup, transport
            finally:
                transport.dispatcher.shut()

    def _opened(self, run: Run) -> None:
        self._history = run.history
        self._rounds = run.experiment.general.rounds

    def request(self, device: str) -> bytes | None:
        """The device's request, or None if there is none for it now. Asking again gives the same one.

        Args:
            device: The id that your back end has authenticated, of up to 128 printable characters.
        """
        return self._dispatcher.request(_checked(device))

    def reply(self, device: str, content: bytes | bytearray | memoryview) -> Receipt:
        """Take the device's reply. Any bytes may be passed."""
        if not isinstance(content, bytes | bytearray | memoryview):
            raise Error(f"A reply should be bytes, not a {type(content).__name__}.")
        # The round reads the bytes later, so it needs its own copy of any that could change.
        return self._dispatcher.reply(_checked(device), bytes(content))

    def status(self) -> dict[str, Any]:
        """How far the run is, as [plain values](device-server.md#status)."""
        found: dict[str, Any] = {"status": "running"}
        if self._result is not None:
            found = {"status": self._result.status}
        elif (failure := self._failure) is not None:
            error = str(failure) if isinstance(failure, Error) else describe_failure(failure)
            found = {"status": "failed", "error": error}
        metrics = dict(self._history[-1]) if self._history else {}
        progress = {"round": metrics.get("round", 0), "rounds": self._rounds, "metrics": metrics}
        return found | progress | self._dispatcher.status()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the run to end, for at most so many seconds. Returns whether it has."""
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def close(self) -> Result:
        """End the run, finish its folder, and give its result. An open round is dropped, and a resume repeats it."""
        self._end()
        if self._failure is not None:
            raise self._failure
        assert self._result is not None
        if not self._has_warned:
            self._has_warned = True
            for notice in self._result.summary["warnings"]:
                warnings.warn(notice, RunWarning, stacklevel=2)
        return self._result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _for_a_fleet(experiment: str | PathLike[str] | Mapping[str, Any]) -> Tables:
    """An experiment that was rehearsed with the local or the device engine need not be changed."""
    if isinstance(experiment, nn.Module):
        raise Error(f"A module cannot be served as a Python object. {HOW_TO_SERVE}")
    tables = read_tables(experiment)
    written = flatten(tables.values)
    for key in "model", "model.name", "data.name":
        if callable(written.get(key)):
            raise OptionError(key, f"cannot be a Python object. {HOW_TO_SERVE}")
        if written.get(key) == GIVEN:
            raise OptionError(key, f"shows that fedkeel.fit made this run, so it names no code or rows. {HOW_TO_SERVE}")
    settings = {"engine.name": FleetSettings.name, "checkpoint_every": written.get("checkpoint_every", 1)}
    if (name := written.get("engine.name", "local")) in ("local", "device"):
        # These say how the rehearsal stood in for the devices.
        settings |= dict.fromkeys(FleetSettings.ignored)
    elif name != FleetSettings.name:
        raise OptionError("engine.name", f"cannot be {name!r} in a fedkeel.devices.Server. Remove it.")
    return with_values(tables, settings)


def _checked(device: object) -> str:
    if not isinstance(device, str):
        raise Error(f"A device's id should be a str, not a {type(device).__name__}.")
    if not (0 < len(device) <= _LONGEST_ID and device.isprintable()):
        raise Error(f"A device's id should be 1 to {_LONGEST_ID} printable characters, not {device[:_LONGEST_ID]!r}.")
    return device

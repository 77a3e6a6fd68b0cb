"""Calling one function in forked workers, with the result and the effects that a call in this process would have."""

import os
import pickle
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from queue import LifoQueue
from typing import Any, Generic, NamedTuple, TypeVar

from fedkeel.core import streams
from fedkeel.core.processes import forking, output
from fedkeel.core.processes.shared_memory import Packed, Packer, SharedMemory, Slot
from fedkeel.core.processes.user_state import UserState
from fedkeel.core.workers import given_threads, spare_threads
from fedkeel.errors import Error

Common = TypeVar("Common")
In = TypeVar("In")
Out = TypeVar("Out")

_SECONDS_TO_START = 10
"""A worker that inherited a lock which was held would never answer."""


class WorkerDied(Error):
    """The message says how."""


class _Parcel(NamedTuple):
    packed: Packed
    slot: Slot

    @classmethod
    def of(cls, value: Any, memory: SharedMemory) -> "_Parcel":
        packer = Packer(value)
        packer.write(memory.at(slot := memory.reserve(packer.size)))
        return cls(packer.packed, slot)


class _Call(NamedTuple):
    """`room` is for the result. A worker that needs more sends the size, and is sent another slot."""

    common: _Parcel
    argument: _Parcel
    room: Slot
    threads: int


def _send(pipe: Connection, message: Any) -> None:
    pipe.send_bytes(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))


def _serve(
    function: Callable[[Any, Any], Any], state: UserState, pipe: Connection, common: SharedMemory, own: SharedMemory
) -> None:
    """A worker's life. It answers None to a call that the parent has to make itself."""
    said = output.capture()
    forking.try_pytorch()
    generators = streams.global_streams_mark()

    def answer(call: _Call) -> Packed | None:
        shared = call.common.packed.opened(common.at(call.common.slot))
        with given_threads(call.threads):
            result = function(shared, call.argument.packed.opened(own.at(call.argument.slot)))
        # Every worker would draw the same numbers from generators that nobody seeded for it.
        if state.has_changed() or streams.global_streams_mark() != generators:
            return None
        packer, room = Packer((result, said)), call.room
        if packer.size > room.size:
            _send(pipe, packer.size)
            room = pipe.recv()
        packer.write(own.at(room))
        return packer.packed

    reply: Packed | None = None
    while True:
        _send(pipe, reply)
        said.clear()
        call = pipe.recv()
        try:
            reply = answer(call)
        except BaseException:
            reply = None


class _Worker:
    def __init__(self, function: Callable[[Any, Any], Any], state: UserState, common: SharedMemory) -> None:
        self._memory = SharedMemory()
        self._pipe, theirs = Pipe()
        self._room = 0
        self._ending = threading.Lock()
        self._status: int | None = None
        with theirs:
            self._id = forking.fork(lambda: _serve(function, state, theirs, common, self._memory))

    def has_started(self) -> bool:
        with suppress(EOFError, OSError):
            return self._pipe.poll(_SECONDS_TO_START) and self._pipe.recv() is None
        return False

    def call(self, common: _Parcel, argument: Any) -> tuple[Any, output.Output] | None:
        """None if it has to be done in this process. The result's tensors stay where the worker put them."""
        memory = self._memory
        parcel = _Parcel.of(argument, memory)
        room = memory.reserve(self._room)
        reply = self._ask(_Call(common, parcel, room, spare_threads()))
        if isinstance(reply, int):
            memory.release(room)
            self._room, room = reply, memory.reserve(reply)
            reply = self._ask(room)
        memory.release(parcel.slot)
        found: tuple[Any, output.Output] | None = reply and reply.opened(memory.lent(room))
        return found

    def _ask(self, message: Any) -> Any:
        try:
            _send(self._pipe, message)
            return self._pipe.recv()
        except (EOFError, OSError):
            raise WorkerDied(_cause(self.end())) from None

    def kill(self) -> None:
        with self._ending, suppress(ProcessLookupError):
            if self._status is None:
                os.kill(self._id, signal.SIGKILL)

    def end(self) -> int:
        """Its exit code, or minus the signal that ended it."""
        self.kill()
        with self._ending:
            if self._status is None:
                self._status = 0
                # The caller may have told the system to dispose of children itself.
                with suppress(ChildProcessError):
                    self._status = os.waitstatus_to_exitcode(os.waitpid(self._id, 0)[1])
            return self._status


def _cause(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, most likely for lack of memory"
    if status < 0:
        return f"crashed ({signal.strsignal(-status)})"
    return f"exited with status {status}"


class ProcessPool(Generic[Common, In, Out]):
    """Workers that have `function` and all that it reads from this process's memory, without a copy.

    The function must be one that can be called again. If a worker's call raises an exception, changes anything in
    `state` or cannot be answered, this process makes that call and all later ones itself. So an exception has its own
    traceback, and a list that a hook appends to is the caller's.

    Attributes:
        has_given_up: That has happened, or workers could not be started.
    """

    def __init__(self, function: Callable[[Common, In], Out], state: UserState) -> None:
        self._function = function
        self.state = state
        self.has_given_up = False
        self._workers: list[_Worker] = []
        self._idle: LifoQueue[_Worker] = LifoQueue()
        self._memory: SharedMemory | None = None
        self._common: _Parcel | None = None

    def __len__(self) -> int:
        return len(self._workers)

    def grow(self, count: int) -> None:
        """Have this many workers, if that is safe now. No call may be under way, and the thread must outlive them."""
        if (first := len(self)) >= count or forking.others_are_busy():
            return
        try:
            memory = self._memory = self._memory or SharedMemory()
            for _ in range(first, count):
                self._workers.append(_Worker(self._function, self.state, memory))
                self._idle.put(self._workers[-1])
        except OSError:
            self.has_given_up = True
        if self.has_given_up or not all(worker.has_started() for worker in self._workers[first:]):
            self.has_given_up = True
            self.close()

    def caller(self, common: Common) -> Callable[[In], Out]:
        """The function with its first argument, which is copied once for all workers. It replaces the last caller."""
        assert self._memory is not None
        if self._common is not None:
            self._memory.release(self._common.slot)
        try:
            self._common = _Parcel.of(common, self._memory)
        except Exception:
            self._common, self.has_given_up = None, True
        return lambda argument: self._call(common, argument)

    def _call(self, common: Common, argument: In) -> Out:
        answer = None
        worker = self._idle.get()
        try:
            if self._common is not None and not self.has_given_up:
                answer = worker.call(self._common, argument)
                if answer is None:
                    self.has_given_up = True
        except WorkerDied:
            raise
        except Exception:
            # There is no room for it, or it cannot be pickled.
            self.has_given_up = True
        finally:
            self._idle.put(worker)
        if answer is None:
            worker.end()
            return self._function(common, argument)
        result: Out = answer[0]
        for repeat in answer[1]:
            repeat()
        return result

    def close(self) -> None:
        """A call that is under way raises `WorkerDied`."""
        workers, self._workers = self._workers, []
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.end()

"""The `[engine]` table. Each transport's settings are one named subclass."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import Field

from fedkeel.client.store import DEFAULT_MEMORY_MB
from fedkeel.core.options import NonNegative, OptionError, Options, Positive
from fedkeel.core.transport import Transport
from fedkeel.kernels.choose import Choice

if TYPE_CHECKING:
    from fedkeel.config.experiment import Experiment
    from fedkeel.factory.setup import Setup
    from fedkeel.storage.folder import RunFolder

Connection = tuple["Setup[Any]", Transport]


@dataclass(frozen=True, kw_only=True)
class EngineSettings(Options):
    """Where the clients train.

    Args:
        kernel: How clients are trained. `loop` is plain autograd, a client at a time, and `auto` the fastest that
            fits the model.
        workers: How many cores train: by default all, and 1 on a GPU. The workers are processes where that is faster,
            and otherwise threads. A simulation's result does not depend on it.
        memory_mb: The most memory that the run may use. A run whose estimate is higher is refused at the start. By
            default, what is available, within any limit of a container or of `ulimit`.
        state_memory_mb: Client state beyond this many megabytes goes to disk.
    """

    remote: ClassVar[bool] = False
    """Whether the rows stay at their sites."""
    holders: ClassVar[str] = "sites"
    """What messages call its clients, if it is remote."""
    keeps_time: ClassVar[bool] = False
    """Whether its transport has a scheduler in real time, and it says itself which keys of time it takes."""
    discloses: ClassVar[tuple[str, ...]] = ()
    """What its server learns of the clients besides one update a round, and no noise on that hides."""
    ignored: ClassVar[Mapping[str, str]] = {}
    """The keys that would have no effect with it, and why."""

    kernel: Choice = "auto"
    workers: Annotated[int, Field(ge=1, le=1024)] | None = None
    memory_mb: Annotated[Positive, Field(le=1e12)] | None = None
    state_memory_mb: Annotated[NonNegative, Field(le=1e12)] = DEFAULT_MEMORY_MB

    def conflicts(self, experiment: "Experiment") -> Iterator[OptionError]:
        """What it cannot be used with."""
        return iter(())

    def require_rows_here(self) -> None:
        if self.remote:
            complaint = f"leaves the rows at their {self.holders}, and this needs them all here."
            raise OptionError(f'engine.name = "{self.name}"', complaint)

    def compare_sites(self, experiment: "Experiment") -> dict[str, Any]:
        """What `fedkeel data` finds, for an engine that is remote."""
        raise NotImplementedError

    def connect(self, experiment: "Experiment", folder: "RunFolder | None") -> AbstractContextManager[Connection]:
        """Set the experiment up, and give it with the transport to its clients, which lasts until the block ends."""
        raise NotImplementedError

"""The `[engine]` table. Each engine's settings are one named choice."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from fedkeel.client.store import DEFAULT_MEMORY_MB
from fedkeel.core.options import Count, File, NonNegative, OptionError, Options, Positive
from fedkeel.core.phrases import some
from fedkeel.kernels.choose import Choice
from fedkeel.transports.ray.session import is_address


@dataclass(frozen=True, kw_only=True)
class EngineSettings(Options):
    """All clients in this process.

    Args:
        kernel: How clients are trained. `loop` is plain autograd, a client at a time, and `auto` the fastest that
            fits the model.
        workers: Threads: by default the cores, at most 8, and 1 on a GPU. The result does not depend on it.
        memory_mb: The most memory that the run may use. A run whose estimate is higher is refused at the start. By
            default, what the system reports as available, which ignores a container's limit.
        state_memory_mb: Client state beyond this many megabytes goes to disk.
    """

    name = "local"
    kernel: Choice = "auto"
    workers: Annotated[int, Field(ge=1, le=1024)] | None = None
    memory_mb: Annotated[Positive, Field(le=1e12)] | None = None
    state_memory_mb: Annotated[NonNegative, Field(le=1e12)] = DEFAULT_MEMORY_MB


@dataclass(frozen=True, kw_only=True)
class RaySettings(EngineSettings):
    """Clients on the actors of a Ray cluster.

    Args:
        address: The head node's `host:port`, or `auto`. Without it, a private Ray starts on this machine.
        workers: Actors, each of which takes one CPU. By default the cluster's CPUs or GPUs, at most the cohort.
    """

    name = "ray"
    address: str | None = None

    def check(self) -> None:
        if self.address is not None and not is_address(self.address):
            raise OptionError("address", f'should be the head node\'s "host:port" or "auto", not {self.address!r}.')


@dataclass(frozen=True, kw_only=True)
class FlowerSettings(EngineSettings):
    """Each client is a site that keeps its own files, reached through Flower. `fedkeel deploy write` writes this
    table.

    Args:
        sites: The names of the sites.
        deployment: The coordinator's folder.
        deadline: The seconds that a site has for an answer. A request waits until all have answered or this has
            passed.
        quorum: How many valid answers are then enough. By default only all are. Setting up needs every site.
        attempts: How often those missing from a quorum are asked. Then the run stops, and can be resumed.
    """

    name = "flower"
    sites: Annotated[list[str], Field(min_length=1, max_length=1000)]
    deployment: File = Path()
    deadline: Annotated[float, Field(gt=0, le=86_400)] = 600.0
    quorum: Count | None = None
    attempts: Count = 3

    def check(self) -> None:
        for site in self.sites:
            # Each names a folder and a key's file, on systems that may not tell capitals apart.
            if not re.fullmatch(r"\w(?:[\w .-]{0,58}\w)?", site):
                raise OptionError("sites", f"has {site!r}. A name is up to 60 letters and digits, with . - or spaces.")
        folded = [site.casefold() for site in self.sites]
        if twice := [site for site in self.sites if folded.count(site.casefold()) > 1]:
            reason = "Each needs a folder of its own, and macOS and Windows do not tell capitals apart"
            raise OptionError("sites", f"names a site twice, among {some(map(repr, twice))}. {reason}.")
        if (self.quorum or 0) > len(self.sites):
            raise OptionError("quorum", f"is {self.quorum}, but there are only {len(self.sites)} sites.")


ENGINES: dict[str, type[EngineSettings]] = {kind.name: kind for kind in (EngineSettings, RaySettings, FlowerSettings)}

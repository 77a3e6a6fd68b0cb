"""The `[engine]` table. Each engine's settings are one named choice."""

import re
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from fedkeel.core.options import NonNegative, OptionError, Options
from fedkeel.kernels.choose import Choice
from fedkeel.rounds.store import DEFAULT_MEMORY_MB


@dataclass(frozen=True, kw_only=True)
class EngineSettings(Options):
    """All clients in this process. Every other engine takes these keys too."""

    name = "local"
    kernel: Choice = "auto"
    workers: Annotated[int, Field(ge=1, le=1024)] | None = None
    state_memory_mb: NonNegative = DEFAULT_MEMORY_MB


@dataclass(frozen=True, kw_only=True)
class RaySettings(EngineSettings):
    """Clients on `workers` Ray actors: of the cluster at `address`, or else of a private Ray on this machine."""

    name = "ray"
    address: str | None = None

    def check(self) -> None:
        found = re.fullmatch(r"auto|(?:[\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5})", self.address or "", re.ASCII)
        if self.address is not None and not (found and 0 < int(found[1] or 1) < 2**16):
            raise OptionError("address", f'should be the head node\'s "host:port" or "auto", not {self.address!r}.')


ENGINES: dict[str, type[EngineSettings]] = {kind.name: kind for kind in (EngineSettings, RaySettings)}

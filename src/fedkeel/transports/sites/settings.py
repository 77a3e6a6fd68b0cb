"""`[engine]` for real sites."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field

from fedkeel.config.engine import Connection, EngineSettings
from fedkeel.config.experiment import Experiment
from fedkeel.core.options import Count, File, OptionError
from fedkeel.core.phrases import some
from fedkeel.storage.folder import RunFolder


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
    remote = True
    discloses = (
        "each site's number of rows, its highest label and token, and the names of its groups",
        "how long each site takes, and whether it refuses or fails outside training",
    )
    ignored: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("data.path", "data.test_path"), "each site names its own files"),
        "engine.state_memory_mb": "each site keeps its state on its own disk",
    }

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

    def conflicts(self, experiment: Experiment) -> Iterator[OptionError]:
        from fedkeel.transports.sites.run_config import obstacles

        return obstacles(experiment, lacks_some=self.quorum is not None and self.quorum < len(self.sites))

    def compare_sites(self, experiment: Experiment) -> dict[str, Any]:
        from fedkeel.deployment.reach import flower_channel
        from fedkeel.transports.sites.coordinator import compare_sites_through

        with flower_channel(self) as channel:
            return compare_sites_through(channel, experiment, self)

    @contextmanager
    def connect(self, experiment: Experiment, folder: RunFolder | None) -> Iterator[Connection]:
        from fedkeel.deployment.reach import flower_channel
        from fedkeel.transports.sites.coordinator import coordinate

        with flower_channel(self) as channel, coordinate(experiment, self, folder, channel) as connection:
            yield connection

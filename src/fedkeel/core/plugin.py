"""An optional table of an experiment that changes the round."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from fedkeel.core.allow_list import EVERYTHING, AllowList
from fedkeel.core.options import OptionError, Options
from fedkeel.core.transform import Transform

if TYPE_CHECKING:
    from fedkeel.config.experiment import Experiment
    from fedkeel.factory.setup import Setup
    from fedkeel.server.parts import RoundParts
    from fedkeel.server.server import Server


@dataclass(frozen=True, kw_only=True)
class Plugin(Options):
    """Its `name` is its table's, and its fields are that table's keys. The methods are in the order of their use."""

    @classmethod
    def defaults(cls, written: Mapping[str, Any], remote: bool) -> dict[str, Any]:
        """Other defaults for dotted keys of any table, given its own table as written and whether sites are real."""
        return {}

    def conflicts(self, experiment: "Experiment") -> Iterator[OptionError]:
        """What it cannot be used with, as far as that shows before any data is read."""
        return iter(())

    def obstacles_at_sites(self, fits_preprocessing: bool, lacks_some: bool) -> dict[str, str]:
        """By setting, why it cannot be used with real sites. With `lacks_some`, rounds may go on without some sites."""
        return {}

    @property
    def allow_list(self) -> AllowList:
        return EVERYTHING

    def check_setup(self, setup: "Setup[Any]") -> None:
        """Refuse a model or data that it cannot be used with, or add to the remarks on them."""

    def check_new_run(self, setup: "Setup[Any]") -> None:
        """Further refusals, from which a run that is being resumed is exempt."""

    def transforms(self) -> tuple[Transform, ...]:
        """Those that it puts before the transforms of `[updates]`. A real site calls this for its own copy."""
        return ()

    def plug_in(self, parts: "RoundParts", server: "Server") -> "RoundParts":
        """The server's parts with its own among them. Override this to replace a sampler, aggregator or accountant."""
        return replace(parts, transforms=parts.transforms.after(*self.transforms()))

    def warnings(self, setup: "Setup[Any]", server: "Server") -> list[str]:
        """For the end of the run."""
        return []

    def summary(self, setup: "Setup[Any]", server: "Server", scores: Mapping[str, Any]) -> dict[str, Any] | None:
        """What `summary.json` has under its name."""
        return None

"""An optional table of an experiment that changes the round."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from fedkeel.core.allow_list import EVERYTHING, AllowList
from fedkeel.core.options import OptionError, Options
from fedkeel.core.transform import Transform

if TYPE_CHECKING:
    from fedkeel.config.experiment import Experiment
    from fedkeel.core.problem import Problem
    from fedkeel.data.agreement import Agreement, Ask, Warn
    from fedkeel.data.source import Loaded, Source
    from fedkeel.factory.setup import Setup
    from fedkeel.server.parts import RoundParts
    from fedkeel.server.server import Server
    from fedkeel.transports.sites.client import SiteClient, SiteParts
    from fedkeel.transports.sites.limits import Limits


@dataclass(frozen=True, kw_only=True)
class Description:
    """What the readers of a run are told of a plugin.

    Attributes:
        rows: For the summary in the terminal, and `details` for the report's table of how it ran.
        captions: Of metrics that the report shows first, and `limits` the lines to draw across their charts.
        budget: What a run that ends as `budget_spent` has spent.
        no_records: Why the report has nothing on single clients, and `no_controls` why the doctor runs no control.
        hides_seed: Whether the seed would undo what it does, so that a page must not show it.
    """

    rows: Mapping[str, str] = field(default_factory=dict)
    details: Mapping[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()
    captions: Mapping[str, str] = field(default_factory=dict)
    limits: Mapping[str, float | None] = field(default_factory=dict)
    budget: str = ""
    no_records: str = ""
    no_controls: str = ""
    hides_seed: bool = False


@dataclass(frozen=True, kw_only=True)
class Plugin(Options):
    """Its `name` is its table's, and its fields are that table's keys. The methods are in the order of their use.

    Attributes:
        turned_on_by: For one that has no table, the dotted key of another table that is then `true`.
        defaults_at_sites: For its own keys, where the clients are real sites.
        refusals: The reasons that its part at a site may give, each with its explanation.
        caveat_for_studies: A warning for comparing and tuning, if they need one.
        unlike_simulation: Why a run across sites does not give its simulation's result, if it does not.
    """

    turned_on_by: ClassVar[str] = ""
    defaults_at_sites: ClassVar[Mapping[str, Any]] = {}
    refusals: ClassVar[Mapping[str, str]] = {}
    caveat_for_studies: ClassVar[str] = ""
    unlike_simulation: ClassVar[str] = ""

    def defaults(self) -> dict[str, Any]:
        """Other defaults for dotted keys of the tables that are not plugins."""
        return {}

    def source(self, given: "Source") -> "Source":
        """`[data]`, with other defaults if it needs any."""
        return given

    def conflicts(self, experiment: "Experiment") -> Iterator[OptionError]:
        """What it cannot be used with, as far as that shows before any data is read."""
        return iter(())

    def obstacles_at_sites(self, fits_preprocessing: bool, lacks_some: bool) -> dict[str, str]:
        """By setting, why it cannot be used with real sites. With `lacks_some`, rounds may go on without some sites."""
        return {}

    @property
    def allow_list(self) -> AllowList:
        return EVERYTHING

    def agreed(self, experiment: "Experiment", agreement: "Agreement", ask: "Ask", warn: "Warn") -> "Agreement":
        """At a coordinator, the preprocessing to use. The `ready` of its client at each site answers `ask`."""
        return agreement

    def loaded(self, experiment: "Experiment", rows: "Loaded") -> "Loaded":
        """The same step in a simulation: the rows as they are to be used."""
        return rows

    @property
    def replaces_trainer(self) -> bool:
        """Whether `with_trainer` does, so that no kernel need be chosen."""
        return False

    def with_trainer(self, experiment: "Experiment", problem: "Problem") -> "Problem":
        """A module on rows, with the trainer that is to compute on them."""
        return problem

    def check_setup(self, setup: "Setup[Any]") -> None:
        """Refuse a model or data that it cannot be used with, or add to the remarks on them."""

    def check_new_run(self, setup: "Setup[Any]") -> None:
        """Further refusals, from which a run that is being resumed is exempt."""

    def transforms(self) -> tuple[Transform, ...]:
        """Those that it adds to the pipeline of `[updates]`. A real site calls this, and never `plug_in`."""
        return ()

    def plug_in(self, parts: "RoundParts", server: "Server") -> "RoundParts":
        """The server's parts with its own among them. Override this to replace a sampler, aggregator or accountant."""
        return replace(parts, transforms=parts.transforms.including(*self.transforms()))

    @classmethod
    def site_client(cls, own: "Experiment", runs: Path, limits: "Limits") -> "Callable[[SiteParts], SiteClient] | None":
        """As a site starts, with or without this table: what makes its client, if the usual one will not do."""
        return None

    def warnings(self, setup: "Setup[Any]", server: "Server") -> list[str]:
        """For the end of the run."""
        return []

    def summary(self, setup: "Setup[Any]", server: "Server", scores: Mapping[str, Any]) -> dict[str, Any] | None:
        """What `summary.json` has under its name."""
        return None

    @classmethod
    def describe(cls, settings: Mapping[str, Any], facts: Mapping[str, Any]) -> Description:
        """From a run's dotted settings, and what `summary` gave. In a damaged folder either may be empty."""
        return Description()

"""All that differs between the values of `privacy.unit`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from fedkeel.core.allow_list import AllowList
from fedkeel.core.options import OptionError
from fedkeel.core.transform import Transform
from fedkeel.data.agreement import Agreement, Ask, Warn
from fedkeel.data.source import Loaded, Source
from fedkeel.plugins.privacy.mechanisms import HiddenRandomness
from fedkeel.server.parts import RoundParts
from fedkeel.server.server import Server

if TYPE_CHECKING:
    from fedkeel.config.experiment import Experiment
    from fedkeel.core.problem import Problem
    from fedkeel.factory.setup import Setup
    from fedkeel.plugins.privacy.account import Account
    from fedkeel.plugins.privacy.settings import Privacy
    from fedkeel.transports.sites.client import SiteClient, SiteParts


@dataclass(frozen=True)
class Unit(ABC):
    """What is hidden. A method that has the name of one of `Plugin`'s does that one's work for this unit.

    Attributes:
        default_at: For `privacy.at`.
        is_within_client: It is a row or subject, and not all that a client has.
    """

    default_at: ClassVar[Literal["server", "client"]]
    is_within_client: ClassVar[bool]
    replaces_trainer: ClassVar[bool] = False

    privacy: "Privacy"

    @abstractmethod
    def check(self) -> None: ...

    def defaults(self) -> dict[str, Any]:
        return {}

    def source(self, given: Source) -> Source:
        return given

    def allow_list(self, for_any_unit: AllowList) -> AllowList:
        return for_any_unit

    @abstractmethod
    def conflicts(self, experiment: "Experiment") -> Iterator[OptionError]: ...

    def obstacles_at_sites(self, lacks_some: bool) -> dict[str, str]:
        return {}

    def agreed(self, experiment: "Experiment", agreement: Agreement, ask: Ask, warn: Warn) -> Agreement:
        return agreement

    def loaded(self, experiment: "Experiment", rows: Loaded) -> Loaded:
        return rows

    def with_trainer(self, experiment: "Experiment", problem: "Problem") -> "Problem":
        return problem

    @abstractmethod
    def check_setup(self, setup: "Setup[Any]") -> None: ...

    def transforms(self) -> tuple[Transform, ...]:
        return ()

    @abstractmethod
    def plug_in(self, parts: RoundParts, server: Server, randomness: HiddenRandomness) -> RoundParts: ...

    @abstractmethod
    def site_client(self, account: "Account", parts: "SiteParts") -> "SiteClient": ...

    @abstractmethod
    def warnings(self, setup: "Setup[Any]", server: Server) -> list[str]: ...

    @abstractmethod
    def summary(self, setup: "Setup[Any]", server: Server, scores: Mapping[str, Any]) -> dict[str, Any]: ...

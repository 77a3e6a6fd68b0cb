"""`privacy.unit = "row"`: DP-SGD at each client."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fedkeel.core.allow_list import AllowList
from fedkeel.core.options import IgnoredOption, OptionError, incompatible
from fedkeel.data.agreement import Agreement, Ask, Warn
from fedkeel.data.source import Loaded, Source
from fedkeel.data.sources.table import Heart, Table
from fedkeel.data.tables.encoding import TableEncoding
from fedkeel.plugins.privacy.mechanisms import HiddenRandomness
from fedkeel.plugins.privacy.rows import rules
from fedkeel.plugins.privacy.unit import Unit
from fedkeel.server.parts import RoundParts
from fedkeel.server.server import Server

if TYPE_CHECKING:
    from fedkeel.config.experiment import Experiment
    from fedkeel.core.problem import Problem
    from fedkeel.factory.setup import Setup
    from fedkeel.plugins.privacy.account import Account
    from fedkeel.transports.sites.client import SiteClient, SiteParts


class EachRow(Unit):
    """Its parts are imported as they are needed, since they import the experiment, which has this table."""

    default_at = "client"
    is_within_client = True
    replaces_trainer = True

    def check(self) -> None:
        privacy = self.privacy
        if privacy.is_central:
            raise incompatible('at = "server"', rules.SETTING, "each client adds the noise to its own steps. Remove it")
        if privacy.summary_share is not None:
            if privacy.public_summaries:
                raise IgnoredOption("summary_share", "would be ignored: privacy.public_summaries gives exact ones.")
            if privacy.epsilon is None:
                raise OptionError("epsilon", "is required with privacy.summary_share, which is a part of it.")

    def source(self, given: Source) -> Source:
        if not self.privacy.public_summaries and isinstance(given, Table | Heart) and given.stated is None:
            return replace(given, stated=True)
        return given

    def allow_list(self, for_any_unit: AllowList) -> AllowList:
        # Whatever an algorithm makes of noisy gradients tells no more than they do.
        return replace(for_any_unit, scalars=True, row_counts=True, client_models=True)

    def conflicts(self, experiment: "Experiment") -> Iterator[OptionError]:
        return rules.conflicts(self.privacy, experiment)

    def agreed(self, experiment: "Experiment", agreement: Agreement, ask: Ask, warn: Warn) -> Agreement:
        if not experiment.data.is_stated:
            return agreement
        from fedkeel.plugins.privacy.rows.summaries import CanAfford, NoisySums, refined

        if self.privacy.summary_share is not None:
            # Otherwise the other sites would pay for their summaries while one refuses.
            ask(CanAfford)
        stated = TableEncoding.model_validate_json(agreement.preprocessing or "")
        encoding = refined(self.privacy, experiment, stated, lambda question: ask(NoisySums, question), warn)
        return agreement.model_copy(update={"preprocessing": encoding.model_dump_json()})

    def loaded(self, experiment: "Experiment", rows: Loaded) -> Loaded:
        if not experiment.data.is_stated:
            return rows
        from fedkeel.plugins.privacy.rows.summaries import summarised

        return summarised(self.privacy, experiment, rows)

    def with_trainer(self, experiment: "Experiment", problem: "Problem") -> "Problem":
        from fedkeel.plugins.privacy.rows.trainer import with_private_trainer

        return with_private_trainer(experiment, problem, self.privacy.clip)

    def check_setup(self, setup: "Setup[Any]") -> None:
        rules.check_setup(setup)

    def plug_in(self, parts: RoundParts, server: Server, randomness: HiddenRandomness) -> RoundParts:
        from fedkeel.plugins.privacy.rows.budget import RowAccountant, StepPlan

        steps = StepPlan(self.privacy, server.plan, server.settings, server.history)
        return replace(parts, accountant=RowAccountant(self.privacy, steps, parts.sampler, randomness))

    def site_client(self, account: "Account", parts: "SiteParts") -> "SiteClient":
        from fedkeel.plugins.privacy.rows.site import RowSiteClient

        return RowSiteClient(self.privacy, account, parts)

    def warnings(self, setup: "Setup[Any]", server: Server) -> list[str]:
        return rules.warnings(self.privacy, setup)

    def summary(self, setup: "Setup[Any]", server: Server, scores: Mapping[str, Any]) -> dict[str, Any]:
        from fedkeel.plugins.privacy.rows.budget import RowAccountant

        accountant = server.parts.accountant
        assert isinstance(accountant, RowAccountant)
        unit = {"unit": rules.unit_of(setup.experiment)}
        return unit | accountant.facts(server.round) | {"not_covered": rules.not_covered(self.privacy, setup, scores)}

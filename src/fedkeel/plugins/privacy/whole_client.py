"""`privacy.unit = "client"`: each update is clipped, and noise is added to it or to the sum."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fedkeel.core.options import IgnoredOption, OptionError, incompatible
from fedkeel.core.transform import Transform
from fedkeel.plugins.privacy import coverage
from fedkeel.plugins.privacy.accountant import PrivacyAccountant
from fedkeel.plugins.privacy.mechanisms import HiddenRandomness, JointClip, LocalNoise, NoisyMean, PoissonSampler
from fedkeel.plugins.privacy.rows import rules
from fedkeel.plugins.privacy.unit import Unit
from fedkeel.server.parts import RoundParts
from fedkeel.server.server import Server

if TYPE_CHECKING:
    from fedkeel.config.experiment import Experiment
    from fedkeel.factory.setup import Setup
    from fedkeel.plugins.privacy.account import Account
    from fedkeel.transports.sites.client import SiteClient, SiteParts

MOST_ROUNDS_FORESEEN = 10_000


class WholeClient(Unit):
    default_at = "server"
    is_within_client = False

    def check(self) -> None:
        if self.privacy.summary_share is not None:
            raise IgnoredOption("summary_share", f"would be ignored: it is for {rules.SETTING}.")

    def defaults(self) -> dict[str, Any]:
        # Noise at the server is scaled for a sum.
        return {"clients.weighting": "uniform"} | ({"aggregator.name": "mean"} if self.privacy.is_central else {})

    def conflicts(self, experiment: "Experiment") -> Iterator[OptionError]:
        privacy = self.privacy
        name = experiment.algorithm_name
        traits = experiment.algorithm.traits()
        clients = experiment.clients
        settings = experiment.round_settings
        if "aggregator" in traits.ignores:
            yield incompatible(
                "privacy", name, "it sends no updates to a server, so there is nothing to clip and add noise to"
            )
        if traits.increments:
            reason = "noise on its increments would leave the server's sum wrong for ever"
            yield incompatible(
                "privacy", name, f"{reason}, and without noise they would disclose each client's gradient"
            )
        if traits.discloses:
            yield incompatible("privacy", name, traits.discloses)
        if "replies" in traits.needs and privacy.is_central:
            yield incompatible("privacy", name, 'it reads the single replies, which only privacy.at = "client" covers')
        if traits.regularised and (experiment.local.epochs or any(group.epochs for group in clients.groups)):
            reason = "with local.epochs its model depends on the clients' row counts. Set local.steps"
            yield incompatible("privacy", name, reason)
        for key in ("sampling", "weighting"):
            if (basis := getattr(clients, key)) != "uniform":
                reason = "it depends on clients' data, which the noise would not hide"
                yield incompatible(f'clients.{key} = "{basis}"', "privacy", reason)
        for number, group in enumerate(clients.groups, 1):
            if group.agreement_below is not None or (group.fewer_rows_than and traits.regularised):
                yield OptionError(
                    f"clients.groups[{number}]", "must go by ids: under privacy the server knows no more."
                )
        if settings.rule is not None and privacy.is_central:
            reason = 'the noise is scaled for a sum. With privacy.at = "client" any rule will do'
            yield incompatible(f'aggregator.name = "{settings.rule.name}"', "privacy", reason)
        if (
            not privacy.is_central
            and privacy.noise is None
            and clients.per_round
            and settings.horizon > MOST_ROUNDS_FORESEEN
        ):
            reason = f"every cohort is drawn ahead to find it, for a horizon of at most {MOST_ROUNDS_FORESEEN:,} rounds"
            yield OptionError(
                "privacy.noise", f'is required with privacy.at = "client" and clients.per_round: {reason}.'
            )

    def obstacles_at_sites(self, lacks_some: bool) -> dict[str, str]:
        reason = "under privacy, a round run again after a crash must have the same sites, or it would release more"
        return {"engine.quorum": reason} if lacks_some else {}

    def check_setup(self, setup: "Setup[Any]") -> None:
        coverage.check_buffers(setup)

    def transforms(self) -> tuple[Transform, ...]:
        """A site draws from entropy of its own, and has been told the noise."""
        privacy = self.privacy
        if privacy.is_central:
            return (JointClip(privacy.clip),)
        assert privacy.noise is not None
        return (LocalNoise(privacy.clip, privacy.noise, HiddenRandomness.from_system()),)

    def plug_in(self, parts: RoundParts, server: Server, randomness: HiddenRandomness) -> RoundParts:
        privacy = self.privacy
        accountant = PrivacyAccountant(privacy, parts.sampler, server.plan.horizon, randomness)
        if not privacy.is_central:
            transforms = parts.transforms.including(LocalNoise(privacy.clip, accountant.noise, randomness))
            return replace(parts, transforms=transforms, accountant=accountant)
        return RoundParts(
            sampler=PoissonSampler(server.history, parts.sampler.size, randomness),
            transforms=parts.transforms.including(JointClip(privacy.clip)),
            aggregator=NoisyMean(accountant.noise * privacy.clip, parts.sampler.size, randomness),
            accountant=accountant,
        )

    def site_client(self, account: "Account", parts: "SiteParts") -> "SiteClient":
        from fedkeel.plugins.privacy.site import PrivateSiteClient

        return PrivateSiteClient(self.privacy, account, parts)

    def warnings(self, setup: "Setup[Any]", server: Server) -> list[str]:
        return coverage.warnings(self.privacy, setup.experiment, len(server.history.present))

    def summary(self, setup: "Setup[Any]", server: Server, scores: Mapping[str, Any]) -> dict[str, Any]:
        privacy = self.privacy
        accountant = server.parts.accountant
        assert isinstance(accountant, PrivacyAccountant)
        return accountant.spent(server.round) | {
            "delta": privacy.delta,
            "noise": accountant.noise,
            "clip": privacy.clip,
            "at": privacy.at,
            "sampling_rate": accountant.sampling_rate,
            "not_covered": coverage.not_covered(privacy, setup, scores),
        }

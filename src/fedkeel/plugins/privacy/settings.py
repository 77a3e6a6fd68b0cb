"""The `[privacy]` table, and how it plugs into a run."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field

from fedkeel.core.allow_list import AllowList
from fedkeel.core.options import OptionError, Positive, incompatible
from fedkeel.core.plugin import Description, Plugin
from fedkeel.core.transform import Transform
from fedkeel.plugins.privacy import coverage
from fedkeel.plugins.privacy.accountant import NOISE_RANGE, PrivacyAccountant
from fedkeel.plugins.privacy.mechanisms import HiddenRandomness, JointClip, LocalNoise, NoisyMean, PoissonSampler
from fedkeel.server.parts import RoundParts
from fedkeel.server.server import Server

if TYPE_CHECKING:
    from fedkeel.config.experiment import Experiment
    from fedkeel.factory.setup import Setup
    from fedkeel.transports.sites.client import SiteClient, SiteParts
    from fedkeel.transports.sites.limits import Limits

MOST_ROUNDS_FORESEEN = 10_000

_HELD_OUT = (
    r"loss|perplexity|accuracy|f1|auroc|dice|rmse|energy_distance|(loss|accuracy)_worst_(group|class|output)|\w+_gap"
)
_SCORES = rf"(validation|test)_({_HELD_OUT})|attack_success_rate|distance|sites_unscored"
"""Those on all held-out rows together, and the distance to a solution that the user gave."""


@dataclass(frozen=True, kw_only=True)
class Privacy(Plugin):
    """Differential privacy for all of one client's training rows together. It makes `uniform` the default
    `clients.weighting`.

    Args:
        unit: What is hidden: all of a client's rows together, or each row.
        epsilon: The budget. Alone, it sets the least noise that lasts for the `horizon`.
        noise: The noise's standard deviation, as a multiple of `clip`. Alone, the run has no budget and reports
            what it spends.
        delta: The run warns unless this is under one over the number of clients.
        clip: The bound on the norm of all of a client's updates together.
        at: Who adds the noise.
        secret: Draw the noise and the cohorts from the system's entropy, and not from the seed. Set this before you
            publish a model. A deployment always does.
        public_summaries: Your word that the fitted preprocessing may be disclosed.
    """

    name = "privacy"
    defaults_at_sites: ClassVar[Mapping[str, Any]] = {"secret": True}
    refusals: ClassVar[Mapping[str, str]] = {
        "budget spent": "another update would take it over its privacy budget: the run's, or the total_epsilon of all "
        "runs in its site.toml",
        "round released": "it has sent its noisy update for this round already, in answer to another model or other "
        "settings. Resume from the latest checkpoint on the same machine, or start a new run",
    }
    unlike_simulation = "Its noise is secret"
    caveat_for_studies = (
        "Each run's epsilon covers that run alone. Every further run on the same rows spends more, and so "
        "does choosing among them; neither is accounted for. Compare and tune on public data if you can."
    )

    unit: Literal["client", "row"] = "client"
    epsilon: Positive | None = None
    noise: Annotated[float, Field(ge=NOISE_RANGE[0], le=NOISE_RANGE[1])] | None = None
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    clip: Positive = 1.0
    at: Literal["server", "client"] = "server"
    secret: bool = False
    public_summaries: bool = False

    def check(self) -> None:
        if self.epsilon is None and self.noise is None:
            raise OptionError("epsilon", "is required, unless privacy.noise sets the noise level.")

    @property
    def is_central(self) -> bool:
        return self.at == "server"

    def defaults(self) -> dict[str, Any]:
        # Noise at the server is scaled for a sum.
        return {"clients.weighting": "uniform"} | ({"aggregator.name": "mean"} if self.is_central else {})

    @property
    def allow_list(self) -> AllowList:
        return AllowList(table=self.name, scores=_SCORES, own_scores=True, cohort=not self.is_central)

    def conflicts(self, experiment: "Experiment") -> Iterator[OptionError]:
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
        if "replies" in traits.needs and self.is_central:
            yield incompatible("privacy", name, 'it reads the single replies, which only privacy.at = "client" covers')
        if "public rows" in traits.needs and experiment.server.public_rows is None:
            reason = "it would train on the clients' validation rows without noise. Set server.public_rows"
            yield incompatible("privacy", name, reason)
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
        if settings.rule is not None and self.is_central:
            reason = 'the noise is scaled for a sum. With privacy.at = "client" any rule will do'
            yield incompatible(f'aggregator.name = "{settings.rule.name}"', "privacy", reason)
        if not self.is_central and self.noise is None and clients.per_round and settings.horizon > MOST_ROUNDS_FORESEEN:
            reason = f"every cohort is drawn ahead to find it, for a horizon of at most {MOST_ROUNDS_FORESEEN:,} rounds"
            yield OptionError(
                "privacy.noise", f'is required with privacy.at = "client" and clients.per_round: {reason}.'
            )
        if experiment.early_stopping is not None:
            yield incompatible("early_stopping", "privacy", "it would choose by scores that have no noise")

    def obstacles_at_sites(self, fits_preprocessing: bool, lacks_some: bool) -> dict[str, str]:
        found = {}
        # A simulation finds this once it has fitted them, which here would be after they had left the sites.
        if fits_preprocessing and not self.public_summaries:
            reason = "its noise does not cover the means, scales, categories and label names on which sites agree"
            found["privacy"] = f"{reason}. If those may be disclosed, set privacy.public_summaries = true"
        if not self.secret:
            found["privacy.secret = false"] = "every party knows the seed, and could compute the noise and remove it"
        if lacks_some:
            reason = "under privacy, a round run again after a crash must have the same sites, or it would release more"
            found["engine.quorum"] = reason
        return found

    def check_setup(self, setup: "Setup[Any]") -> None:
        coverage.check_model_and_data(self, setup)

    def check_new_run(self, setup: "Setup[Any]") -> None:
        coverage.check_shapes(setup)

    def transforms(self) -> tuple[Transform, ...]:
        """A site draws from entropy of its own, and has been told the noise."""
        if self.is_central:
            return (JointClip(self.clip),)
        assert self.noise is not None
        return (LocalNoise(self.clip, self.noise, HiddenRandomness.from_system()),)

    def plug_in(self, parts: RoundParts, server: Server) -> RoundParts:
        randomness = HiddenRandomness.from_system() if self.secret else HiddenRandomness([server.plan.seed])
        accountant = PrivacyAccountant(self, parts.sampler, server.plan.horizon, randomness)
        if not self.is_central:
            transforms = parts.transforms.including(LocalNoise(self.clip, accountant.noise, randomness))
            return replace(parts, transforms=transforms, accountant=accountant)
        return RoundParts(
            sampler=PoissonSampler(server.history, parts.sampler.size, randomness),
            transforms=parts.transforms.including(JointClip(self.clip)),
            aggregator=NoisyMean(accountant.noise * self.clip, parts.sampler.size, randomness),
            accountant=accountant,
        )

    @classmethod
    def site_client(cls, own: "Experiment", runs: Path, limits: "Limits") -> "Callable[[SiteParts], SiteClient] | None":
        from fedkeel.plugins.privacy.site import start_site

        return start_site(own, runs, limits)

    def warnings(self, setup: "Setup[Any]", server: Server) -> list[str]:
        return coverage.warnings(self, setup.experiment, len(server.history.present))

    def summary(self, setup: "Setup[Any]", server: Server, scores: Mapping[str, Any]) -> dict[str, Any]:
        accountant = server.parts.accountant
        assert isinstance(accountant, PrivacyAccountant)
        return accountant.spent(server.round) | {
            "delta": self.delta,
            "noise": accountant.noise,
            "clip": self.clip,
            "at": self.at,
            "sampling_rate": accountant.sampling_rate,
            "not_covered": coverage.not_covered(self, setup, scores),
        }

    @classmethod
    def describe(cls, settings: Mapping[str, Any], facts: Mapping[str, Any]) -> Description:
        rows = {}
        outside = "; ".join(facts.get("not_covered") or ())
        delta = settings.get("privacy.delta")
        if {"epsilon", "delta", "noise"} <= facts.keys():
            rows["epsilon"] = "{epsilon:.4g} at delta {delta:g}, with noise {noise:.4g}".format_map(facts)
        return Description(
            rows=rows | {"not covered": outside},
            details={f"privacy: {key}": value for key, value in facts.items() if key != "not_covered"},
            notes=[f"Epsilon does not cover: {outside}."] if outside else [],
            captions={"epsilon": f"epsilon at delta {delta:.4g}" if isinstance(delta, float) else "epsilon"},
            limits={"epsilon": settings.get("privacy.epsilon")},
            budget="privacy budget",
            no_records="This run is private, so nothing about single clients was recorded.",
            no_controls="The per-client records and the training loss were withheld for privacy, and no control was "
            "run on the rows. The held-out scores alone cannot tell the effect of the noise from a fault.",
            hides_seed=not settings.get("privacy.secret"),
        )

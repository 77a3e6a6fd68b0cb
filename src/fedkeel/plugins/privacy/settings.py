"""The `[privacy]` table, and how it plugs into a run."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field

from fedkeel.core.allow_list import AllowList
from fedkeel.core.options import IgnoredOption, OptionError, Positive, incompatible
from fedkeel.core.plugin import Description, Plugin
from fedkeel.core.transform import Transform
from fedkeel.data.agreement import Agreement, Ask, Warn
from fedkeel.data.source import Loaded, Source
from fedkeel.data.sources.table import Heart, Table
from fedkeel.data.tables.encoding import TableEncoding
from fedkeel.plugins.privacy import coverage
from fedkeel.plugins.privacy.accountant import PrivacyAccountant
from fedkeel.plugins.privacy.composition import NOISE_RANGE
from fedkeel.plugins.privacy.mechanisms import HiddenRandomness, JointClip, LocalNoise, NoisyMean, PoissonSampler
from fedkeel.plugins.privacy.rows import rules
from fedkeel.server.parts import RoundParts
from fedkeel.server.server import Server

if TYPE_CHECKING:
    from fedkeel.config.experiment import Experiment
    from fedkeel.core.problem import Problem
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
    """Differential privacy for all of one client's training rows together, or for each of them.

    Args:
        unit: What is hidden. `client` makes `uniform` the default `clients.weighting`. `row` is DP-SGD at each client,
            for each row or, with `data.subject`, each subject. `local.batch_size` is then their expected number.
        epsilon: The budget. Alone, it sets the least noise that lasts for the `horizon`.
        noise: The noise's standard deviation, as a multiple of `clip`. Alone, the run has no budget and reports
            what it spends.
        delta: The run warns unless this is under one over the number of clients, or of a client's rows.
        clip: The bound on the norm of all of a client's updates together, or of one row's or subject's gradient.
        at: Who adds the noise. By default the server, but for rows it is always the client.
        accountant: By default Rényi's. `pld`, by privacy loss distributions, is slower and about a tenth tighter.
        secret: Draw the noise and the cohorts from the system's entropy, and not from the seed. Set this before you
            publish a model. A deployment always does.
        public_summaries: Your word that the fitted preprocessing may be disclosed.
        summary_share: For rows of a table, the part of the budget that buys noisy means and scales of its columns.
    """

    name = "privacy"
    defaults_at_sites: ClassVar[Mapping[str, Any]] = {"secret": True}
    refusals: ClassVar[Mapping[str, str]] = {
        "budget spent": "another update would take it over its privacy budget: the run's, or the total_epsilon of all "
        "runs in its site.toml",
        "total_epsilon": "this run's planned steps would take it over the total_epsilon of all runs in its site.toml. "
        "Its own log says how much is left. Plan a run that spends less, or leave it out of engine.sites",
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
    at: Literal["server", "client"] | None = None
    accountant: Literal["rdp", "pld"] | None = None
    secret: bool = False
    public_summaries: bool = False
    summary_share: Annotated[float, Field(ge=0.001, le=0.9)] | None = None

    def check(self) -> None:
        if self.epsilon is None and self.noise is None:
            raise OptionError("epsilon", "is required, unless privacy.noise sets the noise level.")
        if self.at is None:
            object.__setattr__(self, "at", "client" if self.hides_rows else "server")
        if self.hides_rows and self.is_central:
            raise incompatible('at = "server"', rules.SETTING, "each client adds the noise to its own steps. Remove it")
        if self.summary_share is not None:
            if not self.hides_rows or self.public_summaries:
                reason = (
                    "privacy.public_summaries gives exact ones" if self.hides_rows else f"it is for {rules.SETTING}"
                )
                raise IgnoredOption("summary_share", f"would be ignored: {reason}.")
            if self.epsilon is None:
                raise OptionError("epsilon", "is required with privacy.summary_share, which is a part of it.")

    @property
    def hides_rows(self) -> bool:
        return self.unit == "row"

    @property
    def is_central(self) -> bool:
        return self.at == "server"

    def defaults(self) -> dict[str, Any]:
        if self.hides_rows:
            return {}
        # Noise at the server is scaled for a sum.
        return {"clients.weighting": "uniform"} | ({"aggregator.name": "mean"} if self.is_central else {})

    def source(self, given: Source) -> Source:
        if self.hides_rows and not self.public_summaries and isinstance(given, Table | Heart) and given.stated is None:
            return replace(given, stated=True)
        return given

    @property
    def allow_list(self) -> AllowList:
        allowed = AllowList(table=self.name, scores=_SCORES, own_scores=True, cohort=not self.is_central)
        # Whatever an algorithm makes of noisy gradients tells no more than they do.
        return replace(allowed, scalars=True, row_counts=True, client_models=True) if self.hides_rows else allowed

    def conflicts(self, experiment: "Experiment") -> Iterator[OptionError]:
        yield from rules.conflicts(self, experiment) if self.hides_rows else self._conflicts_of_clients(experiment)
        if "public rows" in experiment.algorithm.traits().needs and experiment.server.public_rows is None:
            reason = "it would train on the clients' validation rows without noise. Set server.public_rows"
            yield incompatible("privacy", experiment.algorithm_name, reason)
        if experiment.early_stopping is not None:
            reason = "it would choose by scores that have no noise. Remove it, and set rounds"
            yield incompatible("early_stopping", "privacy", reason)

    def _conflicts_of_clients(self, experiment: "Experiment") -> Iterator[OptionError]:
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

    def obstacles_at_sites(self, fits_preprocessing: bool, lacks_some: bool) -> dict[str, str]:
        found = {}
        # A simulation finds this once it has fitted them, which here would be after they had left the sites.
        if fits_preprocessing and not self.public_summaries:
            reason = "its noise does not cover the means, scales, categories and label names on which sites agree"
            remedy = "If those may be disclosed, set privacy.public_summaries = true. A table can state them instead"
            found["privacy"] = f"{reason}. {remedy}, in data.labels, data.bounds and data.categories"
        if not self.secret:
            found["privacy.secret = false"] = "every party knows the seed, and could compute the noise and remove it"
        if lacks_some and not self.hides_rows:
            reason = "under privacy, a round run again after a crash must have the same sites, or it would release more"
            found["engine.quorum"] = reason
        return found

    def agreed(self, experiment: "Experiment", agreement: Agreement, ask: Ask, warn: Warn) -> Agreement:
        if not (self.hides_rows and experiment.data.is_stated):
            return agreement
        from fedkeel.plugins.privacy.rows.summaries import CanAfford, NoisySums, refined

        if self.summary_share is not None:
            # Otherwise the other sites would pay for their summaries while one refuses.
            ask(CanAfford)
        stated = TableEncoding.model_validate_json(agreement.preprocessing or "")
        encoding = refined(self, experiment, stated, lambda question: ask(NoisySums, question), warn)
        return agreement.model_copy(update={"preprocessing": encoding.model_dump_json()})

    def loaded(self, experiment: "Experiment", rows: Loaded) -> Loaded:
        if not (self.hides_rows and experiment.data.is_stated):
            return rows
        from fedkeel.plugins.privacy.rows.summaries import summarised

        return summarised(self, experiment, rows)

    @property
    def replaces_trainer(self) -> bool:
        return self.hides_rows

    def with_trainer(self, experiment: "Experiment", problem: "Problem") -> "Problem":
        if not self.hides_rows:
            return problem
        from fedkeel.plugins.privacy.rows.trainer import with_private_trainer

        return with_private_trainer(experiment, problem, self.clip)

    def check_setup(self, setup: "Setup[Any]") -> None:
        coverage.check_data(self, setup)
        if self.hides_rows:
            rules.check_setup(setup)
        else:
            coverage.check_buffers(setup)

    def check_new_run(self, setup: "Setup[Any]") -> None:
        coverage.check_shapes(self, setup)

    def transforms(self) -> tuple[Transform, ...]:
        """A site draws from entropy of its own, and has been told the noise."""
        if self.hides_rows:
            return ()
        if self.is_central:
            return (JointClip(self.clip),)
        assert self.noise is not None
        return (LocalNoise(self.clip, self.noise, HiddenRandomness.from_system()),)

    def plug_in(self, parts: RoundParts, server: Server) -> RoundParts:
        randomness = HiddenRandomness.of(self.secret, server.plan.seed)
        if self.hides_rows:
            from fedkeel.plugins.privacy.rows.budget import RowAccountant, StepPlan

            steps = StepPlan(self, server.plan, server.settings, server.history)
            return replace(parts, accountant=RowAccountant(self, steps, parts.sampler, randomness))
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
        from fedkeel.plugins.privacy.start import start_site

        return start_site(own, runs, limits)

    def warnings(self, setup: "Setup[Any]", server: Server) -> list[str]:
        if self.hides_rows:
            return rules.warnings(self, setup)
        return coverage.warnings(self, setup.experiment, len(server.history.present))

    def summary(self, setup: "Setup[Any]", server: Server, scores: Mapping[str, Any]) -> dict[str, Any]:
        accountant = server.parts.accountant
        if self.hides_rows:
            from fedkeel.plugins.privacy.rows.budget import RowAccountant

            assert isinstance(accountant, RowAccountant)
            unit = {"unit": rules.unit_of(setup.experiment)}
            return unit | accountant.facts(server.round) | {"not_covered": rules.not_covered(self, setup, scores)}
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
        details = {f"privacy: {key}": value for key, value in facts.items() if key not in ("not_covered", "clients")}
        if {"epsilon", "delta", "unit"} <= facts.keys():
            rows["epsilon"] = "{epsilon:.4g} for each {unit}, at delta {delta:g}".format_map(facts)
        return Description(
            rows=rows | {"not covered": outside},
            details=details,
            notes=[f"Epsilon does not cover: {outside}."] if outside else [],
            captions={"epsilon": f"epsilon at delta {delta:.4g}" if isinstance(delta, float) else "epsilon"},
            limits={"epsilon": settings.get("privacy.epsilon")},
            budget="privacy budget",
            no_records="This run is private, so nothing about single clients was recorded.",
            no_controls="The per-client records and the training loss were withheld for privacy, and no control was "
            "run on the rows. The held-out scores alone cannot tell the effect of the noise from a fault. fedkeel "
            "data looks for faults in the rows, such as values far from their data.bounds.",
            hides_seed=not settings.get("privacy.secret"),
        )

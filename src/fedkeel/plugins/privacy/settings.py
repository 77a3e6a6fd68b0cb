"""The `[privacy]` table, and how it plugs into a run."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field

from fedkeel.core.allow_list import AllowList
from fedkeel.core.options import OptionError, Positive, incompatible
from fedkeel.core.plugin import Description, Plugin
from fedkeel.core.transform import Transform
from fedkeel.data.agreement import Agreement, Ask, Warn
from fedkeel.data.source import Loaded, Source
from fedkeel.plugins.privacy import coverage
from fedkeel.plugins.privacy.composition import NOISE_RANGE
from fedkeel.plugins.privacy.mechanisms import HiddenRandomness
from fedkeel.plugins.privacy.rows.each_row import EachRow
from fedkeel.plugins.privacy.unit import Unit
from fedkeel.plugins.privacy.whole_client import WholeClient
from fedkeel.server.parts import RoundParts
from fedkeel.server.server import Server

if TYPE_CHECKING:
    from fedkeel.config.experiment import Experiment
    from fedkeel.core.problem import Problem
    from fedkeel.factory.setup import Setup
    from fedkeel.transports.sites.client import SiteClient, SiteParts
    from fedkeel.transports.sites.limits import Limits

_UNITS: dict[str, type[Unit]] = {"client": WholeClient, "row": EachRow}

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
            object.__setattr__(self, "at", self.hidden.default_at)
        self.hidden.check()

    @property
    def hidden(self) -> Unit:
        return _UNITS[self.unit](self)

    @property
    def is_central(self) -> bool:
        return self.at == "server"

    def defaults(self) -> dict[str, Any]:
        return self.hidden.defaults()

    def source(self, given: Source) -> Source:
        return self.hidden.source(given)

    @property
    def allow_list(self) -> AllowList:
        allowed = AllowList(table=self.name, scores=_SCORES, own_scores=True, cohort=not self.is_central)
        return self.hidden.allow_list(allowed)

    def conflicts(self, experiment: "Experiment") -> Iterator[OptionError]:
        yield from self.hidden.conflicts(experiment)
        if "public rows" in experiment.algorithm.traits().needs and experiment.server.public_rows is None:
            reason = "it would train on the clients' validation rows without noise. Set server.public_rows"
            yield incompatible("privacy", experiment.algorithm_name, reason)
        if experiment.early_stopping is not None:
            reason = "it would choose by scores that have no noise. Remove it, and set rounds"
            yield incompatible("early_stopping", "privacy", reason)

    def obstacles_at_sites(self, fits_preprocessing: bool, lacks_some: bool) -> dict[str, str]:
        found = {}
        # A simulation finds this once it has fitted them, which here would be after they had left the sites.
        if fits_preprocessing and not self.public_summaries:
            reason = "its noise does not cover the means, scales, categories and label names on which sites agree"
            remedy = "If those may be disclosed, set privacy.public_summaries = true. A table can state them instead"
            found["privacy"] = f"{reason}. {remedy}, in data.labels, data.bounds and data.categories"
        if not self.secret:
            found["privacy.secret = false"] = "every party knows the seed, and could compute the noise and remove it"
        return found | self.hidden.obstacles_at_sites(lacks_some)

    def agreed(self, experiment: "Experiment", agreement: Agreement, ask: Ask, warn: Warn) -> Agreement:
        return self.hidden.agreed(experiment, agreement, ask, warn)

    def loaded(self, experiment: "Experiment", rows: Loaded) -> Loaded:
        return self.hidden.loaded(experiment, rows)

    @property
    def replaces_trainer(self) -> bool:
        return self.hidden.replaces_trainer

    def with_trainer(self, experiment: "Experiment", problem: "Problem") -> "Problem":
        return self.hidden.with_trainer(experiment, problem)

    def check_setup(self, setup: "Setup[Any]") -> None:
        coverage.check_data(self, setup)
        self.hidden.check_setup(setup)

    def check_new_run(self, setup: "Setup[Any]") -> None:
        coverage.check_shapes(self, setup)

    def transforms(self) -> tuple[Transform, ...]:
        return self.hidden.transforms()

    def plug_in(self, parts: RoundParts, server: Server) -> RoundParts:
        return self.hidden.plug_in(parts, server, HiddenRandomness.of(self.secret, server.plan.seed))

    @classmethod
    def site_client(cls, own: "Experiment", runs: Path, limits: "Limits") -> "Callable[[SiteParts], SiteClient] | None":
        from fedkeel.plugins.privacy.start import start_site

        return start_site(own, runs, limits)

    def warnings(self, setup: "Setup[Any]", server: Server) -> list[str]:
        return self.hidden.warnings(setup, server)

    def summary(self, setup: "Setup[Any]", server: Server, scores: Mapping[str, Any]) -> dict[str, Any]:
        return self.hidden.summary(setup, server, scores)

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

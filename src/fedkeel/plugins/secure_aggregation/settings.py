"""`updates.secure`, and how it plugs into a run."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from fedkeel.aggregation.fixed_point import MOST_SUMMANDS
from fedkeel.core.allow_list import EVERYTHING, AllowList
from fedkeel.core.options import OptionError, incompatible
from fedkeel.core.plugin import Description, Plugin
from fedkeel.server.parts import RoundParts
from fedkeel.server.secure_sum import FEWEST_CLIENTS, SummingTransport
from fedkeel.server.server import Server

if TYPE_CHECKING:
    from fedkeel.config.experiment import Experiment
    from fedkeel.factory.setup import Setup

_KEY = "updates.secure"
_ONLY_THE_SUM = "and the server has only their sum"
_OF_SINGLE_CLIENTS = r"(validation|test)_((accuracy|dice|rmse)_(mean|std|worst)|worst_client|auroc_mean)|stability"


@dataclass(frozen=True, kw_only=True)
class SecureAggregation(Plugin):
    name = "secure_aggregation"
    turned_on_by = _KEY

    @property
    def allow_list(self) -> AllowList:
        return replace(EVERYTHING, scores=f"(?!(?:{_OF_SINGLE_CLIENTS})$).*", single_clients=False)

    def conflicts(self, experiment: "Experiment") -> Iterator[OptionError]:
        name = experiment.algorithm_name
        traits = experiment.algorithm.traits()
        clients = experiment.clients
        if "aggregator" in traits.ignores:
            yield incompatible(_KEY, name, "it sends no updates to a server, so there is nothing to add up")
        if "replies" in traits.needs:
            yield incompatible(_KEY, name, f"it reads the single replies, {_ONLY_THE_SUM}")
        if (rule := experiment.round_settings.rule) is not None:
            if rule.name == traits.aggregator:
                reason = 'its own aggregator compares the single updates. Set aggregator.name = "mean"'
                yield incompatible(_KEY, name, reason)
            else:
                reason = f"that rule compares the single updates, {_ONLY_THE_SUM}"
                yield incompatible(_KEY, f'aggregator.name = "{rule.name}"', reason)
        if (compress := experiment.updates.compress) != "none":
            reason = "masks make every number 64 random bits, zeros too, so nothing would be saved"
            yield incompatible(_KEY, f'updates.compress = "{compress}"', reason)
        for key in ("sampling", "weighting"):
            if getattr(clients, key) == "quality":
                reason = f"that compares the single updates, {_ONLY_THE_SUM}"
                yield incompatible(_KEY, f'clients.{key} = "quality"', reason)
        for number, group in enumerate(clients.groups, 1):
            if group.agreement_below is not None:
                reason = f"that compares the single updates, {_ONLY_THE_SUM}"
                yield incompatible(_KEY, f"clients.groups[{number}].agreement_below", reason)
        if clients.per_round is not None and clients.per_round < FEWEST_CLIENTS:
            yield _too_few(f"clients.per_round is {clients.per_round}")
        if (quorum := getattr(experiment.engine, "quorum", None)) is not None and quorum < FEWEST_CLIENTS:
            yield _too_few(f"engine.quorum is {quorum}")
        if not experiment.round_settings.allowed.cohort:
            reason = "its cohorts are secret and may have a single client, and its server clips each update again"
            yield incompatible(_KEY, 'privacy.at = "server"', f'{reason}. Set privacy.unit = "row" or at = "client"')

    def check_setup(self, setup: "Setup[Any]") -> None:
        sampler = setup.experiment.sampler
        if sampler is not None and (unknown := {"last_loss", "last_norm"} & {*sampler.asks_for()}):
            reason = f"it takes {min(unknown)}, which only a client's single reply would tell"
            raise incompatible(_KEY, "this clients.sampling", reason)

    def plug_in(self, parts: RoundParts, server: Server) -> RoundParts:
        from fedkeel.plugins.secure_aggregation.aggregators import MaskedMean, RoundedMean

        if (size := parts.sampler.size) < FEWEST_CLIENTS:
            raise _too_few(f"there {'is' if size == 1 else 'are'} {size}")
        if size > MOST_SUMMANDS:
            raise OptionError(_KEY, f"adds up at most {MOST_SUMMANDS:,} clients. Lower clients.per_round.")
        transport = server.transport
        return replace(
            parts, aggregator=MaskedMean(transport) if isinstance(transport, SummingTransport) else RoundedMean()
        )

    def summary(self, setup: "Setup[Any]", server: Server, scores: Mapping[str, Any]) -> dict[str, Any]:
        return {"masked": isinstance(server.transport, SummingTransport)}

    @classmethod
    def describe(cls, settings: Mapping[str, Any], facts: Mapping[str, Any]) -> Description:
        if not facts:
            return Description()
        how = "sites masked their replies" if facts.get("masked") else "simulated, by rounding and adding"
        return Description(
            rows={"secure aggregation": how},
            details={"secure aggregation": how},
            no_records="Under secure aggregation the server has only sums, so no client's own loss, update or score "
            "was recorded.",
        )


def _too_few(found: str) -> OptionError:
    reason = "In a sum of two, each could subtract its own update and have the other's"
    return OptionError(_KEY, f"needs at least {FEWEST_CLIENTS} clients in a round, and {found}. {reason}.")

"""`engine.name = "fleet"`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NoReturn

from pydantic import Field

from fedkeel.config.experiment import Experiment
from fedkeel.config.tables import flatten
from fedkeel.core.buffered_algorithm import BufferedAlgorithm
from fedkeel.core.options import Count, IgnoredOption, OptionError, incompatible
from fedkeel.models.spec import GivenModel
from fedkeel.storage.folder import RunFolder
from fedkeel.transports.devices.settings import DeviceSettings

SETTING = "real devices"

HOW_TO_SERVE = (
    'Give fedkeel.devices.Server an experiment that has model.name = "file.py:thing", the trained run\'s folder as '
    "model.weights, and rows of the server's own as [data]."
)

_SIMULATED = "it is for a simulation, and these devices are real"
_UNKNOWN_DEVICES = "the devices are not known beforehand. Choose groups by their ids"


@dataclass(frozen=True, kw_only=True)
class FleetSettings(DeviceSettings):
    """Real devices, which your own back end connects to a [`fedkeel.devices.Server`](device-server.md).

    Args:
        deadline: The seconds after which a round closes with the replies that it has, and after which a silent
            device's place goes to another.
        quorum: The fewest replies with which a round closes. By default 1, or as many as the aggregator needs.
        most_devices: How many ids the run admits. Further devices get no request.
        most_rows: A device that reports more rows counts as having this many.
    """

    name = "fleet"
    remote = True
    holders = "devices"
    keeps_time = True
    discloses = (
        "when each device asks, how long it takes, and whether it replies",
        "the replies that the back end saw in a round that was dropped, and then repeated after a resume",
    )
    ignored: ClassVar[Mapping[str, str]] = {
        **DeviceSettings.ignored,
        "engine.state_memory_mb": "each device keeps its own state",
    }

    deadline: Annotated[float, Field(gt=0, le=1e7)] = 600.0
    quorum: Count | None = None
    most_devices: Annotated[int, Field(ge=1, le=10_000_000)] = 100_000
    most_rows: Count = 1000

    def conflicts(self, experiment: Experiment) -> Iterator[OptionError]:
        if isinstance(experiment.model, GivenModel):
            yield OptionError(f'engine.name = "{self.name}"', f"cannot serve a Python object. {HOW_TO_SERVE}")
        yield from super().conflicts(experiment)
        yield from _of_the_clients(experiment)
        yield from _of_the_groups(experiment)
        settings = flatten(experiment.table())
        if settings.get("privacy.at") == "server":
            reason = 'its accounting needs cohorts that are drawn in secret from all devices. Set privacy.at = "client"'
            yield incompatible('privacy.at = "server"', SETTING, reason)
        if experiment.attack is not None:
            yield incompatible("attack", SETTING, _SIMULATED)
        if experiment.general.checkpoint_every not in (None, 1):
            reason = "devices cannot take back more than one round, so each has a checkpoint"
            yield incompatible("checkpoint_every", SETTING, reason)
        if "public rows" in experiment.algorithm.traits().needs and experiment.server.public_rows is None:
            yield OptionError("server.public_rows", f"is required for {experiment.algorithm_name} on {SETTING}.")
        if (per_round := experiment.clients.per_round) is None:
            yield OptionError("clients.per_round", f"is required with {SETTING}, since their number is not known.")
        elif per_round > self.most_devices:
            yield OptionError("clients.per_round", f"is over engine.most_devices, which is {self.most_devices:,}.")
        elif (self.quorum or 0) > (enough := enough_replies(experiment)):
            yield OptionError("engine.quorum", f"is {self.quorum}, but a round takes only {enough:,} replies.")

    def compare_sites(self, experiment: Experiment) -> dict[str, Any]:
        raise OptionError(f'engine.name = "{self.name}"', "leaves the rows on their devices, which describe none.")

    def connect(self, experiment: Experiment, folder: RunFolder | None) -> NoReturn:
        complaint = "needs a back end that carries the devices' bytes. Give the experiment to fedkeel.devices.Server."
        raise OptionError(f'engine.name = "{self.name}"', complaint)


def enough_replies(experiment: Experiment) -> int:
    """With this many, a round closes at once."""
    if isinstance(experiment.algorithm, BufferedAlgorithm):
        return experiment.algorithm.buffer
    assert experiment.clients.per_round is not None
    return experiment.clients.per_round


def _of_the_clients(experiment: Experiment) -> Iterator[OptionError]:
    clients = experiment.clients
    if clients.deadline is not None:
        yield IgnoredOption("clients.deadline", "would be ignored: it is in simulated time. Set engine.deadline.")
    for key in clients.timing_keys():
        if key not in ("clients.deadline", "clients.over_selection"):
            yield incompatible(key, SETTING, _SIMULATED)
    if clients.failure_rate:
        yield incompatible("clients.failure_rate", SETTING, _SIMULATED)
    if clients.sampling != "uniform":
        yield incompatible("clients.sampling", SETTING, "a round takes the first that your back end asks for")


def _of_the_groups(experiment: Experiment) -> Iterator[OptionError]:
    usual, other = ("epochs", "steps") if experiment.local.epochs else ("steps", "epochs")
    refused = {
        "fraction": _UNKNOWN_DEVICES,
        "fewer_rows_than": _UNKNOWN_DEVICES,
        "failure_rate": _SIMULATED,
        other: f"all of them count their work in one unit, which here is local.{usual}",
    }
    for number, group in enumerate(experiment.clients.groups, 1):
        for key, reason in refused.items():
            if getattr(group, key):
                yield incompatible(f"clients.groups[{number}].{key}", SETTING, reason)

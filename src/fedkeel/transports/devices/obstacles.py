"""The settings that devices cannot follow. They are read as dotted keys, which a run folder has too."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from fedkeel.algorithms.adaptive import FedAdam
from fedkeel.algorithms.fedavg import FedAvg, FedAvgM
from fedkeel.algorithms.fedbuff import FedBuff
from fedkeel.algorithms.fedprox import FedProx
from fedkeel.algorithms.lippax_adaptive import LippaxAdaptive
from fedkeel.config import catalogue
from fedkeel.core.algorithm import Algorithm
from fedkeel.core.options import OptionError, incompatible

_CLIENT_STEPS = {kind.client for kind in (FedAvg, FedAvgM, FedAdam, FedBuff, FedProx, LippaxAdaptive)}
_FIRST_STATES = Algorithm.init_client, LippaxAdaptive.init_client
OTHER_ALGORITHM = "devices have only the client steps of fedavg, fedprox and lippax_adaptive"
_ONE_MODEL = "devices train one model, which they all share"

_IF_SET = {
    "algorithm.correct_drift": "a device keeps no gradient from one visit to the next",
    "game": "devices minimise one loss",
    "constraints": "devices do not project their steps",
    "rates": "devices have one learning rate",
    "data.augment": "devices take their rows as they are",
    "model.personal": _ONE_MODEL,
    "fine_tuning": _ONE_MODEL,
    "local.keep_state": "a device's optimiser starts anew at each visit",
    "local.class_weight": "a device's losses have no weights",
    "updates.normalize": "devices only clip",
}
_IF_EQUAL = {
    ("dtype", "float64"): "devices compute in float32",
    ("model.buffers", "local"): _ONE_MODEL,
    ("updates.compress", "topk"): 'devices send every number. "float16" works',
    ("privacy.unit", "row"): "devices add noise to the residual, and not to each step",
}


def has_device_step(kind: type[Algorithm]) -> bool:
    """Whether its clients do what the runtime does, whatever its server does."""
    return kind.client in _CLIENT_STEPS and kind.init_client in _FIRST_STATES


def algorithm_obstacles(algorithm: Algorithm, name: str, setting: str) -> Iterator[OptionError]:
    traits = algorithm.traits()
    if not has_device_step(type(algorithm)):
        yield incompatible(setting, name, OTHER_ALGORITHM)
    elif traits.personal or traits.own_models or algorithm.has_personalise:
        yield incompatible(setting, name, _ONE_MODEL)


def obstacles(settings: Mapping[str, Any], setting: str) -> Iterator[OptionError]:
    """Those other than the algorithm. `setting` is the one that asks for devices."""
    plugins = {plugin.turned_on_by or name for name, plugin in catalogue.all_plugins().items() if name != "privacy"}
    refused = _IF_SET | dict.fromkeys(plugins, "the runtime does not have its part at the client")
    for key, value in settings.items():
        if value and (found := next((each for each in refused if re.match(rf"{re.escape(each)}\b", key)), None)):
            yield incompatible(found, setting, refused[found])
        if isinstance(value, str) and (key, value) in _IF_EQUAL:
            yield incompatible(f'{key} = "{value}"', setting, _IF_EQUAL[key, value])
    if (settings.get("local.accumulate") or 1) > 1:
        reason = "a device's memory does not grow with the batch, so raise local.batch_size instead"
        yield incompatible("local.accumulate", setting, reason)

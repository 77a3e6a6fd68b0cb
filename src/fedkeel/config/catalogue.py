"""The classes that an experiment can choose by name, of those kinds that are found by discovery."""

from fedkeel.aggregation.mean import Mean
from fedkeel.aggregation.rule import Rule
from fedkeel.attacks.attack import Attack
from fedkeel.config.engine import EngineSettings
from fedkeel.core.algorithm import Algorithm
from fedkeel.core.discovery import discover
from fedkeel.core.options import Options
from fedkeel.core.plugin import Plugin
from fedkeel.data.source import Source
from fedkeel.models.spec import ModelSpec


def algorithms() -> dict[str, type[Algorithm]]:
    return discover("fedkeel.algorithms", Algorithm)


def sources() -> dict[str, type[Source]]:
    return discover("fedkeel.data.sources", Source)


def models() -> dict[str, type[ModelSpec]]:
    return discover("fedkeel.models", ModelSpec)


def aggregators() -> dict[str, type[Options]]:
    return {Mean.name: Mean, **discover("fedkeel.aggregation.rules", Rule)}


def attacks() -> dict[str, type[Attack]]:
    return discover("fedkeel.attacks", Attack)


def engines() -> dict[str, type[EngineSettings]]:
    return discover("fedkeel.transports", EngineSettings)


def all_plugins() -> dict[str, type[Plugin]]:
    """In the order in which they plug in, which is that of their names."""
    return discover("fedkeel.plugins", Plugin)


def plugins() -> dict[str, type[Plugin]]:
    """Those that are a table of an experiment."""
    return {name: plugin for name, plugin in all_plugins().items() if not plugin.turned_on_by}

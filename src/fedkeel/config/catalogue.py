"""Everything that an experiment can choose by name."""

from functools import cache

from fedkeel.aggregation.mean import Mean
from fedkeel.aggregation.rule import Rule
from fedkeel.attacks.attack import Attack
from fedkeel.core.algorithm import Algorithm
from fedkeel.core.options import Options, discover
from fedkeel.data.source import Source
from fedkeel.models.spec import ModelSpec


@cache
def algorithms() -> dict[str, type[Algorithm]]:
    return discover("fedkeel.algorithms", Algorithm)  # type: ignore[type-abstract]


@cache
def sources() -> dict[str, type[Source]]:
    return discover("fedkeel.data.sources", Source)


@cache
def models() -> dict[str, type[ModelSpec]]:
    return discover("fedkeel.models", ModelSpec)  # type: ignore[type-abstract]


@cache
def aggregators() -> dict[str, type[Options]]:
    return {Mean.name: Mean, **discover("fedkeel.aggregation.rules", Rule)}  # type: ignore[type-abstract]


@cache
def attacks() -> dict[str, type[Attack]]:
    return discover("fedkeel.attacks", Attack)  # type: ignore[type-abstract]

"""Variations of an experiment: other settings or another algorithm, without the keys that then no longer apply."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fedkeel.config import catalogue, registry
from fedkeel.config.experiment import Experiment
from fedkeel.config.parse import Given, parse
from fedkeel.config.tables import Tables, flatten, with_values
from fedkeel.core.options import IgnoredOption, OptionError, defaults_of
from fedkeel.core.phrases import some
from fedkeel.server.settings import SERVER_KEYS
from fedkeel.studies.settings import overlap

# Without one of these a run would answer another question, so they give way only where they have no effect.
# The same goes for plugins.
THE_QUESTION = ("data", "partition", "game", "constraints", "attack", "rounds", "horizon", "seed")
_FOLLOW_THE_ALGORITHM = (
    "clients.weighting",
    "aggregator",
    "server.momentum",
    "server.lookahead",
    "algorithm.damping",
    "algorithm.single_upload",
    "algorithm.start",
    "algorithm.refresh",
    "local.lr",
    "local.optimizer",
    "local.keep_state",
    "local.weight_decay",
)

_OPTIMISER_TABLES = ("local", "server")
_MOST_KEYS_IN_A_MARK = 3


@dataclass(frozen=True)
class Variant:
    """An experiment as one variant runs it.

    Attributes:
        dropped: The reason for each key that was left out, unless that key only spelt out its default.
        mark: If that changed an optimiser or a swept key, a few words that go wherever its results are shown.
    """

    tables: Tables
    experiment: Experiment
    dropped: dict[str, str]
    mark: str | None


def vary(
    tables: Tables,
    settings: Mapping[str, Any],
    check: Callable[[Tables], Experiment] = parse,
    given: Given | None = None,
    swept: Mapping[str, Any] | None = None,
) -> Variant:
    """Apply dotted settings, which may include `algorithm.name`, and drop the other keys that `check` then refuses.

    The experiment must be valid as it stands, so a misspelt key is never dropped. Nor is one of `settings`.
    For a run made by `fit`, `check` has to pass on `given` itself. The keys in `swept` count as the experiment's, but
    need suit only the variant.
    """
    swept = swept or {}
    tables = starting_point(tables, swept, given)
    before = parse(tables, given)
    varied = with_values(with_values(_undecided(tables, before, given), swept), settings)
    dropped: dict[str, str] = {}
    own = [key for key, value in settings.items() if value is not None]
    while True:
        try:
            after = check(varied)
        except OptionError as refusal:
            key, reason = _giving_way(refusal, varied.values, dropped), refusal.complaint
            if key is None or any(overlap(key, kept) for kept in own):
                raise
            if not dropped:
                # A key that the experiment itself is refused with is a mistake, not a difference between variants.
                check(tables)
            reasons = {key: re.split(r"[.;] ", reason)[0].removesuffix(".")}
        else:
            reasons = {
                key: f"was chosen for {before.algorithm_name}, and has another scale in {after.algorithm_name}"
                for key in _rescaled(before, after)
                if _has(varied.values, key) and key not in own and key not in swept
            }
            if not reasons:
                break
        varied, dropped = with_values(varied, dict.fromkeys(reasons)), dropped | reasons
    defaults, written = before.defaults(), flatten(tables.values)
    idle = {key for key, value in written.items() if key in defaults and defaults[key] == value}
    idle = {key for key in idle if not registry.is_optional(key)}
    # A value that a key has anyway is no loss.
    asked = [key for key, value in swept.items() if value != defaults.get(key) or registry.is_optional(key)]
    chosen = {key for key in written.keys() - idle if not any(overlap(key, other) for other in swept)} | {*asked}
    told = {key: why for key, why in dropped.items() if any(overlap(key, k) for k in chosen)}
    return Variant(varied, after, told, _mark(told, swept.get("local.optimizer") or before.local.optimizer, asked))


def starting_point(tables: Tables, swept: Mapping[str, Any], given: Given | None) -> Tables:
    """The experiment that variants depart from, checked. It has the swept keys if its own algorithm takes them."""
    tables = with_values(tables, {"compare": None, "sweep": None})
    with suppress(OptionError):
        parse(whole := with_values(tables, swept), given)
        return whole
    parse(tables, given)
    return tables


def _mark(dropped: Mapping[str, str], optimizer: str, swept: Sequence[str]) -> str | None:
    """It has to fit in a legend. The client's settings come first, because no algorithm's name implies them."""
    keys = [key for table in (*_OPTIMISER_TABLES, *swept) for key in dropped if overlap(key, table)]
    names = [optimizer if key == "local.optimizer" else key for key in dict.fromkeys(keys)]
    return f"without {some(names, _MOST_KEYS_IN_A_MARK)}" if names else None


def _undecided(tables: Tables, experiment: Experiment, given: Given | None) -> Tables:
    """Without the defaults that follow from the algorithm, where they were only filled in and not chosen."""
    if flatten(tables.values).get("data.validation_fraction") == 0:
        tables = with_values(tables, {"data.validation_fraction": None})
    filled_in = experiment.table()
    # Only a run folder's experiment spells out every key.
    if all(_has(tables.values, key) for key in flatten(filled_in) if not key.startswith(("data.", "model."))):
        for key in _FOLLOW_THE_ALGORITHM:
            with suppress(OptionError):
                if parse(without := with_values(tables, {key: None}), given).table() == filled_in:
                    tables = without
    return tables


def _giving_way(refusal: OptionError, values: Mapping[str, Any], dropped: Mapping[str, str]) -> str | None:
    """The key or table whose removal may lift a refusal."""
    key, table = refusal.key, refusal.key.partition(".")[0]
    if (table in (*THE_QUESTION, *catalogue.plugins()) or key == "model.name") and not isinstance(
        refusal, IgnoredOption
    ):
        return None
    # What is left of a table means nothing without its name, or without a key that it requires.
    if table != "algorithm" and (key == f"{table}.name" or key in dropped or table in ("attack", *catalogue.plugins())):
        key = table
    return key if _has(values, key) else None


def _rescaled(before: Experiment, after: Experiment) -> list[str]:
    """The keys that two algorithms share in name only, which shows in their having different defaults."""
    old, new = defaults_of(before.algorithm), defaults_of(after.algorithm)
    differing = [key for key in old if key in new and old[key] != new[key]]
    # Every algorithm takes server.momentum, but where it is one algorithm's own it says nothing of the others.
    if "momentum" in old and "momentum" not in new:
        differing.append("momentum")
    homes = {key: ["algorithm", "algorithm.args", *["server"] * (key in SERVER_KEYS)] for key in differing}
    keys = [f"{table}.{key}" for key, tables in homes.items() for table in tables]
    # An algorithm that brings another local optimiser has no use for the rate of the one before.
    brings = any("optimizer" in each.algorithm.local_defaults() for each in (before, after))
    return [*keys, "local.lr"] if brings and before.local.rule.optimizer != after.local.rule.optimizer else keys


def _has(values: Any, key: str) -> bool:
    for part in key.split("."):
        if not isinstance(values, Mapping) or part not in values:
            return False
        values = values[part]
    return True

"""Which keys tuning varies, and over what."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, get_type_hints

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from pydantic import TypeAdapter

from fedkeel.config.choices import GIVEN
from fedkeel.config.experiment import Experiment
from fedkeel.config.parse import parse
from fedkeel.config.tables import flatten, with_values
from fedkeel.core.options import defaults_of, keys_of
from fedkeel.errors import ExperimentError
from fedkeel.server.settings import server_keys
from fedkeel.studies.candidates import Candidate
from fedkeel.studies.settings import overlap
from fedkeel.studies.variants import THE_QUESTION

Space = dict[str, BaseDistribution]
Ranges = Mapping[str, tuple[float, float] | list[Any] | None]

_LOCAL_RATES = {"sgd": (3e-3, 1.0), "adam": (1e-4, 3e-2)}
_ADAPTIVE = {"lr": (1e-3, 0.3), "tau": (1e-5, 0.1)}
# Keys that set a run's cost or its problem, such as SSF's ratio or ADMM's l1, are left to the user.
_OWN_KEYS: dict[str, dict[str, tuple[float, float]]] = {
    "fedavgm": {"lr": (0.1, 3.0), "momentum": (0.3, 0.95)},
    "fedadam": _ADAPTIVE,
    "fedyogi": _ADAPTIVE,
    "fedadagrad": _ADAPTIVE,
    "fedprox": {"mu": (1e-3, 1.0)},
    "fedacg": {"mu": (1e-3, 1.0)},
    "admm": {"rho": (0.01, 3.0)},
    "feddyn": {"alpha": (3e-3, 1.0)},
    "ditto": {"lam": (0.01, 3.0)},
    "moon": {"mu": (0.01, 10.0)},
    "fedsam": {"rho": (5e-3, 0.5)},
    "fedlc": {"tau": (0.1, 10.0)},
    "fedntd": {"beta": (0.1, 10.0)},
    "fedproto": {"lam": (0.1, 10.0)},
    "diloco": {"lr": (0.1, 1.5), "momentum": (0.3, 0.95)},
    "lippax_adaptive": {"lr": (0.05, 3.0), "lam": (0.01, 3.0)},
    "lightyear": {"threshold": (0.2, 0.95), "gamma": (0.85, 1.0)},
    "balance": {"radius": (0.1, 3.0), "step": (0.2, 1.0)},
    "scclip": {"radius": (0.03, 10.0)},
}
_SHARES = ("momentum", "beta", "gamma", "decay")
_WIDEST_LINEAR_RATIO = 10
_EDGE = 0.05


def _between(low: float, high: float) -> BaseDistribution:
    log = low > 0 and high >= _WIDEST_LINEAR_RATIO * low
    if isinstance(low, Integral) and isinstance(high, Integral):
        return IntDistribution(int(low), int(high), log=log)
    return FloatDistribution(float(low), float(high), log=log)


def _guessed(experiment: Experiment, field: str) -> tuple[float, float] | None:
    """A range for a field of the user's own algorithm. Whole numbers and zeros are taken to be deliberate."""
    value = getattr(experiment.algorithm, field)
    if not isinstance(value, float) or value <= 0:
        return None
    schema = TypeAdapter(get_type_hints(type(experiment.algorithm), include_extras=True)[field]).json_schema()
    limits = schema.get("anyOf", [schema])[0]
    least = limits.get("minimum", 1.01 * limits.get("exclusiveMinimum", 0))
    most = limits.get("maximum", 0.99 * limits.get("exclusiveMaximum", math.inf))
    if value < 1 and any(word in field for word in _SHARES):
        most = min(most, 0.99)
    return float(max(value / 10, least)), float(min(value * 10, most))


def _usual_ranges(experiment: Experiment, written: Mapping[str, Any]) -> dict[str, tuple[float, float]]:
    algorithm, rate = experiment.algorithm, experiment.local.lr
    low, high = _LOCAL_RATES[experiment.local.rule.optimizer]
    ranges, own = {"local.lr": (min(low, rate / 10), max(high, 3 * rate))}, {}
    if isinstance(usual := defaults_of(algorithm).get("lr"), float):
        own["lr"] = (0.3, 3.0) if usual == 1 else (usual / 10, usual * 10)
    if bundled := experiment.algorithm_name == algorithm.name:
        own |= _OWN_KEYS.get(algorithm.name, {})
    else:
        own = {key: found for key in keys_of(type(algorithm)) if (found := _guessed(experiment, key))} | own
    for field, (low, high) in own.items():
        key = (
            f"algorithm.{field}"
            if bundled or experiment.algorithm_name.startswith(f"{GIVEN}:")
            else f"algorithm.args.{field}"
        )
        if field in server_keys(type(algorithm)) and key not in written:
            key = f"server.{field}"
        value = getattr(algorithm, field)
        ranges[key] = (min(low, value), max(high, value)) if value else (low, high)
    return ranges


def _asked(key: str, values: Any) -> BaseDistribution:
    if key.partition(".")[0] in (*THE_QUESTION, "engine", "evaluate_every"):
        raise ExperimentError(f"{key} cannot be searched: trials with different values would not be comparable.")
    if isinstance(values, list) and values and all(isinstance(value, str | int | float) for value in values):
        return CategoricalDistribution(values)
    is_range = isinstance(values, tuple) and len(values) == 2 and all(isinstance(value, Real) for value in values)
    if is_range and -math.inf < values[0] < values[1] < math.inf:
        return _between(*values)
    raise ExperimentError(f"{key} should be searched from a low to a higher number, or over a list, not {values!r}.")


def _extremes(values: BaseDistribution) -> tuple[Any, ...]:
    if isinstance(values, FloatDistribution | IntDistribution):
        return values.low, values.high
    return tuple(values.choices) if isinstance(values, CategoricalDistribution) else ()


def _refusal(candidate: Candidate, key: str, values: BaseDistribution) -> ExperimentError | None:
    """Why the candidate takes none of these values, if so."""
    refusal = None
    for value in _extremes(values):
        try:
            parse(with_values(candidate.variant.tables, {key: value}), candidate.given)
        except ExperimentError as failure:
            refusal = failure
        else:
            return None
    return refusal


def _with_fractions(candidate: Candidate, key: str, values: BaseDistribution) -> BaseDistribution:
    """`0:1` is more than two values, if the key takes those between. Nothing checks what a user's model takes."""
    if not isinstance(values, IntDistribution) or key.startswith("model.args."):
        return values
    if _refusal(candidate, key, CategoricalDistribution([values.low + 0.5])) is not None:
        return values
    return _between(float(values.low), float(values.high))


def search_spaces(candidates: list[Candidate], search: Ranges) -> list[Space]:
    """Each candidate's usual keys and those of `search` that it takes, less any that its own settings fix."""
    if not isinstance(search, Mapping) or not all(isinstance(key, str) for key in search):
        raise ExperimentError('search should map dotted keys to ranges, as in {"local.lr": (0.01, 1.0)}.')
    asked = {key: _asked(key, values) for key, values in search.items() if values is not None}
    spaces = []
    used = set()
    refusals = {}
    for candidate in candidates:
        ranges = _usual_ranges(candidate.variant.experiment, flatten(candidate.variant.tables.values))
        usual = {key: _between(*ends) for key, ends in ranges.items() if key not in search and ends[0] < ends[1]}
        space = {}
        for key, values in (usual | asked).items():
            if any(overlap(key, own) for own in candidate.settings):
                continue
            if (refusal := _refusal(candidate, key, values)) is None:
                space[key] = _with_fractions(candidate, key, values)
            refusals[key] = refusal
        used |= {*space, *(key for key in ranges if key not in asked)}
        spaces.append(space)
    for key in search:
        if key not in used:
            reason = refusals.get(key) or ("every variant fixes it." if key in asked else "it is not searched anyway.")
            raise ExperimentError(f"The search of {key} would be ignored: {reason}")
    for key, values in asked.items():
        # One mistyped choice, or an end that no variant takes, would only waste trials.
        for value in _extremes(values):
            failures = [_refusal(candidate, key, CategoricalDistribution([value])) for candidate in candidates]
            if failures[0] is not None and all(failures):
                raise ExperimentError(f"The search of {key} includes {value!r}: {failures[0]}")
    if not any(spaces):
        raise ExperimentError("There is nothing to tune: every key is fixed. Name one with --search.")
    return spaces


def at_an_edge(space: Space, settings: Mapping[str, Any]) -> list[str]:
    """The keys whose values lie so near an end of a logarithmic range that better ones may lie beyond it."""
    places = {
        key: math.log(settings[key] / values.low) / math.log(values.high / values.low)
        for key, values in space.items()
        if isinstance(values, FloatDistribution) and values.log and settings.get(key)
    }
    return [key for key, place in places.items() if not _EDGE < place < 1 - _EDGE]

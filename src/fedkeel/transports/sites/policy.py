"""Holding a run's settings to a site's policy. `min_rows`, `final_scores` and the budget apply to single requests."""

from collections.abc import Iterator
from typing import Any

from fedkeel.config.experiment import Experiment
from fedkeel.config.tables import flatten
from fedkeel.transports.sites.limits import Limits
from fedkeel.transports.sites.messages import Refusal


def breaches(experiment: Experiment, limits: Limits) -> list[Refusal]:
    """Each has the key of `site.toml` as its reason."""
    return [
        Refusal.of_settings(key, f"{found}, and site.toml has {key} = {str(getattr(limits, key)).lower()}.")
        for key, found in _breaches(flatten(experiment.table()), limits)
    ]


def _breaches(settings: dict[str, Any], limits: Limits) -> Iterator[tuple[str, str]]:
    is_secure = settings.get("updates.secure", False)
    if limits.require_secure and not is_secure:
        yield "require_secure", "The run has no updates.secure"
    if is_secure and (sites := len(settings["engine.sites"])) < limits.min_sites:
        yield "min_sites", f"The run's secure sums are of {sites} sites"
    if not limits.class_counts and settings.get("local.class_weight") == "balanced":
        yield "class_counts", 'The run has local.class_weight = "balanced"'
    # Noise that the coordinator says it adds is nothing that a site can hold it to.
    adds_noise = settings.get("privacy.at") == "client" or settings.get("privacy.unit") == "row"
    for key, setting in (("privacy_unit", "unit"), ("max_epsilon", "epsilon"), ("max_delta", "delta")):
        if (required := getattr(limits, key)) is None:
            continue
        if not adds_noise:
            yield key, "In this run the site adds no noise of its own"
        elif (asked := settings.get(f"privacy.{setting}", "client" if setting == "unit" else None)) is None:
            yield key, f"The run has no privacy.{setting}"
        elif asked != required if setting == "unit" else asked > required:
            yield key, f"The run has privacy.{setting} = {asked}"

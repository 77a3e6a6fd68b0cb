"""A column in other units at one site. Pooled scaling then flattens it for all, so no update looks unusual."""

import statistics

from fedkeel.data import anomalies
from fedkeel.data.source import Loaded
from fedkeel.diagnosis.findings import Finding

_FLAGRANT_RATIO = 30
_MOST_QUOTED = 3


def in_other_units(loaded: Loaded | None) -> list[Finding]:
    """No setting repairs it, and leaving the site out would not take it out of the preprocessing."""
    if loaded is None or loaded.profile is None or len(ids := list(loaded.federation.ids)) < 3:
        return []
    profiles, found = loaded.profile(), []
    for column in profiles[0]:
        sites = [profile[column] for profile in profiles]
        for anomaly in anomalies.in_column(column, ids, sites):
            if anomaly.kind == "scale":
                usual = statistics.median(site.deviation for site in sites if site.measured)
                ratio = sites[ids.index(anomaly.client)].deviation / usual if usual else 1
                found += [anomaly] if ratio and not 1 / _FLAGRANT_RATIO < ratio < _FLAGRANT_RATIO else []
    if not found:
        return []
    evidence = " ".join(anomaly.message for anomaly in found[:_MOST_QUOTED])
    clients = list(dict.fromkeys(anomaly.client for anomaly in found))
    return [Finding("outlier_clients", clients, f"{evidence} Repair the site's file: no setting can.", {})]

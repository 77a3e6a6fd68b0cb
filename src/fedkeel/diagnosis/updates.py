"""What the clients' updates show: how far they agree, and who stands apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from fedkeel.core.arrays import Bools, Floats, Ints
from fedkeel.diagnosis.findings import named
from fedkeel.diagnosis.past_run import ClientRecords
from fedkeel.storage.update_products import UpdateProducts

FLAGRANT_NORM = 6.0
_FIRST_VISITS, _MOST_ROUNDS = 3, 500
_EARLY_PROBES = 3
_OPPOSED = -0.1
_ALLIED = 0.2


@dataclass(frozen=True)
class Suspicion:
    """Clients that stand apart in one way.

    Attributes:
        flagrant: Whether that is a fault in itself. Otherwise it counts only if they are shown to do harm.
    """

    clients: list[str]
    reason: str
    flagrant: bool


def everyone_in(suspicions: Sequence[Suspicion]) -> list[str]:
    return list(dict.fromkeys(client for suspicion in suspicions for client in suspicion.clients))


def beyond_a_gap(ratios: Floats, gap: float) -> Bools:
    """Those above the lowest jump by a factor of `gap` from 1 upwards. A long tail without a jump has none."""
    ordered = np.sort(np.maximum(np.append(ratios[~np.isnan(ratios)], 1), 1))
    jumps = np.flatnonzero(ordered[1:] >= gap * ordered[:-1])
    return ratios > ordered[jumps[0]] if len(jumps) else np.zeros(len(ratios), bool)


def lower_quartile(values: Floats) -> float:
    """The reference for sizes, which holds even when most clients are at fault."""
    return float(np.quantile(values, 0.25, method="lower"))


def span(values: Floats, form: str = ".3g") -> str:
    least, most = format(values.min(), form), format(values.max(), form)
    return least if least == most else f"{least} to {most}"


def oversized(client_records: ClientRecords, gap: float, late: bool = False) -> list[Suspicion]:
    """Clients whose first, or last, updates are larger than their number of steps explains."""
    usable = np.flatnonzero(np.isfinite(client_records.norm) & (client_records.norm > 0))[:: -1 if late else 1]
    chosen = np.zeros(len(client_records.round), bool)
    chosen[usable[_turn(client_records.client[usable]) < _FIRST_VISITS]] = True
    excess: dict[int, list[float]] = {}
    for round in np.unique(client_records.round[chosen])[:: -1 if late else 1][:_MOST_ROUNDS]:
        cohort = np.arange(*np.searchsorted(client_records.round, [round, round + 1]))
        if len(cohort := cohort[np.isfinite(client_records.norm[cohort]) & (client_records.norm[cohort] > 0)]) < 3:
            continue
        # A large client moves far and a small one moves far for each step. Only a faulty one does both.
        whole, each = (
            client_records.norm[cohort],
            client_records.norm[cohort] / np.maximum(client_records.steps[cohort], 1),
        )
        ratios = np.minimum(whole / lower_quartile(whole), each / lower_quartile(each))
        counted = chosen[cohort]
        for client, ratio in zip(client_records.client[cohort[counted]].tolist(), ratios[counted], strict=True):
            excess.setdefault(client, []).append(ratio)
    # A fault that wrecks the model in the first round shows in that round alone.
    typical = np.array([median(found) if late else max(found[0], median(found)) for found in excess.values()])
    if not (apart := beyond_a_gap(typical, gap)).any():
        return []
    clients = [client_records.ids[client] for client in np.array(list(excess))[apart]]
    reason = (
        f"The {'last' if late else 'first'} updates of {named(clients)} are {span(typical[apart])} times the size of "
        "the others', after allowing for their steps."
    )
    return [Suspicion(clients, reason, typical[apart].min() >= FLAGRANT_NORM)]


def _turn(clients: Ints) -> Ints:
    """For each entry, how many earlier ones have the same client."""
    order = np.argsort(clients, kind="stable")
    turn = np.empty_like(order)
    turn[order] = np.arange(len(order)) - np.searchsorted(clients[order], clients[order])
    return turn


def never_finite(client_records: ClientRecords) -> list[Suspicion]:
    """Clients that mostly send NaN or infinity, in rounds in which others do not."""
    telling = np.isin(
        client_records.round, client_records.round[np.isfinite(client_records.norm) & ~client_records.non_finite]
    )
    replied = telling & (client_records.non_finite | np.isfinite(client_records.norm))
    non_finite, asked = (
        np.bincount(client_records.client[m], minlength=len(client_records.ids))
        for m in (telling & client_records.non_finite, replied)
    )
    if not (faulty := (non_finite > 0) & (2 * non_finite > asked)).any():
        return []
    clients = [client_records.ids[client] for client in np.flatnonzero(faulty)]
    reason = f"{non_finite[faulty].sum():,} of {asked[faulty].sum():,} updates from {named(clients)} were not finite."
    return [Suspicion(clients, reason, True)]


def opposed(probes: Sequence[UpdateProducts]) -> list[Suspicion]:
    """A minority whose updates point against those of a majority that agrees.

    Only early rounds count, since cosines near zero are normal once the model has converged.
    """
    scores: dict[str, list[float]] = {}
    for probe in probes[:_EARLY_PROBES]:
        if len(probe.clients) >= 3:
            cosines = np.nan_to_num(probe.cosines)
            others = cosines[~np.eye(len(cosines), dtype=bool)].reshape(len(cosines), -1)
            for client, value in zip(probe.clients, np.median(others, 1), strict=True):
                scores.setdefault(client, []).append(value)
    typical = np.array([np.mean(found) for found in scores.values()])
    apart = typical < _OPPOSED
    if not 0 < apart.sum() < len(apart) / 2 or (rest := np.median(typical[~apart])) < _ALLIED:
        return []
    clients = [client for client, chosen in zip(scores, apart, strict=True) if chosen]
    reason = (
        f"The early updates of {named(clients)} have a cosine of {span(typical[apart], '.2f')} to the others', "
        f"whose own is {rest:.2f}."
    )
    return [Suspicion(clients, reason, False)]


def identical(probes: Sequence[UpdateProducts]) -> list[Suspicion]:
    """Some clients, but not all, that send the same update, which different rows would not give."""
    if not probes or not (probe := probes[0]).clients:
        return []
    twins = (np.nan_to_num(probe.cosines) > 1 - 1e-6).sum(1) > 1
    if twins.all() or not twins.any():
        return []
    clients = [client for client, twin in zip(probe.clients, twins, strict=True) if twin]
    return [Suspicion(clients, f"In round {probe.round}, {named(clients)} sent copies of one another's update.", False)]


def mean_cosine(products: Floats) -> float:
    """Over all pairs of clients that moved."""
    norms = np.sqrt(products.diagonal())
    if (moved := np.isfinite(norms) & (norms > 0)).sum() < 2:
        return np.nan
    cosines = products[moved][:, moved] / norms[moved] / norms[moved, None]
    return float(cosines[~np.eye(len(cosines), dtype=bool)].mean())


def spread(probe: UpdateProducts) -> float:
    """The variance of the updates about their mean, summed over the parameters."""
    whole = probe.products.sum(0)
    return float((whole.diagonal().mean() - whole.mean()) * len(whole) / max(len(whole) - 1, 1))


def disagreement(probes: Sequence[UpdateProducts]) -> str:
    """The first updates' cosines and norms, overall and in the layer where each is worst."""
    if not probes or np.isnan(overall := mean_cosine((probe := probes[0]).products.sum(0))):
        return ""
    squares = probe.products.diagonal(axis1=1, axis2=2)
    cosines, norms = np.array([mean_cosine(layer) for layer in probe.products]), np.sqrt(squares.sum(0))
    text = f"In round {probe.round} the mean cosine between clients' updates is {overall:.2f}"
    if len(probe.layers) > 1 and not np.isnan(cosines).all():
        text += f" ({np.nanmin(cosines):.2f} in {probe.layers[int(np.nanargmin(cosines))]})"
    return f"{text}, and their norms run from {span(norms)}."


def layer_of(probes: Sequence[UpdateProducts], clients: Sequence[str]) -> str:
    """Where some clients' updates are most out of scale, if that is one layer more than the rest."""
    for probe in probes[:_EARLY_PROBES]:
        if len(probe.layers) > 1 and 0 < (theirs := np.isin(probe.clients, clients)).sum() < len(theirs):
            norms = np.sqrt(probe.products.diagonal(axis1=1, axis2=2))
            with np.errstate(all="ignore"):
                ratios = np.nan_to_num(np.median(norms[:, theirs], 1) / np.median(norms[:, ~theirs], 1), posinf=0)
            if ratios.max() > 2 * max(1, ratios.min()):
                return f"The excess is greatest in {probe.layers[int(ratios.argmax())]}, at {ratios.max():.3g} times."
            break
    return ""

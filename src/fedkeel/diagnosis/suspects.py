"""Who stands apart, going by the rows that they hold and by what a model makes of those."""

from collections.abc import Collection

import numpy as np

from fedkeel.core.arrays import Floats
from fedkeel.diagnosis import rows
from fedkeel.diagnosis.controls import Lab, excluded
from fedkeel.diagnosis.findings import named
from fedkeel.diagnosis.row_yardstick import RowYardstick
from fedkeel.diagnosis.updates import Suspicion, beyond_a_gap, lower_quartile, span
from fedkeel.diagnosis.yardstick import Marks

_ROWS_EACH, _FEWEST_ROWS = 16, 8
_LOST_SKILL, _NO_SKILL = 0.65, 0.4
_LEAST_RANGE = 0.4
_STANDARD_ERRORS = 3.5


def unscaled(lab: Lab) -> list[Suspicion]:
    """Clients whose inputs are far larger than the others', as when a site uses other units."""
    if lab.federation is None or not isinstance(lab.yardstick, RowYardstick):
        return []
    train, ids = rows.a_few_each(lab.federation, _ROWS_EACH, lab.seed).train, np.array(lab.federation.ids)
    sizes = np.full(len(ids), np.nan)
    for client in np.flatnonzero((train.counts >= 3) & ~np.isin(ids, excluded(lab.original))).tolist():
        if (x := lab.yardstick.table.examples.take(train.of(client))[0]).is_floating_point():
            sizes[client] = x.reshape(len(x), -1).norm(dim=1).nanmedian()
    if (
        not (sizes > 0).any()
        or not (apart := beyond_a_gap(ratios := sizes / lower_quartile(sizes[sizes > 0]), 3)).any()
    ):
        return []
    reason = f"The inputs of {named(ids[apart].tolist())} are {span(ratios[apart])} times as large as the others'."
    return [Suspicion(ids[apart].tolist(), f"{reason} Check their units.", False)]


def conflicting(lab: Lab, marks: Marks, doubted: Collection[str] = ()) -> list[Suspicion]:
    """Clients on whose rows a model fails, though it succeeds on the others' rows of the same classes.

    Going by class keeps a client that only holds the harder classes out of it.
    """
    yardstick = lab.yardstick
    if not isinstance(yardstick, RowYardstick):
        return []
    ids, usable = np.array(yardstick.ids), yardstick.counted
    owner, labels, merit = yardstick.owner[usable], yardstick.labels[usable], marks.merit[usable]
    chance = 1 / classes if (classes := labels.max() + 1) > 1 else 0.0
    trusted = ~np.isin(ids, [*doubted, *excluded(lab.original)])[owner]
    if not trusted.any() or merit[trusted].mean() < chance + 0.15:
        return []
    cell = np.unique(owner * classes + labels, return_inverse=True)[1]
    sums, counts = (np.bincount(labels, w)[labels] - np.bincount(cell, w)[cell] for w in (merit * trusted, trusted))
    known = counts >= 5

    def mean(values: Floats) -> Floats:
        return np.asarray(np.bincount(owner[known], values[known], len(ids)) / scored)

    with np.errstate(all="ignore"):
        scored, expected_here = np.bincount(owner[known], minlength=len(ids)), sums / counts
        observed, expected = mean(merit), mean(expected_here)
        variance = np.maximum(mean((merit - expected_here) ** 2) - (observed - expected) ** 2, merit[trusted].var())
        skill = 1 - (expected - observed) / np.maximum(expected - chance, _LEAST_RANGE)
        sure = (expected - observed) / np.sqrt(variance / scored)
    apart = (skill < _LOST_SKILL) & (sure > _STANDARD_ERRORS) & (scored >= _FEWEST_ROWS)
    if not (apart := apart & ~np.isin(ids, excluded(lab.original))).any():
        return []
    measure = "explained variance" if yardstick.measure == "loss" else yardstick.measure
    reason = (
        f"On the rows of {named(ids[apart].tolist())} the model's {measure} is {span(observed[apart], '.2f')}, where "
        f"the others' rows{' of the same classes' * bool(chance)} give {span(expected[apart], '.2f')}. "
        "Check their targets and their preprocessing."
    )
    # Where every client has its own rule, those that the model fails are only the tail of a wider difference.
    rest = ~apart & (scored >= _FEWEST_ROWS)
    are_exceptions = apart.sum() <= rest.sum() / 3 and np.mean(sure[rest] > _STANDARD_ERRORS - 1) < 0.15
    return [Suspicion(ids[apart].tolist(), reason, bool(are_exceptions and skill[apart].min() < _NO_SKILL))]

"""Who stands apart, going by what they send, what they hold, and what a model makes of their rows."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from fedkeel.aggregation.sketch import Sketch
from fedkeel.analysis.doctor import rows, work
from fedkeel.analysis.doctor.findings import named
from fedkeel.analysis.doctor.lab import Lab, excluded
from fedkeel.analysis.doctor.marks import Marks
from fedkeel.analysis.doctor.probing import spread_buffers
from fedkeel.analysis.doctor.row_marks import RowYardstick
from fedkeel.analysis.doctor.updates import FLAGRANT_NORM, Suspicion, beyond_a_gap, lower_quartile, span
from fedkeel.core.arrays import Floats
from fedkeel.core.problem import Problem, Work
from fedkeel.errors import Error

_ROWS_EACH, _FEWEST_ROWS = 32, 8
_MOST_NUMBERS_AUDITED = 1 << 26
_LOST_SKILL, _NO_SKILL = 0.65, 0.4
_LEAST_RANGE = 0.4
_STANDARD_ERRORS = 3.5


def most_audited(lab: Lab) -> int:
    return max(3, _MOST_NUMBERS_AUDITED // lab.problem.layout.size)


@torch.no_grad()
def audit(lab: Lab) -> list[Suspicion]:
    """Ask each client for one plain step, and compare what arrives with the gradient of the rows that it holds.

    Honest clients pass however skewed their rows are, and however unstable the run's own rates.
    """
    problem, now, left_out = lab.problem, lab.original.now, excluded(lab.original)
    taking_part, most = len(problem.ids) - len(left_out), most_audited(lab)
    rate = now.get("local.lr", 0.05)
    local = {"lr": rate, "steps": 1} | ({"batch_size": _ROWS_EACH} if lab.federation else {})
    clients = {"per_round": (cohort := min(taking_part, most))} | ({"exclude": left_out} if left_out else {})
    plain = {"algorithm": {"name": "fedavg"}, "local": local, "clients": clients}
    plan = lab.vary(lab.original, plain | dict.fromkeys(("server", "updates", "aggregator", "graph", "early_stopping")))
    if taking_part < 2 or plan is None:
        return []
    cosines, sizes = np.full((2, len(problem.ids)), np.nan)
    try:
        with lab.opened(plan, lab.federation and rows.a_few_each(lab.federation, _ROWS_EACH, lab.seed)) as run:
            problem, report = run.problem, run.simulation.step()
            for positions, upload in report.uploads:
                if isinstance(upload, Sketch):
                    return []
                asked = report.ledger.work[positions]
                sent, due = upload.dense().double(), _gradient_steps(problem, asked, rate).double()
                sizes[asked.clients] = (sent.norm(dim=1) / due.norm(dim=1)).cpu().numpy()
                cosines[asked.clients] = ((sent * due).sum(1) / sent.norm(dim=1) / due.norm(dim=1)).cpu().numpy()
    except Error:
        return []
    lab.checks.append("one step from each client, against its gradient")
    lab.budget -= work.SETTING_UP + 2 * cohort * _ROWS_EACH * lab.prices.row
    return _misfits(np.array(problem.ids), cosines, sizes)


def _gradient_steps(problem: Problem, asked: Work, rate: float) -> Tensor:
    start, domain = problem.initial.x.expand(len(asked), -1), problem.domain
    steps = -rate * problem.gradients(asked, start, spread_buffers(problem, len(asked)))[1]
    steps = steps if domain.rates is None else steps * domain.rates
    return domain.project(start + steps) - start if domain.constrained else steps


def _misfits(ids: np.ndarray, cosines: Floats, sizes: Floats) -> list[Suspicion]:
    if not (known := np.isfinite(cosines) & np.isfinite(sizes)).any() or (best := cosines[known].max()) < 0.5:
        return []
    ids, cosines, sizes = ids[known], cosines[known], sizes[known]
    sizes = sizes / np.median(sizes[cosines > 0.9 * best].clip(max=1))
    # Dropout and augmentation lower every client's cosine, and spread them too.
    blurred = best < 0.999
    astray, large = cosines < (0.5 if blurred else 0.95) * best, beyond_a_gap(sizes, 2.0)
    if not (apart := astray | large).any() or apart.all():
        return []
    reason = (
        f"Asked for one gradient step, {named(ids[apart].tolist())} sent updates with a cosine of "
        f"{span(cosines[apart], '.2f')} to the gradient step on their own rows, and {span(sizes[apart])} times its "
        f"size. For the others the cosine is {span(cosines[~apart], '.2f')}."
    )
    flagrant = (cosines[apart] < 0.25 * best) | (sizes[apart] >= FLAGRANT_NORM)
    return [Suspicion(ids[apart].tolist(), reason, bool(flagrant.any()))]


def unscaled(lab: Lab) -> list[Suspicion]:
    """Clients whose inputs are far larger than the others', as when a site uses other units."""
    if lab.federation is None or not isinstance(lab.yardstick, RowYardstick):
        return []
    train, ids = rows.a_few_each(lab.federation, _ROWS_EACH // 2, lab.seed).train, np.array(lab.federation.ids)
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

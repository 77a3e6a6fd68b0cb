"""The final scores across sites. A site sends sums and histograms over a whole split, in up to four steps."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from fedkeel.core.phrases import some
from fedkeel.core.state import State
from fedkeel.metrics.final import ranking
from fedkeel.metrics.final.classes import Classifying
from fedkeel.metrics.final.held_out import NO_THRESHOLD, HeldOut
from fedkeel.metrics.final.intervals import Spread, spread_of
from fedkeel.metrics.final.scores import MOST_SITES, FinalScores, from_sums, of_a_site
from fedkeel.metrics.final.scoring import Answers, Scoring, Sums, added, mean_of_known, number
from fedkeel.transports.sites import min_rows
from fedkeel.transports.sites.messages import FinalBody, Step
from fedkeel.transports.sites.wire import Malformed, Tensors, conformed

WITHHELD = State(withheld=torch.ones(1))
"""The answer of a site that has `final_scores = false`."""

RANKED = "auroc", "auprc"
"""A site gives its own exactly, or NaN if it has none."""

_COUNTS = "sizes", "positives", "outcomes", "histogram", "confusion", "targets"
_SIGNED = "training", "moments", "deviation"
_MOST_COUNTED = 1e18
_LARGEST = 1e150

Ask = Callable[[FinalBody, Sums, Iterable[int], Tensors], dict[int, Sums]]
"""Given a question, the sums that go with it, some sites and the form of an answer, it returns their answers."""


def as_tensors(sums: Sums) -> State:
    return State(**{key: torch.tensor(values, dtype=torch.float64) for key, values in sums.items()})


@np.errstate(all="ignore")
def _told(step: Step, scoring: Scoring, answers: Answers, whole: Sums | None = None) -> Sums:
    if step == "validation":
        return {"positives": scoring.total(answers, "fixed")["histogram"][0, :, 1]}
    spread = spread_of(scoring, answers, "fixed" if step == "spread" else "coarse", whole)
    found = {"sizes": np.array([spread.rows, spread.subjects], np.float64), "moments": spread.moments}
    if step == "spread":
        return found
    own = scoring.scores(scoring.total(answers, "exact"))
    return found | scoring.total(answers, "fixed") | {key: own[key] for key in RANKED if key in own}


def answer(held_out: HeldOut | None, body: FinalBody, whole: Tensors, fewest: int) -> State:
    """At a site. It is empty if there is nothing to score."""
    if held_out is None or held_out.scoring is None:
        return State()
    scoring = held_out.scoring.with_choices(body.choices)
    if body.step == "training":
        return as_tensors({"training": scoring.training_sums(held_out.training_targets(), fewest)})
    split = "validation" if body.step == "validation" else "test"
    if (answers := held_out.answers(split)) is None:
        return State()
    min_rows.check_targets({split: len(answers)}, fewest)
    # One of several targets may be recorded for only a few rows.
    is_common = (~np.isnan(answers.true)).sum(0) >= fewest
    if not len(answers := replace(answers, true=np.where(is_common, answers.true, np.nan)).with_targets()):
        return State()
    return as_tensors(_told(body.step, scoring, answers, {key: sums.cpu().numpy() for key, sums in whole.items()}))


def read(tensors: Tensors, form: Tensors) -> Sums:
    """At the coordinator."""
    if tensors.keys() in (set(), WITHHELD.keys()):
        return {key: np.ones(1) for key in tensors}
    sums = {key: tensor.numpy() for key, tensor in conformed(tensors, form).items()}
    for key, values in sums.items():
        if key in _COUNTS and not ((values == np.rint(values)) & (values <= _MOST_COUNTED)).all():
            raise Malformed(f"{key} is no count")
        lowest = -_LARGEST if key in _SIGNED else 0
        known, highest = (values[~np.isnan(values)], 1 + 1e-9) if key in RANKED else (values, _LARGEST)
        if not ((known >= lowest) & (known <= highest)).all():
            raise Malformed(f"{key} is out of range")
    if "sizes" in sums and not (1 <= sums["sizes"][1] <= sums["sizes"][0] and (sums["moments"][:, 1:] >= 0).all()):
        raise Malformed("its subjects or their spread cannot be")
    if "outcomes" in sums:
        by_label = sums["outcomes"].reshape(1, -1, 2, 2).sum(3)
        is_binned = "histogram" not in sums or np.array_equal(sums["histogram"].sum(3), by_label)
        if not is_binned or by_label.sum(2).max() > sums["sizes"][0]:
            raise Malformed("its counts do not add up")
    return sums


def lacking_rows(sites: str) -> str:
    return (
        f"The final scores, their intervals or the threshold lack the rows of {sites}. A site's are left out if it "
        "does not answer, or has final_scores = false in its site.toml."
    )


def _spread(told: Sums) -> Spread:
    return Spread(int(told["sizes"][0]), int(told["sizes"][1]), told["moments"])


def _own_scores(scoring: Scoring, told: Sums) -> dict[str, object]:
    return of_a_site(from_sums(scoring, told, _spread(told), {key: told[key] for key in RANKED if key in told}))


@dataclass
class Gathering:
    """The coordinator's part.

    Attributes:
        example: The held-out rows of the example batch, which give the form of the sites' answers.
        sites: Those that count.
    """

    ask: Ask
    example: HeldOut
    ids: Sequence[str]
    sites: list[int]
    _left_out: set[int] = field(default_factory=set)

    def _step(
        self, step: Step, scoring: Scoring, sites: Iterable[int] | None = None, whole: Sums | None = None
    ) -> dict[int, Sums]:
        """The answers of the sites that had something to tell."""
        rows = self.example.rows.example
        assert rows is not None
        form = {"training": scoring.training_sums(rows.true, 1)} if step == "training" else _told(step, scoring, rows)
        asked = list(self.sites if sites is None else sites)
        told = self.ask(FinalBody(step=step, choices=scoring.choices), whole or {}, asked, as_tensors(form))
        self._left_out |= {site for site in asked if site not in told or "withheld" in told[site]}
        return {site: sums for site, sums in told.items() if sums and "withheld" not in sums}

    @np.errstate(all="ignore")
    def final_scores(self) -> FinalScores:
        if (scoring := self.example.scoring) is None:
            return FinalScores()
        warnings = []
        if scoring.needs_training_targets and (told := self._step("training", scoring)):
            scoring = scoring.settled(added([*told.values()])["training"])
        if (sensitivity := self.example.rows.sensitivity) is not None and isinstance(scoring, Classifying):
            told = self._step("validation", scoring)
            if told and (positives := added([*told.values()])["positives"]).any(1).all():
                thresholds = tuple(ranking.threshold_from_bins(counts, sensitivity) for counts in positives)
                scoring = replace(scoring, thresholds=thresholds)
            else:
                warnings.append(NO_THRESHOLD)
        scores = self._on_test_rows(scoring)
        if self._left_out:
            warnings.append(lacking_rows(some(self.ids[site] for site in sorted(self._left_out))))
        return FinalScores(scoring, scores, warnings)

    def _on_test_rows(self, scoring: Scoring) -> dict[str, object]:
        if not (told := self._step("test", scoring)):
            return {}
        totals = added([*told.values()])
        whole = {key: sums for key, sums in totals.items() if key not in ("sizes", "moments", *RANKED)}
        among_all = self._step("spread", scoring, told, whole)
        # Without one site's part, there is no interval.
        moments = sum(among_all[site]["moments"] if site in among_all else np.nan for site in told)
        spread = _spread(totals | {"moments": np.broadcast_to(moments, totals["moments"].shape)})
        scores = from_sums(scoring, whole, spread)
        if "histogram" in whole:
            scores["auroc_binning_error"] = number(mean_of_known(ranking.auroc_binning_error(whole["histogram"]))[0])
        if 1 < len(self.ids) <= MOST_SITES:
            scores["by_site"] = {self.ids[site]: _own_scores(scoring, own) for site, own in told.items()}
        return scores

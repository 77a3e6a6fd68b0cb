"""What `fedkeel data` finds across real sites, from the summaries with which they agree on preprocessing."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, cast

from fedkeel.core.phrases import some
from fedkeel.data import anomalies
from fedkeel.data.agreement import AnswerT, Ask, Strict
from fedkeel.data.images.agreement import ImageSummary
from fedkeel.data.source import RowSource
from fedkeel.data.summary import Summary
from fedkeel.data.tables.agreement import TableSummary
from fedkeel.data.tables.comparison import SiteFacts, compare_tables
from fedkeel.data.tables.format import ColumnKeys
from fedkeel.errors import Error

_NEEDS_ROWS = (
    "Rows that occur twice or at two sites, inputs that give the target away, and inputs whose link with the target "
    "is reversed at a site. Those need the rows."
)
_READING = "How each site's files were read. Its own log has those warnings."
_ONLY_THE_FORM = (
    "The sites' numbers of rows, missing values, scales, codes and label shares. Here they tell only their rows' form."
)


class _Unanswered(Exception):
    """It carries an error of the asking past the handling of those that the answers cause."""


@dataclass
class _Remembering:
    """It keeps the sites' summaries."""

    ask: Ask
    summaries: dict[str, Any] = field(default_factory=dict)

    def __call__(self, answer: type[AnswerT], question: Strict | None = None) -> dict[str, AnswerT]:
        try:
            told = self.ask(answer, question)
        except Error as failure:
            raise _Unanswered(failure) from None
        if question is None:
            self.summaries = {**told}
        return told


def compare_sites(source: RowSource, sites: list[str], ask: Ask, asks_more: bool) -> dict[str, Any]:
    """The object that `describe` gives, with None for what is not known, and with `not_checked`.

    Args:
        asks_more: Sites may be asked for counts that setting up a run would not need.
    """
    remembering = _Remembering(ask)
    notes: list[str] = []
    obstacles = []
    shape = None
    try:
        shape = source.agree(remembering, notes.append).form.x_shape
    except _Unanswered as unanswered:
        raise unanswered.args[0] from None
    except Error as failure:
        if not remembering.summaries:
            raise
        obstacles.append({"kind": "reading", "client": None, "column": None, "message": f"No run can begin. {failure}"})
    summaries = remembering.summaries
    first = next(iter(summaries.values()), None)
    if isinstance(first, TableSummary):
        facts = compare_tables(cast(ColumnKeys, source), summaries, ask, asks_more)
    elif isinstance(first, ImageSummary):
        facts = _compare_images(summaries)
    else:
        facts = SiteFacts(not_checked=[_ONLY_THE_FORM])
    labels = list(dict.fromkeys(label for counts in facts.labels.values() for label in counts))
    return {
        "labels": labels if facts.labels or facts.targets else None,
        "input_shape": shape,
        "columns": facts.columns if facts.missing else None,
        "shared_test_rows": 0,
        "clients": [_client(site, facts) for site in sites],
        "notes": notes,
        "warnings": obstacles + [asdict(anomaly) for anomaly in facts.anomalies],
        "not_checked": [*facts.not_checked, _NEEDS_ROWS, _READING],
    }


def _client(site: str, facts: SiteFacts) -> dict[str, Any]:
    target = facts.targets.get(site)
    return {
        "id": site,
        "rows": None,
        "train_rows": facts.training_rows.get(site),
        "validation_rows": None,
        "test_rows": None,
        "labels": dict(facts.labels.get(site, {})) if facts.labels or facts.targets else None,
        "target": None if target is None else {"mean": target.mean, "deviation": target.deviation},
        "missing": facts.missing.get(site),
    }


def _compare_images(summaries: Mapping[str, ImageSummary]) -> SiteFacts:
    sites = list(summaries)
    facts = SiteFacts(labels={site: Counter(own.labels) for site, own in summaries.items()})
    facts.missing = {site: {} for site in sites}
    facts.not_checked.append("The sizes of the sites' images, and the share of each class in masks.")
    for number, channel in enumerate(zip(*(own.channels for own in summaries.values()), strict=False), 1):
        moments: list[Summary] = [own.summary for own in channel]
        facts.anomalies += anomalies.in_column(f"channel {number}", sites, moments)
    withholding = [site for site, own in summaries.items() if own.withheld]
    caveat = f" Rare labels were withheld at {some(withholding)}." if withholding else ""
    if all(counts := list(facts.labels.values())):
        found = anomalies.in_labels(sites, counts, [own.total() for own in counts])
        facts.anomalies += [replace(anomaly, message=anomaly.message + caveat) for anomaly in found]
    return facts

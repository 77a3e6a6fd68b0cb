"""Comparing real sites' tables by their summaries, in which rare values count as a column's commonest."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from fedkeel.core.phrases import quoted, some
from fedkeel.data import anomalies
from fedkeel.data.agreement import Ask
from fedkeel.data.anomalies import Anomaly
from fedkeel.data.labels import agree_labels
from fedkeel.data.missing_codes import is_all_nines
from fedkeel.data.summary import Summary, combine
from fedkeel.data.tables.agreement import ColumnSummary, TableDetail, TableQuestion, TableSummary, most_classes_of
from fedkeel.data.tables.features import kind_of, needs_levels
from fedkeel.data.tables.format import ColumnKeys
from fedkeel.data.words import TRUTH, fold_name, is_boolean, is_number

_MOST_CODES = 12
"""A column of numbers with no more values than this may be a coding."""
_MOST_COLUMNS_COUNTED = 1000
_TOO_MANY_TO_WITHHOLD = 3 * anomalies.FEWEST_ROWS
_DEVIATIONS_AWAY = 1.5


@dataclass
class SiteFacts:
    """What summaries show. The mappings other than `columns` are by site."""

    columns: dict[str, str] = field(default_factory=dict)
    training_rows: dict[str, int] = field(default_factory=dict)
    missing: dict[str, dict[str, int]] = field(default_factory=dict)
    labels: dict[str, Counter[str]] = field(default_factory=dict)
    targets: dict[str, Summary] = field(default_factory=dict)
    anomalies: list[Anomaly] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)


def compare_tables(keys: ColumnKeys, summaries: Mapping[str, TableSummary], ask: Ask, asks_more: bool) -> SiteFacts:
    """With `asks_more`, sites also count the values of numeric columns, and labels that `data.labels` lists."""
    facts = SiteFacts()
    names: dict[str, str] = {}
    columns: dict[str, dict[str, ColumnSummary]] = {}
    for site, summary in summaries.items():
        facts.training_rows[site] = max((own.moments.rows for own in summary.columns.values()), default=0)
        facts.missing[site] = {name: n for name, own in summary.columns.items() if (n := own.moments.missing)}
        for name, own in summary.columns.items():
            names.setdefault(fold_name(name), name)
            columns.setdefault(fold_name(name), {})[site] = own
    for key in [key for key, having in columns.items() if len(having) < len(summaries)]:
        having = columns.pop(key)
        lacking = [site for site in summaries if site not in having]
        message = f"{some(lacking)}: there is no column {quoted(names[key])}, unlike at {some(having)}."
        facts.anomalies += [Anomaly("missing", site, names[key], message) for site in lacking]

    worded = []
    for key, by_site in columns.items():
        total = combine(own.moments.summary for own in by_site.values())
        facts.columns[names[key]] = kind = kind_of(total, key in keys.declared)
        if needs_levels(kind, total, all(own.boolean for own in by_site.values())):
            worded.append(key)
    numeric = [key for key in columns if key not in worded and facts.columns[names[key]] == "number"]
    if numeric and not (asks_more and len(numeric) <= _MOST_COLUMNS_COUNTED):
        facts.not_checked.append("The codes in columns of numbers. Sites were not asked to count their values.")
        numeric = []
    targets = {site: summary.target for site, summary in summaries.items() if summary.target is not None}
    most_classes = 0 if keys.label_columns else most_classes_of(keys, list(targets.values()))
    question = TableQuestion(levels=worded + numeric, labels=most_classes > 0 and (asks_more or keys.labels is None))
    details = ask(TableDetail, question) if question.levels or question.labels else {}

    uncounted = []
    for key, by_site in columns.items():
        column = _Column(names[key], key, by_site, details, key in worded)
        facts.anomalies += [*column.anomalies(), *column.missing_codes()]
        if key in worded and is_boolean(combine(column.summaries.values()).levels) and key not in keys.declared:
            facts.columns[names[key]] = "boolean"
        if key in question.levels and (column.withholding or not column.is_counted):
            uncounted.append(quoted(names[key]))
    if uncounted:
        rare = f"Values that few of a site's rows have, in {some(uncounted, 12)}"
        facts.not_checked.append(f"{rare}. They count as the commonest, or as missing.")

    if question.labels and all(detail.labels for detail in details.values()):
        _compare_labels(keys, details, facts)
    elif len(targets) == len(summaries) and not question.labels:
        facts.targets = {site: target.training.summary for site, target in targets.items()}
        facts.anomalies += anomalies.in_column(keys.targets[0], list(targets), list(facts.targets.values()))
    else:
        facts.not_checked.append("The shares of the labels, which not every site has told.")
    return facts


class _Column:
    def __init__(
        self,
        name: str,
        key: str,
        by_site: Mapping[str, ColumnSummary],
        details: Mapping[str, TableDetail],
        is_worded: bool,
    ) -> None:
        self._name = name
        self._named = {site: detail.levels[key] for site, detail in details.items() if key in detail.levels}
        self.summaries = {site: own.moments.summary for site, own in by_site.items()}
        self.withholding = [site for site, detail in details.items() if key in detail.withheld]
        self.is_counted = len(self._named) == len(by_site)
        values = {level for levels in self._named.values() for level in levels}
        if is_worded:
            self._count_words(is_boolean(values))
        elif self.is_counted and len(values) <= _MOST_CODES and all(map(self._has_codes, by_site)):
            for site, summary in self.summaries.items():
                summary.levels = Counter(self._named[site])
                summary.zeros = summary.levels["0"]
        else:
            self.withholding = [site for site, own in by_site.items() if own.withheld]

    def _count_words(self, is_yes_or_no: bool) -> None:
        for site, summary in self.summaries.items():
            levels = Counter[str]()
            for level, count in self._named[site].items() if self.is_counted else ():
                levels[("no", "yes")[int(TRUTH[level])] if is_yes_or_no else level] += count
            self.summaries[site] = Summary(summary.rows, summary.missing, levels=levels)

    def _has_codes(self, site: str) -> bool:
        """Whether the named values are most of the site's. Of a measurement it may name one or two round numbers."""
        summary = self.summaries[site]
        levels = self._named[site]
        if not summary.present or site not in self.withholding:
            return True
        if not levels or not all(map(is_number, levels)):
            return False
        # Among codes, the next is a step away. So those that were withheld add little to the spread.
        counted = combine(Summary(n, numbers=n, mean=float(level)) for level, n in levels.items())
        return all(float(level).is_integer() for level in levels) and summary.deviation <= counted.deviation + 1

    def anomalies(self) -> Iterator[Anomaly]:
        for anomaly in anomalies.in_column(self._name, list(self.summaries), list(self.summaries.values())):
            if anomaly.kind in ("missing", "scale") or not self.withholding:
                yield anomaly
            elif self._holds_despite_withholding(anomaly):
                caveat = f"Rare values were withheld at {some(self.withholding)}, so this may be only nearly so."
                yield replace(anomaly, message=f"{anomaly.message} {caveat}")

    def _holds_despite_withholding(self, anomaly: Anomaly) -> bool:
        """Codes are a site's own only if others would have named them, were they as common there."""
        site = anomaly.client
        if anomaly.kind == "constant":
            return site not in self.withholding
        own = self.summaries[site]
        others = {other: summary for other, summary in self.summaries.items() if other != site and summary.present}
        named = combine(others.values()).levels
        share = max(count for level, count in own.levels.items() if level not in named) / own.present
        return any(
            other not in self.withholding or share * summary.present >= _TOO_MANY_TO_WITHHOLD
            for other, summary in others.items()
        )

    def missing_codes(self) -> Iterator[Anomaly]:
        for site, levels in self._named.items():
            summary = self.summaries[site]
            for level in filter(is_number, levels):
                is_far = abs(float(level) - summary.mean) > _DEVIATIONS_AWAY * summary.deviation > 0
                if is_far and is_all_nines(float(level)):
                    found = f"{site}: {quoted(self._name)} is {level} in some rows, which is far from its mean"
                    advice = "If that stands for a missing value, list it in data.missing_in."
                    yield Anomaly("coding", site, self._name, f"{found} of {summary.mean:.4g}. {advice}")


def _compare_labels(keys: ColumnKeys, details: Mapping[str, TableDetail], facts: SiteFacts) -> None:
    told = {site: detail.labels or {} for site, detail in details.items()}
    written = Counter[str]()
    folded: dict[str, str] = {}
    for own in told.values():
        written.update({text: count for text, (count, _) in own.items()})
        folded |= {text: key for text, (_, key) in own.items()}
    labels, classes = agree_labels(written, folded, None)
    if keys.labels is not None:
        labels = list(keys.labels)
        classes = {label: number for number, label in enumerate(labels)}
    for site, own in told.items():
        facts.labels[site] = Counter[str]()
        for text, (count, _) in own.items():
            facts.labels[site][labels[classes[text]] if text in classes else text] += count
        if unlisted := [quoted(text) for text in own if text not in classes]:
            message = f"{site}: it has the label {some(unlisted)}, which data.labels does not list."
            facts.anomalies.append(Anomaly("labels", site, None, message))
    withholding = [site for site, detail in details.items() if fold_name(keys.targets[0]) in detail.withheld]
    caveat = f"Rare labels were withheld at {some(withholding)}, and count as the commonest there."
    counts = list(facts.labels.values())
    for anomaly in anomalies.in_labels(list(told), counts, [own.total() for own in counts]):
        facts.anomalies.append(replace(anomaly, message=f"{anomaly.message} {caveat}") if withholding else anomaly)
    if withholding:
        facts.not_checked.append(caveat)

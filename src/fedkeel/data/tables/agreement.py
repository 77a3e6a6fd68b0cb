"""From the parties' summaries of their tables to one encoding.

Parties answer twice: with each column's counts and moments, and then, for the columns that turn out to hold
categories, with how often each occurs.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Annotated

from pydantic import Field

from fedkeel.core.options import OptionError
from fedkeel.core.phrases import counted, quoted, some
from fedkeel.data.agreement import (
    WITHHELD_LABELS,
    WITHHELD_VALUES,
    Agreement,
    Ask,
    GroupNames,
    Moments,
    Name,
    Strict,
    Tally,
    Warn,
    agree_groups,
)
from fedkeel.data.labels import MOST_LABELS, MOST_WHOLE_CLASSES, agree_labels
from fedkeel.data.summary import Summary, combine
from fedkeel.data.tables.encoding import TableEncoding
from fedkeel.data.tables.features import fit_feature, has_units, kind_of, needs_levels
from fedkeel.data.tables.format import ColumnKeys
from fedkeel.data.words import fold, fold_name, is_number
from fedkeel.errors import DataError, SiteError

MOST_INPUTS = 200_000


class ColumnSummary(Strict):
    """What a site tells of one input column.

    Attributes:
        boolean: It has only such words as yes and no in it.
        withheld: The moments leave out the numbers of fewer than `min_rows` rows.
    """

    moments: Moments
    boolean: bool
    withheld: bool


class TargetSummary(Strict):
    """What tells a quantity from classes. `distinct` stops counting just above the most that classes could have."""

    training: Moments
    withheld: bool
    rows: Tally
    numbers: Tally
    has_fractions: bool
    distinct: Tally


class TableSummary(Strict):
    """`unrecorded` are those of several targets that none of its training rows has."""

    columns: Annotated[dict[Name, ColumnSummary], Field(max_length=MOST_INPUTS)]
    target: TargetSummary | None
    unrecorded: Annotated[list[Name], Field(max_length=MOST_LABELS)] = Field(default=[])
    groups: GroupNames
    day_first: bool | None
    decimal_by_separator: Annotated[
        dict[Annotated[str, Field(max_length=1)], Annotated[str, Field(pattern="^[.,]$")]], Field(max_length=8)
    ]


class TableQuestion(Strict):
    levels: list[str]
    labels: bool


class TableDetail(Strict):
    """The counts that were asked for. A site leaves out a column, or the labels, that look like names or free text.

    Attributes:
        labels: By spelling, how often it occurs and the label that it stands for.
        withheld: The columns, the target included, with further values that fewer than `min_rows` rows have.
    """

    levels: dict[str, dict[Name, Tally]]
    labels: dict[Name, tuple[Tally, Name]] | None
    withheld: list[Name]


def agree_on_tables(source: ColumnKeys, ask: Ask, warn: Warn, known: TableEncoding | None = None) -> Agreement:
    summaries = ask(TableSummary)
    names = same_columns({site: summary.columns for site, summary in summaries.items()})
    for name in source.label_columns:
        if all(name in summary.unrecorded for summary in summaries.values()):
            raise OptionError(
                "data.target", f"names the column {quoted(name)}, and no training row has a value for it."
            )
    declared = source.declared
    columns = [{fold_name(name): own for name, own in summary.columns.items()} for summary in summaries.values()]
    totals = {key: combine(own[key].moments.summary for own in columns) for key in names}
    kinds = {key: kind_of(total, key in declared) for key, total in totals.items()}
    worded = [key for key in names if needs_levels(kinds[key], totals[key], all(own[key].boolean for own in columns))]
    targets = [summary.target for summary in summaries.values() if summary.target is not None]
    most_classes = 0 if known or source.label_columns else most_classes_of(source, targets)
    question = TableQuestion(levels=worded, labels=source.labels is None and most_classes > 0)
    details = ask(TableDetail, question) if worded or question.labels else {}
    for key in worded:
        total = totals[key]
        total.levels = _levels(names[key], total, details, key in declared)
        # Rows whose values were all withheld count for nothing.
        total.rows = total.missing + total.levels.total()

    where = next(iter(summaries)) if known else "the sites"
    warnings: list[str] = []
    features = [fit_feature(names[k], kinds[k], totals[k], k in declared, warnings.append, where) for k in names]
    if not 0 < (width := sum(feature.width for feature in features)) <= MOST_INPUTS:
        problem = f"make {width:,} inputs, and a model takes from 1 to {MOST_INPUTS:,}."
        if known:
            raise DataError(f"The columns of {where} {problem}")
        cause = " Sites withhold the values that fewer than their min_rows rows have." if not width else ""
        raise SiteError(f"The sites' columns {problem}{cause}")

    labels, classes = _labels(source, details, most_classes) if question.labels else (list(source.labels or ()), {})
    if known is None:
        marks = sorted(pair for summary in summaries.values() for pair in summary.decimal_by_separator.items())
        shown = source.format().as_shown((summary.day_first for summary in summaries.values()), marks)
        known = TableEncoding.unfitted(source, shown, labels)
    standardizes = source.standardizes(bool(known.labels))
    quantity = combine(target.training.summary for target in targets) if standardizes else Summary()
    fitted = {"features": features, "target_mean": quantity.mean, "target_scale": quantity.deviation or 1.0}
    if withheld := _withheld(names, summaries, details, None if known.labels else source.targets[0]):
        warn(
            f"{WITHHELD_VALUES} {some(withheld, 12)}. Means, scales and categories are those of the other rows, and a "
            "category that no site named has no input."
        )
    for warning in warnings:
        warn(warning)
    groups = agree_groups((summary.groups for summary in summaries.values()), fold) if source.group else None
    return Agreement.on(known.model_copy(update=fitted), classes=classes, groups=groups)


def _withheld(
    names: dict[str, str],
    summaries: Mapping[str, TableSummary],
    details: Mapping[str, TableDetail],
    quantity: str | None,
) -> list[str]:
    """The columns whose encoding may differ from a simulation's. `quantity` is the target, unless it holds classes."""
    keys = {fold_name(name) for summary in summaries.values() for name, own in summary.columns.items() if own.withheld}
    keys |= {key for detail in details.values() for key in detail.withheld}
    columns = [name for key, name in names.items() if key in keys]
    if quantity is not None and any(summary.target and summary.target.withheld for summary in summaries.values()):
        columns.append(quantity)
    return list(map(quoted, columns))


def same_columns(names: Mapping[str, Iterable[str]]) -> dict[str, str]:
    """The inputs' names as the first site writes them, in the order of their folded ones."""
    columns = {site: {fold_name(name): name for name in own} for site, own in names.items()}
    first = next(iter(columns))
    for site in columns:
        for having, lacking in ((first, site), (site, first)):
            if extra := [name for key, name in columns[having].items() if key not in columns[lacking]]:
                raise SiteError(
                    f"Site {lacking} has no column {quoted(extra[0])}, which site {having} has. "
                    "Add it there, or list it in data.drop."
                )
    return dict(sorted(columns[first].items()))


def _levels(name: str, total: Summary, details: Mapping[str, TableDetail], declared: bool) -> Counter[str]:
    key = fold_name(name)
    if withheld := [site for site, detail in details.items() if key not in detail.levels]:
        raise SiteError(
            f"Column {quoted(name)} has values that occur only once at {some(withheld)}, like names or free text, so "
            "its values were not sent. List it in data.drop, or in data.categorical if they may be disclosed."
        )
    levels = sum((Counter(detail.levels[key]) for detail in details.values()), Counter[str]())
    # What a site withholds of a column's numbers and of its categories need not be the same rows.
    is_whole = not any(key in detail.withheld for detail in details.values())
    if levels.total() > total.rows or (is_whole and levels.total() < total.present):
        raise SiteError(f"The sites' counts of the categories in column {quoted(name)} do not add up to their rows.")
    if not declared and has_units(Summary(total.rows, total.missing, total.numbers, levels=levels)):
        raise SiteError(
            f"Column {quoted(name)} has numbers with units. Take those out, or list it in data.categorical."
        )
    return levels


def most_classes_of(keys: ColumnKeys, targets: list[TargetSummary]) -> int:
    """With more different values than this the target is a quantity. At 0 that is known without seeing them."""
    if keys.task == "regression":
        return 0
    if keys.task or keys.labels or 2 * sum(t.numbers for t in targets) <= sum(t.rows for t in targets):
        return MOST_LABELS
    most = 2 if any(target.has_fractions for target in targets) else MOST_WHOLE_CLASSES
    return most if all(target.distinct <= most for target in targets) else 0


def _labels(
    keys: ColumnKeys, details: Mapping[str, TableDetail], most_classes: int
) -> tuple[list[str], dict[str, int]]:
    (target,) = keys.targets
    written = Counter[str]()
    folded: dict[str, str] = {}
    for site, detail in details.items():
        if detail.labels is None:
            raise SiteError(
                f"The target {quoted(target)} has values that occur only once at {site}, so they were not sent. "
                'Set data.task to "regression", or to "classification" if they may be disclosed.'
            )
        written.update({text: count for text, (count, _) in detail.labels.items()})
        folded |= {text: key for text, (_, key) in detail.labels.items()}
    if most_classes < MOST_LABELS and len({key for key in folded.values() if is_number(key)}) > most_classes:
        return [], {}
    labels, classes = agree_labels(written, folded, None)
    if not 2 <= len(labels) <= MOST_LABELS:
        withheld = any(fold_name(target) in detail.withheld for detail in details.values())
        raise SiteError(
            f"Over all sites the target {quoted(target)} has {counted(len(labels), 'different value')}. "
            f"Classification needs from 2 to {MOST_LABELS:,}.{WITHHELD_LABELS if withheld else ''}"
        )
    return labels, classes

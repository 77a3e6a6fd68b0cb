"""At the coordinator: from the sites' answers about their tables to the encoding that a simulation would fit."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Annotated

from pydantic import Field

from fedkeel.core.phrases import counted, quoted, some
from fedkeel.data.labels import MOST_LABELS, agree_labels
from fedkeel.data.preprocessing import Remarks
from fedkeel.data.sources.table import Table
from fedkeel.data.summary import Summary, combine
from fedkeel.data.tables import agreement as rules
from fedkeel.data.tables.encoding import TableEncoding
from fedkeel.data.tables.format import Format
from fedkeel.data.tables.loading import MOST_INPUTS
from fedkeel.data.words import fold, fold_name, is_number
from fedkeel.transports.sites.data.holding import WITHHELD_LABELS, Ask, GroupNames, Moments, agreed_groups
from fedkeel.transports.sites.messages import Agreement, Nothing, RowForm, SiteError, Tally, Text
from fedkeel.transports.sites.wire import Said

WITHHELD_VALUES = "Values that fewer than a site's min_rows rows have were left out of its summaries of"


class ColumnFacts(Said):
    """What a site tells of one input column.

    Attributes:
        boolean: It has only such words as yes and no in it.
        withheld: The moments leave out the numbers of fewer than `min_rows` rows.
    """

    moments: Moments
    boolean: bool
    withheld: bool


class TargetFacts(Said):
    """For telling a quantity from classes. `distinct` stops counting just above the most that classes could have."""

    training: Moments
    withheld: bool
    rows: Tally
    numbers: Tally
    has_fractions: bool
    distinct: Tally


class Survey(Said):
    columns: Annotated[dict[Text, ColumnFacts], Field(max_length=MOST_INPUTS)]
    target: TargetFacts | None
    groups: GroupNames
    day_first: bool | None
    decimal_by_separator: Annotated[
        dict[Annotated[str, Field(max_length=1)], Annotated[str, Field(pattern="^[.,]$")]], Field(max_length=8)
    ]


class Question(Said):
    levels: list[str]
    labels: bool


class Detail(Said):
    """A site leaves out a column, or the labels, whose values look like names or free text.

    Attributes:
        labels: By spelling, how often it occurs and the label that it stands for.
        withheld: The columns, the target included, with further values that fewer than `min_rows` rows have.
    """

    levels: dict[str, dict[Text, Tally]]
    labels: dict[Text, tuple[Tally, Text]] | None
    withheld: list[Text]


def agree_on_tables(keys: Table, ask: Ask, warn: Callable[[str], None]) -> Agreement:
    surveys, remarks = ask("survey", Nothing(), Survey), Remarks()
    names, declared = _same_columns(surveys), {fold_name(name) for name in keys.categorical}
    facts = [{fold_name(name): own for name, own in survey.columns.items()} for survey in surveys.values()]
    totals = {key: combine(own[key].moments.summary for own in facts) for key in names}
    kinds = {key: "category" if key in declared else rules.kind_of(total) for key, total in totals.items()}
    # Words among numbers may be one site's "yes" for another's 1.
    worded = [k for k in names if kinds[k] == "category" or (totals[k].words and all(f[k].boolean for f in facts))]
    targets = [survey.target for survey in surveys.values() if survey.target is not None]
    most_classes = _most_classes(keys, targets)
    question = Question(levels=worded, labels=keys.labels is None and most_classes > 0)
    details = ask("detail", question, Detail) if worded or question.labels else {}
    for key in worded:
        total = totals[key]
        total.levels = _levels(names[key], total, details, key in declared)
        # Rows whose values were all withheld count for nothing.
        total.rows = total.missing + total.levels.total()
    features = [rules.agree(name, kinds[key], totals[key], key in declared, remarks) for key, name in names.items()]
    if not 0 < (width := sum(feature.width for feature in features)) <= MOST_INPUTS:
        cause = " Sites withhold the values that fewer than their min_rows rows have." if not width else ""
        raise SiteError(
            f"The sites' columns make {width:,} inputs, and a model takes from 1 to {MOST_INPUTS:,}.{cause}"
        )

    labels, classes = _labels(keys, details, most_classes) if question.labels else (list(keys.labels or ()), {})
    standardizes = keys.standardizes(bool(labels))
    quantity = combine(target.training.summary for target in targets) if standardizes else Summary()
    encoding = TableEncoding(
        target=keys.target,
        features=features,
        carried=[*keys.drop, *([keys.client] if keys.client else [])],
        format=_format(keys, surveys),
        labels=labels,
        target_mean=quantity.mean,
        target_scale=quantity.deviation or 1.0,
    )
    if withheld := _withheld(names, surveys, details, None if labels else keys.target):
        warn(
            f"{WITHHELD_VALUES} {some(withheld, 12)}. Means, scales and categories are those of the other rows, and a "
            "category that no site named has no input."
        )
    for warning in remarks.warnings:
        warn(warning)
    return Agreement(
        form=RowForm(x_shape=[width], y_shape=[], highest_label=len(labels) - 1 if labels else None),
        preprocessing=encoding.model_dump_json(),
        classes=classes,
        groups=agreed_groups((survey.groups for survey in surveys.values()), fold) if keys.group else None,
    )


def _withheld(
    names: dict[str, str], surveys: Mapping[str, Survey], details: Mapping[str, Detail], quantity: str | None
) -> list[str]:
    """The columns whose encoding may differ from a simulation's. `quantity` is the target, unless it holds classes."""
    keys = {fold_name(name) for survey in surveys.values() for name, own in survey.columns.items() if own.withheld}
    keys |= {key for detail in details.values() for key in detail.withheld}
    columns = [name for key, name in names.items() if key in keys]
    if quantity is not None and any(survey.target and survey.target.withheld for survey in surveys.values()):
        columns.append(quantity)
    return list(map(quoted, columns))


def _same_columns(surveys: Mapping[str, Survey]) -> dict[str, str]:
    """The inputs' names as the first site writes them, in the order of their folded ones."""
    columns = {site: {fold_name(name): name for name in survey.columns} for site, survey in surveys.items()}
    first = next(iter(columns))
    for site in columns:
        for having, lacking in ((first, site), (site, first)):
            if extra := [name for key, name in columns[having].items() if key not in columns[lacking]]:
                raise SiteError(
                    f"Site {lacking} has no column {quoted(extra[0])}, which site {having} has. "
                    "Add it there, or list it in data.drop."
                )
    return dict(sorted(columns[first].items()))


def _levels(name: str, total: Summary, details: Mapping[str, Detail], declared: bool) -> Counter[str]:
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
    if not declared and rules.has_units(Summary(total.rows, total.missing, total.numbers, levels=levels)):
        raise SiteError(
            f"Column {quoted(name)} has numbers with units. Take those out, or list it in data.categorical."
        )
    return levels


def _most_classes(keys: Table, targets: list[TargetFacts]) -> int:
    """With more different values than this the target is a quantity. At 0 that is known without seeing them."""
    if keys.task == "regression":
        return 0
    if keys.task or keys.labels or 2 * sum(t.numbers for t in targets) <= sum(t.rows for t in targets):
        return MOST_LABELS
    most = 2 if any(target.has_fractions for target in targets) else rules.MOST_WHOLE_CLASSES
    return most if all(target.distinct <= most for target in targets) else 0


def _labels(keys: Table, details: Mapping[str, Detail], most_classes: int) -> tuple[list[str], dict[str, int]]:
    written, folded = Counter[str](), dict[str, str]()
    for site, detail in details.items():
        if detail.labels is None:
            raise SiteError(
                f"The target {quoted(keys.target)} has values that occur only once at {site}, so they were not sent. "
                'Set data.task to "regression", or to "classification" if they may be disclosed.'
            )
        written.update({text: count for text, (count, _) in detail.labels.items()})
        folded |= {text: key for text, (_, key) in detail.labels.items()}
    if most_classes < MOST_LABELS and len({key for key in folded.values() if is_number(key)}) > most_classes:
        return [], {}
    labels, classes = agree_labels(written, folded, None)
    if not 2 <= len(labels) <= MOST_LABELS:
        withheld = any(fold_name(keys.target) in detail.withheld for detail in details.values())
        raise SiteError(
            f"Over all sites the target {quoted(keys.target)} has {counted(len(labels), 'different value')}. "
            f"Classification needs from 2 to {MOST_LABELS:,}.{WITHHELD_LABELS if withheld else ''}"
        )
    return labels, classes


def _format(keys: Table, surveys: Mapping[str, Survey]) -> Format:
    """With the date order and decimal marks that all sites showed, for rows to predict for."""
    orders = {survey.day_first for survey in surveys.values()} - {None}
    marks = {pair for survey in surveys.values() for pair in survey.decimal_by_separator.items()}
    counts = Counter(separator for separator, _ in marks)
    shown = {
        "day_first": orders.pop() if keys.day_first is None and len(orders) == 1 else keys.day_first,
        "decimal_by_separator": {separator: mark for separator, mark in sorted(marks) if counts[separator] == 1},
    }
    return keys.file_format().model_copy(update=shown)

"""A table's preprocessing from its keys alone. Parties tell only what their columns are called."""

from collections.abc import Callable, Iterator, Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from fedkeel.core.arrays import Floats
from fedkeel.core.options import OptionError, nearest
from fedkeel.core.phrases import quoted, some
from fedkeel.data.agreement import Agreement, Ask, GroupNames, Name, Strict, agree_groups
from fedkeel.data.preprocessing import Remarks
from fedkeel.data.tables.agreement import MOST_INPUTS, same_columns
from fedkeel.data.tables.columns import ParsedFile
from fedkeel.data.tables.encoding import TableEncoding, check_cells
from fedkeel.data.tables.features import Feature
from fedkeel.data.tables.format import ColumnKeys
from fedkeel.data.words import TRUTH, fold, fold_name, is_boolean

SCALES_IN_A_RANGE = 4

_LEAST_PART_OF_BOUNDS = 0.05

_ADVICE = (
    "The preprocessing is stated, so list the values of a column of words in data.categories, the range of one of "
    "dates in data.bounds, and a word that means missing in data.missing."
)


class ColumnNames(Strict):
    names: Annotated[list[Name], Field(max_length=MOST_INPUTS)]
    groups: GroupNames


def check_keys(keys: ColumnKeys) -> None:
    """Refuse keys that leave to the rows what the classes or the categories are."""
    if not (keys.labels or keys.label_columns or keys.task == "regression"):
        raise OptionError(
            "data.labels",
            "is required, since the preprocessing is stated and not read off the rows. List each class's values, "
            'as in data.labels = { no = [0], yes = [1, 2] }. For a quantity, set data.task = "regression".',
        )
    listed = set(map(fold_name, keys.categories or ()))
    if unlisted := [name for name in keys.categorical if fold_name(name) not in listed]:
        raise OptionError(
            "data.categories",
            f"should list the values of {some(map(quoted, unlisted))}, since the preprocessing is stated and not read "
            f"off the rows, as in data.categories = {{ {quoted(unlisted[0])} = [1, 2, 3] }}.",
        )


def agree(keys: ColumnKeys, ask: Ask) -> Agreement:
    check_keys(keys)
    told = ask(ColumnNames)
    names = same_columns({site: own.names for site, own in told.items()})
    encoding = TableEncoding.unfitted(keys, keys.format(), list(keys.labels or ()))
    target = fold_name(keys.targets[0]) if keys.standardizes(bool(encoding.labels)) else None
    for key, listed, known in (("bounds", keys.bounds, [*names, target]), ("categories", keys.categories, names)):
        if unknown := [name for name in listed or () if fold_name(name) not in known]:
            close = nearest(unknown[0], names.values())
            raise OptionError(f"data.{key}", f"names the column {quoted(unknown[0])}, which is no input.{close}")
    ranges = keys.ranges()
    dates = {fold_name(name) for name, (low, _) in (keys.bounds or {}).items() if isinstance(low, str)}
    levels = {fold_name(name): values for name, values in (keys.categories or {}).items()}
    features = []
    for key, name in names.items():
        # Whether a column has gaps is a fact about the rows, so each gets an input for them.
        if key in levels:
            features.append(_category(name, list(dict.fromkeys(fold(str(value)) for value in levels[key]))))
        else:
            mean, scale = mean_and_scale(ranges.get(key))
            kind = "date" if key in dates else "number"
            features.append(Feature(name=name, kind=kind, mean=mean, scale=scale, flagged=True))  # type: ignore[arg-type]
    if (width := sum(feature.width for feature in features)) > MOST_INPUTS:
        raise OptionError("data.categories", f"makes {width:,} inputs, and a model takes at most {MOST_INPUTS:,}.")
    mean, scale = mean_and_scale(None if target is None else ranges.get(target))
    encoding = encoding.model_copy(update={"features": features, "target_mean": mean, "target_scale": scale})
    return Agreement.on(encoding, groups=agree_groups((own.groups for own in told.values()), fold))


def mean_and_scale(bounds: tuple[float, float] | None) -> tuple[float, float]:
    if bounds is None:
        return 0.0, 1.0
    low, high = bounds
    return (low + high) / 2, (high - low) / SCALES_IN_A_RANGE


def _category(name: str, levels: list[str]) -> Feature:
    if len(levels) == 2 and is_boolean(levels) and TRUTH[levels[0]] != TRUTH[levels[1]]:
        return Feature(name=name, kind="boolean", mean=0.5, scale=0.5, flagged=True)
    return Feature(name=name, kind="category", levels=levels, flagged=True)


def warnings_on_bounds(keys: ColumnKeys, numbers: Callable[[str], Floats]) -> Iterator[str]:
    """Bounds that are far off give a model inputs that are huge, or all but constant."""
    ranges = keys.ranges()
    for name, given in (keys.bounds or {}).items():
        low, high = ranges[fold_name(name)]
        values = numbers(fold_name(name))
        if not len(values := values[~np.isnan(values)]):
            continue
        if (outside := np.mean((values < low) | (values > high))) > 0.5:
            found = f"{outside:.0%} of them lie outside"
        elif 0 < np.ptp(values) < _LEAST_PART_OF_BOUNDS * (high - low):
            found = f"they fill less than {_LEAST_PART_OF_BOUNDS:.0%} of"
        else:
            continue
        ends = values.min(), values.max()
        least, most = (np.datetime64(int(end), "D") if isinstance(given[0], str) else f"{end:g}" for end in ends)
        yield (
            f"Column {quoted(name)} has values from {least} to {most}, and {found} its data.bounds, {given[0]} to "
            f"{given[1]}. Those set its scale, so the model may learn little. Check the bounds and the column's unit."
        )


def check_columns(features: Sequence[Feature], parts: Sequence[ParsedFile], remarks: Remarks) -> None:
    """Refuse a word among numbers, and warn of categories that are not listed."""
    for feature in features:
        key = fold_name(feature.name)
        known = TRUTH.keys() if feature.kind == "boolean" else {*feature.levels}
        for part in parts:
            if feature.kind in ("number", "date"):
                check_cells(part, key, feature.kind, _ADVICE)
            elif unlisted := sorted({*part.columns[key].keys} - known):
                remarks.warnings.append(
                    f"{part.where}: column {quoted(feature.name)} has {some(map(quoted, unlisted))}, which "
                    "data.categories does not list. The model is told of no category there."
                )

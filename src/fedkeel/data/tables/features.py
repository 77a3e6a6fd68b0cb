"""How a column becomes a model's inputs, given the summary of all clients' training rows."""

from typing import Literal

from pydantic import Field, PositiveFloat

from fedkeel.core.phrases import quoted
from fedkeel.data.agreement import Warn
from fedkeel.data.labels import MOST_WHOLE_CLASSES
from fedkeel.data.preprocessing import Stored
from fedkeel.data.summary import Summary
from fedkeel.data.tables.numbers import has_unit
from fedkeel.data.words import TRUTH, is_boolean
from fedkeel.errors import DataError

MOST_CATEGORIES = 10_000

Kind = Literal["number", "date", "boolean", "category"]


class Feature(Stored):
    """How one column becomes inputs.

    Attributes:
        flagged: Training rows had gaps, so one more input says where the value is missing.
        levels: A category has an input for each of these. All are 0 for any other value.
    """

    name: str
    kind: Kind
    mean: float = 0.0
    scale: PositiveFloat = 1.0
    flagged: bool = False
    levels: list[str] = Field(default=[])

    @property
    def width(self) -> int:
        return (len(self.levels) if self.kind == "category" else 1) + self.flagged


def kind_of(total: Summary, declared: bool) -> Kind:
    """What most of the cells are. Whether words are Boolean shows only in their levels."""
    if declared or 2 * total.measured < total.present:
        return "category"
    return "date" if total.dates > total.numbers else "number"


def needs_levels(kind: Kind, total: Summary, all_boolean: bool) -> bool:
    """Whether the column's values have to be counted. Words among numbers may be one site's "yes" for another's 1."""
    return kind == "category" or (total.words > 0 and all_boolean)


def has_units(total: Summary) -> bool:
    """Whether the words are quantities such as 72 kg, which would be of no use as categories."""
    return len(total.levels) > MOST_WHOLE_CLASSES and _mostly_quantities(total)


def _mostly_quantities(total: Summary) -> bool:
    with_unit = sum(count for level, count in total.levels.items() if has_unit(level))
    return 2 * (with_unit + total.numbers) > total.present


def fit_feature(name: str, kind: Kind, total: Summary, declared: bool, warn: Warn, where: str) -> Feature:
    """A column's encoding. `declared` says that it is listed as categorical, and `where` is who has it."""
    flagged = total.missing > 0
    column = f"Column {quoted(name)}"
    if not total.present:
        warn(f"{column} has no value in any training row, so the model cannot use it.")
        return Feature(name=name, kind="category")
    if not declared and total.levels and is_boolean(total.levels):
        share = sum(TRUTH[level] * count for level, count in total.levels.items()) / total.present
        scale = (share * (1 - share)) ** 0.5
        return Feature(name=name, kind="boolean", mean=share, scale=scale or 1.0, flagged=flagged)
    if kind != "category":
        return Feature(name=name, kind=kind, mean=total.mean, scale=total.deviation or 1.0, flagged=flagged)
    if len(total.levels) > MOST_CATEGORIES:
        raise DataError(
            f"{column} of {where} has {len(total.levels):,} different values, such as "
            f"{quoted(next(iter(total.levels)))}. The limit is {MOST_CATEGORIES:,}, so list it in data.drop."
        )
    if not declared and total.measured:
        warn(
            f"{column} mixes {total.measured:,} numbers or dates with {total.words:,} words, and is read as "
            "categories. List it in data.categorical if that is right, or list the words in data.missing."
        )
    elif not declared and len(total.levels) > 2 and _mostly_quantities(total):
        warn(
            f"{column} has numbers with a unit, such as {quoted(next(filter(has_unit, total.levels)))}, and is read "
            "as categories. Take the units out, or list it in data.categorical if that is right."
        )
    elif not declared and total.present >= 20 and len(total.levels) > 0.9 * total.present:
        warn(
            f"{column} has another word in nearly every row, and is read as {len(total.levels):,} categories. "
            "If it is an id or free text, list it in data.drop."
        )
    # By frequency, so that the model does not depend on how the categories are spelt.
    levels = sorted(total.levels, key=lambda level: (-total.levels[level], level))
    return Feature(name=name, kind="category", levels=levels, flagged=flagged)

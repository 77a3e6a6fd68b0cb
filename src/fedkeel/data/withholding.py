"""What a site leaves out of its summaries, because fewer rows than its `min_rows` are behind it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedkeel.core.arrays import Bools, Floats, Ints
from fedkeel.core.phrases import quoted
from fedkeel.data.examples import NO_TARGET
from fedkeel.data.labels import MOST_WHOLE_CLASSES
from fedkeel.data.summary import Summary
from fedkeel.errors import DataError


class RareValue(DataError):
    """A site holds a label, group or token which it withheld, and which no other site named."""

    def __init__(self, what: str, value: str, min_rows: int) -> None:
        reason = f"Fewer than min_rows ({min_rows}) of this site's rows have it, and no other site named it."
        super().__init__(f"The {what} {quoted(value)} is none of those that were agreed. {reason}")


def with_target(y: Tensor, skipped: Sequence[int] = ()) -> Bools:
    """Which rows have a target in at least one position. `skipped` are further labels that the loss ignores."""
    values = y.reshape(len(y), math.prod(y.shape[1:])).cpu()
    if values.is_floating_point():
        return values.isnan().logical_not_().any(1).numpy()
    return np.asarray(np.isin(values.numpy(), [NO_TARGET, *skipped], invert=True).any(1))


def without_rare(counts: Mapping[str, int], min_rows: int) -> dict[str, int]:
    """The values that enough rows have. The other rows count as the commonest, or the total would give them away."""
    common = {value: count for value, count in counts.items() if count >= min_rows}
    if common:
        common[max(common, key=common.__getitem__)] += sum(counts.values()) - sum(common.values())
    return common


def without_few_numbers(summary: Summary, values: Floats, min_rows: int) -> Summary:
    """A column's summary with no moments from which a few rows' numbers would follow.

    That is so if few rows have a number, and also if all but a few have the same one.
    """
    known = values[~np.isnan(values)]
    if summary.present < min_rows:
        return Summary(summary.rows, missing=summary.rows)
    if len(known) < min_rows:
        return Summary(summary.rows, summary.missing)
    # A value that fills most rows is their median.
    usual = float(np.median(known))
    others = int(np.count_nonzero(known != usual))
    if not 0 < others < min(min_rows, len(known) / 2):
        return summary
    if len(known) - others >= min_rows:
        return replace(summary, mean=usual, squares=0.0)
    return Summary(summary.rows, summary.missing + len(known))


def common_values(rows: NDArray[np.integer], min_rows: int) -> Ints:
    """The values that occur in enough of the rows, `[rows, positions]`."""
    rows = np.sort(rows, axis=1)
    first_in_its_row = np.ones(rows.shape, np.bool_)
    first_in_its_row[:, 1:] = rows[:, 1:] != rows[:, :-1]
    values, counts = np.unique_counts(rows[first_in_its_row])
    return np.asarray(values[counts >= min_rows])


def highest_common(integers: Tensor, min_rows: int) -> int:
    """The highest value that occurs in enough of the rows, `[rows, ...]`, or 0. The maximum may be one row's own."""
    rows = integers.reshape(len(integers), -1).numpy()
    if np.count_nonzero((rows == rows.max()).any(1)) >= min_rows:
        return max(0, int(rows.max()))
    return int(common_values(rows, min_rows).max(initial=0))


def highest_label(labels: Tensor, min_rows: int) -> int:
    """Labels that run from 0 without a gap are classes, and the highest then tells only how many there are."""
    highest = int(labels.max())
    if 0 <= highest < MOST_WHOLE_CLASSES and all((labels == label).any() for label in range(highest)):
        return highest
    return highest_common(labels, min_rows)

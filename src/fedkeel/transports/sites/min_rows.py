"""A site's `min_rows`: what it refuses, and what it leaves out of its answers, because too few rows are behind it."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from fedkeel.core.arrays import Bools, Floats
from fedkeel.core.phrases import counted, quoted
from fedkeel.core.state import State, unnest
from fedkeel.data.examples import NO_TARGET
from fedkeel.data.summary import Summary
from fedkeel.data.tables.agreement import MOST_WHOLE_CLASSES
from fedkeel.transports.sites.messages import Refusal

_COUNTS = "rows", "targets", "labelled", "not_labels"


def with_target(y: Tensor, skipped: Sequence[int] = ()) -> Bools:
    """Which rows have a target in at least one position. `skipped` are further labels that the loss ignores."""
    values = y.reshape(len(y), math.prod(y.shape[1:])).cpu()
    if values.is_floating_point():
        return values.isnan().logical_not_().any(1).numpy()
    return np.asarray(np.isin(values.numpy(), [NO_TARGET, *skipped], invert=True).any(1))


def check_splits(rows: Mapping[str, int], min_rows: int, which: str = "") -> None:
    """Refuse unless each split has enough rows, or none. `rows` counts those of `train`, `validation` and `test`."""
    for split, count in rows.items():
        if 0 < count < min_rows:
            found = counted(count, "training row" if split == "train" else f"{split} row")
            reason = "few rows" if split == "train" else "few held-out rows"
            raise Refusal(reason, f"This site has {found}{which}, and its min_rows is {min_rows}.")


def check_targets(rows: Mapping[str, int], min_rows: int, with_training: bool = True) -> None:
    """As `check_splits`, of the rows with a target. In some runs a refusal may not depend on training targets."""
    checked = {split: count for split, count in rows.items() if split != "train" or with_training}
    check_splits(checked, min_rows, " with a target")


def check_update(steps: int, batch_size: int, steps_per_epoch: int, min_rows: int) -> None:
    """Refuse an update whose batches hold too few rows. Within an epoch, no row is in two batches."""
    if steps < steps_per_epoch and steps * batch_size < min_rows:
        asked = f"{counted(steps, 'step')} of {counted(batch_size, 'row')}"
        raise Refusal("small update", f"An update would come from {asked}, and this site's min_rows is {min_rows}.")


def rare_value(what: str, value: str, min_rows: int) -> Refusal:
    """The refusal of a site that holds a label, group or token which it withheld, and which no other site named."""
    reason = f"Fewer than min_rows ({min_rows}) of this site's rows have it, and no other site named it."
    return Refusal("rare value", f"The {what} {quoted(value)} is none of those that were agreed. {reason}")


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


def highest_common(integers: Tensor, min_rows: int) -> int:
    """The highest value that occurs in enough of the rows, `[rows, ...]`, or 0. The maximum may be one row's own."""
    rows = integers.reshape(len(integers), -1).numpy()
    if np.count_nonzero((rows == rows.max()).any(1)) >= min_rows:
        return max(0, int(rows.max()))
    rows = np.sort(rows, axis=1)
    first_in_its_row = np.ones(rows.shape, np.bool_)
    first_in_its_row[:, 1:] = rows[:, 1:] != rows[:, :-1]
    values, counts = np.unique_counts(rows[first_in_its_row])
    return int(values[counts >= min_rows].max(initial=0))


def highest_label(labels: Tensor, min_rows: int) -> int:
    """Labels that run from 0 without a gap are classes, and the highest then tells only how many there are."""
    highest = int(labels.max())
    if 0 <= highest < MOST_WHOLE_CLASSES and all((labels == label).any() for label in range(highest)):
        return highest
    return highest_common(labels, min_rows)


def without_small_groups(tally: State, min_rows: int, small: Collection[str] = ()) -> State:
    """The sums of a scoring, without those by group of any split in which one rests on too few rows.

    Leaving out that group alone would not do: its sums are the split's less the other groups'. Nor would leaving out
    one rate: a group's false negatives are its errors less its false positives.

    Args:
        small: The splits in which a group has too few rows with a target, which its sums do not show.
    """
    # Rows that are not finite, or whose targets the loss skips, are not scored. So fewer may be left than are held.
    for split in ("validation", "test"):
        totals = {
            measure: math.ceil(sums.sum()) for measure, sums in unnest(tally, split).items() if measure in _COUNTS
        }
        if totals.pop("not_labels", 0):
            del totals["labelled"]
        for count in totals.values():
            check_splits({split: count}, min_rows)
    too_small = {f"{split} by group" for split in small}
    for name, sums in tally.items():
        part = name.partition("/")[0]
        if " by " in part and ((sums[1] > 0) & (sums[1] < min_rows)).any():
            too_small.add(part)
    return State(**{name: sums for name, sums in tally.items() if name.partition("/")[0] not in too_small})


def lacks_groups(tally: State, form: State) -> bool:
    """At the coordinator: whether a site left out the sums by group of a split that it has. `form` has them all."""
    sent, possible = ({name.partition("/")[0] for name in sums} for sums in (tally, form))
    return any(part.partition(" by ")[0] in {"train", *sent} for part in possible - sent if " by " in part)

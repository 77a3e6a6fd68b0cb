"""The requests that a site refuses, and the scores that it leaves out, because of its `min_rows`."""

import math
from collections.abc import Collection, Mapping

from fedkeel.core.phrases import counted
from fedkeel.core.state import State, unnest
from fedkeel.transports.sites.messages import Refusal

_COUNTS = "rows", "targets", "labelled", "not_labels"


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

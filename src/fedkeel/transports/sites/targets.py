"""Holding a site's updates and scores to `min_rows` where a loss or a game's term uses only some of its rows."""

import math
from dataclasses import replace

import numpy as np
from torch import Tensor

from fedkeel.core import streams, trees
from fedkeel.core.arrays import Bools, Ints
from fedkeel.core.messages import ClientStatistics
from fedkeel.core.phrases import counted
from fedkeel.core.problem import Problem
from fedkeel.core.state import State
from fedkeel.core.training import Work
from fedkeel.data.federation import Split
from fedkeel.data.source import Loaded
from fedkeel.data.withholding import with_target
from fedkeel.kernels.batches import Batches
from fedkeel.metrics.held_out import rows_in_a_chunk
from fedkeel.tasks.losses import RowLoss
from fedkeel.tasks.skipped_targets import SkippedLabels
from fedkeel.transports.sites import min_rows
from fedkeel.transports.sites.messages import Refusal

_OUTPUTS_IN_A_CHUNK = 1 << 22


def _skipped_labels(example: Problem, y: Tensor) -> list[int]:
    """Those of `y` that a loss of the user's takes no account of, such as its `ignore_index`."""
    if (problem := example.supervised) is None or isinstance(problem.network.loss, RowLoss):
        return []
    like = problem.train.examples.y
    shape = problem.output_shape
    if shape is None or like.is_floating_point() or not problem.outputs.classifies:
        return []
    skipped = SkippedLabels(problem.network.loss, problem.outputs)
    found = set()
    with streams.global_streams(streams.key(0, "skipped labels")):
        for labels in y.split(max(1, _OUTPUTS_IN_A_CHUNK // math.prod(shape))):
            outputs = problem.model.initial.x.new_zeros(len(labels), *shape)
            found.update(skipped.among(outputs, labels.to(problem.model.device, like.dtype)))
    return sorted(found)


def _with_finite_inputs(split: Split, rows: Ints) -> Ints:
    size = rows_in_a_chunk(split) if split.examples.is_plain else 1
    inputs = (split.examples.take(rows[i : i + size])[0] for i in range(0, len(rows), size))
    return rows[[finite for x in inputs for finite in trees.finite_rows(x).tolist()]]


class Targets:
    """Which of a site's rows have a target that the loss takes account of.

    Rows of which none has one are not too few. Whatever is computed from those rests on all their inputs.

    Args:
        origins: As the site's `LocalData` has them.
        example: The problem on the example batch. Its loss is tried out, so that training's is left alone.

    Attributes:
        cells: As the game on these rows has them, once that is set up.
    """

    def __init__(self, loaded: Loaded, origins: dict[str, Ints], example: Problem, fewest: int) -> None:
        self._splits = loaded.federation.splits
        self._groups = loaded.groups
        self._min_rows = fewest
        self._origins = origins
        self.cells: Ints | None = None
        self._has_target: dict[str, Bools] = {}
        for name, split in self._splits.items():
            y = split.examples.y[split.rows]
            self._has_target[name] = np.zeros(len(split.examples), np.bool_)
            self._has_target[name][split.rows] = with_target(y, _skipped_labels(example, y))

    def _count(self, name: str, rows: Ints) -> int:
        return len(np.unique(self._origins[name][rows[self._has_target[name][rows]]]))

    def counts(self) -> dict[str, int]:
        return {name: self._count(name, split.rows) for name, split in self._splits.items()}

    def are_few(self, rows: Ints) -> bool:
        """Whether some of these training rows have a target, but too few."""
        return 0 < self._count("train", rows) < self._min_rows

    def _smallest(self, name: str, rows: Ints, of: Ints) -> float:
        """How many of these rows have a target, in the group that has fewest but some. A row of group -1 is in none."""
        rows = rows[self._has_target[name][rows] & (of[rows] >= 0)]
        distinct = np.unique(np.stack([of[rows], self._origins[name][rows]]), axis=1)
        return int(np.unique_counts(distinct[0]).counts.min()) if len(rows) else math.inf

    def check_cells(self, rows: Ints, reason: str) -> None:
        """The adversary's part of an operator or update gives each cell's loss or rate over these training rows."""
        if self.cells is not None and (count := self._smallest("train", rows, self.cells)) < self._min_rows:
            found = f"would come from {counted(int(count), 'training row')}"
            raise Refusal(reason, f"A group's term in the game {found}, and this site's min_rows is {self._min_rows}.")

    def check_update(self, work: Work, taken: ClientStatistics, batch_size: int, steps_per_epoch: int) -> None:
        """Refuse an update whose batches held too few rows with a target, in all or in one of the game's cells."""
        train = self._splits["train"]
        steps = max(1, int(taken.steps[0]))
        read = [train.rows]
        if steps < steps_per_epoch:
            # A step may call the operator on several batches and move by just one of them, as extragradient does.
            calls = 1 if self.cells is None else max(1, int(taken.calls[0]) // steps)
            # The batches of a visit's first descent.
            first = replace(work, steps=np.array([steps * calls]), keys=streams.derive(work.keys, 0))
            drawn = Batches(train, first, batch_size, steps_per_epoch * batch_size < len(train.rows))
            batches = [drawn.order[i : i + n] for i, n in zip(drawn.begins[:, 0], drawn.sizes[:, 0], strict=True)]
            read = [np.concatenate(batches[call::calls]) for call in range(calls)]
        for rows in read:
            if self.are_few(rows):
                found = f"{counted(self._count('train', rows), 'row')} with a target"
                reason = f"An update would come from {found}, and this site's min_rows is {self._min_rows}."
                raise Refusal("small update", reason)
            self.check_cells(rows, "small update")

    def screened(self, tally: State) -> State:
        """The sums of a scoring that may be sent. They count a sequence's labelled positions, and this its rows."""
        small = []
        for name, split in self._splits.items():
            rows = np.flatnonzero(self._has_target[name])
            scored = tally.get(f"{name}/rows")
            has_labels = not split.examples.y.is_floating_point()
            # Labels are finite, so rows that were not scored were left out for their inputs.
            if has_labels and scored is not None and scored.sum() < len(split.rows):
                rows = _with_finite_inputs(split, rows)
                min_rows.check_targets({name: self._count(name, rows)}, self._min_rows)
            if (groups := self._groups) is not None:
                of = groups.of_split(name)
                small += [name] if self._smallest(name, rows, of) < self._min_rows else []
        return min_rows.without_small_groups(tally, self._min_rows, small)

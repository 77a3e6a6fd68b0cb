"""The scores of one or more comparisons as a paper has them: a row for each variant, and columns side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fedkeel.core.terminal import harmless
from fedkeel.storage.marks import marked
from fedkeel.studies.measure import Measure
from fedkeel.studies.ranking import aligned, mean_and_std, spread_of
from fedkeel.studies.settings import Settings, in_words


@dataclass(frozen=True)
class Cell:
    """`mark` is the variant's in this column, unless its row's name has that. `diverged` counts seeds."""

    mean: float | None
    std: float | None
    mark: str | None
    diverged: int


@dataclass(frozen=True)
class Grid:
    """`summaries` has that of each column's comparison. A comparison without a sweep is one column of no settings."""

    columns: Sequence[Settings]
    summaries: Sequence[Mapping[str, Any]]

    @property
    def labels(self) -> list[str]:
        return list(self.summaries[0]["variants"])

    @property
    def seeds(self) -> int:
        return len(self.summaries[0]["seeds"])

    def measures(self, column: int) -> list[Measure]:
        summary = self.summaries[column]
        if "metrics" not in summary:
            return [Measure(summary["metric"])]
        return [Measure(key, better) for key, better in summary["metrics"].items()]

    def marks(self, label: str) -> list[str | None]:
        """The different ones that a variant has in the columns."""
        return list(dict.fromkeys(summary["variants"][label]["mark"] for summary in self.summaries))

    def name(self, label: str) -> str:
        first, *others = self.marks(label)
        return label if others else marked(label, first)

    def cell(self, label: str, column: int, measure: Measure) -> Cell:
        variant = self.summaries[column]["variants"][label]
        mean, std = mean_and_std([run["final"].get(measure.key) for run in variant["runs"]])
        return Cell(mean, std, variant["mark"] if self.marks(label)[1:] else None, variant["diverged"])

    def __str__(self) -> str:
        places = [(column, measure) for column in range(len(self.columns)) for measure in self.measures(column)]
        rows = [[key, *(harmless(in_words(self.columns[c][key])) for c, _ in places)] for key in self.columns[0]]
        rows.append(["variant", *(str(measure) for _, measure in places)])
        for label in self.labels:
            rows.append([self.name(label), *(self._text(self.cell(label, *place)) for place in places)])
        return aligned(rows)

    def _text(self, cell: Cell) -> str:
        diverged = f" ({cell.diverged} of {self.seeds} diverged)" if cell.diverged else ""
        return marked(spread_of(cell.mean, cell.std), cell.mark) + diverged

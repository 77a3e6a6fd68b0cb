"""What a run folder says, read without running any code. A damaged file is noted, and the rest is still used."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fedkeel.config.tables import flatten
from fedkeel.core.arrays import Floats
from fedkeel.core.plugin import Description
from fedkeel.errors import RunFolderError
from fedkeel.reports.metrics import CLOCK
from fedkeel.storage.client_table import ClientTable
from fedkeel.storage.marks import marked
from fedkeel.storage.reader import RunReader
from fedkeel.storage.summary import describe_plugins

T = TypeVar("T")


def numbers_in(line: Mapping[str, Any]) -> dict[str, float]:
    return {key: value for key, value in line.items() if type(value) in (int, float) and math.isfinite(value)}


@dataclass(frozen=True)
class Series:
    """A metric's values, in the rounds that have one."""

    rounds: Floats
    values: Floats


class Recorded:
    """`damage` lists what could not be read so far. `mark` is that of its variant, if it is of a comparison."""

    def __init__(self, path: Path, mark: str | None = None) -> None:
        self.path, self.folder = path, RunReader(path)
        self.name = path.name
        self.mark = mark
        self.damage: list[str] = []
        self.summary = self.attempt(self.folder.read_summary) or {}
        self.settings = flatten(self.attempt(self.folder.read_experiment) or {})
        self.series = self._read_series()
        self.rounds = int(self.series["round"].values[-1]) if self.series else 0
        self.status = str(self.summary.get("status", "unknown"))

    def attempt(self, read: Callable[[], T]) -> T | None:
        try:
            return read()
        except RunFolderError as failure:
            self.note(str(failure))
            return None

    def note(self, damage: str) -> None:
        # A page gets passed around, and should not say where on the disk the run lay.
        damage = damage.replace(str(self.path), self.name)
        if damage not in self.damage:
            self.damage.append(damage)

    def _read_series(self) -> dict[str, Series]:
        points: dict[str, list[tuple[float, float]]] = {}
        for line in self._lines():
            for key, value in line.items():
                points.setdefault(key, []).append((line["round"], value))
        return {key: Series(*np.array(pairs, np.float64).T) for key, pairs in points.items()}

    def _lines(self) -> Iterator[dict[str, float]]:
        bad, latest = [], 0.0
        for number, text in enumerate(self.attempt(self.folder.read_metric_lines) or (), 1):
            try:
                line = numbers_in(json.loads(text))
            except (ValueError, AttributeError, OverflowError, RecursionError):
                line = {}
            if line.get("round", 0) > latest:
                latest = line["round"]
                yield line
            else:
                bad.append(number)
        if bad:
            self.note(f"{self.folder.metrics} is corrupt at line {bad[0]:,}. Lines left out: {len(bad):,}.")

    @cached_property
    def clients_table(self) -> ClientTable | None:
        return self.attempt(self.folder.read_clients)

    @cached_property
    def final(self) -> dict[str, Any]:
        """The saved model's scores or, until the run has ended, the latest."""
        return self.summary.get("final") or {key: float(series.values[-1]) for key, series in self.series.items()}

    @cached_property
    def attackers(self) -> frozenset[str]:
        return frozenset((self.summary.get("attack") or {}).get("clients", ()))

    @cached_property
    def plugins(self) -> Description:
        return describe_plugins(self.settings, self.summary)

    def running_total(self, keys: tuple[str, ...], rounds: Floats) -> Floats:
        """The sum of these metrics from the first round up to each of `rounds`. The clock is such a sum already."""
        if keys == CLOCK and "clock" in self.series:
            return np.interp(rounds, self.series["clock"].rounds, self.series["clock"].values)
        total = np.zeros(len(rounds))
        for series in (self.series[key] for key in keys if key in self.series):
            total += np.concatenate([[0], series.values.cumsum()])[np.searchsorted(series.rounds, rounds, "right")]
        return total

    def total(self, *keys: str) -> float:
        return float(self.running_total(keys, np.array([self.rounds]))[0])


Groups = dict[str, list[Recorded]]
"""Runs under the name of their curve. The runs of one group differ only in their seed."""


def with_marks(groups: Groups) -> Groups:
    """Under the names that a reader sees."""
    return {marked(name, runs[0].mark): runs for name, runs in groups.items()}

"""One kind of data, from both ends: what a site tells of its rows, and what the coordinator makes of that."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Generic, Protocol, TypeVar

import numpy as np
from pydantic import Field, model_validator

from fedkeel.core.arrays import Ints
from fedkeel.core.phrases import quoted
from fedkeel.data.federation import Pool
from fedkeel.data.groups import MOST_GROUPS
from fedkeel.data.source import Loaded, Reading, RowSource
from fedkeel.data.summary import Summary
from fedkeel.data.words import in_order
from fedkeel.errors import DataError
from fedkeel.transports.sites.messages import Agreement, SiteError, Tally, Text, Topic
from fedkeel.transports.sites.min_rows import rare_value, with_target
from fedkeel.transports.sites.wire import Said, SaidT

SourceT = TypeVar("SourceT", bound=RowSource)
GroupNames = Annotated[list[Text], Field(max_length=MOST_GROUPS)] | None

UNGROUPED = "(missing)"
WITHHELD_LABELS = (
    " A site does not name a label that fewer of its rows have than its min_rows. List the classes in data.labels, "
    "or ask the sites to lower min_rows."
)


class Ask(Protocol):
    def __call__(self, topic: Topic, question: Said, answer: type[SaidT]) -> dict[str, SaidT]:
        """Every site's answer, by its name."""


class Moments(Said):
    """A `Summary` without its levels, within bounds that keep any sum of them finite."""

    rows: Tally
    missing: Tally
    numbers: Tally
    dates: Tally
    mean: Annotated[float, Field(ge=-1e39, le=1e39)]
    squares: Annotated[float, Field(ge=0, le=1e100)]

    @model_validator(mode="after")
    def _adds_up(self) -> "Moments":
        if self.missing + self.numbers + self.dates > self.rows:
            raise ValueError("it counts more cells than rows")
        return self

    @classmethod
    def of(cls, summary: Summary) -> "Moments":
        return cls(**{key: getattr(summary, key) for key in cls.model_fields})

    @property
    def summary(self) -> Summary:
        return Summary(**self.model_dump())


class Holding(ABC, Generic[SourceT]):
    """A site's rows. Making one reads them.

    If the files name their clients, as they do in a rehearsal, it holds only those under the site's name.
    Its answers name no value that fewer than `min_rows` rows have.
    """

    _split: Loaded
    """Which rows are held out. Making a holding sets it."""

    def __init__(self, source: SourceT, site: str, reading: Reading, min_rows: int) -> None:
        self.source, self.site, self.reading, self.min_rows = source, site, reading, min_rows

    def origins(self) -> dict[str, Ints]:
        """By split, a number for each row of its table. Rows with the same one, as an image's tiles, count once."""
        return {name: np.arange(len(split.examples)) for name, split in self._split.federation.splits.items()}

    def row_counts(self) -> dict[str, int]:
        splits = self._split.federation.splits
        return {name: len(np.unique(origin[splits[name].rows])) for name, origin in self.origins().items()}

    def target_counts(self) -> dict[str, int]:
        """The rows that have a target, as far as that shows without the loss."""
        splits = self._split.federation.splits
        rows = {name: split.rows[with_target(split.examples.y)[split.rows]] for name, split in splits.items()}
        return {name: len(np.unique(origin[rows[name]])) for name, origin in self.origins().items()}

    @abstractmethod
    def survey(self) -> Said: ...

    def detail(self, question: str) -> Said:
        """The answer to a second question, which the surveys have raised."""
        raise NotImplementedError

    @abstractmethod
    def load(self, agreement: Agreement) -> Loaded:
        """A federation of this one client."""

    @classmethod
    @abstractmethod
    def agree(cls, source: SourceT, ask: Ask, warn: Callable[[str], None]) -> Agreement:
        """At the coordinator."""

    def _dealt(self, pool: Pool) -> Loaded:
        """All of a pool as this site's, with the rows held out that a simulation would hold out."""
        test_owner = None if pool.test is None else np.zeros(len(pool.test), np.int64)
        owned = replace(pool, ids=[self.site], owner=np.zeros(len(pool.examples), np.int64), test_owner=test_owner)
        return self.source.deal(owned, self.reading)

    def _common_groups(self, names: Sequence[str], of: Ints) -> list[str]:
        """`of` has the group of each of the site's rows."""
        sizes = zip(names, np.bincount(of, minlength=len(names)), strict=True)
        return [name for name, size in sizes if size >= self.min_rows or (size and name == UNGROUPED)]

    def _check_groups(self, names: Sequence[str], of: Ints, agreed: Sequence[str], key: Callable[[str], str]) -> None:
        known = set(map(key, agreed))
        if strangers := [names[group] for group in np.unique(of) if key(names[group]) not in known]:
            raise rare_value("group", strangers[0], self.min_rows)

    def _own_place(self, ids: Sequence[str]) -> int:
        if len(ids) > 1 and self.site not in ids:
            raise DataError(f"The data names {len(ids):,} clients, and none of them is {quoted(self.site)}.")
        return list(ids).index(self.site) if len(ids) > 1 else 0


def same_at_all(values: dict[str, object], what: str) -> None:
    (first, expected), *others = values.items()
    for site, value in others:
        if value != expected:
            raise SiteError(f"The sites differ in {what}: {first} has {expected}, and {site} has {value}.")


def agreed_groups(names: Iterable[list[str] | None], key: Callable[[str], str]) -> list[str] | None:
    """Names with the same `key` are one group."""
    if None in (lists := list(names)):
        if any(lists):
            raise SiteError("Only some of the sites have groups. Give all of them a group array, or none.")
        return None
    by_key = {key(name): name for own in reversed(lists) for name in own or ()}
    if not by_key:
        raise SiteError("No group has as many rows at any site as that site's min_rows. Merge groups, or do without.")
    last = [by_key.pop(key(UNGROUPED))] if key(UNGROUPED) in by_key else []
    return [*(by_key[each] for each in in_order(by_key)), *last]


def regrouped(own: Sequence[str], of: Ints, agreed: Sequence[str], key: Callable[[str], str]) -> Ints:
    """Each row's position among the agreed groups, from that among the site's own."""
    position = {key(name): i for i, name in enumerate(agreed)}
    return np.array([position.get(key(name), 0) for name in own], np.int64)[of]

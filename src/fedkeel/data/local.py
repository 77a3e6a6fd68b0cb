"""The preprocessing protocol: each party summarises its rows, the summaries are agreed, and each party encodes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Generic, TypeVar, cast

import numpy as np

from fedkeel.core.arrays import Ints
from fedkeel.core.phrases import quoted
from fedkeel.data.agreement import Agreement, AnswerT, Ask, Strict, Warn
from fedkeel.data.examples import Examples
from fedkeel.data.federation import RawData
from fedkeel.data.groups import UNGROUPED, Groups
from fedkeel.data.keeping import kept
from fedkeel.data.preprocessing import Preprocessing, Remarks
from fedkeel.data.source import Loaded, Reading, RowSource
from fedkeel.data.withholding import RareValue, with_target
from fedkeel.errors import DataError

EncodingT = TypeVar("EncodingT", bound=Preprocessing)


class LocalData(ABC, Generic[EncodingT]):
    """The rows that one party holds. There is a subclass for each kind of data, and making one reads the rows.

    A site holds one client's, and its answers name no value that fewer than `min_rows` rows have. A simulation is a
    single party that holds every client's and withholds nothing. Its answers add up the clients' in order, as a
    coordinator would.

    Attributes:
        name: What `agree` calls a simulation in its messages.
        held_out: Who has which rows, and which are held out. Its examples may be placeholders.
        known: The part of the preprocessing that a simulation settles while reading, such as the labels, by which a
            partition may go. A site has None.
        fitted_on: The clients whose training rows a simulation summarises, if not all.
    """

    fits_preprocessing: ClassVar[bool] = True

    name = "the simulation"
    held_out: Loaded
    known: EncodingT | None = None
    fitted_on: Sequence[int] | None = None

    def __init__(self, source: RowSource, reading: Reading, remarks: Remarks | None = None) -> None:
        self.source = source
        self.reading = reading
        self.remarks = remarks or Remarks()
        self.site = reading.site
        self.min_rows = reading.min_rows

    @abstractmethod
    def summarise(self) -> Strict:
        """What the party tells first."""

    def detail(self, question: str) -> Strict:
        """The answer to a further question, in JSON, which the summaries have raised."""
        raise NotImplementedError

    def beyond_set_up(self, question: str) -> list[str]:
        """The columns whose values that question would count, although agreeing on preprocessing has no need to."""
        return []

    @staticmethod
    @abstractmethod
    def agree(source: Any, ask: Ask, warn: Warn, known: EncodingT | None = None) -> Agreement:
        """Fit the preprocessing to the parties' answers. This sees no row, so that a coordinator can run it."""

    @abstractmethod
    def encode(self, agreement: Agreement) -> Loaded:
        """The party's rows as a model takes them."""

    def fit_on(self, clients: Sequence[int]) -> None:
        """Before `load`, leave the other clients' rows out of the statistics. They are still encoded."""
        self.fitted_on = clients

    def load(self) -> Loaded:
        """All three steps in this process, for a simulation."""
        warn = self.remarks.warnings.append
        return self.encode(kept(self.agree(self.source, self._ask, warn, self.known), self.reading.earlier, warn))

    def answer(self, question: str | None) -> Strict:
        """The summary, or the answer to a question. A site holds its own answer to the bounds before sending it."""
        told = self.summarise() if question is None else self.detail(question)
        return told if self.site is None else told.model_validate_json(told.model_dump_json())

    def origins(self) -> dict[str, Ints]:
        """By split, a number for each row of its table. Rows with the same one, as an image's tiles, count once."""
        return {name: np.arange(len(split.examples)) for name, split in self.held_out.federation.splits.items()}

    def row_counts(self, only_with_target: bool = False) -> dict[str, int]:
        """By split. Whether a row has a target is judged without the loss."""
        counts = {}
        for name, origin in self.origins().items():
            split = self.held_out.federation.splits[name]
            rows = split.rows[with_target(split.examples.y)[split.rows]] if only_with_target else split.rows
            counts[name] = len(np.unique(origin[rows]))
        return counts

    def _ask(self, answer: type[AnswerT], question: Strict | None = None) -> dict[str, AnswerT]:
        return {self.name: cast(AnswerT, self.answer(None if question is None else question.model_dump_json()))}

    def _own_client(self, ids: Collection[str]) -> str:
        """Which of the clients in a site's files it is. In a rehearsal, the files hold every site's rows."""
        if len(ids) == 1:
            return next(iter(ids))
        if self.site is None or self.site not in ids:
            raise DataError(f"The data names {len(ids):,} clients, and none of them is {quoted(self.site or '')}.")
        return self.site

    def _hold_out(self, raw: RawData) -> None:
        """Set `held_out`. A site owns all the rows, and holds out those that it would in a simulation."""
        if self.site is not None:
            raw = raw.with_owners([self.site], np.zeros(len(raw.examples) + len(raw.test or ()), np.int64))
        self.held_out = self.source.distribute(raw, self.reading)

    def _encoded(self, examples: Examples, test: Examples | None, encoding: Preprocessing) -> Loaded:
        """`held_out` with these rows in place of its own. `test` is the test set that came with the data."""
        federation = self.held_out.federation.with_examples(examples, test, encoding)
        return replace(self.held_out, federation=federation, remarks=self.remarks)

    def _group_sizes(self, groups: Groups) -> dict[str, int]:
        """How many of the site's own rows each group has. A file may hold other clients' too."""
        of = [groups.of_split(name)[split.rows] for name, split in self.held_out.federation.splits.items()]
        sizes = np.bincount(np.concatenate(of), minlength=len(groups.names))
        return {name: size for name, size in zip(groups.names, sizes.tolist(), strict=True) if size}

    def _common_groups(self) -> list[str] | None:
        """The groups that a site names. A simulation's are those of all clients already."""
        if self.site is None or self.held_out.groups is None:
            return None
        sizes = self._group_sizes(self.held_out.groups)
        return [name for name, size in sizes.items() if size >= self.min_rows or name == UNGROUPED]

    def _agreed_groups(self, agreement: Agreement, key: Callable[[str], str]) -> Groups | None:
        """The rows' groups, numbered as those of all sites. Names with the same `key` are one group."""
        if (own := self.held_out.groups) is None or agreement.groups is None:
            return own
        position = {key(name): i for i, name in enumerate(agreement.groups)}
        if unnamed := [name for name in self._group_sizes(own) if key(name) not in position]:
            raise RareValue("group", unnamed[0], self.min_rows)
        agreed = np.array([position.get(key(name), 0) for name in own.names], np.int64)
        return Groups(agreement.groups, agreed[own.of], None if own.of_test is None else agreed[own.of_test])

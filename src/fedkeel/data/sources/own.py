"""Rows that come from the user's own Python."""

from dataclasses import dataclass, field
from typing import Any

from fedkeel.core import streams
from fedkeel.data import python
from fedkeel.data.federation import RawData
from fedkeel.data.population import Population, panel_of
from fedkeel.data.row_sets import is_one_set
from fedkeel.data.source import Reading, RowSource
from fedkeel.errors import DataError, blame


@dataclass(frozen=True, kw_only=True)
class OwnRows(RowSource):
    """A function that returns `data` or `(data, test)`, where `data` is clients or one set to partition.

    Args:
        args: Keyword arguments for the function.
    """

    reference: str
    args: dict[str, Any] = field(default_factory=dict)

    def read(self, reading: Reading) -> RawData:
        with streams.global_streams(streams.key(reading.seed, "set up")):
            function = reading.code.load(self.reference)
        with blame(DataError, f"{self.reference} failed"), streams.global_streams(streams.key(reading.seed, "data")):
            data, test = function(**self.args), None
        if isinstance(data, tuple) and len(data) == 2 and not is_one_set(data):
            data, test = data
        if not is_one_set(data):
            return _raw_data(data, test, reading)
        raw = python.from_pairs([data], test)
        return RawData(raw.examples, test=raw.test, notes=raw.notes)


@dataclass(frozen=True, kw_only=True)
class GivenRows(RowSource):
    """The objects that were passed to `fedkeel.fit`."""

    clients: Any = field(repr=False)
    test: Any = field(repr=False)
    collate: Any = field(default=None, repr=False)

    def read(self, reading: Reading) -> RawData:
        return _raw_data(self.clients, self.test, reading, self.collate)


def _raw_data(clients: Any, test: Any, reading: Reading, collate: Any = None) -> RawData:
    if not isinstance(clients, Population):
        return python.from_clients(clients, test, collate)
    if collate is not None:
        raise DataError("collate would be ignored: a Population's clients are arrays, whose rows have one shape.")
    return panel_of(clients, test, reading.seed)

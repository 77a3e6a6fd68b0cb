"""The `[data]` table: where rows come from, and how many are held out."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from fedkeel.core.arrays import Floats, Ints
from fedkeel.core.options import IgnoredOption, OptionError, Options, Share
from fedkeel.core.usercode import UserCode
from fedkeel.data.agreement import Agreement, Ask, Warn
from fedkeel.data.examples import check_alike
from fedkeel.data.federation import Federation, RawData, hold_out
from fedkeel.data.groups import Groups
from fedkeel.data.partitions import Iid, Partition
from fedkeel.data.population import OnDemand
from fedkeel.data.preprocessing import Preprocessing, Remarks
from fedkeel.data.row_places import RowPlaces
from fedkeel.data.summary import Summary

if TYPE_CHECKING:
    from fedkeel.data.local import LocalData

DEFAULT_TEST_FRACTION = 0.2
DEFAULT_VALIDATION_FRACTION = 0.1

Profile = dict[str, Summary]
"""One client's inputs in the user's own units, by column."""


@dataclass(frozen=True, kw_only=True)
class Source(Options):
    """Anything that `[data] name` can name."""

    @property
    def is_stated(self) -> bool:
        """Whether its preprocessing comes from the keys alone, and owes nothing to the rows."""
        return False

    def kind(self) -> "type[LocalData[Any]]":
        """The kind of data that sites hold, as far as the keys say: a coordinator sees no file."""
        reason = "a site holds its own tables, images, texts or arrays, or rows from a function of its own"
        raise OptionError(f'data.name = "{self.name}"', f"cannot be used across sites: {reason}.")


@dataclass(frozen=True)
class Reading:
    """What a source may need from the rest of the experiment.

    Attributes:
        site: The site that reads its own rows. A simulation, which reads every client's, has None.
        min_rows: That site's.
        earlier: The preprocessing that a simulation keeps from an earlier run. A site's comes with the agreement.
    """

    seed: int
    code: UserCode
    partition: Partition | None
    site: str | None = None
    min_rows: int = 1
    earlier: Preprocessing | None = None


@dataclass(frozen=True)
class RepeatedId:
    """A column that looks like the id of subjects with several rows, and is not `data.subject`.

    Attributes:
        share: Of the test rows, those whose subject also trains.
        subjects: A number for the subject of each row of `train.examples`.
    """

    column: str
    share: float
    subjects: Ints
    message: str


@dataclass(frozen=True)
class Loaded:
    """A federation, and the defaults that could be settled only once the data had been seen.

    Attributes:
        profile: Describes each client, where the tensors that the model gets would not.
        population: If the clients are made on demand. `federation` is then only their panel.
        is_examined: An earlier run has remarked on these rows and its model, so this one need not.
        repeated_ids: For a simulation's tables without `data.subject`. The likeliest comes first.
        class_counts: At a site, those of all sites' training labels, if they have been agreed.
        gaps: For a simulation's tables, each column's share of gaps at the client with the most, if it has any.
        ranges: Likewise, the lowest and the highest training value of each column of numbers or dates.
        places: For tables.
        test_subjects: With `data.subject`, a number for the subject of each row of the test files.
    """

    federation: Federation
    partition: Partition | None
    test_fraction: float | None
    remarks: Remarks = field(default_factory=Remarks)
    profile: Callable[[], list[Profile]] | None = None
    groups: Groups | None = None
    population: OnDemand | None = None
    is_examined: bool = False
    repeated_ids: Callable[[], list[RepeatedId]] | None = None
    class_counts: Floats | None = None
    gaps: dict[str, float] | None = None
    ranges: dict[str, list[float]] | None = None
    places: RowPlaces | None = None
    test_subjects: Ints | None = None


@dataclass(frozen=True, kw_only=True)
class RowSource(Source):
    """A source of inputs and targets for a model.

    Args:
        test_fraction: The share held out within each client, which keeps at least one row to train on. By default
            0.2, unless the data brings a test set or has a default of its own.
        validation_fraction: Held out likewise, without changing the test rows. It is 0.1 by default if early
            stopping or `lightyear` needs some.
    """

    default_model: ClassVar[dict[str, Any]] = {"name": "mlp"}
    solvable: ClassVar[bool] = False
    """Whether runs with a linear model should report their distance to the exact solution."""

    test_fraction: Share | None = None
    validation_fraction: Share = 0.0

    def model_defaults(self) -> dict[str, Any]:
        return self.default_model

    def read(self, reading: Reading) -> RawData:
        """The rows, ready for a model. A source whose rows need preprocessing overrides `kind` and `open` instead."""
        raise NotImplementedError

    def kind(self) -> "type[LocalData[Any]]":
        from fedkeel.data.arrays import ArrayData

        return ArrayData

    def open(self, reading: Reading) -> "LocalData[Any]":
        """Read the rows of a site or of a simulation, and hold some out."""
        return self.kind()(self, reading)

    def agree(self, ask: Ask, warn: Warn) -> Agreement:
        """Fit the preprocessing at a coordinator."""
        return self.kind().agree(self, ask, warn)

    def load(self, reading: Reading) -> Loaded:
        """Every client's rows, preprocessed, for a simulation."""
        return self.open(reading).load()

    def site_files(self) -> dict[str, dict[str, Path]] | None:
        """Each client's `path` and `test_path`, if the clients have files of their own."""
        return None

    def distribute(self, raw: RawData, reading: Reading) -> Loaded:
        """Give the rows to clients, and hold some out."""
        test_fraction = self.test_fraction
        if raw.test is not None:
            check_alike([raw.examples, raw.test], ["the training set", "the test set"])
            if test_fraction:
                raise IgnoredOption("data.test_fraction", "would be ignored: this data brings its own test set.")
        elif test_fraction is None:
            test_fraction = DEFAULT_TEST_FRACTION
        if (test_fraction or 0) + self.validation_fraction >= 1:
            raise OptionError("data.validation_fraction", "and data.test_fraction leave no rows to train on.")
        partition = reading.partition or (
            Iid(clients=min(Iid.clients, len(raw.examples))) if raw.owner is None else None
        )
        if partition is not None and raw.maker is not None:
            raise OptionError("partition", "deals out rows that are all in memory, and these are made on demand.")
        if partition is not None:
            raw = partition.apply(raw, reading.seed)
        shares = test_fraction or 0, self.validation_fraction, reading.seed
        loaded = Loaded(hold_out(raw, *shares), partition, test_fraction, groups=raw.groups)
        loaded.remarks.notes.extend(raw.notes)
        if raw.maker is None:
            return loaded
        loaded.remarks.notes.append(
            f"Clients are made on demand. What is described or scored by client is a fixed panel of {len(raw.ids):,} "
            f"out of {len(raw.maker.sizes):,}."
        )
        return replace(loaded, population=OnDemand(raw.maker, *shares))


@dataclass(frozen=True, kw_only=True)
class InMemory(RowSource):
    """Rows that have been read already."""

    loaded: Any = field(repr=False)

    def load(self, reading: Reading) -> Loaded:
        loaded: Loaded = self.loaded
        return loaded

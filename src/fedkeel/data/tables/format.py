"""The keys of `[data]` that say how a table is written and what its columns are for."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import date
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import AfterValidator, Field

from fedkeel.core.options import IgnoredOption, OptionError, Options, keys_of
from fedkeel.data.labels import Value
from fedkeel.data.preprocessing import Stored
from fedkeel.data.words import fold_name

MISSING = ("?", "NA", "N/A", "NaN", "null", "#N/A")
SUFFIXES = (".csv", ".tsv", ".tab", ".data", ".parquet", ".pq", ".xlsx", ".xlsm")
_EPOCH = date(1970, 1, 1)
_WIDEST_RANGE = 1e38

Separator = Annotated[str, Field(pattern='^[^"\r\n]$')]
Mark = Literal[".", ","]


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError as failure:
        raise ValueError(failure) from None
    return name


class Format(Stored):
    """How to read a file. What is None is worked out for each file.

    Attributes:
        decimal_by_separator: The mark that training files showed, for a like file that shows none.
    """

    columns: list[str] | None = None
    separator: Separator | None = None
    decimal: Mark | None = None
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    day_first: bool | None = None
    sheet: str | None = None
    missing: list[str] = Field(default=list(MISSING))
    missing_in: dict[str, list[str]] = Field(default={})
    decimal_by_separator: dict[str, str] = Field(default={})

    def as_shown(self, orders: Iterable[bool | None], marks: Iterable[tuple[str, str]]) -> "Format":
        """With the date order, and each separator's decimal mark, where all training files showed the same.

        A single row to predict for may not show them.
        """
        shown = set(orders) - {None}
        day_first = shown.pop() if self.day_first is None and len(shown) == 1 else self.day_first
        pairs = dict.fromkeys(marks)
        counts = Counter(separator for separator, _ in pairs)
        agreed = {separator: mark for separator, mark in pairs if counts[separator] == 1}
        return self.model_copy(update={"day_first": day_first, "decimal_by_separator": agreed})


class TargetColumns:
    """For a class whose `target` is one column, or a list of columns that are each yes or no."""

    # As a real annotation it would become the first field, and the order of a preprocessing's fields is hashed.
    if TYPE_CHECKING:
        target: str | list[str]

    @property
    def targets(self) -> list[str]:
        return [self.target] if isinstance(self.target, str) else self.target

    @property
    def label_columns(self) -> list[str]:
        return [] if isinstance(self.target, str) else self.target


@dataclass(frozen=True, kw_only=True)
class ColumnKeys(TargetColumns, Options):
    """Shared by every source that has named columns.

    Args:
        target: The column to predict, or a list of columns that each hold yes or no. An empty cell or an absent column
            is then a label that was not recorded.
        client: The column that names each row's client. Without it each file is a client, named by its stem, or by
            its folder where stems repeat.
        group: The column of groups that cut across clients, such as the sexes, for scores by group and for games.
        subject: The column that names the person or thing behind a row. It is no input, and one subject's rows are
            never on both sides of a split, whose fractions are then of subjects. Each real site splits its own.
        time: A column of dates or numbers, which is no input. Each client holds out its latest rows for testing, and
            those before them for validation. With `subject`, it holds out the subjects whose first rows are latest.
        task: By default `classification` for words, two values or up to 20 whole numbers, and otherwise
            `regression`. Test files have no say.
        standardize_target: Whether a quantity reaches the model less its mean and divided by its deviation, as it does
            by default. Turn it off for a model or a loss that needs the real values, such as counts.
        labels: Classes and the values of each, as in `{ none = [0], disease = [1, 2] }`. Any other value is an error.
        drop: Columns not to learn from. They need be in only one file, and predictions repeat them.
        categorical: Columns to read as categories, whatever they hold.
        missing: What means missing besides an empty cell, `?`, `NA`, `N/A`, `NaN`, `null` and `#N/A`, in any letter
            case.
        not_missing: Those of the six that are real values, such as `NA` for Namibia.
        missing_in: Further values that mean missing, by column, as in `{ chol = [0] }`.
        stated: Take the preprocessing from `labels`, `bounds` and `categories`, and fit none to the rows. Any other
            column holds numbers, which stay as they are. It is true with `bounds`, `categories` or row-level privacy.
        bounds: The usual range of each column of numbers or dates, as in `{ age = [20, 90] }`. It is scaled to run
            from -2 to 2, and values outside it are kept.
        categories: The values of each column of categories, as in `{ smokes = ["no", "yes"] }`. Any other value is
            read as none of them.
    """

    target: str | list[str]
    client: str | None = None
    group: str | None = None
    subject: str | None = None
    time: str | None = None
    task: Literal["classification", "regression"] | None = None
    standardize_target: bool | None = None
    labels: dict[str, list[Value]] | None = None
    drop: list[str] = field(default_factory=list)
    categorical: list[str] = field(default_factory=list)
    missing: list[Value] = field(default_factory=list)
    not_missing: list[str] = field(default_factory=list)
    missing_in: dict[str, list[Value]] | None = None
    stated: bool | None = None
    bounds: dict[str, Annotated[list[float | str], Field(min_length=2, max_length=2)]] | None = None
    categories: dict[str, Annotated[list[Value], Field(min_length=1)]] | None = None

    @property
    def is_stated(self) -> bool:
        return bool(self.stated or self.bounds or self.categories)

    def ranges(self) -> dict[str, tuple[float, float]]:
        """`bounds` by folded name, with dates in days since 1970."""
        found = {}
        for name, given in (self.bounds or {}).items():
            try:
                low, high = ((date.fromisoformat(end) - _EPOCH).days if isinstance(end, str) else end for end in given)
            except ValueError:
                low = high = 0
            if not 0 < high - low < _WIDEST_RANGE or type(given[0]) is not type(given[1]):
                complaint = 'should be two numbers, or two dates such as "2020-01-31", with the lower first'
                raise OptionError(f"bounds.{name}", f"{complaint}, not {given}.")
            found[fold_name(name)] = float(low), float(high)
        return found

    @property
    def declared(self) -> set[str]:
        """The folded names of the columns that are listed as categorical."""
        return {fold_name(name) for name in (*self.categorical, *(self.categories or ()))}

    @property
    def row_keys(self) -> dict[str, str]:
        """By key, the columns that say whose or when a row is. They are no inputs."""
        named = {"client": self.client, "subject": self.subject, "time": self.time}
        return {key: name for key, name in named.items() if name}

    def standardizes(self, has_classes: bool) -> bool:
        has_classes = has_classes or bool(self.label_columns)
        if has_classes and self.standardize_target is not None:
            raise IgnoredOption(
                "data.standardize_target", 'would be ignored: the target holds classes. Set data.task = "regression".'
            )
        return not has_classes and self.standardize_target is not False

    def _check_label_columns(self) -> None:
        if len(self.targets) < 2 or len(set(map(fold_name, self.targets))) < len(self.targets):
            raise OptionError("target", "should be one column's name, or a list of two or more different ones.")
        if self.task == "regression":
            raise OptionError("task", 'cannot be "regression" with several targets, which each hold yes or no.')
        for key in ("labels", "standardize_target"):
            if getattr(self, key) is not None:
                raise IgnoredOption(key, "would be ignored: each of several targets holds yes or no.")

    def check(self) -> None:
        if not isinstance(self.target, str):
            self._check_label_columns()
        if self.labels is not None and self.task == "regression":
            raise IgnoredOption("labels", 'would be ignored: task is "regression".')
        if self.labels is not None and len(self.labels) < 2:
            raise OptionError("labels", "should name at least two classes, as in { no = [0], yes = [1, 2] }.")
        if needless := [word for word in self.not_missing if fold_name(word) not in map(fold_name, MISSING)]:
            raise OptionError("not_missing", f"lists {needless[0]}, which is none of {', '.join(MISSING)}.")
        if self.group is not None and fold_name(self.group) in map(fold_name, self.targets):
            raise OptionError("group", 'names the target. To train for the worst class, set game.over = "class".')
        if self.stated is False and self.is_stated:
            raise IgnoredOption("bounds" if self.bounds else "categories", "would be ignored: stated is false.")
        if self.is_stated:
            object.__setattr__(self, "stated", True)
        if both := sorted(self.ranges().keys() & self.declared):
            raise OptionError("bounds", f"names the column {both[0]}, which is read as categories.")
        roles: dict[str, str] = {}
        named = {"target": self.targets} | {key: [name] for key, name in self.row_keys.items()}
        # A column that was dropped may be named as the subject or the time later, and is no input either way.
        splitting = {fold_name(name) for name in (self.subject, self.time) if name}
        dropped = [name for name in self.drop if fold_name(name) not in splitting]
        for key, names in (named | {"drop": dropped, "categorical": self.categorical}).items():
            for name in names:
                if (other := roles.setdefault(fold_name(name), key)) != key:
                    raise OptionError(key, f"names the column {name}, and so does {other}. A column has one use.")

    def format(self) -> Format:
        by_column = {fold_name(name): [str(v) for v in values] for name, values in (self.missing_in or {}).items()}
        usual = [word for word in MISSING if fold_name(word) not in map(fold_name, self.not_missing)]
        written = {key: getattr(self, key) for key in keys_of(FileKeys)} if isinstance(self, FileKeys) else {}
        return Format(missing=[*usual, *map(str, self.missing)], missing_in=by_column).model_copy(update=written)


@dataclass(frozen=True, kw_only=True)
class FileKeys(Options):
    """How the files are written. What is not given is worked out for each file.

    Args:
        columns: The names, for files without a header.
        separator: Any one character. Comma, semicolon, tab and bar are found by themselves.
        decimal: The decimal mark, for a column in which numbers such as `1,234` could have either.
        encoding: UTF-8, UTF-16 or UTF-32 with a byte-order mark, and Windows-1252 are found by themselves. Name any
            other, such as `cp1251`.
        day_first: For a column in which dates such as `01/02/2024` could have either order.
        sheet: Needed if several sheets of a workbook hold a table with the target.
    """

    columns: Annotated[list[str], Field(min_length=2)] | None = None
    separator: Separator | None = None
    decimal: Mark | None = None
    encoding: str | None = None
    day_first: bool | None = None
    sheet: str | None = None

    def check(self) -> None:
        if self.columns is not None and len({fold_name(name) for name in self.columns} - {""}) < len(self.columns):
            raise OptionError("columns", "should give each column a name of its own.")
        try:
            _known_encoding(self.encoding or "utf-8")
        except ValueError:
            raise OptionError("encoding", f"cannot be {self.encoding!r}. Try utf-8, cp1252 or cp1251.") from None

"""The keys of `[data]` that say how a table is written and what its columns are for."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from fedkeel.core.options import OptionError, Options
from fedkeel.data.labels import Value
from fedkeel.data.preprocessing import Stored
from fedkeel.data.words import fold_name

MISSING = ("?", "NA", "N/A", "NaN", "null", "#N/A")
SUFFIXES = (".csv", ".tsv", ".tab", ".data", ".parquet", ".pq", ".xlsx", ".xlsm")


class Format(Stored):
    """How to read a file. What is None is worked out for each file.

    Attributes:
        decimal_by_separator: The mark that training files showed, for a like file that shows none.
    """

    columns: list[str] | None = None
    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    day_first: bool | None = None
    sheet: str | None = None
    missing: list[str] = Field(default=list(MISSING))
    missing_in: dict[str, list[str]] = Field(default={})
    decimal_by_separator: dict[str, str] = Field(default={})


@dataclass(frozen=True, kw_only=True)
class ColumnKeys(Options):
    """Shared by every source that has named columns."""

    target: str
    client: str | None = None
    group: str | None = None
    task: Literal["classification", "regression"] | None = None
    labels: dict[str, list[Value]] | None = None
    drop: list[str] = field(default_factory=list)
    categorical: list[str] = field(default_factory=list)
    missing: list[Value] = field(default_factory=list)
    not_missing: list[str] = field(default_factory=list)
    missing_in: dict[str, list[Value]] | None = None

    def check(self) -> None:
        if self.labels is not None and self.task == "regression":
            raise OptionError("labels", 'would be ignored: task is "regression".')
        if self.labels is not None and len(self.labels) < 2:
            raise OptionError("labels", "should name at least two classes, as in { no = [0], yes = [1, 2] }.")
        if needless := [word for word in self.not_missing if fold_name(word) not in map(fold_name, MISSING)]:
            raise OptionError("not_missing", f"lists {needless[0]}, which is none of {', '.join(MISSING)}.")
        if self.group is not None and fold_name(self.group) == fold_name(self.target):
            raise OptionError("group", 'names the target. To train for the worst class, set game.over = "class".')
        roles: dict[str, str] = {}
        named = {"target": [self.target], "client": [self.client] if self.client else []}
        for key, names in (named | {"drop": self.drop, "categorical": self.categorical}).items():
            for name in names:
                if (other := roles.setdefault(fold_name(name), key)) != key:
                    raise OptionError(key, f"names the column {name}, and so does {other}. A column has one use.")

    def format(self) -> Format:
        by_column = {fold_name(name): [str(v) for v in values] for name, values in (self.missing_in or {}).items()}
        usual = [word for word in MISSING if fold_name(word) not in map(fold_name, self.not_missing)]
        return Format(missing=[*usual, *map(str, self.missing)], missing_in=by_column)


@dataclass(frozen=True, kw_only=True)
class FileKeys(Options):
    columns: Annotated[list[str], Field(min_length=2)] | None = None
    separator: Annotated[str, Field(pattern='^[^"\r\n]$')] | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    day_first: bool | None = None
    sheet: str | None = None

    def check(self) -> None:
        if self.columns is not None and len({fold_name(name) for name in self.columns} - {""}) < len(self.columns):
            raise OptionError("columns", "should give each column a name of its own.")
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise OptionError("encoding", f"cannot be {self.encoding!r}. Try utf-8, cp1252 or cp1251.") from None

"""Frozen dataclasses as configuration: the fields of a class are the keys of its table."""

import dataclasses
import difflib
import itertools
import re
import reprlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar, get_args, get_origin, get_type_hints

import numpy as np
from pydantic import ConfigDict, Field, Strict, TypeAdapter, ValidationError

from fedkeel.errors import ExperimentError

Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, lt=1)]
Ratio = Annotated[float, Field(gt=0, le=1)]
Count = Annotated[int, Field(ge=1, le=10**9)]
Steps = Annotated[int, Field(ge=1, le=10**6)]
Whole = Annotated[int, Field(ge=0, le=10**9)]
File = Annotated[Path, Strict(False)]

_STRICT = ConfigDict(strict=True, allow_inf_nan=False, arbitrary_types_allowed=True)


class OptionError(ExperimentError):
    """A complaint about one setting. Programs go by its class and its `key`, and never by its words.

    Args:
        setting: As the message shows it: a dotted key, which may number an item of a list or quote its value.
    """

    def __init__(self, setting: str, complaint: str) -> None:
        super().__init__(f"{setting} {complaint}")
        self.setting = setting
        self.complaint = complaint

    @property
    def key(self) -> str:
        """The dotted key alone."""
        return re.split(r"[ \[]", self.setting)[0]

    def within(self, table: str) -> "OptionError":
        """The same complaint with the table named, which the class that raised it does not know."""
        return type(self)(dotted(table, self.setting), self.complaint)

    def __reduce__(self) -> tuple[Any, ...]:
        """To cross between processes, an exception is rebuilt from these."""
        return type(self), (self.setting, self.complaint)


class IgnoredOption(OptionError):
    """A setting that would have no effect, so that removing it changes nothing."""


def incompatible(setting: str, other: str, reason: str) -> OptionError:
    return OptionError(setting, f"cannot be used with {other}: {reason}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Checks every field against its annotation. Subclasses add rules between fields in `check`."""

    name: ClassVar[str] = ""
    """What an experiment file calls this class, if it is one of several choices."""

    def __post_init__(self) -> None:
        for key, (hint, adapter) in _fields(type(self)).items():  # type: ignore[arg-type]
            object.__setattr__(self, key, _checked(key, getattr(self, key), hint, adapter))
        self.check()

    def check(self) -> None:
        """Raise `OptionError` for a combination of values that cannot be."""


OptionsT = TypeVar("OptionsT", bound=Options)


@cache
def _fields(kind: type[Options]) -> dict[str, tuple[Any, TypeAdapter[Any]]]:
    hints = get_type_hints(kind, include_extras=True)
    names = [field.name for field in dataclasses.fields(kind)]
    # A nested table checks itself when it is built.
    return {
        name: (hints[name], TypeAdapter(list[Any] if _nested(hints[name]) else hints[name], config=_STRICT))
        for name in names
    }


def _nested(hint: Any) -> type[Options] | None:
    """The class of the items, if `hint` is a list of tables."""
    item = get_args(hint)[0] if get_origin(hint) is list else None
    return item if isinstance(item, type) and issubclass(item, Options) else None


def _checked(key: str, value: Any, hint: Any, adapter: TypeAdapter[Any]) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, tuple) and get_origin(hint) is not tuple and hint is not Any:
        value = list(value)
    try:
        value = adapter.validate_python(value)
    except ValidationError as failure:
        first, *others = failure.errors()
        expected = re.sub(r"^(\w+ (?=should)|Value error, )", "", first["msg"])
        if first["type"] == "bool_type" and [other["type"] for other in others] == ["literal_error"]:
            first = others[0]
            expected = f"should be true, false or {first['ctx']['expected']}"
        choices = list(first.get("ctx", {}).get("expected", "").split("'")[1::2])
        raise OptionError(key, f"{expected}, not {reprlib.repr(value)}.{nearest(first['input'], choices)}") from None
    if kind := _nested(hint):
        return [
            item if isinstance(item, kind) else build(kind, item, f"{key}[{position}]")
            for position, item in enumerate(value, 1)
        ]
    return value


def keys_of(kind: type[Options]) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def defaults_of(options: Options) -> dict[str, Any]:
    fields = dataclasses.fields(options)
    made = {field.name: field.default_factory() for field in fields if callable(field.default_factory)}
    return {field.name: field.default for field in fields if field.default is not dataclasses.MISSING} | made


def nearest(word: object, choices: Collection[str]) -> str:
    """A sentence that suggests the closest choice, or nothing if none is close."""
    typed = str(word).lower()[:100]
    lowered = {choice.lower(): choice for choice in reversed(list(choices))}
    ranked = difflib.get_close_matches(typed, lowered, n=10, cutoff=0.4)
    close = next((choice for choice in ranked if _is_close(typed, choice)), None)
    return "" if close is None else f" Did you mean {lowered[close]}?"


def _is_close(typed: str, choice: str) -> bool:
    """Whether a few slips of the hand lie between them, or one is the start or some of the words of the other."""
    short, long = sorted((typed, choice), key=len)
    words = [set(re.split(r"[\W_]+", each)) for each in (short, long)]
    if len(short) >= 3 and 2 * len(short) >= len(long) and (long.startswith(short) or words[0] <= words[1]):
        return True
    # What two keys share as a whole word, such as their table, makes the rest no more alike.
    shared = sum(len(word) + 1 for word in words[0] & words[1])
    length = len(long) - shared
    return _slips(short, long) <= max(1, length // 3 - (length == 6)) and (length > 2 or {*short} <= {*long})


def _slips(one: str, other: str) -> int:
    """The fewest letters to add, drop, change or swap with a neighbour."""
    table = [[max(i, j) for j in range(len(other) + 1)] for i in range(len(one) + 1)]
    for (i, a), (j, b) in itertools.product(enumerate(one), enumerate(other)):
        swapped = [table[i - 1][j - 1] + 1] if i and j and (a, b) == (other[j - 1], one[i - 1]) else []
        table[i + 1][j + 1] = min(table[i][j] + (a != b), table[i][j + 1] + 1, table[i + 1][j] + 1, *swapped)
    return table[-1][-1]


def dotted(table: str, key: str) -> str:
    return f"{table}.{key}" if table else key


def refuse_unknown(given: Collection[str], known: Collection[str], table: str, owner: str = "") -> None:
    for key in given:
        if key not in known:
            valid = f"Valid keys: {', '.join(known)}." if known else "It takes none."
            complaint = f"is not a key of {owner}." if owner else "is not a known key."
            raise OptionError(dotted(table, key), f"{complaint}{nearest(key, known)} {valid}")


def build(kind: type[OptionsT], values: Any, table: str, folder: Path | None = None) -> OptionsT:
    """An instance from the table called `table`, with its paths made absolute from `folder`."""
    if not isinstance(values, Mapping):
        raise OptionError(table, f"should be a table, not {reprlib.repr(values)}.")
    refuse_unknown(values, keys_of(kind), table, kind.name)
    for field in dataclasses.fields(kind):
        if field.default is field.default_factory is dataclasses.MISSING and field.name not in values:
            raise OptionError(dotted(table, field.name), "is required.")
    try:
        built = kind(**values)
    except OptionError as failure:
        raise failure.within(table) from None
    for key in keys_of(kind):
        if folder is not None and isinstance(path := getattr(built, key), Path):
            object.__setattr__(built, key, absolute(path, dotted(table, key), folder))
    return built


def absolute(path: str | Path, key: str, folder: Path) -> Path:
    """The file that `key` names, starting from `folder`. It need not exist."""
    try:
        found = (folder / Path(path).expanduser()).resolve()
        # Only asking for it shows that a name is too long.
        with suppress(PermissionError):
            found.exists()
    except (OSError, RuntimeError, ValueError) as failure:
        reason = failure.strerror if isinstance(failure, OSError) else str(failure).rstrip(".")
        raise OptionError(key, f"cannot be the path {reprlib.repr(str(path))}: {reason}.") from None
    return found


def as_table(options: Options) -> dict[str, Any]:
    """The inverse of `build`. TOML has no null, so a key that is unset is left out."""

    def plain(value: Any) -> Any:
        if isinstance(value, Options):
            return as_table(value)
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return str(value) if isinstance(value, Path) else value

    values = {key: getattr(options, key) for key in keys_of(type(options))}
    return {key: plain(value) for key, value in values.items() if value is not None}

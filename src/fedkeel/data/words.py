"""When two spellings are one column name, category or label."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from fedkeel.core.arrays import Ints
from fedkeel.data.files import natural

TRUTH = {"0": 0.0, "false": 0.0, "no": 0.0, "n": 0.0, "f": 0.0, "1": 1.0, "true": 1.0, "yes": 1.0, "y": 1.0, "t": 1.0}

_NUMBER = re.compile(r"[+-]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)")
_EXPONENT_FORM = re.compile(r"[+-]?[0-9]\.[0-9]+e[+-]?[0-9]{1,3}")
_WITH_DECIMALS = re.compile(r"[0-9]+\.[0-9]+")
_INVISIBLE = dict.fromkeys(map(ord, "\0\ufeff\u200b"))


def fold_name(text: str) -> str:
    """Without letter case, padding, or the differences between Unicode's ways to write one letter."""
    return " ".join(unicodedata.normalize("NFKC", text).translate(_INVISIBLE).casefold().split())


def fold(text: str) -> str:
    """Also without a closing full stop, and with 1.0 as 1. A code such as 007 or 1e5 stays as it is."""
    text = fold_name(text)
    if (_NUMBER.fullmatch(text) and "." in text) or _EXPONENT_FORM.fullmatch(text):
        return spell(float(text))
    return text.removesuffix(".") or text


def is_code(text: str) -> bool:
    """Whether it is written like 250.10, and so may be a name whose last zero matters."""
    return _WITH_DECIMALS.fullmatch(text) is not None


def alike_codes(texts: Iterable[str]) -> list[list[str]]:
    """Groups such as 250.1 and 250.10, which are one number but may be different names."""
    groups = defaultdict(set)
    for text in filter(is_code, texts):
        groups[fold(text)].add(text)
    return [sorted(group) for group in groups.values() if len(group) > 1]


def distinct_codes(texts: Iterable[str]) -> set[str]:
    """Those of one file's `texts` that stand as written. A file writes a number in one way, so 1.1 and 1.10 are two."""
    return {text for group in alike_codes(texts) for text in group if not float(text).is_integer()}


def spell(number: float) -> str:
    return str(int(number)) if number.is_integer() and abs(number) < 1e16 else repr(number)


def is_number(key: str) -> bool:
    return _NUMBER.fullmatch(key) is not None


def is_boolean(keys: Collection[str]) -> bool:
    """T and F count only as a pair, because F alone is more often a sex, and N with T a tumour's stage."""
    letters = {key for key in keys if key in ("t", "f", "y", "n")}
    plain = letters <= {"y", "n"} or letters == {"t", "f"}
    return plain and all(key in TRUTH for key in keys)


def in_order(keys: Iterable[str]) -> list[str]:
    """Numbers by their value, and then words."""
    return sorted(keys, key=lambda key: (0, float(key), natural(key)) if is_number(key) else (1, 0.0, natural(key)))


def positions_in(names: Sequence[str], values: Iterable[str]) -> Ints:
    """Each value's position among the names, or -1."""
    position = {name: i for i, name in enumerate(names)}
    return np.array([position.get(value, -1) for value in values], np.int64)

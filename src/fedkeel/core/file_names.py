"""Names of the user's that become names of files, by rules that hold on Linux, macOS and Windows alike.

Folders are copied between systems, so the rules do not depend on the one that is running.
"""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from urllib.parse import quote, unquote

LONGEST = 255
"""In bytes of UTF-8."""

_LONGEST_DEFAULT = 200
_FORBIDDEN = re.compile(r'[<>:"/\\|?*\x00-\x1f\ud800-\udfff]')
# Whatever ending follows.
_DEVICE = re.compile(r"(CON|PRN|AUX|NUL|CONIN\$|CONOUT\$|(COM|LPT)[0-9¹²³]) *(\.|$)", re.IGNORECASE)


def size(name: str) -> int:
    return len(name.encode(errors="surrogatepass"))


def on_disk(name: str) -> str:
    """What to put in a path so that the file has this name in UTF-8, whatever the locale's encoding."""
    return os.fsdecode(name.encode(errors="surrogateescape"))


def from_disk(name: str) -> str:
    """The reverse. A name that is not UTF-8 stays as the locale reads it."""
    try:
        return os.fsencode(name).decode()
    except UnicodeError:
        return name


def folded(name: str) -> str:
    """Two names that agree in this may be one file: they differ only in case, or in how accents are composed."""
    # Windows compares capitals, which makes one letter of i and the dotless i. macOS folds case.
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", name).upper().casefold())


def first_clash(names: Iterable[str]) -> tuple[str, str] | None:
    seen: dict[str, str] = {}
    for name in names:
        if (key := folded(name)) in seen:
            return seen[key], name
        seen[key] = name
    return None


def obstacle(name: str) -> str | None:
    """Why some system would not take this as the name of a file or folder, or would change it."""
    if found := _FORBIDDEN.search(name):
        return f"a file's name cannot have {found[0]!r}"
    if not name or name.endswith((".", " ")):
        return "a file's name cannot be empty, or end in a dot or a space"
    if found := _DEVICE.match(name):
        return f"Windows keeps {found[1].upper()} for a device"
    return f"it is too long, at {size(name)} bytes of the {LONGEST} allowed" if size(name) > LONGEST else None


def usable(name: str) -> str:
    """The nearest name without an obstacle, with room for an ending. It is for defaults, and cannot be read back."""
    name = _FORBIDDEN.sub("-", name).encode()[:_LONGEST_DEFAULT].decode(errors="ignore").rstrip(". ") or "-"
    return f"_{name}" if _DEVICE.match(name) else name


def stems(names: Collection[str]) -> dict[str, str]:
    """For each name the start of a file's, which no other shares on any system, and from which `name_of` gets it back.

    Punctuation is percent-encoded. So are capitals and letters beyond ASCII, but only where they have to be.
    """
    plain = {name: _encoded(name, strictly=False) for name in names}
    uses = Counter(map(folded, plain.values()))
    return {
        name: stem if uses[folded(stem)] == 1 and unicodedata.is_normalized("NFC", stem) else _encoded(name, True)
        for name, stem in plain.items()
    }


def name_of(stem: str) -> str:
    # Some of Apple's file systems give names back with their accents split off.
    return unquote(unicodedata.normalize("NFC", from_disk(stem)))


def _encoded(name: str, strictly: bool) -> str:
    def spelt(letter: str) -> str:
        if letter.isalpha() and not (strictly and (letter.isupper() or not letter.isascii())):
            return letter
        return _percent(letter) if letter.isalpha() else quote(letter, safe=" ", errors="surrogatepass")

    stem = "".join(map(spelt, name))
    return _percent(stem[0]) + stem[1:] if stem.startswith(".") or _DEVICE.match(stem) else stem


def _percent(letter: str) -> str:
    return "".join(f"%{byte:02X}" for byte in letter.encode())

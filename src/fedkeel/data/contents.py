"""What a file holds as bytes, text or JSON, within limits on its size."""

import gzip
import json
import math
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from fedkeel.errors import DataError, blame

GIB = 1 << 30
LARGEST_TEXT = 4 * GIB
LARGEST_JSON = 2 * GIB

_USUAL_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]

_BEST_DEFLATE = 1032
"""No deflated stream unpacks to more than this many times its size."""


@dataclass(frozen=True)
class Unpacking:
    """How many bytes a compressed file may turn into: `ratio` times its own, but at least `free` and at most `most`."""

    free: int
    ratio: int
    most: int

    def allowed(self, packed: int) -> int:
        return min(self.most, max(self.free, self.ratio * packed))

    def check(self, path: Path, packed: int, unpacked: int) -> None:
        if unpacked > self.most:
            raise DataError(f"{path} unpacks to more than the limit of {self.most / GIB:g} GiB. Split it.")
        if unpacked > self.allowed(packed):
            raise DataError(
                f"{path} unpacks to over {self.ratio:,} times its size, which is the limit. "
                "If it is sound, save it without compression, or a table as CSV."
            )


_GZIP = Unpacking(free=256 << 20, ratio=200, most=2 * GIB)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as failure:
        raise DataError(f"Cannot read {path}: {failure.strerror or failure}.") from None


def size_of(path: Path, limit: int) -> int:
    with reading(path):
        size = path.stat().st_size
        # Reading a pipe or a device might never end.
        if not path.is_file():
            raise DataError(f"{path} is not a file.")
    if size > limit:
        raise DataError(f"{path} is over the limit of {limit / GIB:g} GiB for a file of its kind. Split it.")
    return size


@contextmanager
def opened(path: Path, limit: int) -> Iterator[BinaryIO]:
    size_of(path, limit)
    with reading(path), path.open("rb") as file:
        yield file


def read_bytes(path: Path) -> bytes:
    """Unpacked, if the name ends in .gz."""
    with opened(path, _GZIP.most) as file:
        if path.suffix != ".gz":
            return file.read()
        packed = path.stat().st_size
        unpacked = 0
        blocks = []
        with blame(DataError, f"{path} is not a whole gzip file"), gzip.open(file) as stream:
            while block := stream.read(1 << 22):
                _GZIP.check(path, packed, unpacked := unpacked + len(block))
                blocks.append(block)
    return b"".join(blocks)


def check_members(path: Path, members: Iterable[zipfile.ZipInfo], limits: Unpacking) -> None:
    """A zip file only declares its members' sizes. Python holds stored and deflated ones to that, and no others."""
    packed, unpacked = size_of(path, limits.most), 0
    for member in members:
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise DataError(f"{path} is damaged, or compressed by another method than Deflate. Save it again.")
        unpacked += member.file_size
    if unpacked > _BEST_DEFLATE * packed:
        raise DataError(f"{path} is damaged: its {packed:,} bytes cannot hold the {unpacked:,} that it declares.")
    limits.check(path, packed, unpacked)


def read_text(path: Path, encoding: str | None = None, limit: int = LARGEST_TEXT) -> tuple[str, str]:
    """The text, and the encoding that it was in."""
    from charset_normalizer import from_bytes

    with opened(path, limit) as file:
        content = file.read()
    if encoding is not None:
        try:
            return content.decode(encoding).removeprefix("\ufeff"), encoding
        except UnicodeError as failure:
            raise DataError(f"{path} is not {encoding}, as data.encoding says: {failure}.") from None
    # Judging by how plausible the letters are misreads short files and tables of numbers. With a sample of one byte and
    # no threshold there is nothing to judge: a byte-order mark decides, or else the first encoding that fits.
    match = from_bytes(
        content, cp_isolation=_USUAL_ENCODINGS, steps=1, chunk_size=1, threshold=math.inf, preemptive_behaviour=False
    ).best()
    text = "" if match is None else str(match)
    if match is None or 10 * text.count("\0", 0, 4000) > min(len(text), 4000):
        raise DataError(f"{path} does not look like text. If it is, save it as UTF-8 or name its data.encoding.")
    return text, match.encoding


def with_unix_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path, limit=LARGEST_JSON)[0])
    except RecursionError:
        raise DataError(f"{path} is nested too deeply to be data.") from None
    except ValueError as failure:
        raise DataError(f"{path} is not valid JSON: {failure}.") from None

"""Finding a published data set's files in a folder, or fetching them once into the user's cache."""

import sys
from dataclasses import dataclass
from pathlib import Path

from fedkeel.core.cache import cache_folder
from fedkeel.errors import DataError


@dataclass(frozen=True)
class Published:
    """Files under one address, with the MD5 sums that their publishers give."""

    address: str
    checksums: dict[str, str]


def fetch(name: str, published: Published) -> Path:
    """The folder that holds the files, after downloading any that are missing or fail their checksum."""
    import pooch

    folder = cache_folder() / name
    pooch.get_logger().setLevel("WARNING")
    for file, checksum in published.checksums.items():
        address = published.address + file
        if not (folder / file).exists():
            print(f"Downloading {address} to {folder}", file=sys.stderr)
        advice = f"Put the files in a folder yourself and name it in data.path: {', '.join(published.checksums)}."
        try:
            pooch.retrieve(address, f"md5:{checksum}", fname=file, path=folder)
        except OSError as failure:
            raise DataError(f"Could not download {address} ({type(failure).__name__}). {advice}") from None
        except ValueError:
            raise DataError(f"{address} does not match its published checksum, and was discarded. {advice}") from None
    return folder


def find(folder: Path, *names: str) -> Path:
    """The first of several spellings of one file that is in `folder`."""
    if not folder.is_dir():
        raise DataError(f"data.path is {folder}, which is not a folder.")
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise DataError(f"{folder} holds no file called {' or '.join(names)}.")

"""The sites' public keys: a folder with a file NAME.pub for each."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_ssh_public_key

from fedkeel.core import file_names
from fedkeel.deployment.programs import DeploymentError
from fedkeel.transports.sites.signatures import PublicKey


def read_public_key(path: Path) -> PublicKey:
    try:
        # An editor or a mail program may have put a byte-order mark or empty lines around it.
        key = load_ssh_public_key(path.read_bytes().removeprefix(b"\xef\xbb\xbf").strip())
    except OSError as failure:
        raise DeploymentError(f"Cannot read {path}: {failure.strerror}.") from None
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, PublicKey):
        raise DeploymentError(f"{path} is not a public key from fedkeel deploy key. Ask for the file again.")
    return key


class RosterFolder(Mapping[str, PublicKey]):
    """It reads the folder at each use, so keys that arrive later need no restart. A missing folder is empty."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def files(self) -> dict[str, Path]:
        # No site's name begins with a dot, but macOS adds such files to an archive.
        paths = sorted(path for path in self.path.glob("*.pub") if not path.name.startswith("."))
        return {file_names.from_disk(path.stem): path for path in paths}

    def __getitem__(self, site: str) -> PublicKey:
        return read_public_key(self.files()[site])

    def __contains__(self, site: object) -> bool:
        return site in self.files()

    def __iter__(self) -> Iterator[str]:
        return iter(self.files())

    def __len__(self) -> int:
        return len(self.files())

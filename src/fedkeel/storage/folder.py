"""The files of a run folder, and writing them so that a crash or a full disk spoils none."""

import hashlib
import json
import math
import os
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import tomli_w
from filelock import FileLock, Timeout
from torch import Tensor

from fedkeel.core import file_names
from fedkeel.core.phrases import quoted
from fedkeel.data.preprocessing import Preprocessing
from fedkeel.errors import ExperimentError, RunFolderError
from fedkeel.storage.schema import check_history, check_summary, parse_preprocessing

FORMAT = 1
_PARTIAL = ".partial"


def strict(value: Any) -> Any:
    """The value with None for every NaN or infinity, which JSON does not have."""
    if isinstance(value, Mapping):
        return {key: strict(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """After the block, or a crash during it, the file has either all of its old content or all of the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}{_PARTIAL}")
    if file_names.size(partial.name) > file_names.LONGEST:
        partial = path.with_name(f".{hashlib.sha256(os.fsencode(path.name)).hexdigest()}{_PARTIAL}")
    try:
        yield partial
        with partial.open("ab") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes) -> None:
    with _replacing(path) as partial:
        partial.write_bytes(content)


def write_tensors(path: Path, tensors: dict[str, Tensor], secret: bool = False) -> None:
    """Straight from their own memory, so that a large model is not copied."""
    with _replacing(path) as partial:
        partial.unlink(missing_ok=True)
        partial.touch(0o600 if secret else 0o666)
        # The library makes a file that only its owner can read.
        mode = partial.stat().st_mode
        try:
            safetensors.torch.save_file(tensors, partial)
        except safetensors.SafetensorError as failure:
            raise OSError(None, str(failure), path) from None
        partial.chmod(mode)


def experiment_text(tables: Mapping[str, Any]) -> str:
    try:
        # Under an ASCII locale, a path from the system has escapes in place of the bytes of its other letters.
        return tomli_w.dumps(tables).encode(errors="surrogateescape").decode()
    except UnicodeDecodeError as failure:
        line = failure.object.split(b"\n")[failure.object.count(b"\n", 0, failure.start)]
        shown = line.decode(errors="backslashreplace")
        raise ExperimentError(f"A run folder needs settings and paths in UTF-8, and this is not: {shown}") from None
    except TypeError as failure:
        raise ExperimentError(f"A run folder needs settings that TOML can hold: {failure}.") from None


def _code_copies(files: Collection[Path]) -> dict[Path, Path]:
    root = os.path.commonpath([path.parent for path in files]) if files else ""
    return {path: Path("code") / path.relative_to(root) for path in files}


def _check_code_names(files: Collection[Path]) -> None:
    """A copy cannot be given another name, since the other files import it by its own."""
    places = {
        place.as_posix(): original
        for path, copy in _code_copies(files).items()
        for place, original in zip((copy, *copy.parents[:-1]), (path, *path.parents), strict=False)
    }
    if clash := file_names.first_clash(sorted(places)):
        first, second = (places[place] for place in clash)
        raise RunFolderError(f"The copies of {first} and {second} would have one name on macOS or Windows. Rename one.")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.experiment, self.summary = path / "experiment.toml", path / "summary.json"
        self.metrics, self.records = path / "metrics.jsonl", path / "records"
        self.model, self.models = path / "model.safetensors", path / "models"
        self.adversary = path / "adversary.safetensors"
        self.probes = self.records / "probes"
        self.preprocessing = path / "preprocessing.json"
        self.checkpoint = path / "checkpoint" / "state.safetensors"
        self.client_state = path / "checkpoint" / "clients.bin"
        self._lock = FileLock(path / ".lock")
        self._found_models: dict[str, Path] = {}

    @property
    def is_empty(self) -> bool:
        """Whether nothing would be lost by starting a run here."""
        if not self.path.exists():
            return True
        return self.path.is_dir() and all(p.name == ".lock" or p.suffix == _PARTIAL for p in self.path.iterdir())

    def check_free(self, resume: bool) -> None:
        if self.is_empty or (resume and self.experiment.is_file()):
            return
        if self.experiment.is_file():
            raise RunFolderError(f"{self.path} already holds a run. Resume it (--resume), or choose another folder.")
        raise RunFolderError(f"{self.path} exists and is not a run folder. Choose a new or empty one.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system releases the lock when its process ends, however that happens."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise RunFolderError(f"{self.path} is in use by another run.") from None
        try:
            yield
        finally:
            self._lock.release()

    @contextmanager
    def _reading(self, path: Path) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise RunFolderError(f"{path} is missing, so {self.path} is not a whole run folder.") from None
        except (OSError, ValueError, RecursionError, safetensors.SafetensorError) as failure:
            raise RunFolderError(f"{path} is corrupt or unreadable: {failure}.") from None

    def read_experiment(self) -> dict[str, Any]:
        with self._reading(self.experiment):
            return tomllib.loads(self.experiment.read_text("utf-8"))

    def read_summary(self) -> dict[str, Any]:
        with self._reading(self.summary):
            summary = json.loads(self.summary.read_bytes())
            if not isinstance(summary, dict) or not {"format", "status"} <= summary.keys():
                raise ValueError("it has no format or no status")
            if (found := summary["format"]) != FORMAT:
                raise RunFolderError(f"{self.path} has format {found}, and needs a newer fedkeel to read it.")
            check_summary(summary)
        return summary

    def read_preprocessing(self) -> Preprocessing:
        with self._reading(self.preprocessing):
            return parse_preprocessing(self.preprocessing.read_bytes())

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        text = json.dumps(strict(summary), indent=2, ensure_ascii=False)
        write_whole(self.summary, text.encode(errors="surrogateescape") + b"\n")

    def read_history(self, rounds: int | None = None) -> list[dict[str, Any]]:
        """All whole lines, or the first `rounds`. A last line without its end was cut off by a crash."""
        with self._reading(self.metrics):
            history = [json.loads(line) for line in self.metrics.read_bytes().split(b"\n")[:-1][:rounds]]
            check_history(history, resumed=rounds is not None)
            if rounds is not None and len(history) < rounds:
                raise ValueError(f"it has {len(history)} lines, but the checkpoint is at round {rounds}")
        return history

    def cut_history(self, rounds: int) -> None:
        lines = self.metrics.read_bytes().split(b"\n")[:rounds] if rounds else []
        self.metrics.touch()
        os.truncate(self.metrics, sum(len(line) + 1 for line in lines))

    def append_metrics(self, line: Mapping[str, Any]) -> None:
        with self.metrics.open("ab") as file:
            file.write(json.dumps(line, allow_nan=False).encode() + b"\n")

    def sync_metrics(self) -> None:
        with self.metrics.open("ab") as file:
            os.fsync(file.fileno())

    def _model_paths(self, clients: Collection[str]) -> dict[str, Path]:
        stems = file_names.stems(clients)
        return {client: self.models / file_names.on_disk(f"{stem}.safetensors") for client, stem in stems.items()}

    def check_names(self, clients: Collection[str]) -> None:
        """Before training, so that no model is left without a file at the end."""
        for client, path in self._model_paths(clients).items():
            if len(os.fsencode(path.name)) > file_names.LONGEST:
                raise RunFolderError(f"The id of client {quoted(client)} is too long for the name of its model's file.")

    def _model_files(self) -> list[Path]:
        # macOS leaves a ._ file beside each file on a disk that is not its own.
        return [path for path in self.models.glob("*.safetensors") if not path.name.startswith("._")]

    def clients_with_models(self) -> list[str]:
        stems = {path.name.removesuffix(".safetensors"): path for path in self._model_files()}
        # A file's name depends on the other ids too, so it is looked up and not worked out.
        self._found_models = {file_names.name_of(stem): path for stem, path in stems.items()}
        return sorted(self._found_models)

    def write_model(self, weights: dict[str, Tensor]) -> None:
        write_tensors(self.model, weights)

    def write_client_models(self, clients: Collection[str], weights: Iterable[dict[str, Tensor]]) -> None:
        paths = self._model_paths(clients)
        # A site that was away at the end would otherwise keep the model of an earlier ending.
        for stale in {path.name for path in self._model_files()} - {path.name for path in paths.values()}:
            (self.models / stale).unlink()
        for path, tensors in zip(paths.values(), weights, strict=True):
            write_tensors(path, tensors)

    def read_model(self, client: str | None = None) -> dict[str, Tensor]:
        path = self.model
        if client is not None:
            if client not in self._found_models and client not in self.clients_with_models():
                raise RunFolderError(f"{self.models} has no model for client {quoted(client)}.")
            path = self._found_models[client]
        if not path.exists() and self.read_summary()["status"] == "running":
            raise RunFolderError(f"{self.path} gets its model when the run ends or is stopped. Wait, or resume it.")
        with self._reading(path):
            return safetensors.torch.load(path.read_bytes())

    def read_adversary(self) -> dict[str, Tensor]:
        with self._reading(self.adversary):
            return safetensors.torch.load(self.adversary.read_bytes()) if self.adversary.exists() else {}

    def check_code(self, sources: Mapping[Path, bytes]) -> None:
        """A run that has its copies already may go on, whatever they are called."""
        copies = {path: self.path / copy for path, copy in _code_copies(sources).items()}
        if not all(copy.is_file() and copy.read_bytes() == sources[path] for path, copy in copies.items()):
            _check_code_names(sources)

    def keep_code(self, sources: Mapping[Path, bytes]) -> dict[str, str]:
        """Copy the user's files, in their own arrangement. Returns where each went."""
        self.check_code(sources)
        copies = _code_copies(sources)
        for path, copy in copies.items():
            write_whole(self.path / copy, sources[path])
        return {str(path): copy.as_posix() for path, copy in copies.items()}

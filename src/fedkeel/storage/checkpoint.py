"""The checkpoint file, when to write it, and what may change when a run resumes from it."""

import hashlib
import inspect
import json
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from fedkeel.config.experiment import GIVEN, Experiment
from fedkeel.config.tables import flatten
from fedkeel.core import usercode
from fedkeel.core.problem import Problem
from fedkeel.core.state import State
from fedkeel.errors import RunFolderError
from fedkeel.storage.folder import write_tensors

_FREE_TO_CHANGE = {
    "rounds",
    "checkpoint_every",
    "device",
    "engine.name",
    "engine.address",
    "engine.deployment",
    "engine.deadline",
    "engine.quorum",
    "engine.attempts",
    "engine.workers",
    "engine.memory_mb",
    "engine.state_memory_mb",
    "data.path",
    "data.test_path",
}
"""These leave the result alone, or are covered by a hash of what they lead to."""

_FILE = "file "
_ASSUMED_DISK_SPEED = 300e6
_TRAINING_PER_CHECKPOINT_SECOND = 25


def _digest(tensors: Mapping[str, Tensor]) -> bytes:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data if tensor.numel() else b"")
    return digest.digest()


def byte_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def save(path: Path, state: State, notes: Mapping[str, Any], secret: bool = False) -> None:
    tensors = {name: t.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in state.items()}
    tensors["notes"] = byte_tensor(json.dumps(notes).encode())
    write_tensors(path, tensors | {"sha256": byte_tensor(_digest(tensors))}, secret)


def load(path: Path) -> tuple[State, dict[str, Any]]:
    try:
        tensors = safetensors.torch.load(path.read_bytes())
        if tensors.pop("sha256").numpy().tobytes() != _digest(tensors):
            raise ValueError("it fails its checksum")
        notes = json.loads(tensors.pop("notes").numpy().tobytes())
    except FileNotFoundError:
        raise RunFolderError(f"The checkpoint {path} is missing, so this run cannot be resumed.") from None
    except (OSError, KeyError, ValueError, TypeError, RuntimeError, safetensors.SafetensorError) as failure:
        raise RunFolderError(f"The checkpoint {path} is corrupt ({failure}), so this run cannot be resumed.") from None
    return State(**tensors), notes


def hashes_of(experiment: Experiment, problem: Problem) -> dict[str, str]:
    """Of all that a run's result depends on beside its settings."""
    hashes = problem.fingerprint() | {"device": problem.device.type}
    names = usercode.short_names(files := experiment.code.hashes())
    hashes |= {f"{_FILE}{names[path]}": digest for path, digest in files.items()}
    if experiment.algorithm_name.startswith(f"{GIVEN}:"):
        # A class that was typed at a prompt has no source to compare.
        with suppress(OSError, TypeError):
            code = inspect.getsource(type(experiment.algorithm))
            hashes["algorithm's code"] = hashlib.sha256(code.encode()).hexdigest()
    return hashes


def identity(tables: Mapping[str, Any], hashes: Mapping[str, str]) -> dict[str, Any]:
    """All that decides a run's result, in a form that survives moving its files."""

    def unplaced(value: Any) -> Any:
        return Path(value).name if isinstance(value, str) and usercode.is_reference(value) else value

    free = _FREE_TO_CHANGE if "early_stopping" in tables else _FREE_TO_CHANGE | {"evaluate_every"}
    settings = {key: unplaced(value) for key, value in flatten(tables).items() if key not in free}
    found: dict[str, Any] = json.loads(json.dumps({"settings": settings, "hashes": hashes}, default=str))
    return found


def _as_recorded(hashes: Mapping[str, str], earlier: Mapping[str, str]) -> dict[str, str]:
    """Only the files that the checkpoint knows, by its names for them.

    Earlier releases missed some imported files, and the first kept one hash for all files of one name.
    """
    found = {what: digest for what, digest in hashes.items() if what in earlier or not what.startswith(_FILE)}
    for what, digest in hashes.items():
        for key in earlier if what not in earlier else ():
            is_alike = key.startswith(_FILE) and what.endswith(f"/{key.removeprefix(_FILE)}")
            if is_alike and (key not in found or digest == earlier[key]):
                found[key] = digest
    return found


def check_same(earlier: Mapping[str, Any], now: Mapping[str, Any], folder: Path, defaults: Mapping[str, Any]) -> None:
    """A key that the earlier run lacks may have come with a later fedkeel, and is no change at its default."""
    old = {key: value for key, value in earlier["settings"].items() if key not in _FREE_TO_CHANGE}
    new = {key: value for key, value in now["settings"].items() if key in old or value != defaults.get(key)}
    changes = [
        f"{key} was {old.get(key, 'not set')} and is now {new.get(key, 'not set')}"
        for key in old | new
        if old.get(key) != new.get(key)
    ]
    old, new = earlier["hashes"], _as_recorded(now["hashes"], earlier["hashes"])
    changes = changes or [f"the {what} has changed" for what in old | new if old.get(what) != new.get(what)]
    if changes:
        raise RunFolderError(
            f"{folder} cannot be resumed with an experiment that would give another result: {'; '.join(changes)}. "
            "Undo that, or start a new run."
        )


class Timer:
    """Unless told how many rounds apart, it keeps checkpoints under a twentieth of the run's time."""

    def __init__(self, every: int | None) -> None:
        self._every = every
        self._started = self._last = time.monotonic()
        self._cost = 0.0

    def is_due(self, round: int, unwritten_bytes: int) -> bool:
        if self._every is not None:
            return round % self._every == 0
        now = time.monotonic()
        # A long run can afford to lose more, and should not fill its folder with tiny record files.
        least = min(max(2.0, (now - self._started) / 20), 300.0)
        cost = max(self._cost, unwritten_bytes / _ASSUMED_DISK_SPEED)
        return now - self._last >= max(least, _TRAINING_PER_CHECKPOINT_SECOND * cost)

    def saved(self, began: float) -> None:
        self._last = time.monotonic()
        self._cost = self._last - began

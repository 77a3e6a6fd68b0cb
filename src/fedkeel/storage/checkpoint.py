"""The checkpoint file: tensors, notes in JSON, and a checksum."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from fedkeel.core.atomic_files import write_tensors
from fedkeel.core.state import State
from fedkeel.errors import RunFolderError

_FILE_NAMES = {
    "server/history/non_finite": "simulation/roster/spoilt",
    "server/history/first_non_finite": "simulation/roster/first_spoilt",
    "server/history/": "simulation/roster/",
    "server/state/": "simulation/server/",
    "server/accountant/": "simulation/budget/",
    "server/attackers/": "simulation/adversary/",
    "server/": "simulation/",
    "early_stopping/": "patience/",
}
"""How the names of tensors start in the code, and in the file. Format 1 fixes the second. The first match counts."""


def _renamed(state: State, starts: Mapping[str, str]) -> State:
    def renamed(name: str) -> str:
        return next((new + name.removeprefix(old) for old, new in starts.items() if name.startswith(old)), name)

    return State(**{renamed(name): tensor for name, tensor in state.items()})


def with_file_names(state: State) -> State:
    return _renamed(state, _FILE_NAMES)


def from_file_names(state: State) -> State:
    return _renamed(state, {saved: name for name, saved in _FILE_NAMES.items()})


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

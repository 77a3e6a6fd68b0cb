"""All that decides a run's result, and what may change when the run is resumed."""

import hashlib
import inspect
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedkeel.config import registry
from fedkeel.config.choices import GIVEN
from fedkeel.config.experiment import Experiment
from fedkeel.config.tables import flatten
from fedkeel.core import usercode
from fedkeel.core.problem import ProblemInfo
from fedkeel.errors import RunFolderError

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
    "engine.most_devices",
    "engine.workers",
    "engine.memory_mb",
    "engine.state_memory_mb",
    "clients.profiles",
    "data.path",
    "data.test_path",
    "model.weights",
    "scores.positive",
    "scores.sensitivity",
    "server.public_rows",
}
"""These leave the result alone, or are covered by a hash of what they lead to."""

_FILE = "file "


def hashes_of(experiment: Experiment, problem: ProblemInfo) -> dict[str, str]:
    """Of all that a run's result depends on beside its settings."""
    hashes = problem.fingerprint() | {"device": problem.model.device.type}
    names = usercode.short_names(files := experiment.code.hashes())
    hashes |= {f"{_FILE}{names[path]}": digest for path, digest in files.items()}
    if experiment.algorithm_name.startswith(f"{GIVEN}:"):
        # A class that was typed at a prompt has no source to compare.
        with suppress(OSError, TypeError):
            code = inspect.getsource(type(experiment.algorithm))
            hashes["algorithm's code"] = hashlib.sha256(code.encode()).hexdigest()
    hashes |= {f"code of {each.key}": each.digest() for each in experiment.deciding_plug_ins if each.is_object}
    return hashes


def identity_of(tables: Mapping[str, Any], hashes: Mapping[str, str]) -> dict[str, Any]:
    """All that decides a run's result, in a form that survives moving its files."""

    def unplaced(value: Any) -> Any:
        return Path(value).name if isinstance(value, str) and usercode.is_reference(value) else value

    free = _FREE_TO_CHANGE if "early_stopping" in tables else _FREE_TO_CHANGE | {"evaluate_every"}
    deciding = {name: table for name, table in tables.items() if name != "callbacks"}
    settings = {key: unplaced(value) for key, value in flatten(deciding).items() if key not in free}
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
    old_tables = {key.partition(".")[0] for key in old}

    def counts(key: str, value: Any) -> bool:
        turns_on = registry.is_optional(key) and key.partition(".")[0] not in old_tables
        return key in old or turns_on or value != defaults.get(key)

    new = {key: value for key, value in now["settings"].items() if counts(key, value)}
    changes = [
        f"{key} was {old.get(key, 'not set')} and is now {new.get(key, 'not set')}"
        for key in old | new
        if old.get(key) != new.get(key)
    ]
    old = earlier["hashes"]
    new = _as_recorded(now["hashes"], earlier["hashes"])
    changes = changes or [f"the {what} has changed" for what in old | new if old.get(what) != new.get(what)]
    if changes:
        raise RunFolderError(
            f"{folder} cannot be resumed with an experiment that would give another result: {'; '.join(changes)}. "
            "Undo that, or start a new run."
        )

"""What a run gives back, whether it has just ended or is read from its folder."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
from torch import Tensor, nn

from fedkeel.core.usercode import UserCode
from fedkeel.errors import Error, RunFolderError
from fedkeel.models.spec import Shapes
from fedkeel.problems.supervised import with_weights
from fedkeel.runs.experiment import GIVEN
from fedkeel.runs.folder import RunFolder
from fedkeel.runs.parse import parse_model
from fedkeel.runs.records import read_records

Weights = dict[str, Tensor]


class _OnDemand(Mapping[str, Any]):
    """There may be thousands of clients, so a model is built only when it is asked for."""

    def __init__(self, ids: list[str], build: Callable[[str], Any]) -> None:
        self._ids, self._build = dict.fromkeys(ids), build

    def __getitem__(self, client: str) -> Any:
        if client not in self._ids:
            raise KeyError(client)
        return self._build(client)

    def __iter__(self) -> Iterator[str]:
        return iter(self._ids)

    def __len__(self) -> int:
        return len(self._ids)


@dataclass(frozen=True)
class Contents:
    """The parts of a result that are fetched when first used.

    Attributes:
        owners: The clients that have a model of their own, if there is no global one.
        weights: Of one client's model, or of the global one for None.
    """

    owners: list[str]
    weights: Callable[[str | None], Weights]
    assemble: Callable[[Weights], Any]
    records: Callable[[], pa.Table]


@dataclass(frozen=True)
class Result:
    """A run's outcome.

    Attributes:
        summary: As in `summary.json`.
        history: A dict for each round, as in `metrics.jsonl`.
        folder: The run folder, if there is one.
    """

    summary: dict[str, Any] = field(repr=False)
    history: list[dict[str, Any]] = field(repr=False)
    folder: Path | None
    _contents: Contents = field(repr=False)

    def __repr__(self) -> str:
        return f"Result(status={self.status!r}, rounds={len(self.history)}, final={self.final})"

    @property
    def status(self) -> str:
        return str(self.summary["status"])

    @property
    def final(self) -> dict[str, Any]:
        """The saved model's scores."""
        return dict(self.summary.get("final", {}))

    @cached_property
    def weights(self) -> Weights:
        """The tensors of `model.safetensors`. Reading them runs none of the user's code."""
        if self._contents.owners:
            raise Error("This run has a model for each client and no global one. Use result.models[client].")
        return self._contents.weights(None)

    @cached_property
    def model(self) -> Any:
        """The trained module, on the CPU and in evaluation mode. For affine clients, the tensor x."""
        return self._contents.assemble(self.weights)

    @property
    def models(self) -> Mapping[str, Any]:
        """Each client's own model by its id. It is empty if there is one global model."""
        contents = self._contents
        return _OnDemand(contents.owners, lambda client: contents.assemble(contents.weights(client)))

    @cached_property
    def records(self) -> pa.Table:
        """A row for each client in each round, as a PyArrow table."""
        return self._contents.records()


def folder_contents(folder: RunFolder, assemble: Callable[[Weights], Any]) -> Contents:
    return Contents(folder.clients_with_models(), folder.read_model, assemble, lambda: read_records(folder.records))


def load_result(path: Path, module: nn.Module | None) -> Result:
    if not path.is_dir():
        raise RunFolderError(f"There is no run folder {path}.")
    folder = RunFolder(path.absolute())
    summary = folder.read_summary()

    def assemble(weights: Weights) -> Any:
        if module is not None:
            return with_weights(module, weights)
        if (table := folder.read_experiment().get("model")) is None:
            return weights["x"]
        if table["name"] == GIVEN:
            raise Error(
                f"{path} was made by fedkeel.fit, so it has the weights but not the module's class. "
                "Pass the module as fedkeel.load(path, model=...), or use result.weights."
            )
        file, _, thing = table["name"].rpartition(":")
        if file in summary["code"]:
            table["name"] = f"{summary['code'][file]}:{thing}"
        shapes = Shapes(tuple(summary["shapes"]["inputs"]), tuple(summary["shapes"]["outputs"]))
        return with_weights(parse_model(table, folder.path).seeded(shapes, UserCode(), 0), weights)

    return Result(summary, folder.read_history(), path, folder_contents(folder, assemble))

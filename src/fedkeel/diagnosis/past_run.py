"""What a run left in its folder, as arrays. Reading it runs no code of the user's and touches no data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedkeel.config.tables import flatten
from fedkeel.core.arrays import Bools, Floats, Ints
from fedkeel.errors import RunFolderError
from fedkeel.storage.reader import RunReader
from fedkeel.storage.records import SCHEMA, read_part, record_files
from fedkeel.storage.summary import describe_plugins
from fedkeel.storage.update_products import UpdateProducts

_VISITS_AT_EACH_END = 50_000


@dataclass(frozen=True)
class Curve:
    """One metric, in the rounds that have it. A value that was not finite is NaN."""

    rounds: Ints
    values: Floats

    def __len__(self) -> int:
        return len(self.rounds)

    def last(self, share: float) -> Floats:
        return self.values[-max(1, round(share * len(self))) :]


@dataclass(frozen=True)
class ClientRecords:
    """The per-client records, in the order of the rounds. `client` is a position in `ids`.

    Attributes:
        reason: Why each update was rejected, or None if it was not.
    """

    ids: list[str]
    round: Ints
    client: Ints
    rows: Ints
    steps: Ints
    loss: Floats
    norm: Floats
    non_finite: Bools
    reason: Sequence[str | None] = ()


class MetricHistory:
    """The metrics of a run or of a control, round by round."""

    def __init__(self, history: list[dict[str, Any]]) -> None:
        self.history = history

    def curve(self, key: str) -> Curve:
        lines = [line for line in self.history if key in line]
        return Curve(np.array([line["round"] for line in lines], int), np.array([line[key] for line in lines], float))

    def held_out(self, measure: str) -> tuple[str, Curve]:
        """The validation curve if there is one, and otherwise the test curve, with its name in words."""
        split = "validation" if len(self.curve(f"validation_{measure}")) else "test"
        return f"{split} {measure}", self.curve(f"{split}_{measure}")


class PastRun(MetricHistory):
    """`settings` has the experiment's values by dotted key, without its `[attack]`, which no diagnosis may use."""

    def __init__(self, path: Path) -> None:
        if not path.is_dir():
            raise RunFolderError(f"There is no run folder {path}.")
        if (path / "comparison.json").exists() or (path / "trials.jsonl").exists():
            raise RunFolderError(f"{path} holds several runs. Name one of them: LABEL/seed-N or trial-N within it.")
        self.folder = RunReader(path.absolute())
        self.summary = self.folder.read_summary()
        self.settings = flatten({key: value for key, value in self.folder.read_experiment().items() if key != "attack"})
        super().__init__(self.folder.read_history())
        if not all(isinstance(line, dict) and isinstance(line.get("round"), int) for line in self.history):
            raise RunFolderError(f"{self.folder.metrics} is corrupt: a line has no round.")

    @property
    def diverged(self) -> bool:
        return bool(self.summary["status"] == "diverged")

    @cached_property
    def no_controls(self) -> str:
        """Why the run has no records and allows no control on its rows, if that is so."""
        return describe_plugins(self.settings, self.summary).no_controls

    @property
    def is_operator(self) -> bool:
        """There is no model, only a point to be found, and the residual measures that."""
        return "model.name" not in self.settings

    @cached_property
    def chance_loss(self) -> float | None:
        """The cross-entropy of a classifier that knows nothing."""
        if self.settings.get("model.loss") not in ("cross_entropy", "bce") or not self.summary.get("shapes"):
            return None
        return math.log(max(2, self.summary["shapes"]["outputs"][0]))

    @cached_property
    def averages_statistics(self) -> bool:
        is_averaged = self.settings.get("model.buffers") == "average"
        return is_averaged and any(name.endswith("running_var") for name in self.folder.read_tensor_names())

    @cached_property
    def probes(self) -> list[UpdateProducts]:
        return self.folder.read_update_products()

    @cached_property
    def client_records(self) -> ClientRecords:
        """Of a long run, only its beginning and its end."""
        files = record_files(self.folder.records)
        early = _read_until_full(files)
        late = _read_until_full(files[len(early) :][::-1])[::-1]
        table = pa.concat_tables([SCHEMA.empty_table(), *early, *late], promote_options="default")
        clients = table["client"].combine_chunks().dictionary_encode()
        rows, steps, loss, norm = (table[name].to_numpy() for name in ("rows", "steps", "loss", "update_norm"))
        reasons = table["reason"].to_pylist()
        non_finite = np.array([reason == "non-finite" for reason in reasons], bool)
        ids, positions = clients.dictionary.to_pylist(), clients.indices.to_numpy()
        return ClientRecords(ids, table["round"].to_numpy(), positions, rows, steps, loss, norm, non_finite, reasons)


def _read_until_full(files: list[Path]) -> list[pa.Table]:
    tables, rows = [], 0
    for path in files:
        tables.append(read_part(path))
        if (rows := rows + len(tables[-1])) >= _VISITS_AT_EACH_END:
            break
    return tables

"""A row for each client, and each link between peers, in each round, as Parquet files named by their first round."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as parquet
from numpy.typing import NDArray

from fedkeel.core.atomic_files import write_whole
from fedkeel.data.tables.parquet import read_parquet
from fedkeel.errors import DataError, RunFolderError
from fedkeel.server.log import Links, RoundLog

SCHEMA = pa.schema(
    {"round": pa.int64(), "client": pa.string(), "rows": pa.int64(), "steps": pa.int64()}
    | dict.fromkeys(("lr", "weight", "loss", "update_norm", "cosine"), pa.float64())
    | {"rejected": pa.bool_(), "reason": pa.string()}
)
LINK_SCHEMA = pa.schema(
    {"round": pa.int64(), "client": pa.string(), "peer": pa.string()}
    | dict.fromkeys(("agreement", "peer_score", "own_score", "weight"), pa.float64())
    | {"accepted": pa.bool_(), "reason": pa.string(), "bytes": pa.int64()}
)
LINKS = "links"
_MOST_ROWS_HELD = 50_000


class Records:
    """Rounds wait in memory for the next checkpoint, so that no file has rounds from both sides of one.

    Attributes:
        files: How many have been written since the run began.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._held: list[RoundLog] = []
        self._rows_held = self.files = 0
        self._tables: dict[str, list[pa.Table]] = {"": [], LINKS: []}

    def add(self, log: RoundLog) -> None:
        if not len(log.work):
            return
        self._held.append(log)
        # A round's own bookkeeping weighs about as much as this many rows.
        self._rows_held += len(log.work) + 30 + (len(log.links.client) if log.links else 0)
        if self._rows_held > _MOST_ROWS_HELD:
            self.flush()

    def flush(self) -> None:
        if not self._held:
            return
        self._keep("", _client_table(self._held))
        if any(log.links is not None for log in self._held):
            self._keep(LINKS, _link_table(self._held))
        self._held = []
        self._rows_held = 0

    def _keep(self, kind: str, table: pa.Table) -> None:
        if self._folder is None:
            self._tables[kind].append(table)
            return
        content = pa.BufferOutputStream()
        parquet.write_table(table, content)
        write_whole(self._folder / kind / f"{self._held[0].round:010}.parquet", content.getvalue().to_pybytes())
        self.files += 1

    def cut(self, round: int) -> int:
        """Forget the rounds after this one, which are about to be run again. Returns how many files are left."""
        paths = [*record_files(self._folder), *record_files(self._folder / LINKS)] if self._folder else []
        later = [path for path in paths if int(path.stem) > round]
        for path in later:
            path.unlink()
        return len(paths) - len(later)

    def in_memory(self) -> tuple[pa.Table, pa.Table]:
        """The records and the links of a run without a folder."""
        self.flush()
        return _joined(SCHEMA, self._tables[""]), _joined(LINK_SCHEMA, self._tables[LINKS])


def _link_table(logs: Sequence[RoundLog]) -> pa.Table:
    by_round = {log.round: log.links for log in logs if log.links is not None}
    links = Links.joined([*by_round.values()])
    clients = logs[-1].clients
    rounds = np.repeat([*by_round], [len(each.client) for each in by_round.values()])
    named = {key: np.array(clients.names(getattr(links, key)), object) for key in ("client", "peer")}
    return _as_table(vars(links) | named | {"round": rounds}, LINK_SCHEMA)


def _client_table(logs: Sequence[RoundLog]) -> pa.Table:
    def column(name: str) -> NDArray[Any]:
        return np.concatenate([getattr(log, name) for log in logs])

    positions = np.concatenate([log.work.clients for log in logs])
    clients = logs[-1].clients
    causes = {
        "late": column("late"),
        "non-finite": column("non_finite"),
        "too few": column("too_few"),
        "distrusted": column("filtered"),
    }
    rejected = ~column("accepted") | causes["distrusted"]
    reason = np.full(len(positions), None, object)
    for cause, applies in {"lost": rejected, **causes}.items():
        reason[applies] = cause
    if any(log.faults for log in logs):
        told = [log.faults.get(client) for log in logs for client in log.work.clients.tolist()]
        reason = np.array([why if old == "lost" and why else old for old, why in zip(reason, told, strict=True)])
    columns = {name: column(name) for name in ("steps", "weight", "loss", "update_norm", "cosine")} | {
        "round": np.repeat([log.round for log in logs], [len(log.work) for log in logs]),
        "client": np.array(clients.names(positions), object),
        "rows": clients.rows[positions],
        "lr": np.concatenate([log.work.lr for log in logs]),
        "rejected": rejected,
        "reason": reason,
    }
    return _as_table(columns, SCHEMA)


def _as_table(columns: Mapping[str, NDArray[Any]], schema: pa.Schema) -> pa.Table:
    return pa.table([pa.array(columns[field.name], field.type, from_pandas=True) for field in schema], schema=schema)


def _joined(schema: pa.Schema, tables: Sequence[pa.Table]) -> pa.Table:
    return pa.concat_tables([schema.empty_table(), *tables], promote_options="default")


def record_files(folder: Path) -> list[Path]:
    """In the order of their rounds."""
    return sorted(folder.glob(f"{'[0-9]' * 10}.parquet"))


def read_part(path: Path, schema: pa.Schema = SCHEMA) -> pa.Table:
    try:
        return _joined(schema, [read_parquet(path)])
    except (DataError, pa.ArrowException) as failure:
        raise RunFolderError(f"{path} is corrupt or unreadable: {failure}.") from None


def read(folder: Path, schema: pa.Schema) -> pa.Table:
    return _joined(schema, [read_part(path, schema) for path in record_files(folder)])

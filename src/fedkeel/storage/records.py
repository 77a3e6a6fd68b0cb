"""A row for each client, and each link between peers, in each round, as Parquet files named by their first round."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as parquet
from numpy.typing import NDArray

from fedkeel.core.arrays import Ints
from fedkeel.core.problem import Problem
from fedkeel.data.tables.parquet import read_parquet
from fedkeel.errors import DataError, RunFolderError
from fedkeel.server.log import Ledger, Links
from fedkeel.storage.folder import write_whole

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

    def __init__(self, problem: Problem, folder: Path | None) -> None:
        self._problem, self._folder = problem, folder
        self._held: list[tuple[int, Ledger]] = []
        self._rows_held = self.files = 0
        self._tables: dict[str, list[pa.Table]] = {"": [], LINKS: []}

    def add(self, round: int, ledger: Ledger) -> None:
        if not len(ledger.work):
            return
        self._held.append((round, ledger))
        # A round's own bookkeeping weighs about as much as this many rows.
        self._rows_held += len(ledger.work) + 30 + (len(ledger.links.client) if ledger.links else 0)
        if self._rows_held > _MOST_ROWS_HELD:
            self.flush()

    def flush(self) -> None:
        if not self._held:
            return
        self._keep("", self._table([round for round, _ in self._held], [ledger for _, ledger in self._held]))
        if linked := {round: ledger.links for round, ledger in self._held if ledger.links is not None}:
            self._keep(LINKS, self._link_table(linked))
        self._held, self._rows_held = [], 0

    def _keep(self, kind: str, table: pa.Table) -> None:
        if self._folder is None:
            self._tables[kind].append(table)
            return
        content = pa.BufferOutputStream()
        parquet.write_table(table, content)
        write_whole(self._folder / kind / f"{self._held[0][0]:010}.parquet", content.getvalue().to_pybytes())
        self.files += 1

    def _named(self, clients: Ints) -> NDArray[np.object_]:
        return np.array([self._problem.ids[client] for client in clients.tolist()], object)

    def _link_table(self, by_round: Mapping[int, Links]) -> pa.Table:
        links = Links.joined([*by_round.values()])
        rounds = np.repeat([*by_round], [len(each.client) for each in by_round.values()])
        named = {"round": rounds, "client": self._named(links.client), "peer": self._named(links.peer)}
        return _as_table(vars(links) | named, LINK_SCHEMA)

    def _table(self, rounds: Sequence[int], ledgers: Sequence[Ledger]) -> pa.Table:
        def column(name: str) -> NDArray[Any]:
            return np.concatenate([getattr(ledger, name) for ledger in ledgers])

        clients = np.concatenate([ledger.work.clients for ledger in ledgers])
        causes = {"non-finite": column("spoilt"), "too few": column("too_few"), "distrusted": column("distrusted")}
        rejected, reason = ~column("accepted") | causes["distrusted"], np.full(len(clients), None, object)
        for cause, applies in {"lost": rejected, **causes}.items():
            reason[applies] = cause
        if any(ledger.set_aside for ledger in ledgers):
            told = [ledger.set_aside.get(client) for ledger in ledgers for client in ledger.work.clients.tolist()]
            reason = np.array([why if old == "lost" and why else old for old, why in zip(reason, told, strict=True)])
        columns = {name: column(name) for name in ("steps", "weight", "loss", "update_norm", "cosine")} | {
            "round": np.repeat(rounds, [len(ledger.work) for ledger in ledgers]),
            "client": self._named(clients),
            "rows": self._problem.rows[clients],
            "lr": np.concatenate([ledger.work.lr for ledger in ledgers]),
            "rejected": rejected,
            "reason": reason,
        }
        return _as_table(columns, SCHEMA)

    def cut(self, round: int) -> int:
        """Forget the rounds after this one, which are about to be run again. Returns how many files are left."""
        paths = [*record_files(self._folder), *record_files(self._folder / LINKS)] if self._folder else []
        later = [path for path in paths if int(path.stem) > round]
        for path in later:
            path.unlink()
        return len(paths) - len(later)

    def table(self) -> pa.Table:
        self.flush()
        return read_records(self._folder) if self._folder else _joined(SCHEMA, self._tables[""])

    def links(self) -> pa.Table:
        self.flush()
        return read_links(self._folder) if self._folder else _joined(LINK_SCHEMA, self._tables[LINKS])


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


def read_records(folder: Path) -> pa.Table:
    return _read(folder, SCHEMA)


def read_links(folder: Path) -> pa.Table:
    """`folder` is that of the records."""
    return _read(folder / LINKS, LINK_SCHEMA)


def _read(folder: Path, schema: pa.Schema) -> pa.Table:
    return _joined(schema, [read_part(path, schema) for path in record_files(folder)])

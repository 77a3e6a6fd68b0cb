"""A row for each client in each round, as Parquet files named by their first round."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as parquet

from fedkeel.core.problem import Problem
from fedkeel.errors import RunFolderError
from fedkeel.rounds.ledger import Ledger
from fedkeel.runs.folder import write_whole

SCHEMA = pa.schema(
    {"round": pa.int64(), "client": pa.string(), "rows": pa.int64(), "steps": pa.int64()}
    | dict.fromkeys(("lr", "weight", "loss", "update_norm", "cosine"), pa.float64())
    | {"rejected": pa.bool_(), "reason": pa.string()}
)
_MOST_ROWS_HELD = 50_000


class Records:
    """Rounds wait in memory for the next checkpoint, so that no file has rounds from both sides of one."""

    def __init__(self, problem: Problem, folder: Path | None) -> None:
        self._problem, self._folder = problem, folder
        self._held: list[tuple[int, Ledger]] = []
        self._rows_held = 0
        self._tables: list[pa.Table] = []

    def add(self, round: int, ledger: Ledger) -> None:
        self._held.append((round, ledger))
        # A round's own bookkeeping weighs about as much as this many rows.
        self._rows_held += len(ledger.work) + 30
        if self._rows_held > _MOST_ROWS_HELD:
            self.flush()

    def flush(self) -> None:
        if not self._held:
            return
        table = self._table([round for round, _ in self._held], [ledger for _, ledger in self._held])
        if self._folder is None:
            self._tables.append(table)
        else:
            content = pa.BufferOutputStream()
            parquet.write_table(table, content)
            write_whole(self._folder / f"{self._held[0][0]:010}.parquet", content.getvalue().to_pybytes())
        self._held, self._rows_held = [], 0

    def _table(self, rounds: Sequence[int], ledgers: Sequence[Ledger]) -> pa.Table:
        names = "steps", "weight", "loss", "update_norm", "cosine", "accepted", "spoilt"
        columns = {name: np.concatenate([getattr(ledger, name) for ledger in ledgers]) for name in names}
        clients = np.concatenate([ledger.work.clients for ledger in ledgers])
        accepted, spoilt = columns.pop("accepted"), columns.pop("spoilt")
        columns |= {
            "round": np.repeat(rounds, [len(ledger.work) for ledger in ledgers]),
            "client": np.array([self._problem.ids[client] for client in clients.tolist()], object),
            "rows": self._problem.rows[clients],
            "lr": np.concatenate([ledger.work.lr for ledger in ledgers]),
            "rejected": ~accepted,
            "reason": np.array([None, "lost", "non-finite"], object)[~accepted * 1 + spoilt],
        }
        return pa.table(
            [pa.array(columns[field.name], field.type, from_pandas=True) for field in SCHEMA], schema=SCHEMA
        )

    def cut(self, round: int) -> None:
        """Forget the rounds after this one, which are about to be run again."""
        for path in _parts(self._folder) if self._folder else []:
            if int(path.stem) > round:
                path.unlink()

    def table(self) -> pa.Table:
        self.flush()
        return read_records(self._folder) if self._folder else pa.concat_tables([SCHEMA.empty_table(), *self._tables])


def _parts(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"{'[0-9]' * 10}.parquet"))


def read_records(folder: Path) -> pa.Table:
    tables = [SCHEMA.empty_table()]
    for path in _parts(folder):
        try:
            tables.append(parquet.ParquetFile(path).read())
        except (OSError, pa.ArrowException) as failure:
            raise RunFolderError(f"{path} is corrupt or unreadable: {failure}.") from None
    return pa.concat_tables(tables, promote_options="default")

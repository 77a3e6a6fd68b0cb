"""Parquet files. A few bytes of one can stand for any number of equal cells, so sizes are checked as it is read."""

from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from fedkeel.data.contents import GIB, Unpacking, size_of
from fedkeel.data.tables.sheet import check_width
from fedkeel.errors import DataError, blame

LARGEST_FILE = 4 * GIB
LIMITS = Unpacking(free=32 << 20, ratio=1000, most=8 * GIB)

_BYTES_IN_A_CELL = 8
_MOST_ROWS_IN_A_BATCH = 1 << 18


def read_parquet(path: Path) -> pa.Table:
    """A column of lists or records can be no input, so it has its type but no values."""
    packed = size_of(path, LARGEST_FILE)
    with blame(DataError, f"{path} is not a whole Parquet file"), path.open("rb") as stream:
        file = parquet.ParquetFile(stream)
        check_width(str(path), file.metadata.num_columns)
        # pandas stores its row numbers under such names.
        fields = [field for field in file.schema_arrow if not field.name.startswith("__index_level_")]
        groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
        rows = sum(abs(group.num_rows) for group in groups)
        LIMITS.check(path, packed, unpacked := rows * len(fields) * _BYTES_IN_A_CELL)
        longest, columns = _longest_cells(file, groups), []
        for field in fields:
            if pa.types.is_nested(field.type):
                columns.append(pa.nulls(rows, pa.list_(pa.null())))
                continue
            # No batch can outgrow the limit before it is counted.
            step = max(1, min(_MOST_ROWS_IN_A_BATCH, LIMITS.allowed(packed) // longest.get(field.name, 1)))
            chunks, done = [], 0
            for batch in file.iter_batches(step, columns=[field.name], use_threads=False):
                batch.validate(full=True)
                chunks.append(_spelt_out(batch.column(0)))
                if (done := done + len(batch)) > rows:
                    raise DataError(f"{path} is damaged: it has more than the {rows:,} rows that it declares.")
                LIMITS.check(path, packed, unpacked := unpacked + max(0, chunks[-1].nbytes - len(batch) * 8))
            columns.append(pa.chunked_array(chunks or [pa.array([], field.type)]))
        return pa.table(columns, names=[field.name for field in fields])


def _longest_cells(file: parquet.ParquetFile, groups: list[Any]) -> dict[str, int]:
    """For each column of texts or bytes. No cell is longer than all that is stored of its group of rows."""
    return {
        column.path: max([1, column.length, *(group.column(i).total_uncompressed_size for group in groups)])
        for i in range(len(file.schema))
        if (column := file.schema.column(i)).physical_type.endswith("BYTE_ARRAY")
    }


def _spelt_out(cells: pa.Array) -> pa.Array:
    return cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells

"""`fedkeel predict`."""

import sys
from pathlib import Path

import pyarrow as pa

from fedkeel.cli.output import print_remarks
from fedkeel.core.phrases import counted
from fedkeel.data.preprocessing import Remarks
from fedkeel.runs import export
from fedkeel.runs.result import load_result, predictions

DEFAULT_MASKS = Path("predictions")


def write_predictions(run: Path, given: Path, out: Path | None, client: str | None) -> None:
    remarks = Remarks()
    found = predictions(load_result(run.expanduser(), None), given, client, remarks)
    out, done = out and out.expanduser(), None
    if not isinstance(found, pa.Table):
        out = out or DEFAULT_MASKS
        done = counted(len(export.write_masks(found, out, remarks)), "mask")
    elif out is None:
        export.write_delimited(found, sys.stdout)
    else:
        export.write_table(found, out, remarks)
        done = counted(found.num_rows, "row")
    print_remarks(remarks)
    if done:
        print(f"Wrote {done} to {out}.")

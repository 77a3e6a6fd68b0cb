"""Rows from files in LEAF's JSON format."""

import math
from dataclasses import dataclass

from fedkeel.core.options import Count, File, IgnoredOption, OptionError
from fedkeel.data.files import find_files
from fedkeel.data.labelled import LabelledData
from fedkeel.data.leaf import read_users, split_files
from fedkeel.data.source import Reading, RowSource


@dataclass(frozen=True, kw_only=True)
class Leaf(RowSource):
    """Files in LEAF's JSON format, or a folder with train and test folders of them. Each user is a client.

    Args:
        path: A `.json` file, a pattern, a folder of them, or a folder with `train` and `test`.
        test_path: Test files.
        shape: The shape of one row, such as `[1, 28, 28]`. By default it is as in the file.
    """

    name = "leaf"
    path: File
    test_path: File | None = None
    shape: list[Count] | None = None

    def kind(self) -> type[LabelledData]:
        return LabelledData

    def open(self, reading: Reading) -> LabelledData:
        files, tests = split_files(self.path)
        tests = find_files(self.test_path, [".json"]) if self.test_path else tests
        own = read_users([file for file in files if file not in tests] or files, True, may_be_empty=False)
        test = read_users(tests, True, may_be_empty=True, like=own) if tests else None
        if own.has_text:
            if self.shape is not None:
                raise IgnoredOption("data.shape", "would be ignored: these rows are text.")
            return LabelledData(self, reading, own, test, None)
        shape = self.shape or list(own.x[0].shape[1:])
        if math.prod(shape) != own.x[0][0].size:
            raise OptionError("data.shape", f"is {shape}, but a row has {own.x[0][0].size} numbers.")
        return LabelledData(self, reading, own, test, shape)

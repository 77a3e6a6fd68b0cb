"""Rows from files in LEAF's JSON format."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fedkeel.core.options import Count, File, IgnoredOption, OptionError
from fedkeel.core.phrases import printable
from fedkeel.data.characters import TextEncoding, padded, with_alphabet
from fedkeel.data.examples import TensorExamples
from fedkeel.data.federation import Pool
from fedkeel.data.files import find_files, natural
from fedkeel.data.labels import MOST_LABELS
from fedkeel.data.leaf import LeafEncoding, Users, read_users, split_files
from fedkeel.data.source import Loaded, Reading, RowSource
from fedkeel.data.words import in_order, spell

LONGEST_TEXT = 2000
"""Of a longer row of text, the end is used."""

_MOST_PADDING = 20
"""Rows are padded to one length. It is at most this many times their mean, so that memory follows the text."""


def load_labelled_texts(own: Users, test: Users | None, by_user: bool, source: RowSource, reading: Reading) -> Loaded:
    labels, targets = _targets(own.y + (test.y if test else []))
    sizes = np.fromiter(map(len, own.x), np.int64)
    length = int(max(1, min(LONGEST_TEXT, sizes.max(), _MOST_PADDING * (sizes.mean() + 5))))
    pairs = [(padded(own.x, length, at_start=True), targets[: len(own.y)])]
    pairs += [(padded(test.x, length, at_start=True), targets[len(own.y) :])] if test else []
    examples = [TensorExamples(torch.from_numpy(x), torch.from_numpy(y)) for x, y in pairs]
    pool = Pool(examples[0], test=examples[1] if test else None)
    loaded = source.deal(_with_users(pool, own, test) if by_user else pool, reading)
    if cut := np.count_nonzero(sizes > length):
        loaded.remarks.warnings.append(f"Only the last {length:,} characters are used of {cut:,} longer texts.")
    encoding = TextEncoding(alphabet="", length=length, continues=False, labels=labels)
    return replace(loaded, federation=with_alphabet(loaded.federation, encoding, pairs[0], pairs[1] if test else None))


def _targets(y: list[Any]) -> tuple[list[str], np.ndarray[Any, Any]]:
    """Whole numbers are classes even if written as floats, and keep their own numbers where those will do."""
    if not any(isinstance(target, str) for target in y):
        values = np.array(y, np.float64)
        if (values != np.rint(values)).any():
            return [], values
        if 0 <= values.min() <= values.max() < MOST_LABELS:
            return [str(label) for label in range(max(2, int(values.max()) + 1))], values.astype(np.int64)
    written = [printable(target) if isinstance(target, str) else spell(float(target)) for target in y]
    position = {label: i for i, label in enumerate(in_order(set(written)))}
    return list(position), np.array([position[label] for label in written])


def _with_users(pool: Pool, own: Users, test: Users | None) -> Pool:
    position = {name: i for i, name in enumerate(sorted(set(own.names), key=natural))}
    pool = replace(pool, ids=list(position), owner=np.array([position[name] for name in own.names]))
    # LEAF can also split by user, and then all clients share the test set.
    if test and all(name in position for name in test.names):
        return replace(pool, test_owner=np.array([position[name] for name in test.names]))
    return pool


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

    def load(self, reading: Reading) -> Loaded:
        files, tests = split_files(self.path)
        tests = find_files(self.test_path, [".json"]) if self.test_path else tests
        own = read_users([file for file in files if file not in tests] or files, True, may_be_empty=False)
        test = read_users(tests, True, may_be_empty=True, like=own) if tests else None
        if own.has_text:
            if self.shape is not None:
                raise IgnoredOption("data.shape", "would be ignored: these rows are text.")
            return load_labelled_texts(own, test, True, self, reading)
        shape = self.shape or list(own.x[0].shape[1:])
        if math.prod(shape) != own.x[0][0].size:
            raise OptionError("data.shape", f"is {shape}, but a row has {own.x[0][0].size} numbers.")
        labels, targets = _targets(own.y + (test.y if test else []))

        def examples(users: Users, y: np.ndarray[Any, Any]) -> TensorExamples:
            return TensorExamples(torch.from_numpy(np.concatenate(users.x)).view(-1, *shape), torch.from_numpy(y))

        pool = Pool(examples(own, targets[: len(own.y)]), test=examples(test, targets[len(own.y) :]) if test else None)
        loaded = self.deal(_with_users(pool, own, test), reading)
        encoding = LeafEncoding(shape=shape, labels=labels)
        return replace(loaded, federation=replace(loaded.federation, preprocessing=encoding))

"""LEAF's JSON: `user_data` maps each user to lists `x` and `y`."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from fedkeel.data.examples import TensorExamples
from fedkeel.data.files import find_files, printable, quoted, read_json, subfolders
from fedkeel.data.images.folders import SUFFIXES
from fedkeel.data.preprocessing import Inputs, Preprocessing, Remarks, as_path
from fedkeel.data.raw import raw_inputs
from fedkeel.errors import DataError

_LARGEST_NUMBER = 1e38


@dataclass
class Users:
    """Rows end to end. `x` has an array for each user in each file, or else a text for each row."""

    names: list[str] = field(default_factory=list)
    x: list[Any] = field(default_factory=list)
    y: list[Any] = field(default_factory=list)
    files: list[str] = field(default_factory=list)

    @property
    def has_text(self) -> bool:
        return isinstance(self.x[0], str)


def is_leaf(content: Any) -> bool:
    return isinstance(content, dict) and isinstance(content.get("user_data"), dict)


def split_files(path: Path) -> tuple[list[Path], list[Path]]:
    """The training files, and those of a `test` folder beside a `train` folder."""
    folders = subfolders(path) if path.is_dir() else {}
    if "train" not in folders:
        return find_files(path, [".json"]), []
    return find_files(folders["train"], [".json"]), find_files(folders["test"], [".json"]) if "test" in folders else []


def files_to_predict(path: Path, suffixes: Collection[str]) -> list[Path]:
    if path.is_dir() and "train" in subfolders(path):
        return [file for part in split_files(path) for file in part]
    return find_files(path, suffixes)


def _inputs(held: Any, where: str) -> list[str] | np.ndarray[Any, Any]:
    if not isinstance(held, dict) or not isinstance(rows := held.get("x"), list):
        raise DataError(f"{where} should have a list called x.")
    # Sent140 gives a tweet's id, date, query and author before its text.
    texts = [row[-1] if isinstance(row, list) and row else row for row in rows]
    if all(isinstance(text, str) for text in texts):
        if texts and all(text.lower().endswith((".jpg", ".png")) for text in texts):
            raise DataError(f'{where} lists image files. Put those in a folder for each user, and use name = "images".')
        return texts
    for number, row in enumerate(rows, 1):
        try:
            values = np.asarray(row)
            fits = values.dtype.kind in "biuf" and values.size and bool((np.abs(values) <= _LARGEST_NUMBER).all())
        except ValueError:
            fits = False
        if not fits or (number > 1 and values.shape != rows[0].shape):
            raise DataError(f"{where}, row {number}: x should hold finite numbers, as many as in every other row.")
        rows[number - 1] = values.astype(np.float32)
    return np.stack(rows).reshape(len(rows), *(rows[0].shape or (1,)))


def texts_by_user(content: Any, path: Path) -> dict[str, list[str]]:
    found = {user: _inputs(held, f"{path}, user {quoted(user)}") for user, held in content["user_data"].items()}
    if not all(isinstance(rows, list) for rows in found.values()):
        raise DataError(f"{path} holds numbers, and this model was trained on text.")
    return {user: list(rows) for user, rows in found.items()}


def read_users(files: list[Path], with_targets: bool, may_be_empty: bool, like: Users | None = None) -> Users:
    """`like` holds rows that these must resemble."""
    users = Users()
    for path in files:
        if not is_leaf(content := read_json(path)):
            raise DataError(f'{path} is not a LEAF file: it has no "user_data".')
        listed = content.get("users")
        if (
            absent := [user for user in listed if str(user) not in content["user_data"]]
            if isinstance(listed, list)
            else []
        ):
            raise DataError(f"{path} lists the user {quoted(str(absent[0]))}, who has no rows in user_data.")
        for user, held in content["user_data"].items():
            x = _inputs(held, where := f"{path}, user {quoted(user)}")
            if not len(x) and not may_be_empty:
                raise DataError(f"{where} has no rows.")
            if (
                len(x)
                and (first := (like or users).x[:1])
                and _form(x[0]) != _form(first[0][0] if len(first[0]) else "")
            ):
                raise DataError(f"{where} has rows of {_form(x[0])}, unlike the users before.")
            users.y += _targets(held, len(x), where) if with_targets else []
            users.x += x if isinstance(x, list) else [x]
            users.names += [user.encode(errors="replace").decode()] * len(x)
            users.files += [printable(str(path))] * len(x)
    if not users.names:
        raise DataError(f"{files[0]} has no rows.")
    return users


def _form(row: Any) -> str:
    return "text" if isinstance(row, str) else f"shape {list(row.shape)}"


def _targets(held: dict[str, Any], rows: int, where: str) -> list[Any]:
    if not isinstance(y := held.get("y"), list) or len(y) != rows:
        raise DataError(f"{where} should have a list called y with a target for each of its {rows} rows.")
    for number, target in enumerate(y, 1):
        if not (isinstance(target, str) or (isinstance(target, int | float) and abs(target) <= _LARGEST_NUMBER)):
            raise DataError(f"{where}, row {number}: y should be one finite number or one label.")
    return y


class LeafEncoding(Preprocessing):
    """Numbers are used as they are, in this shape."""

    kind: Literal["leaf"] = "leaf"
    shape: list[int]

    def inputs(self, given: Any, remarks: Remarks) -> Inputs:
        path = as_path(given)
        if path is None or path.suffix.lower() in (".npy", ".npz", *SUFFIXES):
            return raw_inputs(given, tuple(self.shape), False, remarks)
        users = read_users(files := files_to_predict(path, [".json"]), with_targets=False, may_be_empty=True)
        if users.has_text or users.x[0][0].size != math.prod(self.shape):
            raise DataError(f"{path} has rows of {_form(users.x[0][0])}, and the model takes shape {self.shape}.")
        x, counts = torch.from_numpy(np.concatenate(users.x)).view(-1, *self.shape), Counter[tuple[str, str]]()
        rows = []
        for place in zip(users.files, users.names, strict=True):
            counts[place] += 1
            rows.append(counts[place])
        identity: dict[str, Any] = {"file": users.files} if len(files) > 1 else {}
        identity |= {"client": users.names, "row": rows}
        return Inputs(identity, TensorExamples(x, torch.zeros(len(x))))

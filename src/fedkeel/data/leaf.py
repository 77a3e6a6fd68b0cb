"""LEAF's JSON: `user_data` maps each user to lists `x` and `y`."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from fedkeel.core.phrases import printable, quoted
from fedkeel.data.contents import read_json
from fedkeel.data.files import find_files, subfolders
from fedkeel.data.images.folders import SUFFIXES
from fedkeel.data.npz import MOST_DIMENSIONS, Array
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

    @property
    def form(self) -> str:
        return _form(self.x[0])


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


def _inputs_by_user(content: Any, path: Path) -> dict[str, list[str] | Array]:
    found: dict[str, list[str] | Array] = {}
    whole: list[str] = []
    last: list[str] = []
    for user, held in content["user_data"].items():
        where = f"{path}, user {quoted(user)}"
        if not isinstance(held, dict) or not isinstance(rows := held.get("x"), list):
            raise DataError(f"{where} should have a list called x.")
        if rows and _is_reddit(rows[0], held.get("y")):
            raise DataError(
                f"{where} has comments for predicting the next word, as in LEAF's Reddit, and fedkeel has no "
                'vocabulary of words. To predict the next character, save the comments as texts and use name = "text".'
            )
        texts = [_text_in(row) for row in rows]
        if not all(isinstance(text, str) for text in texts):
            found[user] = _stacked(rows, where)
            continue
        found[user] = texts
        whole += [row for row in rows if isinstance(row, str)]
        last += [row[-1] for row in rows if isinstance(row, list) and len(row) > 1 and not _is_tweet(row)]
    # These go by the whole file, since one user's only text may well be a link to a picture, or a single word.
    if whole and all(text.lower().endswith((".jpg", ".jpeg", ".png")) for text in whole):
        raise DataError(
            f"{path} lists image files, as LEAF's CelebA does, and not their pixels. "
            'Put those in a folder for each user and class, and use name = "images".'
        )
    if last and not any(" " in text.strip() for text in last):
        raise DataError(
            f"{path} has rows that are lists of words or fields, ending in such as {quoted(last[0])}, and it is not "
            "clear which is the text. Write each row as one text, or as numbers without quotes."
        )
    return found


def _is_tweet(row: list[Any]) -> bool:
    """Sent140's fields are id, date, query, author, text, and which of the two original files the tweet was in."""
    return (len(row) == 6 and row[5] in ("training", "test")) or (len(row) in (5, 6) and row[2] == "NO_QUERY")


def _text_in(row: Any) -> Any:
    if not isinstance(row, list) or not row:
        return row
    return row[4] if _is_tweet(row) else row[-1]


def _is_reddit(row: Any, y: Any) -> bool:
    """A comment is cut into lists of words, and its target is a record of the words that follow, or of its origin."""
    words = isinstance(row, list) and row and isinstance(row[0], list) and row[0] and isinstance(row[0][0], str)
    record = isinstance(y, list) and y and isinstance(y[0], dict) and y[0].keys() & {"target_tokens", "subreddit"}
    return bool(record or (words and _numbers(row) is None))


def _stacked(rows: list[Any], where: str) -> Array:
    arrays: list[Array] = []
    for number, row in enumerate(rows, 1):
        if (values := _numbers(row)) is None or (arrays and values.shape != arrays[0].shape):
            raise DataError(f"{where}, row {number}: x should hold finite numbers, as many as in every other row.")
        arrays.append(values)
    return np.stack(arrays)


def _numbers(row: Any) -> Array | None:
    try:
        # Left to choose the type, NumPy would widen every number to the length of a stray text.
        values = np.array(row, np.float64, ndmin=1)
    except (ValueError, TypeError, OverflowError):
        return None
    fits = values.size and values.ndim < MOST_DIMENSIONS and (np.abs(values) <= _LARGEST_NUMBER).all()
    return values.astype(np.float32) if fits else None


def texts_by_user(content: Any, path: Path) -> dict[str, list[str]]:
    found = _inputs_by_user(content, path)
    if not all(isinstance(rows, list) for rows in found.values()):
        raise DataError(f"{path} holds numbers, and this model was trained on text.")
    return {printable(user): list(rows) for user, rows in found.items()}


def read_users(files: list[Path], with_targets: bool, may_be_empty: bool, like: Users | None = None) -> Users:
    """`like` holds rows that these must resemble."""
    users = Users()
    for path in files:
        if not is_leaf(content := read_json(path)):
            raise DataError(f'{path} is not a LEAF file: it has no "user_data".')
        listed = content["users"] if isinstance(content.get("users"), list) else []
        if absent := [user for user in map(str, listed) if user not in content["user_data"]]:
            raise DataError(f"{path} lists the user {quoted(absent[0])}, who has no rows in user_data.")
        for user, x in _inputs_by_user(content, path).items():
            held, where = content["user_data"][user], f"{path}, user {quoted(user)}"
            if not len(x) and not may_be_empty:
                raise DataError(f"{where} has no rows.")
            pieces, before = x if isinstance(x, list) else [x], like or users
            if pieces and before.x and _form(pieces[0]) != before.form:
                raise DataError(f"{where} has rows of {_form(pieces[0])}, unlike the users before.")
            users.y += _targets(held, len(x), where) if with_targets else []
            users.x += pieces
            users.names += [printable(user)] * len(x)
            users.files += [printable(path)] * len(x)
    if not users.names:
        raise DataError(f"{files[0]} has no rows.")
    return users


def _form(piece: str | Array) -> str:
    return "text" if isinstance(piece, str) else f"shape {list(piece.shape[1:])}"


def _targets(held: dict[str, Any], rows: int, where: str) -> list[Any]:
    if not isinstance(y := held.get("y"), list) or len(y) != rows:
        raise DataError(f"{where} should have a list called y with a target for each of its {rows} rows.")
    return check_targets(y, where)


def check_targets(y: list[Any], where: str) -> list[Any]:
    for number, target in enumerate(y, 1):
        if not (isinstance(target, str) or (isinstance(target, int | float) and abs(target) <= _LARGEST_NUMBER)):
            raise DataError(f"{where}, row {number}: y should be one finite number or one label.")
    return y


class LeafEncoding(Preprocessing):
    """Numbers are used as they are, in this shape."""

    kind: Literal["leaf"] = "leaf"
    shape: list[int]

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(self.shape)

    def inputs(self, given: Any, remarks: Remarks) -> Inputs:
        path = as_path(given)
        if path is None or path.suffix.lower() in (".npy", ".npz", *SUFFIXES):
            return raw_inputs(given, self.row_shape, False, remarks)
        users = read_users(files := files_to_predict(path, [".json"]), with_targets=False, may_be_empty=True)
        if users.has_text or users.x[0][0].size != math.prod(self.shape):
            raise DataError(f"{path} has rows of {users.form}, and the model takes shape {self.shape}.")
        x, counts = torch.from_numpy(np.concatenate(users.x)).view(-1, *self.shape), Counter[tuple[str, str]]()
        rows = []
        for place in zip(users.files, users.names, strict=True):
            counts[place] += 1
            rows.append(counts[place])
        identity: dict[str, Any] = {"file": users.files} if len(files) > 1 else {}
        identity |= {"client": users.names, "row": rows}
        return Inputs(identity, lambda rows: x[rows])

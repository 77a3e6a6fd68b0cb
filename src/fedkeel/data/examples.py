"""Rows of inputs and targets, wherever they are kept."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkeel.core import trees
from fedkeel.core.arrays import Ints, Keys
from fedkeel.core.trees import Tree
from fedkeel.errors import DataError

NO_TARGET = -100
"""The label of a padded position in a sequence, which PyTorch's own cross-entropy skips too."""


class UnequalRows(DataError):
    """Rows differ in shape, so they are no array. They can still be collated, or trained on one at a time."""


@dataclass(frozen=True)
class Form:
    """The device and number types in which a model takes its rows."""

    device: torch.device
    x: torch.dtype
    y: torch.dtype


@dataclass(frozen=True)
class GivenLabels:
    """How integer targets were given, which is how the user's own loss gets them. They are kept as int64.

    Attributes:
        column: As `[n, 1]`, though they are kept as `[n]`.
    """

    column: bool = False
    boolean: bool = False

    @classmethod
    def in_all(cls, parts: Sequence["GivenLabels"]) -> "GivenLabels":
        return cls(all(part.column for part in parts), all(part.boolean for part in parts))

    def restored(self, y: Tensor) -> Tensor:
        y = y.unsqueeze(1) if self.column else y
        return y.bool() if self.boolean else y


AS_KEPT = GivenLabels()


class Examples(ABC):
    """A table of rows that can be fetched in any order, from any thread.

    Attributes:
        y: Every row's target.
        random: Whether training rows are augmented, so that `take` needs keys.
        is_plain: A batch is a tensor of inputs and one of targets, and all rows have the same shape.
        keywords: A batch is one mapping, from which the model computes its own loss.
        has_targets: A batch's targets are one tensor with the rows first. Otherwise `y` only stands in for them: it
            is 0, or NaN for a row that has no label in any position.
        is_padded: The rows' targets differ in shape, so `y` has them flattened and padded.
        largest_batch: The most rows that `take` may be asked for, if there is a limit.
        collate: The first client's, which also serves test rows that come without one.
    """

    y: Tensor
    random: bool = False
    is_plain: bool = True
    keywords: bool = False
    has_targets: bool = True
    is_padded: bool = False
    largest_batch: int | None = None
    collate: Any = None
    given: GivenLabels = AS_KEPT

    def __len__(self) -> int:
        return len(self.y)

    @property
    def scales_bytes(self) -> bool:
        """Whether the inputs are kept as bytes, which the model gets scaled to 0..1."""
        return False

    @abstractmethod
    def take(self, rows: Ints, keys: Keys | None = None) -> tuple[Tree, Tensor]:
        """New inputs and targets of these rows. `keys` has one key a row for augmentation, or is None when scoring."""

    def take_by_client(self, rows: Ints, keys: Keys | None) -> tuple[Tree, Tensor]:
        """As `take`, for rows and keys of shape `[clients, batch]`, which the tensors then start with."""
        x, y = self.take(rows.ravel(), None if keys is None else keys.ravel())
        x = trees.apply(lambda part: part.view(*rows.shape, *part.shape[1:]), x)
        return x, y.view(*rows.shape, *y.shape[1:])

    def varies(self, rows: Ints) -> bool:
        """Whether these rows are changed at random even when they are scored."""
        return False

    def in_batches_of(self, size: int) -> "Examples":
        """The same rows, for a run with this batch size. A collate function may not have been written for more."""
        return self

    @abstractmethod
    def to(self, form: Form) -> "Examples":
        """The same rows, which `take` now gives in this form."""

    @abstractmethod
    def fingerprint(self) -> bytes: ...


@dataclass(frozen=True)
class TensorExamples(Examples):
    """Rows in memory.

    Attributes:
        pixels: If set, `x` is one tensor of bytes, which are scaled to 0..1 in this type as they are taken.
    """

    x: Tree
    y: Tensor
    pixels: torch.dtype | None = None
    given: GivenLabels = AS_KEPT

    @property
    def scales_bytes(self) -> bool:
        return self.pixels is not None

    def take(self, rows: Ints, keys: Keys | None = None) -> tuple[Tree, Tensor]:
        index = torch.as_tensor(rows, device=self.y.device)
        x = trees.apply(lambda part: part.index_select(0, index), self.x)
        return x if self.pixels is None else x.to(self.pixels).div_(255), self.y.index_select(0, index)

    def to(self, form: Form) -> Examples:
        y = self.y.to(form.y).to(form.device)
        if self.pixels is None:
            return TensorExamples(trees.cast(self.x, form.x, form.device), y)
        return replace(self, x=self.x.to(form.device), y=y, pixels=form.x)

    def fingerprint(self) -> bytes:
        return fingerprint(*trees.tensors(self.x), self.y)


def fingerprint(*arrays: Tensor | np.ndarray[Any, Any]) -> bytes:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype}{tuple(array.shape)}".encode())
        tensor = torch.as_tensor(array).detach().cpu().contiguous()
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.digest()


def as_tensor(values: Any, what: str) -> Tensor:
    """An array of numbers with at least one dimension, as a tensor that is float or a signed integer."""
    if not isinstance(values, Tensor):
        try:
            array = np.asarray(values)
            # A data frame with both floats and Booleans gives objects.
            array = np.array(array.tolist()) if array.dtype == object else array
        except ValueError:
            raise UnequalRows(f"{what} has rows of different lengths.") from None
        if array.dtype.kind not in "biuf":
            raise DataError(f"{what} should hold numbers, not values of type {array.dtype}.")
        wide_unsigned = array.dtype.kind == "u" and array.itemsize > 1
        native = np.int64 if wide_unsigned else array.dtype.newbyteorder("=")
        values = torch.from_numpy(np.require(array, native, ["C", "W"]))
    if values.dim() == 0 or values.is_complex():
        raise DataError(f"{what} should have a row of real numbers for each example.")
    tensor: Tensor = values.detach().cpu()
    return tensor


def tensor_examples(x: Any, y: Any, where: str, names: tuple[str, str] = ("x", "y")) -> TensorExamples:
    x, y = as_tensor(x, f"{where}: {names[0]}"), as_tensor(y, f"{where}: {names[1]}")
    if len(x) != len(y):
        raise DataError(f"{where}: {names[0]} has {len(x)} rows but {names[1]} has {len(y)}.")
    if not len(x):
        raise DataError(f"{where} has no rows.")
    if y.is_floating_point():
        return TensorExamples(x, y)
    # A column of labels is a list of labels.
    given = GivenLabels(column=y.shape[1:] == (1,), boolean=y.dtype == torch.bool)
    return TensorExamples(x, y.long().squeeze(1) if given.column else y.long(), given=given)


def check_alike(parts: Sequence[Examples], names: Sequence[str]) -> None:
    """Refuse sets of rows that one model could not take."""

    def describe(part: Examples) -> str:
        x, y = part.take(np.zeros(1, np.int64))
        targets = "float targets" if part.y.is_floating_point() else "integer labels"
        if part.keywords:
            return f"the keys {', '.join(sorted(x.content))}"
        if not part.is_plain:
            return f"inputs and {targets if part.has_targets else 'several targets'}"
        return f"inputs of shape {trees.row_shapes(x)} and {targets} of shape {list(y.shape[1:])}"

    first = describe(parts[0])
    for part, name in zip(parts[1:], names[1:], strict=True):
        if (found := describe(part)) != first:
            raise DataError(f"The rows of {name} have {found}, but those of {names[0]} have {first}.")

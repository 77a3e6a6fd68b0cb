"""A model as Flower holds it, in named arrays, and as the server does, in one vector and some buffers."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedkeel.core.layout import Layout
from fedkeel.core.model import Model
from fedkeel.core.options import OptionError
from fedkeel.core.state import State
from fedkeel.errors import ModelError

Arrays = Mapping[str, NDArray[Any]]

_STATISTICS = ("*running_mean", "*running_var")


class ArrayLayout:
    """The names, shapes and types of the initial arrays, and which of them are buffers.

    An array is a buffer if it holds anything but finite real floats, is BatchNorm's, or matches one of `buffers`.
    """

    def __init__(self, arrays: Arrays, buffers: Sequence[str]) -> None:
        self.arrays = {name: (array.shape, array.dtype.newbyteorder("=")) for name, array in arrays.items()}
        for name, array in arrays.items():
            if array.dtype.kind not in "biufc":
                raise ModelError(f"The array {name} should hold numbers, not values of type {array.dtype}.")
        for pattern in buffers:
            if not any(fnmatchcase(name, pattern) for name in arrays):
                raise OptionError("buffers", f"has {pattern!r}, which matches none of {', '.join([*arrays][:12])}.")
        trained = {
            name: array
            for name, array in arrays.items()
            if array.dtype.kind == "f"
            and np.isfinite(array).all()
            and not any(fnmatchcase(name, pattern) for pattern in (*_STATISTICS, *buffers))
        }
        self.layout = Layout(tuple(trained), tuple(array.shape for array in trained.values()))
        if not self.layout.size:
            raise ModelError("The initial arrays have no parameter to train: none is of finite floats and no buffer.")
        self._floats = np.float64 if any(array.itemsize > 4 for array in trained.values()) else np.float32

    def misfit(self, arrays: Arrays) -> str | None:
        """How they differ from the initial ones, if in more than the width of their numbers.

        An integer that its array's type cannot hold would wrap around, and then pass for any other.
        """
        if odd := sorted(arrays.keys() ^ self.arrays.keys()):
            return f"{'it lacks' if odd[0] in self.arrays else 'it has an unknown'} array {odd[0][:80]!r}"
        for name, (shape, dtype) in self.arrays.items():
            if (found := arrays[name]).shape != shape:
                return f"{name} has shape {list(found.shape)}, not {list(shape)}"
            if not np.can_cast(found.dtype, dtype, "same_kind"):
                return f"{name} is of type {found.dtype.name}, not {dtype.name}"
            if dtype.kind in "iu" and found.size:
                limits = np.iinfo(dtype)
                for value in (int(found.min()), int(found.max())):
                    if not limits.min <= value <= limits.max:
                        return f"{name} has the value {value}, which {dtype.name} cannot hold"
        return None

    def model(self, arrays: Arrays) -> Model:
        """Of arrays without a `misfit`. A float that the model's own type cannot hold becomes infinite."""

        def tensor(name: str) -> Tensor:
            dtype = self.arrays[name][1]
            with np.errstate(over="ignore"):
                own = arrays[name].astype(dtype)
            # PyTorch does little arithmetic on unsigned integers, and halves would round a mean badly.
            wide: dict[str, Any] = {"u": np.int64, "f": np.promote_types(dtype, self._floats)}
            return torch.from_numpy(own.astype(wide.get(dtype.kind, dtype), copy=False))

        trained = set(self.layout.names)
        buffers = {name: tensor(name) for name in self.arrays if name not in trained}
        return Model(Layout.join(map(tensor, self.layout.names)), State(**buffers))

    def named(self, model: Model) -> Arrays:
        tensors = dict(zip(self.layout.names, self.layout.split(model.x), strict=True)) | dict(model.buffers)
        with np.errstate(over="ignore"):
            return {name: tensors[name].numpy().astype(dtype) for name, (_, dtype) in self.arrays.items()}

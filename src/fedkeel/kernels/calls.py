"""Reading the calls to PyTorch that a module makes, for the kernels that trace a forward pass."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from fedkeel.core.dispatch import PrivateGenerator
from fedkeel.kernels.kernel import Unfit

Trace = TypeVar("Trace")

RELUS = {functional.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_}
RESHAPES = {
    *(Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.unflatten, Tensor.squeeze, Tensor.unsqueeze),
    *(torch.reshape, torch.flatten, torch.squeeze, torch.unsqueeze, Tensor.contiguous),
}
CASTS = {Tensor.to, Tensor.float, Tensor.double, Tensor.long, Tensor.type_as}
QUERIES = {"size", "dim", "numel", "__len__", "__get__", "is_contiguous", "is_floating_point"}


def named(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(names, args, strict=False)) | kwargs


def _pair(value: Any) -> list[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * 2 if len(values) == 1 else values


def convolution_geometry(given: dict[str, Any], weight: Tensor) -> dict[str, Any]:
    padding, dilation = given.get("padding", 0), _pair(given.get("dilation", 1))
    if isinstance(padding, str):
        reach = [gap * (side - 1) * (padding == "same") for gap, side in zip(dilation, weight.shape[2:], strict=True)]
        if any(total % 2 for total in reach):
            raise Unfit("a convolution pads one side more than the other")
        padding = [total // 2 for total in reach]
    stride = _pair(given.get("stride", 1))
    return {"stride": stride, "padding": _pair(padding), "dilation": dilation, "groups": given.get("groups", 1)}


def pooling_geometry(given: dict[str, Any]) -> dict[str, Any]:
    return {
        "kernel_size": _pair(given["kernel_size"]),
        "stride": _pair(given.get("stride") or given["kernel_size"]),
        "padding": _pair(given.get("padding", 0)),
        "dilation": _pair(given.get("dilation", 1)),
        "ceil_mode": given.get("ceil_mode", False),
    }


def check_linear(weight: Tensor, bias: Tensor | None) -> None:
    """PyTorch broadcasts other shapes, and C would read past their end."""
    if weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        raise Unfit("a Linear layer has no matrix, or not one bias for each output")


def tensors_among(values: Iterable[Any]) -> list[Tensor]:
    nested = (tensors_among(value) if isinstance(value, tuple | list) else [value] for value in values)
    return [value for each in nested for value in each if isinstance(value, Tensor)]


class Traces(Generic[Trace]):
    """Python code may branch on the size of the batch, so each size is traced before a kernel takes it.

    Args:
        record: Traces a batch with this many rows.

    Attributes:
        usual: The trace that the kernel is made from.
    """

    def __init__(self, record: Callable[[int], Trace], batch_size: int) -> None:
        self._record, self._agree = record, dict[int, bool]()
        self.usual = self._traced(2)
        if batch_size > 1 and not all(map(self.holds_for, (3, min(batch_size, 256)))):
            raise Unfit("its layers depend on the size of the batch")

    def _traced(self, rows: int) -> Trace:
        # Its dropout would otherwise draw from the caller's generator.
        with PrivateGenerator(0):
            return self._record(rows)

    def holds_for(self, rows: int) -> bool:
        if rows not in self._agree:
            try:
                self._agree[rows] = self._traced(rows) == self.usual
            except Exception:
                self._agree[rows] = False
        return self._agree[rows]

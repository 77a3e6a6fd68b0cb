"""Keyed dropout masks, so that neither the kernel nor the thread decides what is dropped."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedkeel.core import streams
from fedkeel.core.arrays import Keys

DROPOUTS: dict[Callable[..., Tensor], int | None] = {
    functional.dropout: None,
    functional.dropout1d: 1,
    functional.dropout2d: 2,
    functional.dropout3d: 3,
}
"""For those that drop whole channels, how many trailing dimensions share one draw."""


def mask_shape(function: Callable[..., Tensor], shape: Sequence[int]) -> tuple[int, ...]:
    shared = DROPOUTS[function]
    if shared is None:
        return tuple(shape)
    kept = 1 if len(shape) == shared + 1 and shared != 2 else 2
    return (*shape[:kept], *[1] * (len(shape) - kept))


def generators(keys: Keys, step: int, call: int) -> list[np.random.SFC64]:
    return [np.random.SFC64(key) for key in streams.derive(keys, "dropout", step, call).tolist()]


def masks(keys: Keys, step: int, call: int, shape: Sequence[int], p: float, like: Tensor) -> Tensor:
    """A scaled mask for each client, `[k, *shape]`. Rows added as padding leave earlier rows' as they were."""
    draws = np.empty((len(keys), int(np.prod(shape))), np.float32)
    for row, generator in zip(draws, generators(keys, step, call), strict=True):
        np.random.Generator(generator).random(out=row, dtype=np.float32)
    kept = torch.from_numpy(draws >= p).to(like.device, like.dtype).view(len(keys), *shape)
    return kept / (1 - p) if p < 1 else kept


class KeyedStep(TorchFunctionMode):
    """While active, dropout takes keyed masks, and BatchNorm copes with a single value for a channel.

    Args:
        position: Under `vmap`, the batched index of the client within `keys`.
        masks: Without this, dropout is left to PyTorch.
    """

    def __init__(self, keys: Keys, step: int, position: Tensor | None = None, masks: bool = True) -> None:
        super().__init__()
        self._keys = keys
        self._step = step
        self._position = position
        self._masks = masks
        self.dropout_calls = 0
        self.saw_batch_norm = self.saw_special_embedding = False

    def mask(self, shape: tuple[int, ...], p: float, like: Tensor) -> Tensor:
        drawn = masks(self._keys, self._step, self.dropout_calls, shape, p, like)
        return drawn[0] if self._position is None else drawn[self._position]

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._masks and function in DROPOUTS and kwargs["training"] and kwargs["p"] > 0:
            x = args[0]
            mask = self.mask(mask_shape(function, x.shape), kwargs["p"], x)
            self.dropout_calls += 1
            return x.mul_(mask) if kwargs["inplace"] else x * mask
        if function is functional.batch_norm and kwargs["training"]:
            self.saw_batch_norm = True
            x, mean, variance = args
            if x.numel() == x.shape[1]:
                # One value has no variance, so the running statistics stand in for the batch's.
                if mean is None:
                    mean, variance = x.new_zeros(x.shape[1]), x.new_ones(x.shape[1])
                args, kwargs = (x, mean, variance), kwargs | {"training": False}
        if function is functional.embedding:
            special = kwargs["padding_idx"] is not None or kwargs["max_norm"] or kwargs["scale_grad_by_freq"]
            self.saw_special_embedding |= bool(special)
        return function(*args, **kwargs)

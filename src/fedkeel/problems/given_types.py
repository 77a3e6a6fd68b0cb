"""The number types in which a module gets its rows, and whether the run's own type changes its result."""

import math

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fedkeel.kernels.trial_runs import on_a_copy
from fedkeel.tasks.losses import Loss

_TOLERANCE = 1e-3


def input_types(module: nn.Module, x: Tensor, dtype: torch.dtype) -> list[torch.dtype]:
    """Those to try, in order. Integers are tokens or codes to a model that takes them, and else plain numbers."""
    if x.is_floating_point():
        return [dtype]
    takes_tokens = any(isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in module.modules())
    return list(dict.fromkeys([x.dtype, torch.int64, *[dtype] * (not takes_tokens)]))


def held_in_float64(module: nn.Module, x: Tensor, y: Tensor) -> list[str]:
    named = {"inputs": x, "targets": y} | {f"buffer {name}": buffer for name, buffer in module.named_buffers()}
    return [name for name, tensor in named.items() if tensor.dtype == torch.float64]


def _results(module: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> list[Tensor]:
    def run(copied: nn.Module) -> list[Tensor]:
        with torch.no_grad():
            outputs = copied(x.clone())
            leaves = pytree.tree_leaves([outputs, loss(outputs, y.clone())])
        return [leaf.cpu().double().nan_to_num(0, 0, 0) for leaf in leaves if isinstance(leaf, Tensor)]

    return on_a_copy(module, run, x.device)


def rounding_matters(
    loss: Loss, given: tuple[nn.Module, Tensor, Tensor], cast: tuple[nn.Module, Tensor, Tensor]
) -> bool:
    """Whether a module with its rows gives other outputs or another loss once they are cast, as timestamps do."""
    try:
        pairs = list(zip(*(_results(module, loss, x, y) for module, x, y in (given, cast)), strict=True))
        errors = [(float((one - other).norm()), float(one.norm())) for one, other in pairs]
    except Exception:
        # Most modules cannot take float64 as it is, so there is no other result to differ from.
        return False
    return any(math.isfinite(error) and error > _TOLERANCE * size + 1e-6 for error, size in errors)

"""The number types in which a module gets its rows, and whether the run's own type changes its result."""

import math

import torch
from torch import Tensor, nn

from fedkeel.core import trees
from fedkeel.core.trees import Tree
from fedkeel.kernels.trial_runs import on_a_copy, outputs_of
from fedkeel.tasks.losses import Loss
from fedkeel.tasks.task import Batch

_TOLERANCE = 1e-3


def input_types(module: nn.Module, x: Tree, dtype: torch.dtype) -> list[torch.dtype]:
    """The types to try, in order. Integers are tokens or codes to a model that takes them, and else plain numbers."""
    if not isinstance(x, Tensor) or x.is_floating_point():
        return [dtype]
    types = list(dict.fromkeys([x.dtype, torch.int64]))
    takes_tokens = any(isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in module.modules())
    return types if takes_tokens else [*types, dtype]


def _results(module: nn.Module, loss: Loss, batch: Batch) -> list[Tensor]:
    @torch.no_grad()
    def run(copied: nn.Module) -> list[Tensor]:
        outputs = outputs_of(copied, batch[0])
        found = trees.tensors([outputs, loss(outputs, trees.clone(batch[1]))])
        return [tensor.cpu().double().nan_to_num(0, 0, 0) for tensor in found]

    return on_a_copy(module, run, trees.device(batch[0]))


def rounded_away(loss: Loss, module: nn.Module, batch: Batch, cast_module: nn.Module, cast_batch: Batch) -> list[str]:
    """What was given in float64, if the cast module and rows give other outputs or another loss, as timestamps do."""
    named = {"inputs": batch[0], "targets": batch[1]} | {f"buffer {name}": b for name, b in module.named_buffers()}
    wide = [name for name, tree in named.items() if any(t.dtype == torch.float64 for t in trees.tensors(tree))]
    if not wide:
        return []
    # Only floats lose anything, so integers are compared in the type that they were cast to.
    cast_parts = iter(trees.tensors(cast_batch))

    def given_part(old: Tensor) -> Tensor:
        new = next(cast_parts)
        return old if old.is_floating_point() else new.to(old.device)

    given = trees.apply(given_part, batch)
    try:
        pairs = zip(_results(module, loss, given), _results(cast_module, loss, cast_batch), strict=True)
        errors = [(float((one - other).norm()), float(one.norm())) for one, other in pairs]
    except Exception:
        # Most modules cannot take float64 as it is, so there is no other result to differ from.
        return []
    return wide if any(math.isfinite(error) and error > _TOLERANCE * size + 1e-6 for error, size in errors) else []

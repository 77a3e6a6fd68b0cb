"""A model that takes a whole batch as keywords and returns its own loss, as Hugging Face's do."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedkeel.core import trees
from fedkeel.core.trees import BatchInputs
from fedkeel.data.collating import LABELS
from fedkeel.data.examples import NO_TARGET
from fedkeel.errors import ModelError
from fedkeel.tasks.losses import Loss
from fedkeel.tasks.outputs import Outputs, Tokens, entry
from fedkeel.tasks.task import Task

_ROUNDING = 1e-2
"""Of a loss that may have been computed in half precision."""


def loss_in(outputs: Any) -> Tensor:
    found = outputs if isinstance(outputs, Tensor) else entry(outputs, "loss")
    # As with `return_dict=False`.
    if found is None and type(outputs) in (tuple, list) and outputs:
        found = outputs[0]
    if not isinstance(found, Tensor):
        keys = f" with {', '.join(map(str, outputs))}" if isinstance(outputs, Mapping) else ""
        raise ModelError(
            f"A batch is one mapping, so the model should return its loss, alone or under the name loss, but it "
            f"returns a {type(outputs).__name__}{keys}. A Hugging Face model needs a head, and {LABELS} in the batch. "
            "To use a loss of your own, give pairs (x, y)."
        )
    if found.dim():
        raise ModelError(
            f"A batch is one mapping, so the model should return its loss as one number, the mean over the batch, "
            f"not shape {list(found.shape)}."
        )
    return found


def _own_loss(outputs: Any, labels: Tensor) -> Tensor:
    loss = loss_in(outputs)
    if labels.is_floating_point():
        return loss
    # Masking may pick no token of a short batch, and a causal model predicts none of a text of one token. The mean
    # over none is NaN, though its gradient is 0.
    predicted = labels[:, 1:] if labels.dim() == 2 else labels
    return torch.where(loss.isnan() & (predicted == NO_TARGET).all(), 0, loss)


class OwnLoss(Loss):
    def __init__(self) -> None:
        super().__init__(_own_loss)


def _tokens(module: nn.Module, x: BatchInputs, labels: Tensor) -> Tokens | None:
    """Which position's logits predict each label, going by where the loss raises made-up labels that alternate."""
    turns = (torch.arange(labels.shape[1], device=labels.device) % 2).expand_as(labels).to(labels).contiguous()
    with torch.enable_grad():
        outputs = Task().outputs(module, replace(trees.clone(x), content=trees.clone(x.content) | {LABELS: turns}))
        logits, loss = entry(outputs, "logits"), loss_in(outputs)
        if not (logits.requires_grad and loss.requires_grad):
            return None
        (slopes,) = torch.autograd.grad(loss, logits, allow_unused=True)
    if slopes is None:
        return None
    raised = (slopes[..., 1] < slopes[..., 0]).long().masked_fill_(~slopes.any(2), -1).unsqueeze(2)
    for shift in (0, 1):
        predicted, wanted = Tokens(shift).aligned(raised, turns)
        counted = predicted[..., 0] >= 0
        if counted.any() and torch.equal(predicted[..., 0][counted], wanted[counted].long()):
            classes = logits.shape[2]
            # A tagger's classes are no vocabulary. Two may equal the number of BERT's token types.
            sizes = {part.num_embeddings for part in module.modules() if isinstance(part, nn.Embedding)}
            return Tokens(shift, is_language=bool(shift) or (classes > 2 and classes in sizes))
    return None


def own_outputs(module: nn.Module, x: BatchInputs, outputs: Any) -> Outputs:
    """What the logits among these outputs stand for, if there are any and the batch has labels."""
    logits, labels = entry(outputs, "logits"), x.content.get(LABELS)
    if not (isinstance(logits, Tensor) and isinstance(labels, Tensor) and logits.dim() and labels.dim()):
        return Outputs()
    # A collator may lay a batch's sequences end to end, in place of padding them.
    if len(logits) != len(labels) or len(labels) != (1 if logits.dim() == 3 and len(labels) == 1 else x.rows):
        return Outputs()
    if logits.numel() == labels.numel() and len(labels) == x.rows:
        given, loss = (logits.float().flatten(), labels.float().flatten()), loss_in(outputs).float()
        squared = (functional.mse_loss(*given) - loss).abs()
        binary = (functional.binary_cross_entropy_with_logits(*given) - loss).abs()
        if min(squared, binary) <= _ROUNDING * loss:
            return Outputs("quantities" if squared < binary else "binary", within=True)
    elif labels.is_floating_point() or logits.shape[-1] < 2:
        return Outputs()
    elif logits.dim() == 2 and labels.numel() == x.rows:
        return Outputs("classes", within=True)
    elif logits.dim() == 3 and labels.dim() == 2 and logits.shape[1] >= labels.shape[1]:
        tokens = _tokens(module, x, labels)
        return Outputs() if tokens is None else Outputs("classes", classes_last=True, within=True, tokens=tokens)
    return Outputs()

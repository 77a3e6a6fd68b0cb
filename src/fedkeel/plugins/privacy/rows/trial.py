"""Trying the model on a few made-up rows, and refusing one that mixes them."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fedkeel.core import streams, trees
from fedkeel.core.arrays import Ints, Keys
from fedkeel.core.options import OptionError
from fedkeel.core.randomness import Randomness
from fedkeel.core.trees import BatchInputs
from fedkeel.errors import describe_failure
from fedkeel.kernels.network import Network
from fedkeel.plugins.privacy.rows.plain import Step
from fedkeel.plugins.privacy.rows.rules import SETTING
from fedkeel.problems.supervised import Supervised
from fedkeel.tasks.task import Batch

TRIAL_UNITS = 4

_POINTS_TRIED = 3
_MOST_NUMBERS_COMPARED = 1 << 20
_REMEDY = 'Use a loss that is a mean over rows and a model that treats each by itself, or privacy.unit = "client".'


def tolerance(like: Tensor) -> float:
    """Wide, because rounding can put one of a large model's activations on the other side of a kink."""
    return float(torch.finfo(like.dtype).eps ** 0.3)


def _has_rows_first(batch: Batch) -> bool:
    count = trees.count_rows(batch[0])
    leaves = pytree.tree_leaves(batch, is_leaf=trees.is_packed)
    return all(isinstance(leaf, Tensor) and leaf.shape[:1] == (count,) for leaf in leaves)


def trial_step(supervised: Supervised, draw: int = 0) -> Step:
    """On the network's own few rows, which under privacy are made up. No client's rows then decide anything."""
    network = supervised.network
    initial = supervised.model.initial
    sample = network.sample(2 * TRIAL_UNITS)
    count = trees.count_rows(sample[0])

    def take(rows: Ints, keys: Keys | None) -> Batch:
        positions = torch.from_numpy(rows % count)
        if not _has_rows_first(sample):
            return trees.rows_of(sample, positions)
        # Made-up rows that are collated again would be other rows.
        x, y = trees.select(sample, positions)
        return replace(x, rows=len(rows)) if isinstance(x, BatchInputs) else x, y

    # Away from the start, where a layer of zeros would leave those before it without a gradient to compare.
    jitter = torch.from_numpy(streams.generator(draw, "trial").standard_normal(len(initial.x))).to(initial.x)
    return Step(network.layout.split(initial.x + 0.01 * jitter), initial.buffers, take, clip=1.0)


def plain_gradient(network: Network, step: Step, rows: Ints, training: bool) -> Tensor:
    """The gradient of these rows' loss, and after it the loss."""
    replica = network.new_replica(training)
    replica.bind([value.clone() for value in step.values], {name: b.clone() for name, b in step.buffers.items()})
    behaviour = network.behaviour(len(rows), training=True)
    with torch.enable_grad(), network.running([behaviour], streams.derive(0), 0, step.values[0].device):
        loss = replica.loss(step.take(rows, None))
        if loss.requires_grad:
            loss.backward()
    pairs = zip(step.values, replica.gradients(), strict=True)
    return network.layout.join(
        [*(torch.zeros_like(value) if own is None else own for value, own in pairs), loss.detach()]
    )


def _draws(network: Network, rows: int, training: bool) -> bool:
    behaviour = network.behaviour(rows, training)
    return behaviour.has_dropout or behaviour.randomness is not Randomness.NONE


def _mixes(supervised: Supervised, draw: int) -> bool:
    """Whether a batch's loss and gradient are neither the sum nor a weighted mean of those of its rows alone."""
    network = supervised.network
    step = trial_step(supervised, draw)
    rows = np.arange(min(TRIAL_UNITS, supervised.train.examples.largest_batch or TRIAL_UNITS))
    modes = [mode for mode in (True, False) if not _draws(network, len(rows), mode)]
    # Draws differ from batch to batch. And rows that cannot be cut out of a batch are not the same when alone.
    if not modes or not _has_rows_first(step.take(rows, None)):
        return False

    def compared(batch: Ints) -> Tensor:
        """Of a large model, some numbers from all along the gradient, and the loss."""
        found = plain_gradient(network, step, batch, modes[0])
        return torch.cat([found[: -1 : 1 + len(found) // _MOST_NUMBERS_COMPARED], found[-1:]])

    try:
        together = compared(rows)
    except Exception:
        # Made-up rows do not suit every model.
        return False
    try:
        alone = torch.stack([compared(row) for row in rows[:, None]])
    except Exception as failure:
        complaint = f"takes each row by itself, and a batch of one row raised {describe_failure(failure)}"
        raise OptionError(SETTING, f"{complaint.rstrip('.')}. {_REMEDY}") from failure
    if not together.isfinite().all():
        return False
    if not alone.isfinite().all():
        return True
    # The last number makes the weights add up to 1.
    size = together.norm()
    basis = torch.cat([alone, size.expand(len(rows), 1)], 1).cpu().double()
    goal = torch.cat([together, size[None]]).cpu().double()
    weights = torch.linalg.lstsq(basis.mT, goal[:, None], driver="gelsd").solution[:, 0]
    error = min(float((weights @ basis - goal).norm()), float((alone.sum(0) - together).norm()))
    precision = torch.bfloat16 if network.trial.behaviour.has_half_precision else together.dtype
    return bool(error > torch.finfo(precision).eps ** 0.5 * size)


def check_rows_are_apart(supervised: Supervised) -> None:
    """Each unit is computed alone, so a model that mixes rows would stay private, but would learn something else."""
    if supervised.network.has_batch_norm:
        raise OptionError(
            SETTING,
            "cannot be used with BatchNorm, which makes a row's gradient depend on the other rows of its batch. Use "
            "GroupNorm or LayerNorm. To freeze pretrained statistics instead, override the module's train() so that it "
            "calls eval() on its BatchNorm layers. model.eval() is not enough, since clients call train().",
        )
    for name, layer in supervised.network.template.named_modules():
        if (
            isinstance(layer, nn.Embedding | nn.EmbeddingBag)
            and layer.scale_grad_by_freq
            and layer.weight.requires_grad
        ):
            raise OptionError(
                SETTING,
                f"cannot be used with scale_grad_by_freq=True in layer {name or type(layer).__name__}, which divides a "
                "token's gradient by its count in the whole batch. Remove that argument.",
            )
    # At several points, since at one of them rounding may put an activation on the other side of a kink.
    if all(_mixes(supervised, draw) for draw in range(_POINTS_TRIED)):
        raise OptionError(
            SETTING,
            "takes each row's gradient by itself, and this model or its loss mixes the rows of a batch, as a Cox, "
            f"contrastive or batch-wide Dice loss does, or a sequence layer without batch_first. {_REMEDY}",
        )

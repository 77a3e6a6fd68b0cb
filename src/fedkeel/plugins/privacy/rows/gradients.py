"""The sum of a batch's clipped gradients, by the fastest way that a trial has shown to be right for the model."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fedkeel.core import streams, trees
from fedkeel.core.arrays import Ints, Keys
from fedkeel.core.options import OptionError
from fedkeel.core.randomness import Randomness
from fedkeel.core.trees import BatchInputs
from fedkeel.data.structured import Stacked
from fedkeel.errors import ExperimentError, describe_failure
from fedkeel.kernels.choose import Choice
from fedkeel.kernels.kernel import Unsupported
from fedkeel.kernels.network import Network
from fedkeel.kernels.trial import refusing_fallbacks
from fedkeel.metrics.held_out import rows_in_a_chunk
from fedkeel.plugins.privacy.rows.batched import BatchedGradients
from fedkeel.plugins.privacy.rows.factors import UnitGradients
from fedkeel.plugins.privacy.rows.plain import PlainGradients, Step
from fedkeel.plugins.privacy.rows.units import Units
from fedkeel.problems.supervised import Supervised
from fedkeel.tasks.task import Batch

_TRIAL_UNITS = 4
_FEWEST_BATCHED = 3
_MOST_BYTES_OF_GRADIENTS = 1 << 28


def _tolerance(like: Tensor) -> float:
    return float(torch.finfo(like.dtype).eps ** 0.45)


def _has_rows_first(batch: Batch) -> bool:
    count = trees.count_rows(batch[0])
    leaves = pytree.tree_leaves(batch, is_leaf=trees.is_packed)
    return all(isinstance(leaf, Tensor) and leaf.shape[:1] == (count,) for leaf in leaves)


def _trial_step(supervised: Supervised) -> Step:
    """On the network's own few rows, which under privacy are made up. No client's rows then decide anything."""
    network = supervised.network
    initial = supervised.model.initial
    sample = network.sample(2 * _TRIAL_UNITS)
    count = trees.count_rows(sample[0])

    def take(rows: Ints, keys: Keys | None) -> Batch:
        positions = torch.from_numpy(rows % count)
        if not _has_rows_first(sample):
            return trees.rows_of(sample, positions)
        # Made-up rows that are collated again would be other rows.
        x, y = trees.select(sample, positions)
        return replace(x, rows=len(rows)) if isinstance(x, BatchInputs) else x, y

    # Away from the start, where a layer of zeros would leave those before it without a gradient to compare.
    jitter = torch.from_numpy(streams.generator(0, "trial").standard_normal(len(initial.x))).to(initial.x)
    return Step(network.layout.split(initial.x + 0.01 * jitter), initial.buffers, take, clip=1.0)


def _without_dropout(network: Network, step: Step, rows: Ints) -> Tensor:
    """The gradient of these rows' loss in evaluation mode, and after it the loss."""
    replica = network.new_replica(training=False)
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


def check_rows_are_apart(supervised: Supervised) -> None:
    """Refuse unless a batch's loss and gradient are a sum or a weighted mean of those of its rows by themselves.

    Each unit is computed alone, so a model that mixes rows would stay private, but would learn something else.
    """
    network = supervised.network
    remedy = 'Use a loss that is a mean over rows and a model that treats each by itself, or privacy.unit = "client".'
    if network.has_batch_norm:
        raise OptionError(
            'privacy.unit = "row"',
            "cannot be used with BatchNorm, which makes a row's gradient depend on the other rows of its batch. Use "
            "GroupNorm or LayerNorm, or keep the BatchNorm layers in evaluation mode.",
        )
    step = _trial_step(supervised)
    rows = np.arange(min(_TRIAL_UNITS, supervised.train.examples.largest_batch or _TRIAL_UNITS))
    try:
        together = _without_dropout(network, step, rows)
    except Exception:
        # Made-up rows do not suit every model.
        return
    try:
        alone = torch.stack([_without_dropout(network, step, row) for row in rows[:, None]])
    except Exception as failure:
        complaint = f"takes each row by itself, and a batch of one row raised {describe_failure(failure)}"
        raise OptionError('privacy.unit = "row"', f"{complaint.rstrip('.')}. {remedy}") from failure
    # Draws that go on in evaluation mode, such as a variational layer's, differ from batch to batch.
    draws = network.behaviour(len(rows), training=False).randomness is not Randomness.NONE
    if draws or not _has_rows_first(step.take(rows, None)):
        return
    if not (together.isfinite().all() and alone.isfinite().all()):
        return
    # The last number makes the weights add up to 1.
    size = together.norm()
    basis = torch.cat([alone, size.expand(len(rows), 1)], 1).cpu().double()
    goal = torch.cat([together, size[None]]).cpu().double()
    weights = torch.linalg.lstsq(basis.mT, goal[:, None], driver="gelsd").solution[:, 0]
    error = min(float((weights @ basis - goal).norm()), float((alone.sum(0) - together).norm()))
    is_half = network.trial.behaviour.has_half_precision
    if error > (0.05 if is_half else _tolerance(together)) * float(size):
        raise OptionError(
            'privacy.unit = "row"',
            "takes each row's gradient by itself, and this model or its loss mixes the rows of a batch, as a Cox, "
            f"contrastive or batch-wide Dice loss does, or a sequence layer without batch_first. {remedy}",
        )


def _formed(parts: list[UnitGradients], like: list[Tensor], unit: int) -> Tensor:
    totals = [torch.zeros_like(value, memory_format=torch.contiguous_format) for value in like]
    for part, total in zip(parts, totals, strict=True):
        part.only(torch.tensor([unit])).add_to(total, total.new_ones(1))
    return torch.cat([total.view(-1) for total in totals])


class ClippedGradients:
    """The batched way where it passes its trial, and otherwise the plain one.

    Attributes:
        choice: Which way was chosen and why, in words.
    """

    def __init__(self, supervised: Supervised, wanted: Choice) -> None:
        network = supervised.network
        examples = supervised.train.examples
        chunk = rows_in_a_chunk(supervised.train, network.activation_bytes) if examples.is_plain else None
        self._most_rows = supervised.training.rule.micro_batch or chunk or supervised.training.rule.batch_size
        self._plain = PlainGradients(network, self._most_rows)
        self._batched: BatchedGradients | None = None
        self._most_units = 1
        self.choice = "loop: one backward pass for each gradient"
        if wanted == "loop":
            return
        try:
            self._try_batched(supervised)
        except Exception as failure:
            reason = str(failure) if isinstance(failure, Unsupported) else f"a trial raised {describe_failure(failure)}"
            if wanted != "auto":
                raise ExperimentError(f'engine.kernel = "{wanted}" cannot run this model, because {reason}.') from None
            self.choice += f"; not batched, because {reason}"
        else:
            self.choice = "batched: it matched one backward pass for each gradient in a trial"

    @refusing_fallbacks()
    def _try_batched(self, supervised: Supervised) -> None:
        network = supervised.network
        if "loss" in supervised.training.needs:
            raise Unsupported("the algorithm has a loss of its own")
        examples = supervised.train.examples
        is_stacked = examples.is_plain or isinstance(examples, Stacked)
        batched = BatchedGradients(network, is_stacked)
        step = _trial_step(supervised)
        keys = streams.derive(0, np.arange(_TRIAL_UNITS))
        formed = 0
        for size in (1,) if supervised.federation.subjects is None else (1, 2):
            rows = np.arange(_TRIAL_UNITS * size).reshape(-1, size)
            parts = batched.gradients(step, rows, keys)
            formed = max(formed, sum(part.formed[0].nbytes for part in parts if part.formed is not None))
            if network.trial.behaviour.randomness is Randomness.NONE:
                expected = [self._plain.gradient(step, own, key) for own, key in zip(rows, keys[:, None], strict=True)]
            else:
                # Only keyed dropout draws the same in both ways.
                parts = BatchedGradients(network, is_stacked, training=False).gradients(step, rows, keys)
                expected = [_without_dropout(network, step, own)[:-1] for own in rows]
            squares = sum((part.squared_norms() for part in parts), expected[0].new_zeros(len(rows)))
            for unit, plain in enumerate(expected):
                error = (_formed(parts, [*step.values], unit) - plain).norm() + (
                    squares[unit].sqrt() - plain.norm()
                ).abs()
                if not error <= _tolerance(plain) * plain.norm():
                    raise Unsupported("it did not match one backward pass for each gradient in a trial")
        self._batched = batched
        self._most_units = max(1, _MOST_BYTES_OF_GRADIENTS // max(formed, 1))

    def add(self, total: Tensor, step: Step, units: Units, keys: Keys) -> None:
        """Add each unit's gradient, scaled down to the clip, to `total`. Units of one size go through together."""
        sizes = units.sizes
        for size in np.unique(sizes).tolist():
            alike = np.flatnonzero(sizes == size)
            most = max(1, min(self._most_units, self._most_rows // size))
            for chosen in np.array_split(alike, -(-len(alike) // most)):
                self._add_alike(total, step, units.only(chosen).rows.reshape(-1, size), keys[chosen])

    def _add_alike(self, total: Tensor, step: Step, rows: Ints, keys: Keys) -> None:
        if self._batched is not None and step.loss is None and len(rows) >= _FEWEST_BATCHED:
            # Real rows can do what the trial's did not, such as differ in shape. The plain way names a real fault.
            with suppress(Exception):
                self._batched.add(total, step, rows, keys)
                return
        self._plain.add(total, step, rows, keys)

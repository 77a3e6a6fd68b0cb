"""The sum of a batch's clipped gradients, by the fastest way that a trial has shown to be right for the model."""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from fedkeel.core import streams
from fedkeel.core.arrays import Ints, Keys
from fedkeel.core.randomness import Randomness
from fedkeel.data.structured import Stacked
from fedkeel.errors import ExperimentError, describe_failure
from fedkeel.kernels.choose import Choice
from fedkeel.kernels.kernel import Unsupported
from fedkeel.kernels.trial import refusing_fallbacks
from fedkeel.metrics.held_out import rows_in_a_chunk
from fedkeel.plugins.privacy.rows.batched import BatchedGradients
from fedkeel.plugins.privacy.rows.factors import UnitGradients
from fedkeel.plugins.privacy.rows.plain import PlainGradients, Step
from fedkeel.plugins.privacy.rows.trial import TRIAL_UNITS, plain_gradient, tolerance, trial_step
from fedkeel.plugins.privacy.rows.units import Units
from fedkeel.problems.supervised import Supervised

_FEWEST_BATCHED = 3
_MOST_BYTES_OF_GRADIENTS = 1 << 28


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
        step = trial_step(supervised)
        keys = streams.derive(0, np.arange(TRIAL_UNITS))
        formed = 0
        for size in (1,) if supervised.federation.subjects is None else (1, 2):
            rows = np.arange(TRIAL_UNITS * size).reshape(-1, size)
            parts = batched.gradients(step, rows, keys)
            formed = max(formed, sum(part.formed[0].nbytes for part in parts if part.formed is not None))
            if network.trial.behaviour.randomness is Randomness.NONE:
                expected = [self._plain.gradient(step, own, key) for own, key in zip(rows, keys[:, None], strict=True)]
            else:
                # Only keyed dropout draws the same in both ways.
                parts = BatchedGradients(network, is_stacked, training=False).gradients(step, rows, keys)
                expected = [plain_gradient(network, step, own, training=False)[:-1] for own in rows]
            squares = sum((part.squared_norms() for part in parts), expected[0].new_zeros(len(rows)))
            for unit, plain in enumerate(expected):
                error = (_formed(parts, [*step.values], unit) - plain).norm() + (
                    squares[unit].sqrt() - plain.norm()
                ).abs()
                if not error <= tolerance(plain) * plain.norm():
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

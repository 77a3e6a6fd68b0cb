"""What a module does when it runs, besides turning inputs into outputs."""

from dataclasses import dataclass

from torch import nn

from fedkeel.core.dispatch import Operation
from fedkeel.core.randomness import Randomness


@dataclass(frozen=True)
class Behaviour:
    """A module's behaviour in training or in evaluation, at one size of batch.

    Attributes:
        side_effect: Why a copy of the module may not serve one client after another, in words.
        reads_values: Its Python sees the values of tensors, so other rows may lead it elsewhere.
        converts_values: It may do so without any operation, as `tolist` does.
        branches: The user's code has branches or loops, so other sizes of batch may lead it elsewhere.
        own_code: Some code of the user's ran, and not just PyTorch's layers.
        attribute: One that it changed, which is neither a parameter nor a buffer.
        written: The parameters that it changed.
        integer_buffer: An integer or Boolean buffer that it changed, such as a counter of steps.
        shares_state: It may change things outside the module, so two threads must not run it at once.
        carried: Such a thing that one step leaves to the next, and so one client to another.
        has_batch_norm: A last batch of one row is then merged with the batch before it.
        recomputes: Its backward pass runs layers again, as activation checkpointing does.
        plain_backward: Its backward pass runs no Python, and so needs no seeding and no guard.
        has_special_embedding: It has one with options that `vmap` would apply to only the first client.
    """

    side_effect: str | None = None
    randomness: Randomness = Randomness.NONE
    reads_values: bool = False
    converts_values: bool = False
    branches: bool = False
    own_code: bool = False
    attribute: str | None = None
    written: frozenset[str] = frozenset()
    integer_buffer: str | None = None
    shares_state: bool = False
    carried: str | None = None
    has_dropout: bool = False
    has_batch_norm: bool = False
    recomputes: bool = False
    plain_backward: bool = False
    has_special_embedding: bool = False
    has_half_precision: bool = False
    operations: frozenset[Operation] = frozenset()

    @property
    def is_known(self) -> bool:
        """Whether every step at this size does just what the watched one did, and leaves nothing behind."""
        return self.side_effect is None and not self.reads_values

    @property
    def obstacle(self) -> str | None:
        """Why no kernel can run its layers for it, or run it for many clients at once, if that is so."""
        reasons = {
            "it draws random numbers other than plain dropout masks": self.randomness is not Randomness.NONE,
            **self._obstacles_to_all,
            "an embedding has padding_idx, max_norm or scale_grad_by_freq": self.has_special_embedding,
        }
        return next((reason for reason, applies in reasons.items() if applies), self.side_effect)

    @property
    def obstacle_to_tracing(self) -> str | None:
        """Why a record of one step's operations cannot stand for the others, if that is so."""
        reasons = {
            **self._obstacles_to_all,
            "it draws random numbers from the process's own generators": self.randomness is Randomness.GLOBAL,
            # In the forward pass, tracing itself sees whether the values that are read can change.
            "its backward pass may look at the values of tensors": self.converts_values and not self.plain_backward,
        }
        return self.side_effect or next((reason for reason, applies in reasons.items() if applies), None)

    @property
    def _obstacles_to_all(self) -> dict[str, bool]:
        return {
            "it recomputes layers in its backward pass": self.recomputes,
            "it computes in half precision, as under autocast": self.has_half_precision,
        }


def unknown(module: nn.Module, reason: str) -> Behaviour:
    """The behaviour of a module that could not be watched, which allows for anything."""
    has_batch_norm = any(isinstance(part, nn.modules.batchnorm._BatchNorm) for part in module.modules())
    return Behaviour(reason, Randomness.GLOBAL, shares_state=True, has_batch_norm=has_batch_norm, recomputes=True)

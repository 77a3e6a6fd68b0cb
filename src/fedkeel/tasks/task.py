"""Calling a user's module on a batch. Every forward pass goes through here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fedkeel.core import trees
from fedkeel.core.trees import BatchInputs, Tree
from fedkeel.tasks.losses import Loss

Batch = tuple[Tree, Tree]
"""Inputs and targets."""

_NO_LOSS = Loss(lambda outputs, targets: targets.new_zeros(()))


@dataclass(frozen=True)
class Task:
    """How a module takes its inputs, and what it is trained to lower.

    Attributes:
        criterion: The loss of outputs and targets. It may be left out where only outputs are wanted.
        gives_rows: The outputs are one tensor with the rows first.
    """

    criterion: Loss = _NO_LOSS
    gives_rows: bool = False

    def outputs(self, module: Callable[..., Any], inputs: Tree) -> Any:
        """The module's outputs. The inputs are its one argument, unless the batch is one mapping of its keywords."""
        if not isinstance(inputs, BatchInputs):
            outputs = module(inputs)
        elif inputs.keywords:
            return module(**inputs.content)
        else:
            outputs = module(inputs.content)
        # Many modules end in `.squeeze()`, which for a batch of one row removes the batch too.
        if self.gives_rows and trees.count_rows(inputs) == 1 and isinstance(outputs, Tensor):
            return outputs if outputs.shape[:1] == (1,) else outputs.unsqueeze(0)
        return outputs

    def loss(self, module: Callable[..., Any], batch: Batch) -> Tensor:
        inputs, targets = batch
        return self.criterion(self.outputs(module, inputs), targets)

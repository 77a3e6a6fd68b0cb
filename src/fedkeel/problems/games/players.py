"""A game as one module, whose gradient is its operator."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from fedkeel.core.arrays import Ints, Keys
from fedkeel.tasks.losses import RowLoss
from fedkeel.tasks.task import Task


class GameTargets(NamedTuple):
    """What comes with a batch's inputs.

    Attributes:
        shares: Each row's weight in the batch's mean, which is 0 for padding.
        extra: What else the game needs of each row, such as its group.
    """

    y: Tensor
    shares: Tensor
    extra: Tensor


Extras = Callable[[Ints, Keys], Tensor]
"""`GameTargets.extra` as `[k, batch, ...]`, from those rows and a key for each client."""


class TensorPlayer(nn.Module):
    """A player that is just a tensor."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.x = nn.Parameter(x.detach().clone())


class Players(nn.Module):
    """Both players as one module. A subclass says what moves them.

    Attributes:
        pads: `potential` honours `shares`, so that batches of unequal size can go together.
        zero_sum: The adversary climbs the potential, where otherwise both players descend it.
    """

    pads: ClassVar[bool] = False
    zero_sum: ClassVar[bool] = False

    def __init__(self, model: nn.Module, adversary: nn.Module | None) -> None:
        super().__init__()
        self.model, self.adversary = model, adversary

    def potential(self, x: Tensor, rows: GameTargets) -> tuple[Tensor, Tensor]:
        """A number whose gradient is the operator, and the loss to report.

        With `detach` each player can have an objective of its own, so the operator need not be a true gradient.
        """
        raise NotImplementedError

    def forward(self, x: Tensor, rows: GameTargets | None = None) -> Any:
        """The loss's value with the potential's gradient. `Network` gives inputs first, and the rest to the result."""
        if rows is None:
            return partial(self, x)
        potential, loss = self.potential(x, rows)
        return loss.detach() + (potential - potential.detach())


class OnOutputs(Players):
    """The adversary sees only the model's outputs, so the model can run on the tuned kernel's layers."""

    pads = True
    adversary: nn.ParameterDict

    def __init__(self, model: nn.Module, loss: RowLoss, **adversary: Tensor) -> None:
        super().__init__(model, nn.ParameterDict(list(adversary.items())))
        self.loss = loss

    def terms(self, outputs: Tensor, rows: GameTargets, *adversary: Tensor) -> tuple[Tensor, Tensor]:
        """For k clients, with everything `[k, ...]`: the sum of their potentials, and each one's loss."""
        raise NotImplementedError

    def potential(self, x: Tensor, rows: GameTargets) -> tuple[Tensor, Tensor]:
        adversary = (part[None] for part in self.adversary.values())
        outputs = Task(gives_rows=True).outputs(self.model, x)
        potential, losses = self.terms(outputs[None], GameTargets(*(part[None] for part in rows)), *adversary)
        return potential, losses[0]


def moving_only(parameter: Tensor, operator: Tensor) -> Tensor:
    """The term of a potential that gives `parameter` this operator, and moves nothing else."""
    return (parameter * operator.detach()).sum()

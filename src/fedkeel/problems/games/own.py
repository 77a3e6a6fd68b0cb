"""The user's own game: an operator `F(x, batch)`, or a loss that a model lowers and an adversary raises."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from fedkeel.core.options import OptionError
from fedkeel.core.randomness import Randomness
from fedkeel.data.examples import as_tensor
from fedkeel.errors import ModelError, blame
from fedkeel.metrics.solutions import Distance
from fedkeel.problems.games.players import GameTargets, Players, TensorPlayer, moving_only
from fedkeel.problems.games.spec import Game, GameContext, PreparedGame

Function = Callable[..., Any]
Numbers = str | list[float] | None


def _described(value: Any) -> str:
    return f"shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"


class _Operator(Players):
    model: TensorPlayer

    def __init__(self, start: TensorPlayer, function: Function) -> None:
        super().__init__(start, None)
        self._function = function

    def potential(self, x: Tensor, rows: GameTargets) -> tuple[Tensor, Tensor]:
        point = self.model.x
        value = self._function(point.detach().clone(), inputs=x, targets=rows.y)
        if not isinstance(value, Tensor) or value.shape != point.shape:
            raise ModelError(
                f"The operator should return a tensor of the shape of x, {list(point.shape)}, which is its mean over "
                f"the batch, not {_described(value)}."
            )
        return moving_only(point, value.to(point.dtype)), point.new_zeros(())


class _MinMax(Players):
    zero_sum = True

    def __init__(self, model: nn.Module, adversary: nn.Module, function: Function) -> None:
        super().__init__(model, adversary)
        self._function = function

    def potential(self, x: Tensor, rows: GameTargets) -> tuple[Tensor, Tensor]:
        players = (player.x if isinstance(player, TensorPlayer) else player for player in (self.model, self.adversary))
        loss = self._function(*players, inputs=x, targets=rows.y)
        if not isinstance(loss, Tensor) or loss.dim():
            raise ModelError(f"The game's loss should be one number as a tensor, a mean, not {_described(loss)}.")
        # Under vmap no tensor shows that it has a gradient.
        if not loss.requires_grad and any(parameter.requires_grad for parameter in self.parameters()):
            raise ModelError("The game's loss depends on neither player. Compute it from the function's own arguments.")
        return loss, loss


@dataclass(frozen=True, kw_only=True)
class OwnGame(Game):
    """Your own operator `F(x, batch)`, or with an adversary your loss `f(model, adversary, batch)`.

    Args:
        args: Further keyword arguments for the function.
        start: A first player that is a tensor, in place of `[model]`: a list of numbers, or `file.py:thing` that
            returns one.
        adversary: The second player: a list of numbers, or `file.py:thing` that returns a tensor or a module.
        solution: Where `start` should end, in the same form. The run then reports `distance`.
        predicts: `[model]` maps inputs to targets, so rows are held out and scored as usual. Without it every row
            trains.
    """

    reference: str
    args: dict[str, Any] = field(default_factory=dict)
    start: Numbers = None
    adversary: Numbers = None
    solution: Numbers = None
    predicts: bool = False

    def check(self) -> None:
        if self.start is None and self.adversary is None:
            raise OptionError("start", "is required for an operator F(x, batch), and adversary for a min-max loss.")
        if self.predicts and not self.has_model:
            raise OptionError("predicts", "needs a model, and this game's first player is a tensor.")
        if self.solution is not None and self.has_model:
            raise OptionError("solution", "is for a first player that is a tensor, and this game's is a model.")

    @property
    def has_model(self) -> bool:
        return self.start is None

    @property
    def supervises(self) -> bool:
        return self.predicts

    def _made(self, key: str, context: GameContext) -> Any:
        if not isinstance(written := getattr(self, key), str):
            return written
        with blame(ModelError, f"{written} failed"):
            return context.code.load(written)()

    def _tensor(self, key: str, made: Any) -> Tensor:
        tensor = made.detach() if isinstance(made, Tensor) and not made.dim() else as_tensor(made, f"game.{key}")
        if not tensor.numel() or not tensor.isfinite().all():
            raise OptionError(f"game.{key}", "should hold at least one number, and only finite ones.")
        return tensor.cpu().double()

    def _player(self, key: str, context: GameContext) -> nn.Module:
        made = self._made(key, context)
        is_module = key == "adversary" and isinstance(made, nn.Module)
        player = context.placed(made if is_module else TensorPlayer(self._tensor(key, made)), key)
        if not any(parameter.requires_grad for parameter in player.parameters()):
            raise ModelError(f"The {key} has no parameter to train.")
        return player

    def _function(self, context: GameContext) -> Function:
        function = context.code.load(self.reference)
        return lambda *players, inputs, targets: function(*players, (inputs, targets), **self.args)

    def prepare(self, context: GameContext) -> PreparedGame:
        if context.supervised is not None:
            model, federation = context.supervised.network.template, context.supervised.federation
        else:
            model = self._player("start", context) if context.model is None else context.placed(context.model, "model")
            federation = context.placed_rows()
        players: Players
        if self.adversary is None:
            assert isinstance(model, TensorPlayer)
            players = _Operator(model, self._function(context))
        else:
            players = _MinMax(model, self._player("adversary", context), self._function(context))
        if self.solution is None:
            return PreparedGame(players, federation, has_loss=players.zero_sum)
        assert isinstance(model, TensorPlayer)
        solution = self._tensor("solution", self._made("solution", context))
        if solution.shape != model.x.shape:
            raise OptionError("game.solution", f"has {_described(solution)}, but the start has {_described(model.x)}.")
        return PreparedGame(
            players, federation, metrics=[Distance(solution.flatten(), is_given=True)], has_loss=players.zero_sum
        )


@dataclass(frozen=True, kw_only=True)
class GivenGame(OwnGame):
    """The objects that were passed to `fedkeel.solve`, by the key that each stands for.

    Attributes:
        bare: The clients hold inputs without targets, and a batch is just those.
    """

    randomness = Randomness.NONE

    objects: dict[str, Any] = field(repr=False)
    bare: bool

    def _made(self, key: str, context: GameContext) -> Any:
        return self.objects[key]

    def _function(self, context: GameContext) -> Function:
        function, bare = self.objects["function"], self.bare
        return lambda *players, inputs, targets: function(*players, inputs if bare else (inputs, targets))

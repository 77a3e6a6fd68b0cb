"""What an algorithm declares about itself."""

from dataclasses import dataclass
from typing import Literal, get_args

from torch import nn

from fedkeel.core.peers import EvaluationSettings
from fedkeel.errors import ModelError

Need = Literal["loss", "phases", "rows", "labels", "features", "linear head", "replies", "public rows"]

NEEDS_EVERYONE = "its duals sum to zero only while every client takes part in every round"
"""Why a setting cannot go with `full_participation`."""


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What an algorithm relies on. Settings that would break it are refused before training.

    Attributes:
        increments: It uploads increments, so the server tracks a sum over all clients.
        prompt_increments: Those move the model at once, and must not be held back by error feedback.
        plain_sgd: Its formulas hold only for local SGD without momentum.
        sgd: They hold only for local SGD, which may have momentum.
        stepped: The entry of its server's state that a round starts from and moves, for `server.momentum`.
        no_momentum: Why `server.momentum` and `server.lookahead` would make it wrong.
        exact_uploads: Why its uploads cannot be clipped or compressed, if error feedback is not enough.
        full_participation: Every client must take part in every round.
        needs_loss: It uses the values of the loss, which an operator that is no gradient does not have.
        regularised: It solves the problem plus a regulariser of its own.
        ignores: Experiment keys, or whole tables, that would have no effect on it.
        needs: What it uses besides descents and means: its own `"loss"`, `"phases"` of a descent, `"rows"` for
            `local.mean`, class `"labels"`, `"features"`, a `"linear head"` that gives the logits from those,
            the single `"replies"` at the server, or `"public rows"`.
        personal: The layers that stay with each client: `"head"`, and all of these classes.
        head: The name of the head, whose input is the features. By default the last layer with parameters to run.
        own_models: Each client's model is the `x` of its own state, and there is no global one.
        also_global: Despite `own_models`, the server's `x` is a model too, to be scored and saved.
        pooled: All rows are moved to one client.
        peer_to_peer: Its round is `cohort.gossip()`, and it has a `mix`. It needs `own_models` too.
        examines: What its `mix` reads off a model on the client's validation rows.
        aggregator: The rule that is part of the algorithm, which is then the default.
        unconstrained: Why it cannot honour a constraint, if projecting its steps is not enough.
        solves_games: It is made for operators, so its runs measure the residual even where there is a loss.
        discloses: What it uploads or relies on that differential privacy for whole clients cannot cover.
        by_group: Its keys that a group of clients may set for itself, which it reads with `local.setting`.
        caution_if_short: A warning for runs in which no client takes more than two local steps.
    """

    increments: bool = False
    prompt_increments: bool = False
    plain_sgd: bool = False
    sgd: bool = False
    stepped: str = "x"
    no_momentum: str = ""
    exact_uploads: str = ""
    full_participation: bool = False
    needs_loss: bool = False
    regularised: bool = False
    ignores: tuple[str, ...] = ()
    needs: tuple[Need, ...] = ()
    personal: tuple[Literal["head"] | type[nn.Module], ...] = ()
    head: str | None = None
    own_models: bool = False
    also_global: bool = False
    pooled: bool = False
    peer_to_peer: bool = False
    examines: EvaluationSettings | None = None
    aggregator: str = "mean"
    unconstrained: str = ""
    solves_games: bool = False
    discloses: str = ""
    by_group: tuple[str, ...] = ()
    caution_if_short: str = ""

    def __post_init__(self) -> None:
        if isinstance(self.needs, str) or not {*self.needs} <= {*get_args(Need)}:
            raise ModelError(f"Traits.needs should be a tuple of some of {get_args(Need)}, not {self.needs!r}.")
        is_layer = [
            kind == "head" or (isinstance(kind, type) and issubclass(kind, nn.Module)) for kind in self.personal
        ]
        if not all(is_layer):
            raise ModelError(
                f'Traits.personal should be a tuple of "head" or classes of layers, not {self.personal!r}.'
            )

    @property
    def uses_model(self) -> bool:
        """Whether it needs a module that is trained on rows, and not just a vector with a gradient."""
        return bool(self.personal or {*self.needs} - {"replies"})

    def require(self, need: Need, what: str) -> None:
        if need not in self.needs:
            raise ValueError(f'it uses {what}, so its traits() should have "{need}" in Traits(needs=...)')

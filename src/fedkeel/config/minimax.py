"""The part of an experiment that makes it a game or constrains it."""

from dataclasses import dataclass, field
from typing import Any

from fedkeel.core.options import as_table
from fedkeel.data.source import RowSource, Source
from fedkeel.problems.constraints import Constraint
from fedkeel.problems.games.own import OwnGame
from fedkeel.problems.games.spec import Game


@dataclass(frozen=True)
class Minimax:
    """What makes an experiment more than a free minimisation. By default, nothing does."""

    game: Game | None = None
    constraints: list[Constraint] = field(default_factory=list)
    rates: dict[str, float] = field(default_factory=dict)

    @property
    def has_model(self) -> bool:
        return self.game is None or self.game.has_model

    @property
    def supervises(self) -> bool:
        return self.game is None or self.game.supervises

    def ignored(self, data: Source) -> dict[str, str]:
        if self.game is not None and not isinstance(data, RowSource):
            return {"game": "affine clients are a game already"}
        if self.supervises:
            return {}
        keys = ["model.loss", "data.group"]
        if isinstance(self.game, OwnGame):
            keys += ["data.test_fraction", "data.validation_fraction"]
        reasons = dict.fromkeys(keys, "this game has no model that predicts the targets")
        return reasons if self.has_model else reasons | {"model": "game.start is this game's first player"}

    def tables(self) -> dict[str, Any]:
        game = None
        if self.game is not None:
            game = as_table(self.game)
            kept = {key: value for key, value in game.items() if key not in ("reference", "objects", "bare")}
            game = {"name": game.get("reference", self.game.name)} | kept
        constraints = [{"name": constraint.name} | as_table(constraint) for constraint in self.constraints]
        return {"game": game, "constraints": constraints or None, "rates": self.rates}

"""An attack from the user's own code."""

import inspect
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property, partial
from types import MethodType

from torch import Tensor

from fedkeel.attacks.attack import Attack, Scene, Victim
from fedkeel.core.own_code import Own, Role
from fedkeel.data.poisoning import Rows
from fedkeel.errors import ExperimentError

_ON_UPDATES = Role(
    "attack",
    ("updates",),
    ("honest", "ids", "start", "shapes", "round", "rng"),
    at_clients=True,
    hint="An attack on rows takes (x, y), by those names.",
)
_ON_ROWS = replace(_ON_UPDATES, hint="", leading=("x", "y"), offered=("id", "rng"), method="poison")


@dataclass(frozen=True, kw_only=True)
class OwnAttack(Own, Attack):
    """[A function or class](plug-ins.md#attacks) that changes the attackers' updates, their rows, or both."""

    role = _ON_UPDATES
    all_at_once = True

    @cached_property
    def poisons(self) -> bool:  # type: ignore[override]
        thing = self.plug_in.thing
        if inspect.isfunction(thing) or isinstance(thing, partial | MethodType):
            return list(inspect.signature(thing).parameters)[:2] == list(_ON_ROWS.leading)
        return callable(getattr(thing, _ON_ROWS.method, None))

    @property
    def changes_updates(self) -> bool:  # type: ignore[override]
        thing = self.plug_in.thing
        return not self.poisons or (callable(thing) and hasattr(thing, _ON_ROWS.method))

    @property
    def colludes(self) -> bool:  # type: ignore[override]
        return self.changes_updates and "honest" in self.plug_in.asks_for()

    def start(self) -> None:
        methods = [name for name, value in vars(type(self.plug_in.thing)).items() if callable(value)]
        if not self.poisons and (close := get_close_matches(_ON_ROWS.method, methods, 1, 0.8)):
            raise ExperimentError(f"{self.plug_in} has {close[0]}, which is never called. Did you mean poison?")
        if self.poisons:
            self.plug_in.asks_for(_ON_ROWS)
        if self.changes_updates:
            self.plug_in.asks_for()

    def corrupt(self, scene: Scene) -> Tensor:
        """It may send NaN, as a faulty client could."""
        moves = scene.moves
        a, d = moves.shape
        # Like the built-in attacks, it falls back on its own updates.
        honest = scene.honest if scene.honest is not None and len(scene.honest) else moves
        offers = {**scene.offers, "honest": honest.clone, "start": scene.base.clone}
        returned = self.plug_in(moves.clone(), offers=offers, occasion=(int(scene.keys[0]),), device=moves.device)
        expected = f"the attackers' updates of shape [{a}, {d}], or one for all of shape [{d}]"
        sent = self.plug_in.tensor(returned, expected).to(moves)
        if sent.shape not in ((a, d), (1, d), (d,)):
            raise self.plug_in.wrong(f"should return {expected}, not {list(sent.shape)}.")
        return sent.expand(a, d)

    def poison(self, x: Tensor, y: Tensor, victim: Victim) -> Rows:
        plug_in = self.plug_in
        offers = {"id": lambda: victim.id}
        returned = plug_in(x.clone(), y.clone(), offers=offers, occasion=(victim.key,), role=_ON_ROWS)
        expected = f"a pair (x, y) of shapes {list(x.shape)} and {list(y.shape)}, as it was given"
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise plug_in.wrong(f"should return {expected}, not a {type(returned).__name__}.")
        new_x, new_y = (plug_in.tensor(part, expected) for part in returned)
        if (new_x.shape, new_y.shape) != (x.shape, y.shape):
            raise plug_in.wrong(f"should return {expected}, not {list(new_x.shape)} and {list(new_y.shape)}.")
        for name, old, new in (("x", x, new_x), ("y", y, new_y)):
            if (old.isfinite() & ~new.isfinite()).any():
                raise plug_in.wrong(f"put NaN or infinity into {name} of client {victim.id}.")
            if not old.is_floating_point() and (new.to(old.dtype) != new).any():
                raise plug_in.wrong(f"returned values in {name} that are no {old.dtype}, as those of the data are.")
        if victim.classes and len(strays := new_y[(new_y != y) & ((new_y < 0) | (new_y >= victim.classes))]):
            complaint = f"gave client {victim.id} the label {strays[0]:g}"
            raise plug_in.wrong(f"{complaint}, and the classes go from 0 to {victim.classes - 1}.")
        return new_x.to(x.dtype), new_y.to(y.dtype)

"""The simulated attackers, and the count of how well they were told apart. No defence sees this."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedkeel.attacks.attack import Attack, Scene
from fedkeel.core import streams
from fedkeel.core.arrays import Bools, Ints
from fedkeel.core.moves import Moves
from fedkeel.core.problem import Problem, Work
from fedkeel.core.state import State
from fedkeel.core.transport import Delivery

Honest = dict[str, Tensor]
"""For each upload, the honest clients' finite rows."""


class Adversary:
    def __init__(self, attack: Attack, problem: Problem) -> None:
        self._attack, self._problem = attack, problem
        self.members: Bools = attack.among(problem.ids)
        self.colludes = attack.colludes
        self._caught = self._wronged = self._missed = 0

    def overhear(self, arrivals: Sequence[tuple[Work, Delivery]]) -> Honest:
        places = [
            (block, row)
            for block, (work, _) in enumerate(arrivals)
            for row in np.flatnonzero(~self.members[work.clients])
        ]
        places.sort(key=lambda place: self._problem.keys[arrivals[place[0]][0].clients[place[1]]])
        heard = {}
        for name in arrivals[0][1].uploads:
            blocks = [delivery.uploads[name].dense() for _, delivery in arrivals]
            finite = [block.norm(dim=1).isfinite().tolist() for block in blocks]
            rows = [blocks[block][row] for block, row in places if finite[block][row]]
            heard[name] = torch.stack(rows) if rows else blocks[0][:0]
        return heard

    def tamper(self, work: Work, delivery: Delivery, message: State, honest: Honest, attackers: int) -> Delivery:
        """Every upload is corrupted. Only an update as wide as the model counts as a move from it."""
        mine = np.flatnonzero(self.members[work.clients])
        if not len(mine) or not delivery.uploads or self._attack.flips_labels:
            return delivery
        at, sent = torch.from_numpy(mine).to(self._problem.device), {}
        for number, (name, moves) in enumerate(delivery.uploads.items()):
            rows, base = moves.dense().clone(), message.get("x") if delivery.starts is None else delivery.starts[at]
            is_move = base is not None and base.shape[-1] == moves.width and (name in delivery.updates or not number)
            scene = Scene(
                moves=rows[at],
                base=base if is_move and base is not None else rows.new_zeros(moves.width),
                keys=streams.derive(work.keys[mine], "attack"),
                fresh=lambda key, width=moves.width: self._problem.fresh(key)[:width],  # type: ignore[misc]
                honest=honest.get(name),
                attackers=attackers,
            )
            rows[at] = self._attack.corrupt(scene)
            sent[name] = Moves.of(rows)
        assert delivery.sent_norms is not None
        return replace(
            delivery,
            updates={name: sent[name] for name in delivery.updates},
            increments={name: sent[name] for name in delivery.increments},
            sent_norms=delivery.sent_norms.index_copy(0, at, next(iter(sent.values())).norms()[at]),
        )

    def tally(self, senders: Ints, rejected: Bools) -> None:
        """Count a defence's decisions on these senders."""
        attacks = self.members[senders]
        self._caught += int(np.count_nonzero(attacks & rejected))
        self._wronged += int(np.count_nonzero(~attacks & rejected))
        self._missed += int(np.count_nonzero(attacks & ~rejected))

    def scores(self) -> dict[str, float]:
        """Over all decisions so far. Each is left out while it has nothing to count."""
        totals = {"defence_precision": self._caught + self._wronged, "defence_recall": self._caught + self._missed}
        return {key: self._caught / total for key, total in totals.items() if total}

    def snapshot(self) -> State:
        return State(counts=torch.tensor([self._caught, self._wronged, self._missed]))

    def restore(self, saved: State) -> None:
        self._caught, self._wronged, self._missed = saved.counts.tolist()

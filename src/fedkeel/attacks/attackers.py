"""The simulated attackers, and the count of how well they were told apart. No defence sees this."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedkeel.attacks.attack import Attack, Scene
from fedkeel.core import streams
from fedkeel.core.arrays import Bools, Ints
from fedkeel.core.messages import ClientResult
from fedkeel.core.model import ModelInfo
from fedkeel.core.moves import Moves
from fedkeel.core.problem import Participants
from fedkeel.core.state import State
from fedkeel.core.training import Work

Honest = dict[str, Tensor]
"""For each upload, the honest clients' finite rows."""


class Attackers:
    def __init__(self, attack: Attack, clients: Participants, model: ModelInfo) -> None:
        self._attack = attack
        self._clients = clients
        self._model = model
        self.members: Bools = attack.among(clients.ids)
        self.colludes = attack.colludes
        self._true_positives = self._false_positives = self._false_negatives = 0

    def overhear(self, replies: Sequence[tuple[Work, ClientResult]]) -> Honest:
        places = [
            (block, row)
            for block, (work, _) in enumerate(replies)
            for row in np.flatnonzero(~self.members[work.clients])
        ]
        places.sort(key=lambda place: self._clients.keys[replies[place[0]][0].clients[place[1]]])
        heard = {}
        for name in replies[0][1].uploads:
            blocks = [result.uploads[name].dense() for _, result in replies]
            finite = [block.norm(dim=1).isfinite().tolist() for block in blocks]
            rows = [blocks[block][row] for block, row in places if finite[block][row]]
            heard[name] = torch.stack(rows) if rows else blocks[0][:0]
        return heard

    def corrupt(self, work: Work, result: ClientResult, message: State, honest: Honest, attackers: int) -> ClientResult:
        """Every upload is corrupted. Only an update as wide as the model counts as a move from it."""
        mine = np.flatnonzero(self.members[work.clients])
        if not len(mine) or not result.uploads or self._attack.flips_labels:
            return result
        at = torch.from_numpy(mine).to(self._model.device)
        sent = {}
        for number, (name, moves) in enumerate(result.uploads.items()):
            rows = moves.dense().clone()
            base = message.get("x") if result.starts is None else result.starts[at]
            is_move = base is not None and base.shape[-1] == moves.width and (name in result.updates or not number)
            scene = Scene(
                moves=rows[at],
                base=base if is_move and base is not None else rows.new_zeros(moves.width),
                keys=streams.derive(work.keys[mine], "attack"),
                fresh=lambda key, width=moves.width: self._model.random_weights(key)[:width],  # type: ignore[misc]
                honest=honest.get(name),
                attackers=attackers,
            )
            rows[at] = self._attack.corrupt(scene)
            sent[name] = Moves.of(rows)
        if (statistics := result.statistics) is not None and statistics.update_norms is not None:
            norms = statistics.update_norms.index_copy(0, at, next(iter(sent.values())).norms()[at])
            statistics = replace(statistics, update_norms=norms)
        return replace(result.with_uploads(sent), statistics=statistics)

    def count_decisions(self, senders: Ints, rejected: Bools) -> None:
        """Count a defence's decisions on these senders."""
        attacks = self.members[senders]
        self._true_positives += int(np.count_nonzero(attacks & rejected))
        self._false_positives += int(np.count_nonzero(~attacks & rejected))
        self._false_negatives += int(np.count_nonzero(attacks & ~rejected))

    def scores(self) -> dict[str, float]:
        """Over all decisions so far. Each is left out while it has nothing to count."""
        totals = {
            "defence_precision": self._true_positives + self._false_positives,
            "defence_recall": self._true_positives + self._false_negatives,
        }
        return {key: self._true_positives / total for key, total in totals.items() if total}

    def snapshot(self) -> State:
        return State(counts=torch.tensor([self._true_positives, self._false_positives, self._false_negatives]))

    def restore(self, saved: State) -> None:
        self._true_positives, self._false_positives, self._false_negatives = saved.counts.tolist()

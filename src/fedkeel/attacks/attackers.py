"""The simulated attackers, and the count of how well they were told apart. No defence sees this."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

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

Block = tuple[Work, ClientResult]


@dataclass(frozen=True)
class Plot:
    """What a round's attackers have in common.

    Attributes:
        attackers: How many of them reply.
        honest: For each upload, the honest clients' finite rows, if they collude.
        agreed: For each upload, the row that each attacker sends, if they decide all at once.
    """

    round: int
    message: State
    attackers: int
    honest: dict[str, Tensor] = field(default_factory=dict)
    agreed: dict[str, dict[int, Tensor]] = field(default_factory=dict)


class Attackers:
    def __init__(self, attack: Attack, clients: Participants, model: ModelInfo) -> None:
        self._attack = attack
        self._clients = clients
        self._model = model
        self.members: Bools = attack.among(clients.ids)
        self.wait_for_all = attack.changes_updates and (attack.colludes or attack.all_at_once)
        self._true_positives = self._false_positives = self._false_negatives = 0

    def _places(self, replies: Sequence[Block], among: Bools) -> list[tuple[int, int]]:
        """The block and row of each of these clients, in an order that depends only on their ids."""
        places = [(i, int(row)) for i, (work, _) in enumerate(replies) for row in np.flatnonzero(among[work.clients])]
        return sorted(places, key=lambda place: self._clients.keys[replies[place[0]][0].clients[place[1]]])

    def confer(self, plot: Plot, replies: Sequence[Block]) -> Plot:
        """The plot once they have seen all of a round's replies."""
        if self._attack.colludes:
            plot = replace(plot, honest=self._overhear(replies))
        if not (self._attack.all_at_once and (places := self._places(replies, self.members))):
            return plot
        clients = [int(replies[block][0].clients[row]) for block, row in places]
        agreed = {}
        for name in replies[0][1].uploads:
            scenes = {block: self._scene(*replies[block], name, plot) for block in dict(places)}
            # A block's scene has only its attackers.
            rows = [(scenes[b], int(self.members[replies[b][0].clients[:row]].sum())) for b, row in places]
            first = rows[0][0]
            whole = replace(
                first,
                moves=torch.stack([scene.moves[row] for scene, row in rows]),
                base=first.base if first.base.dim() == 1 else torch.stack([scene.base[row] for scene, row in rows]),
                keys=np.array([scene.keys[row] for scene, row in rows]),
                offers={
                    "ids": lambda: self._clients.names(np.array(clients)),
                    "round": lambda: plot.round,
                    "shapes": lambda: dict(zip(self._model.layout.names, self._model.layout.shapes, strict=True)),
                },
            )
            agreed[name] = dict(zip(clients, self._attack.corrupt(whole), strict=True))
        return replace(plot, agreed=agreed)

    def _overhear(self, replies: Sequence[Block]) -> dict[str, Tensor]:
        places = self._places(replies, ~self.members)
        heard = {}
        for name in replies[0][1].uploads:
            blocks = [result.uploads[name].dense() for _, result in replies]
            finite = [block.norm(dim=1).isfinite().tolist() for block in blocks]
            rows = [blocks[block][row] for block, row in places if finite[block][row]]
            heard[name] = torch.stack(rows) if rows else blocks[0][:0]
        return heard

    def _scene(self, work: Work, result: ClientResult, name: str, plot: Plot) -> Scene:
        """Of one block's attackers. Only an update as wide as the model counts as a move from it."""
        mine = np.flatnonzero(self.members[work.clients])
        at = torch.from_numpy(mine).to(self._model.device)
        moves = result.uploads[name]
        rows = moves.dense()[at]
        base = plot.message.get("x") if result.starts is None else result.starts[at]
        is_first = name == next(iter(result.uploads))
        is_move = base is not None and base.shape[-1] == moves.width and (name in result.updates or is_first)
        return Scene(
            moves=rows,
            base=base if is_move and base is not None else rows.new_zeros(moves.width),
            keys=streams.derive(work.keys[mine], "attack"),
            fresh=lambda key: self._model.random_weights(key)[: moves.width],
            honest=plot.honest.get(name),
            attackers=plot.attackers,
        )

    def corrupt(self, work: Work, result: ClientResult, plot: Plot) -> ClientResult:
        """Every upload is corrupted."""
        mine = np.flatnonzero(self.members[work.clients])
        if not len(mine) or not result.uploads or not self._attack.changes_updates:
            return result
        at = torch.from_numpy(mine).to(self._model.device)
        sent = {}
        for name, moves in result.uploads.items():
            rows = moves.dense().clone()
            if name in plot.agreed:
                rows[at] = torch.stack([plot.agreed[name][client] for client in work.clients[mine].tolist()])
            else:
                rows[at] = self._attack.corrupt(self._scene(work, result, name, plot))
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

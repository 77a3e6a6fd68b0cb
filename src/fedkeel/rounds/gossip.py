"""The second half of a peer-to-peer round: once every client has sent its model, each mixes in some."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkeel.aggregation import mean
from fedkeel.core.algorithm import Context
from fedkeel.core.arrays import Floats, Ints
from fedkeel.core.peers import Exam, Peers, Trust
from fedkeel.core.problem import Map, Model
from fedkeel.core.state import State, nest, size_in_bytes, unnest
from fedkeel.errors import ModelError, blame
from fedkeel.rounds.inbox import Arrival
from fedkeel.rounds.ledger import Ledger, Links
from fedkeel.rounds.site import Site

HUGE = 1e3
"""A model this many times further away than the receiver's own is large is not shown to any rule."""


@dataclass(frozen=True)
class _Sent:
    """Every valid reply of the round, a row each.

    Attributes:
        models: As the neighbours get them, which for an attacker is not its own.
        held: All that the clients hold after training.
    """

    clients: Ints
    models: Tensor
    moved: Floats
    held: State


class _Received(Peers):
    """`gaps` and `buffer_gaps` are the neighbours' numbers less the client's own."""

    def __init__(self, client: int, own: Model, gaps: Tensor, buffer_gaps: Mapping[str, Tensor], mesh: "Mesh") -> None:
        self._client, self._own, self._gaps, self._buffer_gaps = client, own, gaps, buffer_gaps
        self._examiner = mesh.examiner

    def _exam(self, model: Model, features: bool) -> Exam:
        if self._examiner is None:
            raise ValueError("it examines models, so its traits() should say how in `examines`")
        return self._examiner(self._client, model, features)

    def examine(self, peer: int | None) -> Exam:
        own = self._own
        if peer is None:
            return self._exam(own, features=True)
        buffers = {name: own.buffers[name] + gaps[peer] for name, gaps in self._buffer_gaps.items()}
        return self._exam(Model(own.x + self._gaps[peer], own.buffers.replace(**buffers)), features=True)

    def mixed(self, weights: Tensor) -> Model:
        own, gaps = self._own, self._buffer_gaps
        buffers = {name: own.buffers[name] + torch.tensordot(weights.to(g.dtype), g, 1) for name, g in gaps.items()}
        return Model(torch.addmv(own.x, self._gaps.T, weights), own.buffers.replace(**buffers))

    def rehearse(self, weights: Tensor) -> Exam:
        return self._exam(self.mixed(weights), features=False)


class Mesh:
    """The clients' links. `present` are the clients that take part in the run."""

    def __init__(self, site: Site, present: Ints) -> None:
        self._site, problem, settings = site, site.problem, site.settings
        present = np.sort(present)
        linked = settings.graph.neighbours([problem.ids[client] for client in present], settings.seed)
        self._neighbours = {int(client): present[others] for client, others in zip(present, linked, strict=True)}
        self._degrees = np.zeros(len(problem.ids))
        self._degrees[present] = [len(others) for others in linked]
        examines = site.algorithm.traits().examines
        self.examiner = None if examines is None else problem.examiner(examines, present)
        sendable = {} if settings.local_buffers else problem.initial.buffers
        self._buffers = {n: b for n, b in sendable.items() if mean.is_averaged(b) and n not in problem.private}
        self._bytes_each = problem.initial.x.nbytes + size_in_bytes(self._buffers)
        self._least_size = max(1.0, float(problem.initial.x.norm()))

    def mix(self, arrivals: list[Arrival], ledger: Ledger, context: Context, map_: Map) -> dict[str, Any]:
        sent = self._gather(arrivals, ledger)
        row_of, spoilt = np.full(len(self._degrees), -1), np.zeros(len(self._degrees), np.bool_)
        row_of[sent.clients], spoilt[ledger.work.clients[ledger.spoilt]] = np.arange(len(sent.clients)), True

        def receive(row: int) -> Links:
            neighbours = self._neighbours[int(sent.clients[row])]
            heard = neighbours[(row_of[neighbours] >= 0) | spoilt[neighbours]]
            # In the order of their keys, so that sums do not depend on how the clients are listed.
            heard = heard[np.argsort(self._site.problem.keys[heard])]
            return self._receive(sent, row, heard, row_of[heard], context)

        links = ledger.links = Links.joined(list(map_(receive, np.argsort(sent.clients).tolist())))
        ledger.bytes_up = ledger.bytes_down = int(links.bytes.sum())
        return {"links": len(links.client), "links_accepted": int(links.accepted.sum())}

    def _gather(self, arrivals: list[Arrival], ledger: Ledger) -> _Sent:
        positions = np.concatenate([arrival.positions for arrival in arrivals])
        deliveries = [arrival.delivery for arrival in arrivals]
        models = torch.cat([d.starts + d.updates["dx"].dense() for d in deliveries if d.starts is not None])
        held = State(**{name: torch.cat([d.pending[name] for d in deliveries]) for name in deliveries[0].pending})
        return _Sent(ledger.work.clients[positions], models, ledger.update_norm[positions], held)

    def _receive(self, sent: _Sent, row: int, heard: Ints, rows: Ints, context: Context) -> Links:
        client, held = int(sent.clients[row]), State(**{name: rows[row] for name, rows in sent.held.items()})
        own = Model(held["algorithm/x"], unnest(held, "buffer"))
        valid, at = np.flatnonzero(rows >= 0), torch.from_numpy(rows[rows >= 0]).to(context.device)
        gaps = sent.models[at].sub_(own.x)
        buffer_gaps = {n: mean.buffer_change(own.buffers[n], sent.held[f"buffer/{n}"][at]) for n in self._buffers}
        distances, own_norm = gaps.norm(dim=1), float(own.x.norm())
        if not (sane := distances <= HUGE * max(own_norm, self._least_size)).all():
            valid, gaps, distances = valid[sane.cpu().numpy()], gaps[sane], distances[sane]
            buffer_gaps = {name: rows[sane] for name, rows in buffer_gaps.items()}

        links = Links.unjudged(client, heard, self._bytes_each)
        links.reason[:] = np.where(rows >= 0, "huge", "non-finite")
        if len(valid):
            peers = _Received(client, own, gaps, buffer_gaps, self)
            peers.round, peers.horizon, peers.distances = context.round, context.horizon, distances
            peers.own_norm, peers.own_move = own_norm, float(sent.moved[row])
            larger_degrees = np.maximum(self._degrees[heard[valid]], self._degrees[client])
            peers.metropolis = distances.new_tensor(1 / (1 + larger_degrees))
            with blame(ModelError, f"The mix of {type(self._site.algorithm).__name__} failed"):
                trust: Trust = self._site.algorithm.mix(peers)
                own = peers.mixed(trust.weights)
            links.enter(valid, trust)
        new = held.replace(**nest(algorithm={"x": own.x}, buffer=own.buffers))
        block = State(**{name: tensor[None] for name, tensor in new.items()})
        self._site.store.commit(np.array([client]), block, np.zeros(1, np.int64))
        return links

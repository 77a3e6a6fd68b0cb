"""The second half of a peer-to-peer round: once every client has sent its model, each mixes in some."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkeel.aggregation import mean
from fedkeel.client.runtime import Site
from fedkeel.core.algorithm import Context
from fedkeel.core.arrays import Ints
from fedkeel.core.peers import Exam, Peers
from fedkeel.core.problem import Model
from fedkeel.core.state import State, nest, size_in_bytes, unnest
from fedkeel.core.transport import Engine, Judgement, Parcel
from fedkeel.errors import ModelError, blame
from fedkeel.server.collector import Arrival
from fedkeel.server.log import Ledger, Links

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
    moved: list[float]
    held: State


class _Received(Peers):
    """`gaps` and `buffer_gaps` are the neighbours' numbers less the client's own."""

    def __init__(
        self, client: int, own: Model, gaps: Tensor, buffer_gaps: Mapping[str, Tensor], mixer: "Mixer"
    ) -> None:
        self._client, self._own, self._gaps, self._buffer_gaps = client, own, gaps, buffer_gaps
        self._examiner, self._project = mixer.examiner, mixer.project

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
        return Model(self._project(torch.addmv(own.x, self._gaps.T, weights)), own.buffers.replace(**buffers))

    def rehearse(self, weights: Tensor) -> Exam:
        return self._exam(self.mixed(weights), features=False)


class Mixer:
    """The clients' side of it."""

    def __init__(self, site: Site, present: Ints) -> None:
        self._site, problem = site, site.problem
        examines = site.algorithm.traits().examines
        self.examiner = None if examines is None else problem.examiner(examines, present)
        self.buffers, self.project = travelling_buffers(site), problem.domain.project
        self._least_size = max(1.0, float(problem.initial.x.norm()))

    def mix(self, parcel: Parcel) -> Judgement:
        site, held, context = self._site, parcel.held, self._site.context(parcel.round)
        own, shown, trust = Model(held["algorithm/x"], unnest(held, "buffer")), np.arange(len(parcel.rows)), None
        gaps = parcel.models[parcel.rows].sub_(own.x)
        buffer_gaps = {n: mean.buffer_change(own.buffers[n], parcel.buffers[n][parcel.rows]) for n in self.buffers}
        distances, own_norm = gaps.norm(dim=1), float(own.x.norm())
        sane = distances <= HUGE * max(own_norm, self._least_size)
        for name, rows in buffer_gaps.items():
            sane &= rows.unsqueeze(1).flatten(1).norm(dim=1) <= HUGE * max(1.0, float(own.buffers[name].norm()))
        if not sane.all():
            shown, gaps, distances = shown[sane.cpu().numpy()], gaps[sane], distances[sane]
            buffer_gaps = {name: rows[sane] for name, rows in buffer_gaps.items()}
        if len(shown):
            peers = _Received(parcel.client, own, gaps, buffer_gaps, self)
            peers.round, peers.horizon, peers.distances = context.round, context.horizon, distances
            peers.own_norm, peers.own_move = own_norm, parcel.moved
            peers.metropolis = distances.new_tensor(parcel.metropolis[shown])
            with blame(ModelError, f"The mix of {type(site.algorithm).__name__} failed"):
                trust = site.algorithm.mix(peers)
                own = peers.mixed(trust.weights)
        new = held.replace(**nest(algorithm={"x": own.x}, buffer=own.buffers))
        block = State(**{name: tensor[None] for name, tensor in new.items()})
        site.store.commit(np.array([parcel.client]), block, np.zeros(1, np.int64))
        return Judgement(shown, trust)


def travelling_buffers(site: Site) -> dict[str, Tensor]:
    """The initial values of those that go to a client's neighbours with its model."""
    sendable = {} if site.settings.local_buffers else site.problem.initial.buffers
    return {name: b for name, b in sendable.items() if mean.is_averaged(b) and name not in site.problem.private}


class Mesh:
    """The clients' links. `present` are the clients that take part in the run."""

    def __init__(self, site: Site, present: Ints) -> None:
        self._keys, problem, settings = site.problem.keys, site.problem, site.settings
        present = np.sort(present)
        linked = settings.graph.neighbours([problem.ids[client] for client in present], settings.seed)
        self._neighbours = {int(client): present[others] for client, others in zip(present, linked, strict=True)}
        self._degrees = np.zeros(len(problem.ids))
        self._degrees[present] = [len(others) for others in linked]
        self._mixer = Mixer(site, present)
        self._bytes_each = problem.initial.x.nbytes + size_in_bytes(self._mixer.buffers)

    def mix(self, arrivals: list[Arrival], ledger: Ledger, context: Context, engine: Engine) -> dict[str, Any]:
        sent = self._gather(arrivals, ledger)
        row_of, spoilt = np.full(len(self._degrees), -1), np.zeros(len(self._degrees), np.bool_)
        row_of[sent.clients], spoilt[ledger.work.clients[ledger.spoilt]] = np.arange(len(sent.clients)), True
        buffers, parcels, parts = unnest(sent.held, "buffer"), [], []
        for client in np.sort(sent.clients).tolist():
            neighbours, row = self._neighbours[client], row_of[client]
            heard = neighbours[(row_of[neighbours] >= 0) | spoilt[neighbours]]
            # In the order of their keys, so that sums do not depend on how the clients are listed.
            heard = heard[np.argsort(self._keys[heard])]
            valid = heard[row_of[heard] >= 0]
            rows = torch.from_numpy(row_of[valid]).to(context.device)
            weights = 1 / (1 + np.maximum(self._degrees[valid], self._degrees[client]))
            held = State(**{name: block[row] for name, block in sent.held.items()})
            parcels.append(Parcel(context.round, client, sent.models, buffers, rows, weights, sent.moved[row], held))
            parts.append(Links.unjudged(client, heard, self._bytes_each))
        for part, judgement in zip(parts, engine.relay(parcels, self._mixer.mix), strict=True):
            finite = row_of[part.peer] >= 0
            part.reason[:] = np.where(finite, "lost" if judgement is None else "huge", "non-finite")
            if judgement is None:
                part.decided[:] = False
            elif judgement.trust is not None:
                part.enter(np.flatnonzero(finite)[judgement.shown], judgement.trust)
        ledger.set_aside |= engine.set_aside()
        links = ledger.links = Links.joined(parts)
        # Each model crosses one link, so it counts once, and up and down add to the traffic as they do with a server.
        ledger.bytes_up = int(links.bytes.sum())
        return {"links": len(links.client), "links_accepted": int(links.accepted.sum())}

    def _gather(self, arrivals: list[Arrival], ledger: Ledger) -> _Sent:
        positions = np.concatenate([arrival.positions for arrival in arrivals])
        deliveries = [arrival.delivery for arrival in arrivals]
        models = torch.cat([d.starts + d.updates["dx"].dense() for d in deliveries if d.starts is not None])
        held = State(**{name: torch.cat([d.pending[name] for d in deliveries]) for name in deliveries[0].pending})
        return _Sent(ledger.work.clients[positions], models, ledger.update_norm[positions].tolist(), held)

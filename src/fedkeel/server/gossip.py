"""The server's part in the second half of a peer-to-peer round: relaying each model to the sender's neighbours."""

from typing import Any

import numpy as np
import torch

from fedkeel.core.messages import MixRequest
from fedkeel.core.plan import TrainingPlan
from fedkeel.core.state import State, size_in_bytes, unnest
from fedkeel.core.transport import Transport
from fedkeel.server.collector import ValidReplies
from fedkeel.server.graphs import Graph
from fedkeel.server.history import ClientHistory
from fedkeel.server.log import Links, RoundLog


class Topology:
    """The links between the clients that take part in the run."""

    def __init__(self, graph: Graph, history: ClientHistory, plan: TrainingPlan) -> None:
        present = np.sort(history.present)
        linked = graph.neighbours(history.clients.names(present), plan.seed)
        self._neighbours = {int(client): present[others] for client, others in zip(present, linked, strict=True)}
        self._degrees = np.zeros(len(history.clients))
        self._degrees[present] = [len(others) for others in linked]
        self._bytes_each = plan.model.initial.x.nbytes + size_in_bytes(plan.peer_buffers)

    def relay(self, blocks: list[ValidReplies], log: RoundLog, transport: Transport) -> dict[str, Any]:
        """Have every client with a valid reply mix in its neighbours' models. Returns the round's metrics of that."""
        positions = np.concatenate([replies.positions for replies in blocks])
        results = [replies.result for replies in blocks]
        senders = log.work.clients[positions]
        # As the neighbours get them, which for an attacker is not its own model.
        models = torch.cat([each.starts + each.updates["dx"].dense() for each in results if each.starts is not None])
        pending = State(**{name: torch.cat([each.pending[name] for each in results]) for name in results[0].pending})
        buffers = unnest(pending, "buffer")
        row_of = np.full(len(log.clients), -1)
        row_of[senders] = np.arange(len(senders))
        has_sent = row_of >= 0
        has_sent[log.work.clients[log.non_finite]] = True

        requests = []
        parts = []
        for client in np.sort(senders).tolist():
            neighbours = self._neighbours[client]
            row = row_of[client]
            heard = neighbours[has_sent[neighbours]]
            # In the order of their keys, so that sums do not depend on how the clients are listed.
            heard = heard[np.argsort(log.clients.keys[heard])]
            valid = heard[row_of[heard] >= 0]
            request = MixRequest(
                round=log.round,
                client=client,
                models=models,
                buffers=buffers,
                rows=torch.from_numpy(row_of[valid]).to(models.device),
                metropolis=1 / (1 + np.maximum(self._degrees[valid], self._degrees[client])),
                moved=float(log.update_norm[positions[row]]),
                pending=State(**{name: block[row] for name, block in pending.items()}),
            )
            requests.append(request)
            parts.append(Links.undecided(client, heard, self._bytes_each))
        for part, result in zip(parts, transport.mix(requests), strict=True):
            part.enter(row_of[part.peer] >= 0, result)
        log.faults |= transport.take_faults()
        log.links = links = Links.joined(parts)
        # Each model crosses one link, so it counts once, and up and down add to the traffic as they do with a server.
        log.bytes_up = int(links.bytes.sum())
        return {"links": len(links.client), "links_accepted": int(links.accepted.sum())}

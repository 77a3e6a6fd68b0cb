"""The server's side of one round, as its algorithm sees it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkeel.attacks.attackers import Adversary
from fedkeel.client.runtime import Site
from fedkeel.core.algorithm import Cohort
from fedkeel.core.arrays import Floats, Ints
from fedkeel.core.options import OptionError
from fedkeel.core.problem import Work
from fedkeel.core.state import State, size_in_bytes
from fedkeel.core.transport import Engine
from fedkeel.server.aggregators import EmptyRound, Pool, Pooled, cosines
from fedkeel.server.collector import Inbox
from fedkeel.server.gossip import Mesh
from fedkeel.server.history import Roster
from fedkeel.server.log import Ledger, Uploads


@dataclass(frozen=True)
class Parties:
    """What stays the same from round to round."""

    site: Site
    roster: Roster
    engine: Engine
    adversary: Adversary | None
    mesh: Mesh | None


class Exchange(Cohort):
    """Attributes:
    buffers: The global buffers: as sent, and after `aggregate` as combined. So too the aggregator's `memory`.
    """

    def __init__(self, parties: Parties, round: int, buffers: State, memory: State) -> None:
        self._parties, site, roster = parties, parties.site, parties.roster
        self.context, self.buffers, self.memory = site.context(round), buffers, memory
        clients = (site.budget or roster).sample(round)
        work, self._lost = roster.plan(clients, round)
        self.ledger = Ledger(work)
        self._inbox = Inbox(site, parties.engine, parties.adversary, self.ledger, round)
        weights = roster.weights(clients)
        # Weights that sum to at most 1 cannot make a sum of finite updates overflow.
        self._pool = Pool(self.context, self.ledger, weights / (weights.sum() or 1), roster.shares[clients], buffers)
        if site.budget is not None and site.budget.central:
            self._pool = replace(self._pool, weights=np.full(len(clients), 1 / site.budget.expected_cohort))
        self.uploads: Uploads = []
        self.metrics: dict[str, Any] = {}
        self.has_converged = self._has_exchanged = False

    @cached_property
    def _shown(self) -> Work:
        """Under privacy at the server, who was sampled must not reach the model, so this is the whole population."""
        budget, roster = self._parties.site.budget, self._parties.roster
        return roster.plan(roster.present, self.context.round)[0] if budget and budget.central else self.ledger.work

    @cached_property
    def lr(self) -> Tensor:  # type: ignore[override]
        self._withhold("lr", self._parties.site.settings.rates_follow_rows, "Choose groups by their ids.")
        return self._tensor(self._shown.lr)

    @cached_property
    def steps(self) -> Tensor:  # type: ignore[override]
        self._withhold("steps", self._parties.site.settings.steps_follow_rows, "Set local.steps, and group by ids.")
        return self._tensor(self._shown.steps)

    @cached_property
    def last_round(self) -> Tensor:  # type: ignore[override]
        site, roster = self._parties.site, self._parties.roster
        if site.budget is not None and site.budget.central and site.budget.expected_cohort < len(roster.present):
            raise OptionError("privacy", "hides who was sampled, so the algorithm cannot read cohort.last_round.")
        return torch.from_numpy(roster.last_round[self._shown.clients])

    def _withhold(self, name: str, follows_rows: bool, remedy: str) -> None:
        if follows_rows and self._parties.site.budget is not None:
            raise OptionError("privacy", f"does not cover cohort.{name}, which follows the clients' rows. {remedy}")

    def _tensor(self, values: Floats | Ints | float) -> Tensor:
        return torch.from_numpy(np.array(values, np.float64)).to(self.context.device, self.context.dtype)

    def scheduled(self, lr: float) -> float:
        settings = self._parties.site.settings
        self.metrics["server_lr"] = rate = lr * settings.schedule.factor(self.context.round, settings.horizon)
        return rate

    def note(self, **metrics: float | Tensor) -> None:
        self.metrics |= {name: float(value) for name, value in metrics.items()}

    def converged(self) -> None:
        self.has_converged = True

    def _only_once(self) -> None:
        if self._has_exchanged:
            raise RuntimeError("a round may call cohort.aggregate or cohort.gossip only once")
        self._has_exchanged = True

    def gossip(self, message: State) -> None:
        self._only_once()
        if (mesh := self._parties.mesh) is None:
            raise RuntimeError("it gossips, so its traits() should return Traits(own_models=True, peer_to_peer=True)")
        arrivals = list(self._inbox.collect(message, self.buffers, self._lost, lambda arrival: arrival))
        if not arrivals:
            raise EmptyRound
        self.uploads = [(arrival.positions, arrival.delivery.updates["dx"]) for arrival in arrivals]
        self.metrics |= mesh.mix(arrivals, self.ledger, self.context, self._parties.engine)

    def aggregate(self, message: State, *, download: Tensor | None = None) -> State:
        self._only_once()
        ledger, budget = self.ledger, self._parties.site.budget
        # Single numbers, such as a rate, travel with the framing, and that is not counted in either direction.
        sent = len(ledger.work) * sum(tensor.nbytes for tensor in message.values() if tensor.dim())
        if download is not None:
            sent = int(download.sum()) * self.context.dtype.itemsize
        ledger.bytes_down = sent + len(ledger.work) * size_in_bytes(self.buffers)

        pooled = self._privately(message) if budget is not None and budget.central else self._openly(message)
        self.buffers, self.uploads = self.buffers.replace(**pooled.buffers), pooled.firsts
        if (first := next(iter((pooled.updates | pooled.increments).values()), None)) is not None:
            self.metrics["update_norm"] = float(first.norm())
        if first is not None and budget is None:
            weights = ledger.weight if pooled.updates else self._pool.shares
            cosines(pooled.firsts, first, ledger, weights, self._parties.engine.map)
        share = self._pool.shares[ledger.accepted].sum()
        if budget is not None:
            share = budget.expected_cohort / len(self._parties.roster.present)
        return State(**pooled.updates, **pooled.increments, **pooled.scalars, share=self._tensor(share))

    def _openly(self, message: State) -> Pooled:
        site, pool = self._parties.site, self._pool
        if (rule := site.settings.rule) is None:
            return pool.mean(self._inbox.collect(message, self.buffers, self._lost, pool.sums))
        arrivals = list(self._inbox.collect(message, self.buffers, self._lost, lambda arrival: arrival))
        base, trusting = message.get("x", site.problem.initial.x), rule.name == site.algorithm.traits().aggregator
        pooled, self.memory = pool.by_rule(
            arrivals, rule, self.memory, base, site.problem, trusting, self._parties.engine.map
        )
        return pooled

    def _privately(self, message: State) -> Pooled:
        """The sum over the expected cohort, and noise even if nobody replied: a skipped round would be a release."""
        site, roster, round = self._parties.site, self._parties.roster, self.context.round
        assert site.budget is not None
        total, cohort = Pooled(), site.budget.expected_cohort
        for part in self._inbox.collect(message, self.buffers, self._lost, self._pool.sums):
            total.add(replace(part, firsts=[]))
        widths, bytes_each = site.upload_form(roster.plan(roster.present[:1], round)[0], message, round)
        if total.updates and {name: len(value) for name, value in total.updates.items()} != widths:
            raise OptionError(
                "privacy", f"needs the same updates from every client in every round: {', '.join(widths)}."
            )
        for name, width in widths.items():
            noise = site.budget.draw(site.problem.initial.x.new_empty(width), name, round).div_(cohort)
            total.updates[name] = noise.add_(total.updates.get(name, 0))
        self.ledger.bytes_up = cohort * bytes_each
        self.ledger.bytes_down = cohort * sum(tensor.nbytes for tensor in message.values() if tensor.dim())
        return total

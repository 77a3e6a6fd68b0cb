"""A site's part in a run under `[privacy]`, in which its training rows reach its answers only as clipped updates."""

import hashlib
import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fedkeel.client.runtime import Site
from fedkeel.config.experiment import Experiment
from fedkeel.core.algorithm import Algorithm, Cohort, Context, Local, Reply, Traits
from fedkeel.core.arrays import Ints
from fedkeel.core.moves import Moves
from fedkeel.core.state import State, nest, unnest
from fedkeel.core.transport import Order
from fedkeel.data.examples import fingerprint
from fedkeel.data.groups import Groups
from fedkeel.data.source import Loaded
from fedkeel.privacy.mechanisms import Budget
from fedkeel.privacy.settings import Privacy
from fedkeel.server.history import Roster
from fedkeel.transports.sites import min_rows, uploads
from fedkeel.transports.sites.account import Account, Release
from fedkeel.transports.sites.client import ONLY, Member, order_for
from fedkeel.transports.sites.disk import Disk
from fedkeel.transports.sites.messages import Agreement, Readiness, Refusal, Request, Task
from fedkeel.transports.sites.scoring import Scoring
from fedkeel.transports.sites.single_client import set_up_alone, set_up_made_up
from fedkeel.transports.sites.wire import Tensors, conformed, parsed

log = logging.getLogger("fedkeel.site")

_FREE_ON_RESUME = "rounds", "checkpoint_every", "evaluate_every", "device"


@dataclass(frozen=True, kw_only=True)
class _ZeroUpdates(Algorithm):
    """The client step of another algorithm, with zeros in place of its updates."""

    algorithm: Any

    def traits(self) -> Traits:
        traits: Traits = self.algorithm.traits()
        return traits

    def init_client(self, message: State, context: Context) -> State:
        state: State = self.algorithm.init_client(message, context)
        return state

    def client(self, local: Local, mine: State, message: State) -> Reply:
        reply: Reply = self.algorithm.client(local, mine, message)
        zeros = {name: torch.zeros_like(Moves.of(rows).dense()) for name, rows in reply.updates.items()}
        return replace(reply, updates=zeros)

    def round(self, server: State, cohort: Cohort) -> State:
        raise TypeError("a site has no server")


class PrivateMember(Member):
    def __init__(
        self,
        experiment: Experiment,
        agreement: Agreement,
        loaded: Loaded,
        origins: dict[str, Ints],
        disk: Disk,
        fewest: int,
        account: Account,
    ) -> None:
        super().__init__(experiment, agreement, loaded, origins, disk, fewest)
        assert experiment.privacy is not None
        self._privacy: Privacy = experiment.privacy
        self._account = account
        rows = int(self._problem.rows[0])
        # The length of an epoch depends on what a trial step saw of the model, so that trial is on made-up rows.
        as_many = set_up_made_up(experiment, agreement, self.device, self._problem.ids[0], rows)[0].problem
        steps = int(as_many.steps_per_epoch(ONLY)[0])
        self._readiness = Readiness(rows=rows, steps_per_epoch=steps, loss=None, warnings=0, shares=[])
        self._has_held_out_rows = (held_out := _held_out_only(loaded)) is not None
        if held_out is not None:
            # A module can remember the rows that it has seen, so scoring has one that never sees a training row.
            plain = replace(experiment, engine=replace(experiment.engine, kernel="loop"))
            scored = set_up_alone(plain, agreement, held_out, self.device, self._shapes)[0].problem
            self._scoring = Scoring(scored, private=True)

    def ready(self, request: Request) -> Readiness:
        super().ready(request)
        if self._privacy.at == "client":
            self._account.open(request.terms.run)
        return self._readiness

    def train(self, request: Request, tensors: Tensors) -> tuple[State, State]:
        task, privacy, run = parsed(Task, request.body), self._privacy, request.terms.run
        min_rows.check_update(task.steps, self._batch_size, self._readiness.steps_per_epoch, self._min_rows)
        noise = privacy.noise or task.noise
        assert noise is not None
        order, held = order_for(task, tensors), self._disk.load(request.base)
        if privacy.at == "server":
            return self._update(order, held, noise)

        release = Release(round=task.round, noise=noise, question=_digest(request, task, tensors))
        # A round is released once, so that the coordinator's count of rounds is the site's count of releases. The
        # answer is kept, because computing it again with the same noise would disclose any difference exactly.
        if (earlier := self._account.earlier(run, task.round)) is not None:
            if earlier != release or (kept := self._disk.released(task.round)) is None:
                raise Refusal("round released", f"Round {task.round} was asked for again, and not as it was before.")
            return kept
        self._account.check(run, release, privacy)
        sent, state = self._update(order, held, noise)
        self._disk.keep_release(task.round, sent, state)
        self._account.charge(run, release, privacy)
        return sent, state

    def _update(self, order: Order, held: State, noise: float) -> tuple[State, State]:
        """If training fails, is not finite or sees too few targets in all or in a group, the update is zero.

        A refusal would tell of the rows. That fallback is computed first, from nothing private, so whether this raises
        does not depend on the rows.
        """
        residuals = nest(residual={name: rows.to(self.device) for name, rows in unnest(held, "residual").items()})
        zero = _ZeroUpdates(algorithm=self._experiment.algorithm)
        made_up = self._with_noise(replace(self._site(State()), problem=self._made_up.problem, algorithm=zero), noise)
        one_step = replace(order, work=replace(order.work, steps=np.ones(1, np.int64)))
        idle = made_up.train(one_step, made_up.held(order).replace(**residuals))
        fallback = uploads.delivery_tensors(made_up, idle)
        site = self._with_noise(self._site(held), noise)
        try:
            delivery = site.visit(order)
            per_epoch = int(self._problem.steps_per_epoch(ONLY)[0])
            self._targets.check_update(order.work, delivery, self._batch_size, per_epoch)
            sent = State(**conformed(uploads.delivery_tensors(site, delivery), fallback))
        except Refusal as refusal:
            log.error("%s So this site's update is zero in round %s.", refusal, order.round)
        except Exception:
            log.exception("Training failed in round %s, so this site's update is zero.", order.round)
        else:
            if all(tensor.isfinite().all() for tensor in sent.values()):
                return sent, delivery.pending
            log.error("Training was not finite in round %s, so this site's update is zero.", order.round)
        return fallback, site.held(order).replace(**nest(residual=unnest(idle.pending, "residual")))

    def _with_noise(self, site: Site, noise: float) -> Site:
        """Each new `Budget` draws its own entropy. The budget itself is the account's business."""
        privacy = replace(self._privacy, noise=noise, epsilon=None)
        return replace(site, budget=Budget(privacy, site.settings, Roster(site.problem, site.settings)))

    def score(self, request: Request, tensors: Tensors) -> State:
        """A site's own model has learnt from its training rows without noise, so its scores stay here too."""
        if self._has_own_model or not self._has_held_out_rows:
            return State()
        return super().score(request, tensors)


def _held_out_only(loaded: Loaded) -> Loaded | None:
    """With held-out rows in place of the training rows, or None if there are none."""
    federation, groups = loaded.federation, loaded.groups
    if (stand_in := federation.validation or federation.test) is None:
        return None
    if groups is not None and groups.of_test is not None and federation.validation is None:
        groups = Groups(groups.names, groups.of_test)
    return replace(loaded, federation=replace(federation, train=stand_in), groups=groups)


def _digest(request: Request, task: Task, tensors: Tensors) -> str:
    """Of the coordinator's words alone: whether two requests count as the same must not depend on the rows."""
    tables = {key: value for key, value in request.terms.tables.items() if key not in _FREE_ON_RESUME}
    words = f"{tables}{request.agreement}{task}{sorted(tensors)}".encode()
    return hashlib.sha256(words + fingerprint(*(tensors[name] for name in sorted(tensors)))).hexdigest()

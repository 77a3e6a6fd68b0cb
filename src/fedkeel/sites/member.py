"""A site's part in one run, once the sites have agreed on their rows."""

import hashlib
import hmac
import logging
import math
from dataclasses import replace

import numpy as np
import torch

from fedkeel.core.engine import Order, Parcel
from fedkeel.core.problem import Model, Work
from fedkeel.core.state import State, nest, unnest
from fedkeel.data.examples import fingerprint
from fedkeel.data.source import Loaded
from fedkeel.rounds.budget import Budget
from fedkeel.rounds.gossip import Mixer
from fedkeel.rounds.roster import Roster
from fedkeel.rounds.site import Site
from fedkeel.rounds.store import ClientStore
from fedkeel.runs.experiment import Experiment
from fedkeel.runs.setup import choose_device
from fedkeel.sites import uploads
from fedkeel.sites.disk import Disk
from fedkeel.sites.messages import Agreement, Ending, Mixing, Outline, Readiness, Refusal, Request, Task
from fedkeel.sites.scoring import Scoring
from fedkeel.sites.single_client import outline, set_up_alone, set_up_made_up
from fedkeel.sites.terms import keeps_parameters
from fedkeel.sites.wire import Tensors, parsed

log = logging.getLogger("fedkeel.site")

_ONLY = np.zeros(1, np.int64)
_FREE_ON_RESUME = "rounds", "checkpoint_every", "evaluate_every", "device"
_ROUNDING = 1e-4
_ALL_IN_MEMORY_MB = 1e9


class Member:
    def __init__(self, experiment: Experiment, agreement: Agreement, loaded: Loaded, disk: Disk) -> None:
        self._disk, self._remarks = disk, loaded.remarks
        self.device = choose_device(experiment.general)
        shown = set_up_made_up(experiment, agreement, self.device)[0]
        shapes = shown.predictor.shapes if shown.predictor else None
        setup, self._shares = set_up_alone(experiment, agreement, loaded, self.device, shapes)
        self._setup, self._problem = replace(setup, predictor=shown.predictor), setup.problem
        self._experiment = replace(experiment, model=shown.experiment.model)
        self._scoring = Scoring(self._problem, private=experiment.privacy is not None)
        self.fingerprint = loaded.federation.fingerprint()

    def _site(self, held: State) -> Site:
        store, experiment = ClientStore(self._problem.ids, memory_mb=_ALL_IN_MEMORY_MB), self._setup.experiment
        store.commit(_ONLY, held, _ONLY)
        return Site(self._problem, experiment.algorithm, experiment.round_settings, store)

    def ready(self, request: Request) -> Readiness:
        theirs, ours = parsed(Outline, request.body), outline(self._setup)
        if theirs.shapes != ours.shapes or not math.isclose(theirs.norm, ours.norm, rel_tol=_ROUNDING):
            raise Refusal("other model")
        if self._experiment.algorithm.traits().peer_to_peer and self._takes_part:
            # It finds too few validation rows now, and not after a round of training.
            Mixer(self._site(State()), _ONLY)
        for warning in self._remarks.warnings:
            log.warning(warning)
        private = self._experiment.privacy is not None
        return Readiness(
            rows=int(self._problem.rows[0]),
            steps_per_epoch=int(self._problem.steps_per_epoch(_ONLY)[0]),
            loss=None if private else self._problem.initial_loss,
            warnings=0 if private else len(self._remarks.warnings),
            shares=self._shares,
        )

    @property
    def _takes_part(self) -> bool:
        return self._problem.ids[0] not in map(str, self._experiment.clients.exclude)

    def train(self, request: Request, tensors: Tensors) -> tuple[State, State]:
        """The tensors to send, and the site's new state."""
        task, held = parsed(Task, request.body), self._disk.load(request.base)
        site = self._site(held)
        if self._experiment.privacy is not None:
            site = replace(site, budget=self._budget(site, task, request, nest(sent=tensors, held=held)))
        devices = {key: np.array([value], np.float64) for key, value in task.devices.items()}
        work = Work(_ONLY, np.array([task.lr]), np.array([task.steps]), np.array([task.key], np.uint64), devices)
        delivery = site.visit(Order(task.round, 0, work, unnest(tensors, "message"), unnest(tensors, "buffer")))
        return uploads.delivery_tensors(site, delivery), delivery.pending

    def _budget(self, site: Site, task: Task, request: Request, inputs: State) -> Budget:
        """The site keeps its own books, and takes the coordinator's word only for noise that they allow."""
        privacy, roster = self._experiment.privacy, Roster(self._problem, site.settings)
        assert privacy is not None and task.noise is not None
        if privacy.at == "server":
            return Budget(replace(privacy, noise=task.noise, epsilon=None), site.settings, roster)
        budget = Budget(replace(privacy, noise=privacy.noise or task.noise), site.settings, roster)
        secret, releases = self._disk.releases()
        # The same inputs get the same noise, and so release nothing new. Others must not, or it would cancel.
        tables = {key: value for key, value in request.terms.tables.items() if key not in _FREE_ON_RESUME}
        words = f"{tables}{request.agreement}{task}{sorted(inputs)}".encode()
        digest = hashlib.sha256(words + fingerprint(*(inputs[name] for name in sorted(inputs)))).hexdigest()
        if digest not in releases:
            roster.asked[0] = len(releases)
            if not budget.allows(task.round):
                raise Refusal("budget spent")
            self._disk.note_releases([*releases, digest])
        entropy = np.frombuffer(hmac.digest(secret, digest.encode(), "sha256"), np.uint32)
        budget.restore(State(entropy=torch.tensor(entropy.tolist())))
        return budget

    def mix(self, request: Request, tensors: Tensors) -> tuple[State, State]:
        mixing, site = parsed(Mixing, request.body), self._site(State())
        held = State(**{name: rows[0].to(self.device) for name, rows in self._disk.load(request.base).items()})
        rows, weights = torch.arange(len(mixing.metropolis), device=self.device), np.array(mixing.metropolis)
        parcel = Parcel(
            mixing.round, 0, tensors["models"], unnest(tensors, "buffer"), rows, weights, mixing.moved, held
        )
        judgement = Mixer(site, _ONLY).mix(parcel)
        return uploads.judgement_tensors(judgement, len(rows)), site.store.load(_ONLY, {}, self.device)

    def _own_model(self, request: Request, tensors: Tensors) -> tuple[Model, bool]:
        """The coordinator's model with what this site keeps for itself, and whether all sites use the same."""
        own_x, x, buffers = self._experiment.algorithm.traits().own_models, tensors["x"], unnest(tensors, "buffer")
        if not own_x and not self._site(State()).own_buffers:
            return Model(x, buffers), True
        held = State(**{name: rows[0].to(self.device) for name, rows in self._disk.load(request.base).items()})
        return Model(held.get("algorithm/x", x) if own_x else x, buffers.replace(**unnest(held, "buffer"))), False

    def score(self, request: Request, tensors: Tensors) -> State:
        return self._scoring.tally(*self._own_model(request, tensors))[0]

    def conclude(self, request: Request, tensors: Tensors) -> State:
        model, shared = self._own_model(request, tensors)
        scores = {k: v for k, v in self._scoring.tally(model, shared)[1].items() if isinstance(v, float)}
        self._disk.write_model(self._experiment, self._setup, model, scores)
        log.info("This site's model is in %s.", self._disk.folder.path)
        if not parsed(Ending, request.body).fetch:
            return State()
        if keeps_parameters(self._experiment):
            raise Refusal("other terms", "The coordinator asked for parameters that never leave this site.")
        return uploads.model_tensors(model)

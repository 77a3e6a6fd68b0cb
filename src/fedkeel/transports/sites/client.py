"""A site's part in one run, once the sites have agreed on their rows."""

import logging
import math
from dataclasses import replace

import numpy as np
import torch

from fedkeel.client.runtime import Site
from fedkeel.client.store import ClientStore
from fedkeel.config.experiment import Experiment
from fedkeel.core.arrays import Ints
from fedkeel.core.problem import Model, Work
from fedkeel.core.state import State, unnest
from fedkeel.core.transport import Order, Parcel
from fedkeel.data.federation import Federation
from fedkeel.data.source import Loaded
from fedkeel.factory.setup import choose_device
from fedkeel.models.spec import BuiltIn
from fedkeel.problems import fitting
from fedkeel.problems.games.problem import GameProblem
from fedkeel.problems.games.worst import Worst
from fedkeel.server.gossip import Mixer
from fedkeel.transports.sites import min_rows, uploads
from fedkeel.transports.sites.disk import Disk
from fedkeel.transports.sites.messages import (
    Agreement,
    Ending,
    Mixing,
    Outline,
    Readiness,
    Refusal,
    Request,
    RowForm,
    Task,
)
from fedkeel.transports.sites.run_config import keeps_parameters
from fedkeel.transports.sites.scoring import Scoring
from fedkeel.transports.sites.single_client import outline, set_up_alone, set_up_made_up
from fedkeel.transports.sites.targets import Targets
from fedkeel.transports.sites.wire import Tensors, parsed

log = logging.getLogger("fedkeel.site")

ONLY = np.zeros(1, np.int64)
"""The position of the site in its own problem, which has one client."""

_ROUNDING = 1e-4
_ALL_IN_MEMORY_MB = 1e9


def order_for(task: Task, tensors: Tensors) -> Order:
    devices = {key: np.array([value], np.float64) for key, value in task.devices.items()}
    work = Work(ONLY, np.array([task.lr]), np.array([task.steps]), np.array([task.key], np.uint64), devices)
    return Order(task.round, 0, work, unnest(tensors, "message"), unnest(tensors, "buffer"))


class Member:
    """`origins` are those of the site's `Holding`, and `fewest` is its `min_rows`."""

    def __init__(
        self,
        experiment: Experiment,
        agreement: Agreement,
        loaded: Loaded,
        origins: dict[str, Ints],
        disk: Disk,
        fewest: int,
    ) -> None:
        self._disk, self._training_rows, self._min_rows = disk, loaded.federation.train, fewest
        self.device = choose_device(experiment.general)
        self._made_up = shown = set_up_made_up(experiment, agreement, self.device, loaded.federation.ids[0])[0]
        self._shapes = shown.predictor.shapes if shown.predictor else None
        self._experiment = replace(experiment, model=shown.experiment.model)
        self._check_room(agreement.form, loaded.federation)
        self._targets = Targets(loaded, origins, shown.problem, fewest)
        min_rows.check_targets(self._targets.counts(), fewest, experiment.privacy is not None)
        setup, self._shares = set_up_alone(experiment, agreement, loaded, self.device, self._shapes)
        self._setup, self._problem = replace(setup, predictor=shown.predictor), setup.problem
        if isinstance(self._problem, GameProblem):
            self._targets.cells = self._problem.staged.cells
        # Under privacy a refusal may not depend on training rows, and the update is zero instead.
        if experiment.privacy is None:
            self._targets.check_cells(self._training_rows.rows, "small group")
        self._scoring = Scoring(self._problem, private=experiment.privacy is not None)
        self.fingerprint = loaded.federation.fingerprint()

    def _check_room(self, form: RowForm, federation: Federation) -> None:
        """What is sized by the agreement has no room for a label or token that was too rare to be told."""
        model, game, predictor = self._experiment.model, self._experiment.contest.game, self._made_up.predictor
        counts_classes = isinstance(model, BuiltIn) and predictor is not None and predictor.classifies
        counts_classes |= isinstance(game, Worst) and game.over == "class"
        embeds = isinstance(model, BuiltIn) and model.takes_text and len(form.x_shape) == 1
        if counts_classes and form.highest_label is not None:
            self._check_agreed("label", fitting.label_range(federation)[1], form.highest_label)
        if embeds and form.highest_token is not None:
            self._check_agreed("token", fitting.symbols(federation) - 1, form.highest_token)

    def _check_agreed(self, what: str, highest: int, agreed: int) -> None:
        if highest > agreed:
            raise min_rows.rare_value(what, str(highest), self._min_rows)

    def _site(self, held: State) -> Site:
        store, experiment = ClientStore(self._problem.ids, memory_mb=_ALL_IN_MEMORY_MB), self._setup.experiment
        store.commit(ONLY, held, ONLY)
        return Site(self._problem, experiment.algorithm, experiment.round_settings, store)

    def ready(self, request: Request) -> Readiness:
        # Both ends compare what they built on made-up rows, so that the answer says nothing of the real ones.
        theirs, ours = parsed(Outline, request.body), outline(self._made_up)
        if theirs.shapes != ours.shapes or not math.isclose(theirs.norm, ours.norm, rel_tol=_ROUNDING):
            raise Refusal("other model")
        if self._experiment.algorithm.traits().peer_to_peer and self._takes_part:
            # It finds too few validation rows now, and not after a round of training.
            Mixer(self._site(State()), ONLY)
        for warning in self._setup.remarks.warnings:
            log.warning(warning)
        tried = np.unique(fitting.sample_rows(self._training_rows))
        is_enough = len(tried) >= self._min_rows and not self._targets.are_few(tried)
        return Readiness(
            rows=int(self._problem.rows[0]),
            steps_per_epoch=int(self._problem.steps_per_epoch(ONLY)[0]),
            loss=self._problem.initial_loss if is_enough else None,
            warnings=len(self._setup.remarks.warnings),
            shares=self._shares,
        )

    @property
    def _takes_part(self) -> bool:
        return self._problem.ids[0] not in map(str, self._experiment.clients.exclude)

    @property
    def _batch_size(self) -> int:
        """An algorithm that has no use for batches takes all rows at every step."""
        takes_all = "local.batch_size" in self._experiment.algorithm.traits().ignores
        return int(self._problem.rows[0]) if takes_all else self._experiment.local.batch_size

    def train(self, request: Request, tensors: Tensors) -> tuple[State, State]:
        """The tensors to send, and the site's new state."""
        task, site = parsed(Task, request.body), self._site(self._disk.load(request.base))
        delivery = site.visit(order := order_for(task, tensors))
        # By the steps that were taken, because a solver may stop early.
        steps, per_epoch = max(1, int(delivery.steps[0])), int(self._problem.steps_per_epoch(ONLY)[0])
        min_rows.check_update(steps, self._batch_size, per_epoch, self._min_rows)
        self._targets.check_update(order.work, delivery, self._batch_size, per_epoch)
        return uploads.delivery_tensors(site, delivery), delivery.pending

    def mix(self, request: Request, tensors: Tensors) -> tuple[State, State]:
        if not self._experiment.algorithm.traits().peer_to_peer:
            # Whether a model is near enough to be mixed in would tell of the site's own.
            raise Refusal("other terms", "The coordinator sent peers' models in a run that is not peer to peer.")
        mixing, site = parsed(Mixing, request.body), self._site(State())
        held = State(**{name: rows[0].to(self.device) for name, rows in self._disk.load(request.base).items()})
        rows, weights = torch.arange(len(mixing.metropolis), device=self.device), np.array(mixing.metropolis)
        parcel = Parcel(
            mixing.round, 0, tensors["models"], unnest(tensors, "buffer"), rows, weights, mixing.moved, held
        )
        judgement = Mixer(site, ONLY).mix(parcel)
        return uploads.judgement_tensors(judgement, len(rows)), site.store.load(ONLY, {}, self.device)

    @property
    def _has_own_model(self) -> bool:
        return self._experiment.algorithm.traits().own_models or bool(self._site(State()).own_buffers)

    def _own_model(self, request: Request, tensors: Tensors) -> tuple[Model, bool]:
        """The coordinator's model with what this site keeps for itself, and whether all sites use the same."""
        own_x, x, buffers = self._experiment.algorithm.traits().own_models, tensors["x"], unnest(tensors, "buffer")
        if not self._has_own_model:
            return Model(x, buffers), True
        held = State(**{name: rows[0].to(self.device) for name, rows in self._disk.load(request.base).items()})
        return Model(held.get("algorithm/x", x) if own_x else x, buffers.replace(**unnest(held, "buffer"))), False

    def score(self, request: Request, tensors: Tensors) -> State:
        return self._targets.screened(self._scoring.tally(*self._own_model(request, tensors))[0])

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

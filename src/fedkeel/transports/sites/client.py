"""A site's part in one run, once the sites have agreed on their rows."""

import logging
import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from fedkeel.client.mixing import Mixer
from fedkeel.client.runtime import ClientRuntime
from fedkeel.client.schema import upload_schema
from fedkeel.config.experiment import Experiment
from fedkeel.core.arrays import Ints
from fedkeel.core.messages import ClientResult, FitRequest, MixRequest
from fedkeel.core.model import Model, Models
from fedkeel.core.peers import JudgingRows
from fedkeel.core.state import State, unnest
from fedkeel.core.training import Work
from fedkeel.core.transport import StateStore
from fedkeel.data.agreement import Agreement, RowForm
from fedkeel.data.federation import Federation
from fedkeel.data.source import Loaded
from fedkeel.data.withholding import RareValue
from fedkeel.factory.setup import choose_device
from fedkeel.models.spec import BuiltIn
from fedkeel.problems import fitting
from fedkeel.problems.games.worst import Worst
from fedkeel.server.settings import RoundSettings
from fedkeel.transports.sites import class_weights, final_scores, min_rows, uploads
from fedkeel.transports.sites.disk import Disk
from fedkeel.transports.sites.messages import (
    ConcludeBody,
    EmptyBody,
    FinalBody,
    MixBody,
    ModelOutline,
    Readiness,
    Refusal,
    Reply,
    Request,
    ScoreBody,
    TrainBody,
)
from fedkeel.transports.sites.run_config import keeps_parameters
from fedkeel.transports.sites.scoring import sums_to_send
from fedkeel.transports.sites.setup import outline, set_up_alone, set_up_on_example
from fedkeel.transports.sites.targets import Targets
from fedkeel.transports.sites.wire import Message, Tensors, parsed

log = logging.getLogger("fedkeel.site")

ONLY = np.zeros(1, np.int64)
"""The position of the site in its own problem, which has one client."""

_ROUNDING = 1e-4


@dataclass(frozen=True)
class SiteParts:
    """What a site's client is made from. `origins` are those of its local data set, and the last two its limits."""

    experiment: Experiment
    agreement: Agreement
    loaded: Loaded
    origins: dict[str, Ints]
    disk: Disk
    min_rows: int
    final_scores: bool = True


class SiteClient:
    """Answers a run's requests from the site's rows, with the same `ClientRuntime` that a simulation uses."""

    def __init__(self, parts: SiteParts) -> None:
        experiment = parts.experiment
        agreement = parts.agreement
        loaded = parts.loaded
        self._disk = parts.disk
        self._training_rows = loaded.federation.train
        self._min_rows = parts.min_rows
        self._sends_final_scores = parts.final_scores
        self.device = choose_device(experiment.general)
        self._example, _ = set_up_on_example(experiment, agreement, self.device, loaded.federation.ids[0])
        self._shapes = self._example.predictor.shapes if self._example.predictor else None
        self._experiment = replace(experiment, model=self._example.experiment.model)
        self._check_room(agreement.form, loaded.federation)
        self._targets = Targets(loaded, parts.origins, self._example.problem, parts.min_rows)
        may_refuse = self._example.plan.allowed.data_statistics
        min_rows.check_targets(self._targets.counts(), parts.min_rows, with_training=may_refuse)
        setup, self._shares = set_up_alone(experiment, agreement, loaded, self.device, self._shapes)
        self._setup = replace(setup, predictor=self._example.predictor)
        self._problem = setup.problem
        self._plan = setup.plan
        self._runtime = ClientRuntime(setup.plan, setup.problem.trainer, setup.problem.clients.ids, parts.min_rows)
        self._evaluator = setup.problem.evaluator
        self._targets.cells = setup.cells
        # Where a refusal may not depend on training rows, the update is zero instead.
        if may_refuse:
            self._targets.check_cells(self._training_rows.rows, "small group")
        self.fingerprint = loaded.federation.fingerprint()

    def _check_room(self, form: RowForm, federation: Federation) -> None:
        """What is sized by the agreement has no room for a label or token that was too rare to be told."""
        model = self._experiment.model
        game = self._experiment.minimax.game
        predictor = self._example.predictor
        counts_classes = isinstance(model, BuiltIn) and predictor is not None and predictor.classifies
        counts_classes |= isinstance(game, Worst) and game.over == "class"
        embeds = isinstance(model, BuiltIn) and model.takes_text and len(form.x_shape) == 1
        if counts_classes and form.highest_label is not None:
            self._check_agreed("label", fitting.label_range(federation)[1], form.highest_label)
        if embeds and form.highest_token is not None:
            self._check_agreed("token", federation.symbols - 1, form.highest_token)

    def _check_agreed(self, what: str, highest: int, agreed: int) -> None:
        if highest > agreed:
            raise RareValue(what, str(highest), self._min_rows)

    def ready(self, request: Request) -> Message:
        # Both ends compare what they built on the example batch, so that the answer says nothing of the rows.
        theirs = parsed(ModelOutline, request.body)
        ours = outline(self._example)
        if theirs.shapes != ours.shapes or not math.isclose(theirs.norm, ours.norm, rel_tol=_ROUNDING):
            raise Refusal("other model")
        judges_on: JudgingRows = "validation"
        if self._plan.traits.examines is not None and self._takes_part:
            # It finds a model that cannot be examined now, and not after a round of training.
            Mixer(self._plan, self._problem.trainer)
            (judges_on,) = self._problem.trainer.judging_rows()
        for warning in self._setup.remarks.warnings:
            log.warning(warning)
        tried = np.unique(fitting.sample_rows(self._training_rows))
        is_enough = len(tried) >= self._min_rows and not self._targets.are_few(tried)
        return Readiness(
            rows=len(self._training_rows.rows),
            steps_per_epoch=self._steps_per_epoch,
            loss=self._problem.model.trial.loss if is_enough else None,
            warnings=len(self._setup.remarks.warnings),
            shares=self._shares,
            judges_on=judges_on,
            class_counts=class_weights.to_send(self._experiment, self._example, self._training_rows, self._min_rows),
        )

    @property
    def _takes_part(self) -> bool:
        return self._problem.clients.ids[0] not in map(str, self._experiment.clients.exclude)

    @property
    def _batch_size(self) -> int:
        """An algorithm that has no use for batches takes all rows at every step."""
        takes_all = "local.batch_size" in self._plan.traits.ignores
        return len(self._training_rows.rows) if takes_all else self._plan.step_rule.batch_size

    @property
    def _steps_per_epoch(self) -> int:
        return int(self._problem.clients.steps_per_epoch[0])

    def _fit_request(self, body: TrainBody, tensors: Tensors, settings: RoundSettings) -> FitRequest:
        devices = {key: np.array([value], np.float64) for key, value in body.devices.items()}
        work = Work(ONLY, np.array([body.lr]), np.array([body.steps]), np.array([body.key], np.uint64), devices)
        message = unnest(tensors, "message")
        buffers = unnest(tensors, "buffer")
        keys = self._problem.clients.keys
        return FitRequest(body.round, 0, work, keys, message, buffers, settings.client_transforms())

    def _state(self, version: int, fit: FitRequest) -> State:
        """That version of the site's state as a block of one, or else a new client's."""
        if saved := self._disk.load(version):
            return State(**{name: rows.to(self.device, copy=True) for name, rows in saved.items()})
        return self._runtime.load(fit, StateStore())

    def _own_state(self, version: int) -> State:
        return State(**{name: rows[0].to(self.device) for name, rows in self._disk.load(version).items()})

    def reply(self, request: Request, tensors: Tensors) -> Reply:
        """To any request after set-up, with its tensors as they are."""
        if request.topic in ("train", "mix"):
            sent, state = (self.train if request.topic == "train" else self.mix)(request, tensors)
            return Reply(EmptyBody(), sent, state or None)
        stateless = {"score": self.score, "final": self.final_scores, "conclude": self.conclude}
        if request.topic not in stateless:
            raise Refusal("other terms", f"The coordinator asks for {request.topic}, which this run does not have.")
        return Reply(EmptyBody(), stateless[request.topic](request, tensors))

    def train(self, request: Request, tensors: Tensors) -> tuple[State, State]:
        """The tensors to send, and the site's new state."""
        fit = self._fit_request(parsed(TrainBody, request.body), tensors, self._experiment.round_settings)
        result, taken = self._runtime.fit_with_statistics(fit, self._state(request.base, fit))
        # By the steps that were taken, because a solver may stop early.
        min_rows.check_update(max(1, int(taken.steps[0])), self._batch_size, self._steps_per_epoch, self._min_rows)
        self._targets.check_update(fit.work, taken, self._batch_size, self._steps_per_epoch)
        return uploads.result_tensors(self._plan, fit, result), result.pending

    def as_received(self, request: Request, tensors: Tensors, sent: Tensors) -> ClientResult:
        """What a coordinator would make of the tensors that `train` gave."""
        fit = self._fit_request(parsed(TrainBody, request.body), tensors, RoundSettings())
        return uploads.read_result(self._plan, fit, upload_schema(self._plan, fit), sent)

    def mix(self, request: Request, tensors: Tensors) -> tuple[State, State]:
        if not self._plan.traits.peer_to_peer:
            # Whether a model is near enough to be mixed in would tell of the site's own.
            raise Refusal("other terms", "The coordinator sent peers' models in a run that is not peer to peer.")
        mixing = parsed(MixBody, request.body)
        rows = torch.arange(len(mixing.metropolis), device=self.device)
        weights = np.array(mixing.metropolis)
        models = tensors["models"]
        buffers = unnest(tensors, "buffer")
        held = self._own_state(request.base)
        mix = MixRequest(mixing.round, 0, models, buffers, rows, weights, mixing.moved, held)
        result, state = Mixer(self._plan, self._problem.trainer).mix(mix)
        return uploads.mix_tensors(result, len(rows)), state

    def _models(self, request: Request, body: ScoreBody, tensors: Tensors) -> Models:
        """The coordinator's model with what this site keeps for itself."""
        sent = Model(tensors["x"], unnest(tensors, "buffer"))
        if self._plan.has_one_model or not body.own:
            return Models(sent)
        own = self._plan.client_model(sent, self._own_state(request.base))
        if self._plan.personalises and body.work is not None:
            if (tuning := self._plan.fine_tuning) is not None and tuning.steps:
                min_rows.check_update(tuning.steps, self._batch_size, self._steps_per_epoch, self._min_rows)
            fit = self._fit_request(body.work, tensors, RoundSettings())
            held = self._state(request.base, fit) if self._plan.algorithm.has_personalise else State()
            own = self._runtime.personalise(fit, held, own)
        return Models(None, lambda client: own)

    def score(self, request: Request, tensors: Tensors) -> State:
        body = parsed(ScoreBody, request.body)
        if body.own and not (self._plan.has_one_model or self._plan.allowed.client_models):
            return State()
        evaluation = self._evaluator.evaluate(self._models(request, body, tensors), map)
        return self._targets.screened(sums_to_send(evaluation, self._plan.allowed))

    def final_scores(self, request: Request, tensors: Tensors) -> State:
        if not (self._sends_final_scores and self._plan.allowed.final_scores):
            return final_scores.WITHHELD
        body = parsed(FinalBody, request.body)
        held_out = self._evaluator.held_out(self._models(request, body, tensors), map)
        return final_scores.answer(held_out, body, unnest(tensors, "whole"), self._min_rows)

    def conclude(self, request: Request, tensors: Tensors) -> State:
        body = parsed(ConcludeBody, request.body)
        models = self._models(request, body, tensors)
        scores = {k: v for k, v in self._evaluator.evaluate(models, map).scores.items() if isinstance(v, float)}
        setup = self._setup
        if setup.predictor is not None and body.choices is not None:
            setup = replace(setup, predictor=replace(setup.predictor, choices=body.choices))
        self._disk.write_model(self._experiment, setup, models.of(0), scores)
        log.info("This site's model is in %s.", self._disk.folder.path)
        if not body.fetch:
            return State()
        if keeps_parameters(self._experiment):
            raise Refusal("other terms", "The coordinator asked for parameters that never leave this site.")
        return uploads.model_tensors(models.of(0))

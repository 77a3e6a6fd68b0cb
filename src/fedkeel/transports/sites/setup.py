"""Setting an experiment up for one site: on its own rows, or on an example batch of the agreed form.

A module may take its shapes from its first input, so a party without rows needs an example to build it. The example
gives the model's description and the form of the scores' sums. No round trains on it or scores it.
"""

import math
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from fedkeel.config.experiment import Experiment
from fedkeel.core import streams
from fedkeel.core.arrays import Bools, Floats
from fedkeel.core.model import Models
from fedkeel.core.options import Options
from fedkeel.core.problem import Problem
from fedkeel.core.state import State
from fedkeel.core.usercode import UserCode
from fedkeel.data.agreement import Agreement
from fedkeel.data.batch_forms import made_up
from fedkeel.data.examples import Examples, GivenLabels, TensorExamples
from fedkeel.data.federation import Federation, Split
from fedkeel.data.groups import Groups
from fedkeel.data.source import Loaded
from fedkeel.errors import SiteError
from fedkeel.factory.setup import Setup, set_up
from fedkeel.metrics.disparity import Disparity
from fedkeel.models.spec import ModelSpec, Shapes
from fedkeel.problems.games.spec import Game, GameContext, PreparedGame
from fedkeel.problems.games.worst import Worst
from fedkeel.server.client_settings import Clients
from fedkeel.storage.schema import parse_preprocessing
from fedkeel.transports.sites.messages import ModelOutline
from fedkeel.transports.sites.scoring import sums_to_send
from fedkeel.transports.sites.settings import FlowerSettings

MOST_NUMBERS_IN_A_ROW = 1 << 26

_EXAMPLE_ROWS = 4


def _example_rows(agreement: Agreement, site: str, training_rows: int) -> Loaded:
    form = agreement.form
    rng = streams.generator(0, "made up")
    n = _EXAMPLE_ROWS
    if max(math.prod(form.x_shape), math.prod(form.y_shape)) > MOST_NUMBERS_IN_A_ROW:
        raise SiteError(f"The sites' rows are over the limit of {MOST_NUMBERS_IN_A_ROW:,} numbers each.")

    def integers(shape: list[int], lowest: int, highest: int) -> torch.Tensor:
        """Both ends occur, since the number of classes or tokens is read off them.

        The rest are the two lowest. The highest may be a mark such as 255, far above those that the model has.
        """
        drawn = torch.from_numpy(rng.integers(lowest, min(lowest + 1, highest) + 1, (n, *shape)))
        drawn[0], drawn[1] = lowest, highest
        return drawn

    x, y = (torch.from_numpy(rng.random((n, *shape), np.float32)) for shape in (form.x_shape, form.y_shape))
    if form.x_kind == "integer":
        x = integers(form.x_shape, *((-1, 1) if form.highest_token is None else (0, form.highest_token)))
    elif form.x_kind != "float":
        x = x > 0.5 if form.x_kind == "boolean" else (255 * x).to(torch.uint8)
    y = y if form.highest_label is None else integers(form.y_shape, 0, form.highest_label)
    given = GivenLabels(form.column, form.boolean_labels)
    examples: Examples = TensorExamples(x, y, torch.float32 if form.x_kind == "pixels" else None, given)
    if form.structured is not None:
        examples = made_up(form.structured, y, given)
    split = Split(examples, np.arange(n), np.array([0, n]))
    fitted = None if agreement.preprocessing is None else parse_preprocessing(agreement.preprocessing.encode())
    groups = None if agreement.groups is None else Groups(agreement.groups, np.arange(n) % len(agreement.groups))
    train = Split(examples, np.arange(training_rows) % n, np.array([0, training_rows]))
    return Loaded(Federation([site], train, split, split, fitted), None, None, groups=groups)


@dataclass(frozen=True, kw_only=True)
class _Shaped(ModelSpec):
    """A model for all sites' labels and tokens, though this one may lack some."""

    spec: Any
    shapes: Any

    def build(self, shapes: Shapes, code: UserCode) -> nn.Module:
        built: nn.Module = self.spec.build(self.shapes, code)
        return built


@dataclass(frozen=True)
class _ContextAmongSites(GameContext):
    """It notes each set of this site's own shares in `asked`, and gives those of all sites once they are known."""

    agreed: list[list[float]] | None
    asked: list[list[float]]

    def shares(self, groups: Groups, counts: Bools | bool = True) -> Floats:
        self.asked.append(super().shares(groups, counts).tolist())
        return np.ones(len(groups.names)) if self.agreed is None else np.array(self.agreed[len(self.asked) - 1])


@dataclass(frozen=True, kw_only=True)
class _AmongSites(Game):
    """A game whose groups, classes and clients are those of all sites."""

    game: Any
    sites: list[str]
    agreement: Any
    asked: Any = field(default_factory=list)

    @property
    def has_model(self) -> bool:
        return bool(self.game.has_model)

    @property
    def supervises(self) -> bool:
        return bool(self.game.supervises)

    def shapes(self, usual: Shapes) -> Shapes:
        game: Game = self.game
        return game.shapes(usual)

    def prepare(self, context: GameContext) -> PreparedGame:
        game: Game = self.game
        parts = {part.name: getattr(context, part.name) for part in fields(context)}
        context = _ContextAmongSites(**parts, agreed=self.agreement.shares, asked=self.asked)
        if not isinstance(game, Worst) or (groups := self._parts(game, context.federation)) is None:
            return game.prepare(context)
        assert context.supervised is not None
        prepared = replace(game, over="group").prepare(replace(context, groups=groups))
        scored = context.supervised
        measure = Disparity(scored, groups, scored.federation.splits, game.over)
        return replace(prepared, metrics=[measure])

    def _parts(self, game: Worst, federation: Federation) -> Groups | None:
        own = federation.train.examples
        test = federation.test
        form = self.agreement.form
        tables = [own, *([test.examples] if test is not None and test.examples is not own else [])]
        if game.over == "client":
            place = self.sites.index(federation.ids[0])
            return Groups(self.sites, *(np.full(len(table), place) for table in tables))
        if game.over == "class" and form.highest_label is not None and not form.y_shape and own.y.min() >= 0:
            return Groups(list(map(str, range(form.highest_label + 1))), *(table.y.numpy() for table in tables))
        return None


def set_up_alone(
    experiment: Experiment, agreement: Agreement, loaded: Loaded, device: torch.device, shapes: Shapes | None = None
) -> tuple[Setup[Problem], list[list[float]]]:
    """The set-up and, for a game that weighs groups by their part of the objective, their shares in these rows.

    Args:
        shapes: Those of the model, if they are not to be read off these rows.
    """
    assert isinstance(experiment.engine, FlowerSettings)
    # Cohorts and aggregators are the coordinator's business, and would be refused for a single client.
    alone = replace(experiment, clients=Clients(weighting="uniform"), aggregator=Options(), early_stopping=None)
    if agreement.class_counts is not None:
        loaded = replace(loaded, class_counts=np.array(agreement.class_counts))
    if shapes is not None and (spec := experiment.model) is not None:
        common = {part.name: getattr(spec, part.name) for part in fields(ModelSpec)}
        model = _Shaped(spec=spec, shapes=shapes, **common)
        alone = replace(alone, model=model)
    if experiment.minimax.game is None:
        return set_up(alone, device, loaded), []
    game = _AmongSites(game=experiment.minimax.game, sites=experiment.engine.sites, agreement=agreement)
    return set_up(replace(alone, minimax=replace(alone.minimax, game=game)), device, loaded), game.asked


def set_up_on_example(
    experiment: Experiment, agreement: Agreement, device: torch.device, site: str, training_rows: int = _EXAMPLE_ROWS
) -> tuple[Setup[Problem], list[list[float]]]:
    """It takes single steps on a few rows, which is not worth the trials that choose a kernel."""
    rows = _example_rows(agreement, site, training_rows)
    plain = replace(experiment.engine, kernel="loop")
    return set_up_alone(replace(experiment, engine=plain), agreement, rows, device)


def sums_form(example: Setup[Problem]) -> State:
    """The names, shapes and types of all the sums that a site may send."""
    initial = example.problem.model.initial
    models = Models(initial) if example.plan.has_one_model else Models(None, lambda client: initial)
    return sums_to_send(example.problem.evaluator.evaluate(models, map), example.plan.allowed)


def outline(setup: Setup[Problem]) -> ModelOutline:
    model = setup.problem.model
    weights = model.weights(model.initial) | model.adversary(model.initial)
    norm = math.hypot(*(float(tensor.double().nan_to_num(0, 0, 0).norm()) for tensor in weights.values()))
    return ModelOutline(shapes=dict(zip(model.layout.names, map(list, model.layout.shapes), strict=True)), norm=norm)

"""A Flower app's nodes as the clients of a round. Flower samples them and carries the messages, so by the time that
the server runs, their replies have all arrived."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch

from fedkeel.config.experiment import Experiment
from fedkeel.core.arrays import Ints
from fedkeel.core.evaluation import Evaluation
from fedkeel.core.messages import ClientResult, ClientStatistics, FitRequest
from fedkeel.core.model import Model, ModelInfo, Models
from fedkeel.core.moves import Moves
from fedkeel.core.problem import Participants
from fedkeel.core.state import State
from fedkeel.core.transport import Out, Transport
from fedkeel.sampling.sampler import Sampler
from fedkeel.server.server import OVERFLOW, RoundResult, Server
from fedkeel.transports.flower.arrays import ArrayLayout, Arrays


@dataclass(frozen=True)
class Trained:
    """What one node sent back."""

    model: Model
    examples: float
    loss: float | None


@dataclass(frozen=True)
class _ArrivedReplies(Transport):
    """`replies` and `faults` are by the nodes' positions."""

    replies: dict[int, Trained]
    faults: dict[int, str]

    def fit(self, requests: list[FitRequest], receive: Callable[[ClientResult], Out]) -> Iterator[Out]:
        for request in requests:
            if (trained := self.replies.pop(int(request.work.clients[0]), None)) is not None:
                yield receive(_result(request, trained))

    def take_faults(self) -> dict[int, str]:
        return self.faults

    def evaluate(self, models: Models) -> Evaluation:
        """Flower's own loop has the nodes evaluate, with the app's metrics."""
        return Evaluation()


def _result(request: FitRequest, trained: Trained) -> ClientResult:
    moves = Moves.of((trained.model.x - request.message.x)[None])
    unknown = np.zeros(1, np.int64)
    # These clients apply no transforms, so that is done for them.
    updates, _ = request.transforms.at_client({"dx": moves}, (), {}, request)
    loss = None if trained.loss is None else torch.tensor([trained.loss], dtype=torch.float64)
    return ClientResult(
        round=request.round,
        block=request.block,
        updates=updates,
        buffers=State(**trained.model.stacked_buffers(1)),
        statistics=ClientStatistics(loss, unknown, unknown, moves.norms(), np.ones(1, np.bool_)),
    )


class _FlowersCohort(Sampler):
    cohort: Ints

    def sample(self, round: int) -> Ints:
        return self.cohort

    choose = sample


@dataclass(frozen=True)
class Step:
    """A round's result, with the next `arrays` unless it was skipped.

    Attributes:
        overflowed: Whether that was because the step left the model's number range.
    """

    result: RoundResult
    arrays: Arrays | None
    overflowed: bool


class AppServer:
    """Nodes come and go, and Flower's caller may change the model. So each round has a new `Server`, for the nodes
    that are known by then, to which this hands on the state of the optimiser and of the aggregator.

    Attributes:
        rows: By node, its latest number of examples. Nodes stay in the order in which they were first asked.
    """

    def __init__(self, experiment: Experiment, form: ArrayLayout, initial: Arrays) -> None:
        self.experiment = experiment
        self.form = form
        self.rows: dict[str, int] = {}
        # The Strategy leaves excluded nodes out of Flower's cohort.
        self._settings = replace(experiment.round_settings, clients=replace(experiment.clients, exclude=[]))
        self._state = experiment.algorithm.init(form.model(initial).x)
        self._memory = State()

    def step(
        self, round: int, arrays: Arrays, cohort: list[str], replies: dict[str, Trained], faults: Mapping[str, str]
    ) -> Step:
        self.rows |= dict.fromkeys(sorted(set(cohort) - self.rows.keys()), 0)
        self.rows |= {node: int(np.rint(trained.examples)) for node, trained in replies.items()}
        place = {node: position for position, node in enumerate(self.rows)}
        mass = np.array([replies[node].examples if node in replies else 0 for node in self.rows], np.float64)
        clients = Participants(
            [*self.rows], np.array([*self.rows.values()], np.int64), mass, np.ones(len(mass), np.int64)
        )
        arrived = _ArrivedReplies(
            {place[n]: t for n, t in replies.items()}, {place[n]: why for n, why in faults.items()}
        )
        sent = self.form.model(arrays)
        plan = self._settings.plan(
            ModelInfo(layout=self.form.layout, initial=sent, has_loss=False), self.experiment.algorithm
        )

        server = Server(clients, plan, self._settings, arrived)
        sampler = _FlowersCohort(server.history, len(cohort), plan.seed)
        sampler.cohort = np.array([place[node] for node in cohort], np.int64)
        server.parts = replace(server.parts, sampler=sampler)
        server.round = round - 1
        server.state = self._state.replace(x=sent.x)
        server.aggregator_memory = self._memory
        result = server.step()
        if "skipped" in result.metrics:
            return Step(result, None, overflowed=False)

        stepped = self.form.named(Model(server.state.x, server.buffers))
        is_finite = all(tensor.isfinite().all() for tensor in server.state.values())
        is_finite &= all(np.isfinite(stepped[name]).all() for name in self.form.layout.names)
        if result.divergence == OVERFLOW or not is_finite:
            result.metrics.pop("step_norm", None)
            result.metrics["skipped"] = True
            return Step(result, None, overflowed=True)
        self._state = server.state
        self._memory = server.aggregator_memory
        return Step(result, stepped, overflowed=False)

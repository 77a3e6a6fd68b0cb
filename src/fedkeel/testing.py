"""The contract that every algorithm must meet, for checking your own.

    fedkeel.testing.check_algorithm(Mine(), exact=True)

Each check trains on six small quadratics in float64, and raises `AssertionError` with what went wrong. An algorithm
that uses the module trains a small classifier instead.
"""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from fedkeel.aggregation.rule import Rule
from fedkeel.client.store import ClientStore
from fedkeel.config import catalogue
from fedkeel.config.parse import Given, parse
from fedkeel.config.tables import read_tables
from fedkeel.core import streams
from fedkeel.core.algorithm import Algorithm
from fedkeel.core.ids import Numbered
from fedkeel.core.messages import ClientResult, FitRequest
from fedkeel.core.moves import Moves
from fedkeel.core.problem import Problem
from fedkeel.core.randomness import Randomness
from fedkeel.core.state import State
from fedkeel.core.training import StepRule
from fedkeel.core.traits import Traits
from fedkeel.core.transport import Out
from fedkeel.core.workers import WorkerPool
from fedkeel.data.sources.affine import AffineOperators
from fedkeel.errors import Error
from fedkeel.factory.public_rows import public_rows
from fedkeel.factory.setup import Setup, set_up
from fedkeel.problems.affine import AffineScores, affine_problem, mean_operator
from fedkeel.server.client_settings import Clients, Group
from fedkeel.server.server import Server
from fedkeel.server.settings import LocalTraining, RoundSettings
from fedkeel.storage import checkpoint
from fedkeel.transports.local import LocalTransport

__all__ = ["check_algorithm"]

# As many clients as dimensions, so that a tensor broadcast along the wrong axis still runs, and is caught.
_SIZE = 6
_ROUNDS = 8
_CLASSES = 3

_setups: dict[tuple[Traits, int, bool], Setup[Problem]] = {}
"""Making one takes longer than the rounds of a check."""


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise AssertionError(complaint)


def _quadratics(alike: bool) -> AffineOperators:
    rng, count = streams.generator(0, "contract"), 1 if alike else _SIZE
    rotations = torch.linalg.qr(torch.from_numpy(rng.standard_normal((count, _SIZE, _SIZE))))[0]
    matrices = rotations * torch.from_numpy(rng.uniform(0.5, 2, (count, 1, _SIZE))) @ rotations.mT
    offsets = torch.from_numpy(0.1 * rng.standard_normal((count, _SIZE)))
    weights = torch.from_numpy(rng.uniform(1, 3, _SIZE))
    return AffineOperators(matrices.expand(_SIZE, -1, -1), offsets.expand(_SIZE, -1), offsets.new_zeros(_SIZE), weights)


def _labelled_rows() -> dict[str, tuple[Tensor, Tensor]]:
    """Clients of unequal size, whose classes can be told apart."""
    rng = streams.generator(0, "contract")
    labels = [torch.from_numpy(rng.integers(_CLASSES, size=15 + 3 * client)) for client in range(_SIZE)]
    noise = [torch.from_numpy(rng.standard_normal((len(y), _SIZE))) for y in labels]
    return {
        str(i): (torch.eye(_SIZE)[y] + 0.1 * each, y) for i, (y, each) in enumerate(zip(labels, noise, strict=True))
    }


def _through_bytes(tensors: State) -> State:
    copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    return State(**safetensors.torch.load(safetensors.torch.save(copies)))


class _Wire(LocalTransport):
    """Nothing crosses but bytes, and a client that changes the message is noticed."""

    def fit(self, requests: list[FitRequest], receive: Callable[[ClientResult], Out]) -> Iterator[Out]:
        for request in requests:
            message = _through_bytes(request.message)
            sent = self.fit_one(replace(request, message=message))
            for name, tensor in message.items():
                unchanged = torch.equal(tensor, request.message[name])
                _require(unchanged, f"The client step changes message.{name} in place.")
            rows = _through_bytes(State(**{name: moves.dense() for name, moves in sent.uploads.items()}))
            sent = sent.with_uploads({name: Moves.of(rows[name]) for name in rows})
            yield receive(replace(sent, scalars=_through_bytes(sent.scalars)))


class _Unreliable(LocalTransport):
    """Every reply comes in reverse order, twice, and once more in the next round."""

    _latest: Sequence[ClientResult] = ()

    def fit(self, requests: list[FitRequest], receive: Callable[[ClientResult], Out]) -> Iterator[Out]:
        late, self._latest = self._latest, [self.fit_one(request) for request in reversed(requests)]
        return map(receive, [*late, *self._latest, *self._latest])


@dataclass(frozen=True)
class _Trial:
    """A run with unequal clients, and with half of them sampled and some replies lost if that is allowed."""

    algorithm: Algorithm
    block_size: int = _SIZE
    transport: type[LocalTransport] = LocalTransport
    alike: bool = False
    reversed: bool = False
    everyone: bool = False

    def _on_quadratics(self) -> Problem:
        traits, operators = self.algorithm.traits(), _quadratics(self.alike)
        if self.reversed:
            flipped = {name: getattr(operators, name).flip(0) for name in ("matrices", "offsets", "weights")}
            operators = replace(operators, **flipped)
        operators = mean_operator(operators) if traits.pooled else operators
        problem = affine_problem(operators, StepRule(), operators.start, self.block_size)
        scores = AffineScores(operators, np.ones(len(problem.clients), np.bool_), 0.0, problem.model.domain)
        ids = problem.clients.ids[::-1] if self.reversed else problem.clients.ids
        return replace(problem, clients=replace(problem.clients, ids=ids), evaluator=scores)

    def _on_rows(self) -> Setup[Problem]:
        clients = dict(sorted(_labelled_rows().items(), reverse=self.reversed))
        with Randomness.TORCH.seeded(0):
            layers = nn.Linear(_SIZE, _SIZE), nn.BatchNorm1d(_SIZE), nn.Tanh(), nn.Linear(_SIZE, _CLASSES)
        tables = {"rounds": _ROUNDS, "dtype": "float64", "data": {"test_fraction": 0.2}}
        engine = {"kernel": "loop" if self.block_size == 1 else "auto"}
        given = Given(nn.Sequential(*layers).double(), None, clients, None, self.algorithm)
        return set_up(parse(read_tables(tables | {"engine": engine}), given), torch.device("cpu"))

    def start(self, store: ClientStore | None = None) -> Server:
        traits = self.algorithm.traits()
        setup = None
        if traits.uses_model:
            if (key := (traits, self.block_size, self.reversed)) not in _setups:
                _setups[key] = self._on_rows()
            setup = _setups[key]
        problem = self._on_quadratics() if setup is None else setup.problem
        ids = problem.clients.ids
        clients = Clients(groups=[] if traits.pooled else [Group(ids=["1", "4"], steps=3, lr=0.08)])
        if not (self.everyone or traits.full_participation or traits.pooled):
            clients = replace(clients, per_round=_SIZE // 2, failure_rate=0.1)
        aggregator = catalogue.aggregators()[traits.aggregator]()
        rule = aggregator if isinstance(aggregator, Rule) else None
        settings = RoundSettings(clients=clients, local=LocalTraining(lr=0.1, steps=5), rule=rule)
        plan, in_this_thread = settings.plan(problem.model, self.algorithm), WorkerPool(1, problem.model.device)
        transport = self.transport(problem, plan, store or ClientStore(ids), in_this_thread)
        server = Server(problem.clients, plan, settings, transport, public_rows(setup) if setup else None)
        transport.start(server)
        return server

    def result(self) -> Tensor:
        return _advance(self.start(), _ROUNDS)


def _advance(server: Server, rounds: int) -> Tensor:
    """The model, or every client's in the order of their ids, after this many more rounds."""
    for _ in range(rounds):
        before = server.state
        copy = {name: tensor.clone() for name, tensor in before.items()}
        try:
            divergence = server.step().divergence
        except Error as failure:
            raise AssertionError(str(failure)) from failure
        _require(divergence is None, f"It diverged in round {server.round}: {divergence}.")
        for name, tensor in before.items():
            _require(torch.equal(tensor, copy[name]), f"A round changes the server's old {name} in place.")
    models, ids = server.models, server.clients.ids
    return models.shared.x if models.shared else torch.stack([models.of(ids.index(name)).x for name in sorted(ids)])


def _require_reaches(trial: _Trial, distance: float, complaint: str) -> None:
    server = trial.start()
    for _ in range(60):
        _advance(server, 25)
        if (found := server.evaluate(server.models).scores["distance"]) < distance:
            return
    raise AssertionError(f"{complaint}: its relative error is {found:.2g} after {server.round} rounds.")


def _require_same(ours: Tensor, theirs: Tensor, cause: str, tolerance: float = 1e-9) -> None:
    gap = float((ours - theirs).abs().max())
    _require(gap <= tolerance, f"The result changes by {gap:.2g} {cause}.")


def _require_classifies(algorithm: Algorithm) -> None:
    server = _Trial(algorithm).start()
    for _ in range(20):
        _advance(server, 5)
        if (found := server.evaluate(server.models).scores["test_accuracy"]) > 0.9:
            return
    raise AssertionError(f"It does not learn easy classes: its accuracy is {found:.2g} after {server.round} rounds.")


def _check_solves(algorithm: Algorithm) -> None:
    if algorithm.traits().uses_model:
        _require_classifies(algorithm)
    else:
        _require_reaches(_Trial(algorithm, alike=True), 0.01, "It does not solve a problem that all clients share")


def _check_exact(algorithm: Algorithm) -> None:
    _require_reaches(_Trial(algorithm), 1e-8, "It does not reach the exact solution when clients differ")


def _check_blocks(algorithm: Algorithm) -> None:
    for trial in (_Trial(algorithm), _Trial(algorithm, everyone=True)):
        alone = replace(trial, block_size=1).result()
        _require_same(trial.result(), alone, "when clients train together, and not one at a time")
        _require_same(replace(trial, reversed=True).result(), alone, "when the clients are listed in another order")


def _check_wire(algorithm: Algorithm) -> None:
    carried, direct = _Trial(algorithm, 1, _Wire).result(), _Trial(algorithm, 1).result()
    if not torch.equal(carried, direct):
        again = _Trial(algorithm, 1).result()
        _require_same(again, direct, "from one run to the next. Draw random numbers only from batch.generator")
    _require_same(carried, direct, "when messages and replies go through bytes")
    _require_same(_Trial(algorithm, 1, _Unreliable).result(), direct, "when replies are late or repeated", 0)


def _check_resume(algorithm: Algorithm) -> None:
    with tempfile.TemporaryDirectory() as folder:
        state_file, saved = Path(folder) / "clients", Path(folder) / "checkpoint"
        ids = Numbered(1 if algorithm.traits().pooled else _SIZE)
        with closing(ClientStore(ids, 0, state_file)) as store:
            first = _Trial(algorithm).start(store)
            _advance(first, 3)
            checkpoint.save(saved, first.snapshot(), {})
            store.snapshot_saved()
            # It runs on past its checkpoint, as a run that is killed does.
            unbroken = _advance(first, _ROUNDS - 3)
        with closing(ClientStore(ids, 0, state_file)) as store:
            second = _Trial(replace(algorithm)).start(store)
            second.restore(checkpoint.load(saved)[0])
            _require_same(_advance(second, _ROUNDS - 3), unbroken, "when the run is resumed from a checkpoint", 0)


def check_algorithm(algorithm: Algorithm, *, exact: bool = False) -> None:
    """Raise `AssertionError` unless the algorithm meets the contract.

    It must solve a problem that all clients share, and change none of its inputs in place. Its result must
    not depend on how clients are grouped or ordered, on messages going through bytes, on late or repeated
    replies, or on being resumed.

    Args:
        exact: It must also come within 1e-8 of the solution when clients differ, half of them take part,
            and a tenth of the replies are lost.
    """
    if not isinstance(algorithm, Algorithm):
        raise Error(f"check_algorithm takes an instance, such as fedkeel.FedAvg(), not {algorithm!r}.")
    if exact and algorithm.traits().uses_model:
        raise Error("exact=True needs a known solution, and an algorithm that uses the module is tried on a network.")
    # As in a run, each operation gets one thread. Beside another busy process, more make BatchNorm far slower.
    with WorkerPool(1, torch.device("cpu")):
        for check in (_check_wire, _check_blocks, _check_resume, _check_solves, *[_check_exact] * exact):
            check(algorithm)

"""What a run's rounds will need in memory."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedkeel.core.buffered_algorithm import BufferedAlgorithm
from fedkeel.core.ids import Numbered
from fedkeel.core.options import OptionError
from fedkeel.core.problem import ProblemInfo
from fedkeel.core.state import size_in_bytes
from fedkeel.core.transport import MemoryRoom
from fedkeel.factory.memory import MemoryNeed, refuse_excess
from fedkeel.factory.setup import Setup
from fedkeel.server.aggregators import KEPT_UPDATES_BYTES
from fedkeel.server.server import Server

_COPIES_OF_A_PEER = 5


@dataclass(frozen=True, kw_only=True)
class _InWorkers(MemoryNeed):
    workers: int


def check_run(setup: Setup[ProblemInfo], server: Server, has_folder: bool) -> None:
    """Before the first round."""
    rule = server.settings.rule
    cohort = server.parts.sampler.size
    if rule is not None and cohort > rule.most_replies():
        raise OptionError(
            f'aggregator.name = "{rule.name}"',
            f"compares every pair of updates here, and takes at most {rule.most_replies():,}, not {cohort:,}. "
            "Lower clients.per_round, raise aggregator.bucket_size, or use median.",
        )
    needs = list(parts(setup, server, has_folder))
    spare = refuse_excess(setup.experiment, needs, server.plan.model.device)
    if in_workers := [need for need in needs if isinstance(need, _InWorkers)]:
        workers, (model, state) = in_workers[0].workers, _model_and_state(server)
        each = sum(need.bytes for need in in_workers) // workers
        server.transport.allow(MemoryRoom(spare, workers, each, each_result=model + 2 * state))


def _model_and_state(server: Server) -> tuple[int, int]:
    """The bytes of one model, and of what one client keeps."""
    plan = server.plan
    model = plan.model.initial.x.nbytes + size_in_bytes(plan.model.initial.buffers)
    has_residual = any(transform.error_feedback for transform in server.parts.transforms.transforms)
    state = model * sum([plan.has_client_state, has_residual]) + size_in_bytes(plan.client_buffers)
    if plan.step_rule.keeps_state:
        state += model * (2 if plan.step_rule.optimizer == "adam" else 1)
    return model, state


def parts(setup: Setup[ProblemInfo], server: Server, has_folder: bool) -> Iterator[MemoryNeed]:
    """What the rounds will add to what the process holds now."""
    experiment = setup.experiment
    plan = server.plan
    settings = server.settings
    model, state = _model_and_state(server)
    population = len(server.history.present)
    cohort = server.parts.sampler.size
    holding_all = sum([settings.rule is not None, settings.attack is not None and settings.attack.colludes])

    holding_all += "replies" in plan.traits.needs
    yield MemoryNeed("the server's step", size_in_bytes(server.state) + model, "use a smaller model")
    if server.transport.local_workers:
        yield from _in_workers(setup, server, model, state)
    fewer = "lower clients.per_round"
    if plan.traits.peer_to_peer:
        yield MemoryNeed(f"the models of {cohort:,} peers", _COPIES_OF_A_PEER * cohort * model, fewer)
    elif holding_all:
        yield MemoryNeed(f"all {cohort:,} updates of a round at once", 2 * holding_all * cohort * model, fewer)
    elif cohort * model <= KEPT_UPDATES_BYTES:
        yield MemoryNeed("the updates that are kept for the records", cohort * model, fewer)
    if isinstance(plan.algorithm, BufferedAlgorithm):
        in_flight = min(cohort, experiment.general.rounds)
        yield MemoryNeed(
            f"up to {in_flight:,} earlier models, from which clients still train", in_flight * model, fewer
        )
    trained = min(cohort * experiment.general.rounds, population)
    held = min(trained * state, int(experiment.engine.state_memory_mb * 1e6))
    yield MemoryNeed("the clients' state", held, "lower engine.state_memory_mb", on_device=False)
    if not (plan.has_one_model or has_folder):
        owners = trained if isinstance(server.clients.ids, Numbered) else population
        yield MemoryNeed("each client's final model", owners * model, "name a run folder", on_device=False)


def _in_workers(setup: Setup[ProblemInfo], server: Server, model: int, state: int) -> Iterator[MemoryNeed]:
    local = server.settings.local
    transport = server.transport
    # A plugin's sampler may be secret, or give an empty cohort.
    cohort = server.usual_parts().sampler.example()
    work, _ = server.assigner.assign(cohort, 1)
    busy = sorted(map(len, transport.blocks(work, dense_rows=bool(state))))[-transport.local_workers :]
    remedy = "lower engine.workers" if len(busy) > 1 else "use a smaller model"
    moments = 4 if local.optimizer != "sgd" else 1 if local.momentum else 0
    training = sum(busy) * ((2 + moments) * model + 2 * state)
    yield _InWorkers("the clients in training", training, remedy, workers=max(1, len(busy)))
    if (supervised := setup.problem.supervised) is not None:
        batch = min(local.batch_size, int(np.max(server.clients.rows[work.clients])))
        remedy = "lower local.batch_size or engine.workers" if len(busy) > 1 else "lower local.batch_size"
        activations = sum(busy) * batch * supervised.network.activation_bytes
        yield _InWorkers("activations", activations, remedy, workers=max(1, len(busy)))

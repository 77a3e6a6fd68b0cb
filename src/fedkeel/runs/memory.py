"""What a run will need in memory, and refusing it at the start if that is more than there is.

The counts of copies are fitted to the peaks that `benchmarks/scale.py memory` measures.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import psutil
import torch
from rich.filesize import decimal
from torch import nn

from fedkeel.config.experiment import Experiment
from fedkeel.core.algorithm import Algorithm
from fedkeel.core.ids import Numbered
from fedkeel.core.options import OptionError
from fedkeel.core.state import size_in_bytes
from fedkeel.core.workers import LocalEngine
from fedkeel.errors import ExperimentError
from fedkeel.problems.inner import supervised_in
from fedkeel.runs.memory_limits import available_memory
from fedkeel.server.aggregators import KEPT_UPDATES_BYTES
from fedkeel.server.server import Simulation

_COPIES_IN_ONE_TRIAL, _COPIES_IN_ALL_TRIALS = 4, 14
_COPIES_OF_A_PEER = 5
_MOST_PARTS_NAMED = 3


@dataclass(frozen=True)
class Part:
    """`on_device` says that an accelerator holds it, if the run has one."""

    what: str
    bytes: int
    remedy: str
    on_device: bool = True


def check_model(experiment: Experiment, module: nn.Module, like: torch.Tensor) -> None:
    """Before a model is copied for its trial steps. Its parameters may be on the meta device."""
    trained = sum(p.numel() for p in module.parameters() if p.requires_grad and not nn.parameter.is_lazy(p))
    plain = experiment.engine.kernel == "loop"
    size = trained * like.element_size() * (_COPIES_IN_ONE_TRIAL if plain else _COPIES_IN_ALL_TRIALS)
    remedy = "use a smaller model, or freeze more of it" + ("" if plain else ', or set engine.kernel = "loop"')
    _refuse_excess(experiment, [Part(f"trial steps on {trained:,} parameters", size, remedy)], like.device)


def check_run(experiment: Experiment, simulation: Simulation, has_folder: bool) -> None:
    """Before the first round."""
    rule, cohort = experiment.round_settings.rule, experiment.clients.per_round or len(simulation.roster.present)
    if rule is not None and cohort > rule.most_replies():
        raise OptionError(
            f'aggregator.name = "{rule.name}"',
            f"compares every pair of updates here, and takes at most {rule.most_replies():,}, not {cohort:,}. "
            "Lower clients.per_round, raise aggregator.bucket_size, or use median.",
        )
    _refuse_excess(experiment, list(parts(experiment, simulation, has_folder)), simulation.problem.device)


def parts(experiment: Experiment, simulation: Simulation, has_folder: bool) -> Iterator[Part]:
    """What the rounds will add to what the process holds now."""
    problem, traits, settings = simulation.problem, experiment.algorithm.traits(), experiment.round_settings
    model, population = (
        problem.initial.x.nbytes + size_in_bytes(problem.initial.buffers),
        len(simulation.roster.present),
    )
    cohort, fewer = experiment.clients.per_round or population, "lower clients.per_round"
    state = model * (type(experiment.algorithm).init_client is not Algorithm.init_client)
    state += size_in_bytes(simulation.site.own_buffers) + model * (settings.uplink.compress == "topk")

    yield Part("the server's step", size_in_bytes(simulation.server) + model, "use a smaller model")
    if isinstance(simulation.engine, LocalEngine):
        yield from _in_workers(experiment, simulation, simulation.engine.workers, model, state)
    if traits.peer_to_peer:
        yield Part(f"the models of {cohort:,} peers", _COPIES_OF_A_PEER * cohort * model, fewer)
    elif copies := 2 * (settings.rule is not None) + 2 * bool(settings.attack and settings.attack.colludes):
        yield Part(f"all {cohort:,} updates of a round at once", copies * cohort * model, fewer)
    elif cohort * model <= KEPT_UPDATES_BYTES:
        yield Part("the updates that are kept for the records", cohort * model, fewer)
    visits = cohort * experiment.general.rounds
    held = min(min(visits, population) * state, int(experiment.engine.state_memory_mb * 1e6))
    yield Part("the clients' state", held, "lower engine.state_memory_mb", on_device=False)
    if not (simulation.has_one_model or has_folder):
        owners = min(visits, population) if isinstance(problem.ids, Numbered) else population
        yield Part("each client's final model", owners * model, "name a run folder", on_device=False)


def _in_workers(experiment: Experiment, simulation: Simulation, workers: int, model: int, state: int) -> Iterator[Part]:
    problem, local, roster = simulation.problem, experiment.local, simulation.roster
    work = roster.plan(roster.sample(1), 1)[0]
    busy = sorted(map(len, problem.blocks(work, formed=bool(state))))[-workers:]
    remedy = "lower engine.workers" if len(busy) > 1 else "use a smaller model"
    moments = 4 if local.optimizer == "adam" else bool(local.momentum)
    yield Part("the clients in training", sum(busy) * ((2 + moments) * model + 2 * state), remedy)
    if (inner := supervised_in(problem)) is not None:
        batch = min(local.batch_size, int(np.max(problem.rows[work.clients])))
        remedy = "lower local.batch_size" + " or engine.workers" * (len(busy) > 1)
        yield Part("activations", sum(busy) * batch * inner.network.activation_bytes, remedy)


def _refuse_excess(experiment: Experiment, needs: Sequence[Part], device: torch.device) -> None:
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        held = torch.cuda.memory_reserved(device)
        _refuse([part for part in needs if part.on_device], torch.cuda.memory_allocated(device), held + free, device)
        needs = [part for part in needs if not part.on_device]
    held, allowed = psutil.Process().memory_info().rss, experiment.engine.memory_mb
    free, cause = available_memory()
    if allowed is not None:
        free, cause = int(allowed * 1e6) - held, None
    _refuse(
        needs,
        held,
        held + free,
        None,
        f"The limit is that of {cause}." if cause else "engine.memory_mb sets the limit.",
    )


def _refuse(needs: Sequence[Part], held: int, limit: int, device: torch.device | None, source: str = "") -> None:
    if (total := held + sum(part.bytes for part in needs)) <= limit:
        return
    largest = sorted(needs, key=lambda part: -part.bytes)[:_MOST_PARTS_NAMED]
    shares = [f"{decimal(part.bytes)} for {part.what} ({part.remedy})" for part in largest if 20 * part.bytes > total]
    raise ExperimentError(
        f"This run would need about {decimal(total)} of memory{f' on {device}' if device else ''}, and may use "
        f"{decimal(limit)}. That includes {'; '.join([*shares, f'{decimal(held)} already in use'])}."
        + f" {source}".rstrip()
    )

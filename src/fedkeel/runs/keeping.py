"""Keeping a run's models: in its folder if it has one, and otherwise in memory."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fedkeel.core.ids import Numbered
from fedkeel.core.problem import Model, Problem
from fedkeel.core.state import size_in_bytes
from fedkeel.factory.setup import Setup
from fedkeel.runs.result import Contents, folder_contents
from fedkeel.server.server import Simulation
from fedkeel.storage.folder import RunFolder, write_tensors
from fedkeel.storage.records import Records

MOST_FROZEN_BYTES_REWRITTEN = 1 << 20


def is_mostly_frozen(problem: Problem) -> bool:
    """Its model file is then written when the run ends or stops, and not at each checkpoint."""
    changing = problem.initial.x.nbytes + size_in_bytes(problem.initial.buffers)
    return size_in_bytes(problem.weights(problem.initial)) - changing > max(changing, MOST_FROZEN_BYTES_REWRITTEN)


def _owners(simulation: Simulation) -> list[int]:
    """Of a population that is made on demand, only the clients that have trained, or one if none has."""
    roster = simulation.roster
    chosen = roster.accepted if isinstance(simulation.problem.ids, Numbered) else roster.included
    return [int(client) for client in (np.flatnonzero(chosen) if chosen.any() else roster.present[:1])]


def keep(
    setup: Setup,
    simulation: Simulation,
    model: Model | Callable[[int], Model],
    fetched: dict[int, Model] | None,
    records: Records,
    folder: RunFolder | None,
) -> Contents:
    """`fetched` are the clients' own models, if those are not in the simulation's store."""
    problem, predictor = setup.problem, setup.predictor
    owners: dict[str | None, int] = {None: 0}
    if not isinstance(model, Model):
        owners = {problem.ids[i]: i for i in (_owners(simulation) if fetched is None else fetched)}
        model = model if fetched is None else fetched.__getitem__
    weights = ((owner, problem.weights(model if isinstance(model, Model) else model(i))) for owner, i in owners.items())
    adversary = problem.adversary(model) if isinstance(model, Model) else {}
    named = [owner for owner in owners if owner is not None]
    if folder is None:
        table, links = records.table(), records.links()
        held = dict(weights).__getitem__
        return Contents(
            named, held, problem.assembler(), lambda: table, lambda: predictor, lambda: adversary, lambda: links
        )
    if adversary:
        write_tensors(folder.adversary, adversary)
    if isinstance(model, Model):
        folder.write_model(tensors := dict(weights)[None])
    else:
        folder.write_client_models(named, (own for _, own in weights))
    contents = folder_contents(folder, problem.assembler())
    if isinstance(model, Model) and is_mostly_frozen(problem):
        # Reading the file back would make a second copy of the frozen weights.
        return replace(contents, weights=lambda _: tensors)
    return contents

"""From the arguments of `fedkeel.solve` to the objects of an experiment."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from fedkeel.config.choices import GIVEN
from fedkeel.config.parse import Given
from fedkeel.data.population import Population
from fedkeel.data.python import is_triple
from fedkeel.errors import DataError, ModelError
from fedkeel.problems.games.own import GivenGame


def given_game(function: Any, start: Any, clients: Any, adversary: Any, solution: Any, test: Any) -> Given:
    if not callable(function):
        raise ModelError(f"solve's first argument should be a function, not a {type(function).__name__}.")
    is_model = isinstance(start, nn.Module)
    if is_model and adversary is None:
        raise ModelError("A module needs an adversary to play against. To minimise a loss, use fedkeel.fit.")
    if test is not None and not is_model:
        raise ModelError("test would be ignored: it scores a module, and the first player is a tensor.")
    if is_model and isinstance(adversary, nn.Module) and set(start.parameters()) & set(adversary.parameters()):
        raise ModelError("The model and the adversary share a parameter, which cannot be both lowered and raised.")
    if isinstance(clients, Population):
        raise DataError("solve cannot take a Population: a game is set up from all clients' rows.")
    if not isinstance(clients, Mapping | list | tuple):
        raise DataError("clients should be a list or a mapping with an array, an (x, y) pair or a Dataset for each.")
    held = dict(clients.items() if isinstance(clients, Mapping) else enumerate(clients))
    if any(map(is_triple, held.values())):
        raise DataError("A batch is an array or a pair (x, y). Put a third array in more columns of x or y.")
    bare = all(isinstance(rows, Tensor | np.ndarray) and rows.ndim > 0 for rows in held.values())
    if bare:
        clients = {name: (rows, np.zeros(len(rows), np.float32)) for name, rows in held.items()}
    objects = {"function": function, "start": start, "adversary": adversary, "solution": solution}
    game = GivenGame(
        reference=GIVEN,
        start=None if is_model else GIVEN,
        adversary=None if adversary is None else GIVEN,
        solution=None if solution is None else GIVEN,
        predicts=test is not None,
        objects=objects,
        bare=bare,
    )
    return Given(start if is_model else None, None, clients, test, None, game)

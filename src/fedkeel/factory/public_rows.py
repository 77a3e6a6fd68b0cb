"""Reading the server's public rows: a file, or in a simulation the inputs of the validation rows."""

import hashlib
from dataclasses import replace
from functools import partial

import numpy as np

from fedkeel.core import trees
from fedkeel.core.arrays import Ints
from fedkeel.core.options import OptionError
from fedkeel.core.problem import ProblemInfo
from fedkeel.core.trees import Tree
from fedkeel.data.examples import fingerprint
from fedkeel.data.federation import Split
from fedkeel.data.raw import raw_inputs
from fedkeel.data.structured import Structured
from fedkeel.factory.setup import Setup
from fedkeel.server.public_rows import PublicRows

_ROWS_HASHED_AT_ONCE = 256


def public_rows(setup: Setup[ProblemInfo]) -> PublicRows | None:
    if "public rows" not in setup.plan.traits.needs:
        return None
    if (path := setup.experiment.server.public_rows) is None:
        assert setup.problem.supervised is not None
        if (split := setup.problem.supervised.federation.validation) is None:
            raise OptionError("server.public_rows", "is required, as there are no validation rows to stand in.")
        if isinstance(split.examples, Structured) and split.examples.unbatchable is not None:
            raise OptionError("algorithm", "takes the validation rows in batches, so they need a collate function.")
        # In an order that does not depend on how the clients are listed. The hash of the data covers them.
        ids = setup.problem.supervised.federation.ids
        rows = np.concatenate([split.of(client) for client in sorted(range(len(ids)), key=ids.__getitem__)])
        return PublicRows(len(rows), partial(_inputs_of, replace(split, rows=rows)), "")
    predictor = setup.predictor
    access = setup.problem.model.access
    assert access is not None
    like = access.example[0]
    if predictor is None or not hasattr(like, "dtype"):
        raise OptionError("server.public_rows", "cannot be read from a file for a model whose inputs are no tensor.")
    if predictor.preprocessing is None:
        inputs = raw_inputs(path, predictor.shapes.inputs, predictor.pixels, setup.remarks)
    else:
        inputs = predictor.preprocessing.inputs(path, setup.remarks)
    digest = hashlib.sha256()
    for begin in range(0, len(inputs), _ROWS_HASHED_AT_ONCE):
        digest.update(fingerprint(inputs.take(np.arange(begin, min(begin + _ROWS_HASHED_AT_ONCE, len(inputs))))))
    return PublicRows(len(inputs), lambda rows: inputs.take(rows).to(like), digest.hexdigest())


def _inputs_of(split: Split, positions: Ints) -> Tree:
    rows = split.rows[positions]
    inputs = split.examples.take(rows)[0]
    # One row with a missing number would make every gradient NaN.
    finite = trees.finite_rows(inputs)
    if split.examples.is_plain:
        return inputs[finite]
    if finite.all():
        return inputs
    kept = [bool(trees.finite_rows(split.examples.take(row)[0])) for row in rows[:, None]]
    return split.examples.take(rows[kept])[0] if any(kept) else inputs

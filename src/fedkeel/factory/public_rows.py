"""Reading the server's public rows: a file, or in a simulation the inputs of the validation rows."""

import hashlib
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
        # The hash of the data covers these.
        return PublicRows(len(split.rows), partial(_inputs_of, split), "")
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
    inputs = split.examples.take(split.rows[positions])[0]
    # One row with a missing number would make every gradient NaN.
    return trees.select(inputs, trees.finite_rows(inputs))

"""Words between their named tensors and one array, and the scores' sums as words."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from fedkeel.aggregation import fixed_point
from fedkeel.aggregation.fixed_point import FIVE_WORDS
from fedkeel.client.schema import UploadSchema
from fedkeel.core.messages import FitRequest
from fedkeel.core.plan import TrainingPlan
from fedkeel.core.state import State, unnest
from fedkeel.server.secure_sum import Weights, words_of
from fedkeel.transports.sites import uploads
from fedkeel.transports.sites.secure.primitives import Words
from fedkeel.transports.sites.wire import Tensors

Shapes = Mapping[str, Sequence[int]]

OPERATOR = "operator/value"
"""The one score that is a weighted mean over sites, and no plain sum."""


def flattened(words: Tensors) -> Words:
    return np.concatenate([words[name].cpu().numpy().ravel() for name in sorted(words)]).view(np.uint64)


def shaped_like(flat: Words, form: Tensors) -> State:
    names = sorted(form)
    parts = torch.from_numpy(flat.view(np.int64)).split([form[name].numel() for name in names])
    found = dict(zip(names, parts, strict=True))
    return State(**{name: found[name].reshape(like.shape).to(like.device) for name, like in form.items()})


def first_row(words: Tensors) -> State:
    return State(**{name: rows[0] for name, rows in words.items()})


def blank_words(plan: TrainingPlan, request: FitRequest, schema: UploadSchema) -> State:
    """Of the form that one client's reply to this request has."""
    blank = uploads.blank_result(plan, request, schema)
    return first_row(words_of(blank, Weights(*np.ones((3, 1))), request.buffers, plan.model.device))


def numbers_in(shapes: Shapes) -> int:
    return sum(math.prod(shape) for shape in shapes.values())


def of_scores(sums: Tensors, shapes: Shapes, share: float) -> State:
    """All that `shapes` names and nothing else, with a 1 under `has` for each that is not zeros in its place."""
    one = torch.ones(1, dtype=torch.float64)
    summands = {"has": (FIVE_WORDS, torch.tensor([[float(name in sums) for name in shapes]]), one)}
    for name, shape in shapes.items():
        values = sums[name].cpu().reshape(1, *shape) if name in sums else torch.zeros(1, *shape)
        summands[f"sum/{name}"] = FIVE_WORDS, values, one * share if name == OPERATOR else one
    return first_row(fixed_point.encode(summands, torch.ones(1, dtype=torch.bool)))


def scores_in(words: Tensors, shapes: Shapes) -> tuple[State, dict[str, int], int]:
    """From the sites' total: the sums that any site had, how many had each, and how many sites' were unusable."""
    decoded, unusable = fixed_point.decode(words)
    counts = dict(zip(shapes, map(int, decoded.has.tolist()), strict=True))
    return State(**{name: sums for name, sums in unnest(decoded, "sum").items() if counts[name]}), counts, unusable

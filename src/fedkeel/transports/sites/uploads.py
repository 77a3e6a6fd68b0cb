"""A model, a site's result, and its mixing weights, as the tensors that travel."""

import math

import numpy as np
import torch

from fedkeel.aggregation.mean import finite_clients
from fedkeel.client.schema import UploadSchema
from fedkeel.core.messages import ClientResult, ClientStatistics, FitRequest, MixResult
from fedkeel.core.model import Model
from fedkeel.core.moves import Moves
from fedkeel.core.peers import Trust
from fedkeel.core.plan import TrainingPlan
from fedkeel.core.state import State, nest, unnest
from fedkeel.transports.sites.wire import Malformed, Tensors, conformed

_MOST_STEPS = 10**12
_MIXED = "weights", "accepted", "agreements", "scores"


def model_tensors(model: Model) -> State:
    return nest(buffer=model.buffers).replace(x=model.x)


def result_tensors(plan: TrainingPlan, request: FitRequest, result: ClientResult) -> State:
    """All that leaves a site in a round."""
    codec = request.transforms.codec
    tensors = nest(**{f"upload/{name}": codec.pack(moves.dense()[0]) for name, moves in result.uploads.items()})
    peer = {name: result.pending[f"buffer/{name}"] for name in plan.peer_buffers}
    optional = {"weight": result.weight, "starts": result.starts}
    if (statistics := result.statistics) is not None:
        optional |= {
            "loss": None if statistics.loss is None else statistics.loss.to(plan.model.dtype),
            "sent_norms": statistics.update_norms,
            "counts": torch.tensor([int(statistics.steps[0]), int(statistics.calls[0])]),
            "sound": torch.from_numpy(statistics.state_is_finite).byte(),
        }
    return tensors.replace(
        **nest(scalar=result.scalars, buffer=result.buffers, peer=peer),
        **{key: tensor for key, tensor in optional.items() if tensor is not None},
    )


def blank_result(plan: TrainingPlan, request: FitRequest, schema: UploadSchema) -> ClientResult:
    """One of the form that the schema gives, with zero updates. A site's tensors must have the form of its own."""
    initial = plan.model.initial
    zero = plan.model.initial.x.new_zeros(1)
    buffers = initial.stacked_buffers(1)
    count = np.zeros(1, np.int64)
    norms = zero if schema.updates or schema.increments else None
    statistics = ClientStatistics(zero if schema.has_loss else None, count, count, norms, np.ones(1, np.bool_))
    return ClientResult(
        round=request.round,
        block=request.block,
        updates={name: Moves.of(zero.new_zeros(1, width)) for name, width in schema.updates.items()},
        increments={name: Moves.of(zero.new_zeros(1, width)) for name, width in schema.increments.items()},
        scalars=State(**{name: zero.to(dtype) for name, dtype in schema.scalars.items()}),
        weight=None if schema.weight is None else zero.to(schema.weight),
        buffers=State(**{name: buffers[name] for name in request.buffers if plan.allowed.buffers}),
        statistics=statistics if plan.allowed.client_statistics else None,
        starts=initial.x[None] if plan.traits.peer_to_peer else None,
        pending=nest(buffer=buffers),
    )


def read_result(plan: TrainingPlan, request: FitRequest, schema: UploadSchema, tensors: Tensors) -> ClientResult:
    """From tensors whose form has been checked."""

    def upload(name: str, width: int) -> Moves:
        try:
            row = request.transforms.codec.unpack(unnest(tensors, f"upload/{name}"), width)
        except ValueError as failure:
            raise Malformed(str(failure)) from None
        return Moves.of(row.to(plan.model.dtype)[None])

    peer = unnest(tensors, "peer")
    statistics = None
    if "counts" in tensors:
        counts = tensors["counts"].numpy()
        if not ((counts >= 0) & (counts <= _MOST_STEPS)).all():
            raise Malformed("its count of steps is impossible")
        finite = finite_clients(plan.model.initial.buffers, peer, 1) & bool(tensors["sound"])
        finite &= all(tensors[key].norm().isfinite() for key in ("starts", "loss") if key in tensors)
        statistics = ClientStatistics(tensors.get("loss"), counts[:1], counts[1:], tensors.get("sent_norms"), finite)
    return ClientResult(
        round=request.round,
        block=request.block,
        updates={name: upload(name, width) for name, width in schema.updates.items()},
        increments={name: upload(name, width) for name, width in schema.increments.items()},
        scalars=unnest(tensors, "scalar"),
        weight=tensors.get("weight"),
        buffers=unnest(tensors, "buffer"),
        statistics=statistics,
        starts=tensors.get("starts"),
        bytes_each=schema.bytes_each,
        pending=nest(buffer=peer),
    )


def mix_form(neighbours: int) -> State:
    """NaN stands for what a rule does not say."""
    rows = {key: torch.full((neighbours,), math.nan, dtype=torch.float64) for key in _MIXED}
    return State(**rows, own_score=torch.tensor(math.nan, dtype=torch.float64), shown=torch.zeros(neighbours).byte())


def mix_tensors(result: MixResult, neighbours: int) -> State:
    tensors = mix_form(neighbours)
    shown = torch.from_numpy(result.shown)
    if (trust := result.trust) is not None:
        tensors.shown[shown] = 1
        tensors.own_score.fill_(math.nan if trust.own_score is None else trust.own_score)
        for key in _MIXED:
            if (values := getattr(trust, key)) is not None:
                tensors[key][shown] = values.cpu().double()
    return tensors


def read_mix(tensors: Tensors, neighbours: int) -> MixResult:
    """It goes only into the records."""
    told = State(**conformed(tensors, mix_form(neighbours)))
    shown = told.shown.nonzero()[:, 0]
    weights, accepted, agreements, scores = (told[key][shown] for key in _MIXED)
    trust = Trust(weights, None if accepted.isnan().all() else accepted == 1, agreements, scores, float(told.own_score))
    return MixResult(shown.numpy(), trust if len(shown) else None)

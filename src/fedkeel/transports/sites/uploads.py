"""A model, a site's delivery, and its judgement of its neighbours, as the tensors that travel."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedkeel.client.runtime import Site
from fedkeel.core.moves import Moves
from fedkeel.core.peers import Trust
from fedkeel.core.problem import Model
from fedkeel.core.state import State, nest, unnest
from fedkeel.core.transport import Delivery, Judgement
from fedkeel.server.collector import state_sums
from fedkeel.server.gossip import travelling_buffers
from fedkeel.transports.sites.wire import Malformed, Tensors, conformed

_MOST_STEPS = 10**12
_INDEX_BITS = 32
_JUDGED = "weights", "accepted", "agreements", "scores"


def model_tensors(model: Model) -> State:
    return nest(buffer=model.buffers).replace(x=model.x)


def delivery_tensors(site: Site, delivery: Delivery) -> State:
    """All that leaves a site in a round. Under privacy that is its uploads alone."""
    tensors = nest(**{f"upload/{name}": _encoded(site, moves) for name, moves in delivery.uploads.items()})
    if site.budget is not None:
        return tensors
    travelling = travelling_buffers(site) if site.algorithm.traits().peer_to_peer else {}
    optional = {key: getattr(delivery, key) for key in ("weight", "loss", "starts", "sent_norms")}
    return tensors.replace(
        **nest(scalar=delivery.scalars, buffer=delivery.buffers),
        **nest(peer={name: delivery.pending[f"buffer/{name}"] for name in travelling}),
        **{key: tensor for key, tensor in optional.items() if tensor is not None},
        counts=torch.tensor([int(delivery.steps[0]), int(delivery.calls[0])]),
        sound=torch.tensor([all(total.isfinite() for total in state_sums(site, delivery, 1))]).byte(),
    )


def read_delivery(site: Site, tensors: Tensors, trial: Delivery, form: Tensors) -> Delivery:
    """`trial` is a delivery for the same order on made-up rows, and `form` its tensors."""
    tensors = conformed(tensors, form)
    counts = tensors["counts"].numpy() if "counts" in tensors else np.zeros(2, np.int64)
    if not ((counts >= 0) & (counts <= _MOST_STEPS)).all():
        raise Malformed("its count of steps is impossible")
    uploads = {
        name: _decoded(site, unnest(tensors, f"upload/{name}"), moves.width) for name, moves in trial.uploads.items()
    }
    unchecked = [tensors[key].norm() for key in ("starts", "loss") if key in tensors]
    sound = bool(tensors.get("sound", True)) and all(size.isfinite() for size in unchecked)
    return replace(
        trial,
        updates={name: uploads[name] for name in trial.updates},
        increments={name: uploads[name] for name in trial.increments},
        scalars=unnest(tensors, "scalar"),
        buffers=unnest(tensors, "buffer"),
        weight=tensors.get("weight"),
        loss=tensors.get("loss"),
        starts=tensors.get("starts"),
        sent_norms=tensors.get("sent_norms"),
        steps=counts[:1],
        calls=counts[1:],
        pending=nest(buffer=unnest(tensors, "peer")),
        unseen=site.problem.initial.x.new_tensor([0 if sound else math.nan]),
    )


def _encoded(site: Site, moves: Moves) -> dict[str, Tensor]:
    """`[updates] compress` has already rounded or thinned the row, so nothing more is lost here."""
    row, uplink = moves.dense()[0], site.settings.uplink
    if uplink.compress != "topk":
        return {"values": row.half() if uplink.compress == "float16" else row}
    kept = max(1, round(uplink.keep * len(row)))
    places = row.abs().topk(kept, sorted=False).indices.sort().values
    if kept * _INDEX_BITS <= len(row):
        return {"values": row[places], "places": places.int()}
    marks = np.zeros(len(row), np.bool_)
    marks[places.cpu().numpy()] = True
    return {"values": row[places], "marks": torch.from_numpy(np.packbits(marks))}


def _decoded(site: Site, parts: State, width: int) -> Moves:
    values = parts["values"].to(site.problem.dtype)
    if len(parts) == 1:
        return Moves.of(values[None])
    if "marks" in parts:
        places = torch.from_numpy(np.flatnonzero(np.unpackbits(parts.marks.numpy()))).to(values.device)
    else:
        places = parts.places.long()
    if len(places) != len(values) or places[0] < 0 or places[-1] >= width or (places.diff() <= 0).any():
        raise Malformed("the positions of its largest numbers are impossible")
    return Moves.of(values.new_zeros(width).index_put_((places,), values)[None])


def judgement_form(neighbours: int) -> State:
    """NaN stands for what a rule does not say."""
    rows = {key: torch.full((neighbours,), math.nan, dtype=torch.float64) for key in _JUDGED}
    return State(**rows, own_score=torch.tensor(math.nan, dtype=torch.float64), shown=torch.zeros(neighbours).byte())


def judgement_tensors(judgement: Judgement, neighbours: int) -> State:
    tensors, shown = judgement_form(neighbours), torch.from_numpy(judgement.shown)
    if (trust := judgement.trust) is not None:
        tensors.shown[shown] = 1
        tensors.own_score.fill_(math.nan if trust.own_score is None else trust.own_score)
        for key in _JUDGED:
            if (values := getattr(trust, key)) is not None:
                tensors[key][shown] = values.cpu().double()
    return tensors


def read_judgement(tensors: Tensors, neighbours: int) -> Judgement:
    """It goes only into the records."""
    told = State(**conformed(tensors, judgement_form(neighbours)))
    shown = told.shown.nonzero()[:, 0]
    weights, accepted, agreements, scores = (told[key][shown] for key in _JUDGED)
    trust = Trust(weights, None if accepted.isnan().all() else accepted == 1, agreements, scores, float(told.own_score))
    return Judgement(shown.numpy(), trust if len(shown) else None)

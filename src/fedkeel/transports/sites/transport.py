"""The transport whose clients are sites. It sends them requests as messages, and checks each answer's form."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fedkeel.client.schema import upload_schema
from fedkeel.core.arrays import Floats
from fedkeel.core.evaluation import Evaluation, Metric, SiteSums
from fedkeel.core.messages import ClientResult, FitRequest, MixRequest, MixResult
from fedkeel.core.model import Model, Models
from fedkeel.core.phrases import some
from fedkeel.core.plan import TrainingPlan
from fedkeel.core.state import State, nest, unnest
from fedkeel.core.transport import Out, Transport
from fedkeel.core.workers import Map
from fedkeel.metrics.final.scores import FinalScores
from fedkeel.metrics.final.scoring import Choices, Sums
from fedkeel.transports.sites import final_scores, scoring, uploads
from fedkeel.transports.sites.messages import ConcludeBody, FinalBody, MixBody, ScoreBody, TrainBody
from fedkeel.transports.sites.min_rows import lacks_groups
from fedkeel.transports.sites.rpc import RpcCall, RpcClient
from fedkeel.transports.sites.versions import Versions
from fedkeel.transports.sites.wire import Malformed, Tensors, conformed, packed_size


@dataclass(kw_only=True)
class SitesTransport(Transport):
    """Sends requests to real sites as bytes, and checks the form of every answer.

    Attributes:
        metrics: They only combine the sites' sums, which have the form of `sums_form`.
        mass: Each site's weight in the objective, or 0 if it is excluded.
        fetches: Whether the sites' own models, if they have any, may be brought to the coordinator in the end.
        warnings: The run's, to which it adds.
    """

    plan: TrainingPlan
    ids: Sequence[str]
    rpc: RpcClient
    store: Versions
    map: Map
    metrics: Metric
    sums_form: State
    mass: Floats
    fetches: bool
    warnings: list[str]
    _choices: Choices | None = None

    def fit(self, requests: list[FitRequest], receive: Callable[[ClientResult], Out]) -> Iterator[Out]:
        if not requests:
            return
        plan = self.plan
        first = requests[0]
        self.store.round = first.round
        schema = upload_schema(plan, first)
        form = uploads.result_tensors(plan, first, uploads.blank_result(plan, first, schema))
        by_site = {int(request.work.clients[0]): request for request in requests}

        def read(site: int, body: str, tensors: Tensors) -> ClientResult:
            return uploads.read_result(plan, by_site[site], schema, conformed(tensors, form))

        call = RpcCall("train", train_questions(requests), read, packed_size(form))
        for result in self.rpc.ask(call).values():
            version = {"version": torch.tensor([call.ticket])} if schema.has_state else {}
            yield receive(replace(result, pending=result.pending.replace(**version)))

    def mix(self, requests: Sequence[MixRequest]) -> Iterator[MixResult | None]:
        """A site that does not answer is left as its training left it, as if it had heard from nobody."""
        by_site = {request.client: request for request in requests}
        questions = {}
        for site, request in by_site.items():
            self.store.accepted[site] = int(request.pending.version)
            buffers = {name: request.buffers[name][request.rows] for name in self.plan.peer_buffers}
            mixing = MixBody(round=request.round, metropolis=request.metropolis.tolist(), moved=request.moved)
            questions[site] = mixing, nest(buffer=buffers).replace(models=request.models[request.rows])

        def read(site: int, body: str, tensors: Tensors) -> MixResult:
            return uploads.read_mix(tensors, len(by_site[site].rows))

        call = RpcCall("mix", questions, read, packed_size(uploads.mix_form(len(requests))))
        results = self.rpc.ask(call)
        self.store.accepted[list(results)] = call.ticket
        return (results.get(site) for site in by_site)

    def evaluate(self, models: Models) -> Evaluation:
        """Where each site has its own model, it is sent a new client's, and puts in what it holds."""
        form = self.sums_form
        questions = questions_on(models, np.flatnonzero(self.mass).tolist(), ScoreBody(own=models.shared is None))
        call = RpcCall(
            "score", questions, lambda site, body, tensors: scoring.read_sums(tensors, form), packed_size(form)
        )
        by_site = self.rpc.ask(call)
        # If no site's are finite, the fault is the model's, and the scores should show it.
        if len(non_finite := [site for site, sums in by_site.items() if not scoring.is_finite(sums)]) < len(by_site):
            for site in non_finite:
                del by_site[site]
                self.rpc.fault(call, site, "non-finite")
        self._warn_of_small_groups(by_site)
        sums = SiteSums(by_site, self.ids, self.mass)
        unscored = Evaluation({"sites_unscored": len(call.faults)} if call.faults else {})
        return Evaluation.merged([self.metrics.combine(models, sums), scoring.means_over_sites(sums), unscored])

    def final_scores(self, models: Models) -> FinalScores | None:
        def ask(body: FinalBody, whole: Sums, sites: Iterable[int], form: Tensors) -> dict[int, Sums]:
            asked = questions_on(models, sites, body)
            pooled = nest(whole=final_scores.as_tensors(whole))
            questions = {site: (own, {**sent, **pooled}) for site, (own, sent) in asked.items()}
            size = packed_size({**form, **final_scores.WITHHELD})
            return self.rpc.ask(RpcCall("final", questions, lambda site, _, told: final_scores.read(told, form), size))

        if (example := self.metrics.held_out(models, map)) is None:
            return None
        found = final_scores.Gathering(ask, example, self.ids, np.flatnonzero(self.mass).tolist()).final_scores()
        self._choices = None if found.scoring is None else found.scoring.choices
        return found

    def _warn_of_small_groups(self, by_site: Mapping[int, State]) -> None:
        if sites := [self.ids[site] for site, sums in by_site.items() if lacks_groups(sums, self.sums_form)]:
            where = "where one has fewer rows than min_rows, in all or with one of two labels"
            warning = f"The scores by group or class leave out {some(sites)}, {where}."
            if warning not in self.warnings:
                self.warnings.append(warning)

    def take_faults(self) -> dict[int, str]:
        faults = self.rpc.latest_faults
        self.rpc.latest_faults = {}
        return faults

    def finish(self, models: Models) -> tuple[dict[int, Model] | None, list[str]]:
        """Every site gets the final model, and writes it with whatever it keeps for itself."""
        common = models.of(0)
        has_own = models.shared is None
        fetch = self.fetches and has_own
        sent = uploads.model_tensors(common)
        form = sent if fetch else State()

        def read(site: int, body: str, tensors: Tensors) -> Model:
            own = conformed(tensors, form)
            if not own.get("x", common.x).isfinite().all():
                raise Malformed("its model is not finite")
            return Model(own.get("x", common.x), unnest(own, "buffer"))

        questions = questions_on(models, range(len(self.ids)), ConcludeBody(fetch=fetch, choices=self._choices))
        call = RpcCall("conclude", questions, read, packed_size(form), quorum=0)
        # No round is left in whose metrics these would be named.
        last = [f"{self.ids[site]} ({why})" for site, why in sorted(self.take_faults().items())]
        warnings = [f"After the last round, answers were set aside from {some(last)}."] if last else []
        fetched = self.rpc.ask(call)
        if call.faults:
            lacking = "neither they nor this folder have their final models" if fetch else "they lack the final model"
            absent = some(self.ids[site] for site in sorted(call.faults))
            warnings.append(f"Some sites were away at the end ({absent}), so {lacking}. Resume the run to try again.")
        if not has_own:
            return None, warnings
        if not fetch:
            where = f"Each site has runs/{self.rpc.terms.run}."
            warnings.append(f"A site's own model never leaves it in this run, so this folder has none. {where}")
        if not self.plan.allowed.client_models:
            warnings.append("The scores of the sites' own models have no noise, so they too are only at the sites.")
        return fetched if fetch else {}, warnings


def questions_on(models: Models, sites: Iterable[int], body: ScoreBody) -> dict[int, tuple[Any, Tensors]]:
    """With what each site needs to put its model together."""
    sent = uploads.model_tensors(models.of(0))
    if models.request is None:
        return dict.fromkeys(sites, (body, sent))
    return {
        site: (body.model_copy(update={"work": _train_body(request)}), {**sent, **nest(message=request.message)})
        for site, request in ((site, models.request(site)) for site in sites)
    }


def train_questions(requests: Iterable[FitRequest]) -> dict[int, tuple[Any, Tensors]]:
    return {
        int(request.work.clients[0]): (_train_body(request), nest(message=request.message, buffer=request.buffers))
        for request in requests
    }


def _train_body(request: FitRequest) -> TrainBody:
    work = request.work
    return TrainBody(
        round=request.round,
        lr=float(work.lr[0]),
        steps=int(work.steps[0]),
        key=int(work.keys[0]),
        devices={key: None if math.isnan(values[0]) else float(values[0]) for key, values in work.devices.items()},
        noise=request.transforms.noise_multiplier,
    )

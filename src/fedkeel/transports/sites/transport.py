"""The engine whose clients are sites. It turns orders into requests, and checked answers into deliveries."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from fedkeel.client.runtime import Site
from fedkeel.core.phrases import some
from fedkeel.core.problem import Model
from fedkeel.core.state import State, nest, unnest
from fedkeel.core.transport import Delivery, Judgement, Order, Out, Parcel
from fedkeel.core.workers import LocalEngine
from fedkeel.server.gossip import travelling_buffers
from fedkeel.transports.sites import uploads
from fedkeel.transports.sites.messages import Ending, Mixing, Task
from fedkeel.transports.sites.rpc import Call, Caller
from fedkeel.transports.sites.versions import Versions
from fedkeel.transports.sites.wire import Malformed, Tensors, conformed, packed_size

_FIRST = np.zeros(1, np.int64)


class SitesEngine(LocalEngine):
    """`site` is the simulation's own, on made-up rows, and has to be set before the first round.

    Args:
        fetches: Whether the sites' own models, if they have any, may be brought to the coordinator in the end.
    """

    site: Site

    def __init__(
        self, workers: int | None, device: torch.device, caller: Caller, versions: Versions, fetches: bool
    ) -> None:
        super().__init__(workers, device)
        self._caller, self._versions, self._fetches = caller, versions, fetches

    def exchange(
        self, orders: list[Order], visit: Callable[[Order], Delivery], receive: Callable[[Delivery], Out]
    ) -> Iterator[Out]:
        if not orders:
            return
        self._versions.round = orders[0].round
        trial = visit(replace(orders[0], work=replace(orders[0].work, steps=np.ones(1, np.int64))))
        form, by_site = uploads.delivery_tensors(self.site, trial), {int(o.work.clients[0]): o for o in orders}

        def read(site: int, body: str, tensors: Tensors) -> Delivery:
            return replace(uploads.read_delivery(self.site, tensors, trial, form), block=by_site[site].block)

        questions = {site: (self._task(o), nest(message=o.message, buffer=o.buffers)) for site, o in by_site.items()}
        call = Call("train", questions, read, packed_size(form))
        for delivery in self._caller.ask(call).values():
            version = {"version": torch.tensor([call.ticket])} if trial.pending else {}
            yield receive(replace(delivery, pending=delivery.pending.replace(**version)))

    def _task(self, order: Order) -> Task:
        work, budget = order.work, self.site.budget
        return Task(
            round=order.round,
            lr=float(work.lr[0]),
            steps=int(work.steps[0]),
            key=int(work.keys[0]),
            devices={key: None if math.isnan(values[0]) else float(values[0]) for key, values in work.devices.items()},
            noise=None if budget is None else budget.noise,
        )

    def relay(self, parcels: Sequence[Parcel], mix: Callable[[Parcel], Judgement]) -> Iterator[Judgement | None]:
        """A site that does not answer is left as its training left it, as if it had heard from nobody."""
        by_site, questions = {parcel.client: parcel for parcel in parcels}, {}
        for site, parcel in by_site.items():
            self._accept(site, int(parcel.held.version))
            buffers = {name: parcel.buffers[name][parcel.rows] for name in travelling_buffers(self.site)}
            mixing = Mixing(round=parcel.round, metropolis=parcel.metropolis.tolist(), moved=parcel.moved)
            questions[site] = mixing, nest(buffer=buffers).replace(models=parcel.models[parcel.rows])

        def read(site: int, body: str, tensors: Tensors) -> Judgement:
            return uploads.read_judgement(tensors, len(by_site[site].rows))

        call = Call("mix", questions, read, packed_size(uploads.judgement_form(len(parcels))))
        judgements = self._caller.ask(call)
        for site in judgements:
            self._accept(site, call.ticket)
        return (judgements.get(site) for site in by_site)

    def _accept(self, site: int, version: int) -> None:
        self.site.store.commit(np.array([site]), State(version=torch.tensor([version])), _FIRST)

    def set_aside(self) -> dict[int, str]:
        faults, self._caller.set_aside = self._caller.set_aside, {}
        return faults

    def conclude(self, model: Model | Callable[[int], Model]) -> tuple[dict[int, Model] | None, list[str]]:
        """Every site gets the final model, and writes it with whatever it keeps for itself."""
        common, ids, run = (
            model if isinstance(model, Model) else model(0),
            self.site.problem.ids,
            self._caller.terms.run,
        )
        fetch, sent = self._fetches and common is not model, uploads.model_tensors(common)
        form = sent if fetch else State()

        def read(site: int, body: str, tensors: Tensors) -> Model:
            own = conformed(tensors, form)
            if not own.get("x", common.x).isfinite().all():
                raise Malformed("its model is not finite")
            return Model(own.get("x", common.x), unnest(own, "buffer"))

        questions = dict.fromkeys(range(len(ids)), (Ending(fetch=fetch), sent))
        call = Call("conclude", questions, read, packed_size(form), quorum=0)
        # No round is left in whose metrics these would be named.
        last = [f"{ids[site]} ({why})" for site, why in sorted(self.set_aside().items())]
        warnings = [f"After the last round, answers were set aside from {some(last)}."] if last else []
        models = self._caller.ask(call)
        if call.faults:
            lacking = "neither they nor this folder have their final models" if fetch else "they lack the final model"
            absent = some(ids[site] for site in sorted(call.faults))
            warnings.append(f"Some sites were away at the end ({absent}), so {lacking}. Resume the run to try again.")
        if common is not model and not fetch:
            warnings.append(
                f"A site's own model never leaves it in this run, so this folder has none. Each site has runs/{run}."
            )
        if common is not model and self.site.budget is not None:
            warnings.append("The scores of the sites' own models have no noise, so they too are only at the sites.")
        return None if common is model else models if fetch else {}, warnings

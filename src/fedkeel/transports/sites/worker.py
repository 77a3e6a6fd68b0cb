"""A site's end: bytes in and bytes out. Nothing leaves a site but what this returns."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import fedkeel
from fedkeel.config import catalogue
from fedkeel.config.experiment import Experiment
from fedkeel.config.parse import parse
from fedkeel.config.tables import Tables
from fedkeel.core import streams
from fedkeel.core.options import OptionError, incompatible
from fedkeel.core.workers import WorkerPool
from fedkeel.data.agreement import Agreement
from fedkeel.data.local import LocalData
from fedkeel.data.source import Reading, RowSource
from fedkeel.data.withholding import RareValue
from fedkeel.errors import DataError, Error
from fedkeel.transports.sites import min_rows, run_config
from fedkeel.transports.sites.client import SiteClient, SiteParts
from fedkeel.transports.sites.disk import Disk, owner_only, restrict_to_owner
from fedkeel.transports.sites.limits import Limits
from fedkeel.transports.sites.messages import Answer, Refusal, Request, RunConfig
from fedkeel.transports.sites.secure import site as secure
from fedkeel.transports.sites.signatures import SiteKeys
from fedkeel.transports.sites.wire import Malformed, Message, Tensors, header_of, pack, tensors_of

log = logging.getLogger("fedkeel.site")


class Worker:
    """Answers a coordinator's requests at one site.

    It keeps the latest run's rows and model in memory, and on disk all that it could not make again.

    Args:
        tables: The site's own copy of the experiment.
        files: Its `path` and `test_path`, if the source has those.
        runs: Where it keeps a folder for each run.
        keys: Without them it cannot take part in secure aggregation.
    """

    def __init__(
        self,
        name: str,
        tables: Tables,
        files: dict[str, Path],
        runs: Path,
        limits: Limits | None = None,
        keys: SiteKeys | None = None,
    ) -> None:
        own = parse(tables)
        limits = limits or Limits()
        if not own.engine.remote:
            raise OptionError("engine.name", 'should be "flower" in the experiment of a site.')
        self._min_rows = limits.min_rows
        self._final_scores = limits.final_scores
        restrict_to_owner(runs)
        with owner_only():
            self._new_client = _client_factory(own, runs, limits)
        self._cores = WorkerPool(own.engine.workers, torch.device("cpu")).workers
        self._name = name
        self._secure = secure.SecureSite(name, keys, limits.min_sites)
        self._runs = runs
        self._references = run_config.references_in(tables)
        self._own = replace(own, data=replace(own.data, **files))
        self._data: tuple[RunConfig, Experiment, LocalData[Any]] | None = None
        self._client: tuple[RunConfig, Agreement, SiteClient] | None = None

    def check(self) -> None:
        """Read the site's files as its own copy of the experiment would, so that mistakes show before any run."""
        try:
            self._read(self._own).answer(None)
        except Refusal as refusal:
            # The site goes on, so that it can tell the coordinator, who may be the one to put it right.
            log.warning("%s It will refuse a run that holds out these shares of its rows.", refusal)

    def _read(self, experiment: Experiment) -> LocalData[Any]:
        source = experiment.data
        seed = experiment.general.seed
        assert isinstance(source, RowSource)
        with streams.global_streams(streams.key(seed, "set up")):
            data = source.open(Reading(seed, experiment.code, None, self._name, self._min_rows))
        min_rows.check_splits(data.row_counts(), self._min_rows)
        may_refuse = experiment.round_settings.allowed.data_statistics
        min_rows.check_targets(data.row_counts(only_with_target=True), self._min_rows, with_training=may_refuse)
        return data

    def answer(self, message: bytes) -> bytes:
        ticket = 0
        try:
            request = _request_in(message)
            ticket = request.ticket
            with owner_only(), WorkerPool(self._cores, torch.device("cpu")):
                torch.set_num_threads(self._own.engine.workers or 1)
                return self._answer(request, message)
        except (Refusal, RareValue) as refusal:
            log.error("Refused a request: %s", refusal)
            reason = refusal.reason if isinstance(refusal, Refusal) else "rare value"
        except Error as failure:
            log.error("%s", failure)
            reason = "unusable data" if isinstance(failure, DataError) else "failed"
        except Exception:
            log.exception("A request failed.")
            reason = "failed"
        return pack(Answer(ticket=ticket, refusal=reason), {})

    def _answer(self, request: Request, message: bytes) -> bytes:
        def packed(body: Message, tensors: Tensors) -> bytes:
            answer = pack(Answer(ticket=request.ticket, body=body.model_dump_json()), tensors)
            log.info("Answered %s with %s bytes.", request.topic, f"{len(answer):,}")
            return answer

        if request.agreement is None:
            data = self._data_for(request.terms)[1]
            return packed(data.answer(None if request.topic == "survey" else request.body), {})
        if request.topic == "ready":
            run_config.check_preprocessing(request.agreement, self._data_for(request.terms)[0])
        disk = Disk(self._runs / request.terms.run)
        client = self._client_for(request.terms, request.agreement, disk)
        disk.check_rows(client.fingerprint, begins=request.topic == "ready")
        disk.forget_releases(request.saved_round)
        if request.topic == "ready":
            return packed(client.ready(request), {})
        tensors = {name: tensor.to(client.device) for name, tensor in tensors_of(message).items()}
        if request.topic in ("train", "mix") and (earlier := disk.answered(request)) is not None:
            return earlier
        is_secure = self._data_for(request.terms)[0].updates.secure and request.topic in secure.TOPICS
        with torch.no_grad():
            reply = self._secure.reply(request, tensors, client, disk) if is_secure else client.reply(request, tensors)
        answer = packed(reply.body, reply.tensors)
        if reply.state is not None:
            disk.save(request, reply.state, answer)
        return answer

    def _data_for(self, offered: RunConfig) -> tuple[Experiment, LocalData[Any]]:
        # The coordinator's list of files grows as it builds its model, which is no reason to read the rows again.
        key = offered.model_copy(update={"code": {}})
        if self._data is None or self._data[0] != key:
            self._data = self._client = None
            experiment = run_config.accepted(offered, self._own, self._references)
            self._data = key, experiment, self._read(experiment)
        return self._data[1:]

    def _client_for(self, offered: RunConfig, agreement: Agreement, disk: Disk) -> SiteClient:
        if self._client is None or self._client[:2] != (offered, agreement):
            self._client = None
            experiment, data = self._data_for(offered)
            rows = data.encode(agreement), data.origins()
            parts = SiteParts(experiment, agreement, *rows, disk, self._min_rows, self._final_scores)
            client = self._new_client(parts)
            run_config.check_code(offered, experiment)
            self._client = offered, agreement, client
        return self._client[2]


def _client_factory(own: Experiment, runs: Path, limits: Limits) -> Callable[[SiteParts], SiteClient]:
    offered = {name: plugin.site_client(own, runs, limits) for name, plugin in catalogue.plugins().items()}
    factories = {name: factory for name, factory in offered.items() if factory is not None}
    if len(names := list(factories)) > 1:
        raise incompatible(names[0], names[1], "each replaces a site's client")
    return factories[names[0]] if names else SiteClient


def _request_in(message: bytes) -> Request:
    try:
        request = header_of(Request, message)
    except Malformed:
        raise Refusal("other version", "A request cannot be read. Has the coordinator another fedkeel?") from None
    if request.version != fedkeel.__version__:
        raise Refusal("other version", f"The coordinator has fedkeel {request.version}, not {fedkeel.__version__}.")
    return request

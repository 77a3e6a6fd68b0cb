"""A site's end: bytes in and bytes out. Nothing leaves a site but what this returns."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fedkeel.config import catalogue
from fedkeel.config.experiment import Experiment
from fedkeel.config.tables import Tables
from fedkeel.core import streams
from fedkeel.core.options import as_table, incompatible
from fedkeel.core.phrases import some
from fedkeel.core.workers import WorkerPool
from fedkeel.data.agreement import Agreement
from fedkeel.data.local import LocalData
from fedkeel.data.source import Reading, RowSource
from fedkeel.transports.sites import min_rows, policy, run_config
from fedkeel.transports.sites.admission import Admission
from fedkeel.transports.sites.audit import SiteAudit
from fedkeel.transports.sites.audit_log import AUDIT_FILE
from fedkeel.transports.sites.client import SiteClient, SiteParts
from fedkeel.transports.sites.disk import Disk, owner_only, restrict_to_owner
from fedkeel.transports.sites.gate import Gate, Signed
from fedkeel.transports.sites.limits import Limits
from fedkeel.transports.sites.messages import Answer, Refusal, Request
from fedkeel.transports.sites.reception import Reception
from fedkeel.transports.sites.secure import site as secure
from fedkeel.transports.sites.signatures import SiteKeys
from fedkeel.transports.sites.wire import Message, Tensors, pack

log = logging.getLogger("fedkeel.site")


class Worker:
    """Answers a coordinator's requests at one site.

    It keeps the latest run's rows and model in memory, and on disk all that it could not make again.

    Args:
        tables: The site's own copy of the experiment.
        files: Its `path` and `test_path`, if the source has those.
        runs: Where it keeps a folder for each run.
        records: Where it keeps its audit log, its approvals and the ticket of its latest request.
        hashes: Of the `.py` files that it may execute. By default those that they have now.
    """

    def __init__(
        self,
        name: str,
        tables: Tables,
        files: dict[str, Path],
        runs: Path,
        records: Path,
        limits: Limits,
        keys: SiteKeys,
        hashes: dict[Path, str] | None = None,
    ) -> None:
        self._admission = Admission(tables, files, records, limits, hashes)
        self._own = self._admission.own
        restrict_to_owner(runs)
        restrict_to_owner(records)
        audit = SiteAudit(records / AUDIT_FILE)
        with owner_only():
            self._new_client = _client_factory(self._own, runs, limits)
            audit.started(as_table(limits), self._admission.code.hashes)
        gate = Gate(name, keys.coordinator, records, limits.max_request_mb)
        self._reception = Reception(gate, self._admission, audit)
        self._cores = WorkerPool(self._own.engine.workers, torch.device("cpu")).workers
        self._name = name
        self._limits = limits
        self._secure = secure.SecureSite(name, keys, limits.min_sites)
        self._runs = runs
        self._data: tuple[Experiment, LocalData[Any]] | None = None
        self._client: tuple[Agreement, SiteClient] | None = None

    def check(self) -> None:
        """Read the site's files as its own copy of the experiment would, so that mistakes show before any run."""
        for breach in policy.breaches(self._own, self._limits):
            log.warning("This site will refuse a run of its own copy of the experiment. %s", breach)
        try:
            self._read(self._own, self._name).answer(None)
        except Refusal as refusal:
            # The site goes on, so that it can tell the coordinator, who may be the one to put it right.
            log.warning("%s It will refuse a run that holds out these shares of its rows.", refusal)

    def _read(self, experiment: Experiment, site: str) -> LocalData[Any]:
        source = experiment.data
        seed = experiment.general.seed
        fewest = self._limits.min_rows
        assert isinstance(source, RowSource)
        with streams.global_streams(streams.key(seed, "set up")), self._admission.code.loading():
            data = source.open(Reading(seed, experiment.code, None, site, fewest))
        min_rows.check_splits(data.row_counts(), fewest)
        may_refuse = experiment.round_settings.allowed.data_statistics
        min_rows.check_targets(data.row_counts(only_with_target=True), fewest, with_training=may_refuse)
        return data

    def answer(self, message: bytes) -> bytes:
        with owner_only(), WorkerPool(self._cores, torch.device("cpu")):
            torch.set_num_threads(self._own.engine.workers or 1)
            return self._reception.answer(message, self._obey)

    def turn_away(self, reason: str, detail: str) -> None:
        """Log a message that was refused before it became a request."""
        with owner_only():
            self._reception.turn_away(reason, detail)

    def _obey(self, signed: Signed, experiment: Experiment) -> bytes:
        """A request that is refused leaves the disk as it was."""
        request = signed.request
        if request.agreement is None:
            data = self._data_for(experiment)
            question = None if request.topic == "survey" else request.body
            allowed = experiment.round_settings.allowed
            # Privacy for whole sites has always given these counts under public_summaries, and set-up may need them.
            may_tell_more = allowed.data_statistics or not allowed.row_counts
            if question is not None and not may_tell_more and (columns := data.beyond_set_up(question)):
                raise Refusal("private counts", f"The coordinator asked to count the values of {some(columns)}.")
            return _packed(request, data.answer(question), {})
        if request.topic == "ready":
            run_config.check_preprocessing(request.agreement, experiment)
        disk = Disk(self._runs / request.terms.run)
        client = self._client_for(experiment, request.agreement, disk)
        disk.check_rows(client.fingerprint, begins=request.topic == "ready")
        tensors = {name: tensor.to(client.device) for name, tensor in signed.tensors.items()}
        answer = self._answer(request, tensors, client, disk, bool(experiment.updates.secure))
        disk.note_rows(client.fingerprint)
        disk.forget_releases(request.saved_round)
        return answer

    def _answer(self, request: Request, tensors: Tensors, client: SiteClient, disk: Disk, is_secure: bool) -> bytes:
        if request.topic == "ready":
            return _packed(request, client.ready(request), {})
        if request.topic in ("train", "mix") and (earlier := disk.answered(request)) is not None:
            return earlier
        is_masked = is_secure and request.topic in secure.TOPICS
        with torch.no_grad():
            reply = self._secure.reply(request, tensors, client, disk) if is_masked else client.reply(request, tensors)
        answer = _packed(request, reply.body, reply.tensors)
        if reply.state is not None:
            disk.save(request, reply.state, answer)
        return answer

    def _data_for(self, experiment: Experiment) -> LocalData[Any]:
        if self._data is None or self._data[0] is not experiment:
            self._data = self._client = None
            self._data = experiment, self._read(experiment, self._name)
        return self._data[1]

    def _client_for(self, experiment: Experiment, agreement: Agreement, disk: Disk) -> SiteClient:
        data = self._data_for(experiment)
        if self._client is None or self._client[0] != agreement:
            self._client = None
            rows = data.encode(agreement), data.origins()
            parts = SiteParts(experiment, agreement, *rows, disk, self._limits.min_rows, self._limits.final_scores)
            self._client = agreement, self._new_client(parts)
        return self._client[1]


def _packed(request: Request, body: Message, tensors: Tensors) -> bytes:
    return pack(Answer(ticket=request.ticket, body=body.model_dump_json()), tensors)


def _client_factory(own: Experiment, runs: Path, limits: Limits) -> Callable[[SiteParts], SiteClient]:
    offered = {name: plugin.site_client(own, runs, limits) for name, plugin in catalogue.plugins().items()}
    factories = {name: factory for name, factory in offered.items() if factory is not None}
    if len(names := list(factories)) > 1:
        raise incompatible(names[0], names[1], "each replaces a site's client")
    return factories[names[0]] if names else SiteClient

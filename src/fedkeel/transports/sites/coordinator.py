"""The coordinator's end: agreeing with the sites, and setting up a run on what they told."""

import hashlib
import secrets
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fedkeel.config.conflicts import conflicts_with_population, refuse
from fedkeel.config.engine import Connection
from fedkeel.config.experiment import Experiment
from fedkeel.core.phrases import counted, some
from fedkeel.core.problem import Participants, Problem, ProblemInfo
from fedkeel.core.state import State, unnest
from fedkeel.core.workers import WorkerPool
from fedkeel.data.agreement import Agreement
from fedkeel.data.keeping import kept
from fedkeel.data.preprocessing import Remarks
from fedkeel.data.site_comparison import compare_sites
from fedkeel.data.source import RowSource
from fedkeel.errors import RunFolderError, SiteError, blame
from fedkeel.factory.problems import objective_weights
from fedkeel.factory.setup import Setup, choose_device
from fedkeel.factory.warm_start import preprocessing_to_keep
from fedkeel.metrics.peer_evaluation import warnings_on_judges
from fedkeel.storage.folder import RunFolder
from fedkeel.storage.reader import RunReader
from fedkeel.transports.sites import class_weights
from fedkeel.transports.sites.messages import EmptyBody, Readiness, Topic
from fedkeel.transports.sites.rpc import MOST_TEXT_BYTES, Channel, RpcCall, RpcClient, log
from fedkeel.transports.sites.run_config import keeps_parameters, run_config_of
from fedkeel.transports.sites.secure.coordinator import SecureSums
from fedkeel.transports.sites.secure.transport import SecureTransport
from fedkeel.transports.sites.settings import FlowerSettings
from fedkeel.transports.sites.setup import outline, set_up_on_example, sums_form
from fedkeel.transports.sites.transport import SitesTransport
from fedkeel.transports.sites.versions import MANIFEST_KEY, Manifest, Versions
from fedkeel.transports.sites.wire import Message, MessageT, parsed


@contextmanager
def coordinate(
    experiment: Experiment, settings: FlowerSettings, folder: RunFolder | None, channel: Channel
) -> Iterator[Connection]:
    """If the folder has a checkpoint, the sites are asked nothing until the run goes on."""
    refuse(conflicts_with_population(experiment, len(settings.sites)))
    versions = saved_versions(settings.sites, folder)
    device = choose_device(experiment.general)
    run = versions.manifest.run if versions.manifest else _new_run()
    rpc = RpcClient(channel, settings, versions, run_config_of(experiment, run))
    with WorkerPool(settings.workers, device) as pool:
        manifest = versions.manifest = versions.manifest or _manifest(experiment, settings.sites, rpc)
        example, _ = _example(experiment, settings.sites, manifest.agreement, rpc)
        problem = _described(manifest, example.problem)
        remarks = Remarks([f"At each site this run is kept in runs/{run}."], manifest.warnings)
        setup = Setup(replace(experiment, model=example.experiment.model), problem, example.predictor, remarks)
        kind: Callable[..., SitesTransport] = SitesTransport
        if experiment.updates.secure:
            kind = partial(SecureTransport, sums=SecureSums(rpc, settings))
        transport = kind(
            plan=setup.plan,
            ids=problem.clients.ids,
            rpc=rpc,
            store=versions,
            map=pool.map,
            metrics=example.problem.evaluator,
            sums_form=sums_form(example),
            mass=objective_weights(experiment, problem.clients.mass) * experiment.clients.included(settings.sites),
            fetches=not keeps_parameters(experiment),
            warnings=manifest.warnings,
        )
        yield setup, transport


def _described(manifest: Manifest, example: ProblemInfo) -> ProblemInfo:
    """Every site's name and size, and the model. Each site checks for itself that its rows stay the same."""
    told = manifest.sites.values()
    rows = np.array([site.rows for site in told])
    steps_per_epoch = np.minimum([site.steps_per_epoch for site in told], rows)
    loss = statistics.median_low([site.loss for site in told if site.loss is not None] or [1.0])
    agreed = hashlib.sha256(manifest.agreement.model_dump_json().encode()).hexdigest()
    return ProblemInfo(
        clients=Participants.by_rows(list(manifest.sites), rows, steps_per_epoch),
        model=replace(example.model, trial=replace(example.model.trial, loss=loss)),
        kernel="chosen at each site",
        fingerprint=lambda: example.fingerprint() | {"data": agreed, "engine": "sites"},
    )


def saved_versions(sites: list[str], folder: RunFolder | None) -> Versions:
    versions = Versions(sites)
    if folder is not None and folder.checkpoint.exists():
        if MANIFEST_KEY not in (saved := unnest(RunReader(folder.path).read_checkpoint()[0], "server/store")):
            raise RunFolderError(f"{folder.path} was simulated, and cannot be resumed across sites.")
        versions.restore(saved)
        if versions.manifest is not None and list(versions.manifest.sites) != sites:
            raise RunFolderError(f"{folder.path} can be resumed only with its sites: {some(versions.manifest.sites)}.")
    return versions


def _example(
    experiment: Experiment, sites: list[str], agreement: Agreement, rpc: RpcClient
) -> tuple[Setup[Problem], list[list[float]]]:
    """From here on, requests carry this agreement and the hashes of the files that building the model ran."""
    built = set_up_on_example(experiment, agreement, choose_device(experiment.general), sites[0])
    rpc.agreement = agreement
    rpc.terms = run_config_of(experiment, rpc.terms.run)
    return built


def _new_run() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"


@dataclass(frozen=True)
class _AllSites:
    """Questions that need every site's answer."""

    sites: list[str]
    rpc: RpcClient

    def ask(self, topic: Topic, question: Message, answer: type[MessageT]) -> dict[str, MessageT]:
        count = len(self.sites)
        questions = dict.fromkeys(range(count), (question, State()))
        call = RpcCall(topic, questions, lambda site, body, tensors: parsed(answer, body), MOST_TEXT_BYTES, count)
        return {self.sites[site]: told for site, told in self.rpc.ask(call).items()}

    def ask_about_rows(self, answer: type[MessageT], question: Message | None = None) -> dict[str, MessageT]:
        return self.ask("survey", EmptyBody(), answer) if question is None else self.ask("detail", question, answer)


def compare_sites_through(channel: Channel, experiment: Experiment, settings: FlowerSettings) -> dict[str, Any]:
    """What `fedkeel data` finds. Where the run withholds statistics, it asks no more than setting up would."""
    rpc = RpcClient(channel, settings, Versions(settings.sites), run_config_of(experiment, _new_run()), "data")
    assert isinstance(experiment.data, RowSource)
    asks_more = experiment.round_settings.allowed.data_statistics
    return compare_sites(experiment.data, settings.sites, _AllSites(settings.sites, rpc).ask_about_rows, asks_more)


def _manifest(experiment: Experiment, sites: list[str], rpc: RpcClient) -> Manifest:
    everyone = _AllSites(sites, rpc)

    def ask_clients(answer: type[MessageT], question: Message | None = None) -> dict[str, MessageT]:
        _example(experiment, sites, agreement, rpc)
        return everyone.ask("ready", question or EmptyBody(), answer)

    source = experiment.data
    warnings: list[str] = []
    assert isinstance(source, RowSource)
    log.info("Agreeing with %s on their rows.", counted(len(sites), "site"))
    with blame(SiteError, "What the sites told of their rows does not fit together"):
        agreement = source.agree(everyone.ask_about_rows, warnings.append)
    agreement = kept(agreement, preprocessing_to_keep(experiment), warnings.append)
    for plugin in experiment.plugins.values():
        agreement = plugin.agreed(experiment, agreement, ask_clients, warnings.append)
    example, shares = _example(experiment, sites, agreement, rpc)
    told = everyone.ask("ready", outline(example), Readiness)
    for site, own in told.items():
        if list(map(len, own.shares)) != list(map(len, shares)):
            raise SiteError(f"Site {site} gave the shares of other groups than those that were agreed.")
        if own.warnings:
            warnings.append(f"Site {site} has {counted(own.warnings, 'warning')} about its files in its own log.")
    warnings += warnings_on_judges({site: own.judges_on for site, own in told.items()})
    if shares:
        weights = objective_weights(experiment, np.array([own.rows for own in told.values()], np.float64))
        pooled = np.average([own.shares for own in told.values()], 0, weights)
        agreement = agreement.model_copy(update={"shares": pooled.tolist()})
    if experiment.local.class_weight == "balanced":
        counts = class_weights.agreed(experiment, example, told)
        agreement = agreement.model_copy(update={"class_counts": counts})
    return Manifest(run=rpc.terms.run, agreement=agreement, sites=told, warnings=warnings)

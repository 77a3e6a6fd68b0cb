"""The coordinator's end: agreeing with the sites, and setting up a run on what they told."""

import hashlib
import secrets
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from fedkeel.config.conflicts import conflicts_with_population, refuse
from fedkeel.config.engine import Connection
from fedkeel.config.experiment import Experiment
from fedkeel.core.phrases import counted, some
from fedkeel.core.problem import Participants, Problem, ProblemInfo
from fedkeel.core.state import State, unnest
from fedkeel.core.workers import WorkerPool
from fedkeel.data.preprocessing import Remarks
from fedkeel.errors import RunFolderError, blame
from fedkeel.factory.problems import objective_weights
from fedkeel.factory.setup import Setup, choose_device
from fedkeel.storage.folder import RunFolder
from fedkeel.storage.reader import RunReader
from fedkeel.transports.sites.data.kinds import kind_of
from fedkeel.transports.sites.messages import Agreement, Readiness, SiteError, Topic
from fedkeel.transports.sites.rpc import MOST_TEXT_BYTES, Call, Caller, Line, log
from fedkeel.transports.sites.run_config import keeps_parameters, terms_of
from fedkeel.transports.sites.settings import FlowerSettings
from fedkeel.transports.sites.setup import outline, set_up_on_example, sums_form
from fedkeel.transports.sites.transport import SitesTransport
from fedkeel.transports.sites.versions import Charter, Versions
from fedkeel.transports.sites.wire import Said, SaidT, parsed


@contextmanager
def coordinate(
    experiment: Experiment, settings: FlowerSettings, folder: RunFolder | None, line: Line
) -> Iterator[Connection]:
    """If the folder has a checkpoint, the sites are asked nothing until the run goes on."""
    refuse(conflicts_with_population(experiment, len(settings.sites)))
    versions, device = saved_versions(settings.sites, folder), choose_device(experiment.general)
    run = versions.charter.run if versions.charter else f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
    rpc = Caller(line, settings, versions, terms_of(experiment, run))
    with WorkerPool(settings.workers, device) as pool:
        charter = versions.charter = versions.charter or _charter(experiment, settings.sites, rpc)
        example, _ = _example(experiment, settings.sites, charter.agreement, rpc)
        problem = _described(charter, example.problem)
        remarks = Remarks([f"At each site this run is kept in runs/{run}."], charter.warnings)
        setup = Setup(replace(experiment, model=example.experiment.model), problem, example.predictor, remarks)
        transport = SitesTransport(
            plan=setup.plan,
            ids=problem.clients.ids,
            rpc=rpc,
            store=versions,
            map=pool.map,
            metrics=example.problem.evaluator,
            sums_form=sums_form(example),
            mass=objective_weights(experiment, problem.clients.mass) * experiment.clients.included(settings.sites),
            fetches=not keeps_parameters(experiment),
            warnings=charter.warnings,
        )
        yield setup, transport


def _described(charter: Charter, example: ProblemInfo) -> ProblemInfo:
    """Every site's name and size, and the model. Each site checks for itself that its rows stay the same."""
    told = charter.sites.values()
    rows = np.array([site.rows for site in told])
    steps_per_epoch = np.minimum([site.steps_per_epoch for site in told], rows)
    loss = statistics.median_low([site.loss for site in told if site.loss is not None] or [1.0])
    agreed = hashlib.sha256(charter.agreement.model_dump_json().encode()).hexdigest()
    return ProblemInfo(
        clients=Participants.by_rows(list(charter.sites), rows, steps_per_epoch),
        model=replace(example.model, trial=replace(example.model.trial, loss=loss)),
        kernel="chosen at each site",
        fingerprint=lambda: example.fingerprint() | {"data": agreed, "engine": "sites"},
    )


def saved_versions(sites: list[str], folder: RunFolder | None) -> Versions:
    versions = Versions(sites)
    if folder is not None and folder.checkpoint.exists():
        if "charter" not in (saved := unnest(RunReader(folder.path).read_checkpoint()[0], "server/store")):
            raise RunFolderError(f"{folder.path} was simulated, and cannot be resumed across sites.")
        versions.restore(saved)
        if versions.charter is not None and list(versions.charter.sites) != sites:
            raise RunFolderError(f"{folder.path} can be resumed only with its sites: {some(versions.charter.sites)}.")
    return versions


def _example(
    experiment: Experiment, sites: list[str], agreement: Agreement, rpc: Caller
) -> tuple[Setup[Problem], list[list[float]]]:
    """From here on, requests carry this agreement and the hashes of the files that building the model ran."""
    built = set_up_on_example(experiment, agreement, choose_device(experiment.general), sites[0])
    rpc.agreement = agreement
    rpc.terms = terms_of(experiment, rpc.terms.run)
    return built


def _charter(experiment: Experiment, sites: list[str], rpc: Caller) -> Charter:
    def ask(topic: Topic, question: Said, answer: type[SaidT]) -> dict[str, SaidT]:
        questions = dict.fromkeys(range(len(sites)), (question, State()))
        call = Call(topic, questions, lambda site, body, tensors: parsed(answer, body), MOST_TEXT_BYTES, len(sites))
        return {sites[site]: told for site, told in rpc.ask(call).items()}

    source, warnings = experiment.data, list[str]()
    log.info("Agreeing with %s on their rows.", counted(len(sites), "site"))
    with blame(SiteError, "What the sites told of their rows does not fit together"):
        agreement = kind_of(source).agree(source, ask, warnings.append)
    example, shares = _example(experiment, sites, agreement, rpc)
    told = ask("ready", outline(example), Readiness)
    for site, own in told.items():
        if list(map(len, own.shares)) != list(map(len, shares)):
            raise SiteError(f"Site {site} gave the shares of other groups than those that were agreed.")
        if own.warnings:
            warnings.append(f"Site {site} has {counted(own.warnings, 'warning')} about its files in its own log.")
    if shares:
        weights = objective_weights(experiment, np.array([own.rows for own in told.values()], np.float64))
        pooled = np.average([own.shares for own in told.values()], 0, weights)
        agreement = agreement.model_copy(update={"shares": pooled.tolist()})
    return Charter(run=rpc.terms.run, agreement=agreement, sites=told, warnings=warnings)

"""The coordinator's end: agreeing with the sites, and building on them the federation that a run steps through."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from fedkeel.config.engine import FlowerSettings
from fedkeel.config.experiment import Experiment
from fedkeel.config.round_conflicts import check_combination
from fedkeel.core.arrays import Floats
from fedkeel.core.phrases import counted, some
from fedkeel.core.state import State, unnest
from fedkeel.data.preprocessing import Remarks
from fedkeel.errors import RunFolderError, blame
from fedkeel.factory.setup import Setup, choose_device, counts_clients_alike
from fedkeel.privacy import coverage
from fedkeel.server.server import Simulation
from fedkeel.storage import checkpoint
from fedkeel.storage.folder import RunFolder
from fedkeel.transports.sites.data.kinds import kind_of
from fedkeel.transports.sites.messages import Agreement, Readiness, SiteError, Topic
from fedkeel.transports.sites.problem import SitesProblem
from fedkeel.transports.sites.rpc import MOST_TEXT_BYTES, Call, Caller, Line, log
from fedkeel.transports.sites.run_config import check_deployable, keeps_parameters, terms_of
from fedkeel.transports.sites.single_client import outline, set_up_made_up
from fedkeel.transports.sites.transport import SitesEngine
from fedkeel.transports.sites.versions import Charter, Versions
from fedkeel.transports.sites.wire import Said, SaidT, parsed


@contextmanager
def coordinate(experiment: Experiment, folder: RunFolder | None, line: Line) -> Iterator[tuple[Setup, Simulation]]:
    """If the folder has a checkpoint, the sites are asked nothing until the run goes on."""
    settings, traits, name = experiment.engine, experiment.algorithm.traits(), experiment.algorithm_name
    assert isinstance(settings, FlowerSettings)
    check_deployable(experiment)
    check_combination(name, traits, experiment.round_settings, len(settings.sites))
    versions, device = saved_versions(settings.sites, folder), choose_device(experiment.general)
    run = versions.charter.run if versions.charter else f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
    caller = Caller(line, settings, versions, terms_of(experiment, run))
    with SitesEngine(settings.workers, device, caller, versions, fetches=not keeps_parameters(experiment)) as engine:
        charter = versions.charter = versions.charter or _charter(experiment, settings.sites, caller)
        shown = _on_made_up_rows(experiment, charter.agreement, caller)[0]
        weights = _weights(experiment, charter.sites)
        problem = SitesProblem(shown.problem, charter, weights, caller, private=experiment.privacy is not None)
        coverage.check(experiment, problem, shown.predictor.preprocessing if shown.predictor else None)
        simulation = Simulation(problem, experiment.algorithm, experiment.round_settings, engine, versions)
        engine.site = simulation.site
        remarks = Remarks([f"At each site this run is kept in runs/{run}."], charter.warnings)
        yield Setup(replace(experiment, model=shown.experiment.model), problem, shown.predictor, remarks), simulation


def saved_versions(sites: list[str], folder: RunFolder | None) -> Versions:
    versions = Versions(sites)
    if folder is not None and folder.checkpoint.exists():
        if "charter" not in (saved := unnest(checkpoint.load(folder.checkpoint)[0], "simulation/store")):
            raise RunFolderError(f"{folder.path} was simulated, and cannot be resumed across sites.")
        versions.restore(saved)
        if versions.charter is not None and list(versions.charter.sites) != sites:
            raise RunFolderError(f"{folder.path} can be resumed only with its sites: {some(versions.charter.sites)}.")
    return versions


def _on_made_up_rows(experiment: Experiment, agreement: Agreement, caller: Caller) -> tuple[Setup, list[list[float]]]:
    """From here on, requests carry this agreement and the hashes of the files that building the model ran."""
    assert isinstance(experiment.engine, FlowerSettings)
    built = set_up_made_up(experiment, agreement, choose_device(experiment.general), experiment.engine.sites[0])
    caller.agreement, caller.terms = agreement, terms_of(experiment, caller.terms.run)
    return built


def _weights(experiment: Experiment, told: dict[str, Readiness]) -> Floats:
    return np.array([1.0 if counts_clients_alike(experiment) else site.rows for site in told.values()])


def _charter(experiment: Experiment, sites: list[str], caller: Caller) -> Charter:
    def ask(topic: Topic, question: Said, answer: type[SaidT]) -> dict[str, SaidT]:
        questions = dict.fromkeys(range(len(sites)), (question, State()))
        call = Call(topic, questions, lambda site, body, tensors: parsed(answer, body), MOST_TEXT_BYTES, len(sites))
        return {sites[site]: told for site, told in caller.ask(call).items()}

    source, warnings = experiment.data, list[str]()
    log.info("Agreeing with %s on their rows.", counted(len(sites), "site"))
    with blame(SiteError, "What the sites told of their rows does not fit together"):
        agreement = kind_of(source).agree(source, ask, warnings.append)
    shown, shares = _on_made_up_rows(experiment, agreement, caller)
    told = ask("ready", outline(shown), Readiness)
    for site, own in told.items():
        if list(map(len, own.shares)) != list(map(len, shares)):
            raise SiteError(f"Site {site} gave the shares of other groups than those that were agreed.")
        if own.warnings:
            warnings.append(f"Site {site} has {counted(own.warnings, 'warning')} about its files in its own log.")
    if shares:
        pooled = np.average([own.shares for own in told.values()], 0, _weights(experiment, told))
        agreement = agreement.model_copy(update={"shares": pooled.tolist()})
    return Charter(run=caller.terms.run, agreement=agreement, sites=told, warnings=warnings)

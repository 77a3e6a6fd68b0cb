"""Each site's score alone, federated, pooled and left out, over several seeds."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedkeel.config.experiment import Experiment
from fedkeel.config.parse import parse
from fedkeel.config.tables import Tables, flatten, with_values
from fedkeel.core.ids import named
from fedkeel.core.options import OptionError, nearest
from fedkeel.core.phrases import some
from fedkeel.data.federation import Federation
from fedkeel.data.source import Loaded
from fedkeel.errors import Error, ExperimentError
from fedkeel.factory.setup import load_rows
from fedkeel.metrics.final.classes import Classes
from fedkeel.metrics.final.scoring import Answers, Scoring
from fedkeel.storage.schema import FORMAT
from fedkeel.studies.benefit import saved, wording
from fedkeel.studies.benefit.summary import of_a_site
from fedkeel.studies.benefit.training import Job, answers_of, scoring_of
from fedkeel.studies.candidates import Candidate, check_candidates
from fedkeel.studies.study import Study, open_study

MOST_SITES = 40
DEFAULT_SEEDS = 5

_SHARED_SETTINGS = (
    "A site that trains alone has its own preprocessing and early stopping, but the experiment's model and settings. "
    "With settings chosen for it, it may do better than shown."
)


def benefit(
    tables: Tables,
    folder: Path,
    *,
    seeds: int | None = None,
    metric: str | None = None,
    sites: Sequence[str] | None = None,
    workers: int | None = None,
    progress: bool | None = None,
) -> dict[str, Any]:
    """What `benefit.json` then holds. A folder that has some of the runs already is continued."""
    with open_study(folder, saved.SUMMARY, progress, seeds=seeds, metric=metric, workers=workers) as study:
        tables = with_values(tables, {"compare": None, "sweep": None})
        _check_experiment(experiment := parse(tables))
        has_threshold = "scores.sensitivity" in flatten(tables.values)
        tables = with_values(tables, {"scores.sensitivity": None}) if has_threshold else tables
        experiment.start_plug_ins()
        loaded = load_rows(experiment)
        chosen = _chosen_sites(experiment, loaded, sites)
        (candidate,), _ = check_candidates(tables, {"federated": {}}, None, tuning=False)
        tables = candidate.variant.tables
        if (scorable := scoring_of(tables, loaded)) is None:
            raise ExperimentError(
                "benefit scores classes, labels or quantities row by row, and this model gives masks, sequences or "
                "other outputs. Try: fedkeel compare --algorithms local,fedavg,centralized"
            )
        scoring, choices = scorable
        metric = _metric(metric, scoring, choices)
        drawn = _seeds(study, experiment, tables, loaded.federation, seeds)
        jobs = [job for seed in drawn for job in _jobs(seed, chosen, loaded.federation, candidate.has_one_model)]
        study.begin(tables, [candidate])
        saved.move_in(folder, candidate)
        for note in _caveats(candidate, loaded.federation, has_threshold):
            study.note(note)
        if len(drawn) == 1:
            study.note("With one seed, the intervals leave out the luck of training.")
        found = _carry_out(study, folder, candidate, jobs, loaded.federation.ids)
        summary = {"format": FORMAT, "status": "finished", "metric": metric, "seeds": drawn, "notes": study.notes}
        summary["sites"] = {
            loaded.federation.ids[site]: of_a_site(site, loaded.federation, found, drawn, scoring, metric)
            for site in chosen
        }
        saved.write_summary(folder, summary)
        return summary


def _check_experiment(experiment: Experiment) -> None:
    if experiment.engine.remote:
        raise ExperimentError(
            "benefit pools the sites' rows and trains on each site's alone, so it needs them all on this machine, and "
            f'engine.name = "{experiment.engine.name}" leaves them at their sites. At a site, score the federated run '
            "and a run of its own on the same held-out file with fedkeel evaluate."
        )
    if experiment.algorithm.traits().pooled or experiment.algorithm_name == "local":
        reason = "is not federated, and benefit trains alone and pooled by itself"
        raise OptionError(f'algorithm.name = "{experiment.algorithm_name}"', f"{reason}.")
    if experiment.attack is not None:
        raise OptionError("attack", "cannot be used with benefit, which takes every site to be honest.")
    if experiment.minimax.game is not None:
        raise OptionError("game", "cannot be used with benefit: a game's objective is defined over all the sites.")


def _chosen_sites(experiment: Experiment, loaded: Loaded, sites: Sequence[str] | None) -> list[int]:
    federation = loaded.federation
    if loaded.population is not None:
        raise ExperimentError("benefit cannot pool clients that are made on demand.")
    members = experiment.clients.included(federation.ids)
    if members.sum() < 2:
        raise ExperimentError("benefit needs at least two sites. Give each a file, or name them in data.client.")
    if federation.test is None:
        raise ExperimentError("benefit needs test rows, and there are none. Set data.test_fraction.")
    if federation.test.shared:
        raise ExperimentError(
            "benefit scores each site on its own test rows, and this data has one test set for all. Give each site a "
            "test file, or leave the test set out so that each site's rows are split."
        )
    chosen = named(federation.ids, sites, "--sites") if sites else members
    if excluded := [federation.ids[site] for site in np.flatnonzero(chosen & ~members).tolist()]:
        raise ExperimentError(f"--sites names {some(excluded)}, which clients.exclude leaves out.")
    if chosen.sum() > MOST_SITES:
        raise ExperimentError(
            f"Each site takes two runs for each seed, so the limit is {MOST_SITES} sites, and these are "
            f"{chosen.sum():,}. Name some with --sites. The others still train in the federation."
        )
    return [int(site) for site in np.flatnonzero(chosen)]


def _seeds(
    study: Study, experiment: Experiment, tables: Tables, federation: Federation, count: int | None
) -> list[int]:
    """Where the seed decides which rows a site has, a site is not the same from one seed to the next."""
    first = experiment.general.seed
    if count == 1:
        return [first]
    (other := parse(with_values(tables, {"seed": first + 1}))).start_plug_ins()
    if _has_same_sites(federation, load_rows(other).federation):
        return list(range(first, first + (count or DEFAULT_SEEDS)))
    reason = "each seed gives the clients other rows"
    if count is not None:
        raise OptionError("seeds", f"should be 1, since {reason}. For other clients, set seed.")
    study.note(f"There is one seed, since {reason}.")
    return [first]


def _has_same_sites(one: Federation, other: Federation) -> bool:
    if list(one.ids) != list(other.ids):
        return False
    if one.preprocessing is None and one.train.examples.fingerprint() != other.train.examples.fingerprint():
        return False
    return all(np.array_equal(one.own_rows(site), other.own_rows(site)) for site in range(len(one.ids)))


def _jobs(seed: int, sites: Sequence[int], federation: Federation, has_one_model: bool) -> Iterator[Job]:
    yield from (Job("federated", seed), Job("pooled", seed))
    assert federation.test is not None
    for site in sites:
        if federation.test.counts[site]:
            yield Job("alone", seed, site)
        if has_one_model:
            yield Job("left_out", seed, site)


def _metric(asked: str | None, scoring: Scoring, choices: list[str]) -> str:
    if asked is None:
        # AUROC does not reward a site for knowing only its own share of positive rows, as accuracy does.
        usual = ["auroc"] if isinstance(scoring, Classes) and scoring.is_binary else []
        return next(name for name in (*usual, "accuracy", "rmse") if name in choices)
    if asked not in choices:
        raise OptionError(
            "metric", f"cannot be {asked!r}.{nearest(asked, choices)} The choices are: {some(choices, 20)}."
        )
    return asked


def _caveats(candidate: Candidate, federation: Federation, has_threshold: bool) -> Iterator[str]:
    experiment = candidate.variant.experiment
    yield _SHARED_SETTINGS
    if has_threshold:
        yield "scores.sensitivity is not applied: every model predicts its likeliest class."
    if not candidate.has_one_model:
        yield "No site is left out, since each has a model of its own and there is none for a new site."
    if tables := [name for name, plugin in experiment.plugins.items() if not plugin.turned_on_by]:
        yield f"Alone and pooled, rows stay in one place, so those runs go without [{'], ['.join(tables)}]."
    if experiment.start is not None:
        yield "Every run starts from model.weights, which may have been trained on any of the sites."
    if federation.subjects is not None:
        own = [np.unique(federation.subjects[federation.own_rows(site)]) for site in range(len(federation.ids))]
        if shared := int(np.count_nonzero(np.bincount(np.concatenate(own)) > 1)):
            yield f"Of the subjects, {shared:,} are at several sites, which flatters the scores of sites left out."


def _attempt(tables: Tables, job: Job) -> Answers | str:
    """Or why there are none. One site that cannot train alone should not cost the others their answer."""
    try:
        return answers_of(tables, job)
    except Error as failure:
        return str(failure)


def _carry_out(
    study: Study, folder: Path, candidate: Candidate, jobs: Sequence[Job], ids: Sequence[str]
) -> dict[Job, Answers]:
    found = {job: answers for job in jobs if (answers := saved.read_answers(folder, job)) is not None}
    if not (missing := [job for job in jobs if job not in found]):
        return found
    pool = study.workers([candidate], len(missing), len(missing))
    failed = set()
    outcomes = pool.run([partial(_attempt, candidate.variant.tables, job) for job in missing])
    for done, (position, outcome) in enumerate(outcomes, len(found) + 1):
        job = missing[position]
        what = wording.WAYS[job.way] if job.site is None else f"{ids[job.site]} {wording.WAYS[job.way]}"
        study.say(f"[{done}/{len(jobs)}] {what}, seed {job.seed}")
        if isinstance(outcome, Answers):
            saved.write_answers(folder, job, outcome)
            found[job] = outcome
        elif job.way == "federated":
            raise ExperimentError(f"The federated run failed with seed {job.seed}. {outcome}")
        elif what not in failed:
            failed.add(what)
            study.note(f"There is no score for {what}, since a run failed. {outcome}")
    return found

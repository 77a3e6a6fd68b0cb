"""A site under `[privacy]`: its training rows reach its answers only as clipped updates, of which it keeps count."""

import hashlib
import json
import logging
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter

from fedkeel.client.schema import upload_schema
from fedkeel.config.experiment import Experiment
from fedkeel.core.atomic_files import write_whole
from fedkeel.core.messages import FitRequest
from fedkeel.core.options import IgnoredOption
from fedkeel.core.state import State, nest, unnest
from fedkeel.data.examples import fingerprint
from fedkeel.data.groups import Groups
from fedkeel.data.source import Loaded
from fedkeel.plugins.privacy import accountant
from fedkeel.plugins.privacy.settings import Privacy
from fedkeel.transports.sites import min_rows, uploads
from fedkeel.transports.sites.client import SiteClient, SiteParts
from fedkeel.transports.sites.disk import Disk, lost_state
from fedkeel.transports.sites.limits import Limits
from fedkeel.transports.sites.messages import Readiness, Refusal, Request, TrainBody
from fedkeel.transports.sites.setup import set_up_alone, set_up_on_example
from fedkeel.transports.sites.wire import Message, Tensors, conformed, parsed

log = logging.getLogger("fedkeel.site")

_FREE_ON_RESUME = "rounds", "checkpoint_every", "evaluate_every", "device"


class Release(Message):
    """One noisy update. Of those that were counted in a run's `books.json`, nothing is known but their number.

    Attributes:
        noise: Its standard deviation over the clip.
        question: A digest of the request that it answered.
    """

    round: int | None = None
    noise: float | None = None
    question: str | None = None


_BY_RUN = TypeAdapter(dict[str, list[Release]])


def epsilon_of(noises: Iterable[float], delta: float) -> float:
    """Gaussian releases compose exactly to one, whose precision is the sum of theirs."""
    precision = math.fsum((accountant.LOCAL_SENSITIVITY / noise) ** 2 for noise in noises)
    return accountant.epsilon_after(1, 1.0, precision**-0.5, delta) if precision else 0.0


def _noise_for(privacy: Privacy, releases: int) -> float:
    """The noise that is set, or else the least with which this many releases stay within the budget."""
    if privacy.noise is not None:
        return privacy.noise
    assert privacy.epsilon is not None
    return accountant.LOCAL_SENSITIVITY * accountant.least_noise(privacy.epsilon, releases, 1.0, privacy.delta)


class Account:
    """The privacy that a site which adds its own noise has spent, over all its runs.

    The file is beside the runs' folders, so that neither a new run nor removing an old one resets the count.

    Args:
        horizon: That of the site's own copy of the experiment.
        total_epsilon: The budget for all runs, if there is one.
    """

    def __init__(self, runs: Path, horizon: int, total_epsilon: float | None) -> None:
        self._runs = runs
        self._path = runs / "privacy.json"
        self._horizon = horizon
        self._total_epsilon = total_epsilon

    def _read(self) -> dict[str, list[Release]]:
        try:
            return _BY_RUN.validate_json(self._path.read_bytes())
        except FileNotFoundError:
            if any(Disk(run).has_released for run in self._runs.glob("*/")):
                raise lost_state(self._path, "held the privacy that it has spent") from None
            return {}
        except ValueError:
            raise lost_state(self._path, "is damaged") from None

    def _write(self, by_run: dict[str, list[Release]]) -> None:
        write_whole(self._path, _BY_RUN.dump_json(by_run))

    def adopt_books(self) -> None:
        """Take over the releases that runs counted in their own `books.json`, and remove their noise's secret."""
        for run in self._runs.glob("*/"):
            # A damaged file is named when a request needs it.
            with suppress(Refusal):
                if "secret" in (books := Disk(run).read_books()):
                    if books["whole"]:
                        self._write({run.name: [Release()] * len(books["releases"])} | self._read())
                    write_whole(Disk(run).books, json.dumps({"data": books["data"]}).encode())

    def open(self, run: str) -> None:
        self._write({run: []} | self._read())

    def _releases(self, by_run: dict[str, list[Release]], run: str) -> list[Release]:
        if run not in by_run:
            raise lost_state(self._path, "held the privacy that it has spent")
        return by_run[run]

    def earlier(self, run: str, round: int) -> Release | None:
        return next((release for release in self._releases(self._read(), run) if release.round == round), None)

    def check(self, run: str, release: Release, privacy: Privacy) -> None:
        """Refuse the release if it would pass the budget of its run, or that of all runs."""
        self._with(run, release, privacy)

    def charge(self, run: str, release: Release, privacy: Privacy) -> None:
        self._write(self._with(run, release, privacy))

    def _with(self, run: str, release: Release, privacy: Privacy) -> dict[str, list[Release]]:
        assert release.noise is not None
        by_run = self._read()
        earlier = self._releases(by_run, run)
        if earlier and earlier[0].noise is None:
            # Adopted releases had this request's noise, if the coordinator is honest. More must not cheapen them.
            earlier = [Release(noise=min(release.noise, _noise_for(privacy, self._horizon)))] * len(earlier)
        by_run[run] = [*earlier, release]
        # Another run whose noise is unknown is taken to have spent all that it could.
        noises = {
            name: [each.noise or _noise_for(privacy, len(releases)) for each in releases]
            for name, releases in by_run.items()
        }
        of_all_runs = [noise for own in noises.values() for noise in own]
        for what, counted, budget in (
            ("this run", noises[run], privacy.epsilon),
            ("all runs at this site", of_all_runs, self._total_epsilon),
        ):
            if budget is not None and (spent := epsilon_of(counted, privacy.delta)) > budget:
                detail = f"Another update would take {what} to epsilon {spent:.4g}, and the budget is {budget:g}."
                raise Refusal("budget spent", detail)
        return by_run


def start_site(own: Experiment, runs: Path, limits: Limits) -> Callable[[SiteParts], SiteClient] | None:
    """What makes the site's client, if its own copy of the experiment is private."""
    privacy = own.plugins.get(Privacy.name)
    if limits.total_epsilon is not None and (not isinstance(privacy, Privacy) or privacy.is_central):
        raise IgnoredOption("total_epsilon", 'would be ignored: a site counts only with privacy.at = "client".')
    account = Account(runs, own.round_settings.horizon, limits.total_epsilon)
    account.adopt_books()
    return partial(PrivateSiteClient, privacy, account) if isinstance(privacy, Privacy) else None


class PrivateSiteClient(SiteClient):
    def __init__(self, privacy: Privacy, account: Account, parts: SiteParts) -> None:
        super().__init__(parts)
        experiment = parts.experiment
        agreement = parts.agreement
        loaded = parts.loaded
        self._privacy = privacy
        self._account = account
        rows = len(self._training_rows.rows)
        site = self._problem.clients.ids[0]
        # The length of an epoch depends on what a trial step saw of the model, so that trial is on the example batch.
        as_many, _ = set_up_on_example(experiment, agreement, self.device, site, rows)
        steps = int(as_many.problem.clients.steps_per_epoch[0])
        self._readiness = Readiness(rows=rows, steps_per_epoch=steps, loss=None, warnings=0, shares=[])
        self._has_held_out_rows = (held_out := _held_out_only(loaded)) is not None
        if held_out is not None:
            # A module can remember the rows that it has seen, so scoring has one that never sees a training row.
            plain = replace(experiment, engine=replace(experiment.engine, kernel="loop"))
            self._evaluator = set_up_alone(plain, agreement, held_out, self.device, self._shapes)[0].problem.evaluator

    def ready(self, request: Request) -> Readiness:
        super().ready(request)
        if self._privacy.at == "client":
            self._account.open(request.terms.run)
        return self._readiness

    def train(self, request: Request, tensors: Tensors) -> tuple[State, State]:
        task = parsed(TrainBody, request.body)
        privacy = self._privacy
        run = request.terms.run
        min_rows.check_update(task.steps, self._batch_size, self._readiness.steps_per_epoch, self._min_rows)
        noise = privacy.noise or task.noise
        plugins = {**self._experiment.plugins, privacy.name: replace(privacy, noise=noise)}
        fit = self._fit_request(task, tensors, replace(self._experiment, plugins=plugins).round_settings)
        held = self._state(request.base, fit)
        if privacy.is_central:
            return self._update(fit, held)

        release = Release(round=task.round, noise=noise, question=_digest(request, task, tensors))
        # A round is released once, so that the coordinator's count of rounds is the site's count of releases. The
        # answer is kept, because computing it again with the same noise would disclose any difference exactly.
        if (earlier := self._account.earlier(run, task.round)) is not None:
            if earlier != release or (kept := self._disk.released(task.round)) is None:
                raise Refusal("round released", f"Round {task.round} was asked for again, and not as it was before.")
            return kept
        self._account.check(run, release, privacy)
        sent, state = self._update(fit, held)
        self._disk.keep_release(task.round, sent, state)
        self._account.charge(run, release, privacy)
        return sent, state

    def _update(self, fit: FitRequest, held: State) -> tuple[State, State]:
        """If training fails, is not finite or sees too few targets in all or in a group, the update is zero.

        A refusal would tell of the rows. That fallback is computed first, from nothing private, so whether this raises
        does not depend on the rows.
        """
        blank = uploads.blank_result(self._plan, fit, upload_schema(self._plan, fit))
        zeros, residuals = fit.transforms.at_client(blank.uploads, (), unnest(held, "residual"), fit)
        fallback = uploads.result_tensors(self._plan, fit, blank.with_uploads(zeros))
        try:
            result, taken = self._runtime.fit_with_statistics(fit, State(**{n: t.clone() for n, t in held.items()}))
            self._targets.check_update(fit.work, taken, self._batch_size, self._steps_per_epoch)
            sent = State(**conformed(uploads.result_tensors(self._plan, fit, result), fallback))
        except Refusal as refusal:
            log.error("%s So this site's update is zero in round %s.", refusal, fit.round)
        except Exception:
            log.exception("Training failed in round %s, so this site's update is zero.", fit.round)
        else:
            if all(tensor.isfinite().all() for tensor in sent.values()):
                return sent, result.pending
            log.error("Training was not finite in round %s, so this site's update is zero.", fit.round)
        return fallback, held.replace(**nest(residual=residuals))

    def score(self, request: Request, tensors: Tensors) -> State:
        return super().score(request, tensors) if self._has_held_out_rows else State()


def _held_out_only(loaded: Loaded) -> Loaded | None:
    """With held-out rows in place of the training rows, or None if there are none."""
    federation = loaded.federation
    groups = loaded.groups
    if (stand_in := federation.validation or federation.test) is None:
        return None
    if groups is not None and groups.of_test is not None and federation.validation is None:
        groups = Groups(groups.names, groups.of_test)
    return replace(loaded, federation=replace(federation, train=stand_in), groups=groups)


def _digest(request: Request, task: TrainBody, tensors: Tensors) -> str:
    """Of the coordinator's words alone: whether two requests count as the same must not depend on the rows."""
    tables = {key: value for key, value in request.terms.tables.items() if key not in _FREE_ON_RESUME}
    words = f"{tables}{request.agreement}{task}{sorted(tensors)}".encode()
    return hashlib.sha256(words + fingerprint(*(tensors[name] for name in sorted(tensors)))).hexdigest()

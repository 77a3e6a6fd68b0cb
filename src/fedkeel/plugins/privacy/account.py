"""The privacy that a site has spent, on its own disk."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter

from fedkeel.core.atomic_files import write_whole
from fedkeel.data.examples import fingerprint
from fedkeel.plugins.privacy.accountant import LOCAL_SENSITIVITY
from fedkeel.plugins.privacy.composition import Gaussians, Method, epsilon_of_all, least_noise
from fedkeel.plugins.privacy.settings import Privacy
from fedkeel.transports.sites.disk import Disk, lost_state
from fedkeel.transports.sites.messages import Refusal, Request
from fedkeel.transports.sites.wire import Message, Tensors

_FREE_ON_RESUME = "rounds", "checkpoint_every", "evaluate_every", "device"


class Release(Message):
    """One noisy update. Of those that were counted in a run's `books.json`, nothing is known but their number.

    Attributes:
        noise: Its standard deviation over the clip.
        question: A digest of the request that it answered.
        rate: Under DP-SGD, the chance of a row to be in each of the `steps` behind it. A whole client's has none.
        answer: A noisy summary itself, for a coordinator that asks for it again.
    """

    round: int | None = None
    noise: float | None = None
    question: str | None = None
    rate: float | None = None
    steps: int = 1
    answer: str | None = None


_BY_RUN = TypeAdapter(dict[str, list[Release]])


def epsilon_of(releases: Iterable[Release], delta: float, method: Method = None) -> float:
    """What hides a whole client hides each of its rows as well, so releases of both kinds add up for a row."""
    precisions = []
    parts = []
    for release in releases:
        assert release.noise is not None
        if release.rate is None:
            precisions.append((LOCAL_SENSITIVITY / release.noise) ** 2)
        elif release.answer is not None:
            precisions.append(release.noise**-2)
        else:
            parts.append(Gaussians(release.rate, release.noise, release.steps))
    # Gaussian releases without sampling compose exactly to one, whose precision is the sum of theirs.
    if precisions:
        parts.append(Gaussians(1.0, math.fsum(precisions) ** -0.5, 1))
    return epsilon_of_all(parts, delta, method)


def _noise_for(privacy: Privacy, releases: int) -> float:
    """The noise that is set, or else the least with which this many releases stay within the budget."""
    if privacy.noise is not None:
        return privacy.noise
    assert privacy.epsilon is not None
    return LOCAL_SENSITIVITY * least_noise(privacy.epsilon, releases, 1.0, privacy.delta, privacy.accountant)


def _with_known_noise(releases: list[Release], privacy: Privacy) -> list[Release]:
    """A run whose noise is unknown is taken to have spent all that it could."""
    return [each if each.noise else Release(noise=_noise_for(privacy, len(releases))) for each in releases]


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
        write_whole(self._path, _BY_RUN.dump_json(by_run, exclude_defaults=True))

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

    def of_run(self, run: str) -> list[Release]:
        return self._releases(self._read(), run)

    def earlier(self, run: str, round: int) -> Release | None:
        return next((release for release in self.of_run(run) if release.round == round), None)

    def check(self, run: str, release: Release, privacy: Privacy) -> None:
        """Refuse the release if it would pass the budget of its run, or that of all runs."""
        self._with(run, release, privacy)

    def check_plan(self, run: str, plan: Callable[[], list[Release]], privacy: Privacy) -> None:
        """Refuse a run whose planned releases, from its first to its last, would pass the budget of all runs."""
        if (budget := self._total_epsilon) is None:
            return
        others = [releases for name, releases in self._read().items() if name != run]
        earlier = [each for releases in others for each in _with_known_noise(releases, privacy)]
        planned = plan()
        epsilon = partial(epsilon_of, delta=privacy.delta, method=privacy.accountant)
        if (total := epsilon([*earlier, *planned])) > budget:
            spent = epsilon(earlier)
            raise Refusal(
                "total_epsilon",
                f"This run would spend epsilon {epsilon(planned):.4g}, and take all runs at this site to {total:.4g}. "
                f"Of total_epsilon = {budget:g}, earlier runs have spent {spent:.4g}, which leaves "
                f"{max(0, budget - spent):.4g}.",
            )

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
        known = {name: _with_known_noise(releases, privacy) for name, releases in by_run.items()}
        of_all_runs = [each for own in known.values() for each in own]
        for what, counted, budget in (
            ("this run", known[run], privacy.epsilon),
            ("all runs at this site", of_all_runs, self._total_epsilon),
        ):
            if budget is not None and (spent := epsilon_of(counted, privacy.delta, privacy.accountant)) > budget:
                detail = f"Another update would take {what} to epsilon {spent:.4g}, and the budget is {budget:g}."
                raise Refusal("budget spent", detail)
        return by_run


def digest_of(request: Request, task: Message, tensors: Tensors) -> str:
    """Of the coordinator's words alone: whether two requests count as the same must not depend on the rows."""
    tables = {key: value for key, value in request.terms.tables.items() if key not in _FREE_ON_RESUME}
    # Saved digests are from before there was such a key.
    tables["privacy"] = {key: value for key, value in tables["privacy"].items() if (key, value) != ("unit", "client")}
    words = f"{tables}{request.agreement}{task}{sorted(tensors)}".encode()
    return hashlib.sha256(words + fingerprint(*(tensors[name] for name in sorted(tensors)))).hexdigest()

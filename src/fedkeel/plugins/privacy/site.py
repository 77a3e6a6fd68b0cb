"""A site under `[privacy]`: its training rows reach its answers only as clipped updates, of which it keeps count."""

import logging
from dataclasses import replace

from fedkeel.client.schema import upload_schema
from fedkeel.core.messages import FitRequest
from fedkeel.core.state import State, nest, unnest
from fedkeel.data.groups import Groups
from fedkeel.data.source import Loaded
from fedkeel.plugins.privacy.account import Account, Release, digest_of
from fedkeel.plugins.privacy.settings import Privacy
from fedkeel.transports.sites import min_rows, uploads
from fedkeel.transports.sites.client import SiteClient, SiteParts
from fedkeel.transports.sites.messages import Readiness, Refusal, Request, TrainBody
from fedkeel.transports.sites.setup import set_up_alone, set_up_on_example
from fedkeel.transports.sites.wire import Tensors, conformed, parsed

log = logging.getLogger("fedkeel.site")


class HeldOutScoring(SiteClient):
    """A module can remember the rows that it has seen, so scoring has one that never sees a training row."""

    def __init__(self, parts: SiteParts) -> None:
        super().__init__(parts)
        experiment = parts.experiment
        self._has_held_out_rows = (held_out := _held_out_only(parts.loaded)) is not None
        if held_out is not None:
            plain = replace(experiment, engine=replace(experiment.engine, kernel="loop"))
            setup, _ = set_up_alone(plain, parts.agreement, held_out, self.device, self._shapes)
            self._evaluator = setup.problem.evaluator

    def score(self, request: Request, tensors: Tensors) -> State:
        return super().score(request, tensors) if self._has_held_out_rows else State()


class PrivateSiteClient(HeldOutScoring):
    def __init__(self, privacy: Privacy, account: Account, parts: SiteParts) -> None:
        super().__init__(parts)
        experiment = parts.experiment
        agreement = parts.agreement
        self._privacy = privacy
        self._account = account
        rows = len(self._training_rows.rows)
        site = self._problem.clients.ids[0]
        # The length of an epoch depends on what a trial step saw of the model, so that trial is on the example batch.
        as_many, _ = set_up_on_example(experiment, agreement, self.device, site, rows)
        steps = int(as_many.problem.clients.steps_per_epoch[0])
        self._readiness = Readiness(rows=rows, steps_per_epoch=steps, loss=None, warnings=0, shares=[])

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

        release = Release(round=task.round, noise=noise, question=digest_of(request, task, tensors))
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


def _held_out_only(loaded: Loaded) -> Loaded | None:
    """With held-out rows in place of the training rows, or None if there are none."""
    federation = loaded.federation
    groups = loaded.groups
    if (stand_in := federation.validation or federation.test) is None:
        return None
    if groups is not None and groups.of_test is not None and federation.validation is None:
        groups = Groups(groups.names, groups.of_test)
    return replace(loaded, federation=replace(federation, train=stand_in, subjects=None), groups=groups)

"""Telling a run that has diverged from one that has a few bad clients."""

import numpy as np

from fedkeel.core.plan import TrainingPlan
from fedkeel.server.history import ClientHistory
from fedkeel.server.log import RoundLog

RUNAWAY_LOSS = 1e6
FEW_FAILURES, MANY_FAILURES = 5, 20


class DivergenceMonitor:
    """`failing` are the clients whose replies were not finite since the last one that was."""

    def __init__(self, history: ClientHistory, plan: TrainingPlan) -> None:
        self._history = history
        self._peer_to_peer = plan.traits.peer_to_peer
        self._largest_loss = RUNAWAY_LOSS * max(1.0, plan.model.trial.loss)
        self.failing: set[int] = set()

    def divergence(self, log: RoundLog) -> str | None:
        """Why the run cannot usefully go on after this round, if it cannot."""
        if (log.accepted | log.too_few).any():
            self.failing.clear()
        else:
            self.failing.update(log.work.clients[log.non_finite].tolist())
        heard = int(np.count_nonzero(log.accepted | log.non_finite))
        if self._peer_to_peer:
            return self._of_every_peer(log, heard)
        if self.failing and self._model_is_at_fault():
            return "no client's update was finite" + (" and small enough for a secure sum" if log.summed else "")
        # The lower median, so that one site with unscaled data cannot end the run.
        losses = np.sort(log.loss[log.accepted & np.isfinite(log.loss)])
        enough = len(losses) and heard >= min(3, len(self._history.present))
        if enough and (typical := losses[(len(losses) - 1) // 2]) > self._largest_loss:
            return f"the training loss grew to {typical:.2g}"
        return None

    def _of_every_peer(self, log: RoundLog, heard: int) -> str | None:
        """Peers have no model in common, so however many fail, the rest can go on."""
        if len(self.failing) == len(self._history.present):
            return "no client's update was finite"
        losses = log.loss[log.accepted]
        if heard == len(self._history.present) and len(losses) and losses.min() > self._largest_loss:
            return f"every client's training loss grew past {losses.min():.2g}"
        return None

    def _model_is_at_fault(self) -> bool:
        """Whether too many clients have failed, with no good reply between them, for their data to be the cause.

        It takes fewer if those clients used to be fine, or if nobody has been yet.
        """
        proven = self._history.accepted > 0
        telling = int(proven[list(self.failing)].sum()) if proven.any() else len(self.failing)
        return telling >= FEW_FAILURES or len(self.failing) >= min(MANY_FAILURES, len(self._history.present))

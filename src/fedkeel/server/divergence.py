"""Telling a run that has diverged from one that has a few bad clients."""

import numpy as np

from fedkeel.core.problem import Problem
from fedkeel.server.history import Roster
from fedkeel.server.log import Ledger

RUNAWAY_LOSS = 1e6
FEW_FAILURES, MANY_FAILURES = 5, 20


class Watch:
    """`failing` are the clients whose replies were not finite since the last one that was."""

    def __init__(self, problem: Problem, roster: Roster, peer_to_peer: bool) -> None:
        self._roster, self._peer_to_peer = roster, peer_to_peer
        self._largest_loss = RUNAWAY_LOSS * max(1.0, problem.initial_loss)
        self.failing: set[int] = set()

    def divergence(self, ledger: Ledger) -> str | None:
        """Why the run cannot usefully go on after this round, if it cannot."""
        if (ledger.accepted | ledger.too_few).any():
            self.failing.clear()
        else:
            self.failing.update(ledger.work.clients[ledger.spoilt].tolist())
        heard = int(np.count_nonzero(ledger.accepted | ledger.spoilt))
        if self._peer_to_peer:
            return self._of_every_peer(ledger, heard)
        if self.failing and self._model_is_at_fault():
            return "no client's update was finite"
        # The lower median, so that one site with unscaled data cannot end the run.
        losses = np.sort(ledger.loss[ledger.accepted & np.isfinite(ledger.loss)])
        enough = len(losses) and heard >= min(3, len(self._roster.present))
        if enough and (typical := losses[(len(losses) - 1) // 2]) > self._largest_loss:
            return f"the training loss grew to {typical:.2g}"
        return None

    def _of_every_peer(self, ledger: Ledger, heard: int) -> str | None:
        """Peers have no model in common, so however many fail, the rest can go on."""
        if len(self.failing) == len(self._roster.present):
            return "no client's update was finite"
        losses = ledger.loss[ledger.accepted]
        if heard == len(self._roster.present) and len(losses) and losses.min() > self._largest_loss:
            return f"every client's training loss grew past {losses.min():.2g}"
        return None

    def _model_is_at_fault(self) -> bool:
        """Whether too many clients have failed, with no good reply between them, for their data to be the cause.

        It takes fewer if those clients used to be fine, or if nobody has been yet.
        """
        proven = self._roster.accepted > 0
        telling = int(proven[list(self.failing)].sum()) if proven.any() else len(self.failing)
        return telling >= FEW_FAILURES or len(self.failing) >= min(MANY_FAILURES, len(self._roster.present))

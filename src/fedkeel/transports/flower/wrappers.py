"""Inside one of Flower's wrappers for differential privacy, which adds its noise to whatever the Strategy returns.

The noise is scaled for a model that one node can move by `clipping_norm / num_sampled_clients`. The Strategy keeps to
that bound, or refuses.
"""

import inspect
import math
from dataclasses import dataclass

import numpy as np
from flwr.serverapp.strategy import DifferentialPrivacyClientSideAdaptiveClipping
from flwr.serverapp.strategy.dp_adaptive_clipping import DifferentialPrivacyAdaptiveBase
from flwr.serverapp.strategy.dp_fixed_clipping import DifferentialPrivacyFixedClippingBase

from fedkeel.algorithms.fedavg import FedAvg
from fedkeel.config.experiment import Experiment
from fedkeel.errors import ExperimentError
from fedkeel.transports.flower.arrays import Arrays

_Private = DifferentialPrivacyFixedClippingBase | DifferentialPrivacyAdaptiveBase


class Unwrapped:
    """What the Strategy does around its step when no wrapper is calling: nothing."""

    def reply(self, trained: Arrays, examples: float) -> tuple[Arrays, float]:
        return trained, examples

    def result(self, stepped: Arrays | None, accepted: int, asked: int) -> Arrays | None:
        return stepped


def calling_wrapper(experiment: Experiment, weighting: str | None, sent: Arrays) -> Unwrapped:
    """For the innermost wrapper among the callers. A wrapper tells its strategy nothing, so only the stack shows it.

    Args:
        weighting: As it was given, and `sent` the round's model.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(caller := frame.f_locals.get("self"), _Private):
            _check(caller, experiment, weighting, sent)
            return _Bounded(caller, sent)
        frame = frame.f_back
    return Unwrapped()


def _check(wrapper: _Private, experiment: Experiment, weighting: str | None, arrays: Arrays) -> None:
    """Refuse whatever would let one node move the model further than the noise hides."""

    def refuse(what: str, reason: str) -> None:
        raise ExperimentError(
            f"{what} cannot be used inside {type(wrapper).__name__}: {reason}. For a server optimiser or a robust "
            "rule with privacy, use [privacy] in fedkeel deploy."
        )

    algorithm = experiment.algorithm
    if isinstance(wrapper, DifferentialPrivacyClientSideAdaptiveClipping):
        refuse("The Strategy", "it scales its noise to the next round's clipping norm, which may be the smaller")
    if not isinstance(algorithm, FedAvg):
        reason = "Flower adds noise after the server's step, which magnifies updates and remembers them without noise"
        refuse(experiment.algorithm_name, reason)
    elif algorithm.lr > 1:
        refuse("A server_lr above 1", "it magnifies each update, and Flower adds its noise afterwards")
    if (rule := experiment.round_settings.rule) is not None:
        refuse(f'aggregator_name="{rule.name}"', "the noise is scaled for a mean, and one node can move a rule further")
    if experiment.updates.normalize:
        refuse("updates_normalize", "it can lengthen an update that has been clipped")
    if weighting == "size":
        refuse('clients_weighting="size"', "the noise is scaled for equal weights, and a large node would outweigh it")
    for name, array in arrays.items():
        if array.dtype.kind != "f" or not np.isfinite(array).all():
            refuse(f"The array {name}", "Flower can clip and add noise only to finite floats, so leave it out")


@dataclass(frozen=True)
class _Bounded(Unwrapped):
    wrapper: _Private
    sent: Arrays

    def reply(self, trained: Arrays, examples: float) -> tuple[Arrays, float]:
        """With the weight of any other node, and all its arrays together within the bound of those that were sent.

        Flower may have left clipping to the node, or clipped by position and not by name, or to an earlier bound.
        """
        bound = self.wrapper.clipping_norm
        with np.errstate(over="ignore", invalid="ignore"):
            moves = {name: trained[name].astype(np.float64) - array for name, array in self.sent.items()}
            norm = math.hypot(*(float(np.linalg.norm(move.ravel())) for move in moves.values()))
            factor = bound / max(norm, bound) if math.isfinite(norm) else math.nan
            return {name: np.asarray(array + factor * moves[name]) for name, array in self.sent.items()}, 1

    def result(self, stepped: Arrays | None, accepted: int, asked: int) -> Arrays | None:
        """A node without a valid reply counts as a zero update, or the others would weigh more than the noise hides."""
        if stepped is None:
            return self.sent if asked else None
        share = accepted / max(self.wrapper.num_sampled_clients, asked)
        return {
            name: np.asarray(array + share * (stepped[name].astype(np.float64) - array), stepped[name].dtype)
            for name, array in self.sent.items()
        }

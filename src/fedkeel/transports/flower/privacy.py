"""Inside one of Flower's wrappers for differential privacy, which adds its noise to whatever the Strategy returns.

The noise is scaled for a model that one node can move by `clipping_norm / num_sampled_clients`. The Strategy keeps to
that bound, or refuses.
"""

import inspect
import math

import numpy as np
from flwr.serverapp.strategy import DifferentialPrivacyClientSideAdaptiveClipping
from flwr.serverapp.strategy.dp_adaptive_clipping import DifferentialPrivacyAdaptiveBase
from flwr.serverapp.strategy.dp_fixed_clipping import DifferentialPrivacyFixedClippingBase

from fedkeel.algorithms.fedavg import FedAvg
from fedkeel.config.experiment import Experiment
from fedkeel.errors import ExperimentError
from fedkeel.transports.flower.arrays import Arrays

Wrapper = DifferentialPrivacyFixedClippingBase | DifferentialPrivacyAdaptiveBase


def calling_wrapper() -> Wrapper | None:
    """The innermost wrapper among the callers. A wrapper tells its strategy nothing, so only the stack shows it."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(caller := frame.f_locals.get("self"), Wrapper):
            return caller
        frame = frame.f_back
    return None


def check_wrapped(wrapper: Wrapper, experiment: Experiment, weighting: str | None, arrays: Arrays) -> None:
    """Refuse whatever would let one node move the model further than the noise hides. `weighting` is as given."""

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


def clipped(trained: Arrays, sent: Arrays, bound: float) -> Arrays:
    """With all its arrays together within `bound` of those that were sent.

    Flower may have left clipping to the node, or clipped by position and not by name, or to an earlier bound.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        moves = {name: trained[name].astype(np.float64) - array for name, array in sent.items()}
        norm = math.hypot(*(float(np.linalg.norm(move.ravel())) for move in moves.values()))
        factor = bound / max(norm, bound) if math.isfinite(norm) else math.nan
        return {name: np.asarray(array + factor * moves[name]) for name, array in sent.items()}


def over_whole_cohort(stepped: Arrays | None, sent: Arrays, accepted: int, cohort: int) -> Arrays:
    """A node without a valid reply counts as a zero update, or the others would weigh more than the noise hides."""
    if stepped is None:
        return sent
    moves = {name: stepped[name].astype(np.float64) - array for name, array in sent.items()}
    return {
        name: np.asarray(array + accepted / cohort * moves[name], stepped[name].dtype) for name, array in sent.items()
    }

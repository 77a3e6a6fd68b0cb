"""Rules that judge the clients' models, `base + update`, by the angles between them."""

from abc import abstractmethod
from dataclasses import dataclass, replace

import numpy as np
import torch

from fedkeel.aggregation.rule import Replies, RuleResult
from fedkeel.aggregation.rules.robust import RobustRule
from fedkeel.aggregation.rules.stack import Stack
from fedkeel.core.arrays import Bools, Floats
from fedkeel.core.state import State

LONGEST = 1000
"""An angle says nothing of length, so a model that is this many times longer than the median is dropped first."""

_ROUNDING = 1e-13
"""Cosines that are closer than this count as equal."""


@dataclass(frozen=True)
class Directions:
    """Of n models: the `cosines` of all pairs, their `lengths` and `weights`, and how far each one `moved`."""

    cosines: Floats
    lengths: Floats
    weights: Floats
    moved: Floats


@dataclass(frozen=True, kw_only=True)
class _AngleRule(RobustRule):
    compares_pairs = True

    @abstractmethod
    def choose(self, models: Directions) -> Bools:
        """Which to average, of two or more."""

    def decide(self, stack: Stack, memory: State) -> RuleResult:
        products = stack.products(-stack.base).nan_to_num_().numpy()
        lengths = np.sqrt(products.diagonal())
        trusted = lengths <= LONGEST * np.quantile(lengths, 0.5, method="lower")
        if trusted.sum() > 1 and lengths[trusted].any():
            divisors = np.where(lengths > 0, lengths, 1)[trusted]
            cosines = (products[np.ix_(trusted, trusted)] / np.outer(divisors, divisors)).clip(-1, 1)
            np.fill_diagonal(cosines, 1)
            models = Directions(cosines, lengths[trusted], stack.weights[trusted], stack.norms()[trusted])
            trusted[trusted.copy()] = self.choose(models)
        return stack.mean_of(trusted)


@dataclass(frozen=True, kw_only=True)
class ASMR(_AngleRule):
    """Sorts the models by how close each is to the others, and keeps those above the largest gap."""

    name = "asmr"

    def choose(self, models: Directions) -> Bools:
        density = 1 / (1 + (1 - models.cosines).sum(1) / (len(models.cosines) - 1))
        ordered = np.sort(density)
        gaps = np.diff(ordered)
        return np.asarray(density >= ordered[gaps.argmax() + 1 if gaps.max() > _ROUNDING else 0])


@dataclass(frozen=True, kw_only=True)
class CFL(_AngleRule):
    """Splits the models in two by complete linkage, and keeps the larger cluster (Sattler et al., 2020)."""

    name = "cfl"

    def choose(self, models: Directions) -> Bools:
        from scipy.cluster.hierarchy import linkage, to_tree

        count = len(models.cosines)
        root = to_tree(linkage(1 - models.cosines[np.triu_indices(count, 1)], "complete"))
        if root.dist <= _ROUNDING:
            return np.ones(count, bool)
        # Of two equal clusters, the one that stayed nearer to the global model can do less harm.
        clusters = root.left.pre_order(), root.right.pre_order()
        larger = max(clusters, key=lambda members: (len(members), -models.moved[members].sum()))
        return np.isin(np.arange(count), larger)


@dataclass(frozen=True, kw_only=True)
class AFA(_AngleRule):
    """Adaptive federated averaging: drops outlying models, and blocks clients for it (Muñoz-González et al., 2019).

    A client's reputation is a Beta distribution, from Beta(3, 3), that counts the rounds in which it was kept
    and dropped.
    """

    name = "afa"

    def combine(self, replies: Replies, memory: State) -> RuleResult:
        from scipy.special import betainc

        known = memory.get("reputation", torch.full((2, 0), 3)).cpu().numpy()
        # A Flower app's population can grow.
        counts = np.pad(known, [(0, 0), (0, replies.population - known.shape[1])], constant_values=3)
        good, bad = counts[:, replies.clients]
        heard = betainc(good, bad, 0.5) <= 0.95
        trusted, shares = np.zeros(len(heard), bool), replies.rows.new_zeros(len(heard))
        update = torch.zeros_like(replies.base)
        if heard.any():
            index = torch.from_numpy(heard)
            weights = (replies.weights.cpu().double() * torch.from_numpy(good / (good + bad)))[index]
            rows = replies.rows if heard.all() else replies.rows[index]
            unblocked = replace(replies, rows=rows, weights=weights / weights.sum(), clients=replies.clients[heard])
            verdict = super().combine(unblocked, State())
            assert verdict.trusted is not None and verdict.shares is not None
            update, trusted[heard], shares[index] = verdict.update, verdict.trusted, verdict.shares
            counts[np.where(verdict.trusted, 0, 1), unblocked.clients] += 1
        return RuleResult(update, trusted, shares, State(reputation=torch.from_numpy(counts)))

    def choose(self, models: Directions) -> Bools:
        kept, k = np.ones(len(models.cosines), bool), 2.0
        while True:
            parts = np.where(kept, models.weights * models.lengths, 0)
            parts /= parts.sum() or 1
            along = (models.cosines * parts).sum(1)
            cosines = along / (np.sqrt(max((parts * along).sum(), 0)) or 1)
            median, margin = np.median(cosines[kept]), k * cosines[kept].std() + _ROUNDING
            outlying = cosines < median - margin if cosines[kept].mean() < median else cosines > median + margin
            if not (kept & outlying).any():
                return kept
            kept, k = kept & ~outlying, k + 0.25

"""The parts that differential privacy puts in a round: transforms, a sampler, an aggregator and an accountant."""

import hmac
import json
import secrets
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fedkeel.client.schema import UploadSchema
from fedkeel.core import streams
from fedkeel.core.arrays import Floats, Ints
from fedkeel.core.messages import FitRequest
from fedkeel.core.moves import Moves
from fedkeel.core.options import OptionError
from fedkeel.core.state import State
from fedkeel.core.transform import FIRST, Transform, Uploads
from fedkeel.sampling.sampler import MOST_SCANNED, Sampler
from fedkeel.server.aggregators import Aggregate, Aggregator, weighted_sum
from fedkeel.server.collector import Collector
from fedkeel.server.history import ClientHistory
from fedkeel.server.round import message_bytes

_SECRET_WORDS = 8
_AES_KEY_BYTES = 16


@dataclass
class HiddenRandomness:
    """The source of the noise and of the cohorts, which nobody who sees the results may know.

    Attributes:
        is_cryptographic: Draws come from AES in counter mode. Otherwise they come from Philox, as those of seeded runs
            do, and of secret ones that an earlier release began.
    """

    entropy: list[int] = field(repr=False)
    is_cryptographic: bool = False

    @classmethod
    def of(cls, secret: bool, seed: int) -> "HiddenRandomness":
        return cls.from_system() if secret else cls([seed])

    @classmethod
    def from_system(cls) -> "HiddenRandomness":
        return cls([secrets.randbits(32) for _ in range(_SECRET_WORDS)], is_cryptographic=True)

    def snapshot(self) -> State:
        """The entropy is kept, so that a round run again after a crash releases nothing new."""
        return State(**{"key" if self.is_cryptographic else "entropy": torch.tensor(self.entropy)})

    def restore(self, saved: State) -> None:
        self.is_cryptographic = "key" in saved
        self.entropy = saved["key" if self.is_cryptographic else "entropy"].tolist()

    def generator(self, purpose: str, *parts: int) -> np.random.Generator:
        if self.is_cryptographic:
            from randomgen import AESCounter

            label = json.dumps([purpose, *map(int, parts)]).encode()
            key = hmac.digest(np.array(self.entropy, "<u4").tobytes(), label, "sha256")[:_AES_KEY_BYTES]
            return np.random.Generator(AESCounter(key=int.from_bytes(key)))
        entropy = np.random.SeedSequence(self.entropy, spawn_key=[streams.text_key(purpose), *parts])
        return np.random.Generator(np.random.Philox(entropy))

    def noise(self, scale: float, like: Tensor, name: str, round: int, client_key: int = 0) -> Tensor:
        """Gaussian noise for one upload, in the shape of `like`."""
        normal = self.generator(f"noise {name}", round, client_key).standard_normal(like.shape)
        return torch.from_numpy(normal * scale).to(like)


def clip_together(uploads: Uploads, bound: float) -> Uploads:
    """All of a client's uploads are one vector, whose norm is then at most `bound`."""
    if not uploads:
        return {}
    norms = torch.linalg.vector_norm(torch.stack([moves.norms() for moves in uploads.values()]), dim=0)
    # A norm that overflowed must leave the row not finite, and not quietly zero.
    factors = torch.where(norms.isfinite(), (bound / norms).clamp_(max=1), torch.nan)
    return {name: moves.scaled(factors) for name, moves in uploads.items()}


@dataclass(frozen=True)
class JointClip(Transform):
    """For noise at the server, which does not take a client's word for having clipped."""

    clip: float
    position = FIRST

    def at_client(self, uploads: Uploads, request: FitRequest) -> Uploads:
        return clip_together({name: moves.formed() for name, moves in uploads.items()}, self.clip)

    def at_server(self, uploads: Uploads, increments: Collection[str]) -> Uploads:
        return clip_together(uploads, self.clip)


@dataclass(frozen=True)
class LocalNoise(Transform):
    """The Gaussian mechanism at each client. `noise` is the standard deviation over the clip."""

    clip: float
    noise: float
    randomness: HiddenRandomness
    position = FIRST

    def at_client(self, uploads: Uploads, request: FitRequest) -> Uploads:
        noised = {}
        scale = self.noise * self.clip
        for name, moves in JointClip(self.clip).at_client(uploads, request).items():
            # Dropping out on an update that is not finite would tell the server something that no noise covers.
            rows = torch.where(moves.norms().isfinite()[:, None], moves.dense(), 0)
            keys = request.client_keys.tolist()
            noise = torch.stack([self.randomness.noise(scale, rows[0], name, request.round, key) for key in keys])
            noised[name] = Moves.of(rows.add_(noise))
        return noised

    @property
    def noise_multiplier(self) -> float:
        return self.noise


class PoissonSampler(Sampler):
    """Takes each client with the same probability, whatever becomes of the others."""

    def __init__(self, history: ClientHistory, size: int, randomness: HiddenRandomness) -> None:
        super().__init__(history, size, seed=0)
        self._randomness = randomness

    def choose(self, round: int) -> Ints:
        rng = self._randomness.generator("cohort", round)
        population = len(self.history.present)
        if population <= MOST_SCANNED:
            return np.flatnonzero(rng.random(population) < self.size / population)
        return rng.choice(population, rng.binomial(population, self.size / population), replace=False)


@dataclass
class NoisyMean(Aggregator):
    """The sum over the `expected` cohort, with noise even if nobody replied: a skipped round would be a release."""

    scale: float
    expected: int
    randomness: HiddenRandomness
    _schema: UploadSchema | None = None

    def aggregate(self, collector: Collector, weights: Floats) -> Aggregate:
        total = weighted_sum(collector, np.full(len(weights), 1 / self.expected))
        log = collector.log
        self._schema = self._schema or collector.schema()
        widths = self._schema.updates
        if total.updates and {name: len(value) for name, value in total.updates.items()} != widths:
            complaint = f"needs the same updates from every client in every round: {', '.join(widths)}."
            raise OptionError("privacy", complaint)
        for name, width in widths.items():
            like = collector.server.plan.model.initial.x.new_empty(width)
            noise = self.randomness.noise(self.scale, like, name, log.round).div_(self.expected)
            total.updates[name] = noise.add_(total.updates.get(name, 0))
        log.bytes_up = self.expected * self._schema.bytes_each
        log.bytes_down = self.expected * message_bytes(collector.message)
        return total
